"""EM's Q, with the effects as the missing data."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.effects.integral import node_terms
from jaxest.core.effects.joint import Joint
from jaxest.core.effects.mode import mode_of
from jaxest.core.effects.problem import Mixed
from jaxest.core.layout import Params
from jaxest.optimize.sparse.cholesky import selected_inverse


def expected_complete(problem: Mixed, params: Params) -> Callable[[Params], Array]:
    """The complete-data log-likelihood of new parameters, as expected under `params`."""
    at = lambda params: Joint(problem, params, problem.columns)
    mode, live = mode_of(joint := at(params)), problem.grouping.counts > 0
    if (nodes := problem.integration.nodes) > 1:
        points, terms = node_terms(joint, mode, nodes)
        places = mode.free + jax.vmap(mode.factor.colour)(points)
        shares = jnp.where(live, jax.nn.softmax(terms, 0), 0)
        return lambda new: jnp.sum(shares * jax.vmap(at(new).values)(places))
    inverse = selected_inverse(problem.grouping.pattern, joint.expand(mode.free).entries)

    def normal(new: Params) -> Array:
        values, _, entries = at(new).expand(mode.free)
        return jnp.sum(values) - inverse @ entries / 2

    if problem.is_exact:
        return normal
    # Laplace's approximation also moves with the mode, which a linear term makes up for.
    slopes = jax.grad(lambda new: problem.loglik(new) - normal(new))(params)
    return lambda new: normal(new) + sum(jnp.vdot(slopes[k], new[k] - params[k]) for k in new)
