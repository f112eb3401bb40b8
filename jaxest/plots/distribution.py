"""A fitted distribution over its data: a density on a histogram, or a survival curve."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.kernels import call_current
from jaxest._runtime.mesh import on_host
from jaxest.checking.response import Place, response_of
from jaxest.core.data.frames import values_of
from jaxest.core.errors import listing
from jaxest.core.problem import Problem
from jaxest.inference.bootstrap.parametric import full_data
from jaxest.inference.effects.rows import averaged
from jaxest.models.censoring.truncated import Truncated
from jaxest.models.wrapper import Wrapper
from jaxest.models.zero_inflated import ZeroInflated
from jaxest.plots import covariates as cv
from jaxest.plots.empirical import bin_edges, densities, kaplan_meier, turnbull
from jaxest.plots.figure import Canvas, canvas, plain
from jaxest.plots.observed import Observed

_POINTS = 256  # of a curve
_AVERAGED = 256  # rows over whose covariates a curve is averaged


def _averaged(problem: Problem, rows: Any, place: Place, grid: Array, survival: bool) -> Array:
    """The density or survival function on the grid, and then each component's share of it.

    It is the average over the rows, and over any random effects.
    """
    model = problem.model(problem.layout.unravel(problem.values))

    def at(model: Any, row: Any, x: Array) -> Array:
        whole: Any = response_of(model, row, place)
        curve = lambda part: jnp.exp(part.both_tails(x)[1] if survival else part.log_prob(x))
        parts = [whole.family.weights[k] * curve(part) for k, part in enumerate(whole.parts)]
        return jnp.stack([curve(whole), *parts])

    along = lambda row, own: jax.vmap(at, (None, None, 0))(own, row, grid)
    one = lambda row: averaged(functools.partial(along, row), model, None)
    return jax.vmap(one)(rows).mean(0).T


def _curves(data: Observed, grid: np.ndarray, some: Any, survival: bool, **held: Any) -> np.ndarray:
    """`_averaged` over `some` rows, with columns `held` at one value."""
    shares = np.cumsum(data.weights[some]) / data.weights[some].sum()
    count = _AVERAGED if len(data.problem.columns) > 1 else 1
    picked = data.live[some][np.searchsorted(shares, (np.arange(count) + 0.5) / count)]
    rows = jax.tree.map(lambda x: on_host(x)[picked], full_data(data.problem, data.extras))
    rows = rows | {k: np.full(count, x) for k, x in held.items()} if held else rows
    return call_current(_averaged, data.problem, rows, data.place, grid, survival)


def _layers(model: Any) -> list[Any]:
    """The wrappers from the outside in, and the family."""
    return [model, *_layers(model.family)] if isinstance(model, Wrapper) else [model]


def draw_density(data: Observed, ax: Any, by: Any) -> Canvas:
    model, values = data.fit.model, data.rows.value
    whole = model.discrete is not False and bool((values % 1 == 0).all())
    # The zeros of a two-part model have a probability, which is not on the scale of a density.
    atom = (values == 0) & (not whole and any(isinstance(x, ZeroInflated) for x in _layers(model)))
    edges = bin_edges(values[~atom], data.weights[~atom], whole)
    bars = whole and edges[1] - edges[0] == 1
    margin = 0 if whole else (edges[1] - edges[0]) / 2
    grid = np.linspace(edges[0] - margin, edges[-1] + margin, _POINTS)
    grid = np.clip(np.round(grid), edges[0] + 0.5, edges[-1] - 0.5) if whole else grid
    shown, first = np.unique(grid, return_index=True)
    groups = cv.groups(data.groups_by(by, []))
    found = canvas(ax, len(groups))
    for panel, (label, some) in zip(found.axes, groups.items(), strict=True):
        own, weights = np.where(atom, np.inf, values)[some], data.weights[some]
        heights = densities(own, weights, edges)
        panel.bar(
            edges[:-1], heights, np.diff(edges), align="edge", color="0.8", ec="white", label="data"
        )
        total, *parts = _curves(data, grid, some, False)[:, first]
        panel.plot(shown, total, "o-" if bars else "-", color="C0", ms=4, zorder=3, label="fit")
        for k, part in enumerate(parts):
            panel.plot(shown, part, "--", color=f"C{k + 1}", lw=1.2, label=f"component {k}")
            panel.fill_between(shown, part, color=f"C{k + 1}", alpha=0.18, linewidth=0)
        beyond = np.count_nonzero((own < edges[0]) | (own > edges[-1])) - atom[some].sum()
        notes = {"zeros": atom[some].sum(), "far values": beyond}
        hidden = listing([f"{count:,} {what}" for what, count in notes.items() if count] or [""])
        panel.set(xlabel=plain(data.name + f" ({hidden} not shown)" * bool(hidden)))
        panel.set_ylabel("probability" if bars else "density")
        # A density may have a pole.
        panel.set_ylim(0, 1.05 * np.clip(np.nanmax(total), heights.max(), 2 * heights.max()))
        panel.locator_params("x", integer=whole)
        if label:
            panel.set_title(plain(label))
    found.legend()
    return found


def draw_survival(data: Observed, ax: Any, by: Any) -> Canvas:
    rows, found, entries = data.rows, canvas(ax), {}
    (panel,), right = found.axes, bool((rows.exact | np.isposinf(rows.upper)).all())
    lower = np.where(rows.exact, np.nextafter(rows.value, -np.inf), rows.lower)
    upper = np.where(rows.exact, rows.value, rows.upper)
    ends = np.append(lower, upper)[np.isfinite(np.append(lower, upper))]
    limits = (x.lower for x in _layers(data.fit.model) if isinstance(x, Truncated))
    column = next((name for name in limits if isinstance(name, str)), None) if right else None
    entry = None if column is None else np.asarray(values_of(data.table[column]), float)[data.live]
    start = ends.min() if entry is None else max(entry.min(), min(ends.min(), 0))
    start = 0 if entry is None and 0 < start < np.ptp(ends) else start
    grid = np.linspace(start, ends.max(), _POINTS)
    groups = cv.groups(data.groups_by(by, data.explanatory))
    for number, (label, some) in enumerate(groups.items()):
        weights, held = (
            data.weights[some],
            {} if entry is None else {str(column): entry[some].min()},
        )
        if right:
            time, event = np.where(rows.exact, upper, lower)[some], rows.exact[some]
            times, steps = kaplan_meier(
                time, event, weights, None if entry is None else entry[some]
            )
            marks = np.unique(time[~event])
        else:
            (times, steps), marks = turnbull(lower[some], upper[some], weights), np.empty(0)
        colour = f"C{number}" if label else "0.2"
        (empirical,) = panel.step(
            np.append(start, times), np.append(1, steps), where="post", color=colour, linewidth=1
        )
        if len(marks) < _POINTS:
            panel.plot(marks, steps[np.searchsorted(times, marks)], "|", color=colour, ms=5)
        curve = _curves(data, grid, some, True, **held)[0]
        (line,) = panel.plot(grid, curve, color=f"C{number}", linewidth=2, alpha=0.8)
        entries[label or "fit"] = line
    key = type(empirical)([], [], color="0.2", linewidth=1)
    found.legend(entries | {"Kaplan-Meier" if right else "Turnbull": key})
    panel.set(xlabel=plain(data.name), ylabel="probability of exceeding", ylim=(0, 1.02))
    return found
