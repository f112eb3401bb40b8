"""Datasets drawn from a fitted model inside the fitting kernel, on the design of its own data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch
from jaxest._runtime.code import fingerprint_of
from jaxest._runtime.fingerprint import Fingerprint
from jaxest._runtime.tracing import is_array
from jaxest.core.data.columns import as_arrays, read
from jaxest.core.data.padding import bucket
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.form import Column, is_missing
from jaxest.core.keys import key_data, key_for
from jaxest.core.problem import Problem
from jaxest.core.simulate import draw
from jaxest.estimate.fit import Fit
from jaxest.inference.refits import Varied, varied
from jaxest.inference.rows import are_frequencies, host_weights, row_count, with_weights

_MOST_ROWS = 1 << 24


class _Recipe(NamedTuple):
    truth: Problem  # its values are the estimate
    unread: dict[int, Any]  # the leaves of the data that the likelihood does not read
    design: dict[str, Any]
    key: Any
    sampler: Fingerprint | None = None


def redrawn(
    fit: Fit, truth: Fit, key: Any, replicates: int, design: Any, sampling_weights: bool = False
) -> Varied:
    """The problem of the single `fit`, on each of `replicates` datasets drawn from `truth`."""
    problem, source = fit.problems.groups[0], truth.problems.groups[0]
    extra = {} if design is None else as_arrays(design)
    if not isinstance(extra, dict):
        raise DataError("design holds named columns, such as censoring limits, to add to the data.")
    extra, unread = {k: x for k, x in extra.items() if x is not None}, _unread(truth)
    if source.form.rowwise:
        length = row_count(source)
        if wrong := [k for k, x in extra.items() if np.ndim(x) and len(x) != length]:
            raise DataError(f"The design's {listing(wrong)} must have the data's {length} rows.")
        rows = np.where(np.arange(source.rows) < length, np.arange(source.rows), 0)
        weights = host_weights(source)
        if source.weights is not None and are_frequencies(weights, sampling_weights):
            # A row of weight w stands for w observations, and each needs its own draw.
            if (length := int(weights.sum())) > _MOST_ROWS:
                raise DataError(f"The weights stand for {length:,} rows: too many to draw.")
            rows = np.repeat(rows, weights.astype(int))
            rows = np.pad(rows, (0, bucket(length) - length), "edge")
            problem, source = (_expanded(p, rows, length) for p in (problem, source))
        extra, unread = jax.tree.map(lambda x: x[rows] if np.ndim(x) else x, (extra, unread))
    recipe = _Recipe(source.replace(values=truth.solution.values), unread, extra, key_data(key))
    recipe = recipe._replace(sampler=fingerprint_of(_redraw, problem, np.int64(0), recipe))
    fit = dataclasses.replace(fit, problems=Batch.of(problem))
    return varied(fit, np.zeros(replicates, int), _redraw, np.arange(replicates), recipe)


def _expanded(problem: Problem, rows: np.ndarray, length: int) -> Problem:
    columns = tuple(np.asarray(column)[rows] for column in problem.columns)
    return problem.replace(columns=columns, weights=None, length=np.int64(length))


def _unread(fit: Fit) -> dict[int, Any]:
    """`sample` may read what the likelihood does not. What cannot be had is NaN, never zero."""
    problem, source = fit.problems.groups[0], fit.source
    form = problem.form
    given: dict[int, Any] = {}
    if source is not None:
        data, member = source.data, source.member
        if member is not None and isinstance(data, list):
            data, member = data[member], None
        leaves, structure, _ = read(data)
        given = dict(enumerate(leaves)) if structure == form.structure else {}
    unread: dict[int, Any] = {}
    for k, leaf in enumerate(form.leaves):
        if k in form.used or not isinstance(leaf, Column):
            continue
        shape = (row_count(problem),) * form.rowwise + leaf.shape
        column = given.get(k)
        column = np.asarray(column if is_array(column) or type(column) in (int, bool) else np.nan)
        if member is not None and column.size > np.prod(shape):
            column = column[member]
        if column.size != np.prod(shape):
            column = np.full(shape, np.nan if column.ndim else column)
        unread[k] = column.reshape(shape).astype(float if np.isnan(column).any() else leaf.dtype)
    return unread


def _redraw(problem: Problem, number: Array, recipe: _Recipe) -> Problem:
    truth = recipe.truth
    leaves = [recipe.unread.get(k, x) for k, x in enumerate(jax.tree.leaves(truth.data()))]
    design = jax.tree.unflatten(truth.form.structure, leaves)
    if recipe.design:
        design = design | recipe.design if isinstance(design, dict) else recipe.design
    model = truth.model(truth.layout.unravel(truth.values))
    drawn, old = draw(model, key_for(recipe.key, number), None, design), problem.data()
    new = drawn
    if isinstance(old, dict) and isinstance(drawn, Mapping):
        new = old | {k: x for k, x in drawn.items() if k in old and x is not design.get(k)}
    found = jax.tree.leaves(new)
    columns = (
        [found[k] for k in problem.form.used] if len(found) == len(problem.form.leaves) else []
    )
    pairs = list(zip(columns, problem.columns, strict=False))
    if all(x is y for x, y in pairs) or any(jnp.size(x) != y.size for x, y in pairs):
        raise ModelError(
            f"{truth.layout.title} must draw data of the form that the fit reads, but it drew "
            f"{_form_of(drawn)} for {_form_of(old)}."
        )
    # What was missing stays missing, so that a replicate holds as much information as the data.
    cast = lambda x, y: jnp.where(is_missing(y), y, jnp.reshape(x, y.shape).astype(y.dtype))
    problem = problem.replace(columns=tuple(cast(x, y) for x, y in pairs))
    plain = problem.weights is None and problem.length is None
    return problem if plain else with_weights(problem, problem.row_weights())


def _form_of(data: Any) -> str:
    return str(jax.tree.map(lambda x: f"array{list(jnp.shape(x))}", data)).replace("'", "")
