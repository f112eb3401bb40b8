"""Logarithms, powers, log gamma and erf, in forms that a CPU can vectorise.

For doubles XLA calls the C library one element at a time, which is most of the cost of a typical
likelihood. These versions are plain arithmetic, accurate to a few ulps.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxest.numerics.jaxprs import enter_custom_jvp, rewrite
from jaxest.numerics.quotients import as_log, as_log1p, as_power, quotient_rule
from jaxest.numerics.special.elementary import LOG_ROOT_TWO_PI, horner
from jaxest.numerics.special.gamma import stirling_error_beyond_one
from jaxest.numerics.special.rules import piecewise

_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_MAGIC = 1.5 * 2.0**52  # adding a small integer to its bits converts that integer to a float
_SINC = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11)]
_ERF = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(13)]


def _log(x: Array, remainder: Any = None) -> Array:
    """log(x + remainder), where the remainder is below x's rounding error."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - _ROOT_HALF) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)  # near one
    magic = int(np.float64(_MAGIC).view(np.int64))
    scale = lax.bitcast_convert_type(exponent + magic, jnp.float64) - _MAGIC
    # log m = 2 artanh(s) with s = (m - 1) / (m + 1), and |s| < 0.172.
    above, below = mantissa - 1, mantissa + 1
    series = horner([2 / k for k in range(1, 21, 2)], (above / below) ** 2)
    top = scale * math.log(2) * below + above * series
    if remainder is not None:
        top += jnp.where(x < 2, remainder * below * (2 - x), 0)
    top = jnp.where(
        (x > 0) & (x < jnp.inf), top, jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    )
    # Ending on a division stops XLA from copying all this into each consumer.
    return top / jnp.where(x > 0, below, 1)


@as_log
def log(x: Array) -> Array:
    return _log(x)


@as_log1p
def log1p(x: Array) -> Array:
    total = jnp.maximum(1 + x, -1)  # the maximum keeps (1 + x) - 1 from being simplified to x
    return _log(total, x - (total - 1))


@functools.partial(as_power, log=log)
def power(x: Array, y: Array) -> Array:
    """x ** y. Its relative error is a few ulps times the size of its logarithm."""
    size, whole = jnp.abs(x), y == jnp.round(y)
    magnitude = jnp.exp(jnp.where((y == 0) | (size == 1), 0, y * log(size)))
    odd = whole & (y != 2 * jnp.round(y / 2))
    sign = jnp.where(odd & jnp.signbit(x), -1, 1)
    return magnitude / jnp.where((x < 0) & (size < jnp.inf) & ~whole, jnp.nan, sign)


def _shifted(x: Array) -> Array:
    """A point from one upward, which is x or else reached by a step or by reflection."""
    return jnp.where(x < 0, 1 - x, jnp.where(x < 1, x + 1, x))


def _sine(x: Array) -> Array:
    """|sin(pi x)| / pi where x is negative; x up to one; and one beyond."""
    r = x - jnp.round(x)
    r = jnp.where(r < 0, -r, r)
    return jnp.where(x < 0, r * horner(_SINC, r * r), jnp.where(x < 1, x, 1))


@piecewise
def lgamma(x: Array) -> Array:
    w = _shifted(x)
    main = (w - 0.5) * log(w) - w + LOG_ROOT_TWO_PI + stirling_error_beyond_one(1 / w)
    value = jnp.where(x < 0, -main, main) - log(_sine(x))
    return jnp.where(jnp.isinf(x), jnp.inf, value)


@jax.custom_jvp
def erf(x: Array) -> Array:
    beyond = jnp.sign(x) * (1 - lax.erfc(jnp.abs(x)))
    return jnp.where(jnp.abs(x) < 0.5, x * horner(_ERF, x * x), beyond)


erf.defjvps(lambda dx, _, x: dx * (_ERF[0] * jnp.exp(-x * x)))
_REPLACEMENTS: dict[str, Any] = {
    "log": log,
    "log1p": log1p,
    "pow": power,
    "lgamma": lgamma,
    "erf": erf,
}


def vector_rule(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
    """A rule for `jaxprs.run` that uses these functions wherever an argument varies."""
    name = equation.primitive.name
    if any(varying) and name == "custom_jvp_call":
        return enter_custom_jvp(equation, inputs, varying, vector_rule)
    double = lambda x: jnp.result_type(x) == jnp.float64
    if any(varying) and name in _REPLACEMENTS and all(map(double, inputs)):
        return [_REPLACEMENTS[name](*jnp.broadcast_arrays(*inputs))]
    return quotient_rule(equation, inputs, varying)


def vectorised(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with these functions wherever the argument depends on its first argument, a row."""
    return rewrite(fn, vector_rule if jax.default_backend() == "cpu" else quotient_rule)
