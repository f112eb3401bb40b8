"""What a fit with robust errors keeps to say how far each of them can be trusted."""

from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.tracing import namespace
from jaxest.estimate.solution import default_tolerance

_NUMBERS_AT_ONCE = 1 << 22

WITHHELD = (
    "the sandwich is singular there. Such an estimate rests on one cluster or row alone, as with "
    "a dummy for each, or its scores cancel exactly."
)


class Leverage(NamedTuple):
    """Each unit's share of the information, as eigenvalues and axes. A unit is a cluster or row."""

    shares: Any  # (units, free)
    axes: Any  # (units, free, free)
    gains: Any  # what the correction multiplies a score by, along each axis
    counts: Any  # how often each unit occurs

    def satterthwaite(self, influence: Any) -> Any:
        """Bell and McCaffrey's degrees of freedom, for each row of `influence`."""
        xp = namespace()
        shares, gains = self.shares[..., None, :], self.gains[..., None, :]
        along = influence[..., None, :, :] @ self.axes * gains
        # The units' terms have covariance diag(own) - shared @ shared.T under the model.
        own = (shares * along**2).sum(-1)
        shared = (shares * along) @ xp.swapaxes(self.axes, -1, -2)
        counts, lost = self.counts[..., None], (shared**2).sum(-1)
        shared = xp.swapaxes(shared * xp.sqrt(counts)[..., None], -2, -3)
        gram = xp.swapaxes(shared, -1, -2) @ shared
        squares = (counts * own * (own - 2 * lost)).sum(-2) + (gram**2).sum((-1, -2))
        return (counts * (own - lost)).sum(-2) ** 2 / squares


class Sandwich(NamedTuple):
    """Matrices are in coordinates in which the information is the identity."""

    factor: Any  # a root of the covariance that the likelihood gives
    root: Any  # of the scores' covariance
    lone: Any  # projects onto the directions that a single unit determines
    noise: Any  # the size of the rows' scores, beside which a sum of them may have cancelled
    df: Any  # of the t limits where there is no `leverage`; None for normal limits
    leverage: Leverage | None = None
    clusters: Any = None  # the number of each stored row's, or each term's

    def withholds(self, influence: Any) -> Any:
        """Which quantities have no error. A row of `influence` is a gradient times `factor`."""
        size = lambda x: namespace().linalg.norm(x, axis=-1)
        least = default_tolerance() * size(influence)
        cancelled = size(influence @ self.root) < least * self.noise[..., None]
        return cancelled | (size(influence @ self.lone) > least)

    def degrees_of_freedom(self, influence: Any) -> Any:
        """Those of the t limits of each quantity; None for normal limits."""
        xp, count = namespace(), influence.shape[-2]
        if self.leverage is None:
            return None if self.df is None else self.df[..., None] + xp.zeros(influence.shape[:-1])
        step = max(_NUMBERS_AT_ONCE // max(self.leverage.shares.size, 1), 1)
        with np.errstate(all="ignore"):
            parts = [influence[..., k : k + step, :] for k in range(0, count, step)]
            df = xp.concatenate(list(map(self.leverage.satterthwaite, parts)), -1)
        return xp.where(df > 0, df, np.inf)  # a constant has no variance to estimate
