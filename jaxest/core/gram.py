"""A likelihood's quadratic model, from each row's derivatives in its few predictors.

The rows add up to a Gram matrix in the predictors' coefficients, and the chain rule is applied once
to that sum. A term that is linear in the predictors leaves only sums of the data.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest._jaxpr.jaxprs import dependent_outputs
from jaxest._jaxpr.predictors import Predictors, predictors_of
from jaxest.core.problem import Problem, Stride, weighted_sum
from jaxest.optimize.control import when
from jaxest.optimize.derivatives import Local, expand, slopes_along
from jaxest.optimize.linalg import dot

_MOST_PREDICTORS = 12  # each pair has a sum of its own to compile
_NARROW = 6  # covariates whose products are quicker one by one than as a matrix
_CANCELLATION = -0.4  # eps to this power: terms so much larger than their sum cost too many digits
_RANGE = 0.3  # the largest float to this power: the squares of longer steps may meet an underflow


def expand_loglik(
    problem: Problem, point: Array, basis: Array, stride: Stride | None
) -> Local | None:
    """The log-likelihood's expansion, which has no derivatives. None if it has no few predictors."""
    form = problem.form
    if not form.rowwise or form.sequential or form.mode not in ("forward", "mixed"):
        return None
    row = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in problem.columns]
    density = lambda free, row: problem.density(problem.params(free), tuple(row))
    if (parts := predictors_of(density, point, row)) is None:
        return None
    shapes = jax.eval_shape(parts.coefficients, point)
    if not 0 < sum(map(_is_real, shapes)) <= _MOST_PREDICTORS:
        return None
    moving = lambda free: [x for x in parts.coefficients(free) if _is_real(x)]
    flat = lambda free: jnp.hstack(moving(free))

    total = lambda fn: problem.total(fn, stride, problem.least_rows)
    coefficients = parts.coefficients(point)
    value, slopes, gram = total(functools.partial(_sums, parts, coefficients))
    steps = slopes_along(flat, point, basis, "forward")
    inner = lambda free: sum(map(jnp.vdot, slopes, moving(free)))
    bending = expand(inner, point, basis, form.mode)
    hessian = dot(steps.T, dot(gram, steps))

    # Squaring before whitening squares the condition number. Where that would show, each row is
    # differentiated along the basis itself.
    limits = jnp.finfo(point.dtype)
    terms = (abs(steps) * dot(abs(gram), abs(steps))).sum(0)
    sound = (terms <= limits.eps**_CANCELLATION * abs(hessian.diagonal())).all()
    sound &= (abs(steps) < limits.max**_RANGE).all() & jnp.isfinite(hessian).all()

    def whitened(_: Array, given: tuple[list[Array], Array]) -> Array:
        coefficients, steps = given
        start, restore = _real_part(coefficients)
        loglik = lambda block: (
            lambda x: weighted_sum(_densities(parts, restore(x), block[0]), block[1])
        )
        along = lambda step: total(
            lambda *block: jax.jvp(jax.grad(loglik(block)), (start,), (step,))[1]
        )
        return dot(
            lax.map(along, steps.T, batch_size=_NARROW**2 if len(start) > 20 else None), steps
        )

    hessian = when(jnp.isfinite(value) & ~sound, whitened, hessian, (coefficients, steps))
    return Local(value, bending.gradient, bending.curvature - (hessian + hessian.T) / 2)


def _is_real(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _real_part(values: list[Array]) -> tuple[Array, Callable[[Array], list[Array]]]:
    from jax.flatten_util import ravel_pytree

    flat, unravel = ravel_pytree([x if _is_real(x) else None for x in values])
    return flat, lambda v: [y if x is None else x for x, y in zip(unravel(v), values, strict=True)]


def _values(coefficients: Sequence[Array], covariates: Sequence[Any]) -> list[Array]:
    return [c if x is None else dot(x, c) for c, x in zip(coefficients, covariates, strict=True)]


def _densities(parts: Predictors, coefficients: list[Array], columns: Any) -> Array:
    one = lambda row: parts.density(_values(coefficients, parts.covariates(row)), row)
    return jax.vmap(one)(columns)


def _sums(
    parts: Predictors, coefficients: list[Array], columns: Any, weights: Array | None
) -> tuple[Array, list[Array], Array]:
    """A block's log-likelihood, with its gradient and Hessian in the coefficients."""
    real = [k for k, x in enumerate(coefficients) if _is_real(x)]

    def one(row: Any) -> tuple[Array, list[Any], list[Array], list[list[Any]]]:
        covariates = parts.covariates(row)
        values = _values(coefficients, covariates)
        changed = lambda new: [new.get(k, x) for k, x in enumerate(values)]
        start = {k: values[k] for k in real}
        both = jax.value_and_grad(lambda new: parts.density(changed(new), row))
        (value, slopes), bends = both(start), []
        for k in real:
            lower = lambda x, k=k: [both(start | {k: x})[1][j] for j in real if j <= k]
            along = lambda t, k=k, lower=lower: jax.jvp(lower, (start[k],), (t,))[1]
            bends.append(dependent_outputs(along, jnp.ones_like(start[k])))
        return value, [covariates[k] for k in real], [slopes[k] for k in real], bends

    value, covariates, slopes, bends = jax.vmap(one)(columns)
    weighted = lambda x: x if weights is None else x * weights
    sizes = [coefficients[k].size for k in real]
    blocks: list[list[Any]] = [[None] * len(real) for _ in real]
    for i, row in enumerate(bends):
        for j, bend in enumerate(row):
            block = jnp.zeros((sizes[i], sizes[j]))
            if bend is not None:
                block = _gram(covariates[i], weighted(bend), covariates[j])
            blocks[j][i], blocks[i][j] = block.T, block
    gradient = [_gram(x, weighted(s), None)[:, 0] for x, s in zip(covariates, slopes, strict=True)]
    return weighted(value).sum(), gradient, jnp.block(blocks)


def _gram(left: Array | None, weights: Array, right: Array | None) -> Array:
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
