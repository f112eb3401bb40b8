"""The E-step of a whole dataset, derived from the complete-data density."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxest.core.latent import marginal as latent
from jaxest.core.layout import Params
from jaxest.core.problem import Problem, weighted_sum


def each_row(problem: Problem, params: Params, fn: Callable[[Any, Any], Any]) -> Any:
    """`fn(model, row)` for each stored row, a block at a time and at the problem's refinement."""
    one = lambda columns: fn(problem.model(params), problem.form.assemble(columns))
    with latent.refinement(problem.form.refinement):
        if problem.block == problem.rows:
            return jax.vmap(one)(problem.columns)
        return lax.map(one, problem.columns, batch_size=problem.block)


def expectations(problem: Problem, params: Params) -> latent.Expectations:
    """The E-step that a written `m_step` gets if the model has none."""

    def total(fn: Callable[[Any, Array], Any]) -> Any:
        rows = each_row(problem, params, lambda model, row: latent.conditional_mean(model, row, fn))
        return jax.tree.map(lambda x: weighted_sum(x, problem.row_weights()), rows)

    return latent.Expectations(total, problem.nobs())


class _Completed(Problem):
    """A problem whose last two columns hold each row's nodes and their probabilities."""

    def density(self, params: Params, columns: tuple[Array, ...]) -> Array:
        *row, points, probabilities = columns
        terms = latent.terms(self.model(params), self.form.assemble(row), points)
        return latent.average(terms, probabilities)


def completed(problem: Problem, params: Params) -> Problem:
    """The problem whose objective is Q, the complete-data one as expected under `params`."""
    columns = problem.columns + each_row(problem, params, latent.conditional)
    return _Completed(**problem.fields(columns=columns))
