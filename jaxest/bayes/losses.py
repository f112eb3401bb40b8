"""Quantiles, intervals and the estimates that minimise a loss, from weighted points."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from scipy.special import expit

from jaxest.bayes.atoms import Atoms

Quantiles = Callable[[np.ndarray], np.ndarray]  # both ways of shape (datasets, any, elements)
_ESTIMATE_NAMES = ("estimate", "action")


def quantiles_of(atoms: Atoms) -> Quantiles:
    """The quantile function, in which each point stands for the middle of its mass."""
    tables = {}
    for row, (values, weights) in enumerate(zip(*atoms, strict=True)):
        live = weights > 1e-10 / len(weights)
        for column, x in enumerate(values[live].T):
            order = np.argsort(x)
            mass = weights[live][order]
            tables[row, column] = np.cumsum(mass) - mass / 2, x[order]

    def quantiles(probabilities: np.ndarray) -> np.ndarray:
        found = np.full(probabilities.shape, np.nan)
        for (row, column), (reached, x) in tables.items():
            if len(x) and not np.isnan(x[-1]):
                found[row, :, column] = np.interp(probabilities[row, :, column], reached, x)
        return found

    return quantiles


def shortest(quantiles: Quantiles, shape: tuple[int, int], level: float, blur: float) -> np.ndarray:
    """The shortest intervals of this mass: (datasets, 2, elements).

    Their widths are smoothed over `blur` in the log odds of the lower tail against the upper.
    """

    def ends(odds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        below = np.broadcast_to((1 - level) * expit(odds), (shape[0], odds.shape[1], shape[1]))
        return quantiles(below), quantiles(np.minimum(below + level, 1))

    def widths(odds: np.ndarray) -> np.ndarray:
        return np.nan_to_num(-np.subtract(*ends(odds)), nan=np.inf, posinf=np.inf)

    def least(odds: np.ndarray, width: np.ndarray) -> np.ndarray:
        return np.take_along_axis(np.broadcast_to(odds, width.shape), width.argmin(1)[:, None], 1)

    line = lambda reach, count: np.linspace(-reach, reach, count)[None, :, None]
    odds = least(line(14, 57), widths(line(14, 57)))
    limit = np.abs(odds) == 14  # the density is highest at an end of the support
    for reach in (max(blur, 0.5), blur):
        nodes, dense = line(1, 21), line(1, 401)
        cubic = np.vander(dense.ravel(), 4) @ np.linalg.pinv(np.vander(nodes.ravel(), 4))
        odds = odds + reach * least(dense, cubic @ widths(odds + reach * nodes))
    return np.hstack(ends(np.where(limit, np.sign(odds) * np.inf, odds)))


def _ordered(loss: Callable[..., Any]) -> Callable[..., Any]:
    """`loss` as a function of the value and the estimate, if its names show the other order."""
    try:
        first = next(iter(inspect.signature(loss).parameters), "")
    except ValueError:
        return loss
    return (lambda value, estimate: loss(estimate, value)) if first in _ESTIMATE_NAMES else loss


def minimisers(atoms: Atoms, loss: Callable[..., Any]) -> np.ndarray:
    """For each dataset and element, the estimate with the least expected loss."""
    loss, (count, _, size) = _ordered(loss), atoms.values.shape
    levels = expit(np.linspace(-16, 16, 65))[:, None]
    candidates = quantiles_of(atoms)(np.broadcast_to(levels, (count, len(levels), size)))
    found = np.empty((count, size))
    for row, column in np.ndindex(count, size):
        live = atoms.weights[row] > 0
        values, weights = atoms.values[row, live, column], atoms.weights[row, live]
        risk = functools.partial(_risk, loss, values, weights)
        found[row, column] = _least(risk, candidates[row, :, column])
    return found


def _risk(loss: Callable[..., Any], values: Any, weights: Any, estimate: float) -> float:
    return float(weights @ np.asarray(loss(values, estimate), float))


def _least(risk: Callable[[float], float], candidates: np.ndarray) -> float:
    width = candidates[-1] - candidates[0]
    if not width > 0:
        return candidates[0]
    # A loss may put its minimum where the posterior has no mass.
    far = width * np.geomspace(1e-2, 1e4, 7)
    points = np.concatenate(
        [candidates[0] - far[::-1], np.unique(candidates), candidates[-1] + far]
    )
    risks = np.nan_to_num([risk(a) for a in points], nan=np.inf, posinf=np.inf)
    best = int(np.argmin(risks))
    if best in (0, len(points) - 1):
        raise ValueError(
            "The expected loss has no finite minimum. A loss is called as loss(value, estimate) "
            "with an array of values, and should grow as the two part."
        )
    around = points[[best - 1, best + 1]] - points[best]
    options = {"xatol": 1e-7 * np.ptp(around)}
    step = scipy.optimize.minimize_scalar(
        lambda d: risk(points[best] + d), bounds=around, options=options
    )
    return points[best] + (step.x if step.fun <= risks[best] else 0)
