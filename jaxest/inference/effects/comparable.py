"""Make likelihoods with random effects comparable, or refuse to compare them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest._runtime.kernels import call_current
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit

COMMON_RULE = (
    "Some of these models need Laplace's approximation, so it is used for them all: its errors "
    "then largely cancel."
)


def mixes_rules(fits: Sequence[Fit]) -> list[bool]:
    """Marks the fits by quadrature that stand beside one by Laplace's approximation."""
    problems: list[Any] = [fit.problems.groups[0] for fit in fits]
    inexact = [isinstance(x, Mixed) and not x.is_exact for x in problems]
    nodes = [x.integration.nodes if own else 0 for x, own in zip(problems, inexact, strict=True)]
    return [1 in nodes and count > 1 for count in nodes]


def on_common_rule(fits: Sequence[Fit]) -> list[Fit]:
    """The fits, with those that `mixes_rules` marks made again by Laplace's approximation."""

    def by_laplace(fit: Fit) -> Fit:
        fit.require_unchanged()
        problems = fit.problems.transform(lambda problem: problem.with_nodes(1))  # type: ignore[attr-defined]
        again = dataclasses.replace(fit, problems=problems)
        again = again.climbed_from(fit.solution.free, np.ones_like(fit.converged))
        return dataclasses.replace(fit, problems=again.problems, solution=again.solution)

    return [by_laplace(x) if own else x for x, own in zip(fits, mixes_rules(fits), strict=True)]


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
