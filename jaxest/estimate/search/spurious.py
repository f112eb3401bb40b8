"""Tell a maximum that only fits a few rows by chance, as a mixture's narrow component can.

A maximum is spurious beside a lower one if some parameter rests on a few rows, each of them holds
it far more tightly than any row does there, and without those rows' excess it is not clearly the
higher. Each of the three is a count or a ratio, so the units play no part.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.batch import Batch
from jaxest._runtime.tracing import namespace, tracing
from jaxest.core.problem import Problem
from jaxest.estimate.solution import Reason, Solution
from jaxest.optimize import thresholds as th


class _Support(NamedTuple):
    """For each coordinate, the rows that inform it."""

    rows: Any  # their effective number
    information: Any  # of a typical one
    excess: Any  # how much higher their log-likelihood is than that of as many average rows


def _support(problem: Problem, peak: tuple[Array, Array], _: None) -> _Support:
    free, step = peak

    def along(move: Array) -> _Support:
        beside = lambda sign: problem.terms(problem.params(free + sign * move))
        behind, middle, ahead = jax.vmap(beside)(jnp.arange(-1.0, 2))
        weights = problem.row_weights() if problem.form.rowwise else jnp.ones_like(middle)
        bend = jnp.where(weights > 0, jnp.maximum(2 * middle - ahead - behind, 0), 0)
        total, squares = bend @ weights, bend**2 @ weights
        above = jnp.maximum(middle - middle @ weights / weights.sum(), 0)
        return _Support(
            total**2 / squares if len(middle) > 1 else jnp.inf,  # one term says nothing of rows
            squares / total / (move @ move),
            jnp.where(bend > th.INFORMING * bend.max(), above, 0) @ weights,
        )

    return lax.map(along, jnp.diag(step))


@np.errstate(all="ignore")
def spurious(batch: Batch[Problem], members: np.ndarray, ends: Solution, width: int) -> Any:
    """Which of the `ends` are spurious. Each dataset has `width` consecutive ones."""
    xp, size = namespace(), ends.free.shape[-1]
    peak, height = (x.reshape(-1, width) for x in (ends.reason == Reason.PEAK, ends.objective))
    above = height[:, :, None] > height[:, None] + th.SAME_OPTIMUM
    above &= peak[:, :, None] & peak[:, None]
    compared = (above.any(1) | above.any(2)).ravel()
    items = np.arange(len(members)) if tracing() else np.flatnonzero(compared)
    if not len(items):
        return compared
    step = th.ROW_STEP * xp.sqrt((ends.basis[items] ** 2).sum(-1))
    with batch.compiling_for(len(items), 2 * size):
        found = batch.map(_support, members[items], (ends.free[items], step), repeated=True)
    places = np.minimum(np.searchsorted(items, np.arange(len(members))), len(items) - 1)
    rows, information, excess = (x[places].reshape(-1, width, size) for x in found)
    tighter = information[:, :, None] > th.TIGHTER * information[:, None]
    minority = th.MINORITY * ends.nobs.reshape(-1, width, 1, 1)
    # A component with more parameters can fit more rows exactly.
    few = rows[:, :, None] < xp.minimum(th.FEW_ROWS + tighter.sum(-1, keepdims=True), minority)
    by_chance = (height[..., None] - excess)[:, :, None] < height[:, None, :, None] + th.CHANCE_GAIN
    return (above & (tighter & few & by_chance).any(-1)).any(-1).ravel()
