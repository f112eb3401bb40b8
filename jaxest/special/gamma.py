"""The gamma and beta functions, in forms whose large terms have been cancelled on paper."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxest.special.elementary import LOG_ROOT_TWO_PI, horner
from jaxest.special.rules import as_float, piecewise

# Stirling's error at 1 / u is u / 12 + u^3 P(u) / Q(u) for u from 0 to 1. The coefficients are a
# least-squares fit in 70-digit arithmetic; the error is 1e-19, and 5e-15 in the second derivative.
_P = (
    -0.0027777777777778082, -0.019005493995423013, -0.07320752965818492, -0.1692112688710751,
    -0.25415046206323105, -0.23675578968547298, -0.12416517222096841, -0.024770099355894967,
    -0.0001266868078789026,
)  # fmt: skip
_Q = (
    1.0, 6.841977838362889, 26.640424961169142, 62.87090769043424, 98.89142791340554,
    101.72911619296904, 67.54780127771592, 26.590659014399947, 5.487035511376373,
    0.3862994215955069,
)  # fmt: skip


def _rational(u: Array) -> Array:
    return u * (1 / 12 + u * u * horner(_P, u) / horner(_Q, u))


@piecewise
def stirling_error_beyond_one(u: Array) -> Array:
    """`stirling_error(1 / u)` for u from 0 to 1, where it needs no logarithm."""
    return _rational(u)


@piecewise
def stirling_error_at_reciprocal(u: Array) -> Array:
    """`stirling_error(1 / u)`, which is smooth at u = 0."""
    small = u <= 1
    step = (1 / u + 0.5) * jnp.log1p(u) - 1  # from x to x + 1
    return _rational(jnp.where(small, u, 1 / (1 + 1 / u))) + jnp.where(small, 0, step)


def stirling_error(x: ArrayLike) -> Array:
    """log Gamma(x) less Stirling's formula, (x - 1/2) log(x) - x + log(2 pi) / 2."""
    return stirling_error_at_reciprocal(1 / as_float(x))


def log_gamma_peak(a: Array) -> Array:
    """log(a^a exp(-a) / Gamma(a)), which is all of a gamma density but its deviance."""
    return jnp.log(a) / 2 - LOG_ROOT_TWO_PI - stirling_error(a)


def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """The log of the beta function."""
    a, b = as_float(a), as_float(b)
    entropy = a * jnp.log1p(b / a) + b * jnp.log1p(a / b)
    return log_gamma_peak(a + b) - log_gamma_peak(a) - log_gamma_peak(b) - entropy
