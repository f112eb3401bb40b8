"""A few rows that stand for many."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch
from jaxest.core.data.padding import bucket
from jaxest.core.problem import Problem

_GOLDEN = 0.6180339887
_LONG_COLUMN, _REPEATS = 1 << 15, 8  # rows in all and for each value, beyond which a table pays


def strata(count: int) -> np.ndarray:
    """A point in each of `count` equal parts of (0, 1), clear of any pattern in the row order."""
    return (np.arange(count) + (np.arange(count) * _GOLDEN + 0.5) % 1) / count


def spread_rows(problem: Problem, count: int) -> Any:
    """The numbers of `count` rows, evenly spread."""
    length = problem.rows if problem.length is None else problem.length
    return (strata(count) * length).astype(int)


def _sampled(problem: Problem, order: Array, _: None) -> list[Array]:
    """The leaves of a problem with as many rows as `order`, weighted to stand for all."""
    count, length = len(order), problem.rows if problem.length is None else problem.length
    rows = jnp.where(length > count, spread_rows(problem, count), order * (order < length))
    weights = 1.0 if problem.weights is None else problem.weights[rows]
    weights = (order < length) * weights * jnp.maximum(length / count, 1)
    columns = tuple(column[rows] for column in problem.columns)
    return jax.tree.leaves(problem.replace(columns=columns, weights=weights, length=None))


def row_sample(batch: Batch[Problem], members: np.ndarray, rows: int) -> Batch[Problem]:
    """These members of a batch of row models, each with `rows` rows."""
    with batch.compiling_for(0):
        order = np.broadcast_to(np.arange(rows), (len(members), rows))
        leaves = batch.map(_sampled, members, order)
    like = batch.groups[0].replace(weights=0.0, length=None, shards=1)
    ranks = tuple(x.ndim - 1 for x in leaves)
    sample = Batch((jax.tree.unflatten(jax.tree.structure(like), leaves),), (ranks,))
    return sample.member(0) if len(members) == 1 else sample


@np.errstate(invalid="ignore")
def tabulated(problem: Problem) -> Problem | None:
    """The same likelihood, from a row for each value of a long column of counts; else None."""
    if not (problem.form.rowwise and problem.shards == len(problem.columns) == 1):
        return None
    column, weights = jax.tree.map(
        lambda x: x[: problem.length], (*problem.columns, problem.weights)
    )
    if (
        column.ndim > 1
        or len(column) < _LONG_COLUMN
        or (column[spread_rows(problem, 64)] % 1).any()
    ):
        return None
    low, whole = column.min(), column.astype(int)
    if not column.max() - low < len(column) / _REPEATS or (whole != column).any():
        return None
    counts = np.bincount(whole - int(low), weights)
    seen = np.flatnonzero(counts)
    rows = np.resize(seen, bucket(len(seen)))
    counts = np.where(np.arange(len(rows)) < len(seen), counts[rows], 0.0)
    return problem.replace(
        columns=((rows + low).astype(column.dtype),), weights=counts, length=None
    )
