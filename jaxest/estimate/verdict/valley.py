"""Follow a narrow curved valley, in which Newton's straight steps can only creep.

One coordinate is held a stride ahead while the others are solved for, which is a step along its
profile. The stride doubles while that gains. A profile that turns down has a maximum, which
Newton's method then finishes. One that levels off, or rises until floats give out, has a limit.
"""

from typing import Any, NamedTuple

from jax.tree_util import Partial

from jaxest._runtime.tracing import namespace
from jaxest.estimate.driver import Problems
from jaxest.estimate.evaluate import expansion, natural
from jaxest.estimate.optimiser import ended_at
from jaxest.estimate.solution import Reason, Settings, Solution, among, default_tolerance, moved
from jaxest.estimate.verdict.classify import Stop, classify_valley
from jaxest.optimize import thresholds as th
from jaxest.optimize.certificate import rounding_of, variances
from jaxest.optimize.control import choose, first_of, per_problem, while_loop
from jaxest.optimize.derivatives import Local
from jaxest.optimize.linalg import inner, vecmat
from jaxest.optimize.newton.state import Iterate, Options, Outcome
from jaxest.optimize.newton.step import maximise


class _Walk(NamedTuple):
    best: Iterate
    axis: Any  # marks the coordinate that is held
    tangent: Any  # the valley's direction, scaled to what Newton's method covered in its last run
    stride: Any  # in tangents; zero for a free run
    origin: Any  # where the strides began
    before: Any  # the best point but one, and the gain from there
    gain: Any
    turned: Any  # whether the profile has been seen to fall
    at_limit: Any
    done: Any
    iterations: Any


def follow_valley(problem: Problems, solution: Solution, settings: Settings) -> Solution:
    """Go on from a solution that was still creeping when it ran out of steps."""
    free, best = solution.free, Iterate.before(solution.free)
    zero, no = best.value, best.value > 0
    best = best._replace(value=solution.objective, sharpest=solution.basis[0])
    walk = _Walk(
        best, free != free, 0 * free, zero, free, free, zero, no, no, no, solution.iterations
    )
    advance = lambda walk, problem: _advance(walk, problem, settings)
    walk = while_loop(lambda walk: ~walk.done, advance, walk, problem)

    solution, best = solution._replace(iterations=walk.iterations), walk.best
    basis, stops = best.basis * ~walk.axis[:, None], []
    for point in (walk.origin, walk.before, best.point):
        values, factor, _ = natural(problem, point, basis)
        stops.append(Stop(zero, point, values, variances(factor), abs(best.decrement) < th.QUIET))
    reason, marks = classify_valley(problem.layout, (stops[0], stops[1], stops[2]), walk.axis)
    limit = moved(problem, solution, best.point, best.value, reason, basis)._replace(marks=marks)
    # A profile that turned has borne out its maximum, and a diagnosis could only misread it.
    ended = ended_at(problem, solution, best, ~walk.at_limit & ~walk.turned)
    top = choose(among(best.outcome, Outcome.PEAK), Reason.PEAK, Reason.EXHAUSTED)
    top = moved(problem, solution, best.point, best.value, top, best.basis)
    return first_of([(walk.at_limit, limit), (walk.turned, top)], ended)


def _held(problem: Problems, start: Any, weights: Any, point: Any, basis: Any) -> Local:
    """The objective with the weighted coordinate held, and a parabola in its place."""
    xp, held = namespace(), weights != 0
    local = expansion(problem, None, xp.where(held, start, point), basis * ~held[:, None])
    offset, slope = inner(weights, point - start), vecmat(weights, basis)
    parabola = Local(-(offset**2) / 2, -offset * slope, slope[:, None] * slope)
    return Local(*((a + b).astype(point.dtype) for a, b in zip(local, parabola, strict=True)))


def _advance(walk: _Walk, problem: Problems, settings: Settings) -> _Walk:
    xp, best, free = namespace(), walk.best, walk.stride == 0
    start = (best.point + walk.stride * walk.tangent).astype(best.point.dtype)
    steps = xp.minimum(settings.max_iter - walk.iterations, th.VALLEY_STEPS)
    options = Options(problem.layout.logarithmic, steps, th.VALLEY_TOLERANCE * default_tolerance())
    weights = xp.where(walk.axis & ~free, 1 / abs(walk.stride * walk.tangent), 0)
    end = maximise(Partial(_held, problem, start, weights), start, options)
    end = end._replace(
        point=xp.where(weights != 0, start, end.point),
        sharpest=xp.maximum(end.sharpest, best.sharpest),
    )
    walk = walk._replace(iterations=walk.iterations + xp.maximum(end.iterations, 1))
    walk = choose(free, _after_run(walk, end), _after_stride(walk, end, problem))
    # What the steps cut short is no peak, even if it is one with a coordinate held.
    spent = ~walk.done & (walk.iterations >= settings.max_iter)
    best = walk.best._replace(outcome=choose(spent, Outcome.EXHAUSTED, walk.best.outcome))
    return walk._replace(best=best, done=walk.done | spent)


def _after_run(walk: _Walk, end: Iterate) -> _Walk:
    """If Newton's method still creeps, hold the coordinate that it has moved most."""
    tangent, creeping = end.point - walk.best.point, among(end.outcome, Outcome.EXHAUSTED)
    travel, no = abs(tangent) * end.sharpness, creeping & False
    most = travel == travel.max(0)
    return _Walk(
        end, most & (most.cumsum(0) == 1), tangent, 0 * walk.stride + 1, walk.best.point,
        walk.best.point, end.value - walk.best.value, walk.turned & ~creeping, no,
        ~creeping, walk.iterations,
    )  # fmt: skip


def _after_stride(walk: _Walk, end: Iterate, problem: Problems) -> _Walk:
    xp, best = namespace(), walk.best
    solved, gain = among(end.outcome, Outcome.PEAK, Outcome.LEVEL), end.value - best.value
    kept = solved & (gain > choose(walk.turned, 0.0, -th.VALLEY_NOISE))
    factor = first_of(
        [(kept & walk.turned, 1.0), (kept, th.GROWTH), (solved, -1 / th.SHRINKAGE)], th.BACKTRACK
    )
    # Where the profile steepens the valley is opening out, and a stride could leap to another.
    opening = kept & ~walk.turned & (gain > th.OPENING * abs(walk.gain) + th.VALLEY_NOISE)
    # Newton's method can certify a maximum here only from as near it as values can tell.
    found = abs(gain) < th.CLEAR * rounding_of(best.value.astype(best.point.dtype))
    found |= abs(walk.stride) < th.LEAST_STRIDE
    stopped = choose(solved, walk.turned & found, abs(factor * walk.stride) < th.BACKTRACK)
    new = choose(kept, walk._replace(best=end, before=best.point, gain=gain), walk)._replace(
        tangent=choose(solved, (end.point - best.point) / walk.stride, walk.tangent),
        stride=choose(stopped | opening, 0.0, factor * walk.stride),
        turned=walk.turned | solved & ~kept,
    )

    logarithmic = per_problem(problem.layout.logarithmic, end.point)
    in_logs = lambda move: xp.where(logarithmic, abs(move), 0).max(0)
    whole = new.best.point - walk.origin
    runs = xp.where(walk.axis, abs(whole / new.tangent), 0).sum(0)
    far = (runs > th.VALLEY_LENGTH) | (in_logs(whole) > 1)
    faint = new.gain < th.FUNNEL_GAIN * in_logs(new.best.point - new.before) + th.VALLEY_NOISE
    # One stride may gain nothing because it straddles a maximum, but not two.
    level = kept & (gain < th.VALLEY_NOISE / th.CLEAR) & (walk.gain < th.VALLEY_NOISE)
    at_limit = ~new.turned & far & (level | stopped & faint)
    return new._replace(at_limit=at_limit, done=at_limit)
