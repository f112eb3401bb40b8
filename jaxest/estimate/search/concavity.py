"""Evidence that a maximum is the only one: the objective is concave along lines through it.

A second maximum needs a bend the other way, and a model that has one nearly always levels off or
has heavy tails along some parameter, which shows at every distance beyond it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxest._runtime.tracing import namespace
from jaxest.estimate.solution import Solution
from jaxest.optimize import thresholds as th


@np.errstate(all="ignore")
def is_concave(peak: Solution, score: Callable[[Any], Any], random: np.random.Generator) -> Any:
    """For each dataset. `score` gives the objective at points: (datasets, any, coordinates)."""
    xp, (count, size) = namespace(), peak.free.shape
    oblique = random.normal(size=(th.OBLIQUE_LINES * (size > 1), size)) / np.sqrt(size)
    axes = xp.sqrt((peak.basis**2).sum(-1))[..., None] * np.eye(size)
    lines = xp.concatenate([axes, oblique @ peak.basis.mT], 1)
    lines = lines * xp.sqrt(xp.maximum(peak.nobs, 1))[:, None, None]
    steps = np.array([*(-x for x in th.LINE_STEPS[::-1]), 0, *th.LINE_STEPS])
    points = peak.free[:, None, None] + lines[:, :, None] * steps[:, None]
    heights = score(points.reshape(count, -1, size)).reshape(points.shape[:-1])
    heights = xp.where(xp.isfinite(heights), heights, -np.inf)  # outside the support, or overflow
    before, middle, after = heights[..., :-2], heights[..., 1:-1], heights[..., 2:]
    share = np.diff(steps)[:-1] / (steps[2:] - steps[:-2])
    chord = (1 - share) * before + share * after
    slack = np.sqrt(np.finfo(heights.dtype).eps) * abs(chord)
    seen = xp.isfinite(heights[..., len(th.LINE_STEPS) - 1 : len(th.LINE_STEPS) + 2]).all((1, 2))
    return seen & ~(middle < chord - slack).any((1, 2))
