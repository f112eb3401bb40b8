"""Any object as a kind and simpler parts, and so as JSON and arrays."""

import dataclasses
import enum
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxest._runtime.code import is_built_in
from jaxest.bayes.summaries import Marginals
from jaxest.core.errors import DataError
from jaxest.core.form import Form
from jaxest.core.layout import Structure
from jaxest.core.prior import PriorTerm
from jaxest.inference.traced import Request
from jaxest.storage.migration import named
from jaxest.storage.plain import KINDS, kind_of
from jaxest.storage.user_code import Absent, AbsentFunction, Code, describe, name_of

# What a result works out on first use is left out, but for these: they take the user's code.
_KEPT = ("_dense", "_message", "_messages", "_probes", "_quantiles", "bounds", "form", "moments",
         "integration_error")  # fmt: skip


@functools.cache
def _names() -> dict[int, str]:
    return {id(value): name for name, value in named().items()}


def _is_jaxests(value: Any) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return kind.__module__.startswith("jaxest.") and not issubclass(kind, Absent)


def _is_literal(value: Any) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)


def _fields(value: Any) -> dict[str, Any]:
    """An object's attributes, without those that hold for one process only."""
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    if isinstance(value, dict):
        return {"items": dict(value)}
    own, kind = dict(getattr(value, "__dict__", {})), type(value)
    if dataclasses.is_dataclass(value) and not own:  # it has slots
        own = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not _is_jaxests(value) or isinstance(value, Structure):
        return own
    cached = lambda name: isinstance(getattr(kind, name, None), functools.cached_property)
    state = {name: x for name, x in (value.__getstate__() or {}).items() if not cached(name)}
    state |= {name: own[name] for name in _KEPT if name in own}
    if isinstance(value, (Form, PriorTerm, Marginals, Request)):
        state = {k: x for k, x in state.items() if k.strip("_") not in ("recipe", "fingerprint")}
    # Nothing could show that a function passed later is the one that these were made with.
    if isinstance(value, Request) and not is_built_in(state["_asked"]):
        state["_asked"] = []
    if isinstance(value, Marginals) and not _is_jaxests(value.fn) and value.fn is not None:
        state["fn"] = AbsentFunction()
    return state


def split(value: Any) -> tuple[str, list[Any]]:
    """The kind of a value that is neither a literal, a list nor a plain array; and its parts."""
    if id(value) in _names():
        return "name", [_names()[id(value)]]
    if isinstance(value, AbsentFunction):
        return "function", []
    if _is_jaxests(value) and id(type(value)) in _names():
        if isinstance(value, enum.Enum):
            return "member", [type(value), value.name]
        return "object", [type(value), _fields(value)]
    if kind := kind_of(value):
        return kind, list(KINDS[kind].parts(value))
    if _is_jaxests(value):
        return "unnamed", []
    if jax.tree_util.all_leaves([value]):
        return "code", [name_of(value)]
    fields = _fields(value)
    return "yours", [describe(value, fields), fields]


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and kind_of(value) is None


def walk(value: Any, seen: dict[int, Any] | None = None) -> Iterator[Any]:
    """Every object that a file of `value` would hold, once."""
    seen = {} if seen is None else seen
    if _is_literal(value) or isinstance(value, np.ndarray) or id(value) in seen:
        return
    seen[id(value)] = value  # kept alive, so that no other object gets its id
    yield value
    for part in value if type(value) is list else split(value)[1]:
        yield from walk(part, seen)


class Writer:
    """Turns values into JSON that refers to `records` and `arrays` by their positions."""

    def __init__(self) -> None:
        self.records: list[list[Any]] = []
        self.arrays: list[np.ndarray] = []
        self._seen: dict[int, tuple[Any, dict[str, int]]] = {}

    def __call__(self, value: Any) -> Any:
        if _is_literal(value):
            return value
        if type(value) is list:
            return list(map(self, value))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._add(value)
        return self._seen[id(value)][1]

    def _add(self, value: Any) -> dict[str, int]:
        if _is_array(value):
            self.arrays.append(np.asarray(value))
            return {"array": len(self.arrays) - 1}
        kind, parts = split(value)
        if kind == "unnamed":
            raise TypeError(f"{type(value).__name__} has no line in jaxest/storage/migration.py.")
        self.records.append([kind, *map(self, parts)])
        return {"record": len(self.records) - 1}


class Reader:
    """The inverse of `Writer`. It calls only what `KINDS` lists, and no constructor of a model."""

    def __init__(self, records: list[list[Any]], arrays: dict[str, Any], code: Code) -> None:
        self._arrays, self._code = arrays, code
        self._built: list[Any] = []
        for kind, *parts in records:  # each refers only to those before it
            self._built.append(self._build(kind, *map(self, parts)))

    def __call__(self, node: Any) -> Any:
        if isinstance(node, dict):
            return (
                self._arrays[str(node["array"])] if "array" in node else self._built[node["record"]]
            )
        return list(map(self, node)) if isinstance(node, list) else node

    def _build(self, kind: str, *parts: Any) -> Any:
        match kind:
            case "name":
                if parts[0] not in named():
                    raise DataError(f"The file holds a {parts[0]}, which is new. Upgrade jaxest.")
                return named()[parts[0]]
            case "member":
                return parts[0][parts[1]]
            case "object":
                return _object(*parts)
            case "yours":
                return _object(self._code.kind(*parts[0]), parts[1])
            case "code":
                return self._code.thing(*parts)
            case "function":
                return AbsentFunction()
        return KINDS[kind].build(*parts)


def _object(kind: Any, fields: dict[str, Any]) -> Any:
    if issubclass(kind, tuple):
        defaults = kind._field_defaults
        return kind._make([(defaults | fields)[name] for name in kind._fields])
    if issubclass(kind, dict):
        return kind(fields["items"])
    value = object.__new__(kind)
    for name, x in fields.items():
        object.__setattr__(value, name, x)
    return value
