"""The user's classes and functions, which a file only names: passed again, or stood in for."""

import collections
import dataclasses
import functools
import inspect
import itertools
import keyword
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import equinox as eqx
import jax

from jaxest._runtime.tracing import is_array
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.model import Model
from jaxest.storage.plain import Leaf

_MARKS = ("static", "constant", "unprefixed", "stacked")  # what places a field in a layout

Fields = tuple[tuple[str, tuple[str, ...]], ...]  # each one's name and marks


class CodeNeeded(ModelError, AttributeError):
    """A loaded result was asked for something that takes code which `jx.load` was not given."""


class Absent:
    """Stands in for code that `jx.load` was not given. It keeps the fields, and nothing runs."""

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        name = name_of(self)
        raise CodeNeeded(
            f"This needs the code of {name}, which a saved file does not hold. Pass model= to "
            f"jx.load, as in jx.load(path, model={name}()), or a list of the model and any prior "
            "or function of your own."
        )

    def __getattr__(self, name: str) -> NoReturn:
        self._refuse()

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (describe(self, vars(self)),), vars(self)


class _AbsentThing(Absent):
    """A function, or an object that JAX cannot see into."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __reduce__(self) -> tuple[Any, ...]:
        return _AbsentThing, (self.__name__,)

    __call__ = Absent._refuse


class AbsentFunction:
    """Stands in for a function of the model that a result was derived with."""

    def __call__(self, model: Any) -> NoReturn:
        raise DataError(
            "This result was saved without its function. It keeps what was computed before; for "
            "more, derive it again from its posterior."
        )


def name_of(value: Any) -> str:
    """What a class, a function or an object's class is called."""
    return str(getattr(value, "__dict__", {}).get("__name__") or _own_name(value))


def _own_name(value: Any) -> str:
    if isinstance(value, functools.partial):  # it passes for a routine, but has no name
        return "partial"
    return (value if inspect.isroutine(value) or inspect.isclass(value) else type(value)).__name__


def describe(value: Any, fields: Mapping[str, Any]) -> list[Any]:
    """The name, base and fields of a pytree's class: all that it takes to stand in for it."""
    if isinstance(value, eqx.Module):
        marks = lambda field: tuple(mark for mark in _MARKS if field.metadata.get(mark))
        found = tuple((field.name, marks(field)) for field in dataclasses.fields(value))
    else:
        numeric = lambda x: any(isinstance(y, Leaf) or is_array(y) for y in jax.tree.leaves(x))
        found = tuple((name, () if numeric(x) else ("static",)) for name, x in fields.items())
    base = "model" if isinstance(value, Model) else "tuple" if isinstance(value, tuple) else "tree"
    return [type(value).__name__, base, found]


@functools.lru_cache(maxsize=256)
def _stand_in(name: str, base: str, fields: Fields) -> type:
    # Dataclasses and equinox write these words into source code, and a file could choose them.
    name, names = re.sub(r"\W", "_", name), [field for field, _ in fields]
    if not all(word.isidentifier() and not keyword.iskeyword(word) for word in names):
        raise ValueError(f"{name} cannot have the fields {names}")
    if base == "tuple":
        return collections.namedtuple(name, names)
    refuse = lambda self, *args, **options: Absent._refuse(self)
    hooks = [k for k, x in vars(Model).items() if inspect.isfunction(x) and k[0] != "_"]
    body: dict[str, Any] = {hook: refuse for hook in [*hooks, "__call__"] if hook != "replace"}
    for field, marks in fields:
        body[field] = dataclasses.field(metadata=dict.fromkeys(marks, True), kw_only=True)
    body |= {"__annotations__": dict.fromkeys(names, Any), "__module__": __name__}
    bases = Absent, Model if base == "model" else eqx.Module
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(body))


def _blank(description: list[Any]) -> Any:
    return object.__new__(_stand_in(*description))


class Code:
    """Finds what a file names among the objects that the caller passed."""

    def __init__(self, supplied: Iterable[Any]) -> None:
        self._kinds: list[type] = []
        things: dict[str, dict[int, Any]] = {}
        for value in supplied:
            kind = value if isinstance(value, type) else type(value)
            self._kinds.append(kind)
            # A constraint of the user's own is declared on the class, not held by the model.
            declared = dataclasses.fields(kind) if issubclass(kind, Model) else ()
            for thing in value, *(field.metadata.get("constraint") for field in declared):
                things.setdefault(name_of(thing), {})[id(thing)] = thing
        self._things = {name: itertools.cycle(found.values()) for name, found in things.items()}
        self._kinds = [kind for kind in self._kinds if not kind.__module__.startswith("jaxest.")]

    @property
    def classes(self) -> dict[str, type]:
        return {kind.__name__: kind for kind in self._kinds}

    def thing(self, name: str) -> Any:
        """A function or an opaque object. Those of one name, such as lambdas, come in turn."""
        return next(self._things[name]) if name in self._things else _AbsentThing(name)

    def kind(self, name: str, base: str, fields: Fields) -> type:
        """The class of this name; or a model that has been renamed, and has the same fields."""
        if base != "model":
            return self.classes.get(name) or _stand_in(name, base, fields)
        stored = [field for field, _ in fields]
        own = lambda kind: [field.name for field in dataclasses.fields(kind)]
        alike = (kind for kind in self._kinds if issubclass(kind, Model) and own(kind) == stored)
        found = self.classes.get(name) or next(alike, None)
        if found is not None and own(found) != stored:
            raise ModelError(
                f"The result was made with a {name} whose fields were {listing(stored, 12)}, and "
                f"the one passed has {listing(own(found), 12)}. Without model= it can be read."
            )
        return found or _stand_in(name, base, fields)
