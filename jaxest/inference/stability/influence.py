"""Implicit derivatives of an estimate in the data, and the small changes that move it most."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxest._runtime.traced import Traced
from jaxest.core.problem import Problem
from jaxest.inference.rows import scores
from jaxest.optimize.derivatives import mode_for

Columns = tuple[Array, ...]


class Nudge(NamedTuple):
    """A change aimed at the combination `direction` of the free coordinates."""

    free: Any
    direction: Any
    in_data: Any  # its length over all values, in units of each column's spread
    in_weights: Any  # its length over all weights, in observations


def _derivatives(problem: Problem, free: Array) -> tuple[Callable, Callable]:
    """The log density of a row, and the way to differentiate it."""
    density = lambda u, row: problem.density(problem.params(u), row)
    row = tuple(x[0] if problem.form.rowwise else x for x in problem.columns)
    mode = mode_for(Traced.of(density, free, row).operations)
    return density, jax.jacfwd if mode == "forward" else jax.grad


def _in_data(problem: Problem, fn: Callable[[Columns], Array], derive: Callable) -> Columns:
    """The derivative of each row's `fn` in its own values; zero for those that are integers."""
    real = [k for k, x in enumerate(problem.columns) if x.dtype.kind == "f"]

    def slopes(row: Columns) -> Columns:
        merged = lambda moved: tuple(moved.get(k, x) for k, x in enumerate(row))
        found = derive(lambda moved: fn(merged(moved)))({k: row[k] for k in real}) if real else {}
        known = lambda k, x: jnp.where(jnp.isfinite(found[k] + x), found[k], 0)
        return tuple(known(k, x) if k in real else jnp.zeros(x.shape) for k, x in enumerate(row))

    return (jax.vmap(slopes) if problem.form.rowwise else slopes)(problem.columns)


def pulls(problem: Problem, each: tuple[Array, Array], _: None = None) -> Columns:
    """How each value pulls the score along a direction, for each unit of its row's weight.

    Where the direction is a column of the covariance, this is the estimate's own derivative.
    """
    free, direction = each
    density, derive = _derivatives(problem, free)
    return _in_data(problem, lambda row: derive(density)(free, row) @ direction, derive)


def _spread(column: Array, slope: Array, weights: Array, axis: Any) -> Array:
    """The unit of a column: its deviation, or if less, what changes the log density by one.

    A response that a model predicts closely thus moves in units of its noise. Indicators stay.
    """
    weights = jnp.where(jnp.isfinite(column), weights, 0)
    column, live = jnp.where(weights > 0, column, 0), weights > 0
    mean = lambda x: jnp.sum(weights * x, axis) / jnp.sum(weights, axis)
    least = jnp.min(jnp.where(live, column, jnp.inf), axis)
    most = jnp.max(jnp.where(live, column, -jnp.inf), axis)
    varied = (live & (least < column) & (column < most)).any(axis)
    variance = jnp.minimum(mean((column - mean(column)) ** 2), 1 / mean(slope**2))
    return jnp.where(varied, jnp.sqrt(variance), 0)


def _moved_data(problem: Problem, nudge: Nudge) -> Columns:
    rowwise, columns = problem.form.rowwise, problem.columns
    density, derive = _derivatives(problem, nudge.free)
    slopes = _in_data(problem, lambda row: density(nudge.free, row), derive)
    weights = problem.row_weights() if rowwise else jnp.ones(())
    against = lambda per_row, x: per_row.reshape(per_row.shape + (1,) * (x.ndim - per_row.ndim))
    moves, squares = [], jnp.zeros(())
    for column, slope, pull in zip(columns, slopes, pulls(problem, nudge[:2]), strict=True):
        axis = 0 if rowwise or (column.ndim > 1 and len(column) > column.shape[-1]) else None
        unit = _spread(column, slope, against(weights, column), axis)
        moves.append(unit**2 * pull)
        squares += jnp.sum(against(weights, column) * (unit * pull) ** 2)
    moves = [jnp.where(squares > 0, nudge.in_data * x / jnp.sqrt(squares), 0) for x in moves]
    moved = tuple(x + m if x.dtype.kind == "f" else x for x, m in zip(columns, moves, strict=True))

    # A row stays where moving it would leave the support or cross a jump, as a count's may.
    per_row = lambda x: x.reshape(*weights.shape, -1).sum(-1)
    at = lambda rows: density(nudge.free, rows)
    at = jax.vmap(at) if rowwise else at
    expected = sum(per_row(slope * move) for slope, move in zip(slopes, moves, strict=True))
    smooth = jnp.abs(at(moved) - at(columns) - expected) < 0.25
    return tuple(jnp.where(against(smooth, x), y, x) for x, y in zip(columns, moved, strict=True))


def reweighted(problem: Problem, nudge: Nudge, _: None) -> Problem:
    """The problem with its weights changed in the way that moves the estimate most."""
    if not problem.form.rowwise:
        return problem
    weights = problem.row_weights()
    pull = scores(problem, nudge.free, nudge.direction[:, None], problem.columns)[:, 0]
    change = jnp.nan_to_num(nudge.in_weights * pull / jnp.sqrt(jnp.sum(weights * pull**2)))
    return problem.replace(weights=weights * (1 + jnp.clip(change, -0.5, 0.5)))


def nudged(problem: Problem, nudge: Nudge, _: None) -> Problem:
    """The problem with its values and its weights so changed."""
    return reweighted(problem, nudge, None).replace(columns=_moved_data(problem, nudge))
