"""Which restricted likelihoods can be compared."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest._runtime.kernels import call_current
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit


def require_same_restriction(one: Fit, other: Fit) -> None:
    """Refuse unless REML integrates the same coefficients out of both fits, or of neither."""
    first, second = map(_restriction, (one, other))
    if bool(first) != bool(second):
        raise DataError(
            "A restricted likelihood cannot be compared with a full one. Fit both with reml=False."
        )
    if first.keys() != second.keys() or not all(np.allclose(first[k], second[k]) for k in first):
        raise DataError(
            "These REML fits differ in their coefficients, so their likelihoods are of different "
            "contrasts of the data. To compare coefficients, fit both with reml=False."
        )


def _restriction(fit: Fit) -> dict[str, np.ndarray]:
    """Each integrated coefficient's covariate, and any value that it is held at."""
    problem, layout = fit.problems.member(0).groups[0], fit.layout
    if not (isinstance(problem, Mixed) and (name := problem.integration.coefficients)):
        return {}
    rows = problem.pooled().replace(values=np.atleast_2d(fit.solution.values)[0])
    covariates = call_current(_covariates(name), rows)
    held, places = np.where(layout.held, problem.values, np.inf), np.ravel(layout.locate(name))
    return {layout.names[k]: np.append(covariates[:, j], held[k]) for j, k in enumerate(places)}


@functools.cache
def _covariates(name: str) -> Any:
    def covariates(problem: Problem) -> Array:
        params = problem.layout.unravel(problem.values)
        linear = lambda x, row: problem.model(params | {name: x}).linear_predictors(row)[name]
        found = jax.vmap(jax.jacfwd(linear), (None, 0))(params[name], problem.data())
        return found.reshape(-1, params[name].size)

    return covariates
