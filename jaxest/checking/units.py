"""What cross-validation leaves out: the independent terms of a likelihood, one at a time.

They are rows, or groups of rows that share random effects. All that the estimators of `loo` know
of the difference is here.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch
from jaxest._runtime.kernels import call
from jaxest.core.effects.by_row import groups_of
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError, ModelError
from jaxest.core.problem import Problem
from jaxest.estimate.criteria import weight_unit
from jaxest.inference.rows import are_frequencies, host_weights, row_count, with_weights


class TooFewUnits(DataError):
    """Nothing would be left to fit."""


@dataclasses.dataclass(frozen=True)
class Units:
    """The units of one dataset.

    Attributes:
        index: The place of each among `problem.terms`.
        weights: Its weight in the likelihood.
        removed: How much of that to leave out: one observation of a frequency, or else it all.
        counts: How many observations it is worth in a total.
        length: How many places a result by unit has, with those that the fit left out.
        of_rows: If the units are groups, that of each row, or -1 for a row that does not count.
    """

    index: np.ndarray
    weights: np.ndarray
    removed: np.ndarray
    counts: np.ndarray
    length: int
    of_rows: np.ndarray | None = None

    def spread(self, values: Any, fill: Any = np.nan) -> np.ndarray:
        """A value for each unit, at its row; groups stay in their order."""
        whole = np.full(self.length, fill)
        whole[self.index if self.of_rows is None else ...] = values
        return whole


def require_units(problem: Problem) -> None:
    """Refuse a likelihood whose terms are not independent."""
    if isinstance(problem, Mixed):
        if problem.integration.coefficients:
            raise ModelError(
                "jx.loo needs the density of each group, and a restricted likelihood is that of "
                "contrasts between them. Fit with reml=False."
            )
        problem.require_groups("jx.loo", "Compare fits by AIC, or posteriors by jx.bayes_factor.")
    elif not problem.form.rowwise:
        raise ModelError(
            f"jx.loo leaves out independent rows, but {problem.layout.title} defines its "
            "likelihood on the whole data. Define log_prob(row) if the rows are independent."
        )


def units_of(problem: Problem, sampling_weights: bool = False) -> Units:
    """The rows that have weight, or their independent groups."""
    if isinstance(problem, Mixed):
        if len((groups := groups_of(problem)).terms) < 2:
            raise TooFewUnits("jx.loo needs at least two independent groups.")
        ones = np.ones(len(groups.terms))
        return Units(groups.terms, ones, ones, ones, len(ones), groups.of_rows)
    index = np.flatnonzero(weights := host_weights(problem))
    weights = weights[index]
    removed = np.ones(len(index)) if are_frequencies(weights, sampling_weights) else weights
    if weights.sum() <= removed[0]:
        raise TooFewUnits("jx.loo needs at least two observations.")
    counts = weights / weight_unit(problem, sampling_weights)
    return Units(index, weights, removed, counts, row_count(problem))


def reweighted(problem: Problem, change: tuple[Array, Array], _: None = None) -> Problem:
    """The problem with one unit at a new weight. `change` is its place and that weight."""
    if isinstance(problem, Mixed):
        return problem.counting(
            jnp.asarray(problem.grouping.counts).at[change[0] + 1].set(change[1])
        )
    return with_weights(problem, problem.row_weights().at[change[0]].set(change[1]))


def variations(problem: Problem, index: np.ndarray, weights: np.ndarray) -> Batch[Any]:
    """A batch that holds the problem `reweighted` at each of these places."""
    if isinstance(problem, Mixed):
        counts = np.tile(problem.grouping.counts, (len(index), 1))
        counts[np.arange(len(index)), index + 1] = weights
        return dataclasses.replace(Batch.of(problem), groups=(problem.counting(counts),))
    columns, stacked = call(_reweighted_rows, problem, (index, weights))
    one = Batch.of(problem.replace(weights=stacked[0]))
    return dataclasses.replace(one, groups=(problem.replace(columns=columns, weights=stacked),))


def _reweighted_rows(problem: Problem, changes: tuple[Array, Array]) -> tuple:
    return jax.vmap(lambda change: ((p := reweighted(problem, change)).columns, p.weights))(changes)


def own_terms(problem: Problem, index: Array, free: Array) -> Array:
    """The term of each unit in `index`, at free coordinates of its own."""
    if isinstance(problem, Mixed):
        return jax.vmap(lambda u, k: problem.terms(problem.params(u))[k])(free, index)
    rows = tuple(jnp.asarray(column)[index] for column in problem.columns)
    return jax.vmap(lambda u, row: problem.density(problem.params(u), row))(free, rows)
