"""A fit over its data: a density on a histogram, a survival curve, or a regression in its band."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import take
from jaxest._runtime.kernels import call_current
from jaxest._runtime.mesh import on_host
from jaxest.checking.response import Place, place_of, response_of
from jaxest.core.data.columns import column_keys
from jaxest.core.data.frames import values_of
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.inference.bootstrap.parametric import Extras, extras_of, full_data
from jaxest.inference.guards import require_estimate
from jaxest.inference.prediction import predict
from jaxest.inference.rows import host_weights, row_count
from jaxest.models.censoring.truncated import Truncated
from jaxest.models.mixture.model import Mixture
from jaxest.models.wrapper import Wrapper
from jaxest.models.zero_inflated import ZeroInflated
from jaxest.plots import covariates as cv
from jaxest.plots.empirical import bin_edges, densities, kaplan_meier, turnbull
from jaxest.plots.figure import Canvas, canvas, picture, plain, require_single
from jaxest.plots.predictions import dodge, draw_curve, response_columns
from jaxest.plots.predictive import plot_replicates
from jaxest.plots.residuals import draw_points, fitted_means, jitter

_POINTS, _LINE_POINTS = 256, 80  # of a density or survival curve; of a regression line
_AVERAGED = 256  # rows over whose covariates a curve is averaged
_MOST_GROUPS = 6  # that are drawn without being asked for


class _Rows(NamedTuple):
    """The responses. A value that is not `exact` lies in (lower, upper]."""

    value: Any
    exact: Any
    lower: Any
    upper: Any
    trials: Any


def _observed(problem: Problem, extras: Extras, place: Place) -> _Rows | None:
    model = problem.model(problem.layout.unravel(problem.values))

    def one(row: Any) -> _Rows | None:
        if (response := response_of(model, row, place)) is None or response.value.ndim:
            return None
        exact, lower, upper = response.censoring or (True, response.value, response.value)
        return _Rows(response.value, exact, lower, upper, response.trials)

    return jax.vmap(one)(full_data(problem, extras))


def _averaged(problem: Problem, rows: Any, place: Place, grid: Array, survival: bool) -> Array:
    """The density or survival function on the grid, and then each component's share of it."""
    model = problem.model(problem.layout.unravel(problem.values))

    def one(row: Any, x: Array) -> Array:
        whole: Any = response_of(model, row, place)
        curve = lambda part: jnp.exp(part.both_tails(x)[1] if survival else part.log_prob(x))
        parts = [whole.family.weights[k] * curve(part) for k, part in enumerate(whole.parts)]
        return jnp.stack([curve(whole), *parts])

    return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(rows, grid).mean(0).T


class _Data:
    """A single fit's responses and covariates, on the rows that it used."""

    def __init__(self, fit: Fit, observed: _Rows, extras: Extras, place: Place) -> None:
        self.fit, self.extras, self.place = fit, extras, place
        self.problem = problem = fit.problems.groups[0].replace(values=fit.solution.values)
        self.live = np.flatnonzero((host_weights(problem) > 0) & ~np.isnan(observed.value))
        self.rows, self.weights = take(observed, self.live), host_weights(problem)[self.live]
        self.table, self.count = cv.own_table(fit), row_count(problem)
        self.read = cv.columns_read(fit, self.table)
        outcome = response_columns(fit, self.table) if len(problem.columns) > 1 else self.read
        names = [name for name in self.read if name not in outcome]
        self.covariates = [x.at(self.live) for x in cv.variables(self.table, names)]

    @property
    def name(self) -> str:
        """That of the column which holds the response."""
        keys, exact = column_keys(self.problem.form.structure), self.rows.exact
        for k, column in zip(self.problem.form.used, self.problem.columns, strict=True):
            if exact.any() and np.array_equal(
                on_host(column)[self.live][exact], self.rows.value[exact]
            ):
                return keys[k] or cv.response_name(self.fit)
        return "response"

    def groups_by(self, by: Any, candidates: list[cv.Variable]) -> list[cv.Variable]:
        """The columns asked for, or else those of the `candidates` that have few values."""
        if by is None:
            return cv.grouping(candidates, _MOST_GROUPS)
        return [x.at(self.live) for x in cv.chosen_groups(by, self.table, self.count)]

    def curves(self, grid: np.ndarray, some: Any, survival: bool, **held: Any) -> np.ndarray:
        """`_averaged` over `some` rows, with columns `held` at one value."""
        shares = np.cumsum(self.weights[some]) / self.weights[some].sum()
        count = _AVERAGED if len(self.problem.columns) > 1 else 1
        picked = self.live[some][np.searchsorted(shares, (np.arange(count) + 0.5) / count)]
        rows = jax.tree.map(lambda x: on_host(x)[picked], full_data(self.problem, self.extras))
        rows = rows | {k: np.full(count, x) for k, x in held.items()} if held else rows
        return call_current(_averaged, self.problem, rows, self.place, grid, survival)


@picture(Fit, "fit")
def _fit(fit: Fit, ax: Any, *, x: Any = None, by: Any = None, level: float = 0.95) -> Canvas:
    require_single(fit.batched, "fit")
    require_estimate(fit, "plot")
    problem, observed = fit.problems.groups[0].replace(values=fit.solution.values), None
    if problem.form.rowwise:
        extras = extras_of(problem, fit.source)
        observed = call_current(_observed, problem, extras, place := place_of(problem, extras))
    if observed is None:  # no density of one number to draw
        if not (fit.model.defines("sample") or fit.model.defines("sample_data")):
            hook = "sample(key, row)" if problem.form.rowwise else "sample_data(key, design)"
            raise ModelError(
                f"{fit.layout.title} has no single column that is known to be its response, so "
                f"its fit is shown by simulation. Define {hook}."
            )
        return plot_replicates(fit, ax, level=level)
    data = _Data(fit, observed, extras, place)
    if x is None and not data.rows.exact.all():
        return _survival(data, ax, by)
    if x is not None or (data.covariates and fit.model.defines("expected_value")):
        return _regression(data, ax, x, by, level)
    return _density(data, ax, by)


def _layers(model: Any) -> list[Any]:
    """The wrappers from the outside in, and the family."""
    return [model, *_layers(model.family)] if isinstance(model, Wrapper) else [model]


def _density(data: _Data, ax: Any, by: Any) -> Canvas:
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
        total, *parts = data.curves(grid, some, False)[:, first]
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


def _survival(data: _Data, ax: Any, by: Any) -> Canvas:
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
    groups = cv.groups(data.groups_by(by, data.covariates))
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
        curve = data.curves(grid, some, True, **held)[0]
        (line,) = panel.plot(grid, curve, color=f"C{number}", linewidth=2, alpha=0.8)
        entries[label or "fit"] = line
    key = type(empirical)([], [], color="0.2", linewidth=1)
    found.legend(entries | {"Kaplan-Meier" if right else "Turnbull": key})
    panel.set(xlabel=plain(data.name), ylabel="probability of exceeding", ylim=(0, 1.02))
    return found


def _regression(data: _Data, ax: Any, x: Any, by: Any, level: float) -> Canvas:
    """The mean along x for each group, with any other covariate at a typical value."""
    named = [v for v in data.covariates if v.name in data.table and v.values.dtype.kind != "M"]
    if x is None and not named:
        return _against_means(data, ax)
    if x is None:
        x = next((v for v in named if v.levels is None and len(v.distinct) > 2), named[0]).name
    if not (isinstance(x, str) and x in [v.name for v in named]):
        known = listing([repr(v.name) for v in named] or ["none"])
        raise DataError(
            f"x must name a covariate of the model, and it has {known}. "
            "To look along another column, use kind='residuals'."
        )
    place = next(v for v in named if v.name == x)
    others = [v for v in data.covariates if v is not place]
    moving = [v for v in named if v is not place and cv.follows(v, place)]
    split = data.groups_by(by, [v for v in others if v.name not in [m.name for m in moving]])
    groups, found, entries = cv.groups(split), canvas(ax), {}
    (panel,), model, rows = found.axes, data.fit.model, data.rows
    per_trial = np.ptp(rows.trials) > 0
    with np.errstate(invalid="ignore"):
        heights = rows.value / (rows.trials if per_trial else 1)
    tables = [_along(data, place, some, moving, split) for some in groups.values()]
    table = {name: np.concatenate([part[name] for _, part in tables]) for name in tables[0][1]}
    mean = functools.partial(_per_trial, data.place) if per_trial else None
    prediction = predict(data.fit, table, mean)
    cuts = np.cumsum([len(grid) for grid, _ in tables])[:-1]
    values = np.split(prediction.value.reshape(-1), cuts)
    limits = np.split(prediction.conf_int(level=level).reshape(-1, 2), cuts)
    for number, (label, some) in enumerate(groups.items()):
        grid, where = tables[number][0], place.values[some]
        if place.levels is not None:
            shift = dodge(number, len(groups))
            grid, where = grid + shift, where + shift + jitter(len(where), 0.3 / len(groups))
        colour, exact = f"C{number}" if label else "0.3", rows.exact[some]
        draw_points(panel, where[exact], heights[some][exact], colour)
        if not exact.all():
            style = {"marker": "x", "linewidths": 0.8}
            censored = draw_points(panel, where[~exact], heights[some][~exact], colour, **style)
        parts = grid, values[number], limits[number], f"C{number}", place.levels is None
        entries[label or f"mean and {100 * level:g}% interval"] = draw_curve(panel, *parts)
    if not rows.exact.all():
        entries["censored"] = censored
    if isinstance(model, Mixture) and not split and place.levels is None:
        for k, means in enumerate(predict(data.fit, table, _component_means).value.T):
            entries[f"component {k}"] = panel.plot(grid, means, "--", color=f"C{k + 1}")[0]
    cv.mark_axis(panel, place)
    panel.set_ylabel(plain(data.name + " per trial" * bool(per_trial)))
    fixed = [v.name for v in others if v.name not in [m.name for m in (*moving, *split)]]
    if fixed:
        panel.set_title(plain(f"at typical {listing(fixed, 3)}"), fontsize="small", loc="right")
    found.legend(entries)
    return found


def _per_trial(place: Place, model: Any, row: Any) -> Array:
    return model.expected_value(row) / response_of(model, row, place).trials  # type: ignore[union-attr]


def _component_means(model: Any, row: Any) -> Array:
    return model.parts.map(lambda part: part.expected_value(row))


def _along(
    data: _Data, x: cv.Variable, some: Any, moving: list[cv.Variable], split: list[cv.Variable]
) -> tuple[np.ndarray, dict[Any, np.ndarray]]:
    """A grid over the group's range of x, and the rows to predict at."""
    own, numeric = x.at(some).distinct, x.levels is None
    # A formula may take numbers for categories, and then only those that occur can be predicted.
    coded = any(f"({x.name}" in name and "[T." in name for name in data.fit.layout.names)
    dense = numeric and not (coded or moving) and _is_real(data, x.name)
    grid = np.linspace(own[0], own[-1], _LINE_POINTS) if dense else own
    grid = (
        grid[np.unique(np.linspace(0, len(grid) - 1, _LINE_POINTS).astype(int))]
        if numeric
        else grid
    )
    nearest = data.live[np.abs(x.values - grid[:, None]).argmin(1)] if not dense else None
    table = {}
    for name in data.read:
        cells = values_of(data.table[name])
        if name == x.name and dense:
            table[name] = grid
        elif name in [v.name for v in (x, *moving)]:
            table[name] = cells[nearest]
        elif cells.ndim:
            rows = data.live[some] if name in [v.name for v in split] else data.live
            table[name] = np.repeat(_typical(name, data.table[name], rows), len(grid), 0)
        else:
            table[name] = np.full(len(grid), cells)
    return grid, table


def _is_real(data: _Data, name: str) -> bool:
    """Whether the model takes any number in this column, and not only an index."""
    form = data.problem.form
    leaves = dict(zip(column_keys(form.structure), form.leaves, strict=True))
    return getattr(leaves.get(name), "dtype", float) is float


def _typical(name: str, column: Any, rows: np.ndarray) -> np.ndarray:
    """One cell: the commonest of a category, and the median of numbers."""
    cells = values_of(column)[rows]
    if cells.ndim > 1:
        return np.quantile(cells.astype(float), [0.5], 0, method="lower")
    own = cv.variable(name, column).at(rows)
    if own.levels is None:
        return cells[[np.argsort(own.values)[(len(rows) - 1) // 2]]]
    return cells[[np.argmax(own.values == np.bincount(own.values.astype(int)).argmax())]]


def _against_means(data: _Data, ax: Any) -> Canvas:
    """For covariates that have no names."""
    found, means = canvas(ax), fitted_means(data.fit).reshape(-1)[data.live]
    (panel,) = found.axes
    draw_points(panel, means, data.rows.value, "0.3")
    panel.axline((means[0], means[0]), slope=1, color="C0")
    panel.set(xlabel="fitted mean", ylabel=plain(data.name))
    return found
