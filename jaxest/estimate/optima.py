"""The distinct ends that a search found, and how ends rank."""

from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.tracing import namespace
from jaxest.estimate.solution import Reason, Solution, among, is_estimate
from jaxest.optimize import thresholds as th
from jaxest.optimize.certificate import rounding_of

PLACES = 7  # the fit's own climb, and the finalists
REFUSED = -1
_LAST = float(np.finfo(np.float32).min)


class Optima(NamedTuple):
    """Each field but `starts` has a place for each end, after a batch's axis.

    `starts` is how many were climbed: one where the objective is concave, zero where a sample of
    the batch spoke for this dataset, and `REFUSED` where the model's code raised an error.
    """

    free: Any
    values: Any
    objective: Any
    loglik: Any
    reason: Any
    reached: Any  # by how many starts; zero for an empty place
    starts: Any

    @staticmethod
    def of(ends: Solution, reached: Any, starts: Any) -> Optima:
        """Ends that finishing has brought together count as one."""
        xp = namespace()
        with np.errstate(invalid="ignore"):
            same = abs(ends.objective[:, :, None] - ends.objective[:, None]) < th.SAME_OPTIMUM
        same = same & (reached[:, None] > 0) | np.eye(PLACES, dtype=bool)
        home = xp.where(same, standing(ends)[:, None], -np.inf).argmax(2)
        reached = (reached[:, :, None] * (home[:, :, None] == np.arange(PLACES))).sum(1)
        fields = ends.free, ends.values, ends.objective, ends.loglik, ends.reason
        return Optima(*fields, reached, starts)

    @staticmethod
    def unsearched(own: Solution, starts: Any) -> Optima:
        fields = own.free, own.values, own.objective, own.loglik, own.reason, starts
        empty = lambda x: np.broadcast_to(x.dtype.type(), (len(x), PLACES, *x.shape[1:]))
        return Optima._make([*map(empty, fields), starts])

    def with_own(self, own: Solution) -> Optima:
        """With the fit's own end where there was no search, and NaN in the empty places."""
        xp = namespace()
        first = (self.reached.sum(-1, keepdims=True) == 0) & (np.arange(PLACES) == 0)
        empty = ~first & (self.reached == 0)

        def filled(name: str, blank: Any) -> Any:
            listed, axis = getattr(self, name), first.ndim - 1
            spread = lambda x: x.reshape(x.shape + (1,) * (listed.ndim - x.ndim))
            listed = xp.where(spread(empty), blank, listed)
            return xp.where(spread(first), xp.expand_dims(getattr(own, name), axis), listed)

        numbers = {name: filled(name, np.nan) for name in ("free", "values", "objective", "loglik")}
        reason = filled("reason", Reason.NO_VALUE)
        return self._replace(**numbers, reason=reason, reached=self.reached + first)

    def above(self, own: Solution) -> Any:
        """The place of the best maximum, if that is better than `own`; or else -1."""
        beside = own._replace(objective=own.objective[..., None], reason=own.reason[..., None])
        better = (self.reached > 0) & outranks(self, beside)
        better &= is_estimate(self.reason) | among(self.reason, Reason.RUNS_OFF, Reason.KINKED)
        return np.where(better.any(-1), np.where(better, standing(self), -np.inf).argmax(-1), -1)


def outranks(ends: Solution | Optima, own: Solution) -> Any:
    """Whether ends are clearly better than a fit's own, and not just copies of it.

    One that has not converged must be higher too, since it says less than a diagnosis does.
    """
    margin = th.SAME_OPTIMUM + th.CLEAR * rounding_of(namespace().nan_to_num(ends.objective))
    higher = ~(ends.objective <= own.objective + margin) & (own.reason != Reason.UNBOUNDED)
    return (standing(ends) > standing(own) + margin) & (is_estimate(ends.reason) | higher)


def standing(ends: Solution | Optima) -> Any:
    """The merit of each end: its height, if that can be believed.

    Many likelihoods are unbounded somewhere. A run towards that ranks below every other, whether
    it shows as such or breaks down on the way.
    """
    xp, reason = namespace(), ends.reason
    # A slow run towards it can also look like a limit at infinity, so that must gain clearly.
    merit = ends.objective - th.RIVAL * among(reason, Reason.RUNS_OFF)
    # Of ends at the same height, one with a verdict is the better.
    merit = merit + th.GAIN * is_estimate(ends.reason)
    tiers = [
        (
            among(reason, Reason.NO_VALUE, Reason.BAD_DATA, Reason.BAD_START) | xp.isnan(merit),
            -np.inf,
        ),
        (among(reason, Reason.UNBOUNDED), _LAST),
        (among(reason, Reason.BLOCKED, Reason.NO_SLOPE, Reason.STALLED), _LAST / 2),
        (among(reason, Reason.SPURIOUS), _LAST / 4),
    ]
    return xp.select(*map(list, zip(*tiers, strict=True)), merit)
