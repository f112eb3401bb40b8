"""Values of Python, NumPy, JAX, pandas and formulaic, each as a list of simpler ones."""

import datetime
import decimal
import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest.core.data.frames import as_table, categories_of, is_frame, is_series, values_of
from jaxest.core.tables import require

_NUMBER_TYPES = {"float": float, "int": int, "bool": bool}


class Kind(NamedTuple):
    """`build(*parts(value))` gives the value again. `build` must run no code that `parts` name."""

    fits: Callable[[Any], bool]
    parts: Callable[[Any], Any]
    build: Callable[..., Any]


class Leaf:
    """Marks the place of a leaf in a pytree's structure."""


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kinds)


def _of(library: str, *kinds: str) -> Callable[[Any], bool]:
    def fits(value: Any) -> bool:
        module = sys.modules.get(library)
        return module is not None and any(isinstance(value, getattr(module, k)) for k in kinds)

    return fits


def _pandas() -> Any:
    return require("pandas", "frames")


def _pandas_class(name: str) -> Callable[..., Any]:
    return lambda *parts: getattr(_pandas(), name)(*parts)


def _installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def _collection(kind: type) -> Kind:
    return Kind(lambda value: type(value) is kind, list, lambda *items: kind(items))


def _in_iso_format(kind: Any) -> Kind:
    return Kind(_is(kind), lambda x: [x.isoformat()], kind.fromisoformat)


def _distinct(array: np.ndarray) -> list[Any]:
    """An array of objects as codes for its distinct cells, which then each take room once."""
    seen: dict[Any, tuple[int, Any]] = {}
    key = lambda cell: id(cell) if cell.__hash__ is None else (type(cell), cell)
    codes = [seen.setdefault(key(cell), (len(seen), cell))[0] for cell in array.flat]
    known = lambda cell: isinstance(cell, (str, int, list, np.ndarray, type(None))) or kind_of(cell)
    cells = [cell if known(cell) else str(cell) for _, cell in seen.values()]
    return [np.array(codes, np.min_scalar_type(len(seen))).reshape(array.shape), cells]


def _objects(codes: np.ndarray, cells: list[Any]) -> np.ndarray:
    return np.fromiter(cells, object, len(cells))[codes.ravel()].reshape(codes.shape)


def _index(table: Any) -> Any:
    """The labels of the rows, where pandas has any but their numbers."""
    if not _of("pandas", "Series", "DataFrame")(table):
        return None
    return None if table.index.equals(_pandas().RangeIndex(len(table))) else table.index.to_numpy()


def _series(values: np.ndarray, categories: Any, index: Any) -> Any:
    if not _installed("pandas"):
        return values
    cells = _pandas().Categorical(values, *categories) if categories else values
    return _pandas().Series(list(cells) if values.ndim > 1 else cells, index)


def _frame(columns: dict[Any, Any]) -> Any:
    """A frame of any library will do, but a dict would not match new columns by name."""
    for library, kind in (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table")):
        if _installed(library) and not any(isinstance(x, tuple) for x in columns.values()):
            return getattr(importlib.import_module(library), kind)(columns)
    return columns


def _formula_parts(spec: Any) -> list[Any]:
    terms = [[(x.expr, x.eval_method.value) for x in term.factors] for term in spec.formula]
    states = spec.encoder_state.items()
    levels = {expr: list(x["categories"]) for expr, (_, x) in states if "categories" in x}
    return [terms, levels, spec.transform_state]


def _formula(terms: list[Any], levels: dict[str, Any], state: dict[str, Any]) -> Any:
    library = require("formulaic", "frames")
    types = library.parser.types
    terms = [types.Term(types.Factor(x, eval_method=how) for x, how in term) for term in terms]
    return library.ModelSpec(
        formula=library.SimpleFormula(terms),
        encoder_state={expr: ("categorical", {"categories": x}) for expr, x in levels.items()},
        transform_state=state,
    )


def _holds_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "OT"


def _is_missing(value: Any) -> bool:
    return type(value).__name__ in ("NAType", "NaTType")


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _is_column(value: Any) -> bool:
    arrays = _of("pandas.api.extensions", "ExtensionArray")
    return is_series(value) or _of("pandas", "Index")(value) or arrays(value)


def _is_number_type(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, np.generic)


# The first that fits serves. The names are part of the format.
KINDS = {
    # A list of data can hold very many, and a member of the archive for each would be slow.
    "number": Kind(
        _is(np.float32, np.float64, np.int32, np.int64, np.bool_, np.str_),
        lambda x: [x.dtype.str, x.item()],
        lambda dtype, item: np.dtype(dtype).type(item),
    ),
    "tuple": _collection(tuple),
    "set": _collection(set),
    "frozenset": _collection(frozenset),
    "dict": Kind(_is(Mapping), lambda x: map(list, x.items()), lambda *pairs: dict(pairs)),
    "scalar": Kind(_is(np.generic), lambda x: [np.asarray(x)], lambda array: array[()]),
    "float": Kind(_is(float), lambda x: [repr(x)], float),
    "bytes": Kind(_is(bytes), lambda x: [x.hex()], bytes.fromhex),
    "range": Kind(_is(range), lambda x: [x.start, x.stop, x.step], range),
    "decimal": Kind(_is(decimal.Decimal), lambda x: [str(x)], decimal.Decimal),
    "masked": Kind(np.ma.isMaskedArray, lambda x: [x.data, x.mask], np.ma.MaskedArray),
    "objects": Kind(_holds_objects, _distinct, _objects),
    "key": Kind(
        _is_key,
        lambda x: [jax.random.key_data(x), str(jax.random.key_impl(x))],
        lambda data, name: jax.random.wrap_key_data(data, impl=name),
    ),
    "jax": Kind(_is(jax.Array), lambda x: [np.asarray(x)], jax.device_put),
    "dtype": Kind(_is(np.dtype), lambda x: [x.str], np.dtype),
    "numpy type": Kind(_is_number_type, lambda x: [np.dtype(x)], lambda dtype: dtype.type),
    "python type": Kind(
        lambda x: any(x is kind for kind in _NUMBER_TYPES.values()),
        lambda x: [x.__name__],
        _NUMBER_TYPES.__getitem__,
    ),
    "shape": Kind(_is(jax.ShapeDtypeStruct), lambda x: [x.shape, x.dtype], jax.ShapeDtypeStruct),
    "leaf": Kind(_is(Leaf), lambda _: [], Leaf),
    "structure": Kind(
        _is(jax.tree_util.PyTreeDef),
        lambda x: [x.unflatten([Leaf()] * x.num_leaves)],
        jax.tree.structure,
    ),
    "missing": Kind(_is_missing, lambda _: [], lambda: None),
    "timestamp": Kind(
        _of("pandas", "Timestamp"), lambda x: [x.isoformat()], _pandas_class("Timestamp")
    ),
    "datetime": _in_iso_format(datetime.datetime),
    "date": _in_iso_format(datetime.date),
    "time": _in_iso_format(datetime.time),
    "duration": Kind(
        _is(datetime.timedelta), lambda x: [x.days, x.seconds, x.microseconds], datetime.timedelta
    ),
    "period": Kind(_of("pandas", "Period"), lambda x: [str(x), x.freqstr], _pandas_class("Period")),
    "interval": Kind(
        _of("pandas", "Interval"),
        lambda x: [x.left, x.right, x.closed],
        _pandas_class("Interval"),
    ),
    "categories": Kind(
        _of("pandas", "CategoricalDtype"),
        lambda x: [list(x.categories), x.ordered],
        _pandas_class("CategoricalDtype"),
    ),
    "series": Kind(
        _is_column,
        lambda x: [values_of(x), categories_of(x), _index(x)],
        _series,
    ),
    "frame": Kind(is_frame, lambda x: [as_table(x)], _frame),
    "formula": Kind(_of("formulaic", "ModelSpec"), _formula_parts, _formula),
}


def kind_of(value: Any) -> str | None:
    """The name of the value's entry in `KINDS`, if it has one."""
    return next((name for name, kind in KINDS.items() if kind.fits(value)), None)
