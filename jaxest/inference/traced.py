"""A user's function as a pytree: its numbers are leaves, and its code is a key for caches.

A lambda is a new object at each call, and one object may read a global that has changed. So
compiled code is found by what the function computes, never by its identity.
"""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal

from jaxest.core.errors import DataError
from jaxest.numerics.jaxprs import apply, equations
from jaxest.solvers.derivatives import Mode


@dataclasses.dataclass(frozen=True)
class _Code:
    fingerprint: Any
    jaxpr: Any = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A function with one array for its result. A `mode` of 'mixed' allows any derivative."""

    constants: list[Any]
    literals: np.ndarray  # kept out of the code, so that a loop over quantiles compiles once
    code: _Code = dataclasses.field(metadata={"static": True})
    mode: Mode = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(fn: Callable[..., Array], *args: Any) -> "Traced":
        """Trace `fn` now, on arguments of these shapes."""
        closed = jax.make_jaxpr(fn)(*args)
        jaxpr = closed.jaxpr
        literals = [atom.val for e in jaxpr.eqns for atom in e.invars if _is_float(atom)]
        names = {equation.primitive.name for equation in equations(jaxpr)}
        return Traced(
            [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts],
            np.array(literals, float),
            _Code(_fingerprint(jaxpr, lifted=True), jaxpr),
            "reverse" if "custom_vjp_call" in names else "forward" if "while" in names else "mixed",
        )

    def __call__(self, *args: Any) -> Array:
        jaxpr, literals = self.code.jaxpr, iter(self.literals)
        inputs = [*self.constants, *jax.tree.leaves(args)]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        read = lambda atom: atom.val if isinstance(atom, Literal) else known[atom]
        for equation in jaxpr.eqns:
            values = [
                next(literals).astype(atom.aval.dtype) if _is_float(atom) else read(atom)
                for atom in equation.invars
            ]
            known.update(zip(equation.outvars, apply(equation, values), strict=True))
        return read(jaxpr.outvars[0])


class Request:
    """What the caller asked for, kept so that a result can trace it again after a pickle."""

    def __init__(self, asked: Any) -> None:
        self._asked = [asked]

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(self._asked)
        except (pickle.PicklingError, AttributeError, TypeError):
            return {"_asked": []}
        return self.__dict__

    def get(self) -> Any:
        if not self._asked:
            raise DataError(
                "This result was pickled without its function, as a lambda cannot be. It keeps "
                "what was computed before; for more, compute it again from its .fit."
            )
        return self._asked[0]


def _is_float(atom: Any) -> bool:
    aval: Any = atom.aval
    return isinstance(atom, Literal) and aval.shape == () and aval.dtype.kind == "f"


def _fingerprint(jaxpr: Any, lifted: bool = False) -> tuple:
    numbers: dict[Any, int] = {}

    def name(atom: Any, lifted: bool = False) -> Any:
        if not isinstance(atom, Literal):
            return numbers.setdefault(atom, len(numbers)), str(atom.aval)
        return str(atom.aval), None if lifted and _is_float(atom) else _value(atom.val)

    def options(equation: Any) -> tuple:
        if equation.primitive.name.startswith("custom_") and "call_jaxpr" in equation.params:
            body = equation.params["call_jaxpr"]  # its derivative rule is wrapped anew each time
            return _option(body), getattr(body, "jaxpr", body).debug_info.func_src_info
        return tuple((key, _option(value)) for key, value in sorted(equation.params.items()))

    return (
        tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(
            (e.primitive, options(e), *(name(a, lifted) for a in e.invars), *map(name, e.outvars))
            for e in jaxpr.eqns
        ),
        tuple(map(name, jaxpr.outvars)),
    )


def _option(value: Any) -> Any:
    if hasattr(value, "eqns"):
        constants = tuple(map(_value, getattr(value, "consts", ())))
        return _fingerprint(getattr(value, "jaxpr", value)), constants
    if isinstance(value, (tuple, list)):
        return tuple(map(_option, value))
    return _value(value) if value.__hash__ is None else value


def _value(x: Any) -> Any:
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    array = np.asarray(x)
    return repr(x) if array.dtype == object else (array.shape, array.tobytes())
