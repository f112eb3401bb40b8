"""Make likelihoods with random effects comparable, or refuse to compare them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.kernels import call_current
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError
from jaxest.core.layout import Params
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import default_tolerance
from jaxest.inference.rows import host_weights
from jaxest.optimize.derivatives import expand

_ROWS_AT_ONCE = 256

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
    if not (first or second):
        return
    if not (first and second):
        raise DataError(
            "A restricted likelihood cannot be compared with a full one. Fit both with reml=False."
        )
    declared = all(hasattr(x.rows.model(x.params), "linear_predictors") for x in (first, second))
    if not (_same_covariates if declared else _same_steps)(first, second):
        raise DataError(
            "These REML fits differ in their coefficients, so their likelihoods are of different "
            "contrasts of the data. To compare coefficients, fit both with reml=False."
        )


class _Restriction(NamedTuple):
    rows: Problem  # of the first dataset, set at its estimate
    name: str  # of the coefficients
    held: dict[str, float]  # the value at which each is held; infinite if it is integrated out

    @property
    def params(self) -> Params:
        return self.rows.layout.unravel(self.rows.values)


def _restriction(fit: Fit) -> _Restriction | None:
    problem, layout = fit.problems.member(0).groups[0], fit.layout
    if not (isinstance(problem, Mixed) and (name := problem.integration.coefficients)):
        return None
    rows = problem.pooled().replace(values=np.atleast_2d(fit.solution.values)[0])
    held, places = np.where(layout.held, problem.values, np.inf), np.ravel(layout.locate(name))
    return _Restriction(rows, name, {layout.names[k]: held[k] for k in places})


def _same_covariates(one: _Restriction, other: _Restriction) -> bool:
    """Whether coefficients of the same name have the same covariate."""

    def by_name(x: _Restriction) -> dict[str, np.ndarray]:
        columns = np.asarray(call_current(_covariates(x.name), x.rows)).T
        return {k: np.append(z, x.held[k]) for k, z in zip(x.held, columns, strict=True)}

    first, second = by_name(one), by_name(other)
    return first.keys() == second.keys() and all(np.allclose(first[k], second[k]) for k in first)


def _same_steps(one: _Restriction, other: _Restriction) -> bool:
    """The same for models that show their covariates only through their densities.

    A normal row's Newton step in the coefficients is its residual times x / |x|^2, whatever its
    variance. Other families keep their shape in the step, so shared parameters get one value.
    """
    if list(one.held.values()) != list(other.held.values()):
        return False
    own, slots = other.params, (one.rows.layout.slots, other.rows.layout.slots)
    kind = lambda slot: slot and (slot.shape, slot.constraint)
    own |= {n: x for n, x in one.params.items() if kind(slots[0][n]) == kind(slots[1].get(n))}
    own[other.name] = one.params[one.name].reshape(own[other.name].shape)
    moved = other._replace(rows=other.rows.replace(values=other.rows.layout.ravel(own)))
    first, second = (
        np.asarray(call_current(_steps(x.name), x.rows))[host_weights(x.rows) > 0]
        for x in (one, moved)
    )
    return first.shape == second.shape and np.allclose(
        first, second, default_tolerance() ** 0.5, 0, equal_nan=True
    )


@functools.cache
def _steps(name: str) -> Any:
    def steps(problem: Problem) -> Array:
        params = problem.layout.unravel(problem.values)
        point = params[name].ravel()

        def step(row: tuple[Array, ...]) -> Array:
            at = lambda x: problem.density(params | {name: x.reshape(params[name].shape)}, row)
            local = expand(at, point, jnp.eye(len(point)), problem.form.mode)
            return local.gradient / jnp.trace(local.curvature)

        return lax.map(step, problem.columns, batch_size=_ROWS_AT_ONCE)

    return steps


@functools.cache
def _covariates(name: str) -> Any:
    def covariates(problem: Problem) -> Array:
        params = problem.layout.unravel(problem.values)
        linear = lambda x, row: problem.model(params | {name: x}).linear_predictors(row)[name]
        found = jax.vmap(jax.jacfwd(linear), (None, 0))(params[name], problem.data())
        return found.reshape(-1, params[name].size)

    return covariates
