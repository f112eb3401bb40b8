"""Posteriors as weighted points, their moments, and whether those have settled."""

from typing import NamedTuple

import numpy as np

_LOPSIDED = 1e-2  # the share of a moment in one point, above which its tail is examined
_OUTLYING = 4.0  # if that point is also so many standard deviations out
_OVERWHELMING = 0.5  # the share of a variance in one point that no tail excuses
_TAIL_POINTS, _TAIL_MASS = 64, 0.06  # the most that count as a tail
# The tail index is 1 at a simple pole. A mean needs it under 1 and a variance under 1/2, and these
# limits allow for the noise of Hill's estimate.
_MOST_INDEX = np.array([0.75, 0.56])
_MOST_INDEX_ON_GRID = np.array([0.75, 0.48])


class Atoms(NamedTuple):
    """Posteriors as weighted points: (datasets, points, elements) and (datasets, points)."""

    values: np.ndarray
    weights: np.ndarray


def normalised(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights that sum to one along the last axis, and the log of their former sum."""
    top = log_weights.max(-1, keepdims=True)
    weights = np.exp(log_weights - top)
    total = weights.sum(-1, keepdims=True)
    return weights / total, (top + np.log(total))[..., 0]


def moments(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each element."""
    values, weights = atoms
    likeliest = np.take_along_axis(values, weights.argmax(1)[:, None, None], 1)
    offsets = np.where(weights[..., None] > 0, values - likeliest, 0)
    average = lambda x: np.einsum("ij,ijk->ik", weights, x)  # BLAS is slow on such thin products
    shift = average(offsets)
    return likeliest[:, 0] + shift, np.sqrt(average((offsets - shift[:, None]) ** 2))


def _tail_index(sizes: np.ndarray, weights: np.ndarray, largest: int) -> float:
    """Hill's estimate, from the tail that ends at the point that matters most. NaN if it ties."""
    order = np.argsort(-sizes)
    reached = np.cumsum(weights[order])
    wanted = min(_TAIL_POINTS * weights[sizes >= sizes[largest]].sum(), _TAIL_MASS)
    count = max(int(np.searchsorted(reached, wanted)), 1)
    tail, threshold = order[:count], sizes[order[count]]
    if not threshold > 0:
        return np.nan
    return weights[tail] @ np.log(sizes[tail] / threshold) / reached[count - 1]


def settled_moments(atoms: Atoms, on_grid: bool = False) -> np.ndarray:
    """The means and standard deviations: (datasets, 2, elements).

    One that rests on a few points of a tail too heavy for it would move with every refinement,
    and is NaN.
    """
    found = np.stack(moments(atoms), 1)
    values, weights = atoms
    gaps = np.where(weights[..., None] > 0, values - found[:, :1], 0) ** 2
    terms = weights[..., None] * gaps
    gap, term = (np.take_along_axis(x, terms.argmax(1)[:, None], 1)[:, 0] for x in (gaps, terms))
    variance, most = found[:, 1] ** 2, _MOST_INDEX_ON_GRID if on_grid else _MOST_INDEX
    lopsided = (term > _LOPSIDED * variance) & (gap > _OUTLYING**2 * variance)
    for row, column in zip(*np.nonzero(lopsided), strict=True):
        live = weights[row] > 0
        x, mass = values[row, live, column], weights[row, live]
        sizes = np.abs(x - np.quantile(x, 0.5, weights=mass, method="inverted_cdf"))
        parts = mass * sizes ** np.array([[1], [2]])
        shares = parts.max(1) / parts.sum(1)
        index = _tail_index(sizes, mass, int(parts[1].argmax()))
        unsettled = (shares > _LOPSIDED) & (index > most)
        unsettled[1] |= shares[1] > _OVERWHELMING and index > 0
        found[row, unsettled, column] = np.nan
    return found
