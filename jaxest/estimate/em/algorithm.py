"""The EM algorithm."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxest._runtime.batch import put
from jaxest._runtime.devices import resident
from jaxest._runtime.tracing import namespace, tracing
from jaxest._types import Data, Fixed, Prior, Seed, Tied, Weights
from jaxest.core.data.grouping import take_in_groups
from jaxest.core.effects.problem import Mixed
from jaxest.core.model import Model
from jaxest.core.problem import Problem
from jaxest.estimate.driver import Problems, drive
from jaxest.estimate.effects.start import pooled_start
from jaxest.estimate.em.certificate import certify, free_chart
from jaxest.estimate.em.step import em_step, maximises_numerically, require_steps
from jaxest.estimate.fit import Fit
from jaxest.estimate.mle import announce, assemble, prepare
from jaxest.estimate.optimiser import relabel, started
from jaxest.estimate.pipeline import Run
from jaxest.estimate.solution import (
    LIGHT_SIZE,
    Mark,
    Reason,
    Settings,
    Solution,
    among,
    is_estimate,
    moved,
)
from jaxest.optimize.control import choose
from jaxest.optimize.fixed_point import Stopping, iterate

_CHEAP_NEWTON = 30  # up to this many parameters, a Newton step costs only a few EM steps
_USUAL_STEPS, _ACCELERATED_STEPS = 32, 1000
_LONG_STEP = 1 << 20  # numbers in a pass over every restart
_ROUGH_GAIN = 3e-2
_RACE_MARGIN = 10.0  # a restart that has slowed this far below another is not taken further
_HOPELESS = 50.0  # further behind, it is not even needed to show that the best is spurious
_STILL_CLIMBING = 1e-7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Plan:
    settings: Settings
    max_steps: Any
    least_gain: Any
    patience: Any
    accelerate: bool = dataclasses.field(metadata={"static": True})
    trace_length: int = dataclasses.field(metadata={"static": True})
    relabels: bool = dataclasses.field(metadata={"static": True})


class _Stop(NamedTuple):
    """Where EM stopped: the unfinished solution, and the `Orbit`'s account of the way there."""

    solution: Solution
    trace: Any
    gain: Any
    drop: Any


def expect_and_maximise(problem: Problems, start: Solution | Array, plan: _Plan) -> _Stop:
    """EM from a start."""
    solution, chart = started(problem, start, plan.settings), free_chart(problem)
    mapping = Partial(lambda problem, values: problem.run(_em_step, values), problem)
    steps = among(solution.reason, Reason.UNFINISHED) * plan.max_steps
    orbit, trace = iterate(
        mapping,
        chart.from_free(solution.free) if plan.settings.restarts else solution.values,
        Stopping(steps, plan.least_gain, plan.patience),
        plan.trace_length,
        chart if plan.accelerate else None,
    )
    solution = moved(problem, solution, chart.to_free(orbit.point), orbit.value, Reason.UNFINISHED)
    values = choose(among(solution.reason, Reason.BAD_START), solution.values, orbit.point)
    solution = solution._replace(values=values, iterations=orbit.steps)
    solution = problem.run(relabel, solution) if plan.relabels else solution
    return _Stop(solution, trace, orbit.gain, orbit.drop)


def _em_step(problem: Problem, values: Array, _: None) -> tuple[Array, Array]:
    return em_step(problem, values)


def _stops(run: Run, numbers: Any, plan: _Plan) -> _Stop:
    """EM from these starts. It takes many steps, so only long ones repay a trip to the host."""
    if len(run.members) * run.problem.load().work >= _LONG_STEP:
        return drive(expect_and_maximise, run.batch, run.members, numbers, plan, None, run.progress)
    passes = _USUAL_STEPS if plan.accelerate else plan.max_steps
    return run.map(expect_and_maximise, numbers, plan, passes)


def _keeps_height(problem: Problem, solution: Solution, _: None) -> Array:
    """Whether an EM step from a maximum stays there. A step with the wrong fixed point does not."""
    stepped = em_step(problem, solution.values)[1]
    drop = solution.objective - problem.objective(problem.layout.unravel(stepped))
    limit = jnp.where(solution.reason == Reason.PEAK, 1e-8, 1e-3)
    limit += 1e4 * jnp.finfo(drop.dtype).eps * jnp.abs(solution.objective)
    return (drop <= limit) | (jnp.isnan(drop) & (solution.reason != Reason.PEAK))


def em(
    model: Model | Sequence[Model],
    data: Data,
    *,
    weights: Weights = None,
    by: Any = None,
    fixed: Fixed | None = None,
    tied: Tied | None = None,
    prior: Prior | None = None,
    missing: str = "error",
    restarts: int | None = None,
    key: Seed = None,
    batched: bool | Sequence[str] = False,
    max_iter: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
    accelerate: bool = True,
    trace: bool | None = None,
    nodes: int | None = None,
) -> Fit:
    """Maximise the likelihood by EM. Errors and the verdict come from the observed likelihood.

    Args:
        model: A `jx.Model` with EM steps, with random effects in independent groups, or
            with `complete_log_prob` and `latent`.
        data, weights, by, fixed, tied, prior, missing, restarts, key, batched: As for `jx.mle`.
        tol, progress, nodes: As for `jx.mle`.
        max_iter: The most steps to take: by default 2,000, or 10,000 without acceleration.
        accelerate: Whether to extrapolate by SQUAREM and finish by Newton's method. False takes
            the textbook EM steps and no others.
        trace: Whether to keep the objective after each step in `fit.trace`. By default a single
            fit does, and a batch does not.

    Returns:
        A fit, as from `jx.mle`.

    Raises:
        DataError: If the data, the weights, the start or a name cannot be used.
        ModelError: If the model has no EM steps, or its code cannot be traced.

    Examples:
        >>> data = jx.right_censored([1.0, 2.0, 5.0], observed=[1, 1, 0])
        >>> fit = jx.em(jx.Censored(jx.Exponential()), data)
        >>> print(round(fit.params["rate"], 3))
        0.25
    """
    example = model[0] if isinstance(model, (list, tuple)) and model else model
    whole = isinstance(example, Model) and example.defines("e_step")
    intake = take_in_groups(
        model, data, weights=weights, by=by, fixed=fixed, tied=tied, prior=prior, missing=missing,
        batched=batched, as_given=whole, nodes=nodes,
    )  # fmt: skip
    require_steps(example)
    if isinstance(problem := intake.batch.groups[0], Mixed):
        problem.require_groups("jx.em", "Use jx.mle.")
    if max_iter is None:
        max_iter = 2 * _ACCELERATED_STEPS if accelerate else 10_000
    run = prepare(intake, restarts, key, max_iter, tol, progress)
    run.unset = run.unset if accelerate else None
    with resident(intake.batch):
        solution, history = solve_by_em(
            run, accelerate, intake.size is None if trace is None else trace
        )
    method = "EM, to the posterior mode" if prior else "EM"
    return announce(assemble(intake, run, solution, method, history))


def solve_by_em(run: Run, accelerate: bool = True, trace: bool = False) -> tuple[Solution, Any]:
    """Run EM on every item, and then finish and judge each as `mle` would."""
    xp, settings, problem = namespace(), run.settings, run.problem
    numerical = maximises_numerically(problem)
    # A hand-written M-step knows nothing of fixed values or priors, so it may lower the objective.
    exact = numerical or not (problem.penalties or problem.layout.held.any())
    by_map = exact and not numerical and run.light and problem.form.rowwise and not tracing()
    plan = _plan(run, accelerate, trace, numerical, by_map)
    if by_map and accelerate and run.restarts > 1:
        stop, serious = _race(run, plan)
    else:
        stop = _stops(run, pooled_start(run) or run.numbers(), plan)
        serious = np.ones(len(run.members), bool)
    stopped, textbook = stop.solution, exact and not accelerate

    # A short run that ends while it still climbs needs no search for the maximum to judge it.
    cut_short = (stopped.iterations >= settings.max_iter) & (stop.gain > _STILL_CLIMBING)
    cut_short &= textbook and settings.max_iter <= _ACCELERATED_STEPS
    if not tracing() and cut_short.all():
        return _without_errors(stopped, problem), stop.trace if trace else None
    solution = _certified(run, stop, serious) if by_map else None
    if solution is None:
        solution = _finished(run, stop, textbook, exact and not numerical)
        if textbook and run.problem.form is not problem.form:  # a quadrature was refined
            return solve_by_em(run, accelerate, trace)
        solution = _overrule(solution, cut_short, Reason.EXHAUSTED)
    if not trace:
        return solution, None
    finished = (solution.iterations > stopped.iterations) & (
        solution.objective >= stopped.objective
    )
    last = finished[:, None] & (np.arange(plan.trace_length) == stopped.iterations[:, None] + 1)
    return solution, xp.where(last, solution.objective[:, None], stop.trace)


def _plan(run: Run, accelerate: bool, trace: bool, numerical: bool, by_map: bool) -> _Plan:
    settings = run.settings
    steps = min(settings.max_iter, _ACCELERATED_STEPS) if accelerate else settings.max_iter
    least_gain, patience = settings.tol**2 / 2, 1 / 3
    if accelerate and by_map:  # EM itself must finish, to within the rounding of its sums
        least_gain, patience = least_gain + 1e-13 * run.problem.rows, 1 / 20
    elif accelerate:
        cheap = numerical or run.problem.layout.free_size <= _CHEAP_NEWTON
        least_gain, patience = _ROUGH_GAIN if cheap else 1e-6, 0.0
    length = 1 << max(steps + 1, 1023).bit_length() if trace else 0
    relabels = run.relabels and accelerate
    return _Plan(settings, steps, least_gain, patience, accelerate, length, relabels)


def _finished(run: Run, stop: _Stop, textbook: bool, audited: bool) -> Solution:
    """Newton's finish and verdict. `audited` also holds a written M-step to its promises."""
    settings = run.settings
    if textbook:
        run.settings = dataclasses.replace(settings, max_iter=settings.max_iter + 1000)
    peak = run.solve(stop.solution, relabelled=False) if textbook else _best_finished(run, stop)
    run.settings = settings
    solution = _borrow_verdict(stop.solution, peak, settings) if textbook else peak
    if not audited:
        return solution
    judged = is_estimate(peak.reason)
    lowered = (stop.drop > 0) & ~among(peak.reason, Reason.UNBOUNDED, Reason.BAD_DATA)
    lowered |= judged & ~run.map(_keeps_height, peak._replace(basis=None, factor=None), None)
    return _overrule(solution, lowered, Reason.BAD_M_STEP)


def _best_finished(run: Run, stop: _Stop) -> Solution:
    """Newton's finish. Where Hessians are costly, restarts far behind get it only if need be."""
    if tracing() or run.restarts == 1 or run.problem.layout.free_size <= _CHEAP_NEWTON:
        return run.solve(stop.solution)
    behind = ~_contenders(run, stop, _HOPELESS) & (stop.solution.reason == Reason.UNFINISHED)
    behind &= stop.drop == 0
    solution = run.solve(_overrule(stop.solution, behind, Reason.BAD_START))  # which is not climbed
    judged = is_estimate(solution.reason[run.winners(solution)])
    if behind.any() and not judged.all():
        return run.solve(stop.solution)
    return _overrule(solution, behind, Reason.LEVEL)


def _contenders(run: Run, stop: _Stop, margin: float) -> np.ndarray:
    """The restarts within `margin` of their dataset's best, of those on which EM did not break."""
    sound = (stop.drop == 0) & np.isfinite(stop.solution.objective)
    heights = np.where(sound, stop.solution.objective, -np.inf)
    best = np.repeat(heights.reshape(-1, run.restarts).max(1), run.restarts)
    return heights >= best - margin


def _race(run: Run, plan: _Plan) -> tuple[_Stop, np.ndarray]:
    """Take every restart part of the way, and only those that might win all the way."""
    rough = dataclasses.replace(plan, least_gain=_ROUGH_GAIN, patience=0.0)
    stop = _stops(run, run.numbers(), rough)
    serious = _contenders(run, stop, _RACE_MARGIN)
    again = Run(run.batch, run.members[serious], run.settings, progress=run.progress)
    finished = _stops(again, run.numbers()[serious], plan)
    return put(stop, serious, finished), serious


def _certified(run: Run, stop: _Stop, serious: np.ndarray) -> Solution | None:
    """The solutions, if EM's own map shows each dataset's best to be a regular maximum."""
    usable = stop.solution.reason == Reason.UNFINISHED
    best = _contenders(run, stop, 1e-5) & serious
    if not best.reshape(-1, run.restarts).any(1).all() or not usable.all():
        return None
    solution = run.update(best & (stop.drop == 0), certify, stop.solution)
    peak = solution.reason == Reason.PEAK
    if not peak.reshape(-1, run.restarts).any(1).all():
        return None
    # The others lost. Those on which the map broke down above a maximum have collapsed.
    top = np.where(peak, solution.objective, -np.inf).reshape(-1, run.restarts).max(1)
    above = ~best & (solution.objective > np.repeat(top, run.restarts))
    lost = np.where(above | np.isnan(stop.drop), Reason.UNBOUNDED, Reason.LEVEL)
    return _overrule(solution, ~peak, lost)


def _without_errors(stopped: Solution, problem: Problem) -> Solution:
    size, layout = len(stopped.reason), problem.layout
    unknown = lambda rows: np.broadcast_to(np.nan, (size, rows, layout.free_size))
    if layout.free_size <= LIGHT_SIZE:
        stopped = stopped._replace(basis=unknown(layout.free_size), factor=unknown(layout.size))
    return _overrule(stopped, np.ones(size, bool), Reason.EXHAUSTED)


def _overrule(solution: Solution, where: Any, reason: Any) -> Solution:
    xp = namespace()
    return solution._replace(
        reason=xp.where(where, reason, solution.reason).astype(np.int32),
        marks=xp.where(where[:, None], Mark.UNKNOWN, solution.marks).astype(np.int8),
    )


def _borrow_verdict(stopped: Solution, finished: Solution, settings: Settings) -> Solution:
    """Plain EM's own point, with the verdict of a finish that found nothing more to gain."""
    xp = namespace()
    gain = finished.objective - stopped.objective
    short = (gain > 1e-8 + settings.tol**2 + 1e-13 * abs(stopped.objective)) & is_estimate(
        finished.reason
    )
    reason = xp.where(
        stopped.iterations >= settings.max_iter, Reason.EXHAUSTED, Reason.SHORT_OF_PEAK
    )
    # The description of a collapse or a failure needs the point where it showed.
    failed = among(finished.reason, Reason.UNBOUNDED, Reason.NO_VALUE)[:, None]
    kept = stopped._replace(
        free=xp.where(failed, finished.free, stopped.free),
        values=xp.where(failed, finished.values, stopped.values),
        basis=finished.basis, factor=finished.factor, reason=finished.reason, marks=finished.marks,
    )  # fmt: skip
    return _overrule(kept, short, reason)
