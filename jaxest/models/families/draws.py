"""Random counts at full precision. JAX draws Poisson counts in single precision."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest._types import Key
from jaxest.models.families.masses import binomial, log_peak
from jaxest.special import half_deviance

_FEW = 10  # below this mean, counting up from zero is quicker than rejection


class _Hat(NamedTuple):
    """The dominating density in Hormann's (1993) transformed rejection, with its log height."""

    a: Array
    b: Array
    centre: Array
    log_height: Array


def _by_rejection(key: Key, hat: _Hat, log_mass: Callable[[Array], Array], done: Array) -> Array:
    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, counts, done = state
        key, fresh = jax.random.split(key)
        u, v = jax.random.uniform(fresh, (2, *done.shape))
        edge = 0.5 - jnp.abs(u - 0.5)
        tried = jnp.floor((2 * hat.a / edge + hat.b) * (u - 0.5) + hat.centre)
        height = jnp.log(v / (hat.a / edge**2 + hat.b)) + hat.log_height
        accepted = (tried >= 0) & (height <= log_mass(tried))
        return key, jnp.where(done, counts, tried), done | accepted

    return lax.while_loop(lambda s: ~s[2].all(), attempt, (key, jnp.zeros(done.shape), done))[1]


def _by_inversion(
    key: Key, at_zero: Array, ratio: Callable[[Array], Array], wanted: Array
) -> Array:
    """`ratio(k)` is the probability of k + 1 over that of k."""
    unfinished = lambda state: (state[2] > state[1]) & (state[1] > 0)

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        counts, mass, left = state
        moved = counts + 1, mass * ratio(counts), left - mass
        return jax.tree.map(lambda *pair: jnp.where(unfinished(state), *pair), moved, state)

    left = jnp.where(wanted, jax.random.uniform(key, wanted.shape), 0)
    start = jnp.zeros(wanted.shape), at_zero, left
    return lax.while_loop(lambda s: unfinished(s).any(), advance, start)[0]


@jax.jit
def draw_poisson(key: Key, rate: Array) -> Array:
    """Poisson counts. An invalid rate gives -1, which no fit accepts."""
    rate = lax.stop_gradient(rate)
    first, second = jax.random.split(key)
    valid, few = (rate >= 0) & (rate < jnp.inf), rate < _FEW
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    hat = _Hat(0.02483 * b - 0.059, b, rate + 0.43, jnp.log(1.1239 + 1.1328 / (b - 3.4)))
    large = _by_rejection(first, hat, lambda k: log_peak(k) - half_deviance(k, rate), few | ~valid)
    small = _by_inversion(second, jnp.exp(-rate), lambda k: rate / (k + 1), few & valid)
    return jnp.where(valid, jnp.where(few, small, large), -1).astype(int)


@jax.jit
def draw_binomial(key: Key, n: Array, p: Array) -> Array:
    """Binomial counts. Invalid parameters give -1, which no fit accepts."""
    n, chance = jnp.broadcast_arrays(n, lax.stop_gradient(p))
    first, second = jax.random.split(key)
    p = jnp.minimum(chance, 1 - chance)
    valid, few = (p >= 0) & (n >= 0) & (n < jnp.inf) & (n == jnp.floor(n)), n * p < _FEW
    log_mass = lambda k: jnp.where(k <= n, binomial(k, n, p, 1 - p), -jnp.inf)
    deviation = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    height = jnp.log((2.83 + 5.1 / b) * deviation) + log_mass(jnp.floor((n + 1) * p))
    hat = _Hat(0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, height)
    large = _by_rejection(first, hat, log_mass, few | ~valid)
    ratio = lambda k: (n - k) / (k + 1) * p / (1 - p)
    small = _by_inversion(second, jnp.exp(n * jnp.log1p(-p)), ratio, few & valid)
    rarer = jnp.minimum(jnp.where(few, small, large), n)
    return jnp.where(valid, jnp.where(chance > 0.5, n - rarer, rarer), -1).astype(int)


def draw_unit_gamma(key: Key, variance: Array, shape: tuple[int, ...]) -> Array:
    """Gamma variables with mean one and this variance, which may be zero."""
    constant = jnp.abs(variance) < 1e-32
    variance = jnp.where(constant, 1, variance)
    return jnp.where(constant, 1, jax.random.gamma(key, 1 / variance, shape) * variance)
