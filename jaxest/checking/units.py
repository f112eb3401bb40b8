"""What cross-validation leaves out: the independent terms of a likelihood, one at a time.

All that the estimators of `loo` know of rows is here.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.errors import DataError, ModelError
from jaxest.core.problem import Problem
from jaxest.estimate.criteria import weight_unit
from jaxest.inference.rows import are_frequencies, host_weights, row_count, with_weights


@dataclasses.dataclass(frozen=True)
class Units:
    """The units of one dataset.

    Attributes:
        index: The place of each among `problem.terms`.
        weights: Its weight in the likelihood.
        removed: How much of that to leave out: one observation of a frequency, or else it all.
        counts: How many observations it is worth in a total.
        length: How many places a result by unit has, with those that the fit left out.
    """

    index: np.ndarray
    weights: np.ndarray
    removed: np.ndarray
    counts: np.ndarray
    length: int

    def spread(self, values: Any, fill: Any = np.nan) -> np.ndarray:
        """A value for each unit, at its place in the data."""
        whole = np.full(self.length, fill)
        whole[self.index] = values
        return whole


def require_units(problem: Problem) -> None:
    """Refuse a likelihood whose terms are not independent."""
    if not problem.form.rowwise:
        raise ModelError(
            f"jx.loo leaves out independent rows, but {problem.layout.title} defines its "
            "likelihood on the whole data. Define log_prob(row) if the rows are independent."
        )


def units_of(problem: Problem, sampling_weights: bool = False) -> Units:
    """The rows that have weight."""
    index = np.flatnonzero(weights := host_weights(problem))
    weights = weights[index]
    removed = np.ones(len(index)) if are_frequencies(weights, sampling_weights) else weights
    if weights.sum() <= removed[0]:
        raise DataError("jx.loo needs at least two observations.")
    counts = weights / weight_unit(problem, sampling_weights)
    return Units(index, weights, removed, counts, row_count(problem))


def reweighted(problem: Problem, change: tuple[Array, Array], _: None = None) -> Problem:
    """The problem with one unit at a new weight. `change` is its place and that weight."""
    return with_weights(problem, problem.row_weights().at[change[0]].set(change[1]))


def own_terms(problem: Problem, index: Array, free: Array) -> Array:
    """The term of each unit in `index`, at free coordinates of its own."""
    rows = tuple(jnp.asarray(column)[index] for column in problem.columns)
    return jax.vmap(lambda u, row: problem.density(problem.params(u), row))(free, rows)
