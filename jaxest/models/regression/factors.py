"""Evaluate a formula's factors, and keep what they learn from whole columns."""

import ast
import contextlib
import functools
import zlib
from typing import Any, NamedTuple

import numpy as np

from jaxest._types import Table
from jaxest.extend import require
from jaxest.models.regression.syntax import formulaic, names_in, tree

_PROBED_ROWS = 64  # how many rows to evaluate apart from the rest
_ROUNDING = 1e-9  # the relative change in a row's value that does not count as one
# Transforms that learn nothing from a column, or keep what they learn
_ROW_BY_ROW = ("I", "C", "Q", "center", "scale", "standardize", "poly", "bs", "cc", "cr", "cs")


class Category(NamedTuple):
    """What `C(...)` gives. Its levels are settled before formulaic sees it."""

    values: Any
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


def _category(data: Any, contrasts: Any = None, **options: Any) -> Category:
    return Category(data, contrasts, **options)


# formulaic's own exp10 is the tenth power.
_OWN = {"C": _category, "exp10": lambda x: np.power(10.0, x)}


@functools.lru_cache(maxsize=1024)
def _is_plain(expr: str) -> bool:
    """Whether the code visibly treats each row alone, which spares it a slower scrutiny."""
    nodes = list(ast.walk(tree(expr)[0]))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    plain = lambda x: x in _ROW_BY_ROW or isinstance(vars(np).get(x.removeprefix("np.")), np.ufunc)
    opaque = (ast.Attribute, ast.Subscript, ast.MatMult, ast.comprehension)
    return all(plain(ast.unparse(function)) for function in called) and not any(
        isinstance(node, opaque) and node not in called for node in nodes
    )


def evaluate(expr: str, columns: Table, state: dict, learn: bool = False) -> Any:
    """The value of some code. Transforms and summaries, such as `np.mean(x)`, use the `state`."""
    layers = formulaic().utils.layered_mapping.LayeredMapping
    known: dict[str, Any] = {}
    scope = layers(known, layers(columns, name="data"), _OWN, formulaic().transforms.TRANSFORMS)
    run = functools.partial(formulaic().utils.stateful_transforms.stateful_eval, env=scope)
    if _is_plain(expr):
        return run(expr, metadata=None, state=state, spec=None)
    code, aliases = tree(expr)
    known |= {alias: columns[name] for alias, name in aliases.items() if name in columns}
    rows = {len(column) for column in columns.values()}

    class Freeze(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            node = self.generic_visit(node)
            if node is code.body or not isinstance(node, (ast.Call, ast.Attribute, ast.Subscript)):
                return node
            source = ast.unparse(node)
            key = f"summary {source}"
            if learn and key not in state and columns.keys() & set(names_in(node, aliases)):
                value = _as_summary(run(source, metadata=None, state={}, spec=None), rows)
                state.update({} if value is None else {key: value})
            if key not in state:
                return node
            # The name enters the keys of the state, so it must not depend on the data.
            known[name := f"_summary_{zlib.crc32(key.encode())}"] = state[key][()]
            return ast.Name(name, ast.Load())

    return run(ast.unparse(Freeze().visit(code)), metadata=None, state=state, spec=None)


def _as_summary(value: Any, rows: set[int]) -> np.ndarray | None:
    """The value as an array, if it is a few numbers or dates and not one for each row."""
    if isinstance(value, require("pandas", "frames").Timestamp) and value.tz is None:
        value = value.as_unit("ns").to_numpy()
    if not isinstance(value, (int, float, np.generic, np.ndarray)):
        return None
    array = np.asarray(value)
    by_row = array.ndim and len(array) in rows
    return None if by_row or array.dtype.kind not in "biufmM" else array


def cells(value: Any) -> np.ndarray:
    """A factor's value as an array with an axis of rows."""
    value = value.values if isinstance(value, Category) else value
    value = getattr(value, "__wrapped__", value)
    return np.column_stack(list(value.values())) if isinstance(value, dict) else np.asarray(value)


def checksum(value: Any) -> np.ndarray:
    """A number that tells whether a factor has the values that it had."""
    array = cells(value)
    text = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return np.asarray(zlib.crc32(text))


def reads_other_rows(expr: str, columns: Table, state: dict, value: Any) -> bool:
    """Whether a row's value changes with the rows around it, as a lag's or a rank's does."""
    if _is_plain(expr):
        return False
    whole = cells(value)
    scattered = np.arange(len(whole))[:: -max(len(whole) // _PROBED_ROWS, 2)]
    for rows in (scattered, [len(whole) // 2]):
        part = {name: x.iloc[rows].reset_index(drop=True) for name, x in columns.items()}
        with contextlib.suppress(Exception):  # code that needs more rows than these
            if _close(cells(evaluate(expr, part, state)), whole[rows]):
                continue
        return True
    return False


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind not in "biuf" or b.dtype.kind not in "biuf":
        return a.astype(str).tolist() == b.astype(str).tolist()
    size = np.max(np.abs(b * 1.0), initial=0, where=np.isfinite(b))
    return a.shape == b.shape and np.allclose(a, b, 0, _ROUNDING * size, equal_nan=True)
