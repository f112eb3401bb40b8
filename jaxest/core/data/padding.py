"""Bring datasets to shapes that compiled code can share."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.devices import fill
from jaxest._runtime.tracing import aligned_empty, is_tracer, namespace
from jaxest.core.errors import DataError
from jaxest.core.form import MISSING_INDEX, Form, is_missing


class Table(NamedTuple):
    """The columns that a model reads, with `lead` batch axes."""

    form: Form
    columns: list[Any]
    weights: Any
    lead: int

    @property
    def rows(self) -> int:
        return self.columns[0].shape[self.lead]


def bucket(rows: int) -> int:
    """The padded length. Few lengths mean few compilations."""
    if rows <= 2048:
        return max(1 << (rows - 1).bit_length(), 32)
    step = 1 << (rows - 1).bit_length() - 3
    return -(-rows // step) * step


def _extended(column: Any, axis: int, rows: int, dtype: type) -> Any:
    """A private copy with `rows` rows, the new ones copies of the first."""
    length = column.shape[axis]
    if is_tracer(column):
        index = np.where(np.arange(rows) < length, np.arange(rows), 0)
        return (column if rows == length else column.take(index, axis)).astype(dtype)
    if dtype is int and column.dtype.kind == "f":
        column = np.nan_to_num(column, nan=MISSING_INDEX)
    before = (slice(None),) * axis
    copy = aligned_empty((*column.shape[:axis], rows, *column.shape[axis + 1 :]), dtype)
    fill(copy[(*before, slice(length))], column)
    if rows > length:
        copy[(*before, slice(length, None))] = column[(*before, slice(1))] if length else 0
    return copy


def padded(table: Table, as_given: bool, rows: int | None = None) -> tuple[Table, Any]:
    form, columns, weights, lead = table
    dtypes = [form.leaves[k].dtype for k in form.used]
    if not form.rowwise:
        cast = lambda x, t: _extended(x[None], 0, 1, t)[0]
        return table._replace(columns=list(map(cast, columns, dtypes, strict=True))), None
    length = table.rows
    if length == 0 and rows is None:
        raise DataError("The data have no rows.")
    rows = rows or (length if lead or as_given else bucket(length))
    columns = [_extended(x, lead, rows, t) for x, t in zip(columns, dtypes, strict=True)]
    if weights is not None:
        weights = _extended(weights, weights.ndim - 1, rows, float)
    return Table(form, columns, weights, lead), None if lead or as_given else np.int64(length)


def grouped(tables: list[Table], as_given: bool) -> list[list[int]]:
    """Which datasets share a shape. Short ones join longer ones unless that wastes much work."""
    sets = defaultdict(list)
    for number, table in enumerate(tables):
        rows = 0 if not table.form.rowwise else table.rows if as_given else bucket(table.rows)
        sets[id(table.form), rows].append(number)
    if len({table.form.layout.size for table in tables}) > 1:
        raise DataError("The datasets of a batch must give parameters of the same shapes.")
    merged: dict[tuple[int, int], list[int]] = {}
    for (form, rows), members in sorted(sets.items(), reverse=True):
        last = next(reversed(merged), (None, 0))
        # A compilation takes about as long as fitting a few million rows.
        joins = not as_given and last[0] == form and (last[1] - rows) * len(members) < 1 << 21
        merged.setdefault(last if joins else (form, rows), []).extend(members)  # type: ignore[arg-type]
    return [sorted(members) for members in merged.values()]


def stacked(tables: list[Table], as_given: bool) -> tuple[Table, Any]:
    xp, form = namespace(), tables[0].form
    lengths = np.array([table.rows for table in tables]) if form.rowwise else np.zeros(1, int)
    equal = lengths.min() == lengths.max() and (as_given or lengths[0] > 0)
    rows = int(lengths[0]) if equal else bucket(int(lengths.max()))
    parts = [padded(table, as_given, rows)[0] for table in tables]
    columns = [xp.stack(column) for column in zip(*(t.columns for t in parts), strict=True)]
    weights = None if tables[0].weights is None else xp.stack([t.weights for t in parts])
    return Table(form, columns, weights, 1), None if equal else lengths


def cleaned(table: Table, length: Any, drop: bool) -> Table:
    """Give incomplete rows no weight if asked, and put a valid row in those that have none."""
    form, columns, weights, lead = table
    if weights is None and not drop:
        return table
    xp = namespace()
    weights = xp.ones(columns[0].shape[: lead + 1]) if weights is None else weights
    for column in columns if drop else ():
        weights = xp.where(is_missing(column).any(tuple(range(lead + 1, column.ndim))), 0, weights)
    # Weights that are batched alone share their data, so a row is idle only if it is in all.
    live = weights != 0 if weights.ndim == lead + 1 else (weights != 0).any(0)
    if length is not None:
        live = live & (np.arange(table.rows) < np.asarray(length)[..., None])
    if xp is np and (weights != 0).all():
        return table._replace(weights=weights)
    source = xp.where(live, np.arange(table.rows), xp.argmax(live, -1)[..., None])
    index = (np.arange(len(source))[:, None], source) if lead else source
    return Table(form, [xp.asarray(column)[index] for column in columns], weights, lead)
