"""Turn data as people have it into plain arrays."""

import datetime
import decimal
import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np

from jaxest._runtime.tracing import is_array, is_tracer, namespace
from jaxest.core.data.frames import (
    Unreadable,
    as_table,
    check_indexes,
    collected,
    is_frame,
    is_series,
    names_of,
    values_of,
)
from jaxest.core.errors import DataError

_SHOWN = 100  # how many cells to search for an example
_REAL = (numbers.Real, decimal.Decimal, np.bool_)  # NumPy counts a duration among them


class Columns(NamedTuple):
    """A dataset as flat leaves: arrays, `Unreadable` columns, or plain Python values."""

    leaves: list[Any]
    structure: Any
    order: tuple[str, ...] | None  # a data frame's columns, as it orders them


def read(data: Any) -> Columns:
    """Flatten a dataset."""
    data = collected(data)
    check_indexes(data=data)
    tree = _as_tree(data)
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Unreadable))
    return Columns(leaves, structure, names_of(data) if is_frame(data) else None)


def as_arrays(data: Any) -> Any:
    """The dataset with each column an array, and without its text columns."""
    leaves, structure, _ = read(data)
    return jax.tree.unflatten(structure, [None if isinstance(x, Unreadable) else x for x in leaves])


def column_keys(structure: Any) -> list[str]:
    """The name of each leaf; empty for data that are one array."""
    paths = jax.tree.leaves_with_path(jax.tree.unflatten(structure, range(structure.num_leaves)))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]


def column_names(structure: Any) -> list[str]:
    """How to refer to each leaf in a message."""
    return [f"column {key!r}" if key else "the data" for key in column_keys(structure)]


def _as_tree(data: Any) -> Any:
    if isinstance(data, Unreadable):
        return data
    if isinstance(table := as_table(data), Mapping):
        return {key: _as_tree(value) for key, value in table.items()}
    if isinstance(data, tuple) and not all(isinstance(x, numbers.Real) for x in data):
        parts = map(_as_tree, data)
        return type(data)(*parts) if hasattr(data, "_fields") else tuple(parts)
    if data is None or type(data) in (int, bool, str):
        return data
    return as_column(data)


def as_column(values: Any) -> Any:
    """One column as a numeric array, with NaN for what is missing; or `Unreadable`."""
    if is_tracer(values) or isinstance(values, Unreadable):
        return values
    if np.ma.isMaskedArray(values) and values.dtype.kind in "biuf":
        return (
            np.ma.filled(values.astype(float), np.nan) if np.ma.is_masked(values) else values.data
        )
    if not is_array(values):
        if is_series(values):
            return _from_series(values)
        if isinstance(values, (list, tuple)) and values and is_tracer(values[0]):
            return namespace().asarray(values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise DataError(
            "The data hold sequences of unequal lengths. For several datasets, pass batched=True."
        ) from None
    return array if array.dtype.kind in "biuf" else _from_objects(array)


def _from_series(series: Any) -> Any:
    # Text that NumPy does not hold is slow to convert, and seldom read.
    held = isinstance(getattr(series, "dtype", None), np.dtype)
    if not held and nw.dependencies.is_into_series(series):
        seen = nw.from_native(series, series_only=True)
        if seen.dtype == nw.String and seen.null_count() < len(seen):
            return _unreadable((len(seen),), seen.drop_nulls().head(_SHOWN).to_list())
    return as_column(values_of(series))


def _from_objects(array: np.ndarray) -> Any:
    if array.dtype.kind != "O":
        if array.dtype.name == "bfloat16":
            return array.astype(float)
        return _unreadable(array.shape, list(array.ravel()[:_SHOWN]))
    items = array.ravel()
    if len(items) and np.ndim(items[0]) and array.ndim == 1:  # a column of lists
        return as_column(list(items))
    values: Any = np.empty(len(items))
    for position, item in enumerate(items):
        if isinstance(item, _REAL) and not isinstance(item, np.timedelta64):
            values[position] = item
        elif item is None or type(item).__name__ in ("NAType", "MaskedConstant"):
            values[position] = np.nan
        else:
            return _unreadable(array.shape, list(items[position : position + _SHOWN]))
    return values.reshape(array.shape)


def reads_as_number(cell: Any) -> bool:
    """Whether a cell is a number, or the plain spelling of one."""
    return bool(re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", str(cell), re.ASCII))


def odd_one(cells: list[Any]) -> Any:
    """The cell to show from a column that is not numeric: if possible, one that made it so."""
    return next((cell for cell in cells if not reads_as_number(cell)), cells[0] if cells else "")


def _unreadable(shape: tuple[int, ...], cells: list[Any]) -> Unreadable:
    example = odd_one(cells)
    if isinstance(example, (str, bytes)):
        advice = "Convert it to numbers: integer codes or indicator columns for categories"
        return Unreadable(shape, f"holds text, such as {str(example)!r}. {advice}")
    if isinstance(example, (datetime.timedelta, np.timedelta64)):
        advice = "Give them a unit: divide by np.timedelta64(1, 'D') for days"
        return Unreadable(shape, f"holds durations, such as {example}. {advice}")
    advice = "Convert it to real numbers: for a date, (date - start) / np.timedelta64(1, 'D')"
    return Unreadable(shape, f"holds values that are not real numbers, such as {example}. {advice}")
