"""Derivatives of a solution in the data, by the implicit function theorem."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.problem import Problem
from jaxest.estimate.solution import Mark, Reason, Solution, among, moved
from jaxest.optimize.linalg import cholesky_pair, dot

_SMOOTH = ("free", "values", "basis", "factor", "objective", "loglik", "nobs")


def attach(problem: Problem, solution: Solution, _: None) -> Solution:
    """The same solution, now a differentiable function of the problem."""
    smooth = {name: getattr(solution, name) for name in _SMOOTH}
    valid = among(solution.reason, Reason.PEAK, Reason.LIMIT) & (solution.marks != Mark.EDGE).all()
    return solution._replace(**_attached(problem, smooth, solution, jnp.where(valid, 1.0, jnp.nan)))


@jax.custom_jvp
def _attached(
    problem: Problem, smooth: dict[str, Array], _: Solution, __: Array
) -> dict[str, Array]:
    return smooth


@_attached.defjvp
def _attached_jvp(primals: tuple, tangents: tuple) -> tuple[dict[str, Array], Any]:
    problem, _, solution, validity = primals
    smooth, basis = _attached(*primals), solution.basis
    if basis is None:
        raise NotImplementedError("A fit with no dense Hessian cannot be differentiated.")

    def restate(problem: Problem, free: Array) -> dict[str, Array]:
        local = problem.expand(free, basis)
        root = dot(basis, cholesky_pair(local.curvature)[1])
        restated = moved(
            problem, solution._replace(nobs=problem.nobs()), free, local.value, 0, root
        )
        return {name: getattr(restated, name) for name in _SMOOTH}

    slope = lambda problem: problem.expand(smooth["free"], basis)
    local, change = jax.jvp(slope, (problem,), (tangents[0],))
    inverse = cholesky_pair(local.curvature)[1]
    move = dot(basis, dot(inverse, dot(inverse.T, change.gradient)))
    _, changes = jax.jvp(restate, (problem, smooth["free"]), (tangents[0], move))
    return smooth, jax.tree.map(lambda x: x * validity, changes)
