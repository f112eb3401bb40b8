"""Standard errors that stay valid when the model is wrong."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.tracing import namespace, tracing
from jaxest._types import Column
from jaxest.core.data.padding import bucket
from jaxest.core.errors import DataError, ModelError
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Solution
from jaxest.inference.guards import require_estimate
from jaxest.inference.quantity import information_factor
from jaxest.inference.rows import (
    cluster_codes,
    has_scores,
    host_weights,
    row_count,
    row_scores,
    scores,
)


def robust(
    fit: Fit,
    clusters: Column | str | None = None,
    *,
    sampling_weights: bool = False,
    adjust: bool = False,
) -> Fit:
    """The same fit with the sandwich covariance.

    Args:
        fit: A fit, single or batched, of a row model or of one with `log_likelihood_terms`.
        clusters: A label for each row, or the name of a column of them. Rows with the same label
            may be dependent.
        sampling_weights: Whether the fit's weights are inverse sampling probabilities, which
            enter the scores' variance squared. By default they are frequencies.
        adjust: Whether to multiply the covariance by m / (m - 1), for m rows or clusters.

    Returns:
        A fit with the same estimates, whose errors carry over to what is derived from it.

    Raises:
        ModelError: If the likelihood has no term for each row or step.
        DataError: If a single fit reached no maximum, or has no weights for `sampling_weights`.
    """
    require_estimate(fit, "robust", traceable=True)
    problem = fit.problems.groups[0]
    if not has_scores(fit):
        raise ModelError(
            f"Robust errors need a score for each row, but {fit.layout.title} defines its "
            "likelihood on the whole data. Define log_likelihood_terms(data), with one term for "
            "each step or independent group."
        )
    if sampling_weights and problem.weights is None:
        raise DataError("sampling_weights=True marks the fit's weights, but this fit has none.")
    if clusters is None:
        errors = "the sandwich estimator" + " with sampling weights" * bool(sampling_weights)
        factor, spread, units = fit.map(_by_rows, np.bool_(sampling_weights), fit.dense)
    else:
        codes = _codes(fit, clusters)
        counts = codes.max(1) + 1
        errors = f"the sandwich estimator over {'' if fit.batched else f'{counts[0]:,} '}clusters"
        each = fit.dense, codes if fit.batched else codes[0]
        factor, spread = fit.map(_by_clusters(bucket(int(counts.max()))), None, each)
        units = counts if fit.batched else counts[0]

    xp = namespace()
    with np.errstate(all="ignore"):
        usable = (xp.isfinite(spread).all((-1, -2)) & (units > 1))[..., None, None]
        sizes, axes = xp.linalg.eigh(xp.where(usable, spread, 0))
        sizes = xp.maximum(sizes, 0) * ((units / (units - 1))[..., None] if adjust else 1)
        factor = xp.where(usable, factor @ (axes * xp.sqrt(sizes)[..., None, :]), np.nan)
    # The basis stays that of the likelihood, which refits and a second call to robust need.
    return dataclasses.replace(fit, solution=fit.dense._replace(factor=factor), errors=errors)


def _by_rows(problem: Problem, solution: Solution, squared: Array) -> tuple[Array, Array, Array]:
    def sums(columns: tuple[Array, ...], weights: Array | None) -> tuple[Array, Array]:
        found = scores(problem, solution.free, solution.basis, columns)
        if weights is None:
            return found.T @ found, jnp.asarray(len(found), float)
        counts = jnp.where(squared, weights > 0, weights)
        return found.T * jnp.where(squared, weights**2, weights) @ found, counts.sum()

    spread, units = problem.total(sums)
    return information_factor(problem, solution), spread, units


@functools.cache
def _by_clusters(room: int) -> Any:
    def by_clusters(problem: Problem, each: tuple[Solution, Array], _: None) -> tuple[Array, Array]:
        solution, codes = each
        found = row_scores(problem, solution)
        found = found * problem.row_weights()[:, None] if problem.form.rowwise else found
        totals = jax.ops.segment_sum(found, codes[: len(found)], room)
        return information_factor(problem, solution), totals.T @ totals

    return by_clusters


def _codes(fit: Fit, clusters: Any) -> np.ndarray:
    """The cluster of each stored row, or term, of each dataset."""
    members = [fit.problems.member(k).groups[0] for k in range(len(fit) if fit.batched else 1)]
    first = members[0]
    if not first.form.rowwise:
        terms = lambda p: jax.eval_shape(lambda p: p.terms(p.layout.unravel(p.values)), p).size
        ragged = fit.problems.places is not None
        lengths = list(map(terms, members)) if ragged else [terms(first)] * len(members)
        return cluster_codes(fit, clusters, lengths)
    if tracing():  # lengths and weights may be unknown, so the labels are taken as they come
        codes = cluster_codes(fit, clusters, [np.shape(clusters)[-1]] * len(members))
    else:
        live = lambda k: host_weights(members[k]) > 0
        codes = cluster_codes(fit, clusters, list(map(row_count, members)), live)
    return np.pad(codes, [(0, 0), (0, max(p.rows for p in fit.problems.groups) - codes.shape[1])])
