"""Know a traced function by what it computes, never by its name or identity."""

import dataclasses
import functools
import hashlib
import inspect
import os
import re
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxest._jaxpr.jaxprs import apply
from jaxest._runtime.tracing import is_tracer

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = tuple(f" at {folder}{os.sep}" for folder in (_PACKAGE, Path(jax.__file__).parent))
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ORDERS = 2  # a Hessian reads a derivative rule, and the rules of what that rule calls
# For each kind of function with a rule of its own: where its body and its rule are kept.
_CUSTOM = {
    "custom_jvp_call": ("call_jaxpr", "jvp_jaxpr_fun"),
    "custom_vjp_call": ("call_jaxpr", "bwd"),
    "custom_vmap_call": ("call", "call"),
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Functions with equal fingerprints can share compiled code.

    Attributes:
        digest: The same in every process. None after a pickle from other software.
        opaque: What a digest cannot see into, such as callbacks. These compare by identity.
        operations: The names of the primitives used; "vjp/while" for a loop in a `custom_vjp`.
        nested: Whether a user's function runs under `jit` or in a loop, where JAX caches it.
    """

    digest: str | None
    opaque: tuple[Any, ...] = ()
    operations: frozenset[str] = frozenset()
    nested: bool = False

    def __add__(self, other: Fingerprint) -> Fingerprint:
        return Fingerprint(
            digest(self.digest, other.digest),
            self.opaque + other.opaque,
            self.operations | other.operations,
            self.nested or other.nested,
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"opaque": (None,) * len(self.opaque), "software": software()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Other software may trace the same source to other operations.
        comparable = state.pop("software") == software()
        self.__dict__.update(state if comparable else state | {"digest": None})


@functools.cache
def software() -> str:
    """A digest of the versions that decide what a function is traced to."""
    sources = (file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py")))
    return digest(sys.version_info[:2], jax.__version__, eqx.__version__, *sources)


def digest(*parts: Any) -> str:
    """A hash of arrays and plain values that is the same in every process."""
    found = hashlib.sha256()
    for part in parts:
        if type(part) is str:
            found.update(part.encode(errors="replace") + b"\0")
            continue
        if isinstance(part, (tuple, list)):
            part = digest(*part)
        elif isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
            part = digest(jax.random.key_data(part))
        elif hasattr(part, "__array__") and not isinstance(part, type):
            array = np.asarray(part)
            found.update(
                repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            )
            part = (array.shape, array.dtype.str)
        elif callable(part):  # its name may change from run to run, and its code is traced
            part = "function"
        found.update(_ADDRESS.sub("", repr(part)).encode() + b"\0")
    return found.hexdigest()


def is_scalar_literal(atom: Any) -> bool:
    """Whether an input of an equation is a floating-point number written into the code."""
    return isinstance(atom, Literal) and atom.aval.shape == () and atom.aval.dtype.kind == "f"  # type: ignore[attr-defined]


def fingerprint(closed: Any, numbers: bool = True, orders: int = _ORDERS) -> Fingerprint:
    """Hash each value by how it is made, so that names and the order of lines do not count.

    Without `numbers`, the constants and scalar literals count only by their place.
    """
    jaxpr, reader = getattr(closed, "jaxpr", closed), _Reader(orders)
    describe = lambda k, v: f"{k} {v.aval.shape} {v.aval.dtype}"
    known = {v: describe(k, v) for k, v in enumerate([*jaxpr.invars, *jaxpr.constvars])}
    inputs, literals = list(known.values())[: len(jaxpr.invars)], 0
    if numbers:
        constants = map(reader.option, getattr(closed, "consts", ()))
        known.update(zip(jaxpr.constvars, constants, strict=False))

    def read(atom: Any, by_value: bool = True) -> str:
        nonlocal literals
        if not isinstance(atom, Literal):
            return known[atom]
        if by_value or not is_scalar_literal(atom):
            return describe(digest(np.asarray(atom.val)), atom)
        return describe(f"literal {(literals := literals + 1)}", atom)

    effects = []
    for equation in jaxpr.eqns:
        made = digest(*reader.operation(equation), *(read(a, numbers) for a in equation.invars))
        known.update((v, f"{made}{k}") for k, v in enumerate(equation.outvars))
        effects += [made] * bool(equation.effects)
    found = digest(*inputs, *effects, *map(read, jaxpr.outvars))
    return Fingerprint(found, tuple(reader.opaque), frozenset(reader.operations), reader.nested)


class _Same:
    """Objects that equal only themselves."""

    def __init__(self, *objects: Any) -> None:
        self.objects, self.ids = objects, tuple(map(id, objects))

    def __hash__(self) -> int:
        return hash(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.ids == other.ids


def _identity(value: Any) -> _Same:
    """A lambda is made anew at each trace, but the same code on the same variables is the same."""
    if not inspect.isfunction(value):
        return _Same(value)
    defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    return _Same(value.__code__, value.__globals__, *(value.__closure__ or ()), *defaults)


def _source(code: Any) -> str:
    return getattr(code, "jaxpr", code).debug_info.func_src_info or ""


def _is_library(source: str) -> bool:
    return any(folder in source for folder in _LIBRARIES)


_library_fingerprints: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


class _Reader:
    """Describes equations in words, and notes what words cannot hold."""

    def __init__(self, orders: int) -> None:
        self.orders, self.nested = orders, False
        self.opaque: list[Any] = []
        self.operations: set[str] = set()

    def operation(self, equation: JaxprEqn) -> list[str]:
        name, options = equation.primitive.name, equation.params
        self.operations.add(name)
        if name in _CUSTOM:
            return [name, *self._custom(equation)]
        if name == "jit":
            return [self.option(options["jaxpr"])]
        return [name, *(f"{key} {self.option(x)}" for key, x in sorted(options.items()))]

    def option(self, value: Any) -> str:
        if value is None or isinstance(value, (int, float, str)):
            return repr(value)
        if hasattr(value, "eqns"):
            self.nested |= not _is_library(_source(value))
            found = self._enter(value, self.orders)
            self.operations |= found.operations
            return str(found.digest)
        if isinstance(value, (tuple, list)):
            return f"({','.join(map(self.option, value))})"
        if hasattr(value, "__array__") and not isinstance(value, type) and not is_tracer(value):
            return digest(value)
        value = getattr(value, "callback_func", value)
        text = "tracer" if is_tracer(value) else repr(value)
        unseen = is_tracer(value) or _ADDRESS.search(text) or callable(value)
        # Equinox's checks call back only to raise an error, through a new closure each time.
        if unseen and getattr(value, "__module__", None) != "equinox._errors":
            self.opaque.append(_identity(value))
        return "opaque" if unseen else text

    def _enter(self, code: Any, orders: int) -> Fingerprint:
        if not _is_library(_source(code)):
            found = fingerprint(code, orders=orders)
        elif (found := _library_fingerprints.get(code)) is None:  # type: ignore[assignment]
            found = _library_fingerprints[code] = fingerprint(code)
        self.opaque += found.opaque
        self.nested |= found.nested
        return found

    def _custom(self, equation: JaxprEqn) -> list[str]:
        name = equation.primitive.name
        body, rule = (equation.params[key] for key in _CUSTOM[name])
        words = [str(self._enter(body, self.orders).digest), _source(rule).partition(" at ")[0]]
        # `defjvps` wraps the rules of anyone in a function of JAX's own.
        settled = _is_library(_source(rule)) and "custom_derivatives" not in _source(rule)
        if settled or not self.orders:
            return words
        once = name == "custom_vjp_call"  # whose second order may not exist, and is slow to trace
        try:
            traced = _rule_of(equation)
        except Exception:  # a rule may refuse to move some of its inputs, in any way
            self.operations |= {"vjp/unknown"} if once else set()
            return words
        found = fingerprint(traced, orders=0 if once else self.orders - 1)
        self.opaque += found.opaque
        self.nested |= found.nested
        self.operations |= {f"vjp/{used}" for used in found.operations if once}
        return [words[0], str(found.digest)]


def _rule_of(equation: JaxprEqn) -> Any:
    """What the equation's own rule computes. JAX traces a rule only when it is needed."""
    name, fixed = equation.primitive.name, equation.params.get("num_consts", 0)
    inputs = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]  # type: ignore[attr-defined]
    moving = [k for k in range(fixed, len(inputs)) if jnp.issubdtype(inputs[k].dtype, jnp.inexact)]

    def transformed(inputs: list[Any]) -> Any:
        start = {k: inputs[k] for k in moving}
        fn: Callable = lambda new: apply(equation, [new.get(k, x) for k, x in enumerate(inputs)])
        if name == "custom_vmap_call":
            return jax.vmap(fn)(jax.tree.map(lambda x: jnp.stack([x, x]), start))
        real = lambda new: [x for x in fn(new) if jnp.issubdtype(x.dtype, jnp.inexact)]
        if name == "custom_jvp_call":
            return jax.jvp(real, (start,), (start,))
        outputs, pull = jax.vjp(real, start)
        return outputs, pull(outputs)

    return jax.make_jaxpr(transformed)(inputs)
