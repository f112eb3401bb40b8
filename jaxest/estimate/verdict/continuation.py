"""Diagnose a fit that did not end at a regular peak, by continuation in a fading penalty.

A weak penalty about an anchor, and a weak barrier at each edge of the support, make any problem
regular. As both fade, a parameter that keeps moving is heading for a limit, and one whose variance
keeps growing lies on a ridge. The others converge, with their standard errors.

After a free iteration, a penalty about zero brings the point back from any plateau. The fading
penalties are anchored where that ended. A verdict needs three stops, so a third that the model's
rounding noise drowns is tried again more firmly. If any drowned, a last stage holds the travelling
coordinates where the free iteration left them, and solves for the rest. Last come free iterations
from the ends of a bracket. If one gains, all starts again from there.
"""

from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from jaxest._runtime.tracing import namespace
from jaxest.estimate.driver import Problems
from jaxest.estimate.evaluate import expansion, natural, noise_at, objectives
from jaxest.estimate.optimiser import confirmed, improves, sharpest_as_basis
from jaxest.estimate.solution import Reason, Settings, Solution, among, moved
from jaxest.estimate.verdict import support
from jaxest.estimate.verdict.bracket import Bracket, bracket_of
from jaxest.estimate.verdict.classify import Stop, Stops, Table, classify, travelling
from jaxest.estimate.verdict.support import Edges
from jaxest.optimize import thresholds as th
from jaxest.optimize.certificate import looseness, variances
from jaxest.optimize.control import choose, first_of, per_problem, while_loop
from jaxest.optimize.derivatives import Local
from jaxest.optimize.linalg import inner, matmul, vecmat
from jaxest.optimize.newton.state import Iterate, Options, Outcome
from jaxest.optimize.newton.step import maximise

_FREE, _RETURN, _FADING, _FIRMER, _HOLD, _LEFT, _RIGHT, _END = 0, 1, 2, 6, 7, 8, 9, 10
_STRENGTHS = np.array(
    [0, th.RETURN_STRENGTH, *th.FADING_STRENGTHS, th.FIRMER_STRENGTH, th.HOLD_STRENGTH, 0, 0]
)
_STOPS = 3  # as many as `classify` reads


class _Penalty(NamedTuple):
    """Quadratic near the anchor and linear far away, so it never stops a real ascent."""

    anchor: Any
    scale: Any

    def at(self, point: Any) -> tuple[Any, Any, Any]:
        """The value, and each coordinate's slope and curvature."""
        t = (point - self.anchor) / self.scale
        root = namespace().sqrt(1 + t * t)
        return (root - 1).sum(0), t / root / self.scale, 1 / root**3 / self.scale**2


class _End(NamedTuple):
    """What becomes the solution."""

    free: Any
    objective: Any
    reason: Any
    basis: Any


class _Path(NamedTuple):
    stage: Any
    point: Any  # where that stage starts
    penalty: _Penalty
    edges: Edges
    fallback: _End  # the answer if the path fails
    stops: Stops  # newest last
    recorded: Any
    final: Stop
    iterations: Any
    bracket: Bracket
    gains: Any  # how often all has started again


class _Given(NamedTuple):
    problem: Problems
    sharpest: Any
    budget: Any
    tol: Any


class _Stage(NamedTuple):
    """How a stage ended. The value and the sharpness are the objective's own."""

    end: Iterate
    strength: Any
    noise: Any


def diagnose(problem: Problems, solution: Solution, settings: Settings) -> Solution:
    """The solution with its final reason, and a mark on each element."""
    free, edges = solution.free, Edges.none(problem, solution.free)
    zero = namespace().zeros_like(solution.objective)
    blank = Stop(
        zero, free, solution.values, solution.values, zero > 0, zero, solution.basis, edges.signs
    )
    count, level = zero.astype(int), among(solution.reason, Reason.LEVEL)
    path = _Path(
        count + choose(level, _RETURN, _FREE), free, _Penalty(free, namespace().ones_like(free)),
        edges, _End(free, solution.objective, solution.reason.astype(int), solution.basis),
        (blank, blank, blank), count, blank, solution.iterations, Bracket.none(free), count,
    )  # fmt: skip
    given = _Given(
        problem, solution.basis[0], settings.max_iter - solution.iterations, settings.tol
    )
    path = while_loop(lambda path: path.stage < _END, _advance, path, given)

    end, reached = _conclusion(problem, path)
    on_edge = support.pressing(problem, path.edges, path.stops, end.free)
    table = Table(path.stops, path.penalty.scale, on_edge, path.bracket.enclosed)
    reason, marks = classify(problem.layout, table)
    end = choose(reached, end._replace(reason=reason), path.fallback)
    solution = moved(problem, solution._replace(iterations=path.iterations), *end)
    return solution._replace(marks=choose(reached, marks, solution.marks))


def _advance(path: _Path, given: _Given) -> _Path:
    """Run the next stage. The stages are a loop so that a trace holds only one optimiser."""
    stage = _run(path, given)
    path = path._replace(iterations=path.iterations + stage.end.iterations)
    onward = _after_path(given.problem, _after_stop(path, stage, given), path.stage < _LEFT)
    return choose(path.stage < _LEFT, onward, _after_bracket(path, stage))


def _penalty_of(path: _Path, given: _Given) -> _Penalty:
    xp, layout, sharpest = namespace(), given.problem.layout, given.sharpest
    least = xp.where(sharpest > 0, th.LEAST_DISTANCE / sharpest, 0)
    least = xp.where(per_problem(layout.logarithmic, least), 1, least)
    distance = xp.maximum(abs(path.point), least)
    home = _Penalty(xp.zeros_like(distance), xp.where(distance > 0, distance, 1))
    moving = travelling(layout, path.stops, path.penalty.scale)
    hold = _Penalty(path.point, xp.where(moving, 1, th.HOLD_SLACK) * path.penalty.scale)
    return first_of([(path.stage == _RETURN, home), (path.stage == _HOLD, hold)], path.penalty)


def _penalised(
    problem: Problems, strength: Any, penalty: _Penalty, edges: Edges, point: Any, basis: Any
) -> Local:
    value, slope, bend = (strength * x for x in penalty.at(point))
    own = Local(-value, -vecmat(slope, basis), matmul(basis.swapaxes(0, 1) * bend, basis))
    barrier = support.barrier(problem, edges, point, basis)
    terms = zip(expansion(problem, None, point, basis), own, barrier, strict=True)
    return Local(*((a + b + strength * c).astype(point.dtype) for a, b, c in terms))


def _run(path: _Path, given: _Given) -> _Stage:
    xp, problem, penalty = namespace(), given.problem, _penalty_of(path, given)
    strength, logarithmic = xp.asarray(_STRENGTHS)[path.stage], problem.layout.logarithmic
    free = strength == 0
    options = Options(
        logarithmic,
        first_of([(path.stage == _FREE, given.budget), (free, th.BRACKET_STEPS)], th.STAGE_STEPS),
        choose(free, given.tol, xp.maximum(th.STAGE_TOLERANCE, given.tol) * xp.sqrt(strength)),
        wary=free,
    )
    objective = Partial(_penalised, problem, strength, penalty, path.edges)
    end = maximise(objective, path.point.astype(path.fallback.free.dtype), options)
    end = end._replace(sharpest=xp.maximum(end.sharpest, given.sharpest))
    end = confirmed(problem, end, free)
    # On a curved ridge, even a tiny step would turn the huge variance onto other parameters.
    point = choose(free, end.point, end.measured)
    cost, _, bend = (strength * x for x in penalty.at(point))
    cost = cost - strength * xp.log(support.gaps(problem, path.edges, point)).sum(0)
    noise = noise_at(problem, point)
    drowned = noise * looseness(end.basis, per_problem(logarithmic, point)) > th.DROWNED
    drowned &= among(end.outcome, Outcome.PEAK) & (path.stage == _FREE)
    end = end._replace(
        point=point,
        value=end.value + cost,
        sharpness=xp.sqrt(abs(end.sharpness**2 - bend)),
        outcome=choose(drowned, Outcome.LEVEL, end.outcome),
    )
    return _Stage(end, strength, noise)


def _after_stop(path: _Path, stage: _Stage, given: _Given) -> _Path:
    """Record where a stage ended, and plan the next."""
    xp, problem, (end, strength, noise) = namespace(), given.problem, stage
    ended = (path.stage != _FREE) & among(end.outcome, Outcome.PEAK, Outcome.LEVEL)
    ended &= xp.isfinite(end.decrement)  # else the basis is not the curvature's own
    good = ended & (end.decrement < th.SETTLED * xp.sqrt(strength)) & (path.stage != _HOLD)
    good &= (path.recorded < _STOPS) | (noise <= th.SETTLED * strength)
    values, factor, _ = natural(problem, end.point, end.basis)
    stop = Stop(
        strength, end.point, values, variances(factor), among(end.outcome, Outcome.PEAK),
        end.value, end.basis, support.gaps(problem, path.edges, end.point),
    )  # fmt: skip
    new = path._replace(
        stage=_next_stage(path, end.outcome, good),
        fallback=_fallback(path, end, noise),
        stops=choose(good, (*path.stops[1:], stop), path.stops),
        recorded=path.recorded + good,
        final=choose(good | ended & (path.stage == _HOLD), stop, path.final),
    )

    # The fading penalties measure each coordinate by its standard error off the plateau.
    logarithmic = per_problem(problem.layout.logarithmic, end.point)
    loose = good & (path.stage == _RETURN) & logarithmic & (end.sharpness < th.PLATEAU)
    point = _off_plateaus(problem, end.point, loose)
    least = xp.nan_to_num(1 / xp.maximum(end.sharpness, given.sharpest), posinf=0)
    spread = xp.where(logarithmic, 1, xp.maximum(xp.sqrt(variances(end.basis)), least))
    new = new._replace(penalty=choose(path.stage == _RETURN, _Penalty(point, spread), path.penalty))

    # What converges does so in proportion to the strength. Starting the next stage there
    # matters on a curved ridge, where a small gradient can outweigh the penalty's curvature.
    fade = th.FADING_STRENGTHS[1] / th.FADING_STRENGTHS[0]
    ahead = point + fade * (new.stops[-1].free - new.stops[-2].free)
    clear = good & (path.stage > _FADING) & support.admit(problem, path.edges, ahead)
    point = choose(clear, ahead, point)

    blocked = among(end.outcome, Outcome.BLOCKED)
    edges, met = support.with_crossed(problem, path.edges, blocked, point, end.refused)
    away = point - th.RETREAT * (end.refused - point)
    following = choose(met, xp.clip(path.stage, _RETURN, _FIRMER - 1), new.stage)
    starts = [
        (following == _HOLD, new.fallback.free),
        (following == _FIRMER, new.stops[-1].free),
        (met & support.admit(problem, edges, away), away),
    ]
    return new._replace(stage=following, point=first_of(starts, point), edges=edges)


def _next_stage(path: _Path, outcome: Any, good: Any) -> Any:
    """What follows a stage that had this outcome, and whose stop was recorded if `good`."""
    stage, recorded = path.stage, path.recorded
    onward = good | (stage == _FREE) & among(outcome, *range(Outcome.LEVEL, Outcome.RUNAWAY))
    noisy = ~good & (stage < _FIRMER) & ~path.edges.any()
    choices = [
        (onward & (stage + 1 < _FIRMER), stage + 1),
        (noisy & (recorded == _STOPS - 1) & ~among(outcome, Outcome.RUNAWAY), _FIRMER),
        (noisy & (recorded >= _STOPS) | good & (stage == _FIRMER), _HOLD),
    ]
    return first_of(choices, _END)


def _fallback(path: _Path, end: Iterate, noise: Any) -> _End:
    """The answer if the path fails: the free iteration's, unless a later stage has shown more."""
    basis = choose(among(end.outcome, Outcome.PEAK), end.basis, sharpest_as_basis(end))
    better = end.value > path.fallback.objective + th.CLEAR * noise
    better &= (end.outcome > int(Outcome.LEVEL)) & (path.recorded < _STOPS)
    replace = (path.stage == _FREE) | better | among(end.outcome, Outcome.RUNAWAY)
    kept = choose(replace, _End(end.point, end.value, end.outcome, basis), path.fallback)
    between_kinks = among(end.outcome, Outcome.KINKED) & among(kept.reason, Reason.LEVEL)
    return kept._replace(reason=choose(between_kinks, end.outcome, kept.reason))


def _off_plateaus(problem: Problems, point: Any, loose: Any) -> Any:
    """Slide each loose logarithm to where the objective first responds to it."""
    if not problem.layout.logarithmic.any():
        return point
    distances = np.arange(th.PLATEAU_STEP, th.PLATEAU_WIDTH, th.PLATEAU_STEP)
    xp, offsets = namespace(), np.append(0.0, np.outer(distances, [1, -1]))

    def slide(state: tuple[Any, Any], problem: Problems) -> tuple[Any, Any]:
        point, left = state
        axis = left & (left.cumsum(0) == 1)
        values = objectives(problem, point + per_problem(offsets[:, None], point) * axis)
        offset = xp.asarray(offsets)[(abs(values - values[0]) > th.PLATEAU).argmax(0)]
        return point + (offset - th.PLATEAU_STEP * xp.sign(offset)) * axis, left & ~axis

    return while_loop(lambda state: state[1].any(0), slide, (point, loose), problem)[0]


def _anew(path: _Path, gained: Any, point: Any) -> _Path:
    """The path that starts all again from a higher point, if that was `gained`."""
    zero, bracket = 0 * path.stage, Bracket.none(point)
    fresh = path._replace(
        stage=zero + _FREE, point=point, recorded=zero, bracket=bracket, gains=path.gains + 1
    )
    return choose(gained & (path.gains < th.MOST_GAINS), fresh, path)


def _is_whole(path: _Path) -> Any:
    return (path.recorded >= _STOPS) & ~among(path.fallback.reason, Reason.UNBOUNDED)


def _after_path(problem: Problems, path: _Path, on_path: Any) -> _Path:
    """At the end of a whole path that met no edge, go on to its bracket if it has one."""
    whole = on_path & (path.stage == _END) & _is_whole(path) & ~path.edges.any()
    first, second, last = (stop.objective for stop in path.stops)
    # On the way to a limit the gains shrink. One that grew was a leap off a point of inflection.
    leapt = whole & (last - second > second - first) & (last > path.fallback.objective + th.GAIN)
    bracket = bracket_of(problem, path.stops, path.penalty.scale, whole & ~leapt)
    aside = path._replace(stage=0 * path.stage + _LEFT, point=bracket.end(0), bracket=bracket)
    return _anew(choose(bracket.found(), aside, path), leapt, path.stops[-1].free)


def _after_bracket(path: _Path, stage: _Stage) -> _Path:
    """Start again from an iteration that gained, or else note whether it came back."""
    end, bracket = stage.end, path.bracket
    best = namespace().maximum(path.final.objective, path.fallback.objective)
    gained = improves(end, best) & (stage.noise < th.TIE)
    gained &= among(end.outcome, Outcome.PEAK, Outcome.LEVEL, Outcome.EXHAUSTED)
    enclosed = bracket.enclosed & bracket.within(end.point, th.CAME_BACK)
    path = path._replace(
        stage=path.stage + 1, point=bracket.end(1), bracket=bracket._replace(enclosed=enclosed)
    )
    return _anew(path, gained, end.point)


def _conclusion(problem: Problems, path: _Path) -> tuple[_End, Any]:
    """The end of a path, and whether it is as high as the free iteration's, as it must be."""
    xp, final, last, best = namespace(), path.final, path.stops[-1], path.fallback.objective
    slack = th.SLIPPED + th.PENALTY_COST * problem.layout.free_size * last.strength
    reached = _is_whole(path) & (final.objective >= best - slack)
    same = (final.objective < best) & (best < final.objective + th.GAIN)
    objective = choose(same, best, final.objective)
    # A held stage is noisy. On an exponential approach, what the last clean stop leaves to gain
    # is the squared Newton decrement.
    slope = vecmat(last.strength * path.penalty.at(last.free)[1], last.basis)
    left, margin = inner(slope, slope), th.SUPREMUM_MARGIN
    near = xp.clip(objective - last.objective, (1 - margin) * left, (1 + margin) * left)
    objective = choose(final.strength > last.strength, last.objective + near, objective)
    return _End(final.free, objective, path.fallback.reason, final.basis), reached
