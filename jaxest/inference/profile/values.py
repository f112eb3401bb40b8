"""The height of profiles at given values, by the method of multipliers."""

import numpy as np

from jaxest._runtime.batch import put, take
from jaxest.estimate.solution import default_tolerance
from jaxest.inference.profile.penalty import Penalty, Point, Tracks

_MOST_ROUNDS = 20


def heights_at(
    tracks: Tracks, targets: np.ndarray, scale: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """The highest that any start reaches: -inf where x cannot take the value, NaN on failure."""
    items = np.arange(len(targets))
    first = Penalty(targets, 0.1 * scale)
    heights, point, penalty = _settle(tracks, items, targets, first, tracks.top)
    if not starts.shape[1]:
        return heights
    # Where the first path was stuck, its last penalty is too stiff for another to move in.
    lost = np.flatnonzero(~np.isfinite(heights))
    penalty = put(penalty, lost, take(first, lost))
    stretch = (penalty.centre - point.x) / penalty.spread
    held = np.nan_to_num(point.height - stretch**2 / 2, nan=-1e300)
    won, rival = tracks.challenge(items, penalty, point._replace(objective=held), starts)
    if won.any():
        again = _settle(tracks, items[won], *take((targets, penalty, rival), won))[0]
        heights[won] = np.fmax(heights[won], again)
    return heights


def _settle(
    tracks: Tracks, items: np.ndarray, targets: np.ndarray, penalty: Penalty, point: Point
) -> tuple[np.ndarray, Point, Penalty]:
    """Move each penalty until its point is on target. Returns the last points and penalties too."""
    heights, left, used = np.full(len(items), np.nan), np.arange(len(items)), penalty
    for number in range(_MOST_ROUNDS):
        target, near, (centre, spread) = take((targets, point, penalty), left)
        new = tracks.probe(items[left], Penalty(centre, spread), near, target)
        point, used = put((point, used), left, (new, Penalty(centre, spread)))
        miss = target - new.x
        linear = new.force * miss
        quadratic = np.where(np.isfinite(new.bend), new.bend, 1 / spread**2) * miss**2 / 2
        slack = default_tolerance() / 30 * (1 + np.abs(tracks.top.height[items[left]] - new.height))
        smooth = (np.abs(quadratic) < slack) & (np.abs(linear) < 1e4 * slack)
        arrived = smooth | (np.abs(linear) + (miss / spread) ** 2 < 3 * slack)
        stuck = (number > 0) & (np.abs(new.x - near.x) < 1e-4 * np.abs(miss))
        reached = new.height - linear - np.where(smooth & np.isfinite(new.bend), quadratic, 0)
        heights[left] = np.select(
            [~new.trusted, arrived, stuck], [np.nan, reached, -np.inf], np.nan
        )

        slow = np.abs(miss) > 0.1 * np.abs(target - near.x)
        spread = np.clip(0.1 / np.abs(new.force), spread / 30, spread / np.where(slow, 30, 1))
        force = new.force + np.where(slow, 0, np.nan_to_num(new.bend) * miss)
        penalty = put(penalty, left, Penalty(target + spread**2 * force, spread))
        if not len(left := left[new.trusted & ~arrived & ~stuck]):
            break
    return heights, point, used
