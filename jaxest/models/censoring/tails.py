"""Probabilities and quantiles of intervals under any family that has a distribution function."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxest._types import Numeric
from jaxest.core.model import Model
from jaxest.special import log1mexp


def log_cdf(family: Model, x: Array) -> Array:
    """log P(X <= x) at a finite x, from whichever tail the family defines."""
    x = _floored(family, x)
    return family.log_cdf(x) if family.defines("log_cdf") else _complement(family.log_sf(x))


def log_sf(family: Model, x: Array) -> Array:
    """log P(X > x) at a finite x, from whichever tail the family defines."""
    x = _floored(family, x)
    return family.log_sf(x) if family.defines("log_sf") else _complement(family.log_cdf(x))


def just_below(family: Model, x: Array) -> Array:
    """The point at which P(X > point) is P(X >= x)."""
    return jnp.ceil(x) - 1 if family.discrete else x


def _floored(family: Model, x: Array) -> Array:
    x = jnp.asarray(x, float)
    return jnp.floor(x) if family.discrete else x


def _complement(log_p: Array) -> Array:
    return log_difference(jnp.zeros(()), log_p)


def log_difference(large: Array, small: Array) -> Array:
    """log(exp(large) - exp(small)), with finite derivatives where either term vanishes."""
    nothing, empty = small == -jnp.inf, small >= large
    gap = jnp.where(nothing | empty, -1, small - large)
    return jnp.where(empty, -jnp.inf, large + jnp.where(nothing, 0, log1mexp(gap)))


def log_between(family: Model, lower: Numeric, upper: Numeric) -> Array:
    """log P(lower < X <= upper). A bound may be infinite, or None if it always is."""
    if lower is None and upper is None:
        return jnp.zeros(())
    open_below = True if lower is None else lower == -jnp.inf
    open_above = True if upper is None else upper == jnp.inf
    # An infinite bound never reaches the family, whose derivatives there would be NaN.
    if upper is None:
        return jnp.where(open_below, 0, log_sf(family, jnp.where(open_below, 0.5, lower)))
    if lower is None:
        return jnp.where(open_above, 0, log_cdf(family, jnp.where(open_above, 0.5, upper)))
    spare = jnp.where(open_below, jnp.where(open_above, 0.5, upper), lower)
    low, high = spare, jnp.where(open_above, spare, upper)
    below = jnp.where(open_below, -jnp.inf, log_cdf(family, low))
    above = jnp.where(open_above, -jnp.inf, log_sf(family, high))
    # Subtracting the smaller of the two tails that are cut off keeps the digits of a far interval.
    whole = jnp.where(
        below > above,
        log_sf(family, low),
        jnp.where(open_above, 0, log_cdf(family, high)),
    )
    return log_difference(whole, jnp.where(below > above, above, below))


def quantile(family: Model, log_below: Array, log_above: Array) -> Array:
    """The least x that has these log probabilities at or below it, and above it.

    Bisection on the bits of a float needs no scale and no bracket. It has no derivative.
    """
    dtype = jnp.result_type(float)
    bits = jnp.finfo(dtype).bits
    integer = jnp.dtype(f"int{bits}")
    to_float = lambda k: jnp.sign(k) * lax.bitcast_convert_type(jnp.abs(k), dtype)
    # Squares of anything larger would overflow in the family's own arithmetic.
    top = lax.bitcast_convert_type(jnp.sqrt(jnp.finfo(dtype).max) / 4, integer)

    def halve(_: Any, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        x = to_float(middle)
        excess = jnp.where(
            log_below < log_above, log_cdf(family, x) - log_below, log_above - log_sf(family, x)
        )
        reached = jnp.where(jnp.isnan(excess), x > 0, excess >= 0)  # NaN is beyond the support
        return jnp.where(reached, low, middle), jnp.where(reached, middle, high)

    top = jnp.broadcast_to(top, jnp.shape(log_below))
    x = lax.stop_gradient(to_float(lax.fori_loop(0, bits, halve, (-top, top))[1]))
    return jnp.round(x) if family.discrete else x
