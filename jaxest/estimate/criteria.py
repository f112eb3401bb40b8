"""What information criteria and likelihood ratios count: parameters, and observations."""

from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.mesh import on_host
from jaxest._runtime.tracing import namespace, tracing
from jaxest.core.problem import Problem

# Elements on a ridge owe nearly all their variance to it, so their correlation matrix has an
# eigenvalue of about one or more for each flat direction, and the others vanish.
_RIDGE_EIGENVALUE = 0.05


def flat_directions(factor: Any, flat: Any) -> Any:
    """The dimension of the ridge along which the `flat` elements move, from a covariance's root."""
    xp = namespace()
    with np.errstate(all="ignore"):
        unit = factor / xp.linalg.norm(factor, axis=-1, keepdims=True)
    unit = xp.where(flat[..., None] & xp.isfinite(unit), unit, 0)
    return (xp.linalg.eigvalsh(xp.swapaxes(unit, -1, -2) @ unit) > _RIDGE_EIGENVALUE).sum(-1)


def weight_unit(problem: Problem, sampling_weights: bool) -> Any:
    """The weight that is worth one observation, for each dataset of a stacked problem.

    Whole numbers are frequencies unless they are marked as `sampling_weights`. Other weights have
    no unit of their own, and get the one in which they sum to Kish's effective sample size.
    """
    if problem.weights is None:
        return np.float64(1)
    xp, weights = namespace(), problem.weights if tracing() else on_host(problem.weights)
    if problem.length is not None:
        weights = xp.where(
            np.arange(problem.rows) < xp.asarray(problem.length)[..., None], weights, 0
        )
    with np.errstate(all="ignore"):
        unit = (weights**2).sum(-1) / weights.sum(-1)
    return xp.where((weights % 1 != 0).any(-1) | sampling_weights, unit, 1)


class Criteria(NamedTuple):
    """A log-likelihood and a sample size in units of one observation, and a parameter count."""

    loglik: Any
    nobs: Any
    parameters: Any

    @property
    def aic(self) -> Any:
        return 2 * self.parameters - 2 * self.loglik

    @property
    def bic(self) -> Any:
        return namespace().log(self.nobs) * self.parameters - 2 * self.loglik
