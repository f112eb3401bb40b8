"""Evidence that a maximum is the only one: the objective is concave around it.

A second maximum needs a bend the other way. A model that has one nearly always levels off or has
heavy tails along some parameter, and otherwise has a Hessian that is indefinite somewhere.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxest._runtime.tracing import namespace
from jaxest.estimate.solution import Solution
from jaxest.optimize import thresholds as th


def _one_row(peak: Solution) -> Any:
    """A root of the covariance that a single row would give."""
    xp = namespace()
    return peak.basis * xp.sqrt(xp.maximum(peak.nobs, 1))[:, None, None]


@np.errstate(all="ignore")
def along_axes(peak: Solution, score: Callable[[Any], Any]) -> Any:
    """For each dataset. `score` gives the objective at points: (datasets, any, coordinates)."""
    xp, (count, size), near = namespace(), peak.free.shape, len(th.LINE_STEPS)
    axes = xp.sqrt((_one_row(peak) ** 2).sum(-1))[..., None] * np.eye(size)
    steps = np.array([*(-x for x in th.LINE_STEPS[::-1]), 0, *th.LINE_STEPS])
    points = peak.free[:, None, None] + axes[:, :, None] * steps[:, None]
    heights = score(points.reshape(count, -1, size).astype(peak.free.dtype))
    # What is not finite is outside the support, or has overflowed.
    heights = xp.where(xp.isfinite(heights), heights, -np.inf).reshape(points.shape[:-1])
    before, middle, after = heights[..., :-2], heights[..., 1:-1], heights[..., 2:]
    share = np.diff(steps)[:-1] / (steps[2:] - steps[:-2])
    chord = (1 - share) * before + share * after
    fall = abs(heights[..., near, None] - chord)
    slack = th.SAG * fall + np.sqrt(np.finfo(heights.dtype).eps) * abs(chord)
    seen = xp.isfinite(heights[..., near - 1 : near + 2]).all((1, 2))
    return seen & ~(middle < chord - slack).any((1, 2))


@np.errstate(all="ignore")
def off_axes(peak: Solution, curvatures: Callable[[Any], Any]) -> Any:
    """For each dataset. `curvatures` gives them along the peak's basis, at such points."""
    xp, size = namespace(), peak.free.shape[1]
    moves = np.random.default_rng(0).choice([-1.0, 1.0], (len(th.HESSIAN_STEPS), size))
    points = peak.free[:, None] + (moves * np.c_[list(th.HESSIAN_STEPS)]) @ _one_row(peak).mT
    found = curvatures(points.astype(peak.free.dtype))
    finite = xp.isfinite(found).all((2, 3))
    bends = xp.linalg.eigvalsh(xp.where(finite[..., None, None], found, 0))
    slack = np.sqrt(np.finfo(bends.dtype).eps) * abs(bends).max(2)
    return finite[:, 0] & (bends.min(2) >= -slack).all(1)
