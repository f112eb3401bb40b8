"""A likelihood's quadratic model, from each row's derivatives in its few predictors.

The rows add up to a Gram matrix in the predictors' coefficients, and the chain rule is applied once
to that sum. A term that is linear in the predictors leaves only sums of the data.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxest._jaxpr.jaxprs import dependent_outputs
from jaxest._jaxpr.predictors import Predictors, predictors_of
from jaxest.core.problem import Problem, Stride, weighted_sum
from jaxest.optimize.control import when
from jaxest.optimize.derivatives import (
    Local,
    Mode,
    differentiate,
    expand,
    is_reverse,
    projected,
    slopes_along,
)
from jaxest.optimize.linalg import dot

_MOST_PREDICTORS = 12  # each pair has a sum of its own to compile
_NARROW = 6  # covariates whose products are quicker one by one than as a matrix
_CANCELLATION = -0.4  # eps to this power: terms so much larger than their sum cost too many digits
_RANGE = 0.3  # the largest float to this power: the squares of longer steps may meet an underflow


def expand_loglik(
    problem: Problem, point: Array, basis: Array, stride: Stride | None
) -> Local | None:
    """The log-likelihood's expansion, which has no derivatives; None unless predictors are few."""
    mode = problem.form.mode
    if not problem.form.rowwise or problem.form.sequential or is_reverse(mode):
        return None
    row = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in problem.columns]
    density = lambda free, row: problem.density(problem.params(free), tuple(row))
    parts = predictors_of(density, point, row)
    if parts is None or not 0 < len(coefficients := parts.coefficients(point)) <= _MOST_PREDICTORS:
        return None
    flat = lambda free: jnp.hstack(parts.coefficients(free))
    total = lambda fn: problem.total(fn, stride, problem.least_rows)
    value, slopes, gram = total(functools.partial(_sums, parts, coefficients, mode))
    steps = slopes_along(flat, point, basis, "forward")
    curvature = -dot(steps.T, dot(gram, steps))

    def whitened(_: Array, given: tuple[list[Array], Array]) -> Array:
        (start, unravel), steps = ravel_pytree(given[0]), given[1]

        def part(columns: Any, weights: Array | None) -> Local:
            of_row = lambda x, row: parts.density(_predictors(x, parts.covariates(row)), row)
            loglik = lambda x: weighted_sum(
                jax.vmap(of_row, (None, 0))(unravel(x), columns), weights
            )
            return differentiate(loglik, start, steps, mode, problem.width)

        return projected(total(part), steps, mode).curvature

    # Squaring before whitening squares the condition number. Where that would show, each row is
    # differentiated along the basis itself.
    lossy = jnp.isfinite(value) & ~_keeps_digits(gram, steps, curvature)
    curvature = when(lossy, whitened, curvature, (coefficients, steps))
    # A coefficient may be NaN in a branch that no row takes.
    tangent = lambda free: jnp.where(slopes == 0, 0, slopes * flat(free)).sum()
    linear = expand(tangent, point, basis, mode)
    return Local(value, linear.gradient, linear.curvature + (curvature + curvature.T) / 2)


def _keeps_digits(gram: Array, steps: Array, curvature: Array) -> Array:
    limits = jnp.finfo(curvature.dtype)
    terms = (abs(steps) * dot(abs(gram), abs(steps))).sum(0)
    exact = terms <= limits.eps**_CANCELLATION * abs(curvature.diagonal())
    return (exact & (terms < jnp.inf)).all() & (abs(steps) < limits.max**_RANGE).all()


def _predictors(coefficients: Sequence[Array], covariates: Sequence[Any]) -> list[Array]:
    return [c if x is None else dot(x, c) for c, x in zip(coefficients, covariates, strict=True)]


def _derivatives(
    fn: Callable[[list[Array]], Array], point: list[Array], mode: Mode
) -> tuple[list[Array], list[list[Any]]]:
    """The gradient and the Hessian's lower triangle, which has None where no term can arise."""

    def partial(fn: Callable[..., Any], point: list[Array], k: int, step: Any) -> Any:
        along = lambda x: fn([*point[:k], x, *point[k + 1 :]])
        return jax.jvp(along, (point[k],), (step,))[1]

    def slopes(point: list[Array], count: int) -> list[Array]:
        if mode == "forward":  # in which a branch that is not taken cannot leak NaN
            return [partial(fn, point, k, jnp.ones_like(point[k])) for k in range(count)]
        return jax.grad(fn)(point)[:count]

    bends = [
        dependent_outputs(
            functools.partial(partial, functools.partial(slopes, count=k + 1), point, k),
            jnp.ones_like(x),
        )
        for k, x in enumerate(point)
    ]
    return slopes(point, len(point)), bends


def _sums(
    parts: Predictors, coefficients: list[Array], mode: Mode, columns: Any, weights: Array | None
) -> tuple[Array, Array, Array]:
    """A block's log-likelihood, with its gradient and Hessian in the coefficients."""

    def of_row(row: Any) -> tuple[Array, list[Any], list[Array], list[list[Any]]]:
        covariates, density = parts.covariates(row), lambda x: parts.density(x, row)
        predictors = _predictors(coefficients, covariates)
        return density(predictors), covariates, *_derivatives(density, predictors, mode)

    values, covariates, slopes, bends = jax.vmap(of_row)(columns)
    weighted = lambda x: x if weights is None else x * weights
    blocks = [[jnp.zeros((a.size, b.size)) for b in coefficients] for a in coefficients]
    for i, row in enumerate(bends):
        for j, bend in enumerate(row):
            if bend is not None:
                block = _gram(covariates[i], weighted(bend), covariates[j])
                blocks[j][i], blocks[i][j] = block.T, block
    gradient = [_gram(x, weighted(s), None) for x, s in zip(covariates, slopes, strict=True)]
    return weighted_sum(values, weights), jnp.concatenate(gradient)[:, 0], jnp.block(blocks)


def _gram(left: Any, weights: Array, right: Any) -> Array:
    """`left.T @ diag(weights) @ right`, where None is a column of ones."""
    if all(x is None or x.shape[1] <= _NARROW for x in (left, right)):
        columns = lambda x: [1.0] if x is None else [x[:, k] for k in range(x.shape[1])]
        sums = [[(weights * (a * b)).sum() for b in columns(right)] for a in columns(left)]
        if left is right:  # so that the other triangle is never computed
            sums = [
                [sums[max(i, j)][min(i, j)] for j in range(len(sums))] for i in range(len(sums))
            ]
        return jnp.array(sums)
    if left is None or right is None:
        return (weights @ left)[:, None] if right is None else (weights @ right)[None]
    return left.T @ (weights[:, None] * right)
