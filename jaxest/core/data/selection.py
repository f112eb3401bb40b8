"""Take rows and columns from data of any kind, and keep their kind."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from jaxest._runtime.tracing import is_array
from jaxest.core.data.frames import (
    Unreadable,
    as_table,
    categories_of,
    is_frame,
    is_series,
    names_of,
    shape_of,
    values_of,
)


def _is_column(value: Any) -> bool:
    return isinstance(value, list) or is_series(value) or np.ndim(value) > 0


def map_columns(fn: Callable[..., Any], data: Any, *others: Any) -> Any:
    """Apply `fn` to each frame or column in dicts and tuples. What holds for all rows stays."""
    if isinstance(data, Mapping):
        return {k: map_columns(fn, x, *(other[k] for other in others)) for k, x in data.items()}
    if isinstance(data, Unreadable):
        return data
    if isinstance(data, tuple) and not all(map(np.isscalar, data)):
        parts = [map_columns(fn, *each) for each in zip(data, *others, strict=True)]
        return data._make(parts) if hasattr(data, "_make") else tuple(parts)
    return fn(data, *others) if is_frame(data) or _is_column(data) else data


def columns_in(data: Any) -> list[Any]:
    """Whatever has an axis of rows. A frame counts as one."""
    found: list[Any] = []
    map_columns(found.append, data)
    return found


def rows_of(data: Any, rows: np.ndarray) -> Any:
    """The data at these positions."""

    def taken(x: Any) -> Any:
        if is_array(x):
            return x[rows]
        if hasattr(x, "take"):  # pandas and Arrow
            return x.take(rows)
        return x[rows] if is_frame(x) or is_series(x) else values_of(x)[rows]

    return map_columns(taken, data)


def without(table: Any, names: Sequence[Any]) -> Any:
    """A frame or a dict, less these columns."""
    if not is_frame(table):
        return {name: x for name, x in table.items() if name not in names}
    kept = [k for k, name in enumerate(names_of(table)) if name not in names]
    if hasattr(table, "iloc"):
        return table.iloc[:, kept]
    return table[:, kept] if nw.dependencies.is_polars_dataframe(table) else table.select(kept)


def like(original: Any, table: Mapping[Any, Any]) -> Any:
    """A dict of arrays as a frame of the `original`'s library, if that is a frame."""
    if not is_frame(original):
        return table
    library = nw.get_native_namespace(nw.from_native(without(original, names_of(original))))
    return nw.from_dict(table, backend=library).to_native()


def as_cells(data: Any) -> Any:
    """The data with each column a NumPy array, of text or dates too."""
    table = as_table(data)
    if isinstance(table, Mapping):
        table = {name: x for name, x in table.items() if not isinstance(x, Unreadable)}
    return map_columns(values_of, table)


def factorised(column: Any) -> tuple[np.ndarray, list[Any]]:
    """A code for each cell, or -1 if it is missing; and the distinct values that they stand for.

    Those are in the order of a categorical column's levels, and otherwise sorted.
    """
    if type(column) is np.ndarray and column.dtype.kind in "biuf":  # whose cells may all differ
        values, codes = np.unique(column, return_inverse=True)
        return np.where(column == column, codes, -1), values[values == values].tolist()
    codes, found = _distinct(column)
    is_missing = lambda x: x is None or type(x).__name__ == "NAType" or x != x
    present = [k for k, x in enumerate(found) if not is_missing(x)]
    if categories := categories_of(column):
        ranks = {level: k for k, level in enumerate(categories[0])}
        present.sort(key=lambda k: ranks[found[k]])
    else:
        present.sort(key=lambda k: (isinstance(found[k], str), found[k]))
    places = np.full(len(found) + 1, -1)
    places[present] = np.arange(len(present))
    return places[codes], [found[k] for k in present]


def numbered(labels: Any) -> np.ndarray:
    """The codes of `factorised`, for labels of any shape."""
    shape = shape_of(labels)
    return factorised(labels if len(shape) == 1 else values_of(labels).ravel())[0].reshape(shape)


def _distinct(column: Any) -> tuple[np.ndarray, list[Any]]:
    if hasattr(column, "factorize"):  # pandas, which hashes text without converting it
        codes, found = column.factorize()
        return codes, found.tolist()
    values = values_of(column)
    if values.dtype == object:
        seen: dict[Any, int] = {}
        return np.array([seen.setdefault(x, len(seen)) for x in values], int), list(seen)
    _, first, codes = np.unique(values, return_index=True, return_inverse=True)
    if is_series(column):  # whose own cells are dates, or integers in spite of a null
        own = rows_of(column, first)
        return codes, own.to_pylist() if hasattr(own, "to_pylist") else own.to_list()
    return codes, list(values[first]) if values.dtype.kind in "mM" else values[first].tolist()
