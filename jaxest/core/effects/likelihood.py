"""The likelihood of a model with random effects, outside any fit."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxest._runtime.kernels import call
from jaxest._runtime.tracing import tracing
from jaxest.core.data.faults import describe_data
from jaxest.core.data.intake import take_in
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError, listing


def marginal_log_likelihood(model: Any, data: Any) -> Array:
    """By the finest rule that a fit would try."""
    problem = take_in(model, data).batch.groups[0]
    assert isinstance(problem, Mixed)
    if unset := problem.layout.unset:
        raise DataError(f"The model needs a value for {listing(unset)}. Use fit.model.")
    if not tracing() and (fault := describe_data(problem)):
        raise DataError(fault)
    return jnp.asarray(call(_loglik, problem.with_nodes(max(problem.rules, default=1))))


def _loglik(problem: Mixed) -> Array:
    return problem.loglik(problem.layout.unravel(problem.values))
