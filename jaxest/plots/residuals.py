"""Quantile residuals within the envelope that the fitted model gives them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

from jaxest._runtime.batch import Batch
from jaxest._types import Data, Seed
from jaxest.checking.goodness import ResidualSample, residual_sample
from jaxest.checking.replicates import Setting, numbered_keys, replicate, run
from jaxest.checking.residuals import normal_scores
from jaxest.core.effects.coordinates import centred
from jaxest.core.errors import DataError, ModelError, check_count, check_level
from jaxest.core.keys import key_data
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.inference.bootstrap.parametric import extras_of, full_data
from jaxest.inference.guards import require_estimate
from jaxest.inference.rows import row_count
from jaxest.plots import covariates as cv
from jaxest.plots.figure import Canvas, canvas, picture, plain, require_single

MANY_POINTS = 2000  # beyond this, a vector file holds them as an image
_DRAWS = 1000  # for each row of a model without tails
_MOST_QUANTILES = 1000
_MOST_BINS, _BIN_SCALE = 20, 15  # n values make about sqrt(n / 15) bins
_LEVELS = (0.1, 0.5, 0.9)


def _enveloped(
    fit: Fit, summarise: Callable[[ResidualSample], Callable[[np.ndarray], np.ndarray]],
    key: Seed, replicates: int, design: Data, level: float,
) -> tuple[ResidualSample, np.ndarray, np.ndarray, str]:  # fmt: skip
    """The residuals, a summary of them, its pointwise limits under the model, and their label."""
    require_single(fit.batched, "residuals")
    require_estimate(fit, "plot")
    check_level(level)
    check_count("replicates", replicates, 2)
    random = np.random.default_rng(key_data(key))
    sample = residual_sample(fit, random, design, _DRAWS)
    summary, label = summarise(sample), f"{100 * level:g}% envelope"
    # Rows that share an effect are dependent, so only replicates can give their envelope.
    if design is not None or fit.problems.groups[0].form.effects or _can_draw(fit):
        null = sample.replicated(replicates, lambda logs: summary(normal_scores(logs)))
    else:  # it has tails, so under known parameters its residuals are independent normals
        size = 1, len(sample.weights)
        null = np.vstack([summary(random.normal(size=size)) for _ in range(replicates)])
        label += ", as if the parameters were known"
    limits = np.quantile(null, [(1 - level) / 2, (1 + level) / 2], 0, method="inverted_cdf")
    return sample, summary(normal_scores(sample.logs)[None])[0], limits, label


def _can_draw(fit: Fit) -> bool:
    """Whether the model has a sampler, and the data hold all that it needs."""
    problem = fit.problems.groups[0]
    try:
        jax.eval_shape(replicate, problem, Setting(extras_of(problem, fit.source), key_data(0)))
    except DataError, ModelError:
        return False
    return True


def _quantiles(values: np.ndarray, levels: Any, weights: np.ndarray) -> np.ndarray:
    """(samples, levels), from (samples, values)."""
    return np.quantile(values, levels, 1, weights=weights, method="inverted_cdf").T


def _plotting_positions(count: int) -> np.ndarray:
    """Those of every value; of very many, an even spread of normal scores, which keeps the ends."""
    levels = (np.arange(count) + 0.5) / count
    if count <= _MOST_QUANTILES:
        return levels
    scores = ndtri(levels)
    return levels[
        np.unique(np.searchsorted(scores, np.linspace(scores[0], scores[-1], _MOST_QUANTILES)))
    ]


@picture(Fit, "qq")
def _qq(
    fit: Fit, ax: Any, *, key: Seed = None, replicates: int = 199, design: Data = None,
    level: float = 0.95,
) -> Canvas:  # fmt: skip
    def summarise(sample: ResidualSample) -> Callable[[np.ndarray], np.ndarray]:
        levels = _plotting_positions(len(sample.weights))
        return lambda values: _quantiles(values, levels, sample.weights)

    sample, ordered, limits, label = _enveloped(fit, summarise, key, replicates, design, level)
    expected, found = ndtri(_plotting_positions(len(sample.weights))), canvas(ax, size=(4.2, 4.2))
    (panel,) = found.axes
    panel.fill_between(expected, *limits, color="C0", alpha=0.2, linewidth=0, label=label)
    panel.plot(expected, ordered, "o", color="0.15", markersize=3, zorder=3)
    panel.axline((0, 0), slope=1, color="C0", linewidth=1)
    panel.set(xlabel="normal quantile", ylabel="quantile residual")
    found.legend()
    return found


def _means(problem: Problem, setting: Setting) -> Any:
    model = centred(problem.model(problem.layout.unravel(problem.values)), problem.form.effects)
    return jax.vmap(model.expected_value)(full_data(problem, setting.extras))


def fitted_means(fit: Fit) -> np.ndarray:
    """The model's mean at each row of its own data, with any random effects at typical values.

    Fitted effects would follow the residuals, and so show a trend where the model is right.
    """
    problem, keys = fit.problems.groups[0].pooled(), numbered_keys(np.random.default_rng(0), 1)
    given = fit.solution.values[None], keys, extras_of(problem, fit.source)
    return run(Batch.of(problem), np.zeros(1, int), _means, *given)[0, : row_count(problem)]


def name_of_means(fit: Fit) -> str:
    """The label of an axis of `fitted_means`."""
    return "fitted mean" + " of a typical group" * bool(fit.problems.groups[0].form.effects)


def _abscissa(fit: Fit, x: Any) -> cv.Variable:
    """The column asked for; else the fitted mean if that varies; else the number of the row."""
    problem = fit.problems.groups[0].pooled()
    if x is not None:
        return cv.chosen("x", x, cv.own_table(fit), row_count(problem))
    if problem.form.rowwise and len(problem.columns) > 1 and fit.model.defines("expected_value"):
        means = fitted_means(fit)
        if means.ndim == 1 and np.isfinite(means).all() and np.ptp(means) > 0:
            return cv.Variable(name_of_means(fit), means)
    return cv.Variable("row", np.arange(row_count(problem), dtype=float))


def _bins(x: cv.Variable) -> list[np.ndarray]:
    """The values of each level; of numbers, about equally many in each bin, with ties together."""
    known = np.flatnonzero(x.values == x.values)
    codes = np.unique(x.values[known], return_inverse=True)[1]
    count = int(np.clip(np.sqrt(len(known) / _BIN_SCALE) + 1, 1, _MOST_BINS) + 0.5)
    if x.levels is None and codes.max() >= max(count, 2):
        codes = np.searchsorted(np.quantile(codes, np.arange(1, count) / count), codes)
    return [known[codes == k] for k in np.unique(codes)]


@picture(Fit, "residuals")
def _residuals(
    fit: Fit, ax: Any, *, x: Any = None, key: Seed = None, replicates: int = 199,
    design: Data = None, level: float = 0.95,
) -> Canvas:  # fmt: skip
    """Percentiles in bins show a trend in the centre or the spread, which a cloud hides."""
    require_single(fit.batched, "residuals")
    require_estimate(fit, "plot")
    place = _abscissa(fit, x)

    def summarise(sample: ResidualSample) -> Callable[[np.ndarray], np.ndarray]:
        bins = _bins(place.at(sample.rows))
        each = lambda values, rows: _quantiles(values[:, rows], _LEVELS, sample.weights[rows])
        return lambda values: np.stack([each(values, rows) for rows in bins], -1)

    sample, levels, limits, label = _enveloped(fit, summarise, key, replicates, design, level)
    place, found = place.at(sample.rows), canvas(ax)
    (panel,), bins = found.axes, _bins(place)
    centres = np.array([np.sort(place.values[rows])[len(rows) // 2] for rows in bins])
    cloud = place.values if place.levels is None else place.values + jitter(len(place.values), 0.5)
    draw_points(panel, cloud, normal_scores(sample.logs), "0.45")
    joined = place.levels is None and len(bins) > 1
    entries = {}
    for k, (heights, low, high) in enumerate(zip(levels, *limits, strict=True)):
        style = {"color": f"C{k}", "alpha": 0.22}
        where = centres if place.levels is None else centres + 0.16 * (k - 1)
        if joined:
            panel.fill_between(where, low, high, linewidth=0, **style)
        else:
            panel.vlines(where, low, high, linewidth=9, **style)
        line = panel.plot(where, heights, "o-" if joined else "o", c=f"C{k}", ms=3.5, lw=1.2)
        entries[f"{100 * _LEVELS[k]:g}th percentile"] = line[0]
    panel.set_title(plain(f"shaded: {label}"), fontsize="small", loc="right")
    panel.axhline(0, color="0.3", linewidth=0.8, linestyle=":")
    cv.mark_axis(panel, place)
    panel.set_ylabel("quantile residual")
    found.legend(entries)
    return found


def jitter(count: int, width: float) -> np.ndarray:
    """Offsets that spread the points at one category."""
    return width * (np.random.default_rng(0).uniform(size=count) - 0.5)


def draw_points(panel: Any, x: np.ndarray, y: np.ndarray, colour: str, **style: Any) -> Any:
    """A scatter of data that stays legible when there are many."""
    alpha = float(np.clip(12 / np.sqrt(max(len(x), 1)), 0.08, 0.6))
    style = {"s": 12, "linewidths": 0, "color": colour, "alpha": alpha} | style
    return panel.scatter(x, y, rasterized=len(x) > MANY_POINTS, **style)
