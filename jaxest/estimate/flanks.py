"""Look to both sides of where a path ended, along its last move or its flattest direction.

A point of inflection, or a very flat peak, looks like a ridge or a slope from close by. But from
either the objective soon falls on both sides, and climbs from there pass it or come back to it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.problem import Problem
from jaxest.estimate.verdict import Stop, travelling
from jaxest.solvers.control import when
from jaxest.solvers.linalg import dot

_FALL = 1e-7, 0.1  # a flank is half way down its side, but beyond rounding and no lower than this
_RUNGS = 2.0 ** np.arange(-20, 9)  # in standard errors under the last pull


class Flanks(NamedTuple):
    """The line `centre + t * direction`, and the two `t` at which the objective has fallen."""

    centre: Array
    direction: Array
    axis: Array  # the coordinate by which progress along the line is measured
    reach: Array  # zero where the objective does not fall
    enclosed: Array  # whether the path stayed between them, and each climb so far came back

    @staticmethod
    def none(point: Array) -> "Flanks":
        return Flanks(point, point, jnp.zeros((), int), jnp.zeros(2), jnp.zeros((), bool))

    def found(self) -> Array:
        return (self.reach != 0).all()

    def start(self, side: int) -> Array:
        return self.centre + self.reach[side] * self.direction

    def within(self, point: Array, share: float) -> Array:
        """Whether `point` is less than this share of the way to either flank."""
        t = (point - self.centre)[self.axis] / self.direction[self.axis]
        return (t / self.reach < share).all()


def flanks_of(problem: Problem, stops: Stop, scale: Array, needed: Array) -> Flanks:
    """The flanks of the last stop. A path that is regular, or heads for a limit, has none."""
    before, variance = jnp.sum(stops.basis[1:] ** 2, -1)
    centre, basis, move = stops.free[-1], stops.basis[-1], stops.free[-1] - stops.free[-2]
    moving = travelling(problem, stops, scale)
    axis = jnp.argmax(jnp.where(moving.any(), moving * jnp.abs(move) / scale, variance / before))
    direction = jnp.where(moving.any(), moving * move, dot(basis, basis[axis]))
    direction *= jnp.sqrt(variance[axis]) / direction[axis]
    limited = (problem.layout.logarithmic & (jnp.abs(move) > 1)).any()
    steps = np.outer([-1, 1], _RUNGS)

    def reach(_: Array) -> Array:
        value = lambda t: problem.objective(problem.params(centre + t * direction))
        fall = jnp.nan_to_num(stops.objective[-1] - lax.map(value, steps.ravel()).reshape(2, -1))
        fallen = fall > jnp.clip(fall.max(1, keepdims=True) / 2, *_FALL)
        return jnp.where(fallen.any(1), jnp.asarray(steps)[np.arange(2), fallen.argmax(1)], 0)

    needed &= ~limited & (variance[axis] > 1.2 * before[axis])
    flanks = Flanks(centre, direction, axis, when(needed, reach, jnp.zeros(2)), needed)
    return flanks._replace(enclosed=flanks.found() & flanks.within(stops.free[-2], 1))
