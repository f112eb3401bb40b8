"""Diagnose a fit that did not end at a regular peak.

A weak pull towards an anchor, and a weak barrier at each wall, make any problem regular. As both
fade, a parameter that keeps moving is heading for a limit, and one whose variance keeps growing
lies on a ridge. The others converge, with their standard errors.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.problem import Problem
from jaxest.estimate.climb import after
from jaxest.estimate.flanks import Flanks, flanks_of
from jaxest.estimate.solution import Reason, Settings, Solution, among, moved
from jaxest.estimate.verdict import Stop, read_path, travelling
from jaxest.estimate.walls import Walls
from jaxest.runtime.batch import take
from jaxest.solvers.control import choose, when
from jaxest.solvers.derivatives import Local, expand, slopes_along
from jaxest.solvers.linalg import dot
from jaxest.solvers.newton import Ascent, Outcome, ascend, looseness

# After a free climb, a pull towards zero brings the point back from any plateau. The fading
# pulls aim at where that ended. If the model's rounding noise drowns one of them, a last stage
# holds the travelling coordinates where the free climb left them, and solves for the rest.
# A verdict needs three stops, so a third that drowns is tried again with a firmer pull.
# Last come free climbs from the flanks. If one gains, all starts again from its end.
_FREE, _RETURN, _FIRMER, _HOLD, _LEFT, _RIGHT, _END = 0, 1, 6, 7, 8, 9, 10
_STRENGTHS = np.array([0, 3e-2, 1e-2, 1e-4, 1e-6, 1e-8, 1e-3, 1e-2, 0, 0])
_STAGE_STEPS = 400
_FLANK_STEPS = 100
_GAIN, _MOST_GAINS = 1e-6, 2


class _Pull(NamedTuple):
    """Quadratic near the anchor and linear far away, so it never stops a real ascent."""

    anchor: Array
    scale: Array

    def at(self, point: Array) -> tuple[Array, Array, Array]:
        """The value, and each coordinate's slope and curvature."""
        t = (point - self.anchor) / self.scale
        root = jnp.sqrt(1 + t * t)
        return jnp.sum(root - 1), t / root / self.scale, 1 / root**3 / self.scale**2


class _State(NamedTuple):
    stage: Array
    point: Array
    pull: _Pull
    walls: Walls
    unpulled: Solution  # the answer if the path fails
    stops: Stop  # the last three, newest last
    recorded: Array
    final: Stop
    iterations: Array
    flanks: Flanks
    gains: Array  # how often all has started again


def _penalised(
    problem: Problem, state: _State, pull: _Pull, budget: Array, tol: Array
) -> tuple[Ascent, Array]:
    """One stage's ascent, with the penalty taken off its value; and the unpenalised sharpness."""
    strength = jnp.asarray(_STRENGTHS)[state.stage]
    free = strength == 0
    barrier = lambda u: strength * jnp.sum(jnp.log(state.walls.gaps(problem, u)))

    def evaluate(u: Array, basis: Array) -> Local:
        value, slope, bend = (strength * x for x in pull.at(u))
        parts = [
            problem.expand(u, basis),
            Local(-value, -dot(basis.T, slope), dot(basis.T * bend, basis)),
        ]
        if problem.careful:
            # In reverse mode a NaN in a margin that is not a wall would spread to the walls.
            mode = problem.mode
            mode = "forward" if mode == "mixed" and len(u) <= 64 else mode
            walled = lambda _: expand(barrier, u, basis, mode)
            nothing = jax.tree.map(jnp.zeros_like, parts[0])
            parts.append(when(state.walls.signs[0] != 0, walled, nothing))
        return jax.tree.map(lambda *terms: sum(terms), *parts)

    ascent = ascend(
        evaluate,
        state.point,
        jnp.asarray(problem.layout.logarithmic),
        jnp.select([state.stage == _FREE, free], [budget, _FLANK_STEPS], _STAGE_STEPS),
        jnp.where(free, tol, jnp.maximum(1e-5, tol) * jnp.sqrt(strength)),
        wary=free,
    )
    # On a curved ridge, even a tiny step would turn the huge variance onto other parameters.
    ascent = ascent._replace(point=jnp.where(free, ascent.point, ascent.measured))
    loss, _, bend = (strength * x for x in pull.at(ascent.point))
    own = jnp.sqrt(jnp.abs(ascent.sharpness**2 - bend))
    return ascent._replace(value=ascent.value + loss - barrier(ascent.point)), own


def _fallback(state: _State, reached: Solution, noise: Array) -> Solution:
    """The answer if the path fails: the free climb's, unless a later stage has shown more."""
    old, reason = state.unpulled, reached.reason
    better = (reached.objective > old.objective + 10 * noise) & (reason > Reason.LEVEL)
    keep = (state.stage == _FREE) | better & (state.recorded < 3) | (reason == Reason.UNBOUNDED)
    kept = choose(keep, reached, old)
    between_kinks = (reason == Reason.KINKED) & (kept.reason == Reason.LEVEL)
    return kept._replace(reason=choose(between_kinks, reason, kept.reason))


def _next_stage(state: _State, outcome: Array, good: Array) -> Array:
    """What follows a stage that had this outcome, and whose stop was recorded if `good`."""
    stage, recorded = state.stage, state.recorded
    onward = good | (stage == _FREE) & among(outcome, *range(Outcome.LEVEL, Outcome.RUNAWAY))
    noisy = ~good & (stage < _FIRMER) & (state.walls.signs == 0).all()
    return jnp.select(
        [
            onward & (stage + 1 < _FIRMER),
            noisy & (recorded == 2) & (outcome != Outcome.RUNAWAY),
            noisy & (recorded > 2) | good & (stage == _FIRMER),
        ],
        [stage + 1, _FIRMER, _HOLD],
        _END,
    )


def _anew(state: _State, gained: Array, point: Array) -> _State:
    """The state that starts all again from higher ground, if that was `gained`."""
    zero, flanks = jnp.zeros((), int), Flanks.none(point)
    fresh = state._replace(
        stage=zero + _FREE, point=point, recorded=zero, flanks=flanks, gains=state.gains + 1
    )
    return choose(gained & (state.gains < _MOST_GAINS), fresh, state)


def _after_path(problem: Problem, state: _State, on_path: Array) -> _State:
    """At the end of a whole path that met no wall, go on to its flanks if it has any."""
    stops, unpulled = state.stops, state.unpulled
    whole = on_path & (state.stage == _END) & (state.recorded >= 3)
    whole &= (state.walls.signs == 0).all() & (unpulled.reason != Reason.UNBOUNDED)
    # On the way to a limit the gains shrink. One that grew was a leap off a point of inflection.
    earlier, later = jnp.diff(stops.objective)
    leapt = whole & (later > earlier) & (stops.objective[-1] > unpulled.objective + _GAIN)
    flanks = flanks_of(problem, stops, state.pull.scale, whole & ~leapt)
    aside = state._replace(stage=jnp.array(_LEFT), point=flanks.start(0), flanks=flanks)
    return _anew(choose(flanks.found(), aside, state), leapt, stops.free[-1])


def _after_flank(state: _State, ascent: Ascent, noise: Array) -> _State:
    """Start again from a climb that gained, or else note whether it came back."""
    flanks, peak = state.flanks, ascent.outcome == Outcome.PEAK
    best = jnp.maximum(state.final.objective, state.unpulled.objective)
    gained = (ascent.value > best + jnp.where(peak, -1e-9, _GAIN)) & (noise < _GAIN / 1000)
    gained &= among(ascent.outcome, Outcome.PEAK, Outcome.LEVEL, Outcome.EXHAUSTED)
    state = state._replace(
        stage=state.stage + 1,
        point=flanks.start(1),
        iterations=state.iterations + ascent.iterations,
        flanks=flanks._replace(enclosed=flanks.enclosed & flanks.within(ascent.point, 0.5)),
    )
    return _anew(state, gained, ascent.point)


def diagnose(problem: Problem, solution: Solution, settings: Settings) -> Solution:
    """The solution with its final reason, and a mark on each element."""
    layout = problem.layout
    logarithmic, size = jnp.asarray(layout.logarithmic), layout.free_size
    sharpest, budget = solution.basis[0], settings.max_iter - solution.iterations

    def pull_of(state: _State) -> _Pull:
        least = jnp.where(logarithmic, 1, jnp.where(sharpest > 0, 1e-3 / sharpest, 0))
        distance = jnp.maximum(jnp.abs(state.point), least)
        home = _Pull(jnp.zeros(size), jnp.where(distance > 0, distance, 1))
        moving = travelling(problem, state.stops, state.pull.scale)
        hold = _Pull(state.point, jnp.where(moving, 1, 1e4) * state.pull.scale)
        return choose(state.stage == _RETURN, home, choose(state.stage == _HOLD, hold, state.pull))

    def run_stage(state: _State) -> _State:
        ascent, own = _penalised(problem, state, pull_of(state), budget, settings.tol)
        noise = _noise(problem, ascent.point) if layout.logarithmic.any() else jnp.zeros(())
        on_path = _after_path(problem, advance(state, ascent, own, noise), state.stage < _LEFT)
        return choose(state.stage < _LEFT, on_path, _after_flank(state, ascent, noise))

    def advance(state: _State, ascent: Ascent, own: Array, noise: Array) -> _State:
        stage, walls, pull = state.stage, state.walls, state.pull
        point, outcome, strength = ascent.point, ascent.outcome, jnp.asarray(_STRENGTHS)[stage]
        drowned = (outcome == Outcome.PEAK) & (noise * looseness(ascent.basis, logarithmic) > 0.01)
        outcome = jnp.where(drowned & (stage == _FREE), Outcome.LEVEL, outcome)
        ascent = ascent._replace(outcome=outcome)
        reached = after(problem, solution._replace(iterations=state.iterations), ascent)
        unpulled = _fallback(state, reached, noise)

        ended = (stage != _FREE) & among(outcome, Outcome.PEAK, Outcome.LEVEL)
        ended &= jnp.isfinite(ascent.decrement)  # else the basis is not the curvature's own
        good = ended & (ascent.decrement < 0.1 * jnp.sqrt(strength))
        good &= (state.recorded < 3) | (noise <= 0.1 * strength)
        gaps, peak = walls.gaps(problem, point), outcome == Outcome.PEAK
        stop = Stop(point, reached.values, ascent.basis, gaps, ascent.value, strength, peak)
        final = choose(good | ended & (stage == _HOLD), stop, state.final)
        good &= stage != _HOLD
        push = lambda old, new: jnp.concatenate([old[1:], new[None]])
        stops = choose(good, jax.tree.map(push, state.stops, stop), state.stops)
        following = _next_stage(state, outcome, good)

        # The fading pulls measure each coordinate by its standard error off the plateau.
        spread = jnp.sqrt(jnp.sum(ascent.basis**2, 1))
        spread = jnp.maximum(spread, jnp.nan_to_num(1 / jnp.maximum(own, sharpest), posinf=0))
        if layout.logarithmic.any():
            point = _off_plateaus(
                problem, point, good & (stage == _RETURN) & logarithmic & (own < 1e-2)
            )
        pull = choose(stage == _RETURN, _Pull(point, jnp.where(logarithmic, 1, spread)), pull)

        # What converges does so in proportion to the strength. Starting the next stage there
        # matters on a curved ridge, where a small gradient can outweigh the pull's curvature.
        ahead = point + (stops.free[-1] - stops.free[-2]) / 100
        clear = good & (stage > _RETURN + 1) & (walls.gaps(problem, ahead) > 0).all()
        point = jnp.where(clear, ahead, point)

        if problem.careful:
            cross = lambda found: found[0].with_crossed(problem, point, ascent.refused)
            walls, new = when(outcome == Outcome.BLOCKED, cross, (walls, jnp.array(False)))
            following = jnp.where(new, jnp.clip(stage, _RETURN, _FIRMER - 1), following)
            away = point - 1024 * (ascent.refused - point)
            point = jnp.where(new & (walls.gaps(problem, away) > 0).all(), away, point)
        point = jnp.where(following == _FIRMER, stops.free[-1], point)
        point = jnp.where(following == _HOLD, unpulled.free, point)
        count = state.recorded + good
        return _State(
            following, point, pull, walls, unpulled, stops, count, final, reached.iterations,
            state.flanks, state.gains,
        )  # fmt: skip

    walls, zero = Walls.none(problem), jnp.zeros(())
    blank = Stop(solution.free, solution.values, solution.basis, walls.signs, zero, zero, zero > 0)
    state = _State(
        jnp.where(solution.reason == Reason.LEVEL, _RETURN, _FREE), solution.free,
        _Pull(solution.free, jnp.ones(size)), walls, solution,
        jax.tree.map(lambda x: jnp.stack([x] * 3), blank), jnp.zeros((), int), blank,
        solution.iterations, Flanks.none(solution.free), jnp.zeros((), int),
    )  # fmt: skip
    return _concluded(problem, solution, lax.while_loop(lambda s: s.stage < _END, run_stage, state))


def _concluded(problem: Problem, solution: Solution, state: _State) -> Solution:
    """The verdict of a path that has ended, or the free climb's if the path failed."""
    size = problem.layout.free_size
    final, pressing = state.final, jnp.zeros(size, bool)
    if problem.careful:
        gaps = lambda u: state.walls.gaps(problem, u)
        slopes = slopes_along(gaps, final.free, jnp.eye(size), problem.mode)
        closing = state.stops.gaps[-1] < 0.3 * state.stops.gaps[-2]
        pressing = ((slopes != 0) & closing[:, None]).any(0)
    reason, marks = read_path(
        problem, state.stops, state.pull.scale, pressing, state.flanks.enclosed
    )

    # The path must end as high as the free climb did, or it has slid to some other peak.
    best, slack = state.unpulled.objective, 30 * size * state.stops.strength[-1]
    held = (state.recorded >= 3) & (final.objective >= best - 1e-3 - slack)
    held &= state.unpulled.reason != Reason.UNBOUNDED
    objective = jnp.maximum(
        final.objective, jnp.where(best < final.objective + 1e-6, best, -jnp.inf)
    )
    objective = jnp.where(
        final.strength > state.stops.strength[-1], _denoised(objective, state), objective
    )
    read = moved(problem, solution, final.free, objective, reason, final.basis)
    read = choose(held, read._replace(marks=marks), state.unpulled)
    return read._replace(iterations=state.iterations)


def _denoised(objective: Array, state: _State) -> Array:
    """A held stage's height, kept near the supremum that the last clean stop points to.

    On an exponential approach, what is left to gain is the squared Newton decrement.
    """
    last = take(state.stops, -1)
    left = jnp.sum(dot(last.basis.T, last.strength * state.pull.at(last.free)[1]) ** 2)
    return jnp.clip(objective, last.objective + 0.9 * left, last.objective + 1.1 * left)


def _noise(problem: Problem, point: Array) -> Array:
    """The objective's noise from cancellation, seen over tiny steps in the logarithms."""
    steps = 1e-9 * np.arange(6)[:, None] * problem.layout.logarithmic
    values = lax.map(lambda u: problem.objective(problem.params(u)), point + steps)
    benign = 8 * jnp.finfo(point.dtype).eps * jnp.abs(values[0])
    return jnp.maximum(
        jnp.nan_to_num(jnp.max(jnp.abs(jnp.diff(values, 2))) / 4 - benign, posinf=0), 0
    )


def _off_plateaus(problem: Problem, point: Array, loose: Array) -> Array:
    """Slide each loose logarithm to where the objective first responds to it."""
    offsets = (np.arange(2, 100, 2)[:, None] * np.array([1, -1])).ravel()

    def slide(state: tuple[Array, Array]) -> tuple[Array, Array]:
        point, left = state
        k = jnp.argmax(left)
        value = lambda offset: problem.objective(problem.params(point.at[k].add(offset)))
        values = lax.map(value, np.append(0.0, offsets))
        responds = jnp.abs(values[1:] - values[0]) > 1e-2
        offset = jnp.asarray(offsets)[jnp.argmax(responds)]
        offset = jnp.where(responds.any(), offset - 2 * jnp.sign(offset), 0)
        return point.at[k].add(offset), left.at[k].set(False)

    return lax.while_loop(lambda state: state[1].any(), slide, (point, loose))[0]
