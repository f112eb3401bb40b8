"""Divide a long table into its groups."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.tracing import is_tracer
from jaxest.core.data.frames import (
    Unreadable,
    as_table,
    categories_of,
    check_indexes,
    collected,
    is_frame,
    shape_of,
)
from jaxest.core.data.selection import columns_in, factorised, rows_of, without
from jaxest.core.errors import DataError, listing, rows_named
from jaxest.core.labels import Labels


class Split(NamedTuple):
    """A table, and its rows in the order of their groups, each of which stops at one of `ends`."""

    table: Any
    order: np.ndarray
    ends: np.ndarray

    def rows(self) -> list[np.ndarray]:
        """The positions in the table of each group's rows."""
        return np.split(self.order, self.ends[:-1])

    def part(self, index: int) -> Any:
        """One group's table."""
        start = self.ends[index - 1] if index else 0
        return rows_of(self.table, self.order[start : self.ends[index]])

    def parts(self) -> list[Any]:
        return [rows_of(self.table, rows) for rows in self.rows()]


class Division(NamedTuple):
    """The `order` and `ends` of a `Split`, in a table of so many rows as the caller gave it."""

    order: np.ndarray
    ends: np.ndarray
    length: int


def split(data: Any, by: Any, weights: Any, drop: bool) -> tuple[Split, Labels]:
    """The data without the columns `by`, in groups. `drop` leaves out rows that have no label."""
    data = collected(data)
    data = data if is_frame(data) else as_table(data)
    check_indexes(data=data, weights=weights, labels=by)
    data, columns = _label_columns(data, by)
    length = _length(data, weights, columns)
    found = [factorised(column) for column in columns.values()]
    labelled = np.ones(length, bool)
    for name, (codes, _) in zip(columns, found, strict=True):
        if (codes < 0).any() and not drop:
            where = rows_named(np.flatnonzero(codes < 0).tolist())
            raise DataError(
                f'The label {name!r} is missing in {where}. Pass missing="drop" to leave such '
                "rows out."
            )
        labelled &= codes >= 0
    if not labelled.any():
        raise DataError("The data have no rows, or none that has a label.")
    # NumPy sorts narrow integers by radix, which is several times faster.
    keys = [codes.astype(np.min_scalar_type(-len(levels) - 1)) for codes, levels in found]
    order = np.lexsort(keys[::-1])
    order = order[labelled[order]]
    changes = np.any([np.diff(codes[order]) != 0 for codes in keys], 0)
    ends = np.append(np.flatnonzero(changes) + 1, len(order))
    each = [[levels[k] for k in codes[order[ends - 1]]] for codes, levels in found]
    values = tuple(zip(*each, strict=True)) if len(each) > 1 else tuple(each[0])
    return Split(data, order, ends), Labels(tuple(columns), values)


def _label_columns(data: Any, by: Any) -> tuple[Any, dict[Any, Any]]:
    """The data that the model sees, and the columns of labels by name."""
    table = as_table(data)
    listed = isinstance(by, (list, tuple))
    if not listed and (is_tracer(by) or np.ndim(by)):
        name = getattr(by, "name", None) or "group"
        named = isinstance(table, Mapping) and name in table and _same_cells(table[name], by)
        return without(data, [name]) if named else data, {name: by}
    names = list(by) if listed else [by]
    if not isinstance(table, Mapping):
        raise DataError(
            "by names a column, so the data must be a table. For other data, pass an array with "
            "a label for each row."
        )
    if not names:
        raise DataError("by must name at least one column.")
    for name in names:
        if np.ndim(name) or name not in table:
            raise DataError(
                f"by names {name!r:.60}, which is not a column of the data. They have "
                f"{listing([repr(key) for key in table], 12)}. A list holds names of columns, and "
                "an array a label for each row."
            )
        if isinstance(table[name], Unreadable):
            raise DataError(f"by names {name!r}, which {table[name].reason}.")
    if all(name in names for name in table):
        raise DataError("The data have no columns but those that by names.")
    return without(data, names), {name: table[name] for name in names}


def _same_cells(column: Any, other: Any) -> bool:
    return not isinstance(column, Unreadable) and np.array_equal(
        factorised(column)[0], factorised(other)[0]
    )


def _length(data: Any, weights: Any, labels: Mapping[Any, Any]) -> int:
    """The number of rows, which everything that is divided must have."""
    for name, column in labels.items():
        if is_tracer(column) or (categories_of(column) is None and len(shape_of(column)) != 1):
            raise DataError(f"{name!r} must hold one label for each row, known before any trace.")
    counts = {len(column) for column in labels.values()}
    counts |= {len(column) for column in columns_in(data)}
    counts |= set() if isinstance(weights, str) else {len(x) for x in columns_in(weights)}
    if len(counts) > 1:
        raise DataError(
            f"The columns, weights and labels have unequal lengths: {listing(sorted(counts))} "
            "rows. Constant data that are not rows belong in a jx.const() field of the model."
        )
    return counts.pop()


def named_tables(data: Any) -> Labels | None:
    """The keys of a dict of tables. A dict of columns with an axis of datasets has none."""

    def is_table(value: Any) -> bool:
        if is_frame(value):
            return True
        table = as_table(value)
        return isinstance(table, Mapping) and any(np.ndim(x) == 1 for x in columns_in(table))

    if isinstance(data, Mapping) and data and all(map(is_table, data.values())):
        return Labels(("dataset",), tuple(data))
    return None
