"""The gamma and beta functions, in forms whose large terms have been cancelled on paper."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxest.numerics.special.elementary import LOG_ROOT_TWO_PI, as_float, horner


def stirling_error(x):
    x = as_float(x)
    big = x > 15
    s, u = jnp.where(big, 1, x), 1 / jnp.where(big, x, 15)
    plain = gammaln(s) - (s - 0.5) * jnp.log(s) + s - LOG_ROOT_TWO_PI
    return jnp.where(
        big, u * horner([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188], u * u), plain
    )


count_stirling_error = stirling_error


def betaln(a, b) -> Array:
    return gammaln(a) + gammaln(b) - gammaln(a + b)
