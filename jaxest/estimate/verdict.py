"""Read the verdict off the last stops of a path of fading penalties."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.links import link, link_slope
from jaxest.core.problem import Problem
from jaxest.estimate.solution import Mark, Reason
from jaxest.solvers.derivatives import slopes_along


class Stop(NamedTuple):
    """The optimum at one strength of the penalty."""

    free: Array
    values: Array
    basis: Array
    gaps: Array
    objective: Array
    strength: Array
    peak: Array


def _persistent(positions: Array, scale: Array, strengths: Array, margin: Any = 30) -> Array:
    """A convergent coordinate's moves are in proportion to the penalty, and shrink with it.

    Short moves in inverse proportion to a faint one show only a tilt, and not where it leads.
    """
    earlier, later = jnp.abs(jnp.diff(positions, axis=0))
    tilted = (later > 20 * earlier) & (later < scale) & (strengths[-1] < 1e-5)
    long = later > jnp.maximum(1e-3, margin * strengths[1]) * scale
    return (later >= 0.3 * earlier) & long & ~tilted


def travelling(problem: Problem, stops: Stop, scale: Array) -> Array:
    """The free coordinates that keep moving. A logarithm's error can far exceed its `scale`."""
    margin = np.where(problem.layout.logarithmic, 30, 3)
    return _persistent(stops.free, scale, stops.strength, margin)


def read_path(
    problem: Problem, stops: Stop, scale: Array, pressing: Array, enclosed: Array
) -> tuple[Array, Array]:
    """The reason and the marks.

    `pressing` marks the coordinates that a closing wall involves. A path that is `enclosed` by
    lower ground heads for no limit, however it moves.
    """
    layout = problem.layout
    lower, upper = layout.bounds
    natural = lambda u: layout.ravel(problem.params(u))
    factors = jax.vmap(lambda u, basis: slopes_along(natural, u, basis, "forward"))(
        stops.free[1:], stops.basis[1:]
    )
    before, variance = jnp.sum(factors**2, -1)
    unstable = ~(jnp.abs(variance - before) <= 0.2 * variance) & ~layout.held
    # What runs off has a variance like 1 / strength. What follows it to a finite end has less.
    surging = variance > before * (stops.strength[-2] / stops.strength[-1]) ** 0.6

    moving = travelling(problem, stops, scale) & ~enclosed
    elements, coordinates = layout.owners
    spread = lambda flags: jnp.zeros(len(layout.slots), bool).at[coordinates].max(flags)[elements]
    running, limited = spread(moving & ~layout.logarithmic), spread(moving & layout.logarithmic)
    linked = link(stops.values, lower, upper)
    reach = jnp.sqrt(variance * stops.strength[-1]) * link_slope(stops.values[-1], lower, upper)
    at_limit = ~jnp.isfinite(linked[-1])  # rounding has closed the gap
    bounded = np.isfinite(lower) | np.isfinite(upper)
    drifting = (surging | bounded) & (running | limited)
    drifting &= _persistent(linked, reach, stops.strength) | at_limit
    drifting &= ~layout.held
    up = jnp.where(at_limit, linked[-1] > 0, linked[-1] > linked[-2])
    # A matrix can turn singular, or two ordered values meet, with no element at a limit.
    explained = jnp.zeros(len(layout.slots), bool).at[elements].max(drifting)[elements]
    on_wall = jax.jvp(natural, (stops.free[-1],), (pressing * 1.0,))[1] != 0
    edge = (on_wall | limited & ~explained) & ~layout.held

    follows = unstable & ~surging & limited.any()
    marks = jnp.select(
        [drifting & running & ~bounded, drifting, edge, follows, unstable],
        [
            jnp.where(up, Mark.RISES, Mark.FALLS),
            jnp.where(up, Mark.AT_UPPER, Mark.AT_LOWER),
            Mark.EDGE,
            Mark.UNKNOWN,
            Mark.FLAT,
        ],
        Mark.REGULAR,
    )
    runs_off = (running & surging).any()
    reason = jnp.select(
        [runs_off, limited.any() | pressing.any(), unstable.any(), stops.peak[-1]],
        [Reason.RUNS_OFF, Reason.LIMIT, Reason.RIDGE, Reason.PEAK],
        Reason.LEVEL,
    )
    marks = jnp.where((reason == Reason.LEVEL) & ~layout.held, Mark.UNKNOWN, marks)
    return reason, marks.astype(jnp.int8)
