"""What the verbs that treat rows one by one share: scores, weights and cluster labels."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.mesh import on_host
from jaxest._runtime.tracing import is_tracer
from jaxest.core.data.frames import Unreadable, as_table, check_indexes
from jaxest.core.data.selection import numbered
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError, listing, rows_named
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Solution
from jaxest.optimize.derivatives import slopes_along


def has_scores(fit: Fit) -> bool:
    """Whether the likelihood is a sum of terms that the library can see."""
    if isinstance(problem := fit.problems.groups[0], Mixed):
        return problem.group_count > 1
    return problem.form.rowwise or fit.model.defines("log_likelihood_terms")


def scores(problem: Problem, free: Array, basis: Array, columns: tuple[Array, ...]) -> Array:
    """The derivative of each row's log density, or of each term, along each column of `basis`."""
    mode = problem.form.mode
    if not problem.form.rowwise:
        terms = lambda u: problem.terms(problem.params(u))
        return slopes_along(terms, free, basis, mode)

    def score(row: tuple[Array, ...]) -> Array:
        density = lambda u: problem.density(problem.params(u), row)
        return slopes_along(density, free, basis, "forward" if mode == "forward" else "reverse")

    return jax.vmap(score)(columns)


def row_scores(problem: Problem, solution: Solution, _: None = None) -> Array:
    """The scores of all the rows, in units in which the information is the identity."""
    return scores(problem, solution.free, solution.basis, problem.columns)


def term_count(problem: Problem) -> int:
    """How many rows one dataset has stored, or how many terms the model makes of it."""
    if problem.form.rowwise:
        return problem.rows
    return jax.eval_shape(lambda p: p.terms(p.layout.unravel(p.values)), problem).size


def term_weights(problem: Problem) -> Array:
    """The weight of each of those."""
    return problem.row_weights() if problem.form.rowwise else jnp.ones(term_count(problem))


def with_weights(problem: Problem, weights: Array) -> Problem:
    """The problem with these weights. A row of weight zero must not limit the support."""
    live = weights > 0
    source = jnp.where(live, jnp.arange(len(weights)), jnp.argmax(live))
    return problem.replace(columns=tuple(x[source] for x in problem.columns), weights=weights)


def row_count(problem: Problem) -> int:
    """How many rows one dataset was given with."""
    return problem.rows if problem.length is None else int(problem.length)


def host_weights(problem: Problem) -> np.ndarray:
    """The weight of each stored row of one dataset, without compiling anything."""
    weights = np.ones(problem.rows) if problem.weights is None else on_host(problem.weights)
    return np.where(np.arange(problem.rows) < row_count(problem), weights, 0)


def are_frequencies(weights: np.ndarray, sampling_weights: bool) -> bool:
    """Whether a row stands for that many observations. Fractions cannot be counts."""
    return not sampling_weights and bool((weights % 1 == 0).all())


def cluster_codes(fit: Fit, clusters: Any, lengths: list[int], live: Any = None) -> np.ndarray:
    """Number the clusters of each dataset from zero: (datasets, longest), padded with zeros.

    `live(k)` marks the rows of dataset k that count; the others need no label.
    """
    if isinstance(clusters, str):
        clusters = source_column(fit, clusters)
    apart = labels_apart(fit, clusters)
    for k, data in enumerate(_datasets(fit)):
        check_indexes(data=data, clusters=clusters[k] if apart else clusters)
    shared = None if apart else _numbered(clusters)
    codes = np.zeros((len(lengths), max(lengths)), int)
    for k, length in enumerate(lengths):
        found = _numbered(clusters[k]) if shared is None else shared
        if found.shape != (length,):
            raise DataError(
                f"clusters has shape {found.shape}, but needs one label for each of {length} rows."
                + " For groups, give the name of a column of the table." * bool(fit.labels)
            )
        counted = np.ones(length, bool) if live is None else live(k)[:length]
        if len(unlabelled := np.flatnonzero(counted & (found < 0))):
            raise DataError(f"The cluster label is missing in {rows_named(unlabelled.tolist())}.")
        codes[k, :length][counted] = np.unique(found[counted], return_inverse=True)[1]
    if not fit.batched and codes.max() == 0:
        raise DataError("All rows are in one cluster. The spread between clusters needs several.")
    return codes


def labels_apart(fit: Fit, clusters: Any) -> bool:
    """Whether each dataset of a batch has its own labels."""
    return fit.batched and len(clusters) == len(fit) and np.ndim(next(iter(clusters))) > 0


def _datasets(fit: Fit) -> list[Any]:
    """The fit's data as they were given: each of a listed batch, or else the one."""
    if fit.source is None:
        return []
    data, member = fit.source.data, fit.source.member
    if not (isinstance(data, list) and (fit.batched or member is not None)):
        return [data]
    return data if member is None else [data[member]]


def source_column(fit: Fit, name: str) -> Any:
    """A column of the data as the fit was given them."""

    def pick(data: Any) -> Any:
        data = as_table(data)
        if not isinstance(data, Mapping) or name not in data:
            known = f" They have {listing(list(data), 12)}." if isinstance(data, Mapping) else ""
            raise DataError(
                f"clusters names {name!r}, which is not a column of the fit's data.{known} "
                "An array with a label for each row works too."
            )
        if isinstance(data[name], Unreadable):
            raise DataError(f"clusters names {name!r}, which {data[name].reason}.")
        return data[name]

    if fit.source is None:
        return pick(None)
    data, member = fit.source.data, fit.source.member
    if isinstance(data, list) and (fit.batched or member is not None):
        return [pick(x) for x in data] if member is None else pick(data[member])
    column = pick(data)
    return column[member] if member is not None and np.ndim(column) > 1 else column


def _numbered(labels: Any) -> np.ndarray:
    """Labels of any kind as integers, with -1 where one is missing."""
    if is_tracer(labels):
        raise DataError("Cluster labels must be known when tracing: pass a NumPy array.")
    codes = numbered(labels)
    return codes[:, 0] if codes.shape[1:] == (1,) else codes
