"""Bracket the end of a path, along its last move or its flattest direction.

A point of inflection, or a very flat peak, looks like a ridge or a slope from close by. But from
either the objective soon falls on both sides, and iterations from there pass it or come back to it.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.tracing import namespace
from jaxest.estimate.driver import Problems
from jaxest.estimate.evaluate import objectives
from jaxest.estimate.verdict.classify import Stops, travelling
from jaxest.optimize import thresholds as th
from jaxest.optimize.certificate import variances
from jaxest.optimize.control import choose, per_problem, when
from jaxest.optimize.linalg import matvec, vecmat


class Bracket(NamedTuple):
    """The line `centre + t * direction`, and the two `t` at which the objective has fallen."""

    centre: Any
    direction: Any
    axis: Any  # marks the coordinate by which progress along the line is measured
    reach: Any  # zero where the objective does not fall
    enclosed: Any  # whether the path stayed inside, and each iteration so far came back

    @staticmethod
    def none(point: Any) -> Bracket:
        zeros = namespace().zeros_like(point)
        return Bracket(point, point, zeros > 0, zeros[np.zeros(2, int)], zeros[0] > 0)

    def found(self) -> Any:
        return (self.reach != 0).all(0)

    def end(self, side: int) -> Any:
        return self.centre + self.reach[side] * self.direction

    def within(self, point: Any, share: float) -> Any:
        """Whether `point` is less than this share of the way to either end."""
        t = _on(self.axis, (point - self.centre) / self.direction)
        return (t / self.reach < share).all(0)


def _on(axis: Any, vector: Any) -> Any:
    return namespace().where(axis, vector, 0).sum(0)


def bracket_of(problem: Problems, stops: Stops, scale: Any, needed: Any) -> Bracket:
    """The bracket of the last stop. A path that is regular, or heads for a limit, has none."""
    xp, layout, (_, before, last) = namespace(), problem.layout, stops
    variance, move = variances(last.basis), last.free - before.free
    growth, moving = variance / variances(before.basis), travelling(layout, stops, scale)
    leading = choose(moving.any(0), moving * abs(move) / scale, growth).argmax(0)
    axis = per_problem(np.arange(len(move)), move) == leading
    flattest = matvec(last.basis, vecmat(axis * 1.0, last.basis))
    direction = choose(moving.any(0), moving * move, flattest)
    direction = direction * _on(axis, xp.sqrt(variance) / direction)
    limited = (per_problem(layout.logarithmic, move) & (abs(move) > 1)).any(0)
    needed = needed & ~limited & (_on(axis, growth) > 1 + th.UNSTABLE)

    bracket = Bracket.none(last.free)._replace(direction=direction, axis=axis)
    bracket = when(needed, _extended, bracket, (problem, last.objective))
    return bracket._replace(enclosed=bracket.found() & bracket.within(before.free, 1))


def _extended(bracket: Bracket, given: tuple[Problems, Any]) -> Bracket:
    xp, (problem, top), rungs = namespace(), given, 2.0 ** np.arange(*th.BRACKET_RUNGS)
    steps = per_problem(np.append(-rungs, rungs)[:, None], bracket.centre)
    fall = xp.nan_to_num(top - objectives(problem, bracket.centre + steps * bracket.direction))
    fall = fall.reshape(2, len(rungs), *fall.shape[1:])
    fallen = fall > xp.clip(fall.max(1, keepdims=True) / 2, *th.BRACKET_FALL)
    left, right = xp.where(fallen.any(1), xp.asarray(rungs)[fallen.argmax(1)], 0)
    return bracket._replace(reach=xp.stack([-left, right]))
