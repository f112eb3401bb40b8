"""Finish an ascent and certify its peak from Hessian-vector products alone."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.optimize import thresholds as th
from jaxest.optimize.certificate import is_steady
from jaxest.optimize.linalg import norm, scatter

_MAX_PRODUCTS = 500
_MAX_ROUNDS = 6
_EVERY_DIRECTION = 0.03  # a residual so small a share of each element leaves none unsolved
_RESIDUAL = 1e-3  # of a Newton step; the next step removes the rest


def _solve(times: Callable[[Array], Array], target: Array, shrink: Array) -> tuple[Array, Array]:
    """Conjugate gradients, and whether they converged with positive curvature all the way."""
    goal = (shrink * norm(target)) ** 2

    def advance(carry: tuple) -> tuple:
        count, x, residual, direction, _ = carry
        product = times(direction)
        curvature, size = direction @ product, residual @ residual
        x, residual = x + size / curvature * direction, residual - size / curvature * product
        direction = residual + (residual @ residual) / size * direction
        return count + 1, x, residual, direction, curvature > 0

    running = lambda c: (c[0] < _MAX_PRODUCTS) & c[4] & (c[2] @ c[2] > goal)
    start = (0, jnp.zeros_like(target), target, target, jnp.array(True))
    _, x, residual, _, positive = lax.while_loop(running, advance, start)
    return x, positive & (residual @ residual <= goal)


def finish(
    value_and_grad: Callable[[Array], tuple[Array, Array]], start: Array, tol: Array
) -> tuple[Array, Array, Array]:
    """Newton steps from near a peak: the point, its value, and whether it is a regular peak.

    Solving for a vector with a part in every direction succeeds only if the curvature is
    definite. The solution leans towards the weakest directions, and on a plateau or a ridge
    their curvature does not survive the Newton steps.
    """
    gradient = lambda u: value_and_grad(u)[1]
    curvature_at = lambda u: lambda v: -jax.jvp(gradient, (u,), (v,))[1]

    def advance(carry: tuple) -> tuple:
        count, point, weak, _, _ = carry
        first = count == 0
        slope = gradient(point)
        target = jnp.where(first, scatter(len(start), 0), slope)
        shrink = jnp.where(first, _EVERY_DIRECTION / len(start) ** 0.5, _RESIDUAL)
        step, solved = _solve(curvature_at(point), target, shrink)
        length = jnp.sqrt(step @ target)
        weak = jnp.where(first, step / length, weak)
        point = point + jnp.where(
            first, th.DITHER * tol * weak, jnp.where(solved & (length < 1), step, 0)
        )
        return (
            count + 1,
            point,
            weak,
            solved & (first | (length < 1)),
            ~first & (length <= tol * th.CLEAR**2),
        )

    running = lambda c: (c[0] <= _MAX_ROUNDS) & c[3] & ~c[4]
    carry = (0, start, start, jnp.array(True), jnp.array(False))
    _, point, weak, definite, close = lax.while_loop(running, advance, carry)
    (value, _), (_, product) = jax.jvp(value_and_grad, (point,), (weak,))
    return point, value, definite & close & is_steady(jnp.abs(-weak @ product - 1))
