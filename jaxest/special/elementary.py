"""Logarithms and exponentials whose values and derivatives survive cancellation and overflow."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc

from jaxest.special.rules import piecewise, with_slopes

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_NEAR = 0.125  # within this of one, a logarithm comes from its series


def horner(coefficients: Sequence[float], x: Array) -> Array:
    """The polynomial with these coefficients, the constant one first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _sigmoid_slope(x: Array) -> Array:
    small = jnp.exp(-jnp.abs(x))
    return small / (1 + small) ** 2


@with_slopes(_sigmoid_slope)
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), with a slope that keeps its digits on both sides."""
    small = jnp.exp(-jnp.abs(x))
    return jnp.where(jnp.signbit(x), small, 1) / (1 + small)


@with_slopes(lambda x: -_sigmoid_slope(x))
def sigmoid_complement(x: Array) -> Array:
    """sigmoid(-x), written so that it shares its exponential with sigmoid(x)."""
    small = jnp.exp(-jnp.abs(x))
    return jnp.where(jnp.signbit(x), 1, small) / (1 + small)


@with_slopes(sigmoid_complement)
def log_sigmoid(x: Array) -> Array:
    """-log(1 + exp(-x)), the log of the logistic distribution function."""
    return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


@with_slopes(jnp.exp)
def _expm1(x: Array) -> Array:
    return jnp.expm1(x)  # whose own slope, its value plus one, cancels for negative x


@piecewise
def expm1_ratio(x: Array) -> Array:
    """(exp(x) - 1) / x, smooth through zero, where it is one."""
    series = horner([1 / math.factorial(k) for k in range(1, 13)], x)
    return jnp.where(jnp.abs(x) < _NEAR, series, _expm1(x) / x)


@with_slopes(lambda x: jnp.exp(x) / _expm1(x))
def log1mexp(x: Array) -> Array:
    """log(1 - exp(x)) for x <= 0: the log of the complement of a log probability."""
    return jnp.where(x > -math.log(2), jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(x)))


@piecewise
def log1mexp_of_log(z: Array) -> Array:
    """log(1 - exp(-exp(z))): a log distribution function, given the log cumulative hazard."""
    hazard = jnp.exp(z)
    series = horner([0, 1 / 24, -1 / 2880, 1 / 181440, -1 / 9676800, 1 / 479001600], hazard**2)
    return jnp.where(z < -2, z - hazard / 2 + series, jnp.where(z > 7, 0, log1mexp(-hazard)))


@piecewise
def log_ndtr(z: Array) -> Array:
    """The log of the standard normal distribution function."""
    negative = jnp.signbit(z)
    t = jnp.where(negative, -z, z)
    tail, far = erfc(t / math.sqrt(2)) / 2, z < (-12 if z.dtype == jnp.float64 else -8)
    mills = horner([(-1.0) ** k * math.prod(range(1, 2 * k, 2)) for k in range(15)], 1 / t**2) / t
    lower = jnp.log(jnp.where(far, mills, tail)) - jnp.where(far, t * t / 2 + LOG_ROOT_TWO_PI, 0)
    inside = jnp.where(negative, lower, jnp.log1p(-tail))
    return jnp.where(z > 40, 0, jnp.where(z == -jnp.inf, -jnp.inf, inside))


def _excess_series(x: Array) -> Array:
    """log(1 + x) / x - 1 near zero, by way of log(1 + x) = 2 atanh(s)."""
    s = x / (2 + x)
    return (1 - s) * horner([0, *(1 / k for k in range(3, 17, 2))], s * s) - s


@piecewise
def log1p_ratio(x: Array) -> Array:
    """log(1 + x) / x, smooth through zero, where it is one."""
    return jnp.where(jnp.abs(x) < _NEAR, 1 + _excess_series(x), jnp.log(1 + x) / x)


@piecewise
def log1p_excess_given(x: Array, one_plus_x: Array) -> Array:
    """`log1p_excess`, for a caller who knows 1 + x better than x can hold it."""
    return jnp.where(jnp.abs(x) < _NEAR, _excess_series(x), jnp.log(one_plus_x) / x - 1)


@piecewise
def log1p_excess(x: Array) -> Array:
    """log(1 + x) / x - 1, smooth through zero."""
    return log1p_excess_given(x, 1 + x)


def _below_tangent(x: Array, log1p_x: Array) -> Array:
    """log(1 + x) - x, given the logarithm."""
    return jnp.where(jnp.abs(x) < _NEAR, x * _excess_series(x), log1p_x - x)


@with_slopes(lambda x, _: 1 / x, lambda _, factor: 1 / factor)
def log_product(x: Array, factor: Array) -> Array:
    """log(x * factor). Its slope in `factor` is the same for every x, so it is formed once."""
    return jnp.log(x * factor)


@with_slopes(lambda x, factor: 1 / x - factor, lambda x, factor: 1 / factor - x)
def log_product_gap(x: Array, factor: Array) -> Array:
    """log(r) - (r - 1) at r = x * factor, which keeps its digits where r is near one."""
    return _below_tangent(x * factor - 1, jnp.log(x * factor))


def _nonzero(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)


@with_slopes(lambda x, m: jnp.log(x / m), lambda x, m: 1 - x / jnp.where(x == 0, 1, m))
def half_deviance(x: Array, mean: Array) -> Array:
    """x log(x / mean) - x + mean, which is `mean` at x = 0. It does not cancel at large x."""
    gap = _below_tangent((mean - x) / _nonzero(x), jnp.log(mean / _nonzero(x)))
    return jnp.where(x == 0, mean, jnp.where(mean == jnp.inf, mean, -x * gap))


@with_slopes(lambda x, z: jnp.log(x) - z, lambda x, z: jnp.exp(z) - x)
def half_deviance_at_log(x: Array, log_mean: Array) -> Array:
    """`half_deviance(x, exp(log_mean))`, even where that mean underflows."""
    mean = jnp.exp(log_mean)
    gap = _below_tangent((mean - x) / _nonzero(x), log_mean - jnp.log(_nonzero(x)))
    return jnp.where(x == 0, mean, -x * gap)
