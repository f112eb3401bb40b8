"""Dimensional analysis: how a model's parameters change with the units of its columns.

A change of units leaves the log density as it was, up to a constant. So at any row and any
parameters, its slopes in the logarithms of the columns and of the parameters obey one linear
equation, whose coefficients are the powers of the units. Enough made-up rows reveal them.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.batch import Batch
from jaxest._runtime.kernels import call
from jaxest._runtime.tracing import is_double, namespace, tracing
from jaxest.core.data.sampling import spread_rows
from jaxest.core.problem import Problem

MOST_COLUMNS = 128
_REAL_ROWS = 32  # they supply the columns that are indexes
_WHOLE = 0.6  # the share of made-up values that are one, which suits counts and indicators too
_BENT = 0.02  # two slopes that differ by this share straddle a kink or a jump
_ROUGH_COLUMN = 0.25  # a column with so many of those is discrete


class Units(NamedTuple):
    """For the logarithms `s` of the columns' scales, a free coordinate `u` of data with unit
    scales becomes `u * exp(factor @ s) + shift @ s`."""

    factor: Any
    shift: Any
    columns: Any  # each column's own unit, likewise; zero if the model does not allow for another
    known: Any  # for each coordinate, whether this is all that there is to its unit


def _densities(problem: Problem, each: tuple[Array, Array], step: Array) -> Array:
    """For each made-up row, the log density a step back, in place and a step on along each axis."""
    size = problem.layout.free_size
    axes = jnp.eye(size + min(each[1].shape[1], MOST_COLUMNS), size + each[1].shape[1])
    moves = step * jnp.concatenate([-axes, 0 * axes[:1], axes])
    ends = np.cumsum([math.prod(column.shape[1:]) for column in problem.columns])

    def density(free: Array, numbers: Array, row: Array, move: Array) -> Array:
        parts = jnp.split(numbers * (1 + move[size:]), ends[:-1])
        columns = tuple(
            part.reshape(column.shape[1:]) if column.dtype.kind == "f" else column[row]
            for part, column in zip(parts, problem.columns, strict=True)
        )
        return problem.density(problem.params(free + move[:size]), columns)

    around = lambda x: jax.vmap(density, (None, None, None, 0))(x[0], x[1], x[2], moves)
    return lax.map(around, (*each, jnp.arange(len(each[0])) % _REAL_ROWS))


@np.errstate(all="ignore")
def units_of(batch: Batch[Problem]) -> Units | None:
    """None for a model that takes its data whole, which made-up data may not suit."""
    xp, form, random = namespace(), batch.groups[0].form, np.random.default_rng(0)
    if not form.rowwise:
        return None
    size, logarithmic = form.layout.free_size, form.layout.logarithmic
    width = sum(math.prod(form.leaves[k].shape) for k in form.used)
    count = 48 + 12 * size + 2 * min(width, MOST_COLUMNS)
    free = random.uniform(0.05, 0.9, (count, size)) - 0.5 * logarithmic
    numbers = np.where(
        random.random((count, width)) < _WHOLE, 1, random.uniform(0.2, 0.9, (count, width))
    )
    step, noise = (1e-5, 1e-6) if is_double() else (3e-3, 3e-3)
    # With a fixed few of the real rows, one kernel serves every length and every batch.
    first = batch.member(0).groups[0]
    rows = spread_rows(first, _REAL_ROWS)
    columns = tuple((jnp.asarray(x) if tracing() else x)[rows] for x in first.columns)
    problem = first.replace(columns=columns, weights=None, length=None, penalties=(), shards=1)
    with batch.compiling_for(0):
        found = call(_densities, problem, (free, numbers), step)
    behind, middle, ahead = xp.split(found, [found.shape[1] // 2, found.shape[1] // 2 + 1], 1)
    slopes, valid = (ahead - behind) / (2 * step), xp.isfinite(middle)
    rough = valid & ~(abs(ahead + behind - 2 * middle) / step / (abs(slopes) + 1) <= _BENT)
    smooth = (rough.sum(0) <= _ROUGH_COLUMN * valid.sum()) | (np.arange(slopes.shape[1]) < size)
    valid &= ~(rough & smooth).any(1, keepdims=True)
    slopes = xp.where(valid & smooth, slopes, 0)

    # The unknowns: the constant, the factors, the shifts and the columns' powers.
    terms = xp.concatenate([valid, slopes[:, :size] * free * ~logarithmic, slopes], 1)
    terms = terms / xp.sqrt(xp.maximum((terms**2).sum(1, keepdims=True), 1))
    lengths = xp.sqrt((terms**2).sum(0))
    felt = lengths > noise
    _, values, vectors = xp.linalg.svd(terms / xp.where(felt, lengths, np.inf), False)
    symmetric = (values < noise) & (valid.sum() > felt.sum() + size)
    symmetries = vectors.T * symmetric / xp.where(felt, lengths, np.inf)[:, None]
    powers = symmetries[1 + 2 * size :]
    inverse = powers.T @ xp.linalg.pinv(powers @ powers.T, rtol=noise, hermitian=True)
    factor, shift, columns = xp.split(xp.round(symmetries[1:] @ inverse, 2), [size, 2 * size])
    complete = ((abs(columns).sum(1) > 0) | ~smooth[size:]).all()
    changes = abs(factor).sum(1) + abs(shift).sum(1) > 0
    return Units(factor, shift, columns, felt[1 + size : 1 + 2 * size] & (changes | complete))
