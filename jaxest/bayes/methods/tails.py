"""The mass of a posterior along one coordinate, with the others integrated out.

The density alone cannot tell whether a posterior is proper: in the neck of a funnel it grows
without end while the mass vanishes. So this follows the mass of thin slabs, by Laplace's method.
"""

from typing import NamedTuple

import numpy as np

from jaxest._runtime.batch import Batch
from jaxest.bayes.methods.modes import climb
from jaxest.bayes.target import smooth_range, unbox
from jaxest.core.links import link
from jaxest.core.problem import Problem
from jaxest.optimize.newton.state import Outcome

NEGLIGIBLE = 30.0  # a fall in a log density beyond which nothing counts
LEAST_FALL = 1e-5  # of the log mass over the last stride; any less may be rounding
_STRIDES = 2 * 1.25 ** np.arange(16)  # which add up to nearly the range of a float
_SLAB = 1e-6  # half the thickness
_RESOLUTION = 1e-10  # the least width of a slab's mass, relative to its position
_SPARE = 10.0  # how much further than a slab a single point can go before the digits run out


class _Slab(NamedTuple):
    point: np.ndarray  # its mode
    basis: np.ndarray  # a root of its covariance, with a unit width along the held axes
    height: np.ndarray
    mass: np.ndarray  # NaN where it cannot be told
    room: np.ndarray  # by how much the log of its least width exceeds the resolution


class Tails(NamedTuple):
    """For each dataset, the heaviest slab and what lies beyond the last: (datasets, axes, 2)."""

    centre: np.ndarray
    basis: np.ndarray
    height: np.ndarray
    gain: np.ndarray  # in the log mass, over the slab at the start
    level: np.ndarray  # whether the mass had stopped falling where the digits ran out
    beyond: np.ndarray  # if it had not, about what share of it lies further out
    edge: np.ndarray  # where the density can be continued to that share; else infinite


def _slab(
    problems: Batch[Problem], members: np.ndarray, point: np.ndarray, held: np.ndarray,
    box: np.ndarray,
) -> _Slab:  # fmt: skip
    """The slabs through `point` that are thin along the axes `held`, which are not boxed."""
    thin = np.where(held[..., None], point[..., None] + [-_SLAB, _SLAB], box)
    found = climb(problems, members, np.where(held, 0, point)[:, None], thin, 60)
    mode, height, basis, outcome = (x[:, 0] for x in found)
    height = height - held.sum(1) * np.log(_SLAB / 2)
    peak = outcome == Outcome.PEAK
    basis = np.where(peak[:, None, None], basis, np.eye(point.shape[1]))
    # The walls of the slab give each held coordinate a logistic density, of curvature one half.
    basis = np.where(held[..., None], basis / np.sqrt(2), basis)
    widths = 1 / np.linalg.norm(np.linalg.inv(basis), axis=-2)
    room = np.log(widths / np.abs(mode) / _RESOLUTION).min(1)
    mass = np.where(peak & (room > 0), height + np.linalg.slogdet(basis)[1], np.nan)
    mass = np.where(height > -np.inf, mass, -np.inf)
    return _Slab(np.where(held, point, mode), basis, height, mass, room)


def follow_tails(
    problems: Batch[Problem], members: np.ndarray, start: np.ndarray, held: np.ndarray,
    box: np.ndarray,
) -> Tails:  # fmt: skip
    """Walk both ways along each axis that is `held`, until the mass or the digits give out."""
    walls = np.where(held[..., None], box, [-np.inf, np.inf])
    best = _slab(problems, members, unbox(start, walls, np)[0], held, box)
    first, limits = best.mass.copy(), smooth_range(problems.groups[0].layout)
    level, beyond = np.zeros(box.shape, bool), np.zeros(box.shape)
    edge = np.broadcast_to([-np.inf, np.inf], box.shape).copy()

    def walk(rows: np.ndarray, axis: int, side: int) -> None:
        last, sign = _Slab(*(x[rows] for x in best)), 2 * side - 1
        fall, drop, length = np.full((3, len(rows)), np.nan)  # over the last stride
        going = np.arange(len(rows))
        for stride in _STRIDES:
            point = last.point[going]
            point[:, axis] += sign * stride
            within = sign * point[:, axis] <= sign * limits[axis, side]
            if not len(going := going[within]):
                break
            own = rows[going]
            new = _slab(problems, members[own], point[within], held[own], box[own])
            heavier = new.mass > np.nan_to_num(best.mass[own], nan=-np.inf, neginf=-np.inf)
            known = ~np.isnan(new.mass)
            at = going[known]
            fall[at] = last.mass[at] - new.mass[known]
            drop[at], length[at] = last.height[at] - new.height[known], stride
            for kept, latest, part in zip(best, last, new, strict=True):
                kept[own[heavier]], latest[at] = part[heavier], part[known]
            going = going[known & (new.mass > best.mass[own] - NEGLIGIBLE)]
        depth = best.mass[rows] - last.mass
        unfinished = (depth < NEGLIGIBLE) & ~np.isfinite(walls[rows, axis, side])
        left = np.minimum(sign * (limits[axis, side] - last.point[:, axis]), _STRIDES.sum())
        # A walk can also end at a slab without a regular mode, and a rise until then shows nothing.
        spent = np.minimum(left, last.room) < 2 * length
        level[rows, axis, side] = unfinished & (fall <= LEAST_FALL) & (spent | (fall > -LEAST_FALL))
        slow, slope = unfinished & (fall > LEAST_FALL), fall / length
        odds = np.exp(depth + slope * np.where(spent, _SPARE, left)) * slope
        beyond[rows, axis, side] = np.where(slow, 1 / (1 + odds), 0)
        # Only where the others keep their widths does the density say all about the mass.
        plain = slow & spent & (np.abs(drop - fall) < LEAST_FALL + 1e-2 * fall)
        edge[rows[plain], axis, side] = last.point[plain, axis]

    # A second round starts from the heaviest slab, and so takes short strides where that is.
    wanted = held
    for _ in range(2):
        before = best.point.copy()
        for axis in np.flatnonzero(wanted.any(0)).tolist():
            for side in (0, 1):
                walk(np.flatnonzero(wanted[:, axis]), axis, side)
        moved = (held & (np.abs(best.point - before) > _STRIDES[:2].sum())).any(1)
        wanted = held & (moved & ~level.any((1, 2)))[:, None]
    centre = link(best.point, walls[..., 0], walls[..., 1])
    height = best.height + unbox(centre, walls, np)[1]
    return Tails(centre, best.basis, height, best.mass - first, level, beyond, edge)
