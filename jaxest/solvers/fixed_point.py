"""Iterate a map that should never lower an objective, with safeguarded extrapolation."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxest.solvers.control import choose
from jaxest.solvers.linalg import norm

_MAPPED, _TWICE_MAPPED, _EXTRAPOLATED = range(3)


class Chart(NamedTuple):
    """Unconstrained coordinates to extrapolate in; `logarithmic` marks those without units."""

    to_free: Callable[[Array], Array]
    from_free: Callable[[Array], Array]
    logarithmic: Array


class Orbit(NamedTuple):
    """The last accepted point, its image, and what the step to it gained.

    `drop` is how far the map lowered the objective, if it did; NaN if it left it not finite.
    """

    point: Array
    image: Array
    value: Array
    gain: Array
    steps: Array
    drop: Array
    trace: Array


class _State(NamedTuple):
    orbit: Orbit
    trial: Array
    phase: Array
    longest: Array
    idle: Array
    done: Array


def iterate(
    step: Callable[[Array], tuple[Array, Array]],
    start: Array,
    max_steps: Array,
    least_gain: Array,
    patience: Array,
    trace_length: int,
    chart: Chart | None,
    arrived: Callable[[Array], Array] | None = None,
) -> Orbit:
    """Follow `step(point) -> (objective at point, next point)`.

    It ends when the steps that gain under `least_gain` exceed `patience` times all the steps,
    or when an image has `arrived`. With a `chart`, every third point is extrapolated by Varadhan
    and Roland's SQUAREM, and kept only if it is no worse.
    """
    eps = jnp.finfo(start.dtype).eps
    origin = chart.to_free(start) if chart else start

    def extrapolate(points: tuple[Array, Array, Array], longest: Array) -> tuple[Array, Array]:
        assert chart is not None
        first, second, third = map(chart.to_free, points)
        move, bend = second - first, third - 2 * second + first
        # Each coordinate is measured by its own travel, so that units do not matter.
        travel = jnp.abs(third - origin) + jnp.abs(move) + jnp.finfo(start.dtype).tiny
        factor = jnp.clip(jnp.nan_to_num(norm(move / travel) / norm(bend / travel)), 1, longest)
        leap = first + 2 * factor * move + factor**2 * bend - third
        leap = jnp.where(chart.logarithmic, jnp.clip(leap, -3, 3), leap)
        return chart.from_free(third + leap), jnp.where(factor < longest, longest, 4 * longest)

    def advance(state: _State) -> _State:
        old, first = state.orbit, state.orbit.steps < 0
        value, image = step(state.trial)
        gain, size = value - old.value, 1 + jnp.abs(value)
        mapped = state.phase != _EXTRAPOLATED
        accept = first | (jnp.isfinite(value) & (gain >= jnp.where(mapped, -1e6 * eps * size, 0)))
        steps = old.steps + 1
        trace = old.trace.at[steps].set(value, mode="drop") if trace_length else old.trace
        drop = jnp.where(mapped, jnp.where(jnp.isfinite(gain), -gain, jnp.nan), 0)
        new = Orbit(state.trial, image, value, jnp.where(first, 0, gain), steps, old.drop, trace)
        orbit = choose(accept, new, old._replace(drop=drop))
        image = orbit.image
        idle = state.idle + (mapped & ~first & (gain <= least_gain + 8 * eps * size))
        done = (mapped & ~accept) | ~jnp.isfinite(orbit.value) | (orbit.steps >= max_steps)
        done |= idle > patience * orbit.steps
        done |= arrived(image) if arrived else False
        trial, phase, longest = image, state.phase, state.longest
        if chart:
            leap, grown = extrapolate((old.point, state.trial, image), longest)
            trial, longest = choose(phase == _TWICE_MAPPED, (leap, grown), (image, longest))
            longest = jnp.where(accept, longest, jnp.maximum(longest / 16, 2))
            phase = (phase + 1) % 3
        return _State(orbit, trial, phase, longest, idle, done)

    zero, count = jnp.zeros((), start.dtype), jnp.zeros((), int)
    trace = jnp.full(trace_length, jnp.nan, start.dtype)
    orbit = Orbit(start, start, zero, zero, count - 1, zero, trace)
    state = _State(orbit, start, count + _MAPPED, zero + 4, count, jnp.zeros((), bool))
    return lax.while_loop(lambda s: ~s.done, advance, state).orbit
