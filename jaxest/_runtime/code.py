"""Trace the user's code as it stands now, so that compiled code is never stale.

A function may read a global, a helper or a closure that has changed since its last call. So each
public call traces it again, and its fingerprint goes among the arguments of the kernels.
"""

import abc
import contextlib
import dataclasses
import enum
import inspect
import itertools
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxest._runtime.fingerprint import Fingerprint, fingerprint
from jaxest._runtime.settings import compiling_quickly, standard
from jaxest._runtime.tracing import is_array

_PLAIN = (type(None), str, bytes, numbers.Number, np.dtype, enum.Enum, jax.ShapeDtypeStruct)

# JAX keeps the traces of jitted functions and of loop bodies, but for each value of this apart.
_edition = jax.make_user_context(0)
_editions = itertools.count(1)


class Trace(NamedTuple):
    """A closed jaxpr, the shapes of what it returns, and its fingerprint."""

    closed: Any
    shapes: Any
    fingerprint: Fingerprint


class HoldsCode(abc.ABC):
    """A pytree node through which a kernel runs the user's code."""

    @abc.abstractmethod
    def checked_fingerprints(self) -> list[Fingerprint]:
        """The fingerprints of that code. Raises if it no longer has them."""


def afresh(needed: bool = True) -> contextlib.AbstractContextManager:
    """A context in which JAX reuses no earlier trace."""
    return _edition(next(_editions)) if needed else contextlib.nullcontext()


def trace(fn: Callable[..., Any], *args: Any, numbers: bool = True) -> Trace:
    """Trace `fn` on the shapes of the arrays in `args`. `numbers` is as in `fingerprint`."""
    arrays, rest = eqx.partition(args, lambda x: is_array(x) or type(x) is jax.ShapeDtypeStruct)

    def once() -> Trace:
        whole = lambda arrays: fn(*eqx.combine(arrays, rest))
        closed, shapes = jax.make_jaxpr(whole, return_shape=True)(arrays)
        return Trace(closed, shapes, fingerprint(closed, numbers))

    # A prior may hold a likelihood, whose rewriting must not follow the kernel that checks it.
    with standard(), compiling_quickly(False):
        found = once()
        if not found.fingerprint.nested:
            return found
        with afresh():
            return once()


def fingerprint_of(fn: Callable[..., Any], *args: Any) -> Fingerprint | None:
    """The fingerprint of `fn(*args)`; None where only jaxest's own code can run."""
    check_code(args)
    return None if is_built_in((fn, args)) else trace(fn, *args).fingerprint


def check_code(tree: Any) -> list[Fingerprint]:
    """The fingerprints in a pytree. Raises if code that it holds has changed."""
    found = []
    for node in jax.tree.leaves(tree, lambda x: isinstance(x, (Fingerprint, HoldsCode))):
        if isinstance(node, HoldsCode):
            found += node.checked_fingerprints()
        elif isinstance(node, Fingerprint):
            found.append(node)
    return found


def is_built_in(value: Any) -> bool:
    """Whether a value holds no code but jaxest's, which does not change and needs no trace."""
    if isinstance(value, (*_PLAIN, Fingerprint)) or is_array(value):
        return True
    parts: Iterable[Any]
    if isinstance(value, (tuple, list, frozenset)):
        parts = value
    elif isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, PyTreeDef):
        parts = [value.unflatten([None] * value.num_leaves)]
    elif isinstance(value, type):
        return value in (float, int, bool)
    elif not str(getattr(value, "__module__", "")).startswith("jaxest."):
        return False
    elif inspect.isfunction(value):
        parts = [cell.cell_contents for cell in value.__closure__ or ()]
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, f.name, None) for f in dataclasses.fields(value) if f.compare]
    else:
        parts = getattr(value, "__dict__", {}).values()
    return not inspect.ismethod(value) and all(map(is_built_in, parts))
