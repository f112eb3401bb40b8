"""Follow profiles outwards until they fall to a given depth, level off, or reach an edge."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from jaxest._runtime.batch import put, take
from jaxest.estimate.solution import Reason, default_tolerance
from jaxest.inference.profile.penalty import Penalty, Point, Tracks

_MOST_ROUNDS = 70
_MOST_FAILURES = 8
_MOST_RETREATS, _RETREAT = 12, 0.25  # how a step that passed a pole is shortened
_LEAP_ERROR = 1e-5
_SMOOTH_ROUNDS = 3  # a profile that takes more is far from quadratic, and may have branches


class End(IntEnum):
    """How a search ended."""

    SEARCHING = 0
    CROSSED = 1
    EDGE = 2  # the quantity can go no further
    OPEN = 3  # the profile never falls far enough
    FAILED = 4


class Scales(NamedTuple):
    """What is known of each track before the search."""

    scale: np.ndarray  # a first step
    linked: np.ndarray  # whether x is a logarithm, so that its distances have no units
    settle: np.ndarray  # the distance, in logs, beyond which a level profile is taken to stay so
    far: np.ndarray  # the distance that counts as infinite
    shy: np.ndarray  # whether the track starts on the plateau of a boundary


class _Plan(NamedTuple):
    target: np.ndarray
    penalty: Penalty
    near: Point


class Search:
    """Halley's method on the signed root deviance, inside a bracket, for all tracks at once."""

    def __init__(self, tracks: Tracks, scales: Scales, depth: float, thorough: bool) -> None:
        """`depth` is the root of twice the fall in height that is sought.

        A `thorough` search takes no short cuts, even where a profile is all but quadratic.
        """
        self.tracks, self.scales, self.depth, self.thorough = tracks, scales, depth, thorough
        size = len(tracks.origins)
        self.latest = self.inner = tracks.top
        self.outer, self.loss = np.full(size, np.inf), np.full(size, np.inf)
        self.limit, self.grip = np.full(size, np.nan), np.ones(size)
        self.stride = np.full(size, np.inf)  # the longest next step
        self.penalty = Penalty(np.zeros(size), np.ones(size))
        self.end, self.rounds, self.failures = np.zeros((3, size), int)
        self.rough = np.zeros(size, bool)

    def run(self, starts: np.ndarray) -> None:
        """Find each limit, and try the other `starts` there."""
        self._follow()
        doubted = self.thorough | self.rough | (self.rounds > _SMOOTH_ROUNDS)
        for _ in range(3 if starts.shape[1] else 0):
            items = np.flatnonzero(doubted & np.isin(self.end, [End.CROSSED, End.EDGE]))
            if not len(items):
                return
            penalty, held = take((self.penalty, self.latest), items)
            won, rival = self.tracks.challenge(items, penalty, held, starts)
            items, reached = items[won], self.limit[items[won]]
            doubted = np.isin(np.arange(len(doubted)), items)
            if len(items):
                self.end[items], self.outer[items] = End.SEARCHING, np.inf
                self._visit(items, _Plan(held.x[won], take(penalty, won), take(rival, won)))
                self._follow()
                self.limit[items] = np.maximum(self.limit[items], reached)

    def _follow(self) -> None:
        while len(items := np.flatnonzero(self.end == End.SEARCHING)):
            self._visit(items, self._plan(items))

    def _root(self, items: np.ndarray, point: Point) -> np.ndarray:
        return np.sqrt(2 * np.maximum(self.tracks.top.height[items] - point.height, 0))

    def _step(self, items: np.ndarray, point: Point) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The step to the depth, and the root's first two derivatives; infinite if it is level."""
        root, scales = self._root(items, point), take(self.scales, items)
        rate = np.where((root > 1e-2) & (point.force > 0), point.force / root, 0)
        curve = np.where(rate > 0, np.nan_to_num((point.bend - rate**2) / root), 0)
        at_top = (self.rounds[items] == 0) & ~scales.shy
        rate = np.where(at_top, 1 / scales.scale, rate)
        step = (self.depth - root) / rate
        step /= np.clip(1 + np.where(rate > 0, step * curve / (2 * rate), 0), 0.5, 3)
        return step, rate, curve

    def _plan(self, items: np.ndarray) -> _Plan:
        latest, inner, scales = take((self.latest, self.inner, self.scales), items)
        guide = _either(latest.trusted, latest, inner)
        root, (step, rate, curve) = self._root(items, guide), self._step(items, guide)
        distance = np.maximum(guide.x - self.tracks.top.x[items], scales.scale)
        stride = np.minimum(distance * np.where(root < 0.3, 9, 3), self.stride[items])
        stride = np.where(scales.linked, np.minimum(stride, np.where(root < 0.01, 5, 3)), stride)
        step = np.minimum(step, stride)
        ahead = np.clip(rate + curve * step, rate / 5, 10 * rate)
        force = np.maximum(root + (rate + ahead) / 2 * step, 0) * ahead
        target, spread = guide.x + step, np.minimum(1 / ahead, stride)

        # An outer point that the inner ones close in on was on a lower branch.
        outer = self.outer[items]
        stale = (target >= outer) & (outer - inner.x < 1e-3 * np.minimum(distance, 1 / rate))
        self.outer[items] = outer = np.where(stale, np.inf, outer)
        halve = ((target <= inner.x) | (target >= outer)) & np.isfinite(outer)
        target = np.where(halve, (inner.x + outer) / 2, target)
        spread = 0.1 * self.grip[items] * np.where(halve, (outer - inner.x) / 2, spread)
        centre = target + np.where(halve, 0, spread**2 * force)
        return _Plan(
            target, Penalty(centre, spread), _either(root < 1.5 * self.depth, guide, inner)
        )

    def _probe(self, items: np.ndarray, plan: _Plan, retreats: int = 0) -> tuple[_Plan, Point]:
        """The planned points, or nearer ones where a step would leave the connected stretch."""
        point, start = self.tracks.probe(items, plan.penalty, plan.near, plan.target), plan.near.x
        leapt = (point.x - start > (plan.target - start) / 10) & (plan.target > start)
        leapt = np.flatnonzero(leapt & self.tracks.meets_pole(items, plan.near, point))
        if not len(leapt) or retreats == _MOST_RETREATS:
            return plan, point
        nearer = lambda x: start + _RETREAT * (x - start)
        penalty = Penalty(nearer(plan.penalty.centre), _RETREAT * plan.penalty.spread)
        shorter = take(_Plan(nearer(plan.target), penalty, plan.near), leapt)
        return put((plan, point), leapt, self._probe(items[leapt], shorter, retreats + 1))

    def _visit(self, items: np.ndarray, plan: _Plan) -> None:
        """Probe, and record what the new points show."""
        plan, point = self._probe(items, plan)
        inner, scales = take((self.inner, self.scales), items)
        top, outer = take(self.tracks.top, items), self.outer[items]
        self.rounds[items] += 1
        root, (step, rate, curve) = self._root(items, point), self._step(items, point)
        trusted, regular = point.trusted, point.reason == Reason.PEAK
        inside = (root < self.depth) & (point.reason != Reason.UNBOUNDED) & np.isfinite(point.x)
        distance, aim = point.x - top.x, plan.target - plan.near.x

        exact = regular & (self.tracks.function is None) & np.isfinite(point.bend)
        close = np.maximum(np.where(exact, 1e-2, 2e-4), 3 * default_tolerance())
        crossed = trusted & (np.abs(root - self.depth) < close) & (np.abs(step) < 0.02 * distance)
        if not self.thorough:
            leap, error = _extrapolate(self.depth, root, rate, curve, distance, np.sqrt(top.bend))
            near = exact & ~self.rough[items] & ~scales.shy & ~crossed & (error < _LEAP_ERROR)
            crossed, step = crossed | near, np.where(near, leap, step)
        loss, room = inner.height - point.height, (self.depth**2 - root**2) / 2
        noise = 1e3 * np.finfo(loss.dtype).eps * (1 + np.abs(top.height))
        noise += np.where(regular, 0, 1e-7)  # a diagnosis stops just short of a supremum
        fading = (loss < 1e-3 * room) & (loss <= np.maximum(self.loss[items], 0) + noise)
        moved = np.abs(point.x - plan.near.x)
        stuck = trusted & inside & fading & (moved < 1e-4 * aim) & (self.rounds[items] > 1)
        level = fading & (point.x - inner.x > aim / 2) & ((root > 1e-2) | ~scales.shy)
        span = np.where(scales.linked, distance, np.log1p(distance / scales.scale))
        endless = inside & ((level & (span > scales.settle)) | (span > scales.far))
        self.failures[items] += ~trusted & ~(inside & (point.x - inner.x > aim / 2))
        failed = (self.failures[items] > _MOST_FAILURES) | (self.rounds[items] >= _MOST_ROUNDS)
        ends = [crossed, stuck, endless, failed]
        self.end[items] = np.select(ends, [End.CROSSED, End.EDGE, End.OPEN, End.FAILED])
        self.limit[items] = np.select(ends[:3], [point.x + step, point.x, np.inf], np.nan)

        beyond = np.where(trusted, point.x, plan.target)
        outer = np.where(~inside & (beyond > inner.x), np.minimum(outer, beyond), outer)
        self.outer[items] = np.where(inside & (point.x >= outer), np.inf, outer)
        missed = np.abs(point.x - plan.target) > 0.3 * np.abs(aim)
        self.grip[items] = np.maximum(self.grip[items] * np.where(missed, 0.2, 1), 1e-2)
        self.stride[items] = np.where(inside & (moved < 1e-2 * aim), aim / 100, np.inf)
        self.loss[items] = np.where(inside, loss, self.loss[items])
        self.rough[items] |= ~regular
        self.inner = put(self.inner, items, _either(inside & (point.x >= inner.x), point, inner))
        self.latest, self.penalty = put((self.latest, self.penalty), items, (point, plan.penalty))


def _extrapolate(
    depth: float,
    root: np.ndarray,
    rate: np.ndarray,
    curve: np.ndarray,
    distance: np.ndarray,
    first_rate: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The step to `depth` along a cubic, and a bound on its error in standard errors.

    The root's value and slope at the estimate each give its third derivative. The cubic uses one,
    and the bound is the whole cubic term of the larger.
    """
    by_value = 6 * (root - rate * distance + curve * distance**2 / 2) / distance**3
    by_slope = 2 * (first_rate - rate + curve * distance) / distance**2
    step = (depth - root) / rate
    for _ in range(4):
        step = (depth - root) / (rate + step * (curve / 2 + step * by_value / 6))
    error = np.maximum(np.abs(by_value), np.abs(by_slope)) * np.abs(step) ** 3 / 6
    return step, np.where(np.abs(step) < 0.1 * distance, error, np.inf)


def _either(condition: np.ndarray, yes: Point, no: Point) -> Point:
    if condition.all():
        return yes
    return Point(*(np.where(condition, a.T, b.T).T for a, b in zip(yes, no, strict=True)))
