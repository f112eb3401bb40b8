"""Iterate a map that should never lower an objective, with safeguarded extrapolation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.tracing import namespace, tracing
from jaxest.optimize import thresholds as th
from jaxest.optimize.certificate import rounding_of
from jaxest.optimize.control import choose, per_problem, when, while_loop
from jaxest.optimize.linalg import norm

_MAPPED, _TWICE_MAPPED, _EXTRAPOLATED = range(3)


class Chart(NamedTuple):
    """Unconstrained coordinates to extrapolate in; `logarithmic` marks those without units."""

    to_free: Callable[[Any], Any]
    from_free: Callable[[Any], Any]
    logarithmic: Any


class Stopping(NamedTuple):
    """When to end: once the steps that gain under `least_gain` exceed `patience` times all the
    steps, or an image has `arrived`."""

    max_steps: Any
    least_gain: Any
    patience: Any
    arrived: Callable[[Any], Any] | None = None


class Orbit(NamedTuple):
    """The last accepted point, its image, and what the step to it gained.

    `drop` is how far the map lowered the objective, if it did; NaN if it left it not finite.
    """

    point: Any
    image: Any
    value: Any
    gain: Any
    steps: Any
    drop: Any


class _State(NamedTuple):
    orbit: Orbit
    origin: Any
    trace: Any
    trial: Any
    phase: Any
    longest: Any  # extrapolation, in steps
    idle: Any
    done: Any


def iterate(
    mapping: Callable[[Any], tuple[Any, Any]],
    start: Any,
    stopping: Stopping,
    trace_length: int,
    chart: Chart | None,
) -> tuple[Orbit, Any]:
    """Follow `mapping(point) -> (objective at point, next point)`, and keep the first objectives.

    With a `chart`, every third point is extrapolated by Varadhan and Roland's SQUAREM, and kept
    only if it is no worse. For several problems at once, the functions must be pytrees.
    """
    xp, origin = namespace(), chart.to_free(start) if chart else start
    zero = xp.zeros_like(start[0])
    count, trace = zero.astype(int), xp.full((trace_length, *zero.shape), np.nan, start.dtype)
    orbit = Orbit(start, start, zero, zero, count - 1, zero)
    state = _State(orbit, origin, trace, start, count, zero + th.LEAP_GROWTH, count, zero > 0)
    chart = chart and chart._replace(logarithmic=per_problem(chart.logarithmic, start))
    advance = lambda state, given: _step(state, *given[0](state.trial), *given[1:])
    end = while_loop(lambda state: ~state.done, advance, state, (mapping, stopping, chart))
    return end.orbit, end.trace


def _step(state: _State, value: Any, image: Any, stopping: Stopping, chart: Chart | None) -> _State:
    xp, old, first = namespace(), state.orbit, state.orbit.steps < 0
    gain, rounding = value - old.value, rounding_of(1 + abs(value))
    mapped = state.phase != _EXTRAPOLATED
    accept = first | (xp.isfinite(value) & (gain >= -th.MAP_ROUNDING * rounding * mapped))
    drop = choose(mapped, choose(xp.isfinite(gain), -gain, np.nan), 0.0)
    new = Orbit(state.trial, image, value, choose(first, 0.0, gain), old.steps + 1, old.drop)
    orbit = choose(accept, new, old._replace(drop=drop))
    idle = state.idle + (mapped & ~first & (gain <= stopping.least_gain + rounding))
    done = (mapped & ~accept) | ~xp.isfinite(orbit.value) | (orbit.steps >= stopping.max_steps)
    done |= idle > stopping.patience * orbit.steps
    done |= stopping.arrived(orbit.image) if stopping.arrived else False
    trial, phase, longest = orbit.image, state.phase, state.longest
    if chart:
        given = chart, state.origin, old.point, state.trial
        trial, longest = when(phase == _TWICE_MAPPED, _extrapolate, (trial, longest), given)
        longest = choose(accept, longest, xp.maximum(longest / th.LEAP_GROWTH**2, 2))
        phase = (phase + 1) % 3
    trace = _recorded(state.trace, orbit.steps, orbit.value)
    return _State(orbit, state.origin, trace, trial, phase, longest, idle, done)


def _extrapolate(state: tuple[Any, Any], given: tuple[Chart, Any, Any, Any]) -> tuple[Any, Any]:
    xp, (image, longest), (chart, origin, *earlier) = namespace(), state, given
    first, second, third = map(chart.to_free, (*earlier, image))
    move, bend = second - first, third - 2 * second + first
    # Each coordinate is measured by its own travel, so that units do not matter.
    travel = abs(third - origin) + abs(move) + np.finfo(image.dtype).tiny
    factor = xp.clip(xp.nan_to_num(norm(move / travel) / norm(bend / travel)), 1, longest)
    leap = first + 2 * factor * move + factor**2 * bend - third
    leap = xp.where(chart.logarithmic, xp.clip(leap, -th.LOG_LEAP, th.LOG_LEAP), leap)
    longest = choose(factor < longest, longest, th.LEAP_GROWTH * longest)
    return chart.from_free(third + leap), longest


def _recorded(trace: Any, step: Any, value: Any) -> Any:
    if not len(trace):
        return trace
    if tracing():
        return trace.at[step].set(value, mode="drop")
    return np.where(per_problem(np.arange(len(trace)), trace) == step, value, trace)
