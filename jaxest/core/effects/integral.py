"""Integrate the effects out: by Laplace's approximation, or by quadrature around it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.effects.joint import Joint
from jaxest.core.effects.mode import Mode
from jaxest.core.effects.rules import rule
from jaxest.optimize.linalg import cholesky_pair
from jaxest.optimize.sparse.cholesky import Factor, pick

_NEGLIGIBLE = 60.0  # a node whose log density is so far below the best adds nothing
_NEAR_NODES = 13  # such rules stay within six standard deviations of the mode
NODE_WORK = 1 << 19  # rows times nodes that are evaluated together


def log_volumes(joint: Joint, factor: Factor) -> Array:
    """For each group, the log volume of the normal distribution with this precision."""
    return -joint.by_group(factor.log_pivots).at[1].add(factor.dense_log_det) / 2


def laplace(joint: Joint, mode: Mode) -> Array:
    """Each group's log-likelihood by Laplace's approximation."""
    terms = joint.values(mode.free) + log_volumes(joint, mode.factor)
    return jnp.where(mode.found, terms, jnp.nan)


def restricted(joint: Joint, mode: Mode) -> Array:
    """The restricted log-likelihood, less what keeps the coefficients at their joint mode.

    The coordinates of the coefficients are their distances from the parameters' values.
    """
    name, factor = str(joint.problem.integration.coefficients), mode.factor
    size, dense = int(joint.problem.layout.slots[name].independent.sum()), factor.pattern.dense
    places = jnp.sum(dense > 0) - size + np.arange(size)
    root = cholesky_pair(factor.inverse[places][:, places])[1]
    distance = jnp.sum((pick(mode.free, dense[places]) @ root) ** 2)
    log_det = jnp.sum(joint.counts * (factor.log_pivots - jnp.log(joint.counts)))
    log_det += factor.dense_log_det - size * np.log(2 * np.pi)
    total = jnp.sum(joint.values(mode.free)) - (log_det + distance) / 2
    return jnp.where(mode.found.all(), total, jnp.nan)


def over_nodes(joint: Joint, mode: Mode, points: Array) -> Array:
    """Each group's log density at each of `points`, which are in units of the mode's spread."""
    at = lambda z: joint.values(mode.free + mode.factor.colour(z))
    together = max(NODE_WORK // joint.grouping.rows.size, 1)
    if len(points) <= together:
        return jax.vmap(at)(points)
    return lax.map(jax.checkpoint(at), points, batch_size=together)


def node_terms(joint: Joint, mode: Mode, nodes: int) -> tuple[Array, Array]:
    """The points of adaptive quadrature, and each one's log term in each group's sum."""
    grouping, integration = joint.grouping, joint.problem.integration
    grid, log_weights = rule(nodes, integration.heavy, integration.dimensions)
    inside = grouping.group > 0
    points = jnp.where(inside, jnp.asarray(grid)[:, grouping.place], 0)
    sizes = joint.by_group(inside * 1.0).astype(int)
    weights = jnp.asarray(log_weights)[:, sizes]
    if not (joint.problem.careful or nodes > _NEAR_NODES):
        terms = over_nodes(joint, mode, points) + weights
        return points, jnp.where(jnp.isnan(terms), -jnp.inf, terms)
    # The model may be undefined far out, so the derivatives meet only the nodes that count.
    held = Joint(*lax.stop_gradient((joint.problem, joint.params, joint.columns)))
    terms = jnp.nan_to_num(over_nodes(held, lax.stop_gradient(mode), points), nan=-jnp.inf)
    counts = terms + weights >= jnp.max(terms + weights, 0) - _NEGLIGIBLE
    points = jnp.where(counts[:, grouping.group], points, 0)
    return points, jnp.where(counts, over_nodes(joint, mode, points) + weights, -jnp.inf)


def quadrature(joint: Joint, mode: Mode, nodes: int) -> Array:
    """Each group's log-likelihood by adaptive quadrature."""
    terms = jax.nn.logsumexp(node_terms(joint, mode, nodes)[1], 0)
    return terms - joint.by_group(jnp.log(mode.factor.pivots)) / 2
