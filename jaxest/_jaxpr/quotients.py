"""Quotients, powers and logarithms whose derivatives keep within range wherever their values do.

JAX differentiates `a / b` twice through `b ** -3`, which is zero beyond 1e103. The Hessian of
`exp(t) / (1 + exp(t))` is then finite and wrong. Here each tangent meets `1 / b` at once.
The values are JAX's own, to the last bit.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxest._jaxpr.jaxprs import apply
from jaxest.special.rules import Function, seamless

HEADROOM = 1e6  # within this factor of overflow, a reciprocal's products start to underflow


@seamless
def _reciprocal(x: Array, partner: Array) -> Array:
    """1 / x; but NaN if x and `partner` are close to overflow, where its underflow would matter."""
    size = jnp.minimum(jnp.abs(x), jnp.abs(partner))
    close = (size > jnp.finfo(size.dtype).max / HEADROOM) & (size < jnp.inf)
    return 1 / jnp.where(close, jnp.nan, x)


_reciprocal.defjvps(lambda dx, inverse, *_: -(dx * inverse) * inverse, None)


def _with_terms(fn: Function, *terms: Function) -> Function:
    """`fn`, whose tangent is a sum of `term(tangent, value, *args)` over the arguments that move.

    JAX's `defjvps` adds the others too, and zero times the log of a negative base is NaN.
    """
    inner = seamless(fn)

    def rule(args: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        value, pairs = inner(*args), zip(terms, tangents, strict=True)
        parts = [term(t, value, *args) for term, t in pairs if not isinstance(t, SymbolicZero)]
        return value, sum(parts[1:], parts[0])

    inner.defjvp(rule, symbolic_zeros=True)
    return inner


def _as_log(fn: Function, offset: int = 0) -> Function:
    """`fn`, with the derivative of log(offset + x)."""
    return _with_terms(fn, lambda dx, _, x: dx * _reciprocal(offset + x if offset else x, x))


def as_power(fn: Function, log: Function, in_slopes: Function | None = None) -> Function:
    """`fn`, with the derivatives of x ** y. These may use a cheaper power, `in_slopes`."""

    def by_base(dx: Array, _: Array, x: Array, y: Array) -> Array:
        # A lower negative power leaves the range sooner, and 0 ** 0 has no slope.
        divisor = jnp.where(y < 0, x, 1)
        exponent = jnp.where((y < 0) | ((y == 0) & (x == 0)), y, y - 1)
        return dx * _reciprocal(divisor, divisor) * (y * (in_slopes or power)(x, exponent))

    def by_exponent(dy: Array, value: Array, x: Array, _: Array) -> Array:
        return dy * (value * log(jnp.where(x == 0, 1, x)))

    power = _with_terms(fn, by_base, by_exponent)
    return power


@functools.cache
def _inverse_power(n: int) -> Function:
    slope = lambda dx, value, x: dx * _reciprocal(x, x) * (n * value)
    return _with_terms(lambda x: lax.integer_pow(x, n), slope)


def _quotient(inverse: Function) -> Function:
    """a / b, whose tangents are multiplied by `inverse(a, b)`."""
    return _with_terms(
        lax.div,
        lambda da, _, a, b: da * inverse(a, b),
        lambda db, quotient, a, b: -(db * inverse(a, b)) * quotient,
    )


_divide = _quotient(lambda a, b: _reciprocal(b, a))
# Where all rows share the divisor, its reciprocal is formed once.
divide_by_shared = _quotient(lambda _, b: _reciprocal(b, b))
sound_log = _as_log(lax.log)
_power = as_power(lax.pow, sound_log)
_SOUND = {"div": _divide, "log": sound_log, "log1p": _as_log(lax.log1p, 1)}


def operands(equation: Any, inputs: list[Any]) -> list[Array]:
    """The inputs of an elementwise equation, in the shape and precision of its result."""
    result = equation.outvars[0].aval
    cast = lambda x: x if jax.typeof(x).dtype == result.dtype else jnp.asarray(x, result.dtype)
    return [jnp.broadcast_to(cast(x), result.shape) for x in inputs]


def is_real(equation: Any) -> bool:
    """Whether an equation has one result, of floating-point type."""
    types = [getattr(v.aval, "dtype", bool) for v in equation.outvars]
    return len(types) == 1 and bool(jnp.issubdtype(types[0], jnp.floating))


def quotient_rule(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
    """A rule for `jaxprs.run` that uses these wherever a denominator or an argument varies."""
    name = equation.primitive.name
    if any(varying) and is_real(equation):
        if name in _SOUND and varying[-1]:
            return [_SOUND[name](*inputs)]
        if name == "pow" and varying[0]:
            return [_power(*operands(equation, inputs))]
        if name == "integer_pow" and equation.params["y"] < 0:
            return [_inverse_power(equation.params["y"])(*inputs)]
    return apply(equation, inputs)
