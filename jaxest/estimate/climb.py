"""The kernels that take a start up to a peak."""

import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.problem import Problem
from jaxest.estimate.solution import Reason, Settings, Solution, among, moved
from jaxest.estimate.starts import begin
from jaxest.solvers import krylov
from jaxest.solvers.control import choose
from jaxest.solvers.first_order import descend
from jaxest.solvers.linalg import cholesky_pair, scatter
from jaxest.solvers.newton import BOLD, CAUTIOUS, LOOSE, Ascent, Outcome, ascend, looseness

# A fit to a few blocks of many rows is a cheap start for the first attempt.
_PILOT, _FIRST, _SECOND, _THIRD, _DONE = range(5)
_PILOT_STRIDE = 16
_PILOT_STEPS = 30
_FIRST_ORDER_SIZE = 100  # beyond this many parameters, L-BFGS does the travelling


def started(problem: Problem, start: Solution | Array, settings: Settings) -> Solution:
    """`start` is an earlier solution, or the number of a restart."""
    return start if isinstance(start, Solution) else begin(problem, start, settings)


def _budget(solution: Solution, settings: Settings) -> Array:
    usable = ~among(solution.reason, Reason.BAD_DATA, Reason.BAD_START)
    return jnp.where(usable, settings.max_iter - solution.iterations, 0)


def _approach(problem: Problem, solution: Solution, settings: Settings, gain: float) -> Solution:
    # Newton's method keeps some of the budget, as only it can give the verdict.
    steps = _budget(solution, settings) * 9 // 10
    free, taken = descend(problem.value_and_grad, solution.free, settings.optimizer, steps, gain)
    return solution._replace(free=free, iterations=solution.iterations + taken)


def climb(problem: Problem, start: Solution | Array, settings: Settings) -> Solution:
    """Newton's method, after a cheaper approach where there are many rows or parameters."""
    solution, layout = started(problem, start, settings), problem.layout
    fresh = not isinstance(start, Solution)
    if layout.free_size == 0:
        value = problem.objective(problem.params(solution.free))
        reason = jnp.where(jnp.isfinite(value), Reason.PEAK, Reason.NO_VALUE)
        return moved(problem, solution, solution.free, value, reason, jnp.zeros((0, 0)))
    if fresh and (settings.optimizer is not None or layout.free_size > _FIRST_ORDER_SIZE):
        solution = _approach(problem, solution, settings, 1e-4)
    budget, logarithmic = _budget(solution, settings), jnp.asarray(layout.logarithmic)
    piloted = fresh and problem.form.rowwise and problem.rows >= 4 * _PILOT_STRIDE * problem.block

    def attempt(state: tuple[Array, Array, Ascent]) -> tuple[Array, Array, Ascent]:
        """All attempts share one compiled solver."""
        number, point, best = state
        pilot, second = number == _PILOT, number >= _SECOND
        stride = jnp.where(pilot, _PILOT_STRIDE, 1) if piloted else None
        spent = jnp.where(second, best.iterations, 0)
        # A coordinate that never had any curvature may sit where a cubic term rules, as in
        # a * b * c at zero. The later attempts nudge it one way and then the other.
        nudge = scatter(len(point), 0) * jnp.where(number == _THIRD, -0.1, 0.1)
        ascent = ascend(
            lambda u, basis: problem.expand(u, basis, stride=stride),
            point + jnp.where(second & (best.sharpest == 0), nudge * (1 + jnp.abs(point)), 0),
            logarithmic,
            jnp.where(pilot, jnp.minimum(budget, _PILOT_STEPS), budget - spent),
            jnp.where(pilot, 1e-2, settings.tol),
            choose(second, CAUTIOUS, BOLD),
            wary=True,
        )
        peak = ascent.outcome == Outcome.PEAK
        better = ascent.value > best.value + jnp.where(peak, -1e-9, 1e-6)
        better &= ascent.outcome != Outcome.EXHAUSTED
        best = choose(~second | better, ascent, best)._replace(iterations=spent + ascent.iterations)
        # Long steps can land on a plateau that short ones would have passed by. A long
        # smooth approach to a limit leaves no such doubt.
        doubtful = among(ascent.outcome, Outcome.LEVEL, Outcome.KINKED, Outcome.STALLED)
        doubtful &= ((ascent.streak < 20) | (ascent.iterations > 60)) & ~second
        dead = (best.sharpest == 0).any() & (best.outcome == Outcome.LEVEL)
        again = pilot | ((doubtful | dead) & (solution.iterations == 0))
        return (
            jnp.where(again, number + 1, _DONE),
            jnp.where(pilot & peak, ascent.point, point),
            best,
        )

    state = (jnp.array(_PILOT if piloted else _FIRST), solution.free, Ascent.before(solution.free))
    best = lax.while_loop(lambda s: s[0] < _DONE, attempt, state)[2]
    # So low a peak may be only rounding noise, which the diagnosis measures.
    low = (best.outcome == Outcome.PEAK) & (looseness(best.basis, logarithmic) > LOOSE)
    best = best._replace(outcome=jnp.where(low, Outcome.STALLED, best.outcome))
    return after(problem, solution, best)


def after(problem: Problem, solution: Solution, ascent: Ascent) -> Solution:
    """The solution at the end of an ascent."""
    basis = jnp.where(ascent.outcome == Outcome.PEAK, ascent.basis, ascent.sharpest[None])
    solution = solution._replace(iterations=solution.iterations + ascent.iterations)
    return moved(problem, solution, ascent.point, ascent.value, ascent.outcome, basis)


def climb_lightly(problem: Problem, start: Solution | Array, settings: Settings) -> Solution:
    """L-BFGS and a matrix-free finish. What it cannot certify, it leaves unfinished."""
    solution = _approach(problem, started(problem, start, settings), settings, 1e-7)
    free, value, peak = krylov.finish(problem.value_and_grad, solution.free, settings.tol)
    return moved(problem, solution, free, value, jnp.where(peak, Reason.PEAK, Reason.UNFINISHED))


def factorise(problem: Problem, solution: Solution, _: None) -> Solution:
    """A solution that was certified without a Hessian, with its covariance."""
    local = problem.expand(solution.free, jnp.eye(problem.layout.free_size))
    basis = cholesky_pair(local.curvature)[1]
    return moved(problem, solution, solution.free, solution.objective, solution.reason, basis)


def relabel(problem: Problem, solution: Solution, like: Array | None) -> Solution:
    """The solution with its labels in standard order; unfinished again if that moved it."""
    layout = problem.layout
    model = problem.model(layout.unravel(solution.values))
    target = None if like is None else problem.model(layout.unravel(like))
    values = layout.flatten(model.canonical(target))
    changed = (values != solution.values).any() & ~among(
        solution.reason, Reason.BAD_DATA, Reason.BAD_START, Reason.NO_VALUE
    )
    origin = problem.model(problem.params(solution.origin))
    origin = layout.unconstrain(layout.flatten(origin.canonical(model.canonical(target))))
    return solution._replace(
        origin=jnp.where(changed, origin, solution.origin),
        free=jnp.where(changed, layout.evaluable(values), solution.free),
        values=jnp.where(changed, values, solution.values),
        reason=jnp.where(changed, Reason.UNFINISHED, solution.reason).astype(jnp.int32),
    )
