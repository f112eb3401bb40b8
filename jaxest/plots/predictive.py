"""The data among datasets that the model replicates."""

from typing import Any

import numpy as np

from jaxest._runtime.batch import Batch
from jaxest._runtime.mesh import on_host
from jaxest._types import Data, Seed
from jaxest.bayes.result import Posterior
from jaxest.checking.replicates import numbered_keys, replicate, run, undrawable
from jaxest.core.data.columns import column_keys
from jaxest.core.errors import check_count, check_level
from jaxest.core.form import is_missing
from jaxest.core.keys import key_data
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit, Source
from jaxest.estimate.source import GroupedSource
from jaxest.inference.bootstrap.parametric import expanded, extras_of, observation_rows
from jaxest.inference.guards import require_estimate
from jaxest.inference.rows import host_weights
from jaxest.plots.empirical import bin_edges, densities
from jaxest.plots.figure import MOST_PANELS, Canvas, canvas, picture, plain, require_single

_MOST_VALUES = 1 << 22  # drawn at one time
_WIDENING = 3  # replicates that set the range with the data, so that a long tail shows


@picture(Posterior, "predictive")
def _posterior(
    posterior: Posterior, ax: Any, *, key: Seed = None, replicates: int = 200, design: Data = None,
    level: float = 0.95,
) -> Canvas:  # fmt: skip
    check_count("replicates", replicates, 2)
    problem = posterior._problem("A plot")
    values = problem.layout.ravel(posterior.sample(key, replicates), (replicates,))
    return _among_replicates(ax, problem, None, np.asarray(values), False, key, design, level)


@picture(Fit, "predictive")
def plot_replicates(
    fit: Fit, ax: Any, *, key: Seed = None, replicates: int = 200, design: Data = None,
    level: float = 0.95,
) -> Canvas:  # fmt: skip
    """The same for a fit, whose replicates all have its estimates."""
    require_single(fit.batched, "fit")
    require_estimate(fit, "plot")
    check_count("replicates", replicates, 2)
    values, problem = np.tile(fit.solution.values, (replicates, 1)), fit.problems.groups[0]
    sampling = fit.has_sampling_weights
    return _among_replicates(ax, problem, fit.source, values, sampling, key, design, level)


def _among_replicates(
    ax: Any, problem: Problem, source: Source | GroupedSource | None, values: np.ndarray,
    sampling: bool, key: Seed, design: Data, level: float,
) -> Canvas:  # fmt: skip
    """A panel for each element of the response: its histogram, and a band for each bar."""
    check_level(level)
    rows = observation_rows(problem, sampling)
    extras, problem = extras_of(problem, source, design, rows), expanded(problem, rows).pooled()
    keys = numbered_keys(np.random.default_rng(key_data(key)), len(values))
    size = sum(np.size(x) for x in problem.columns)
    pieces = np.array_split(np.arange(len(keys)), -(-len(keys) // max(_MOST_VALUES // size, 2)))
    bars: dict[str, tuple[np.ndarray, list[np.ndarray]]] = {}
    for some in pieces:
        drawn = run(Batch.of(problem), 0 * some, replicate, values[some], keys[some], extras)
        for name, observed, draws, weights in _elements(problem, drawn)[:MOST_PANELS]:
            if np.isnan(draws).all():
                raise undrawable(problem.layout.title)
            if name not in bars:
                pool = np.concatenate([observed, *draws[:_WIDENING]])
                finite, each = np.isfinite(pool), np.resize(weights, len(pool))
                edges = bin_edges(pool[finite], each[finite], (pool[finite] % 1 == 0).all())
                bars[name] = edges, [densities(observed, weights, edges)]
            bars[name][1].extend(densities(x, weights, bars[name][0]) for x in draws)
    found = canvas(ax, len(bars))
    for panel, (name, (edges, (observed, *others))) in zip(found.axes, bars.items(), strict=True):
        low, middle, high = np.quantile(others, [(1 - level) / 2, 0.5, (1 + level) / 2], 0)
        band = f"{100 * level:g}% of replicates"
        panel.stairs(high, edges, baseline=low, fill=True, color="C0", alpha=0.25, label=band)
        panel.stairs(middle, edges, baseline=None, color="C0", label="their median")
        panel.plot(
            (edges[1:] + edges[:-1]) / 2, observed, "ko", ms=3.5, clip_on=False, label="observed"
        )
        panel.set(xlabel=plain(name), ylabel="density")
        panel.set_ylim(0, 1.08 * max(high.max(), observed.max()))
        panel.locator_params("x", integer=bool((edges % 1 == 0.5).all()))
    found.legend()
    return found


def _elements(problem: Problem, drawn: dict[int, np.ndarray]) -> list[tuple[Any, ...]]:
    """For each element of the response: its name, its values, their replicates and the weights."""
    form, found = problem.form, []
    model = problem.model(problem.layout.unravel(problem.values))
    columns = getattr(model, "variables", None) or getattr(model, "column_order", ())  # of a frame
    for position, draws in drawn.items():
        name = column_keys(form.structure)[form.used[position]] or "response"
        observed = on_host(problem.columns[position])
        # Whole data whose last axis is long are sequences of numbers, and not vectors.
        vectors = observed.ndim > 1 and (form.rowwise or observed.shape[-1] <= MOST_PANELS)
        observed = observed.reshape(len(observed), -1) if form.rowwise else observed
        observed = observed.reshape(-1, observed.shape[-1] if vectors else 1)
        draws = draws.reshape(len(draws), *observed.shape)
        weights = host_weights(problem) if form.rowwise else np.ones(len(observed))
        for k, column in enumerate(observed.T):
            live = (weights > 0) & ~is_missing(column)
            label = f"{name}[{k}]" if vectors else name
            label = str(columns[k]) if vectors and len(columns) == observed.shape[1] else label
            found.append((label, column[live], draws[:, live, k], weights[live]))
    return found
