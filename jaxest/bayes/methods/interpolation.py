"""The posterior of many rows at many points, from a polynomial through a few.

Within some standard deviations of its mode, the log density's term of degree k falls like
n ** (1 - k / 2). So a few hundred passes over the data give it to rounding at every node of a
grid. Points to spare show whether they do, and otherwise every node gets its own pass.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from jaxest.bayes.target import POINTS, Evaluation

_DEGREES = 6, 12
_POINTS_PER_TERM = 2.5
_LEAST_SAVING = 4  # nodes for each point that the polynomial needs
_TOLERANCE = 1e-7  # of a log density; and of a parameter, relative to its range over the nodes
_ROUNDING = 64 * np.finfo(float).eps
_AT_ONCE = 1 << 10  # nodes, whose terms then stay in cache


def lattice(count: int, size: int) -> np.ndarray:
    """Even points in the unit cube, no two of which share a coordinate, as a grid's would."""
    ratio = 2.0
    for _ in range(60):  # the golden ratio, and its like in more dimensions
        ratio = (1 + ratio) ** (1 / max(size, 2))
    return (
        (np.arange(count)[:, None] + 0.5) * np.append(1 / count, ratio ** -np.arange(1, size)) % 1
    )


@functools.cache
def _orders(size: int, degree: int) -> np.ndarray:
    every = itertools.product(range(degree + 1), repeat=size)
    return np.array([orders for orders in every if sum(orders) <= degree])


def _terms(points: np.ndarray, degree: int) -> np.ndarray:
    """The products of Chebyshev's polynomials up to this total degree: (terms, points)."""
    axes = zip(points.T, _orders(points.shape[1], degree).T, strict=True)
    return functools.reduce(np.multiply, (chebvander(x, degree).T[orders] for x, orders in axes))


def interpolated(exact: Callable[[np.ndarray], Evaluation], nodes: np.ndarray) -> Evaluation | None:
    """`exact(nodes)` for one dataset's (nodes, coordinates), or None if no polynomial will do."""
    low, high = nodes.min(0), nodes.max(0)
    centre, reach, size = (low + high) / 2, (high - low) / 2, nodes.shape[1]
    for degree in _DEGREES:
        count = POINTS * int(np.ceil(_POINTS_PER_TERM * len(_orders(size, degree)) / POINTS))
        if _LEAST_SAVING * count > len(nodes):
            return None
        points = np.cos(np.pi * lattice(count, size))
        known = np.column_stack(exact(centre + reach * points))
        if not np.isfinite(known).all():
            return None
        terms, changes = _terms(points, degree), known - known[0]
        coefficients = np.linalg.lstsq(terms.T, changes)[0].T
        scales = np.append([1, 1], np.ptp(known[:, 2:], 0))
        allowed = _TOLERANCE * scales + _ROUNDING * abs(known[0])
        if (abs(coefficients @ terms - changes.T).max(1) <= allowed).all():
            parts = np.array_split((nodes - centre) / reach, -(-len(nodes) // _AT_ONCE))
            found = known[0] + np.hstack([coefficients @ _terms(x, degree) for x in parts]).T
            return Evaluation(found[:, 0], found[:, 1], found[:, 2:])
    return None
