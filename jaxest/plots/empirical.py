"""What data say with no model: histograms, smooth densities and survival curves."""

import numpy as np
lazy from scipy.interpolate import BSpline

MOST_BARS = 60
_PIECES, _STRENGTHS, _NEWTON_STEPS = 75, 10.0 ** np.arange(8, -3, -1), 30  # of a smooth density
_TURNBULL_STEPS, _TURNBULL_CHANGE = 5000, 1e-7
_FENCE = 10  # interquartile ranges, beyond which a value would squeeze the others into one bar


def bin_edges(values: np.ndarray, weights: np.ndarray, whole: bool) -> np.ndarray:
    """Bins of one width, which for `whole` numbers hold equally many of them."""
    low, high = np.quantile(values, [0.25, 0.75], weights=weights, method="inverted_cdf")
    reach = _FENCE * (high - low) if high > low else np.inf
    if whole:
        reach = max(reach, MOST_BARS)
    inside = values[(low - reach <= values) & (values <= high + reach)]
    first, last = inside.min(), inside.max()
    size = weights.sum() if (weights % 1 == 0).all() else len(values)
    # Freedman and Diaconis's width, within limits
    wanted = (last - first) * size ** (1 / 3) / (2 * (high - low)) if high > low else 0
    count = int(np.clip(wanted, min(np.sqrt(size) + 2, MOST_BARS / 2), MOST_BARS))
    if not whole:
        return np.histogram_bin_edges(inside, count)
    width = 1 if last - first < MOST_BARS else np.ceil((last - first + 1) / count)
    return np.arange(first, last + width + 0.5, width) - 0.5


def densities(values: np.ndarray, weights: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The share of all the weight in each bin, over its width."""
    return np.histogram(values, edges, weights=weights)[0] / weights.sum() / np.diff(edges)


def kaplan_meier(
    time: np.ndarray, event: np.ndarray, weights: np.ndarray, entry: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct times, and the chance of surviving each. A row is at risk from its `entry`."""
    times, index = np.unique(time, return_inverse=True)
    at_risk = np.cumsum(np.bincount(index, weights)[::-1])[::-1]
    if entry is not None:
        # A row that enters at the time of an event was not at risk of it, unless it is its own.
        first = np.minimum(np.searchsorted(times, entry, "right"), index)
        at_risk -= weights.sum() - np.cumsum(np.bincount(first, weights, len(times)))
    return times, np.cumprod(1 - np.bincount(index, weights * event) / at_risk)


def turnbull(lower: np.ndarray, upper: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The like for values in (lower, upper], by self-consistency. Mass lies on the upper bounds."""
    times = np.unique(upper)
    first, last = np.searchsorted(times, lower, "right"), np.searchsorted(times, upper, "right")
    mass, size = np.full(len(times), 1 / len(times)), len(times) + 1
    for _ in range(_TURNBULL_STEPS):
        below = np.append(0, np.cumsum(mass))
        pull = weights / weights.sum() / (below[last] - below[first])
        growth = np.cumsum(np.bincount(first, pull, size) - np.bincount(last, pull, size))[:-1]
        mass, change = mass * growth, np.abs(mass * (growth - 1)).max()
        if change < _TURNBULL_CHANGE:
            break
    return times[np.isfinite(times)], 1 - np.cumsum(mass)[np.isfinite(times)]


def smooth_density(line: np.ndarray, shares: np.ndarray, size: float) -> np.ndarray:
    """A density at even points, from the share of about `size` draws in the cell around each.

    Its logarithm is a penalised spline, as rough as BIC allows. The smoothest is a normal's, so
    unlike a kernel estimate it has no noise in its tails, and it needs no room beyond an edge.
    """
    knots = np.arange(-3, _PIECES + 4) / _PIECES
    basis = BSpline.design_matrix(np.linspace(0, 1, len(line)), knots, 3).toarray()
    roughness = np.diff(np.eye(basis.shape[1]), 3, 0)
    counts, penalty, fits = size * shares, roughness.T @ roughness, []
    logs = np.log(counts + counts.mean() / 100)
    for strength in _STRENGTHS:  # each starts from the last
        for _ in range(_NEWTON_STEPS):
            mean = np.exp(logs) + 1e-9
            gram = (basis.T * mean) @ basis
            target = basis.T @ (mean * logs + counts - mean)
            step = basis @ np.linalg.solve(gram + strength * penalty, target) - logs
            logs = np.minimum(logs + step, np.log(2 * counts.max()))
            if mean @ step**2 < 1e-3:
                break
        freedom = np.trace(np.linalg.solve(gram + strength * penalty, gram))
        fits.append((2 * (np.exp(logs).sum() - counts @ logs) + np.log(size) * freedom, logs))
    return np.exp(min(fits, key=lambda fit: fit[0])[1]) / size / (line[1] - line[0])
