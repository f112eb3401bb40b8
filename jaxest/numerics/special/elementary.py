"""Logarithms and exponentials whose values and derivatives survive cancellation and overflow."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def as_float(x: Any) -> Array:
    """`x` as an array of the default floating-point type."""
    return jnp.asarray(x, float)


def horner(coefficients: Sequence[float], x: Array) -> Array:
    """The polynomial with these coefficients, the constant one first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def with_slopes(*slopes: Callable[..., Array]) -> Callable[..., Callable[..., Array]]:
    """Give an elementwise function one partial derivative for each argument.

    Only those that are needed are evaluated, so that a slope in the data costs nothing, and
    cannot spoil a slope in the parameters.
    """

    def decorate(fn: Callable[..., Array]) -> Callable[..., Array]:
        inner = jax.custom_jvp(fn)

        def rule(args: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
            value = inner(*args)
            terms = [
                slope(*args) * tangent
                for slope, tangent in zip(slopes, tangents, strict=True)
                if not isinstance(tangent, SymbolicZero)
            ]
            return value, jnp.broadcast_to(sum(terms[1:], terms[0]), value.shape)

        inner.defjvp(rule, symbolic_zeros=True)
        return functools.wraps(fn)(lambda *args: inner(*map(as_float, args)))

    return decorate


@with_slopes(lambda x, _: 1 / x, lambda _, factor: 1 / factor)
def log_product(x: Array, factor: Array) -> Array:
    """log(x * factor). Its slope in `factor` is the same for every x, so it is formed once."""
    return jnp.log(x * factor)


def _sigmoid_slope(x: Array) -> Array:
    small = jnp.exp(-jnp.abs(x))
    return small / (1 + small) ** 2


@with_slopes(_sigmoid_slope)
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), with a slope that keeps its digits on both sides."""
    small = jnp.exp(-jnp.abs(x))
    return jnp.where(jnp.signbit(x), small, 1) / (1 + small)


@with_slopes(lambda x: sigmoid(-x))
def log_sigmoid(x: Array) -> Array:
    """-log(1 + exp(-x)), the log of the logistic distribution function."""
    return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


@with_slopes(lambda x: jnp.exp(x))
def expm1(x: Array) -> Array:
    """exp(x) - 1. The slope of JAX's own is its value plus one, which cancels for negative x."""
    return jnp.expm1(x)


@with_slopes(lambda x: jnp.exp(x) / expm1(x))
def log1mexp(x: Array) -> Array:
    """log(1 - exp(x)) for x <= 0: the log of the complement of a log probability."""
    return jnp.where(x > -math.log(2), jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(x)))


def log1mexp_of_log(z: ArrayLike) -> Array:
    """log(1 - exp(-exp(z))): a log distribution function, given the log cumulative hazard."""
    z = as_float(z)
    near = z < -2
    hazard = jnp.exp(jnp.where(z > 7, 7, z))  # beyond which the result is zero
    series = horner([0, 1 / 24, -1 / 2880, 1 / 181440, -1 / 9676800, 1 / 479001600], hazard**2)
    return jnp.where(near, z - hazard / 2 + series, log1mexp(-jnp.where(near, 1, hazard)))


def log1p_excess(x: ArrayLike, one_plus_x: ArrayLike | None = None) -> Array:
    """log(1 + x) / x - 1, smooth through zero. Pass 1 + x if it is known better than x is."""
    x = as_float(x)
    near = jnp.abs(x) < 0.125
    whole = 1 + x if one_plus_x is None else one_plus_x
    small = jnp.where(near, x, 0)
    s = small / (2 + small)  # log(1 + x) is 2 atanh(s)
    series = (1 - s) * horner([0, *(1 / k for k in range(3, 17, 2))], s * s) - s
    return jnp.where(near, series, jnp.log(jnp.where(near, 1, whole)) / jnp.where(near, 1, x) - 1)


def _deviance_slope(x: Array, mean: Array) -> Array:
    return 1 - x / jnp.where(x == 0, 1, mean)


@with_slopes(lambda x, mean: jnp.log(x / mean), _deviance_slope)
def half_deviance(x: Array, mean: Array) -> Array:
    """x log(x / mean) - x + mean, which is `mean` at x = 0. It does not cancel at large x."""
    # The rounding error of the ratio drops out of this difference, to first order.
    ratio = mean / jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, mean, x * (ratio - 1 - jnp.log(ratio)))
