"""Points on a profile, found by holding a quantity with a quadratic penalty.

The maximum of the objective less (x - centre)^2 / (2 spread^2) lies exactly on the profile of x,
wherever it lands. Its distance from the centre gives the profile's slope there, and the variance
of x its curvature. So no constraint has to be met, and every point is a fit with its own verdict.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import put, take
from jaxest._runtime.traced import Traced
from jaxest.core.layout import Layout, Params
from jaxest.core.links import link, link_slope, unlink
from jaxest.core.problem import Problem
from jaxest.estimate.evaluate import natural
from jaxest.estimate.fit import Fit
from jaxest.estimate.optimiser import optimise
from jaxest.estimate.pipeline import Run
from jaxest.estimate.solution import (
    Reason,
    Settings,
    Solution,
    among,
    default_tolerance,
    is_estimate,
)
from jaxest.inference.quantity import Quantity, differentiate
from jaxest.inference.refits import aligned, stacked, varied, warm
from jaxest.optimize.derivatives import Mode, mode_for

_GUIDE_SPREAD = 2e-3  # in standard errors; what holds a contour's search to its ray
_RIVAL_STEPS = 100
_LOGIT_REACH = 27.0


class Axes(NamedTuple):
    """Coordinates `weights @ link(quantity[index])`. The first is profiled, and any other held."""

    index: Any
    weights: Any


class Penalty(NamedTuple):
    centre: Any
    spread: Any


class Point(NamedTuple):
    """A point on a profile."""

    x: np.ndarray
    height: np.ndarray
    force: np.ndarray  # minus the slope
    bend: np.ndarray  # minus the second derivative
    free: Any
    tangent: np.ndarray  # how `free` moves with x
    reason: Any
    objective: Any  # with the penalty

    @property
    def trusted(self) -> np.ndarray:
        """Whether the height is a supremum. Any other is only a lower bound."""
        ends = Reason.PEAK, Reason.LIMIT, Reason.RIDGE, Reason.RUNS_OFF, Reason.LEVEL
        return among(self.reason, *ends) & np.isfinite(self.height)


class _Term(eqx.Module):
    axes: Axes
    quadratics: Penalty
    function: Traced | None
    constants: tuple[Array, ...]
    layout: Layout = eqx.field(static=True)

    @property
    def mode(self) -> Mode:
        return "mixed" if self.function is None else mode_for(self.function.operations)

    def __call__(self, params: Params, model: Any) -> Array:
        if self.function is None:
            bounds, size = self.layout.bounds, self.layout.size
            chosen = (np.arange(size) == self.axes.index[:, None]).any(0)
            inside = unlink(np.zeros(size), *bounds)  # a fixed element may lie on its limit
            linked = link(jnp.where(chosen, self.layout.ravel(params), inside), *bounds)
        else:
            linked = self.function(params, self.constants)
        x = jnp.sum(self.axes.weights * linked[self.axes.index], 1)
        return -jnp.sum(((x - self.quadratics.centre) / self.quadratics.spread) ** 2) / 2


def _penalised(problem: Problem, own: tuple[Axes, Penalty], function: Traced | None) -> Problem:
    pin = _Term(*own, function, problem.constants, problem.layout)
    return problem.replace(penalties=(*problem.penalties, pin))


def clear_of_limits(fit: Fit) -> Fit:
    """The fit, drawn back from any limit so near that rounding hides the distance to it."""
    solution, layout = fit.solution, fit.layout
    both = [
        np.isfinite([s.constraint.lower, s.constraint.upper]).all() for s in layout.slots.values()
    ]
    reach = np.where(np.array(both)[layout.owners[1]] & layout.logarithmic, _LOGIT_REACH, np.inf)
    if (np.abs(solution.free) > reach).any():
        free: Any = np.clip(solution.free, -reach, reach)
        values = fit.map(natural, None, free).values
        fit = dataclasses.replace(fit, solution=solution._replace(free=free, values=values))
    return fit


class Tracks:
    """Profiles to be followed: one for each item, through the estimate of its dataset."""

    def __init__(self, fit: Fit, quantity: Quantity, origins: np.ndarray, axes: Axes) -> None:
        """`axes.index` counts the elements of the quantity."""
        self.fit, self.function, self.origins = fit, quantity.function, origins
        self.bounds = quantity.shape.lower[axes.index], quantity.shape.upper[axes.index]
        self.axes = axes._replace(index=quantity.positions[axes.index])
        self.settings = Settings(tol=max(default_tolerance(), 1e-4))
        solution = take(stacked(fit, fit.solution), origins)
        x, slopes = self._measure(np.arange(len(origins)), solution)
        self.guides = x[:, 1:]
        self.top = self._point(solution, x, slopes, Penalty(x[:, 0], np.inf))
        self.best = self.top  # the highest point met so far

    def _measure(self, items: np.ndarray, solution: Solution) -> tuple[np.ndarray, Any]:
        """The coordinates, and the first one's derivatives along the solution's basis."""
        index, weights = take(self.axes, items)
        rows, bounds, slopes = np.arange(len(items))[:, None], take(self.bounds, items), None
        if self.function is None:
            value = solution.values[rows, index]
            if solution.factor is not None:
                slopes = solution.factor[rows, index] * link_slope(value, *bounds)[..., None]
        else:
            value, gradient = varied(self.fit, self.origins, _unchanged, None).map(
                differentiate, items, solution.values, self.function
            )
            value = value[rows, index]
            slopes = None if solution.factor is None else gradient[rows, index] @ solution.factor
        x = np.einsum("ijk,ik->ij", weights, link(value, *bounds))
        return x, None if slopes is None else np.einsum("ik,ikj->ij", weights[:, 0], slopes)

    def _point(self, solution: Solution, x: np.ndarray, slopes: Any, penalty: Penalty) -> Point:
        stretch = (penalty.centre - x[:, 0]) / penalty.spread
        bend, tangent = np.full_like(stretch, np.nan), np.zeros_like(solution.free)
        if slopes is not None:
            variance = np.einsum("ij,ij->i", slopes, slopes)
            curved = is_estimate(solution.reason)
            bend = np.where(curved, 1 / variance - 1 / penalty.spread**2, np.nan)
            tangent = np.einsum("ijk,ik->ij", solution.basis, slopes) / variance[:, None]
            usable = (solution.reason == Reason.PEAK)[:, None] & np.isfinite(tangent)
            tangent = np.where(usable, tangent, 0)
        return Point(
            x[:, 0], solution.objective + stretch**2 / 2, stretch / penalty.spread, bend,
            solution.free, tangent, solution.reason, solution.objective,
        )  # fmt: skip

    def _batch(self, items: np.ndarray, penalty: Penalty) -> Any:
        guides = self.guides[items]
        quadratics = Penalty(
            np.column_stack([penalty.centre, guides]),
            np.column_stack([penalty.spread, np.full_like(guides, _GUIDE_SPREAD)]),
        )
        own = take(self.axes, items), quadratics
        return varied(self.fit, self.origins[items], _penalised, own, self.function)

    def probe(self, items: np.ndarray, penalty: Penalty, near: Point, target: np.ndarray) -> Point:
        """The point that `penalty` pins for each item, starting from `near` towards `target`."""
        batch, origins = self._batch(items, penalty), self.origins[items]
        move = near.tangent * (target - near.x)[:, None]
        move = np.where(self.fit.layout.logarithmic, np.clip(move, -6, 6), move)
        start = warm(self.fit, origins, near.free + move)
        run = Run(batch, np.arange(len(items)), self.settings)
        solution = run.solve(start, relabelled=False)
        point = self._point(solution, *self._measure(items, solution), penalty)
        # A step along the tangent may leave the support, or pass a pole and end lower than `near`.
        staying = near.height - ((near.x - penalty.centre) / penalty.spread) ** 2 / 2
        astray = ~point.trusted | (point.objective < staying - margin(staying))
        if len(lost := np.flatnonzero(astray & move.any(1))):
            near = take(near, lost)
            point = put(point, lost, self.probe(items[lost], take(penalty, lost), near, near.x))
        higher = np.flatnonzero(point.trusted & (point.height > self.best.height[items]))
        if len(higher):
            self.best = put(self.best, items[higher], take(point, higher))
        return point

    def meets_pole(self, items: np.ndarray, near: Point, point: Point) -> np.ndarray:
        """Whether x passes through infinity between two points, as a ratio may.

        Half way, it is then outside the range of its values at the two.
        """
        if self.function is None:
            return np.zeros(len(items), bool)
        index, weights = take(self.axes, items)
        value = varied(self.fit, self.origins, _unchanged, None).map(
            _function_at, items, (near.free + point.free) / 2, self.function
        )
        middle = (weights[:, 0] * np.take_along_axis(value, index, 1)).sum(1)
        return (middle - near.x) * (middle - point.x) > 0

    def challenge(
        self, items: np.ndarray, penalty: Penalty, held: Point, starts: np.ndarray
    ) -> tuple[np.ndarray, Point]:
        """Which of `items` another start takes higher under the same penalty, and where to.

        `starts` has shape (datasets, starts, free). A path of warm starts stays on one branch,
        and a profile is the highest of them all.
        """
        count, rows = starts.shape[1], np.arange(len(items))
        each, origins = np.repeat(rows, count), np.repeat(self.origins[items], count)
        start = warm(self.fit, origins, starts[self.origins[items]].reshape(len(each), -1))
        settings = dataclasses.replace(self.settings, max_iter=_RIVAL_STEPS)
        batch = self._batch(items[each], take(penalty, each))
        rival = Run(batch, np.arange(len(each)), settings).drive(optimise, start)
        # A collapse is no estimate, and swapped labels would describe another component.
        sound = among(rival.reason, Reason.PEAK, Reason.LEVEL) & np.isfinite(rival.objective)
        sound &= aligned(self.fit, origins, rival).reason != Reason.UNFINISHED
        scores = np.where(sound, rival.objective, -np.inf).reshape(-1, count)
        won = scores.max(1) > held.objective + margin(held.objective)
        free = rival.free.reshape(len(items), count, -1)[rows, scores.argmax(1)]
        return won, held._replace(free=free, tangent=np.zeros_like(free))


def _function_at(problem: Problem, free: Array, function: Traced) -> Array:
    return function(problem.params(free), problem.constants)


def _unchanged(problem: Problem, own: None, common: None) -> Problem:
    return problem


def margin(height: np.ndarray) -> np.ndarray:
    """How much higher one height must be than another to count as higher."""
    return 10 * default_tolerance() + 1e3 * np.finfo(height.dtype).eps * np.abs(height)
