"""The marginal log-likelihood's quadratic model, without the derivatives that do not count."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._jaxpr.jaxprs import used_inputs
from jaxest._runtime.settings import is_quick
from jaxest.core.effects.integral import log_volumes, quadrature
from jaxest.core.effects.joint import Joint
from jaxest.core.effects.mode import Mode, mode_of
from jaxest.optimize.derivatives import Local, differentiate, is_reverse, projected
from jaxest.optimize.linalg import dot
from jaxest.optimize.sparse.cholesky import Factor, factorise

if TYPE_CHECKING:
    from jaxest.core.effects.problem import Mixed

_FORWARD_SIZE = 6  # up to so many parameters, forward derivatives compile sooner
_FINE_NODES = 7
_COSTLY_FACTOR = 16  # updates for each row


def expand_loglik(problem: Mixed, point: Array, basis: Array, chart: Any) -> Local:
    """As `Problem.expand`, without the penalties."""
    if chart is None:
        if problem.integration.nodes >= _FINE_NODES and not is_reverse(problem.form.mode):
            return _with_linear_nodes(problem, point, basis)
        if (curving := _curving(problem)) is not None:
            return _in_two_parts(problem, point, basis, curving)
    return _about(problem, lambda u: problem.loglik((chart or problem.params)(u)), point, basis)


def _about(problem: Mixed, fn: Callable[[Array], Array], point: Array, basis: Array) -> Local:
    mode = problem.form.mode
    if mode == "mixed" and is_quick() and basis.shape[1] <= _FORWARD_SIZE:
        mode = "forward"
    return projected(differentiate(fn, point, basis, mode, problem.width), basis, mode)


def _joint(problem: Mixed, free: Array) -> Joint:
    return Joint(problem, problem.params(free), problem.columns)


def _with_linear_nodes(problem: Mixed, point: Array, basis: Array) -> Local:
    """The nodes move along the tangent of their path.

    The value and the gradient are exact. A fine rule hardly depends on where its nodes are, so the
    curvature errs only as the rule does, and needs no fourth derivative of the model.
    """

    def placed(u: Array) -> tuple[tuple[Array, ...], Mode]:
        mode = mode_of(_joint(problem, u))
        return (mode.free, mode.factor.entries, mode.factor.pivots), mode

    push = lambda v: jax.jvp(placed, (point,), (v,), has_aux=True)
    start, slopes, mode = jax.vmap(push, 1, (None, -1, None))(basis)

    def loglik(z: Array) -> Array:
        free, entries, pivots = jax.tree.map(lambda x, slope: x + dot(slope, z), start, slopes)
        near = Mode(free, mode.factor._replace(entries=entries, pivots=pivots), mode.found)
        joint = _joint(problem, point + dot(basis, z))
        return jnp.sum(problem.counted(quadrature(joint, near, problem.integration.nodes)))

    return _about(problem, loglik, jnp.zeros(basis.shape[1]), jnp.eye(basis.shape[1]))


def _in_two_parts(problem: Mixed, point: Array, basis: Array, curving: np.ndarray) -> Local:
    """The determinant is the costly part, and the coefficients of a mean do not move it."""

    def factored(u: Array, near: Factor | None = None) -> tuple[Array, Factor]:
        joint = _joint(problem, u)
        factor = factorise(joint.grouping.pattern, joint.expand(joint.start()).entries, near)
        return jnp.sum(problem.counted(log_volumes(joint, factor))), factor

    def sloped(u: Array) -> tuple[Array, Array]:
        gradient, moved = jax.grad(factored, has_aux=True)(u, factor)
        return gradient[curving], moved.entries

    def height(u: Array) -> Array:
        joint = _joint(problem, u)
        return jnp.sum(problem.counted(joint.values(mode_of(joint, factor).free)))

    value, factor = factored(point)
    (gradient, _), push = jax.linearize(sloped, point)
    hessian, changes = lax.map(push, jnp.eye(len(point))[curving])
    hessian -= problem.grouping.counts[1] * factor.dense_bend(changes) / 2
    own = basis[curving]
    volumes = Local(value, gradient @ own, -own.T @ (hessian + hessian.T) @ own / 2)
    return jax.tree.map(jnp.add, _about(problem, height, point, basis), volumes)


def _curving(problem: Mixed) -> np.ndarray | None:
    """The free coordinates that move a costly factorisation, if it can be taken apart."""
    layout, costly = problem.layout, problem.factor_work > _COSTLY_FACTOR * problem.rows
    if not (problem.is_exact and costly and problem.form.mode == "mixed"):
        return None
    if problem.integration.coefficients or layout.ties:
        return None

    def entries(values: list[Array]) -> Array:
        joint = Joint(problem, dict(zip(layout.slots, values, strict=True)), problem.columns)
        return joint.expand(jnp.zeros(len(problem.grouping.group))).entries

    traced = jax.make_jaxpr(entries)(list(layout.unravel(problem.values).values()))
    moves = np.array(used_inputs(traced.jaxpr))[layout.owners[1]]
    return np.flatnonzero(moves) if moves.any() else None
