"""A fitted mean along a covariate, in its band, over the data."""

import functools
from typing import Any

import numpy as np
from jax import Array

from jaxest.checking.response import Place, response_of
from jaxest.core.data.columns import column_keys
from jaxest.core.data.frames import values_of
from jaxest.core.effects.labels import columns_of
from jaxest.core.errors import DataError, listing
from jaxest.inference.prediction import predict
from jaxest.models.mixture.model import Mixture
from jaxest.plots import covariates as cv
from jaxest.plots.figure import Canvas, canvas, plain
from jaxest.plots.observed import Observed
from jaxest.plots.predictions import dodge, draw_curve
from jaxest.plots.residuals import draw_points, fitted_means, jitter, name_of_means

_LINE_POINTS = 80


def draw_regression(data: Observed, ax: Any, x: Any, by: Any, level: float) -> Canvas:
    """The mean along x for each group, with any other covariate at a typical value.

    A random effect has its fitted value if the picture tells its groups apart. Else it is averaged.
    """
    named = [v for v in data.covariates if v.name in data.table]
    named = [v for v in named if v.values.dtype.kind != "M" or v.name in data.steps]
    if x is None and not named:
        return _against_means(data, ax)
    if x is None:
        rank = lambda v: (
            v.name not in data.steps,
            v.name in data.labels,
            v.levels is not None or len(v.distinct) <= 2,
        )
        x = min(named, key=rank).name
    if not (isinstance(x, str) and x in [v.name for v in named]):
        known = listing([repr(v.name) for v in named] or ["none"])
        raise DataError(
            f"x must name a covariate of the model, and it has {known}. "
            "To look along another column, use kind='residuals'."
        )
    place = next(v for v in named if v.name == x)
    others = [v for v in data.covariates if v is not place]
    moving = [
        v for v in named if v is not place and v.name not in data.labels and cv.follows(v, place)
    ]
    split = data.groups_by(by, [v for v in others if v.name not in [m.name for m in moving]])
    groups, found, entries = cv.groups(split), canvas(ax), {}
    (panel,), model, rows = found.axes, data.fit.model, data.rows
    per_trial = np.ptp(rows.trials) > 0
    with np.errstate(invalid="ignore"):
        heights = rows.value / (rows.trials if per_trial else 1)
    tables = [_along(data, place, some, moving, split) for some in groups.values()]
    table = {name: np.concatenate([part[name] for _, part in tables]) for name in tables[0][1]}
    mean = functools.partial(_per_trial, data.place) if per_trial else None
    apart = {v.name for v in (place, *moving, *split)}
    merged = [name for name in data.labels if name not in apart]
    marginal = not apart & {*data.labels, *data.steps}
    if not marginal:  # a row with no label is of a new group
        table |= {name: np.full(len(table[x]), np.nan) for name in merged}
    prediction = predict(data.fit, table, mean, marginal=marginal)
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
        parts = (
            grid,
            values[number],
            limits[number],
            f"C{number}",
            place.levels is None,
            min(0.2, 1 / len(groups)),
        )
        entries[label or f"mean and {100 * level:g}% interval"] = draw_curve(panel, *parts)
    if not rows.exact.all():
        entries["censored"] = censored
    if isinstance(model, Mixture) and not split and place.levels is None:
        for k, means in enumerate(
            predict(data.fit, table, _component_means, marginal=marginal).value.T
        ):
            entries[f"component {k}"] = panel.plot(grid, means, "--", color=f"C{k + 1}")[0]
    cv.mark_axis(panel, place)
    panel.set_ylabel(plain(data.name + " per trial" * bool(per_trial)))
    fixed = [v.name for v in others if v.name not in {*apart, *merged}]
    notes = {"at typical": fixed, "averaged over": merged}
    note = "; ".join(f"{text} {listing(names, 3)}" for text, names in notes.items() if names)
    panel.set_title(plain(note), fontsize="small", loc="right")
    if len(groups) <= cv.MOST_GROUPS:
        found.legend(entries)
    return found


def _per_trial(place: Place, model: Any, row: Any) -> Array:
    return model.expected_value(row) / response_of(model, row, place).trials  # type: ignore[union-attr]


def _component_means(model: Any, row: Any) -> Array:
    return model.parts.map(lambda part: part.expected_value(row))


def _along(
    data: Observed, x: cv.Variable, some: Any, moving: list[cv.Variable], split: list[cv.Variable]
) -> tuple[np.ndarray, dict[Any, np.ndarray]]:
    """A grid over the group's range of x, and the rows to predict at."""
    own, numeric = x.at(some).distinct, x.levels is None
    # A formula may take numbers for categories, and then only those that occur can be predicted.
    coded = any(f"({x.name}" in name and "[T." in name for name in data.fit.layout.names)
    dense = (
        numeric
        and not (coded or moving or any(x.name in own for own in columns_of(data.fit.model)))
        and _is_real(data, x.name)
    )
    grid = np.linspace(own[0], own[-1], _LINE_POINTS) if dense else own
    if numeric and x.name not in data.steps:  # a process is not smooth, so it needs every step
        grid = grid[np.unique(np.linspace(0, len(grid) - 1, _LINE_POINTS).astype(int))]
    values, first = np.unique(x.values, return_index=True)
    nearest = None if dense else data.live[first[values.searchsorted(grid)]]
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


def _is_real(data: Observed, name: str) -> bool:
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


def _against_means(data: Observed, ax: Any) -> Canvas:
    """For covariates that have no names."""
    found, means = canvas(ax), fitted_means(data.fit).reshape(-1)[data.live]
    (panel,) = found.axes
    draw_points(panel, means, data.rows.value, "0.3")
    panel.axline((means[0], means[0]), slope=1, color="C0")
    panel.set(xlabel=name_of_means(data.fit), ylabel=plain(data.name))
    return found
