"""Tables and series of pandas, polars and Arrow, seen alike."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np

from jaxest.core.errors import DataError

_library = nw.dependencies
_PLAIN = (dict, tuple, list, np.ndarray, jax.Array)


class Unreadable(NamedTuple):
    """A column of text or dates, say. It is an error only if the model reads it."""

    shape: tuple[int, ...]
    reason: str


def _is(data: Any, library: str, *kinds: str) -> bool:
    """`isinstance`, for the classes of a library that need not be installed."""
    module = sys.modules.get(library)
    return module is not None and any(isinstance(data, getattr(module, kind)) for kind in kinds)


def is_frame(data: Any) -> bool:
    """Whether `data` is a pandas, polars or Arrow table, lazy or not."""
    return not isinstance(data, _PLAIN) and (
        _library.is_into_dataframe(data)
        or _is(data, "polars", "LazyFrame")
        or _is(data, "pyarrow", "RecordBatch", "RecordBatchReader")
    )


def is_series(data: Any) -> bool:
    """Whether `data` is a column of such a table."""
    return not isinstance(data, _PLAIN) and (
        _library.is_into_series(data) or _is(data, "pyarrow", "Array")
    )


def collected(data: Any) -> Any:
    """A lazy table as an eager one. Do it once: a second reading may give other rows."""
    if isinstance(data, _PLAIN):
        return data
    if _is(data, "polars", "LazyFrame"):
        return data.collect()
    return data.read_all() if _is(data, "pyarrow", "RecordBatchReader") else data


def _items(table: Any) -> list[tuple[Any, Any]]:
    table = collected(table)
    # narwhals refuses a table in which any name is repeated.
    if isinstance(table, Mapping) or _is(table, "pandas", "DataFrame"):
        items = list(table.items())
    elif _is(table, "pyarrow", "Table", "RecordBatch"):
        items = list(zip(table.schema.names, table.columns, strict=True))
    else:
        items = [(x.name, x.to_native()) for x in nw.from_native(table).iter_columns()]
    if len({type(name) for name, _ in items}) > 1:  # JAX sorts the keys of a dict
        return [(str(name), column) for name, column in items]
    return items


def names_of(table: Any) -> tuple[Any, ...]:
    """The names of a frame's or a mapping's columns, in its own order and with any repeats."""
    return tuple(name for name, _ in _items(table))


def as_table(data: Any) -> Any:
    """Anything with named columns as a dict of them, in its own order; other data as they are."""
    if isinstance(data, np.ndarray):
        return {name: data[name] for name in data.dtype.names} if data.dtype.names else data
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        names = dict.fromkeys(name for record in data for name in record)
        data = {name: [record.get(name) for record in data] for name in names}
    if not (isinstance(data, Mapping) or is_frame(data)):
        return data
    table: dict[Any, Any] = {}
    for name, column in _items(data):
        if name in table and not _same(table[name], column):
            column = Unreadable((len(column),), "is the name of several columns. Rename them")
        table[name] = column
    return table


def _same(column: Any, other: Any) -> bool:
    return type(column) is type(other) and is_series(column) and column.equals(other)


def in_order(data: Any, names: Sequence[Any]) -> Any:
    """A frame that has just these columns, with them in this order; other data as they are."""
    if not is_frame(data) or (own := names_of(data)) == tuple(names):
        return data
    if len(own) != len(names) or set(own) != set(names) or len(set(own)) < len(own):
        return data
    places = [own.index(name) for name in names]
    if _is(data, "pandas", "DataFrame"):
        return data.iloc[:, places]
    return data.select(places) if _is(data, "pyarrow", "Table", "RecordBatch") else data[:, places]


def _as_arrow(series: Any) -> Any:
    """The series as a chunked array if Arrow holds it, and otherwise None."""
    if hasattr(getattr(series, "dtype", None), "pyarrow_dtype"):
        series = _library.get_pyarrow().array(series)
    if _is(series, "pyarrow", "Array"):
        return _library.get_pyarrow().chunked_array([series])
    return series if _is(series, "pyarrow", "ChunkedArray") else None


def values_of(column: Any) -> np.ndarray:
    """The cells of any column. A missing one is NaN, NaT, None or pandas' NA."""
    if isinstance(getattr(column, "dtype", None), np.dtype) and not np.ma.is_masked(column):
        return np.asarray(column)
    if (arrow := _as_arrow(column)) is not None:
        # Undecoded, a null among categories would come out as one of them.
        return (arrow.cast(arrow.type.value_type) if _is_coded(arrow) else arrow).to_numpy()
    if is_series(column):
        return nw.from_native(column, series_only=True).to_numpy()
    if np.ma.is_masked(column):
        numeric = column.dtype.kind in "biuf"
        return column.astype(float if numeric else object).filled(np.nan)
    array = np.asarray(column)
    # Beside text in a list, NumPy would spell NaN as 'nan'.
    spelled = array.dtype.kind == "U" and isinstance(column, (list, tuple))
    return np.asarray(column, object) if spelled else array


def shape_of(column: Any) -> tuple[int, ...]:
    """The shape of any column, without converting a series."""
    return (len(column),) if is_series(column) else np.shape(column)


def _is_coded(arrow: Any) -> bool:
    return _library.get_pyarrow().types.is_dictionary(arrow.type)


def categories_of(column: Any) -> tuple[list[Any], bool] | None:
    """A categorical column's levels, and whether they are ranked; None for any other column."""
    if (arrow := _as_arrow(column)) is not None:
        if not _is_coded(arrow):
            return None
        levels = (level for chunk in arrow.chunks for level in chunk.dictionary.to_pylist())
        return [x for x in dict.fromkeys(levels) if x is not None], arrow.type.ordered
    if _is(column, "polars", "Series"):
        series = nw.from_native(column, series_only=True)
        if isinstance(series.dtype, nw.Enum):
            return list(series.dtype.categories), True
        # A polars Categorical has no order of its own, and its levels are shared between columns.
        coded = series.dtype == nw.Categorical
        return (sorted(series.drop_nulls().unique().to_list()), False) if coded else None
    dtype: Any = getattr(column, "dtype", None)
    return (list(dtype.categories), dtype.ordered) if hasattr(dtype, "categories") else None


def _indexes(parts: Iterable[tuple[Any, Any]], label: str) -> Iterator[tuple[str, Any]]:
    for key, part in parts:
        if part is None or isinstance(part, np.ndarray):
            continue
        if isinstance(part, (Mapping, tuple)):
            inner = enumerate(part) if isinstance(part, tuple) else part.items()
            yield from _indexes(inner, "column {!r}")
        elif _is(part, "pandas", "Series", "DataFrame"):
            yield label.format(key), part.index


def check_indexes(**parts: Any) -> None:
    """Refuse pandas objects whose rows match one way by position and another by label."""
    seen: list[tuple[str, Any]] = []
    for name, index in _indexes(parts.items(), "the {}"):
        if any(index.equals(other) for _, other in seen):
            continue
        for first, other in seen:
            if len(index) == len(other) and set(index) == set(other):
                raise DataError(
                    f"The index of {name} has the same labels as that of {first}, in another "
                    "order. Match the rows by label with .reindex(other.index), or by position "
                    "with .to_numpy()."
                )
        seen.append((name, index))
