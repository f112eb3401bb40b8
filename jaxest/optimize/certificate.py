"""What makes a point a regular maximum.

Its curvature must hold over a Newton step, in axes that make it the identity. Where that curvature
is so weak that rounding could have made it, the objective's own values must bear it out.
"""

from typing import Any

import numpy as np

from jaxest._runtime.tracing import namespace
from jaxest.optimize import thresholds as th
from jaxest.optimize.control import per_problem
from jaxest.optimize.linalg import matvec, norm, vecmat


def is_steady(drift: Any) -> Any:
    """Whether whitened curvature that is `drift` from the identity has held."""
    return drift < th.STEADY


def rounding_of(value: Any) -> Any:
    """The least change in an objective that is not just rounding."""
    return th.ROUNDING * np.finfo(value.dtype).eps * abs(value)


def variances(basis: Any) -> Any:
    """Each coordinate's variance, if the columns of `basis` are standard errors."""
    return (basis * basis).sum(1)


def looseness(basis: Any, logarithmic: Any) -> Any:
    """The largest variance of a logarithm."""
    return namespace().where(logarithmic, variances(basis), 0).max(0)


def has_collapsed(basis: Any, sharpest: Any, eps: float) -> Any:
    """Whether some coordinate's curvature is a tiny share of the most that it had on the way."""
    return (variances(basis) * sharpest**2).max(0) > eps ** (2 * th.COLLAPSE)


def probes(point: Any, basis: Any, sharpest: Any) -> Any:
    """Points on both sides of a peak, along the axis of the coordinate that has collapsed most."""
    lost = variances(basis) * sharpest**2
    direction = vecmat((lost == lost.max(0)) * sharpest, basis)
    lengths = per_problem(np.outer([-1, 1], th.PROBES).reshape(-1, 1), point)
    return point + lengths * matvec(basis, direction / norm(direction))


def falls(value: Any, beside: Any) -> Any:
    """Whether the values at a pair of the `probes` are finite, and as low as a peak implies."""
    drop = (value - beside).reshape(2, len(th.PROBES), *beside.shape[1:])
    least = per_problem(th.PROBE_FALL * np.square(th.PROBES) / 2, beside)
    seen = (drop > least + th.CLEAR * rounding_of(value)) & (drop < np.inf)
    return seen.all(0).any(0)
