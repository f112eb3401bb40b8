"""Nodes and log weights that follow a function given by its logarithm, at any scale."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.optimize.derivatives import expand
from jaxest.optimize.linalg import cholesky_pair, dot

LogIntegrand = Callable[[Array], Array]

_PROBES = 17
_MOST_ROUNDS = 100


class Rule(NamedTuple):
    """The integral of `exp(f)` is about `sum(exp(log_weights + f(points)))`."""

    points: Array
    log_weights: Array


def _heights(f: LogIntegrand, points: Array) -> Array:
    values = jax.vmap(f)(points)
    return jnp.where(jnp.isfinite(values), values, -jnp.inf)


def _negligible() -> float:
    """How far below its peak a logarithm is lost in rounding."""
    return -float(np.log(jnp.finfo(jnp.result_type(float)).eps))


def _bracket(
    f: LogIntegrand,
    start: tuple[Array | float, Array | float],
    depth: float,
    limits: tuple[Array | float, Array | float] = (-np.inf, np.inf),
    narrow_enough: float = 0,
) -> tuple[Array, Array, Array]:
    """A snug interval that holds all that is within `depth` of the peak of `f`, and that peak.

    It widens only while an end is high, as a function's code may not survive wild arguments.
    """

    def adjust(state: tuple) -> tuple:
        low, high, _, peak, rounds, _ = state
        grid = jnp.linspace(low, high, _PROBES)
        values = _heights(f, grid)
        peak = jnp.maximum(peak, values.max())
        kept = values >= values.max() - depth
        first, last = jnp.argmax(kept), _PROBES - 1 - jnp.argmax(kept[::-1])
        falls = (values[0] >= peak - depth) & (low > limits[0])
        rises = (values[-1] >= peak - depth) & (high < limits[1])
        width = high - low
        step = width / (_PROBES - 1)
        low, high = (
            jnp.where(falls, low - 2 * width, low + step * jnp.maximum(first - 1, 0)),
            jnp.where(rises, high + 2 * width, high - step * jnp.maximum(_PROBES - 2 - last, 0)),
        )
        snug = (2 * (last - first) >= _PROBES) | (high - low <= narrow_enough)
        done = (snug & ~falls & ~rises) | (rounds >= _MOST_ROUNDS)
        low, high = jnp.maximum(low, limits[0]), jnp.minimum(high, limits[1])
        return low, high, grid[values.argmax()], peak, rounds + 1, done

    zero = jnp.zeros(())
    state = (zero + start[0], zero + start[1], zero, zero - jnp.inf, jnp.zeros((), int), zero > 0)
    low, high, best, *_ = lax.while_loop(lambda s: ~s[-1], adjust, state)
    return low, high, best


def over_line(f: LogIntegrand, size: int) -> Rule:
    """The trapezoidal rule after a sinh transformation about the peak.

    For a smooth integrand its error falls exponentially, even with skewed or heavy tails.
    """
    low, high, centre = _bracket(f, (-4.0, 4.0), 2.0)
    scale = (high - low) / 3
    stretch = lambda t: centre + scale * jnp.sinh(t)
    log_slope = lambda t: jnp.log(scale * jnp.cosh(t))
    low, high, _ = _bracket(lambda t: f(stretch(t)) + log_slope(t), (-4.0, 4.0), _negligible())
    step = (high - low) / size
    t = low + step * (np.arange(size) + 0.5)
    return without_holes(f, Rule(stretch(t), jnp.log(step) + log_slope(t)))


def over_integers(f: LogIntegrand, lower: Array, upper: Array, size: int) -> Rule:
    """Consecutive integers about the peak, or evenly spaced ones if `size` do not span it."""
    near = jnp.clip(0, lower, upper)
    start = jnp.maximum(near - size / 4, lower), jnp.minimum(near + size / 4, upper)
    low, high, _ = _bracket(
        lambda u: f(jnp.round(u)), start, _negligible(), (lower, upper), size - 2
    )
    low = jnp.floor(low)
    # An odd stride samples even and odd integers alike.
    stride = 2 * jnp.floor(jnp.ceil((jnp.ceil(high) - low + 1) / size) / 2) + 1
    points = low + stride * np.arange(size)
    inside = (lower <= points) & (points <= upper)
    return Rule(jnp.where(inside, points, low), jnp.where(inside, jnp.log(stride), -jnp.inf))


def over_space(f: LogIntegrand, dimension: int, size: int) -> Rule:
    """The Gauss-Hermite product rule, `size` nodes a side, fitted to the peak's curvature."""
    peak, root = _summit(f, dimension)
    nodes, weights = np.polynomial.hermite_e.hermegauss(size)
    index = np.array(list(itertools.product(range(size), repeat=dimension)))
    log_weights = np.sum((np.log(weights) + nodes**2 / 2)[index], 1)
    log_volume = jnp.sum(jnp.log(jnp.diagonal(root)))
    return without_holes(
        f, Rule(peak[None] + dot(jnp.asarray(nodes[index]), root.T), log_weights + log_volume)
    )


def _summit(f: LogIntegrand, dimension: int) -> tuple[Array, Array]:
    """The peak, and a triangular root of the inverse curvature there.

    This runs for every row at every evaluation, so it is far lighter than the fitting solver.
    """
    eye, lengths = jnp.eye(dimension), 4.0 ** np.arange(-12, 5)

    def climb(state: tuple) -> tuple:
        point, _, rounds, _ = state
        local = expand(f, point, eye, "forward")
        root = cholesky_pair(local.curvature)[1]
        scale = jnp.sqrt(jnp.abs(jnp.diagonal(local.curvature))) + jnp.abs(local.gradient)
        root = jnp.where(jnp.isfinite(root).all(), root, eye / jnp.where(scale > 0, scale, 1)[None])
        slope = dot(root.T, local.gradient)
        trials = point[None] + jnp.outer(lengths, dot(root, slope))
        values = _heights(f, trials)
        better = values.max() > local.value
        done = ~better | (slope @ slope < 1e-10) | (rounds >= _MOST_ROUNDS)
        return jnp.where(better, trials[values.argmax()], point), root, rounds + 1, done

    state = (jnp.zeros(dimension), eye, jnp.zeros((), int), jnp.zeros((), bool))
    point, root, *_ = lax.while_loop(lambda s: ~s[-1], climb, state)
    return point, root


def without_holes(f: LogIntegrand, rule: Rule) -> Rule:
    """The rule with each node where `f` is not finite moved to the best one, at no weight."""
    values = _heights(f, rule.points)
    hole = (values == -jnp.inf) & (values.max() > -jnp.inf)
    moved = hole.reshape(-1, *[1] * (rule.points.ndim - 1))
    return Rule(
        jnp.where(moved, rule.points[values.argmax()][None], rule.points),
        jnp.where(hole, -jnp.inf, rule.log_weights),
    )
