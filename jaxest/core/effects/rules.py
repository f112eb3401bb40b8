"""Quadrature rules for a standard normal, in rising sizes."""

import functools

import numpy as np
from scipy.special import roots_hermitenorm

MOST_NODES = 5000  # for one group, in all its dimensions together
# Nodes on each axis, by the number of dimensions.
_NORMAL = {
    1: (11, 31, 71, 151),
    2: (7, 13, 25, 45),
    3: (5, 9, 15),
    4: (3, 5, 8),
    5: (3, 5),
    6: (3, 4),
}
_HEAVY = {1: (41, 81, 161, 321), 2: (25, 41, 69), 3: (13, 17)}
_BULK = 2.0  # standard deviations, within which the nodes for heavy tails are about evenly spaced


def ladder(dimensions: int, heavy: bool) -> tuple[int, ...]:
    """The rules to try in turn; none if a group has too many coordinates for quadrature."""
    return _HEAVY.get(dimensions, ()) if heavy else _NORMAL.get(dimensions, ())


def _axis(nodes: int, heavy: bool) -> tuple[np.ndarray, np.ndarray]:
    if not heavy:
        points, weights = roots_hermitenorm(nodes)
        with np.errstate(divide="ignore"):
            return points, np.log(weights / weights.sum()) + points**2 / 2
    # The trapezoid rule in asinh(z) reaches far into a tail that falls slowly.
    spacing = 1.3 / np.sqrt(nodes)
    t = spacing * (np.arange(nodes) - (nodes - 1) / 2)
    return _BULK * np.sinh(t), np.log(spacing * _BULK * np.cosh(t) / np.sqrt(2 * np.pi))


@functools.cache
def rule(nodes: int, heavy: bool, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Points (count, dimensions), and for each group size from 0 the log weights of the points.

    With those weights, exp(-z'z / 2) sums to one. A smaller group ignores the other dimensions.
    """
    points, weights = _axis(nodes, heavy)
    ignored = weights - points**2 / 2
    ignored -= np.log(np.sum(np.exp(ignored)))
    index = np.indices((nodes,) * dimensions).reshape(dimensions, -1).T
    own = np.arange(dimensions) < np.arange(dimensions + 1)[:, None, None]
    return points[index], np.where(own, weights[index], ignored[index]).sum(-1).T
