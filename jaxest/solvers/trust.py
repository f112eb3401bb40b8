"""The trust-region step: the best point of a quadratic model inside an ellipsoid."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxest.solvers.control import choose
from jaxest.solvers.derivatives import Local
from jaxest.solvers.linalg import cholesky_pair, dot, norm, scatter

_MAX_FACTORISATIONS = 30


class Step(NamedTuple):
    """A move `z`, and the factors `root.T @ root` of the shifted curvature that gave it."""

    z: Array
    gain: Array
    pure: Array  # an unshifted Newton step of full length
    root: Array
    inverse_root: Array


class _Search(NamedTuple):
    tries: Array
    shift: Array
    low: Array
    high: Array
    weakest: Array
    best: Step


def gain_of(local: Local, z: Array) -> Array:
    """What the quadratic model expects from the move `z`."""
    return dot(local.gradient - dot(local.curvature, z) / 2, z)


def trust_step(local: Local, shape: Array, inverse_shape: Array, negligible: Array) -> Step:
    """Maximise the model over `norm(shape @ z) <= 1`, to a tenth of the possible gain.

    This is Moré and Sorensen's search for the shift that puts the step on the ellipsoid. Each
    shift also bounds the gain from above, which tells when to stop. Inverse iteration finds the
    direction of least curvature, so a saddle with no gradient is left too.
    """
    _, gradient, curvature = local
    size = len(gradient)
    metric = dot(shape.T, shape)

    def refine(search: _Search) -> _Search:
        tries, shift, low, high, weakest, best = search
        root, inverse = cholesky_pair(curvature + shift * metric)
        definite = jnp.isfinite(inverse).all()
        z = dot(inverse, dot(inverse.T, gradient))
        length = norm(dot(shape, z))
        inside = length <= 1
        pure = definite & inside & (tries == 0)

        turned = dot(inverse, dot(inverse.T, dot(metric, weakest)))
        turned = turned / norm(dot(shape, turned))
        weakest = jnp.where(jnp.isfinite(turned).all(), turned, weakest)
        along = dot(dot(metric, z), weakest)
        room = jnp.sqrt(along**2 + jnp.maximum(1 - length**2, 0)) - jnp.abs(along)
        plain = z / jnp.maximum(length, 1)
        bent = plain + jnp.where(along < 0, -room, room) * weakest
        plain_gain, bent_gain = gain_of(local, plain), gain_of(local, bent)
        bend = ~pure & (bent_gain > 1.1 * plain_gain + negligible)
        gain = jnp.where(bend, bent_gain, plain_gain)
        step = Step(jnp.where(bend, bent, plain), gain, pure, root, inverse)
        best = choose(pure | (definite & (gain >= best.gain)), step, best)

        bound = (dot(gradient, z) + shift) / 2
        done = pure | (definite & (best.gain + negligible >= 0.9 * bound))
        high = jnp.where(definite & inside, shift, high)
        low = jnp.where(definite & inside, low, shift)
        low = jnp.maximum(low, -dot(dot(curvature, weakest), weakest))
        secant = shift + (length / norm(dot(inverse.T, dot(metric, z)))) ** 2 * (length - 1)
        middle = jnp.maximum(jnp.sqrt(low) * jnp.sqrt(high), 1e-4 * high)
        shift = jnp.where((low < secant) & (secant < high), secant, middle)
        tries = jnp.where(done, _MAX_FACTORISATIONS, tries + 1)
        return _Search(tries, shift, low, high, weakest, best)

    zero = jnp.zeros((), gradient.dtype)
    high = (
        norm(dot(inverse_shape.T, gradient))
        + 2 * norm(dot(inverse_shape.T, dot(curvature, inverse_shape)))
        + negligible
    )
    eye = jnp.eye(size, dtype=gradient.dtype)
    stay = Step(jnp.zeros_like(gradient), zero, jnp.zeros((), bool), eye, eye)
    weakest = dot(inverse_shape, scatter(size, 0))
    search = _Search(jnp.zeros((), int), zero, zero, high, weakest, stay)
    return lax.while_loop(lambda s: s.tries < _MAX_FACTORISATIONS, refine, search).best
