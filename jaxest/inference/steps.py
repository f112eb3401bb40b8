"""Slopes of functions that bisect, round or look up, whose derivatives miss how they move.

Along a line through the estimate, the function's rise is set against what its derivative explains.
What is left comes in steps. If they are fine, their trend is the missing slope.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.traced import Traced
from jaxest._runtime.tracing import namespace, tracing
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Mark, Solution
from jaxest.optimize.derivatives import mode_for, slopes_along

# Distances are in standard errors, and rises in those of the function.
_SCREEN = np.array([-2, -1, 0, 1e-3, 1, 2])
_GRID, _FAR = np.linspace(-2, 2, 65), np.array([-64.0, 64.0])
_UNEXPLAINED = 0.01  # a smaller rise for each unit of distance is the error of the comparison
_COARSE = 0.08  # the scatter about the trend beyond which steps are not small beside the error
_ROUNDING = 100  # in spacings of the function's value

WITHHELD = (
    "it moves in steps that are not small beside its error, as when a function rounds or looks "
    "up, so the delta method does not apply. jx.bootstrap gives its interval."
)


def free_root(problem: Problem, solution: Solution, moving: Array) -> Array:
    """The fit's own covariance in free coordinates, with all but the `moving` elements held."""
    factor = jnp.where(moving[:, None], solution.factor, 0)
    root = slopes_along(problem.layout.unconstrain, solution.values, factor, "forward")
    return jnp.where(jnp.isfinite(root), root, 0)


def missed_slopes(fit: Fit, function: Traced, slopes: Any) -> tuple[Any, Any, Any]:
    """What to add to the derivatives `slopes`, which elements step, and which do so coarsely."""
    xp, solution = namespace(), fit.dense
    error = xp.linalg.norm(slopes, axis=-1)
    if not (tracing() or np.any(error == 0)):
        stepping = fit.map(_screen, function, solution) > _UNEXPLAINED * error
        if not stepping.any():
            return 0, stepping, stepping
    trend, scatter, unexplained, moves = fit.map(_survey, function, solution)
    stepping = unexplained > _UNEXPLAINED * error
    trend = xp.where(stepping[..., None], trend, 0)
    fine = scatter < _COARSE * xp.linalg.norm(slopes + trend, axis=-1)
    # A parameter that has no error was not moved, so nothing shows what depends on it.
    unmoved = (solution.marks != Mark.REGULAR).any(-1, keepdims=True)
    coarse = xp.where(stepping, ~fine | unmoved, (error == 0) & (moves | unmoved))
    return trend, stepping | coarse, coarse


def _along(
    problem: Problem, free: Array, function: Traced, moves: Any, direction: Array
) -> tuple[Array, Array]:
    """The function and its derivative in `direction`, after each of the `moves`."""
    at = lambda u: function(problem.params(u), problem.constants)
    mode = mode_for(function.operations)
    both = lambda u: (at(u), slopes_along(at, u, direction[:, None], mode)[:, 0])
    return lax.map(both, free + moves)


def _rises(values: Array, slopes: Array, grid: np.ndarray) -> tuple[Array, Array]:
    """For each cell, the rise beyond the derivatives' mean, and beyond the more extreme of them."""
    widths = np.diff(grid)[:, None]
    missed = jnp.diff(values, axis=0) - widths * (slopes[1:] + slopes[:-1]) / 2
    slack = widths * abs(jnp.diff(slopes, axis=0)) / 2
    slack += _ROUNDING * jnp.finfo(values.dtype).eps * abs(values[1:])
    return missed, jnp.where(abs(missed) > slack, abs(missed) - slack, 0)


def _screen(problem: Problem, solution: Solution, function: Traced) -> Array:
    """The steepest unexplained rise along one line on which everything moves."""
    root = free_root(problem, solution, solution.marks == Mark.REGULAR)
    mix = 2 + np.cos(np.arange(root.shape[1]))
    direction = root @ (mix / np.linalg.norm(mix))
    found = _along(problem, solution.free, function, _SCREEN[:, None] * direction, direction)
    return (_rises(*found, _SCREEN)[1] / np.diff(_SCREEN)[:, None]).max(0)


def _survey(problem: Problem, solution: Solution, function: Traced) -> tuple[Array, ...]:
    root, free = free_root(problem, solution, solution.marks == Mark.REGULAR), solution.free
    cubic = np.vander(_GRID, 4, increasing=True)
    # The far points stay among values that the function was written for.
    reach = jnp.where(problem.layout.logarithmic, 1, 1 + abs(free))

    def line(direction: Array) -> tuple[Array, ...]:
        far = jnp.clip(_FAR[:, None] * direction, -reach, reach)
        moves = jnp.concatenate([_GRID[:, None] * direction, far])
        values, slopes = _along(problem, free, function, moves, direction)
        missed, unexplained = _rises(values[: len(_GRID)], slopes[: len(_GRID)], _GRID)
        stairs = jnp.cumsum(jnp.pad(missed, ((1, 0), (0, 0))), 0)
        trend = np.linalg.pinv(cubic) @ stairs
        changes = (abs(values - values[len(_GRID) // 2]) > 0).any(0)
        return (
            trend[1],
            (stairs - cubic @ trend).std(0),
            unexplained.sum(0) / np.ptp(_GRID),
            changes,
        )

    trend, *rest = lax.map(line, root.T)
    return trend.T, *jax.tree.map(lambda x: x.max(0), rest)
