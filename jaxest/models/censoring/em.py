"""The E-step of a censored row, exact where the M-step is closed, and else by quadrature."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxest._types import Stats
from jaxest.core.latent.domains import Continuous, Count
from jaxest.core.model import Model
from jaxest.extend import params_of, with_params
from jaxest.models.regression.predictor import solve_normal_equations

_PROBES = 32


def conditional_stats(
    family: Model, log_prob: Callable[[Model], Array], value: Array, exact: Array
) -> Stats:
    """E[family.expected_stats(X) | the row], where `log_prob(family)` is the row's likelihood.

    In an exponential family the statistics are an affine function of the score, which a few probe
    values reveal. By Fisher's identity the mean score over an interval is the score of its
    probability. So the result is exact, with no quadrature, however far out the interval lies.
    """
    flat, unravel = ravel_pytree(params_of(family))
    score = lambda fn: jax.jacfwd(lambda x: fn(with_params(family, unravel(x))))(flat)
    keys = jax.random.split(jax.random.key(0), _PROBES)
    probes = jax.vmap(with_params(family, unravel(lax.stop_gradient(flat))).sample)(keys) * 1.0
    if family.discrete:  # draws of a rare count could all be equal
        probes = jnp.append(probes, np.arange(_PROBES))
    own, unflatten = ravel_pytree(family.expected_stats(value))

    def probe(x: Array) -> Array:
        stats = ravel_pytree(family.expected_stats(x))[0]
        return jnp.concatenate([family.log_prob(x)[None], score(lambda f: f.log_prob(x)), stats])

    found = jax.vmap(probe)(probes)
    usable = jnp.isfinite(found).all(1, keepdims=True)
    found = jnp.where(usable, found[:, 1:], 0)
    centre = found.sum(0) / usable.sum()
    scores, stats = jnp.split(jnp.where(usable, found - centre, 0), [len(flat)], 1)
    slopes = jax.vmap(solve_normal_equations, (None, 1))(scores.T @ scores, scores.T @ stats)
    mean = centre[len(flat) :] + slopes @ (score(log_prob) - centre[: len(flat)])
    return unflatten(jnp.where(exact, own, mean))


def possible_values(family: Model, observation: Any, inclusive: bool) -> Continuous | Count:
    """Where the true value of a row may lie, for quadrature or a sum."""
    lower, upper = observation.bounds(family, inclusive)
    least, most = family.support_bounds
    if family.discrete:
        lower, upper, least = jnp.floor(lower) + 1, jnp.floor(upper), 0
    exact, value = observation.is_exact(), observation.point()
    lower = jnp.where(exact, value, jnp.maximum(lower, least))
    upper = jnp.where(exact, value, jnp.minimum(upper, most))
    return Count(lower, upper) if family.discrete else Continuous(lower, upper)
