"""How the information is shared among clusters or rows, here called units."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.tracing import namespace
from jaxest.core.problem import Problem
from jaxest.estimate.sandwich import Leverage
from jaxest.estimate.solution import Solution, default_tolerance
from jaxest.inference.rows import row_scores, term_weights
from jaxest.optimize.derivatives import expand

_ROWS_AT_ONCE = 256
_INFORMED = 1e-3  # with less of its curvature from the data, a direction is a ridge or a prior's


def _information(problem: Problem, free: Array, basis: Array, weights: Array) -> Array:
    """The likelihood's curvature along `basis`, with these weights on its rows or terms."""
    if problem.form.rowwise:
        weighted = problem.replace(weights=weights, length=None, penalties=())
        return weighted.expand(free, basis).curvature
    total = lambda u: weights @ problem.terms(problem.params(u))
    return expand(total, free, basis, problem.form.mode).curvature


def label_moments(problem: Problem, each: tuple[Solution, Array | None], _: None) -> Array:
    """The information, with each unit's part times the powers 0, 1 and 2 of an arbitrary label."""
    (solution, codes), weights = each, term_weights(problem)
    codes = jnp.arange(len(weights)) if codes is None else codes[: len(weights)]
    labels = jnp.cos(codes)
    powers = jnp.stack([weights, weights * labels, weights * labels**2])
    return lax.map(functools.partial(_information, problem, solution.free, solution.basis), powers)


def lone_directions(moments: Any) -> Any:
    """The projection onto the directions that get all their information from one unit.

    Along just those, the labels have no variance. So three Hessians serve for any number of units.
    """
    xp = namespace()
    moments = xp.where(xp.isfinite(moments), moments, 0)
    sizes, axes = xp.linalg.eigh(moments[..., 0, :, :])
    informed = (sizes > _INFORMED)[..., None, :]
    white = xp.where(informed, axes / xp.sqrt(xp.maximum(sizes, _INFORMED))[..., None, :], 0)
    first, second = (_transposed(white) @ moments[..., k, :, :] @ white for k in (1, 2))
    variances, directions = xp.linalg.eigh(
        second - first @ first + ~informed * np.eye(sizes.shape[-1])
    )
    lone = abs(variances) < default_tolerance() ** 1.5
    found = white @ xp.where(lone[..., None, :], directions, 0)
    return found @ _transposed(found)


@functools.cache
def unit_parts(room: int) -> Any:
    """A kernel for the score and information of each cluster, or else row, padded to `room`."""

    def parts(problem: Problem, each: tuple[Solution, Array | None], squared: Array) -> Any:
        (solution, codes), weights = each, term_weights(problem)
        counts = jnp.ones(room)
        if codes is None:  # a row of frequency w is w units
            codes = jnp.arange(len(weights))
            counts = counts.at[codes].set(jnp.where(squared, 1, weights))
            weights = jnp.where(squared, weights, weights > 0)
        codes, errors = codes[: len(weights)], jnp.linalg.norm(solution.basis, axis=1)
        along_axes = solution._replace(basis=jnp.diag(errors))
        found = row_scores(problem, along_axes) * weights[:, None]
        scores = jax.ops.segment_sum(found, codes, room)
        information = _by_unit(problem, along_axes, codes, weights, room)
        white = solution.basis / errors[:, None]
        return scores @ white, white.T @ _without_noise(information, scores) @ white, counts

    return parts


def _by_unit(problem: Problem, at: Solution, codes: Array, weights: Array, units: int) -> Array:
    if not problem.form.rowwise:
        own = lambda unit: _information(problem, at.free, at.basis, weights * (codes == unit))
        return lax.map(own, jnp.arange(units))

    def of_row(row: tuple[Array, ...]) -> Array:
        density = lambda u: problem.density(problem.params(u), row)
        return expand(density, at.free, at.basis, problem.form.mode).curvature

    def add(sums: Array, rows: Array) -> tuple[Array, None]:
        found = jax.vmap(of_row)(tuple(x.at[rows].get(mode="clip") for x in problem.columns))
        live = weights.at[rows].get(mode="fill", fill_value=0)
        return sums.at[codes.at[rows].get(mode="clip")].add(found * live[:, None, None]), None

    size = min(_ROWS_AT_ONCE, len(codes))
    blocks = jnp.arange(-(-len(codes) // size) * size).reshape(-1, size)
    return lax.scan(add, jnp.zeros((units, *at.basis.shape)), blocks)[0]


def _without_noise(information: Array, scores: Array) -> Array:
    """Drop a parameter's cross terms if they are a multiple of the scores, and so have mean zero.

    Those of a normal's scale are. Without them the corrections are exactly those of least squares.
    """
    cross = ~np.eye(scores.shape[1], dtype=bool)
    terms, others = information * cross, scores[:, :, None] * cross
    squares = (terms**2).sum((0, 1)) * (others**2).sum((0, 1))
    noise = (terms * others).sum((0, 1)) ** 2 > (1 - default_tolerance()) * squares
    return jnp.where(cross & (noise | noise[:, None]), 0, information)


def corrected(parts: tuple[Any, Any, Any], power: float) -> tuple[Any, Leverage]:
    """The scores' covariance, with each score divided by this `power` of one less its leverage."""
    xp, (scores, information, counts) = namespace(), parts
    shares, axes = xp.linalg.eigh(xp.where(xp.isfinite(information), information, 0))
    shares = xp.maximum(shares, 0)  # an observed information need not be positive
    rest = abs(1 - shares)
    gains = xp.where(rest > default_tolerance() ** 0.5, rest**-power, 0)
    scores = ((scores[..., None, :] @ axes * gains[..., None, :]) @ _transposed(axes))[..., 0, :]
    spread = _transposed(scores * counts[..., None]) @ scores
    return spread, Leverage(shares, axes, gains, counts)


def _transposed(matrix: Any) -> Any:
    return namespace().swapaxes(matrix, -1, -2)
