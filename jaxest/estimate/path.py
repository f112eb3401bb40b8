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
from jaxest.estimate.solution import Reason, Settings, Solution, among, moved
from jaxest.estimate.verdict import Stop, read_path
from jaxest.estimate.walls import Walls
from jaxest.solvers.control import choose, when
from jaxest.solvers.derivatives import Local, expand, slopes_along
from jaxest.solvers.newton import Outcome, ascend

# Stage 0 climbs freely. Stage 1 pulls towards zero, which brings a point back from a plateau.
# The others pull towards where stage 1 ended.
_STRENGTHS = np.array([0, 3e-2, 1e-2, 1e-4, 1e-6, 1e-8])
_STAGE_STEPS = 400


class _State(NamedTuple):
    stage: Array
    point: Array
    anchor: Array
    scale: Array
    walls: Walls
    unpulled: Solution  # the answer if the path fails
    stops: Stop  # the last three, newest last
    good: Array
    iterations: Array


def diagnose(problem: Problem, solution: Solution, settings: Settings) -> Solution:
    """The solution with its final reason, and a mark on each element."""
    layout = problem.layout
    logarithmic, size = jnp.asarray(layout.logarithmic), layout.free_size
    sharpest = solution.basis[0]

    def pull_scale(point: Array) -> Array:
        least = jnp.where(logarithmic, 1, jnp.where(sharpest > 0, 1e-3 / sharpest, 0))
        scale = jnp.maximum(jnp.abs(point), least)
        return jnp.where(scale > 0, scale, 1)

    def run_stage(state: _State) -> _State:
        stage, walls = state.stage, state.walls
        strength = jnp.asarray(_STRENGTHS)[stage]
        anchor, scale = choose(
            stage == 1, (jnp.zeros(size), pull_scale(state.point)), (state.anchor, state.scale)
        )
        barrier = lambda u: strength * jnp.sum(jnp.log(walls.gaps(problem, u)))

        def pull(u: Array) -> tuple[Array, Array, Array]:
            """Quadratic near the anchor and linear far away, so it never stops a real ascent."""
            t = (u - anchor) / scale
            root = jnp.sqrt(1 + t * t)
            return (
                strength * jnp.sum(root - 1),
                strength * t / root / scale,
                strength / root**3 / scale**2,
            )

        def evaluate(u: Array, basis: Array) -> Local:
            value, slope, bend = pull(u)
            parts = [
                problem.expand(u, basis),
                Local(-value, -slope @ basis, basis.T * bend @ basis),
            ]
            if problem.careful:
                mode = (
                    "forward"
                    if problem.form.mode != "reverse" and size <= 16
                    else problem.form.mode
                )
                parts.append(expand(barrier, u, basis, mode))
            return jax.tree.map(lambda *terms: sum(terms), *parts)

        free_climb = stage == 0
        ascent = ascend(
            evaluate,
            state.point,
            logarithmic,
            jnp.where(free_climb, settings.max_iter - solution.iterations, _STAGE_STEPS),
            jnp.where(
                free_climb, settings.tol, jnp.maximum(1e-5, settings.tol) * jnp.sqrt(strength)
            ),
        )
        point, outcome = ascent.point, ascent.outcome
        loss, _, bend = pull(point)
        ascent = ascent._replace(value=ascent.value + loss - barrier(point))
        reached = after(problem, solution._replace(iterations=state.iterations), ascent)
        better = (reached.objective > state.unpulled.objective) & (outcome > Outcome.LEVEL)
        keep = free_climb | better | (outcome == Outcome.RUNAWAY)
        unpulled = choose(keep, reached, state.unpulled)

        good = ~free_climb & among(outcome, Outcome.PEAK, Outcome.LEVEL)
        stop = Stop(
            point, reached.values, ascent.basis, walls.gaps(problem, point), ascent.value, strength,
            outcome == Outcome.PEAK,
        )  # fmt: skip
        pushed = jax.tree.map(
            lambda old, new: jnp.concatenate([old[1:], new[None]]), state.stops, stop
        )
        onward = good | free_climb & among(outcome, *range(Outcome.LEVEL, Outcome.BLOCKED + 1))
        following = jnp.where(onward, stage + 1, len(_STRENGTHS))

        # The later stages measure each coordinate by its curvature off the plateau.
        own = jnp.sqrt(jnp.abs(ascent.sharpness**2 - bend))
        measured = jnp.maximum(1 / ascent.sharpness, 1 / jnp.maximum(own, sharpest))
        measured = jnp.where(jnp.isfinite(measured), measured, scale)
        loose = good & (stage == 1) & logarithmic & (own < 1e-2)
        point = _off_plateaus(problem, point, loose) if layout.logarithmic.any() else point
        anchor, scale = choose(
            stage == 1, (point, jnp.where(logarithmic, 1, measured)), (anchor, scale)
        )

        if problem.careful:
            cross = lambda found: found[0].with_crossed(problem, point, ascent.refused)
            walls, new = when(outcome == Outcome.BLOCKED, cross, (walls, jnp.array(False)))
            following = jnp.where(new, jnp.maximum(stage, 1), following)
            away = point - 1024 * (ascent.refused - point)
            point = jnp.where(new & (walls.gaps(problem, away) > 0).all(), away, point)
        stops = choose(good, pushed, state.stops)
        return _State(
            following, point, anchor, scale, walls, unpulled, stops, state.good + good,
            reached.iterations,
        )  # fmt: skip

    walls, zero = Walls.none(problem), jnp.zeros(())
    blank = Stop(solution.free, solution.values, solution.basis, walls.signs, zero, zero, zero > 0)
    state = _State(
        jnp.where(solution.reason == Reason.LEVEL, 1, 0), solution.free, solution.free,
        jnp.ones(size), walls, solution, jax.tree.map(lambda x: jnp.stack([x] * 3), blank),
        jnp.zeros((), int), solution.iterations,
    )  # fmt: skip
    state = lax.while_loop(lambda s: s.stage < len(_STRENGTHS), run_stage, state)

    last = Stop(*(x[-1] for x in state.stops))
    pressing = jnp.zeros(size, bool)
    if problem.careful:
        mode = problem.form.mode
        slopes = slopes_along(
            lambda u: state.walls.gaps(problem, u), last.free, jnp.eye(size), mode
        )
        closing = state.stops.gaps[-1] < 0.3 * state.stops.gaps[-2]
        pressing = ((slopes != 0) & closing[:, None]).any(0)
    reason, marks = read_path(problem, state.stops, state.scale, pressing)

    # The path must end as high as the free climb did, or it has slid to some other peak.
    best, slack = state.unpulled.objective, size * 30 * last.strength
    held = (state.good >= 3) & (last.objective >= best - 1e-3 - slack)
    held &= state.unpulled.reason != Reason.UNBOUNDED
    objective = jnp.where(
        best <= last.objective + slack, jnp.maximum(best, last.objective), last.objective
    )
    read = moved(problem, solution, last.free, objective, reason, last.basis)._replace(marks=marks)
    return choose(held, read, state.unpulled)._replace(iterations=state.iterations)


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
