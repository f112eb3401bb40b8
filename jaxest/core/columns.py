"""Turn data as people have it into plain arrays."""

import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np

from jaxest.core.errors import DataError
from jaxest.runtime.tracing import is_array, is_tracer, namespace

_SHOWN = 100  # how many cells to search for an example


class Unreadable(NamedTuple):
    """A column of text or dates. It is an error only if the model reads it."""

    shape: tuple[int, ...]
    reason: str


class Columns(NamedTuple):
    """A dataset as flat leaves: arrays, `Unreadable` columns, or plain Python values."""

    leaves: list[Any]
    structure: Any
    order: tuple[str, ...] | None  # a data frame's columns, as it orders them


def is_frame(data: Any) -> bool:
    """Whether `data` is a pandas, polars or Arrow table."""
    return not isinstance(data, (dict, tuple, list, np.ndarray, jax.Array)) and (
        nw.dependencies.is_into_dataframe(data)
    )


def read(data: Any) -> Columns:
    """Flatten a dataset."""
    tree = _as_tree(data)
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Unreadable))
    return Columns(leaves, structure, tuple(tree) if is_frame(data) else None)


def as_arrays(data: Any) -> Any:
    """The dataset with each column an array, and without its text columns."""
    leaves, structure, _ = read(data)
    return jax.tree.unflatten(structure, [None if isinstance(x, Unreadable) else x for x in leaves])


def column_names(structure: Any) -> list[str]:
    """How to refer to each leaf in a message."""
    paths = jax.tree.leaves_with_path(jax.tree.unflatten(structure, range(structure.num_leaves)))
    keys = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
    return [f"column {key!r}" if key else "the data" for key in keys]


def _as_tree(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: _as_tree(value) for key, value in data.items()}
    if isinstance(data, tuple) and not all(isinstance(x, numbers.Real) for x in data):
        parts = map(_as_tree, data)
        return type(data)(*parts) if hasattr(data, "_fields") else tuple(parts)
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        return {key: as_column([record.get(key) for record in data]) for key in data[0]}
    if isinstance(data, np.ndarray) and data.dtype.names:
        return {name: as_column(data[name]) for name in data.dtype.names}
    if is_frame(data):
        frame = nw.from_native(data, eager_only=True)
        return {name: _from_series(frame.get_column(name)) for name in frame.columns}
    if data is None or type(data) in (int, bool, str):
        return data
    return as_column(data)


def as_column(values: Any) -> Any:
    """One column as a numeric array, with NaN for what is missing; or `Unreadable`."""
    if is_tracer(values):
        return values
    if np.ma.isMaskedArray(values) and values.dtype.kind in "biuf":
        return (
            np.ma.filled(values.astype(float), np.nan) if np.ma.is_masked(values) else values.data
        )
    if not is_array(values):
        if nw.dependencies.is_into_series(values):
            return _from_series(nw.from_native(values, series_only=True))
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
    if series.dtype == nw.String:
        return _unreadable((len(series),), series.drop_nulls().head(_SHOWN).to_list())
    return as_column(series.to_numpy())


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
        if isinstance(item, (numbers.Number, np.bool_)):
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
    advice = "Convert it to real numbers: a date to days since some origin, say"
    return Unreadable(shape, f"holds values that are not real numbers, such as {example}. {advice}")
