"""Predictions against a covariate, with a line for each group."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxest.checking.response import place_of
from jaxest.core.data.columns import column_keys
from jaxest.core.effects.labels import columns_of
from jaxest.estimate.fit import Fit
from jaxest.inference.bootstrap.parametric import extras_of
from jaxest.inference.prediction import Prediction
from jaxest.plots import covariates as cv
from jaxest.plots.figure import Canvas, canvas, picture, require_single

_MOST_LINES = 100  # for the groups of a random effect, which need no legend
_DODGE = 0.5  # the width over which the groups at one category spread


def response_columns(fit: Fit, table: Mapping[Any, Any]) -> set[Any]:
    """The columns that hold the response, with its flags and limits."""
    problem = fit.problems.groups[0].replace(values=fit.solution.values)
    if found := cv.roles(fit.model, table):
        return found.difference(*columns_of(fit.model))
    leaf = place_of(problem, extras_of(problem, fit.source)).leaf
    return set() if leaf is None else {column_keys(problem.form.structure)[leaf]}


def draw_curve(
    panel: Any,
    x: np.ndarray,
    value: np.ndarray,
    ends: np.ndarray,
    colour: str,
    joined: bool,
    opacity: float = 0.2,
) -> Any:
    """A line in its band, or else points on their intervals. Returns the line."""
    if not joined:
        panel.vlines(x, *ends.T, color=colour)
        return panel.plot(x, value, "o", color=colour, markersize=4)[0]
    order = np.argsort(x)
    panel.fill_between(x[order], *ends[order].T, color=colour, alpha=opacity, linewidth=0)
    return panel.plot(x[order], value[order], color=colour)[0]


def dodge(number: int, count: int) -> float:
    """How far a group stands from the tick of its category."""
    return _DODGE * ((number + 0.5) / count - 0.5)


@picture(Prediction, "prediction")
def _prediction(
    prediction: Prediction, ax: Any, *, x: Any = None, by: Any = None, level: float = 0.95
) -> Canvas:
    """Points are joined only where nothing but x changes between them."""
    fit, count = prediction.fit, len(prediction.value)
    require_single(fit.batched, "prediction")
    value = prediction.value.reshape(count, -1)
    limits = prediction.conf_int(level=level).reshape(*value.shape, 2)
    table = cv.own_table(fit) if prediction.table is None else prediction.table
    table = table if isinstance(table, Mapping) else {}
    place = cv.Variable("row", np.arange(count)) if x is None else cv.chosen("x", x, table, count)
    others = []
    if x is not None:
        inputs = set(cv.columns_read(fit, table)) - {place.name} - _outcomes(fit, table)
        others = cv.variables(table, [name for name in table if name in inputs])
        others = [v for v in others if not (cv.follows(v, place) or _same(v, place))]
    labels, most = cv.mere_labels(fit), cv.MOST_GROUPS
    place = place.as_category() if place.name in labels else place
    if prediction._known is None:  # the labels of random effects make no difference
        others = [v for v in others if v.name not in labels]
    elif labels:
        others, most = sorted(others, key=lambda v: v.name not in labels), _MOST_LINES
    split = cv.grouping(others, most) if by is None else cv.chosen_groups(by, table, count)
    lines = cv.groups(split)
    found, entries = canvas(ax), {}
    (panel,) = found.axes
    for number, (label, rows) in enumerate(lines.items()):
        own = place.at(rows)
        joined = x is not None and place.levels is None and len(own.distinct) > 1
        joined &= all(len(v.at(rows).distinct) < 2 or cv.follows(v.at(rows), own) for v in others)
        for k in range(value.shape[1]):
            series, total = number * value.shape[1] + k, len(lines) * value.shape[1]
            where = own.values if place.levels is None else own.values + dodge(series, total)
            name = ", ".join(filter(None, [label, f"element {k}" * (value.shape[1] > 1)]))
            parts = (
                where,
                value[rows, k],
                limits[rows, k],
                f"C{series}",
                joined,
                min(0.2, 1 / len(lines)),
            )
            entries[name] = draw_curve(panel, *parts)
    cv.mark_axis(panel, place)
    panel.set_ylabel(f"prediction and {100 * level:g}% interval")
    if 1 < len(entries) <= cv.MOST_GROUPS:
        found.legend(entries)
    return found


def _same(one: cv.Variable, other: cv.Variable) -> bool:
    return one.values.dtype == other.values.dtype and np.array_equal(one.values, other.values)


def _outcomes(fit: Fit, table: Mapping[Any, Any]) -> set[Any]:
    """The response's columns, less those that move a prediction, as an exposure does."""
    form, model = fit.problems.groups[0].form, fit.model
    own = response_columns(fit, dict.fromkeys(column_keys(form.structure)) | dict(table))
    shifts = {x for p in getattr(model, "predictors", ()) for x in (p.offset, p.exposure)}
    response = getattr(model, "response", None)
    trials = response[1:] if isinstance(response, tuple) and model.discrete else ["trials"]
    return own - {*shifts, *dict(getattr(model, "constants", ())).values(), *trials}
