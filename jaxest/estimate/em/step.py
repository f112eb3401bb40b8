"""One step of EM on a problem."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxest._jaxpr.vector_math import vectorised
from jaxest._runtime.settings import is_quick
from jaxest.core.effects.fields import effects_of
from jaxest.core.effects.problem import Mixed
from jaxest.core.effects.surrogate import expected_complete
from jaxest.core.errors import ModelError
from jaxest.core.hooks import is_rowwise, scalar
from jaxest.core.latent.marginal import has_latent, writes_e_step
from jaxest.core.latent.steps import completed, expectations
from jaxest.core.layout import Params
from jaxest.core.problem import Problem, weighted_sum
from jaxest.estimate.solution import default_tolerance
from jaxest.optimize.derivatives import Local, expand
from jaxest.optimize.newton.state import Options, Outcome
from jaxest.optimize.newton.step import maximise

_M_STEP_ITERATIONS = 50


class Surrogate(NamedTuple):
    """The log-likelihood at some parameters, and the expansion of their Q plus the log prior."""

    loglik: Array
    expand: Callable[[Array, Array], Local]


def derives_e_step(model: Any) -> bool:
    """Whether an E-step follows from the model's complete-data density."""
    return has_latent(model) and is_rowwise(model)


def writes_q(model: Any) -> bool:
    """Whether the model gives Q as a function of its own E-step's statistics."""
    return writes_e_step(model) and model.defines("expected_log_likelihood")


def has_q(model: Any) -> bool:
    """Whether there is a Q for a numerical M-step to maximise."""
    return writes_q(model) or derives_e_step(model) or bool(effects_of(model))


def has_steps(model: Any) -> bool:
    """Whether EM has anything to iterate."""
    return has_q(model) or (writes_e_step(model) and model.defines("m_step"))


def require_steps(model: Any) -> None:
    """Refuse a model that gives EM nothing to iterate."""
    if not has_steps(model):
        raise ModelError(
            f"jx.em needs expected_stats(row) or e_step(data), and m_step(stats) or "
            f"expected_log_likelihood(stats), from {type(model).__name__}; or "
            "complete_log_prob(row, z) and latent(row) to derive them. jx.mle needs only the "
            "likelihood."
        )


def maximises_numerically(problem: Problem) -> bool:
    """Whether Newton's method is the M-step. Unlike `m_step`, it heeds priors and fixed values."""
    layout = problem.layout
    model = layout.build(dict.fromkeys(layout.slots, 0.0), problem.constants)
    restricted = bool(problem.penalties) or bool(layout.held.any())
    restricted |= isinstance(problem, Mixed)
    return has_q(model) and (restricted or not model.defines("m_step"))


def expectation(problem: Problem, params: Params) -> tuple[Array, Any]:
    """The log-likelihood and the E-step's statistics, from one pass over the data."""
    model, form = problem.model(params), problem.form
    if model.defines("e_step"):
        if model.defines("block_stats") and not form.rowwise:
            return model.block_stats(problem.data(), None)
        return problem.loglik(params), model.e_step(problem.data())
    if not writes_e_step(model):
        return problem.loglik(params), expectations(problem, params)

    def block(columns: tuple[Array, ...], weights: Array | None) -> tuple[Array, Any]:
        if model.defines("block_stats"):
            lead = columns[0].shape[:1]
            weights = jnp.ones(lead) if weights is None else weights
            return model.block_stats(form.assemble(columns, lead), weights)
        of_row = vectorised(
            lambda r, p: problem.model(p).expected_stats(form.assemble(r)), not is_quick()
        )
        stats = jax.vmap(of_row, (0, None))(columns, params)
        summed = jax.tree.map(lambda x: weighted_sum(x, weights), stats)
        return problem.block_loglik(params, columns, weights), summed

    return problem.total(block)


def surrogate(problem: Problem, params: Params) -> Surrogate:
    """The E-step, as the function of free coordinates that an M-step maximises."""
    if isinstance(problem, Mixed):
        expected = expected_complete(problem, params)
        complete = lambda free: expected(new := problem.params(free)) + problem.penalty(new)
        return Surrogate(
            problem.loglik(params), functools.partial(expand, complete, mode=problem.mode)
        )
    if not writes_q(problem.model(params)):
        return Surrogate(problem.loglik(params), completed(problem, params).expand)
    loglik, stats = expectation(problem, params)

    def q(free: Array) -> Array:
        new = problem.params(free)
        value = problem.model(new).expected_log_likelihood(stats)
        return scalar(value, "expected_log_likelihood") + problem.penalty(new)

    return Surrogate(loglik, lambda point, basis: expand(q, point, basis, problem.mode))


def written_step(problem: Problem, params: Params) -> tuple[Array, Array]:
    """The log-likelihood, and the flat values that the model's own `m_step` proposes."""
    loglik, stats = expectation(problem, params)
    return loglik, problem.layout.flatten(problem.model(params).m_step(stats), "m_step")


def _numerical_step(problem: Problem, values: Array) -> tuple[Array, Array]:
    layout = problem.layout
    if layout.free_size == 0:
        return problem.loglik(layout.unravel(values)), values
    q = surrogate(problem, layout.unravel(values))
    options = Options(layout.logarithmic, _M_STEP_ITERATIONS, default_tolerance())
    ascent = maximise(q.expand, layout.evaluable(values), options)
    stuck = (ascent.outcome == Outcome.NO_VALUE) | (ascent.outcome == Outcome.NO_SLOPE)
    return q.loglik, jnp.where(stuck, values, layout.ravel(problem.params(ascent.point)))


def em_step(problem: Problem, values: Array) -> tuple[Array, Array]:
    """The objective at `values`, and the values after one step."""
    params = problem.layout.unravel(values)
    if maximises_numerically(problem):
        loglik, stepped = _numerical_step(problem, values)
    else:
        loglik, stepped = written_step(problem, params)
    layout = problem.layout
    stepped = jnp.where(layout.held, values, stepped)
    if layout.ties:
        stepped = layout.ravel(layout.tie(layout.unravel(stepped), problem.constants))
    return loglik + problem.penalty(params), stepped
