"""Keep a dataset as it is now, whatever its owner does to it later."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

_SMALL = 1 << 14


def snapshot(data: Any, copies: Sequence[tuple[Any, Any]]) -> Any:
    """`copies` pairs arrays with copies that exist already, and may be padded at the end."""
    if isinstance(data, np.ndarray):
        for given, own in copies if data.size > _SMALL and type(data) is np.ndarray else ():
            same = isinstance(given, np.ndarray) and own.dtype == data.dtype
            if same and given.__array_interface__ == data.__array_interface__:
                return own[tuple(map(slice, data.shape))]
        return data.copy()
    if isinstance(data, Mapping):
        return {name: snapshot(column, copies) for name, column in data.items()}
    if isinstance(data, (tuple, list)) and data and not isinstance(data[0], (numbers.Number, str)):
        parts = [snapshot(part, copies) for part in data]
        return data._make(parts) if hasattr(data, "_make") else type(data)(parts)
    library = nw.dependencies
    if library.is_pandas_dataframe(data) or library.is_pandas_series(data):
        # From version 3, pandas itself copies on writing.
        return data.copy(deep=library.get_pandas().__version__.startswith("2."))
    mutable = library.is_polars_dataframe(data) or library.is_polars_series(data)
    return copy.copy(data) if mutable or isinstance(data, list) else data
