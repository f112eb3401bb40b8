"""Read which group and which step each row belongs to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.tracing import is_tracer
from jaxest.core.data.columns import as_column
from jaxest.core.data.frames import Unreadable, as_table, values_of
from jaxest.core.data.selection import numbered
from jaxest.core.effects.fields import effects_of
from jaxest.core.errors import DataError, listing, rows_named
from jaxest.core.model import Model

_EXACT = 2**53  # whole numbers below this stay distinct as floats
_UNEVEN = 2e-3  # of a step, which covers months written as fractions of a year to four places


def columns_of(model: Model) -> tuple[list[str], list[str]]:
    """The columns of group labels, and those of steps, that the model's effects read."""
    effects = [found.effect for found in effects_of(model).values()]
    steps = dict.fromkeys(x.over for x in effects if x.over)
    return [*dict.fromkeys(name for x in effects for name in x.by if name not in steps)], [*steps]


def with_numeric_labels(model: Model, data: Any) -> Any:
    """The data with numbers for the labels that compiled code could not hold, such as text."""
    groups, steps = columns_of(model)
    if not (groups or steps):
        return data
    table = as_table(data)
    for name in [*groups, *steps]:
        if not isinstance(table, Mapping) or name not in table:
            names = [repr(key) for key in table] if isinstance(table, Mapping) else []
            has = f"They have {listing(names, 12)}." if names else "Pass a dict or a data frame."
            raise DataError(f"An effect is by {name!r}, which is not a column of the data. {has}")
        if isinstance(table[name], Unreadable):
            raise DataError(f"An effect is by {name!r}, which {table[name].reason}.")
    table = dict(table)
    table |= {name: _as_labels(table[name]) for name in groups}
    return table | {name: _as_steps(name, table[name]) for name in steps}


def _as_labels(column: Any) -> Any:
    if is_tracer(column):
        return column
    values = values_of(column)
    numbers = as_column(values) if values.dtype.kind in "biufO" else None
    if isinstance(numbers, np.ndarray) and not (np.abs(numbers.astype(float)) >= _EXACT).any():
        return numbers
    codes = numbered(column)
    return np.where(codes < 0, np.nan, codes)


def _as_steps(name: str, column: Any) -> Any:
    """Numbers as they are, and evenly spaced dates as the count of steps from the first."""
    if is_tracer(column):
        return column
    values = values_of(column)
    if values.dtype == object and all(hasattr(x, "isoformat") for x in values.ravel()[:1]):
        values = values.astype("datetime64[us]")
    if values.dtype.kind not in "mM":
        if isinstance(numbers := as_column(values), Unreadable):
            raise DataError(f"A process is over {name!r}, which {numbers.reason}.")
        return numbers
    known = np.unique(values[~np.isnat(values)])
    if len(np.unique(np.diff(known))) > 1:
        raise DataError(
            f"The dates in {name!r} are unevenly spaced, so the length of a step is not known. "
            "Count the steps in whole numbers, such as days or months since a start. Gaps in "
            "those are unobserved steps."
        )
    return np.where(np.isnat(values), np.nan, np.searchsorted(known, values))


def step_numbers(name: str, values: np.ndarray) -> np.ndarray:
    """The values of a process's column, in steps from the least."""
    distinct = np.unique(values)
    if not np.isfinite(distinct).all():
        raise DataError(f"A process is over {name!r}, which has infinite values.")
    gaps = np.diff(distinct.astype(float))
    if (distinct % 1 == 0).all() or not len(gaps):
        return (values - distinct[0]).astype(np.int64)
    # Arithmetic may have rounded one step in two ways.
    rounding = 8 * np.spacing(np.abs(distinct).max())
    gaps = gaps[gaps > min(rounding, gaps.max() / 2)]
    if np.ptp(gaps) > _UNEVEN * gaps.max() + rounding:
        raise DataError(
            f"The values of {name!r} are unevenly spaced, with gaps from {gaps.min():g} to "
            f"{gaps.max():g}. A process takes equal steps: count them in whole numbers, where a "
            "gap is an unobserved step."
        )
    return np.round((values - distinct[0]) / gaps.mean()).astype(np.int64)


class Levels(NamedTuple):
    """The values that one effect takes in a dataset.

    Attributes:
        codes: Which of them each row has.
        rows: For each, a row that has it; for an unobserved step, the last row before it.
        ahead: How many steps it lies beyond that row.
        begins: Whether it is the first of its chain, as every plain effect is.
    """

    codes: np.ndarray
    rows: np.ndarray
    ahead: np.ndarray
    begins: np.ndarray

    def among(self, rows: np.ndarray, levels: np.ndarray) -> Levels:
        """Those of some whole groups, which have these `rows` and `levels`, both in order."""
        codes, own = np.searchsorted(levels, self.codes[rows]), self.rows[levels]
        return Levels(codes, np.searchsorted(rows, own), self.ahead[levels], self.begins[levels])


def combined(columns: list[np.ndarray], count: int) -> np.ndarray:
    """A code from zero for each distinct combination in `count` rows, in sorted order."""
    codes = np.zeros(count, np.int64)
    for column in columns:
        own = np.unique(column, return_inverse=True)[1]
        codes = np.unique(codes * count + own, return_inverse=True)[1] if codes.any() else own
    return codes


def require_labels(name: str, values: np.ndarray, rows: np.ndarray) -> None:
    """Refuse a column that lacks a label in any of these rows."""
    if len(lacking := rows[values[rows] != values[rows]]):
        raise DataError(
            f"The label in column {name!r} is missing at {rows_named(lacking.tolist())}. Fill it "
            'in, or pass missing="drop" to leave such rows out.'
        )


def group_levels(groups: np.ndarray) -> Levels:
    """One level for each group."""
    rows = np.unique(groups, return_index=True)[1]
    return Levels(groups, rows, np.zeros(len(rows), int), np.ones(len(rows), bool))


def chain_lengths(groups: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's first step, and its number of steps, observed or not."""
    first, last = np.full(groups.max() + 1, steps.max()), np.zeros(groups.max() + 1, np.int64)
    np.minimum.at(first, groups, steps)
    np.maximum.at(last, groups, steps)
    return first, last - first + 1


def chain_levels(groups: np.ndarray, steps: np.ndarray) -> Levels:
    """One level for each step of each group's chain, from its first row to its last."""
    first, lengths = chain_lengths(groups, steps)
    starts, levels = np.cumsum(lengths) - lengths, np.arange(lengths.sum())
    codes = (starts - first)[groups] + steps
    observed, rows = np.unique(codes, return_index=True)
    before = np.searchsorted(observed, levels, side="right") - 1
    return Levels(codes, rows[before], levels - observed[before], np.isin(levels, starts))
