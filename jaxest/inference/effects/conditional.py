"""What the data say of the effects at any rows: their mode, and its uncertainty.

The rows in question join the fit's with no weight. So a new group gets its prior, and a later step
of a chain gets its forecast, from the same factorisation.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch
from jaxest._runtime.kernels import call
from jaxest.core.data.frames import values_of
from jaxest.core.data.padding import bucket
from jaxest.core.effects.intake import live_rows
from jaxest.core.effects.joint import Joint
from jaxest.core.effects.labels import Levels, columns_of
from jaxest.core.effects.mode import mode_of
from jaxest.core.effects.problem import Integration, Mixed
from jaxest.core.effects.structure import grouping_of, padded
from jaxest.core.errors import DataError
from jaxest.estimate.effects.start import hidden_parameters
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Mark, among
from jaxest.inference.rows import row_count, source_column
from jaxest.optimize.derivatives import slopes_along
from jaxest.optimize.sparse.cholesky import selected_inverse


class Conditional(NamedTuple):
    """For each row, in the coordinates of its effects."""

    mode: Any
    slopes: Any  # of the mode, in each element of the parameters
    cov: Any  # given the parameters


def own_labels(fit: Fit) -> tuple[dict[str, np.ndarray], np.ndarray, int]:
    """A single fit's columns of labels as they were given, the rows that count, and how many."""
    problem, (groups, steps) = fit.problems.groups[0], columns_of(fit.model)
    length = row_count(problem)
    if fit.source is None and (groups or steps):
        raise DataError("This fit was made under a trace, so it does not hold its group labels.")
    column = lambda name: np.broadcast_to(values_of(source_column(fit, name)), length)
    return (
        {name: column(name) for name in (*groups, *steps)},
        live_rows(problem.weights, length),
        length,
    )


def conditional(fit: Fit, levels: Sequence[Levels], rows: np.ndarray) -> Conditional:
    """The `levels` have codes for the fit's `rows`, and then for the rows in question."""
    problem: Any = fit.problems.groups[0]
    count = len(levels[0].codes)
    grouping = grouping_of(problem.form.effects, levels, np.arange(count), 0, width=1)
    cells, own = np.argsort(grouping.rows[0])[len(rows) :], grouping.rows < len(rows)
    grouping = grouping._replace(rows=rows[np.where(own, grouping.rows, 0)], filled=own)
    (grouping,) = padded([grouping], bucket)
    problem = dataclasses.replace(problem, grouping=grouping, integration=Integration())
    with Batch.of(problem).compiling_for(1, 1):
        mode, slopes, inverse = call(_at_mode, problem, fit.solution.values)
    places, entries = grouping.cells.coordinates.T[cells], grouping.cells.entries.T[cells]
    lower = np.zeros((*places.shape, places.shape[1]))
    lower[:, *np.tril_indices(places.shape[1])] = inverse[entries]
    # An entry off the diagonal stands for two, so its slope is twice the covariance.
    return Conditional(mode[places], slopes[places], (lower + lower.mT) / 2)


def _at_mode(problem: Mixed, values: Array) -> tuple[Array, Array, Array]:
    layout = problem.layout
    joint = lambda moved: Joint(problem, layout.natural(moved, values), problem.columns)
    mode = lambda moved: mode_of(joint(moved)).free
    free = mode(values)
    slopes = slopes_along(mode, values, jnp.eye(layout.size), problem.form.mode)
    inverse = selected_inverse(problem.grouping.pattern, joint(values).expand(free).entries)
    return free, jnp.where(layout.fixed, 0, jnp.nan_to_num(slopes, posinf=0, neginf=0)), inverse


def limits_known(fit: Fit) -> Fit:
    """The fit with a variance or correlation on its boundary taken as known, as lme4 takes it."""
    solution, layout = fit.dense, fit.layout
    on_limit = among(solution.marks, Mark.AT_LOWER, Mark.AT_UPPER, Mark.EDGE)
    if not (fit.problems.groups[0].form.effects and on_limit.any()):
        return fit
    hidden = hidden_parameters(fit.problems)[0]
    known = on_limit & np.array([name in hidden for name in layout.slots])[layout.owners[0]]
    without = lambda factor: np.where(known[..., None], 0, factor)
    sandwich = fit.sandwich and fit.sandwich._replace(factor=without(fit.sandwich.factor))
    marks = np.where(known, Mark.REGULAR, solution.marks).astype(np.int8)
    solution = solution._replace(marks=marks, factor=without(solution.factor))
    return dataclasses.replace(fit, solution=solution, sandwich=sandwich)
