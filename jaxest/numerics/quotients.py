"""Quotients, powers and logarithms whose derivatives keep within range wherever their values do.

JAX differentiates `a / b` twice through `b ** -3`, which is zero beyond 1e103. The Hessian of
`exp(t) / (1 + exp(t))` is then finite and wrong. Here each tangent meets `1 / b` at once.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxest.numerics.jaxprs import apply


@jax.custom_jvp
def _reciprocal(x: Array, partner: Array) -> Array:
    """1 / x; but NaN beside a `partner` close to overflow, where its underflow would matter."""
    return 1 / jnp.where(jnp.abs(partner) > jnp.finfo(jnp.result_type(x)).max / 1e6, jnp.nan, x)


_reciprocal.defjvps(lambda dx, inverse, *_: -(dx * inverse) * inverse, None)


@jax.custom_jvp
def _divide(a: Array, b: Array) -> Array:
    return a / b


def _divide_jvp(args: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (da, db), quotient, inverse = tangents, _divide(*args), _reciprocal(*args[::-1])
    if isinstance(db, SymbolicZero):
        return quotient, da * inverse
    slope = -(db * inverse) * quotient
    return quotient, slope if isinstance(da, SymbolicZero) else slope + da * inverse


_divide.defjvp(_divide_jvp, symbolic_zeros=True)


def as_log(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`fn`, with the derivative of a logarithm."""
    log = jax.custom_jvp(fn)
    log.defjvps(lambda dx, _, x: dx * _reciprocal(x, x))
    return log


def as_log1p(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`fn`, with the derivative of log(1 + x)."""
    log1p = jax.custom_jvp(fn)
    log1p.defjvps(lambda dx, _, x: dx * _reciprocal(1 + x, x))
    return log1p


def as_power(fn: Callable[[Array, Array], Array], log: Callable[[Array], Array]) -> Any:
    """`fn`, with the derivatives of x ** y."""
    power = jax.custom_jvp(fn)

    def by_base(dx: Array, _: Array, x: Array, y: Array) -> Array:
        large = jnp.abs(x) > 1
        divisor, exponent = jnp.where(large, x, 1), jnp.where(large | (y == 0), y, y - 1)
        return dx * _reciprocal(divisor, x) * (y * power(x, exponent))

    power.defjvps(by_base, lambda dy, value, x, _: dy * (value * log(jnp.where(x == 0, 1, x))))
    return power


_log = as_log(jnp.log)
_power = as_power(jnp.power, _log)
# The derivatives of these are sound wherever their values are finite.
SOUND: dict[str, Any] = {"div": _divide, "log": _log, "log1p": as_log1p(jnp.log1p)}


def quotient_rule(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
    """A rule for `jaxprs.run` that uses these wherever a denominator or an argument varies."""
    name = equation.primitive.name
    if any(varying) and all(jnp.issubdtype(jax.typeof(x).dtype, jnp.floating) for x in inputs):
        if name in SOUND and varying[-1]:
            return [SOUND[name](*inputs)]
        if name == "pow" and varying[0]:
            return [_power(*jnp.broadcast_arrays(*inputs))]
        if name == "integer_pow" and equation.params["y"] < 0:
            return [_divide(jnp.ones_like(*inputs), *inputs) ** -equation.params["y"]]
    return apply(equation, inputs)
