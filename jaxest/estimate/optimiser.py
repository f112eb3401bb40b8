"""Take a start up to a maximum."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxest._runtime.tracing import namespace
from jaxest.core.problem import Problem
from jaxest.estimate.driver import Problems
from jaxest.estimate.evaluate import expansion, gradient, objectives
from jaxest.estimate.solution import Reason, Settings, Solution, among, moved
from jaxest.estimate.starts import begin
from jaxest.optimize import krylov
from jaxest.optimize import thresholds as th
from jaxest.optimize.certificate import falls, has_collapsed, looseness, probes
from jaxest.optimize.control import choose, per_problem, when, while_loop
from jaxest.optimize.first_order import descend
from jaxest.optimize.linalg import cholesky_pair, matvec, norm, scatter, vecmat
from jaxest.optimize.newton.state import BOLD, CAUTIOUS, Iterate, Options, Outcome
from jaxest.optimize.newton.step import maximise

_PILOT, _FIRST, _SECOND, _THIRD, _DONE = range(5)
FIRST_ORDER_SIZE = 100  # beyond this many parameters, L-BFGS does the travelling
_HANDOVER_GAIN, _LIGHT_GAIN = 1e-4, 1e-7  # it stops at these, before Newton's or Krylov's finish


class _Attempts(NamedTuple):
    number: Any
    start: Any
    best: Iterate


def started(problem: Problems, start: Solution | Array, settings: Settings) -> Solution:
    """`start` is an earlier solution, or the number of a restart."""
    return start if isinstance(start, Solution) else problem.run(begin, start, settings)


def _budget(solution: Solution, settings: Settings) -> Any:
    usable = ~among(solution.reason, Reason.BAD_DATA, Reason.BAD_START)
    return usable * (settings.max_iter - solution.iterations)


def _approach(problem: Problem, solution: Solution, shared: tuple[Settings, float]) -> Solution:
    # Newton's method keeps some of the budget, as only it can give the verdict.
    settings, gain = shared
    steps = _budget(solution, settings) * 9 // 10
    free, taken = descend(problem.value_and_grad, solution.free, settings.optimizer, steps, gain)
    return solution._replace(free=free, iterations=solution.iterations + taken)


def _evaluated(problem: Problem, solution: Solution, _: None) -> Solution:
    value = problem.objective(problem.params(solution.free))
    reason = jnp.where(jnp.isfinite(value), Reason.PEAK, Reason.NO_VALUE)
    return moved(problem, solution, solution.free, value, reason, jnp.zeros((0, 0)))


def approaches(problem: Problems, settings: Settings) -> bool:
    """Whether a first-order method takes a new start most of the way."""
    return settings.optimizer is not None or problem.layout.free_size > FIRST_ORDER_SIZE


def samples_rows(problem: Problems) -> bool:
    """Whether a new start is first taken to the maximum of a sample of the rows."""
    return problem.blocks >= th.PILOT_BLOCKS * th.PILOT_STRIDE


def optimise(problem: Problems, start: Solution | Array, settings: Settings) -> Solution:
    """Newton's method, after a cheaper approach where there are many rows or parameters."""
    solution, layout = started(problem, start, settings), problem.layout
    fresh = not isinstance(start, Solution)
    if layout.free_size == 0:
        return problem.run(_evaluated, solution)
    if fresh and approaches(problem, settings):
        solution = problem.run(_approach, solution, (settings, _HANDOVER_GAIN))
    piloted = fresh and samples_rows(problem)
    before = Iterate.before(solution.free)
    attempts = _Attempts(before.streak + (_PILOT if piloted else _FIRST), solution.free, before)
    attempt = lambda attempts, given: _attempt(settings.tol, piloted, attempts, *given)
    given = problem, _budget(solution, settings), solution.iterations == 0
    best = while_loop(lambda attempts: attempts.number < _DONE, attempt, attempts, given).best
    return ended_at(
        problem, solution._replace(iterations=solution.iterations + best.iterations), best
    )


def ended_at(problem: Problems, solution: Solution, end: Iterate, needed: Any = True) -> Solution:
    """The solution at the end of a free iteration."""
    end = confirmed(problem, end, needed)
    # So low a peak may be only rounding noise, which the diagnosis measures.
    low = looseness(end.basis, per_problem(problem.layout.logarithmic, end.point)) > th.LOOSE
    outcome = choose(among(end.outcome, Outcome.PEAK) & low, Outcome.STALLED, end.outcome)
    basis = choose(among(outcome, Outcome.PEAK), end.basis, sharpest_as_basis(end))
    return moved(problem, solution, end.point, end.value, outcome, basis)


def _attempt(
    tol: Any, piloted: bool, attempts: _Attempts, problem: Problems, budget: Any, untried: Any
) -> _Attempts:
    """One run of Newton's method. They are a loop so that a trace holds only one."""
    xp, (number, start, best) = namespace(), attempts
    pilot, later = number == _PILOT, number >= _SECOND
    spent = later * best.iterations
    # A coordinate that never had any curvature may sit where a cubic term rules, as in
    # a * b * c at zero. The later attempts nudge it one way and then the other.
    nudge = per_problem(scatter(len(start), 0), start) * choose(number == _THIRD, -1.0, 1.0)
    nudge = xp.where(later & (best.sharpest == 0), th.NUDGE * nudge * (1 + abs(start)), 0)
    options = Options(
        problem.layout.logarithmic,
        xp.minimum(budget - spent, choose(pilot, th.PILOT_STEPS, th.CREEPING_STEPS)),
        choose(pilot, th.PILOT_TOLERANCE, tol),
        choose(later, CAUTIOUS, BOLD),
        wary=True,
    )
    objective = Partial(expansion, problem, choose(pilot, th.PILOT_STRIDE, 1) if piloted else None)
    end = maximise(objective, (start + nudge).astype(start.dtype), options)
    peak = among(end.outcome, Outcome.PEAK)
    better = improves(end, best.value) & (spent + end.iterations < budget)
    best = choose(~later | better, end, best)._replace(iterations=spent + end.iterations)
    # Long steps can land on a plateau that short ones would have passed by. A long
    # smooth approach to a limit leaves no such doubt.
    doubtful = among(end.outcome, Outcome.LEVEL, Outcome.KINKED, Outcome.STALLED) & ~later
    doubtful &= (end.streak < th.SMOOTH_STREAK) | (end.iterations > th.SMOOTH_STEPS)
    dead = (best.sharpest == 0).any(0) & among(best.outcome, Outcome.LEVEL)
    again = pilot | ((doubtful | dead) & untried)
    start = choose(pilot & peak, end.point, start)
    if piloted and len(start) >= th.COSTLY_HESSIAN:
        start = when(pilot & peak, _chord_steps, start, (problem, end.basis))
    return _Attempts(choose(again, number + 1, _DONE), start, best)


def _chord_steps(start: Any, given: tuple[Problems, Any]) -> Any:
    """Two steps on all the rows with the pilot's curvature, if they show that it serves."""
    problem, basis = given
    first = vecmat(gradient(problem, start), basis)
    second = vecmat(gradient(problem, start + matvec(basis, first)), basis)
    end = (start + matvec(basis, first + second)).astype(start.dtype)
    return choose(norm(second) < th.CHORD_RATE * norm(first), end, start)


def improves(end: Iterate, value: Any) -> Any:
    """Whether `end` is to be preferred to an earlier end that had this value."""
    return end.value > value + choose(among(end.outcome, Outcome.PEAK), -th.TIE, th.GAIN)


def confirmed(problem: Problems, end: Iterate, needed: Any = True) -> Iterate:
    """`end`, but only level if the objective's own values do not bear out its peak.

    Far out on a plateau, the slope rounds to zero while the curvature rounds to a constant.
    """

    def judge(outcome: Any, given: tuple[Problems, Iterate]) -> Any:
        problem, end = given
        beside = objectives(problem, probes(end.point, end.basis, end.sharpest))
        return choose(falls(end.value.astype(beside.dtype), beside), outcome, Outcome.LEVEL)

    collapsed = has_collapsed(end.basis, end.sharpest, float(np.finfo(end.point.dtype).eps))
    doubtful = needed & among(end.outcome, Outcome.PEAK) & collapsed
    return end._replace(outcome=when(doubtful, judge, end.outcome, (problem, end)))


def sharpest_as_basis(end: Iterate) -> Any:
    """What a solution that is not a peak holds for its basis."""
    return namespace().broadcast_to(end.sharpest, (len(end.sharpest), *end.sharpest.shape))


def optimise_without_hessian(
    problem: Problem, start: Solution | Array, settings: Settings
) -> Solution:
    """L-BFGS and a matrix-free finish. What it cannot certify, it leaves unfinished."""
    solution = _approach(problem, started(problem, start, settings), (settings, _LIGHT_GAIN))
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
