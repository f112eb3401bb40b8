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
from jaxest.core.effects.by_row import chains_of
from jaxest.core.effects.draws import Chains
from jaxest.core.effects.intake import regrouped
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.form import Column, is_missing
from jaxest.core.keys import key_data, key_for
from jaxest.core.problem import Problem
from jaxest.core.simulate import draw
from jaxest.estimate.fit import Fit, Source
from jaxest.estimate.source import GroupedSource
from jaxest.inference.refits import Varied, varied
from jaxest.inference.rows import are_frequencies, host_weights, row_count, with_weights

_MOST_ROWS = 1 << 24
_BLOCK, _FEW_BLOCKS = 1024, 8  # rows drawn together, as a sampler's loop waits for its slowest


class Extras(NamedTuple):
    """What a sampler may read beside the likelihood's own columns, for each stored row."""

    unread: dict[int, Any]  # the leaves of the data that the likelihood does not read
    design: dict[str, Any]
    chains: Chains


class _Recipe(NamedTuple):
    truth: Problem  # its values are the estimate
    extras: Extras
    key: Any
    sampler: Fingerprint | None = None


def redrawn(
    fit: Fit, truth: Fit, key: Any, replicates: int, design: Any, sampling_weights: bool = False
) -> Varied:
    """The problem of the single `fit`, on each of `replicates` datasets drawn from `truth`."""
    problem, source = fit.problems.groups[0], truth.problems.groups[0]
    rows = observation_rows(problem if isinstance(problem, Mixed) else source, sampling_weights)
    extras = extras_of(source, truth.source, design, rows)
    problem, source = expanded(problem, rows), expanded(source, rows)
    recipe = _Recipe(source.replace(values=truth.solution.values), extras, key_data(key))
    recipe = recipe._replace(sampler=fingerprint_of(_redraw, problem, np.int64(0), recipe))
    fit = dataclasses.replace(fit, problems=Batch.of(problem))
    return varied(fit, np.zeros(replicates, int), _redraw, np.arange(replicates), recipe)


def observation_rows(problem: Problem, sampling_weights: bool = False) -> np.ndarray | None:
    """The row of each observation, if a row of weight w stands for w that each need a draw."""
    if problem.weights is None or not are_frequencies(w := host_weights(problem), sampling_weights):
        return None
    if isinstance(problem, Mixed) and w.max() <= 1:  # a row that does not count may be a step
        return None
    if (length := int(w.sum())) > _MOST_ROWS:
        raise DataError(f"The weights stand for {length:,} rows: too many to draw.")
    return np.repeat(np.arange(problem.rows), w.astype(int))


def extras_of(
    problem: Problem,
    source: Source | GroupedSource | None,
    design: Any = None,
    rows: np.ndarray | None = None,
) -> Extras:
    """The extras of one dataset, or of its expansion to these `rows`."""
    chains = chains_of(problem) if isinstance(problem, Mixed) else {}
    problem, extra = problem.pooled(), {} if design is None else as_arrays(design)
    if not isinstance(extra, dict):
        raise DataError("design holds named columns, such as censoring limits, to add to the data.")
    extra = {name: x for name, x in extra.items() if x is not None}
    extras = Extras(_unread(problem, source), extra, chains)
    if not problem.form.rowwise:
        return extras
    length, stored = row_count(problem), np.arange(problem.rows)
    if wrong := [k for k, x in extras.design.items() if np.ndim(x) and len(x) != length]:
        raise DataError(f"The design's {listing(wrong)} must have the data's {length} rows.")
    index = np.where(stored < length, stored, 0) if rows is None else _padded(rows)
    return jax.tree.map(lambda x: x[index] if np.ndim(x) else x, extras)


def _padded(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows, (0, bucket(len(rows)) - len(rows)), "edge")


def expanded(problem: Problem, rows: np.ndarray | None) -> Problem:
    """The problem with a row for each observation."""
    if rows is None:
        return problem
    if isinstance(problem, Mixed):
        return regrouped(problem, expanded(problem.pooled(), rows))
    columns = tuple(np.asarray(column)[_padded(rows)] for column in problem.columns)
    return problem.replace(columns=columns, weights=None, length=np.int64(len(rows)))


def _unread(problem: Problem, source: Source | GroupedSource | None) -> dict[int, Any]:
    """`sample` may read what the likelihood does not. What cannot be had is NaN, never zero."""
    form = problem.form
    given: dict[int, Any] = {}
    member = None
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


def full_data(problem: Problem, extras: Extras) -> Any:
    """The dataset, with the columns that the likelihood does not read."""
    leaves = [extras.unread.get(k, x) for k, x in enumerate(jax.tree.leaves(problem.data()))]
    return jax.tree.unflatten(problem.form.structure, leaves)


def _redraw(problem: Problem, number: Array, recipe: _Recipe) -> Problem:
    drawn = drawn_columns(problem, recipe.truth, recipe.extras, key_for(recipe.key, number))
    problem = problem.replace(columns=tuple(drawn.get(k, x) for k, x in enumerate(problem.columns)))
    # With effects, a row that does not count is never read.
    plain = isinstance(problem, Mixed) or (problem.weights is None and problem.length is None)
    return problem if plain else with_weights(problem, problem.row_weights())


def drawn_columns(
    problem: Problem, truth: Problem, extras: Extras, key: Array, effects: Any = None
) -> dict[int, Array]:
    """Those of the problem's columns that `truth` draws at its values, by their positions."""
    design = full_data(truth, extras)
    if extras.design:
        design = design | extras.design if isinstance(design, dict) else extras.design
    model = truth.model(truth.layout.unravel(truth.values))
    block = _BLOCK if truth.rows >= _FEW_BLOCKS * _BLOCK else None
    drawn, old = draw(model, key, None, design, effects, extras.chains, block), problem.data()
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
    return {k: cast(x, y) for k, (x, y) in enumerate(pairs) if x is not y}


def _form_of(data: Any) -> str:
    return str(jax.tree.map(lambda x: f"array{list(jnp.shape(x))}", data)).replace("'", "")
