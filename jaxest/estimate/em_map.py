"""One step of EM on a problem."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.errors import ModelError
from jaxest.core.layout import Params
from jaxest.core.problem import Problem, weighted_sum


def require_steps(model: Any) -> None:
    """Refuse a model that gives EM nothing to iterate."""
    expects = any(map(model.defines, ("expected_stats", "e_step")))
    if not (expects and model.defines("m_step")):
        raise ModelError(
            f"jx.em needs expected_stats(row) or e_step(data), and m_step(stats), from "
            f"{type(model).__name__}; or complete_log_prob(row, z) and latent(row) to derive "
            "them. jx.mle needs only the likelihood."
        )


def expectation(problem: Problem, params: Params) -> tuple[Array, Any]:
    """The log-likelihood and the E-step's statistics, from one pass over the data."""
    model, form = problem.model(params), problem.form
    if model.defines("e_step"):
        return problem.loglik(params), model.e_step(problem.data())

    def block(columns: tuple[Array, ...], weights: Array | None) -> tuple[Array, Any]:
        if model.defines("block_stats"):
            lead = columns[0].shape[:1]
            weights = jnp.ones(lead) if weights is None else weights
            return model.block_stats(form.assemble(columns, lead), weights)
        stats = jax.vmap(lambda row: model.expected_stats(form.assemble(row)))(columns)
        summed = jax.tree.map(lambda x: weighted_sum(x, weights), stats)
        return problem.block_loglik(params, columns, weights), summed

    return problem.total(block)


def em_step(problem: Problem, values: Array) -> tuple[Array, Array]:
    """The objective at `values`, and the values after one step."""
    layout = problem.layout
    params = layout.unravel(values)
    loglik, stats = expectation(problem, params)
    stepped = layout.flatten(problem.model(params).m_step(stats), "m_step")
    return loglik + problem.penalty(params), jnp.where(layout.held, values, stepped)
