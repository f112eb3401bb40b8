"""The EM algorithm."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.intake import take_in
from jaxest.core.model import Model
from jaxest.core.problem import Problem
from jaxest.estimate.climb import relabel, started
from jaxest.estimate.em_map import em_step, require_steps
from jaxest.estimate.fit import Fit
from jaxest.estimate.mle import announce, assemble, prepare
from jaxest.estimate.pipeline import Run
from jaxest.estimate.solution import Mark, Reason, Settings, Solution, among, moved
from jaxest.runtime.tracing import namespace
from jaxest.solvers.fixed_point import Chart, iterate

_CHEAP_NEWTON = 30  # up to this many parameters, a Newton step costs only a few EM steps
_ACCELERATED_STEPS = 1000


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


def expect_and_maximise(
    problem: Problem, start: Solution | Array, plan: _Plan
) -> tuple[Solution, Array, Array]:
    """EM from a start: the unfinished solution, the trace, and any drop that a step caused."""
    solution, layout = started(problem, start, plan.settings), problem.layout
    natural = lambda free: layout.ravel(problem.params(free))
    chart = Chart(layout.evaluable, natural, jnp.asarray(layout.logarithmic))
    orbit = iterate(
        lambda values: em_step(problem, values),
        natural(solution.free) if plan.settings.restarts else solution.values,
        jnp.where(solution.reason == Reason.UNFINISHED, plan.max_steps, 0),
        plan.least_gain,
        plan.patience,
        plan.trace_length,
        chart if plan.accelerate else None,
    )
    solution = moved(
        problem, solution, layout.evaluable(orbit.point), orbit.value, Reason.UNFINISHED
    )
    values = jnp.where(solution.reason == Reason.BAD_START, solution.values, orbit.point)
    solution = solution._replace(values=values, iterations=orbit.steps)
    return relabel(problem, solution, None) if plan.relabels else solution, orbit.trace, orbit.drop


def _keeps_height(problem: Problem, solution: Solution, _: None) -> Array:
    """Whether an EM step from a maximum stays there. A step with the wrong fixed point does not."""
    stepped = em_step(problem, solution.values)[1]
    drop = solution.objective - problem.objective(problem.layout.unravel(stepped))
    limit = jnp.where(solution.reason == Reason.PEAK, 1e-8, 1e-3)
    limit += 1e4 * jnp.finfo(drop.dtype).eps * jnp.abs(solution.objective)
    return (drop <= limit) | (jnp.isnan(drop) & (solution.reason != Reason.PEAK))


def em(
    model: Any,
    data: Any,
    *,
    weights: Any = None,
    fixed: Sequence[Any] | None = None,
    prior: Mapping[Any, Any] | None = None,
    missing: str = "error",
    restarts: int | None = None,
    key: Any = None,
    batched: bool | Sequence[str] = False,
    max_iter: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
    accelerate: bool = True,
    trace: bool | None = None,
) -> Fit:
    """Maximise the likelihood by EM. Errors and the verdict come from the observed likelihood.

    The options are those of `mle`, and:

    Args:
        accelerate: Extrapolate where that is no worse, and finish by Newton's method. False is
            the textbook sequence and nothing else, for up to 10,000 steps by default.
        trace: Keep the log-likelihood of each step in `fit.trace`; by default not for a batch.
    """
    example = model[0] if isinstance(model, (list, tuple)) and model else model
    whole = isinstance(example, Model) and example.defines("e_step")
    intake = take_in(
        model, data, weights=weights, fixed=fixed, prior=prior, missing=missing, batched=batched,
        as_given=whole,
    )  # fmt: skip
    require_steps(example)
    if max_iter is None:
        max_iter = 2 * _ACCELERATED_STEPS if accelerate else 10_000
    run = prepare(intake, restarts, key, max_iter, tol, progress)
    solution, history = solve_by_em(
        run, accelerate, intake.size is None if trace is None else trace
    )
    method = "EM, to the posterior mode" if prior else "EM"
    return announce(assemble(intake, run, solution, method, history))


def solve_by_em(run: Run, accelerate: bool = True, trace: bool = False) -> tuple[Solution, Any]:
    """Run EM on every item, and then finish and judge each as `mle` would."""
    xp, settings, problem = namespace(), run.settings, run.problem
    steps = min(settings.max_iter, _ACCELERATED_STEPS) if accelerate else settings.max_iter
    least_gain, patience = settings.tol**2 / 2, 1 / 3
    if accelerate:
        least_gain, patience = 3e-2 if problem.layout.free_size <= _CHEAP_NEWTON else 1e-6, 0.0
    length = 1 << max(steps + 1, 1023).bit_length() if trace else 0
    plan = _Plan(
        settings, steps, least_gain, patience, accelerate, length, run.relabels and accelerate
    )
    stopped, history, drop = run.map(expect_and_maximise, run.numbers(), plan)

    # A hand-written M-step knows nothing of fixed values or priors, so it may lower the objective.
    exact = not (problem.penalties or problem.layout.held.any())
    if accelerate or not exact:
        solution = run.solve(stopped)
    else:
        run.settings = dataclasses.replace(settings, max_iter=settings.max_iter + 1000)
        solution = _borrow_verdict(stopped, run.solve(stopped, relabelled=False), settings)
    if exact:
        judged = among(solution.reason, Reason.PEAK, Reason.LIMIT, Reason.RIDGE)
        lowered = (drop > 0) & ~among(solution.reason, Reason.UNBOUNDED, Reason.BAD_DATA)
        lowered |= judged & ~run.map(
            _keeps_height, solution._replace(basis=None, factor=None), None
        )
        solution = _overrule(solution, lowered, Reason.BAD_M_STEP)
    if not trace:
        return solution, None
    finished = (solution.iterations > stopped.iterations) & (
        solution.objective >= stopped.objective
    )
    last = finished[:, None] & (np.arange(length) == stopped.iterations[:, None] + 1)
    return solution, xp.where(last, solution.objective[:, None], history)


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
    short = (gain > 1e-8 + settings.tol**2 + 1e-13 * abs(stopped.objective)) & among(
        finished.reason, Reason.PEAK, Reason.LIMIT, Reason.RIDGE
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
