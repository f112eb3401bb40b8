"""Ways to give an elementwise function derivatives that are cheap, and right in both modes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

Function = Callable[..., Array]

SEAMLESS = "jaxest_seamless"


def seamless(fn: Callable[..., Any]) -> jax.custom_jvp:
    """`jax.custom_jvp(fn)`, marked as a function whose branches agree where they meet.

    Its comparisons then need no exact arguments, and a logarithm before them can be a fast one.
    """
    named = lambda *args: fn(*args)
    named.__name__ = named.__qualname__ = SEAMLESS
    return jax.custom_jvp(named)


def as_float(x: Any) -> Array:
    """`x` as an array of the default floating-point type."""
    return jnp.asarray(x, float)


def _moving(tangents: Sequence[Any]) -> tuple[int, ...]:
    return tuple(k for k, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero))


def _chain(value: Array, slopes: Sequence[Array], tangents: Sequence[Array]) -> Array:
    first, *rest = (slope * tangent for slope, tangent in zip(slopes, tangents, strict=True))
    return jnp.broadcast_to(sum(rest, first), value.shape)


def with_slopes(*slopes: Function) -> Callable[[Function], Function]:
    """Give a function one partial derivative for each argument.

    Only those that are needed are evaluated, so that a slope in the data costs nothing, and
    cannot spoil a slope in the parameters.
    """

    def decorate(fn: Function) -> Function:
        inner = seamless(jax.jit(fn))

        def rule(args: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
            value, moving = inner(*args), _moving(tangents)
            found = [slopes[k](*args) for k in moving]
            return value, _chain(value, found, [tangents[k] for k in moving])

        inner.defjvp(rule, symbolic_zeros=True)
        return functools.wraps(fn)(lambda *args: inner(*map(as_float, args)))

    return decorate


def piecewise(fn: Function) -> Function:
    """Take a function's partial derivatives in forward mode, whatever mode the caller uses.

    A branch that `where` discards then cannot leak NaN, and the cost of the function does not
    grow with the number of parameters behind its arguments.
    """
    inner = _by_partials(fn, loops=False)
    return functools.wraps(fn)(lambda *args: inner(*map(as_float, args)))


def looping(fn: Function) -> Function:
    """As `piecewise`, for a function with a `while_loop`, which has no reverse mode of its own.

    It always gets arrays of one shape, even under `vmap`, so that one loop serves them all.
    """
    inner = _by_partials(fn, loops=True)
    return functools.wraps(fn)(lambda *args: inner(*jnp.broadcast_arrays(*map(as_float, args))))


def _by_partials(fn: Callable[..., Any], loops: bool) -> Callable[..., Any]:
    fn = jax.jit(fn)
    inner = seamless(_unmapped(fn) if loops else fn)

    @functools.cache
    def extended(moving: tuple[int, ...]) -> Callable[..., Any]:
        return _by_partials(functools.partial(_together if loops else _apart, fn, moving), loops)

    def rule(args: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        moving = _moving(tangents)
        values, slopes = extended(moving)(*args)
        chain = lambda value, *slopes: _chain(value, slopes, [tangents[k] for k in moving])
        return values, jax.tree.map(chain, values, *slopes)

    inner.defjvp(rule, symbolic_zeros=True)
    return inner


def _along(fn: Any, args: Sequence[Array], moving: Sequence[int], direction: Any) -> Any:
    def moved(*new: Array) -> Any:
        changed = dict(zip(moving, new, strict=True))
        return fn(*(changed.get(k, arg) for k, arg in enumerate(args)))

    tangents = [jnp.full_like(args[k], direction[place]) for place, k in enumerate(moving)]
    return jax.jvp(moved, [args[k] for k in moving], tangents)


def _apart(fn: Any, moving: tuple[int, ...], *args: Array) -> tuple[Any, list[Any]]:
    """The values and each partial derivative, as separate expressions that XLA can fuse."""
    pairs = [_along(fn, args, [k], [1]) for k in moving]
    return pairs[0][0], [slopes for _, slopes in pairs]


def _together(fn: Any, moving: tuple[int, ...], *args: Array) -> tuple[Any, list[Any]]:
    """The values and each partial derivative, from one pass."""
    along = functools.partial(_along, fn, args, moving)
    values, slopes = jax.vmap(along, out_axes=(None, 0))(np.eye(len(moving)))
    return values, [jax.tree.map(lambda x, k=k: x[k], slopes) for k in range(len(moving))]


def _unmapped(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, for which `vmap` only adds an axis to the arguments."""
    inner = custom_vmap(fn)

    @inner.def_vmap
    def _(size: int, mapped: Sequence[bool], *args: Array) -> tuple[Any, Any]:
        lifted = [x if m else x[None] for x, m in zip(args, mapped, strict=True)]
        values = inner(*jnp.broadcast_arrays(*lifted))
        return values, jax.tree.map(lambda _: True, values)

    return lambda *args: inner(*args)
