"""The responses and covariates of a fit, as a picture of it over its data needs them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxest._runtime.batch import take
from jaxest._runtime.kernels import call_current
from jaxest._runtime.mesh import on_host
from jaxest.checking.response import Place, place_of, response_of
from jaxest.core.data.columns import column_keys
from jaxest.core.effects.coordinates import centred
from jaxest.core.effects.labels import columns_of
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.inference.bootstrap.parametric import Extras, extras_of, full_data
from jaxest.inference.rows import host_weights, row_count
from jaxest.plots import covariates as cv
from jaxest.plots.predictions import response_columns

_MOST_GROUPS = 6  # that are drawn without being asked for


class _Rows(NamedTuple):
    """The responses. A value that is not `exact` lies in (lower, upper]."""

    value: Any
    exact: Any
    lower: Any
    upper: Any
    trials: Any


def _observed(problem: Problem, extras: Extras, place: Place) -> _Rows | None:
    model = centred(problem.model(problem.layout.unravel(problem.values)), problem.form.effects)

    def one(row: Any) -> _Rows | None:
        if (response := response_of(model, row, place)) is None or response.value.ndim:
            return None
        exact, lower, upper = response.censoring or (True, response.value, response.value)
        return _Rows(response.value, exact, lower, upper, response.trials)

    return jax.vmap(one)(full_data(problem, extras))


class Observed:
    """A single fit's responses and covariates, on the rows that it used."""

    def __init__(
        self, fit: Fit, problem: Problem, observed: _Rows, extras: Extras, place: Place
    ) -> None:
        self.fit, self.extras, self.place = fit, extras, place
        self.problem, self.labels, self.steps = (
            problem,
            cv.mere_labels(fit),
            columns_of(fit.model)[1],
        )
        self.live = np.flatnonzero((host_weights(problem) > 0) & ~np.isnan(observed.value))
        self.rows, self.weights = take(observed, self.live), host_weights(problem)[self.live]
        self.table, self.count = cv.own_table(fit), row_count(problem)
        self.read = cv.columns_read(fit, self.table)
        outcome = response_columns(fit, self.table) if len(problem.columns) > 1 else self.read
        names = [name for name in self.read if name not in outcome]
        self.covariates = [
            (x.as_category() if x.name in self.labels else x).at(self.live)
            for x in cv.variables(self.table, names)
        ]
        self.explanatory = [x for x in self.covariates if x.name not in self.labels]

    @property
    def name(self) -> str:
        """That of the column which holds the response."""
        keys, exact = column_keys(self.problem.form.structure), self.rows.exact
        for k, column in zip(self.problem.form.used, self.problem.columns, strict=True):
            if exact.any() and np.array_equal(
                on_host(column)[self.live][exact], self.rows.value[exact]
            ):
                return keys[k] or cv.response_name(self.fit)
        return "response"

    def groups_by(self, by: Any, candidates: list[cv.Variable]) -> list[cv.Variable]:
        """The columns asked for, or else those of the `candidates` that have few values."""
        if by is None:
            return cv.grouping(candidates, _MOST_GROUPS)
        return [x.at(self.live) for x in cv.chosen_groups(by, self.table, self.count)]


def observed_in(fit: Fit) -> Observed | None:
    """None unless each row has one number that is known to be its response."""
    problem = fit.problems.groups[0].pooled().replace(values=fit.solution.values)
    if not problem.form.rowwise:
        return None
    extras = extras_of(problem, fit.source)
    rows = call_current(_observed, problem, extras, place := place_of(problem, extras))
    return None if rows is None else Observed(fit, problem, rows, extras, place)
