"""Logarithms that a CPU can vectorise.

XLA calls the C library for a double's logarithm one element at a time, which is most of the
cost of a typical likelihood. These versions are plain arithmetic, accurate to a few ulps.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxest.numerics.jaxprs import apply, rewrite

_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_MAGIC = 1.5 * 2.0**52  # adding a small integer to its bits converts that integer to a float


def _log(x: Array, remainder: Any = None) -> Array:
    """log(x + remainder), where the remainder is below x's rounding error."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - _ROOT_HALF) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)  # near one
    magic = int(np.float64(_MAGIC).view(np.int64))
    scale = lax.bitcast_convert_type(exponent + magic, jnp.float64) - _MAGIC
    # log m = 2 artanh(s) with s = (m - 1) / (m + 1), and |s| < 0.172.
    above, below = mantissa - 1, mantissa + 1
    square = (above / below) ** 2
    series = 2 / 19 * square + 2 / 17
    for k in range(7, -1, -1):
        series = series * square + 2 / (2 * k + 1)
    top = scale * math.log(2) * below + above * series
    if remainder is not None:
        top += jnp.where(x < 2, remainder * below * (2 - x), 0)
    top = jnp.where(
        (x > 0) & (x < jnp.inf), top, jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    )
    # Ending on a division stops XLA from copying all this into each consumer.
    return top / jnp.where(x > 0, below, 1)


@jax.custom_jvp
def log(x: Array) -> Array:
    return _log(x)


@jax.custom_jvp
def log1p(x: Array) -> Array:
    total = jnp.maximum(1 + x, -1)  # the maximum keeps (1 + x) - 1 from being simplified to x
    return _log(total, x - (total - 1))


@jax.custom_jvp
def logaddexp(a: Array, b: Array) -> Array:
    gap = a - b
    return jnp.where(jnp.isnan(gap), a + b, jnp.maximum(a, b) + log1p(jnp.exp(-jnp.abs(gap))))


def _logaddexp_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    total = logaddexp(*primals)
    finite = lambda x: jnp.where(x == jnp.inf, 0, x)
    shares = [jnp.exp(finite(x) - finite(total)) for x in primals]
    return total, shares[0] * tangents[0] + shares[1] * tangents[1]


log.defjvps(lambda dx, _, x: dx / x)
log1p.defjvps(lambda dx, _, x: dx / (1 + x))
logaddexp.defjvp(_logaddexp_jvp)


def vectorised(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with these logarithms wherever the argument depends on its first argument, a row."""

    def rule(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
        name = equation.primitive.name
        if name == "custom_jvp_call":
            traced = equation.params["call_jaxpr"].jaxpr.debug_info
            name = traced.func_name if "/jax/_src/" in traced.func_src_info else name
        replacement = {"log": log, "log1p": log1p, "logaddexp": logaddexp}.get(name)
        if replacement and any(varying) and all(jnp.result_type(x) == jnp.float64 for x in inputs):
            return [replacement(*jnp.broadcast_arrays(*inputs))]
        return apply(equation, inputs)

    return rewrite(fn, rule)
