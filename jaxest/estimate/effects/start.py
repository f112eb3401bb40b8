"""Starts for a model with random effects that has none of its own.

The search runs on the pooled rows, where a pass is cheap and units can be read. What that fit
cannot see are the parameters of the effects, whose magnitudes are then scanned one at a time.
"""

import dataclasses

import jax
import numpy as np

from jaxest._runtime.batch import take
from jaxest._runtime.tracing import tracing
from jaxest.core.layout import Layout
from jaxest.estimate.driver import Problems, drive
from jaxest.estimate.evaluate import foresee_fit, objectives
from jaxest.estimate.pipeline import Run
from jaxest.estimate.search.rule import Rule, searched
from jaxest.estimate.solution import Mark, Reason, Solution, among, is_estimate, restarted

_MAGNITUDES = 1.5 * np.arange(-12, 13)
_TOLERATED = 2.0  # of log-likelihood, to start clear of the plateau where an effect has vanished


def pooled_start(run: Run) -> Solution | None:
    """A start for each item; None if the model's own will do."""
    problem, layout = run.problem, run.problem.layout
    model = layout.build(dict.fromkeys(layout.slots, 0.0), problem.constants)
    if tracing() or run.restarts > 1 or not layout.unset or model.defines("start"):
        return None
    if run.scale == 1:
        with run.batch.compiling_for(1):
            foresee_fit(problem, True)
    groups = tuple(group.pooled() for group in run.batch.groups)
    ranks = tuple(x[: len(jax.tree.leaves(groups[0]))] for x in run.batch.ranks)
    batch = dataclasses.replace(run.batch, groups=groups, ranks=ranks)
    pooled = Run(batch, run.datasets, run.settings, key=run.key, rule=Rule(offers=False))
    pooled.unset = searched(pooled.problem, 1, run.settings.max_iter, pooled.rule)
    found = pooled.solve()

    unset = np.array([name in layout.unset for name in layout.slots])[layout.owners[1]]
    judged = is_estimate(found.reason) | (found.reason == Reason.RUNS_OFF)
    seen = judged[:, None] & (found.marks[:, layout.independent] == Mark.REGULAR)
    given = pooled.map(_own_coordinates, run.numbers(), None)
    free, unseen = np.where(unset, np.where(seen, found.free, 0), given), unset & ~seen
    scanned = np.flatnonzero(unseen.any(0) & _has_magnitude(layout))
    for k in np.tile(scanned, min(len(scanned), 2)):
        points = np.repeat(free[:, None], len(_MAGNITUDES), 1)
        points[..., k] = _MAGNITUDES
        heights = drive(_heights, run.batch, run.members, points, None, scale=run.scale)
        free[:, k] = np.where(unseen[:, k], _chosen(heights), free[:, k])
    bad = among(found.reason, Reason.BAD_DATA, Reason.BAD_START)
    start = restarted(found, free)
    return start._replace(reason=np.where(bad, found.reason, start.reason))


def _own_coordinates(problem: Problems, *_: object) -> jax.Array:
    return problem.layout.unconstrain(problem.values)  # type: ignore[union-attr]


def _heights(problem: Problems, points: np.ndarray, _: None) -> np.ndarray:
    return objectives(problem, points)


def _has_magnitude(layout: Layout) -> np.ndarray:
    """The coordinates that may be a scale or its logarithm, and not a correlation, say."""
    alone = np.array([slot.constraint.elementwise for slot in layout.slots.values()])
    unbounded = np.isinf(layout.bounds[1][layout.independent])
    return unbounded & (layout.logarithmic | alone[layout.owners[1]])


def _chosen(heights: np.ndarray) -> np.ndarray:
    """The best magnitude; but if a plateau is about as good, its near edge."""
    heights = np.where(np.isfinite(heights), heights, -np.inf)
    good = heights >= heights.max(1, keepdims=True) - _TOLERATED
    lowest, highest = good.argmax(1), -1 - good[:, ::-1].argmax(1)
    place = np.where(good[:, 0], highest, np.where(good[:, -1], lowest, heights.argmax(1)))
    return np.where(good[:, 0] & good[:, -1], 0, take(_MAGNITUDES, place))
