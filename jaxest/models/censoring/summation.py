"""Sums over any range of whole numbers, from a fixed number of terms."""

import jax.numpy as jnp
import numpy as np
from jax import Array

_PANELS, _LEVELS = 64, 6
_STEPS = 2 ** (_LEVELS - 1)  # in a panel
_WHOLE = 3  # panels at each end that take every term


def summation_rule(first: Array, last: Array) -> tuple[Array, Array]:
    """Whole numbers and weights that give the sum of a function from `first` to `last`.

    Up to 2,048 terms are all taken. Beyond that the function must be smooth on the scale of a
    panel. Panels widen geometrically from both ends, where a mass function changes fastest.
    """
    spare = jnp.maximum((last - first) // _STEPS - _PANELS, 0)
    inwards = np.interp(np.arange(_PANELS // 2), [_WHOLE, _PANELS // 2], [0, 1])
    half = jnp.floor(jnp.expm1(inwards * jnp.log1p(spare / 2)))
    widened = jnp.concatenate([half, jnp.floor(spare / 2)[None], spare - half[::-1]])
    strides = jnp.append(1 + jnp.diff(widened), 1)  # the last panel takes the remainder
    starts = first + _STEPS * (jnp.cumsum(strides) - strides)
    x = starts[:, None] + strides[:, None] * np.arange(_STEPS + 1)
    weights = _romberg(strides).at[0, 0].add(0.5)
    return jnp.minimum(x, last).ravel(), jnp.where(x <= last, weights, 0).ravel()


def _romberg(strides: Array) -> Array:
    """Trapezoid rules at 1, 2, 4, ... strides, extrapolated to a step of one rather than zero."""
    steps, nodes = 2.0 ** np.arange(_LEVELS), np.arange(_STEPS + 1)
    trapezoids = (nodes % steps[:, None] == 0) * steps[:, None] * np.where(nodes % _STEPS, 1, 0.5)
    own = np.eye(_LEVELS, dtype=bool)
    gaps = np.where(own, 1, steps[:, None] ** 2 - steps**2)
    lagrange = jnp.where(own, 1, (strides[:, None, None] ** -2 - steps**2) / gaps).prod(-1)
    return strides[:, None] * (lagrange @ trapezoids)
