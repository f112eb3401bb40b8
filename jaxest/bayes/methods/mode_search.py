"""The lie of a posterior: its modes, its widths, the edges of its support, and its tails."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from jaxest._runtime.batch import Batch, take
from jaxest.bayes.answer import Finding, generator
from jaxest.bayes.methods.funnels import scales
from jaxest.bayes.methods.modes import Modes, climb, expansion, first_climbs
from jaxest.bayes.methods.starts import other_modes
from jaxest.bayes.methods.tails import LEAST_FALL, NEGLIGIBLE, follow_tails
from jaxest.bayes.target import POINTS, evaluate, float_range, unbox
from jaxest.core.links import link
from jaxest.core.problem import Problem
from jaxest.estimate.solution import Reason
from jaxest.optimize.newton.state import Outcome

# How far the log mass per decade has fallen where floats end, in a tail that is in doubt; and in
# one that is followed further, which is possible along a logarithm.
_DOUBTFUL, _WORTH_FOLLOWING = 6.0, 15.0
_DISPLACING = 4.0  # the strength of a scale that puts the mass two widths from the mode
FEW_PARAMETERS = 3  # up to which quadrature is the default, and follows a funnel by itself
_CONFLICT = 12.0  # how much higher the log-likelihood may be where the prior is zero
_SIDES = np.array([-1.0, 1.0])
# Distances at which to look: in standard deviations from a peak, and of every size elsewhere.
_FROM_PEAK = np.concatenate(
    [8.0 ** np.arange(-3, 0), 1.6 ** np.arange(21), 1e5 * 30.0 ** np.arange(8)]
)
_FROM_ELSEWHERE = 8.0 ** np.arange(-15, 17)


class ModeSearch(NamedTuple):
    """For each dataset. Points are in the coordinates that `box` leaves unconstrained."""

    box: np.ndarray
    centre: np.ndarray
    basis: np.ndarray  # a root of the local covariance
    peaked: np.ndarray  # whether the centre is a regular mode and the basis its curvature's
    modes: np.ndarray  # (datasets, modes, coordinates), the most massive first
    heights: np.ndarray
    importance: np.ndarray  # each mode's mass times its squared distance; zero for a repeat
    finding: np.ndarray
    culprit: np.ndarray  # a coordinate along which the density does not fall, or -1
    conflict: np.ndarray  # a coordinate whose prior is zero where the data point, or -1
    origin: np.ndarray  # the flat values at the start
    beyond: Any = None  # about what share of a proper posterior lies beyond the floats
    edge: Any = None  # like `box`: where the density is continued from, to reach that share


class _Ladder(NamedTuple):
    """The density on both sides of a centre along each axis: (datasets, axes, 2, rungs)."""

    distance: np.ndarray
    fall: np.ndarray
    gain: np.ndarray  # in the log-likelihood

    def widths(self) -> np.ndarray:
        """How far the density keeps up on each side, like a standard deviation."""
        rung = np.argmax((self.fall > 0.5) | (self.distance == self.distance[..., -1:]), -1)
        distance, fall = (_at(x, rung) for x in (self.distance, self.fall))
        return distance / np.clip(np.sqrt(2 * np.maximum(fall, 0)), 1, 8)


def _at(x: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.take_along_axis(x, index[..., None], -1)[..., 0]


def _best(found: Modes) -> Modes:
    """A regular peak beats a climb that ran away: a funnel's neck is high but holds no mass."""
    ran = np.isin(found.outcome, (Outcome.RUNAWAY, Outcome.EXHAUSTED))
    score = np.where(ran, -1e300, found.height + 1e-3 * (found.outcome == Outcome.PEAK))
    rows, best = np.arange(len(score)), np.where(found.height > -np.inf, score, -np.inf).argmax(1)
    return take(found, (rows, best))


def _conditional_sd(basis: np.ndarray) -> np.ndarray:
    return 1 / np.linalg.norm(np.linalg.inv(basis), axis=-2)


def _regular(summit: Modes) -> np.ndarray:
    """The basis at a peak, and the identity elsewhere."""
    peak = (summit.outcome == Outcome.PEAK)[..., None, None]
    return np.where(peak, summit.basis, np.eye(summit.point.shape[-1]))


def _ladder(problems: Batch[Problem], members: np.ndarray, top: Modes, box: np.ndarray) -> _Ladder:
    count, size = top.point.shape
    distance = np.where(
        (top.outcome == Outcome.PEAK)[:, None, None],
        _conditional_sd(_regular(top))[..., None] * _FROM_PEAK,
        (1 + np.abs(top.point))[..., None] * _FROM_ELSEWHERE,
    )
    room = (float_range(problems.groups[0].layout, box) - top.point[..., None]) * _SIDES
    distance = np.minimum(distance[:, :, None], np.maximum(room, 1e-3)[..., None])
    height, loglik = np.empty((2, *distance.shape))
    # A few axes at a time, as the points of all would take memory of the size's square.
    for axes in np.array_split(np.arange(size), min(1 + count * size**2 // 65536, size)):
        steps = (distance[:, axes] * _SIDES[:, None])[..., None] * np.eye(size)[axes, None, None]
        found = evaluate(
            problems, members, top.point[:, None] + steps.reshape(count, -1, size), box
        )
        height[:, axes], loglik[:, axes] = (x.reshape(steps.shape[:-1]) for x in found[:2])
    nearest = np.where(height[..., 0] > -np.inf, loglik[..., 0], -np.inf).max((1, 2))
    fall = top.height[:, None, None, None] - height
    return _Ladder(distance, fall, loglik - nearest[:, None, None, None])


def _walls(
    problems: Batch[Problem], members: np.ndarray, top: Modes, box: np.ndarray, ladder: _Ladder
) -> np.ndarray:
    """`box`, with the edges of the support added that are near and square to an axis."""
    inside = np.isfinite(ladder.fall)
    rung = inside.shape[-1] - np.argmax(inside[..., ::-1], -1)  # the first of those beyond
    rung = np.where(inside.any(-1), rung, 0)
    last = np.maximum(rung - 1, 0)
    near = np.where(rung > 0, _at(ladder.distance, last), 0)
    sd = np.linalg.norm(_regular(top), axis=-1) * (top.outcome == Outcome.PEAK)[:, None]
    matters = (_at(ladder.fall, last) < NEGLIGIBLE) | (near <= 8 * sd[..., None])
    # A prior's edge can cut a heavy tail that no line through the mode shows.
    of_prior = np.isfinite(_at(ladder.gain, np.minimum(rung, inside.shape[-1] - 1)))
    matters |= of_prior & (near <= 300 * sd[..., None])
    row, axis, side = np.nonzero(~inside[..., -1] & matters & ~np.isfinite(box))
    if not len(row):
        return box
    centre, along = top.point[row], np.eye(top.point.shape[1], dtype=bool)[axis, None]
    good = centre[along[:, 0]] + _SIDES[side] * near[row, axis, side]
    bad = (
        centre[along[:, 0]] + _SIDES[side] * ladder.distance[row, axis, side, rung[row, axis, side]]
    )
    height = lambda line, others: (
        evaluate(problems, members[row], np.where(along, line[..., None], others), box[row]).height
    )
    for _ in range(10):
        line = np.linspace(good, bad, POINTS + 1, axis=1)
        first = np.argmax(np.isinf(height(line[:, 1:], centre[:, None])), 1)
        good, bad = _at(line, first), _at(line, first + 1)
    # An oblique edge leaves mass beyond this point where the other coordinates differ.
    widths, rng = ladder.widths().max(-1)[row], np.random.default_rng(0)
    spread = np.geomspace(1e-2, 30, 2 * POINTS)[:, None]
    others = centre[:, None] + widths[:, None] * spread * rng.normal(size=(2 * POINTS, len(sd.T)))
    beyond = height((bad + _SIDES[side] * 1e-7 * widths[along[:, 0]])[:, None], others)
    square = beyond.max(1) < top.height[row] - NEGLIGIBLE
    wall = unbox(np.where(along[:, 0], good[:, None], centre), box[row], np)[0][along[:, 0]]
    box = box.copy()
    box[row[square], axis[square], side[square]] = wall[square]
    return box


def _reboxed(top: Modes, widths: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The summit's coordinates in a new box, moved a little way off its walls."""
    free = unbox(top.point, old, np)[0]
    lower, upper = new[..., 0], new[..., 1]
    margin = np.minimum(np.abs(unbox(top.point + widths, old, np)[0] - free), (upper - lower) / 2)
    return link(np.clip(free, lower + margin / 2, upper - margin / 2), lower, upper)


def _far_starts(
    top: Modes, basis: np.ndarray, ladder: _Ladder, tries: int, key: np.ndarray
) -> np.ndarray:
    """Where other modes may be: at bumps along the axes, in mirror images, or anywhere."""
    count, size = top.point.shape
    rng, order = generator(key, 0), np.arange(tries)[:, None]
    noise = ndtri(rng.uniform(0.02, 0.98, (tries, size))) * np.geomspace(3, 30, tries)[:, None]
    flipped = (order == 0) | (np.arange(size) == (order // 2 - 1) % size)
    mirrored = np.where(flipped, -top.point[:, None], top.point[:, None])
    scattered = top.point[:, None] + noise @ basis.mT
    starts = np.where((order % 2 == 0) & (order // 2 <= size - (size == 1)), mirrored, scattered)
    fall = ladder.fall
    bump = (fall[..., 1:-1] < fall[..., :-2] - 1e-2) & (fall[..., 1:-1] <= fall[..., 2:])
    depth = np.where(bump, fall[..., 1:-1], np.inf).reshape(count, -1)
    best = np.argsort(depth, 1)[:, : tries // 2]
    axis, side, rung = np.unravel_index(best, bump.shape[1:])
    step = _SIDES[side] * ladder.distance[np.arange(count)[:, None], axis, side, rung + 1]
    bumps = top.point[:, None] + step[..., None] * np.eye(size)[axis]
    found = np.isfinite(np.take_along_axis(depth, best, 1))[..., None]
    starts[:, ::-1][:, : tries // 2] = np.where(found, bumps, starts[:, ::-1][:, : tries // 2])
    return starts


def _ranked(found: Modes, top: Modes, basis: np.ndarray) -> tuple[Any, Any, Any]:
    """The distinct modes by mass, with their heights and how much each matters to a variance."""
    peak = found.outcome == Outcome.PEAK
    volume = np.where(
        peak, np.linalg.slogdet(_regular(found))[1], np.linalg.slogdet(basis)[1][:, None]
    )
    counted = peak | (found.outcome == Outcome.KINKED)
    mass = np.where(counted, found.height + volume, -np.inf)
    white = (found.point - top.point[:, None]) @ np.linalg.inv(basis).mT
    distance = np.sum(white**2, -1)
    order = np.argsort(np.where(distance == 0, -np.inf, -mass), 1, kind="stable")
    rows = np.arange(len(order))[:, None]
    white, mass, distance = white[rows, order], mass[rows, order], distance[rows, order]
    close = np.sum((white[:, :, None] - white[:, None]) ** 2, -1) < 1
    own = top.height + np.linalg.slogdet(basis)[1]
    importance = np.exp(np.minimum(mass - own[:, None], 50)) * (1 + distance)
    importance = np.where(np.tril(close, -1).any(-1), 0, np.nan_to_num(importance))
    importance[:, 0] = 1
    order = order[rows, (again := np.argsort(importance == 0, 1, kind="stable"))]
    return found.point[rows, order], found.height[rows, order], importance[rows, again]


def _far_mass(ladder: _Ladder) -> tuple[np.ndarray, np.ndarray]:
    """How far the log mass per decade of distance has fallen by the last rung, and over it."""
    mass = np.log(ladder.distance) - ladder.fall
    return mass.max((-1, -2))[..., None] - mass[..., -1], mass[..., -2] - mass[..., -1]


def _ridge(
    problems: Batch[Problem], members: np.ndarray, top: Modes, basis: np.ndarray, box: np.ndarray
) -> np.ndarray:
    """The axes that take part in a direction along which the density stays level."""
    bend = expansion(problems, members, box, top.point, basis).curvature
    flat = np.linalg.eigh(np.nan_to_num(bend))[1][..., 0]
    steps = 1e5 * _SIDES[:, None] * (basis @ flat[..., None]).mT
    height = evaluate(problems, members, top.point[:, None] + steps, box).height
    return (height.max(1) > top.height - 1)[:, None] & (
        np.abs(flat) == np.abs(flat).max(1)[:, None]
    )


def _necks(logarithmic: np.ndarray, found: Modes, start: np.ndarray) -> np.ndarray:
    """The logarithms along which a climb ran away."""
    travel = np.nan_to_num(np.abs(found.point - start[:, None])) * logarithmic
    ran = (found.outcome == Outcome.RUNAWAY)[..., None]
    return (ran & (travel > 0) & (travel == travel.max(-1, keepdims=True))).any(1)


def _grounded(
    problems: Batch[Problem], members: np.ndarray, top: Modes, start: np.ndarray, box: np.ndarray
) -> Modes:
    """A hierarchical model's density has no top, so that its search begins where the climb did."""
    ran = np.flatnonzero(np.isin(top.outcome, (Outcome.RUNAWAY, Outcome.EXHAUSTED)))
    if len(ran):
        top.point[ran] = start[ran]
        top.height[ran] = evaluate(problems, members[ran], start[ran, None], box[ran]).height[:, 0]
    return top


def _frame(top: Modes, ladder: _Ladder) -> tuple[np.ndarray, np.ndarray]:
    """A basis, and whether it is the curvature's. Between kinks the curvature misleads."""
    widths, basis = ladder.widths(), _regular(top)
    ratio = widths / _conditional_sd(basis)[..., None]
    agrees = (ratio.max(-1) > 1 / 4) & (ratio.min(-1) < 4)
    peaked = (top.outcome == Outcome.PEAK) & agrees.all(1)
    plain = np.nan_to_num(widths.max(-1), nan=1)[..., None] * np.eye(basis.shape[-1])
    return np.where(peaked[:, None, None], basis, plain), peaked


def _store(old: tuple, rows: np.ndarray, new: tuple) -> None:
    for whole, part in zip(old, new, strict=True):
        whole[rows] = part


def survey(
    problems: Batch[Problem], members: np.ndarray, key: np.ndarray, restarts: int
) -> tuple[Batch[Problem], ModeSearch]:
    """The problems as they must be differentiated, and what a search of each has found."""
    problems, begun, found = first_climbs(problems, members, key)
    top = _best(found)
    count, size = top.point.shape
    box = np.tile([-np.inf, np.inf], (count, size, 1))
    logarithmic = problems.groups[0].layout.logarithmic
    necks = _necks(logarithmic, found, start := np.asarray(begun.free))
    top = _grounded(problems, members, top, start, box)
    ladder = _ladder(problems, members, top, box)

    def move(rows: np.ndarray, new: Modes) -> None:
        _store(top, rows, new)
        _store(ladder, rows, _ladder(problems, members[rows], new, box[rows]))

    usable = (top.height > -1e100) & (begun.reason == Reason.UNFINISHED)
    excluded = np.isinf(ladder.fall) & (ladder.gain > _CONFLICT)
    rows = np.flatnonzero(usable)
    # A likelihood that is level until it overflows has no wall there.
    overflows = np.isinf(ladder.fall[..., -1]) & ~np.isfinite(ladder.gain[..., -1])
    level = (top.outcome == Outcome.LEVEL)[:, None] & (overflows.sum(-1) == 1)
    for _ in range(3):
        old, last = box[rows], take(ladder, rows)
        box[rows] = _walls(problems, members[rows], take(top, rows), old, last)
        widths = np.minimum(last.widths().max(-1), np.where(logarithmic, 1, np.inf))
        starts = _reboxed(take(top, rows), widths, old, box[rows])
        rows, starts = (x[(box[rows] != old).any((1, 2))] for x in (rows, starts))
        if not len(rows):
            break
        again = climb(problems, members[rows], starts[:, None], box[rows], 300)
        _store(found, rows, again)
        move(rows, _grounded(problems, members[rows], _best(again), starts, box[rows]))
    endless = level & (np.isfinite(box) == overflows).all(-1)

    basis, peaked = _frame(top, ladder)
    if restarts:
        starts = _far_starts(top, basis, ladder, restarts, key)
        far = climb(problems, members, starts, box, 60)
        found = Modes(*(np.hstack(pair) for pair in zip(found, far, strict=True)))
        found = other_modes(problems, members, found, np.asarray(begun.values), box, key)
        best = _best(found)
        rows = np.flatnonzero((best.height > top.height + 1e-2) & (best.outcome == Outcome.PEAK))
        if len(rows):
            move(rows, take(best, rows))
            basis, peaked = _frame(top, ladder)

    # Along a scale or a slow tail the density misleads, and the mass decides.
    fallen, falling = _far_mass(ladder)
    held = necks | (logarithmic & (fallen < _WORTH_FOLLOWING).any(-1))
    if len(rows := np.flatnonzero(usable & (~peaked | (size > FEW_PARAMETERS)))):
        own = members[rows], top.point[rows], ladder.widths().min(-1)[rows], box[rows]
        held[rows] |= scales(problems, *own, _DISPLACING)
    doubtful = (fallen < _DOUBTFUL) & ~held[..., None]
    endless |= (doubtful & ~(falling > LEAST_FALL)).any(-1)
    beyond, edge = doubtful.any((1, 2)) * 1.0, np.tile([-np.inf, np.inf], (count, size, 1))
    if len(rows := np.flatnonzero(usable & held.any(1))):
        tails = follow_tails(problems, members[rows], top.point[rows], held[rows], box[rows])
        # Where no slab had a regular mode, the density is all that there is to go by.
        blind = np.isnan(tails.gain)[:, None, None] & (fallen[rows] < _DOUBTFUL)
        endless[rows] |= (tails.level | (blind & (np.abs(falling[rows]) <= LEAST_FALL))).any(-1)
        beyond[rows], edge[rows] = np.maximum(beyond[rows], tails.beyond.max((1, 2))), tails.edge
        slow = np.isfinite(tails.edge).any((1, 2))
        better = (tails.gain > 1) | ((slow | ~peaked[rows]) & (tails.gain >= 0))
        rows, tails = take((rows, tails), better)
        top.point[rows], top.height[rows] = tails.centre, tails.height
        basis[rows], peaked[rows] = tails.basis, False
    found = Modes(*(np.hstack([x[:, None], y]) for x, y in zip(top, found, strict=True)))

    rows = np.flatnonzero(usable & (top.outcome == Outcome.LEVEL) & ~endless.any(1))
    if len(rows):
        endless[rows] = _ridge(problems, members[rows], take(top, rows), basis[rows], box[rows])
    finding = np.select(
        [
            begun.reason == Reason.BAD_DATA,
            begun.reason == Reason.BAD_START,
            ~usable,
            endless.any(1),
        ],
        [Finding.BAD_DATA, Finding.BAD_START, Finding.NO_DENSITY, Finding.IMPROPER],
        Finding.PASSED,
    )
    first = lambda flags: np.where(flags.any(1), flags.argmax(1), -1)
    return problems, ModeSearch(
        box, top.point, basis, peaked, *_ranked(found, top, basis), finding,
        first(endless), first(excluded.any((2, 3))), np.asarray(begun.values), beyond, edge,
    )  # fmt: skip
