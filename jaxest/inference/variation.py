"""Rows as a model encodes them, and how they change when one raw column does."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxest._runtime.batch import take
from jaxest.core.data.columns import Unreadable, as_column
from jaxest.core.data.frames import as_table, categories_of, collected
from jaxest.core.data.preparation import has_own_preparation, unstacked
from jaxest.core.data.selection import (
    as_cells,
    columns_in,
    factorised,
    like,
    map_columns,
    rows_of,
)
from jaxest.core.errors import DataError, listing, rows_named
from jaxest.estimate.fit import Fit
from jaxest.inference.new_rows import distinct_members, encoded_rows
from jaxest.inference.prediction import cast_rows
from jaxest.inference.refits import first_model
from jaxest.inference.rows import host_weights

# Steps in a column: relative to its spread, and then also to each cell's size, as a log needs.
_WIDE, _NARROW, _NARROWEST = 1e-5, 1e-6, 1e-7
_AGREEMENT = 1e-4  # of the slopes over two steps
_DIVERGING = 2.0  # a slope that grows so much as the step shrinks tenfold has no limit
_ROUNDING = 64 * np.finfo(float).eps  # of an encoded number, relative to its column's largest


class Population(NamedTuple):
    """The rows to average over: those of every dataset in turn, or without `ends` one set for all.

    `encode(cells, real)` gives the rows that a prediction reads, with floats in the column `real`.
    """

    cells: dict[Any, Any]
    weights: np.ndarray
    ends: np.ndarray | None
    encode: Callable[[dict[Any, Any], Any], Any]
    known: Mapping[Any, Any]  # the fit's own cells, for the range and the levels of a column
    declared: Mapping[Any, Any]  # a table as it was given, whose columns may be categorical

    def padded(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions of these datasets' rows, and each one's share of its average."""
        if self.ends is None:
            return np.arange(len(self.weights)), self.weights / self.weights.sum()
        lengths = np.diff(self.ends, prepend=0)[members, None]
        inside = (steps := np.arange(max(lengths.max(), 1))) < lengths
        index = self.ends[members, None] - lengths + np.where(inside, steps, 0)
        index = np.minimum(index, len(self.weights) - 1)  # for a dataset that has no rows
        weights = np.where(inside, self.weights[index], 0)
        with np.errstate(invalid="ignore"):
            return index, weights / weights.sum(1, keepdims=True)

    def extent(self, x: np.ndarray, known: np.ndarray) -> tuple[Any, Any, float]:
        """The least and the greatest of a column in each row's own dataset, and its spread."""
        seen = np.concatenate([x, known[known == known]], dtype=float)
        spread = float(seen.std()) or max(abs(float(x[0])), 1.0)
        if self.ends is None:
            return seen.min(), seen.max(), spread
        starts = np.unique(np.append(0, self.ends))
        owner = np.searchsorted(starts, np.arange(len(x)), "right") - 1
        low, high = (fn.reduceat(x, starts[:-1])[owner] for fn in (np.minimum, np.maximum))
        return low, high, spread


def population_of(fit: Fit, data: Any) -> Population:
    """The rows of `data`, or else those that count in each of the fit's datasets."""
    tables = _own_tables(fit)
    own, weights = _live(fit, tables)
    if data is None and not tables:
        raise DataError(
            "The fit does not hold its raw columns, as when a model's own prepare_data has "
            "changed them. Pass the rows to average over as data=."
        )
    known = _joined(own) if own else {}
    given = tables[0] if data is None else collected(data)
    declared = as_table(tables[0] if tables else given)

    def encode(fit: Fit, cells: dict[Any, Any], real: Any) -> Any:
        return encoded_rows(fit, like(given, cells), functools.partial(cast_rows, fit, real=real))

    encoder: Any = functools.partial(encode, fit)
    if data is not None:
        cells = _named_cells(given)
        count = max((len(x) for x in columns_in(cells)), default=1)
        cells = {k: np.full(count, x) if np.isscalar(x) else x for k, x in cells.items()}
        return Population(cells, np.ones(count), None, encoder, known or cells, declared)
    ends = np.cumsum([len(x) for x in weights])
    if len(distinct_members(fit)) > 1:  # each has its own centres or knots
        parts = [(fit[k], x) for k, x in enumerate(np.split(np.arange(ends[-1]), ends[:-1]))]
        each = lambda cells, real: [
            encode(one, rows_of(cells, x), real) for one, x in parts if len(x)
        ]
        encoder = lambda *given: jax.tree.map(lambda *x: np.concatenate(x), *each(*given))
    return Population(
        known, np.concatenate(weights), ends if fit.batched else None, encoder, known, declared
    )


def _own_tables(fit: Fit) -> list[Any]:
    """Each dataset with its raw columns; none if the fit has not kept them."""
    if fit.source is None or has_own_preparation(first_model(fit)):
        return []
    data, member = fit.source.data, fit.source.member
    if not fit.batched and member is None:
        return [data]
    problem = fit.problems.groups[0].pooled()
    if not isinstance(data, list):
        stacked = min(np.ndim(x) for x in columns_in(_named_cells(data))) > 1
        data = unstacked(data) if stacked and problem.form.rowwise else None
    if data is None:  # the members share one dataset
        return [fit.source.data] * (len(fit) if fit.batched else 1)
    return data if member is None else [data[member]]


def _named_cells(data: Any) -> dict[Any, Any]:
    cells = as_cells(data)
    if not isinstance(cells, dict):
        raise DataError("A marginal effect is that of a named column, so the data must be a table.")
    return cells


def _live(fit: Fit, tables: list[Any]) -> tuple[list[Any], list[np.ndarray]]:
    """Each table's rows that count, and their weights. A fit that failed has none."""
    found, weights = [], []
    for k, table in enumerate(tables):
        cells, problem = _named_cells(table), fit.problems.member(k).groups[0]
        count = max(len(x) for x in columns_in(cells))
        own = np.ones(count) if problem.weights is None else host_weights(problem)[:count]
        rows = np.flatnonzero((own > 0) & np.isfinite(np.atleast_1d(fit.loglik)[k]))
        found.append(rows_of(cells, rows))
        weights.append(own[rows])
    if tables and not any(map(len, weights)):
        raise DataError("No fit of the batch has an estimate.")
    return found, weights


def _joined(tables: list[dict[Any, Any]]) -> dict[Any, Any]:
    shared = {name: x for name, x in tables[0].items() if all(name in table for table in tables)}
    return map_columns(lambda *parts: np.concatenate(parts), shared, *tables[1:])


class Variation(NamedTuple):
    """For a category, `rows` has a second axis of its `levels`.

    Otherwise it pairs the rows with the derivatives of their leaves, by position, that move.
    """

    rows: Any
    levels: list[Any] | None


def variation_of(population: Population, name: Any, predict: Callable[[Any], Any]) -> Variation:
    """How the encoded rows depend on one raw column. `predict` takes one such row."""
    cells = population.cells
    if name not in cells:
        known = [repr(key) for key in cells if not str(key).startswith("~")]
        raise DataError(f"The data have no column {name!r}. They have {listing(known, 12)}.")
    if np.ndim(cells[name]) != 1:
        raise DataError(f"The column {name!r} must hold one value for each row.")
    if (missing := factorised(cells[name])[0] < 0).any():
        raise DataError(
            f"{name!r} is missing in {rows_named(np.flatnonzero(missing).tolist())} of those to "
            "average over. Pass the complete rows as data=."
        )
    at = lambda column, real=None: population.encode(cells | {name: column}, real)
    known = population.known.get(name, cells[name])
    categories, levels = categories_of(population.declared.get(name, known)), factorised(known)[1]
    contrasts = lambda: _contrasts(at, name, levels, categories, len(cells[name]))
    if categories is not None or isinstance(levels[0], (bool, np.bool_, str, bytes)):
        return contrasts()
    x, known = as_column(cells[name]), as_column(known)
    for column in (x, known):
        if isinstance(column, Unreadable):
            raise DataError(f"{name!r} has no slope, since it {column.reason}.")
    rows = at(x, name)
    try:
        jax.eval_shape(predict, take(rows, 0))
        tangents = _tangents(lambda x: at(x, name), x.astype(float), *population.extent(x, known))
    except DataError, TypeError, IndexError:  # as an index, or in C(x), it has no values between
        return contrasts()
    if any(np.isinf(x).any() for x in tangents.values()):
        raise DataError(
            f"The prediction has no slope in {name!r} at some rows, where a term jumps or is "
            "infinitely steep. Use jx.predict or jx.derive to compare chosen values."
        )
    return Variation((rows, tangents), None)


def _contrasts(
    at: Callable[[Any], Any], name: Any, levels: list[Any], categories: Any, count: int
) -> Variation:
    if categories is not None:
        ranks = {level: k for k, level in enumerate(categories[0])}
        levels = sorted(levels, key=lambda level: ranks.get(level, len(ranks)))
    if len(levels) < 2:
        raise DataError(f"{name!r} has only one level, so there is nothing to contrast.")
    whole = all(isinstance(x, float) and x.is_integer() for x in levels)
    levels = list(map(int, levels)) if whole else levels
    each = (at(np.full(count, level)) for level in levels)
    return Variation(jax.tree.map(lambda *x: np.stack(x, 1), *each), levels)


def _tangents(
    at: Callable[[Any], Any], x: np.ndarray, low: Any, high: Any, spread: float
) -> dict[int, np.ndarray]:
    """The derivatives of the leaves that move with `x`; infinite where there is none.

    A formula runs outside JAX, so these are differences. The model itself is differentiated.
    """
    size = np.where(x == 0, spread, np.minimum(abs(x), spread))
    steps = _WIDE * spread, _NARROW * size, _NARROWEST * size
    # A spline has no values beyond the range that it has learned.
    low, high = np.where(low < high, low, -np.inf), np.where(low < high, high, np.inf)
    estimates = []
    for step in steps:
        step = np.maximum(step, _ROUNDING * abs(x))
        ends = np.maximum(x - step, low), np.minimum(x + step, high)
        below, above = (jax.tree.leaves(at(end)) for end in ends)
        estimates.append(
            [_slope(*pair, ends[1] - ends[0]) for pair in zip(below, above, strict=True)]
        )
    settled = (_settled(*leaf) for leaf in zip(*estimates, strict=True))
    return {k: slope for k, slope in enumerate(settled) if slope.any()}


def _slope(below: np.ndarray, above: np.ndarray, width: np.ndarray) -> tuple[Any, Any]:
    """A difference quotient, and the most that rounding may have added to it."""
    width = width.reshape(-1, *[1] * (below.ndim - 1))
    largest = np.max(abs(above * 1.0), 0, initial=0, where=np.isfinite(above))
    with np.errstate(invalid="ignore"):
        return np.nan_to_num((above * 1.0 - below) / width, nan=0), _ROUNDING * largest / width


def _settled(wide: Any, narrow: Any, narrowest: Any) -> np.ndarray:
    """The slope over the widest step that a narrower one confirms."""
    confirmed = abs(wide[0] - narrow[0]) <= _AGREEMENT * abs(wide[0]) + narrow[1]
    diverging = abs(narrowest[0]) > _DIVERGING * abs(narrow[0]) + narrowest[1]
    return np.where(confirmed, wide[0], np.where(diverging, np.inf, narrow[0]))
