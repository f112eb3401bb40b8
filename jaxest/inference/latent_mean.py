"""What the data say of each row's latent variable."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest._runtime.kernels import call
from jaxest._runtime.traced import Traced
from jaxest._types import Data, Values
from jaxest.core.data.faults import describe_data
from jaxest.core.data.intake import take_in
from jaxest.core.errors import DataError, ModelError
from jaxest.core.latent.domains import as_domain
from jaxest.core.latent.marginal import conditional_mean, has_latent
from jaxest.core.latent.steps import each_row
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.inference.guards import require_estimate
from jaxest.inference.new_rows import like_source
from jaxest.inference.rows import host_weights, row_count


def latent_mean(
    fit: Fit, fn: Callable[[Array], Array] | None = None, *, data: Data = None
) -> Values:
    """E[Z | row] or E[fn(Z) | row] at the estimate, for each row.

    Args:
        fit: A fit of a model with `complete_log_prob` and `latent`. A batch gives a list.
        fn: A function of z that returns an array. `lambda z: z == 1` gives a probability.
        data: Other rows than the fit's own. Of its own, those that it left out get NaN.

    Returns:
        An array with a first axis of rows, and then the shape of z or of `fn(z)`.

    Raises:
        ModelError: If the model has no latent variable.
        DataError: If a single fit reached no maximum, or `data` cannot be used.
    """
    require_estimate(fit, "latent_mean")
    if fit.batched:
        return [_of_one(member, fn, data) for member in fit]
    return _of_one(fit, fn, data)


def _of_one(fit: Fit, fn: Callable[[Array], Array] | None, data: Any) -> np.ndarray:
    model, problem = fit.model, fit.problems.groups[0]
    if not (has_latent(model) and problem.form.rowwise):
        raise ModelError(
            f"jx.latent_mean needs complete_log_prob(row, z) and latent(row) from "
            f"{fit.layout.title}, and independent rows."
        )
    if data is not None:
        problem = take_in(model, like_source(fit, data)).batch.groups[0]
        if fault := describe_data(problem):
            raise DataError(fault)
    problem = problem.replace(values=fit.solution.values)
    traced = None if fn is None else Traced.of(fn, jax.eval_shape(_some_value, problem))
    means = np.array(call(_means, problem, traced))
    means[host_weights(problem) == 0] = np.nan
    return means[: row_count(problem)]


def _some_value(problem: Problem) -> Array:
    model = problem.model(problem.layout.unravel(problem.values))
    domain = as_domain(model.latent(problem.form.assemble([x[0] for x in problem.columns])))
    return domain.at(domain.rule(lambda point: -(point**2).sum(), 0).points[0])[0]


def _means(problem: Problem, fn: Traced | None) -> Array:
    of_z = lambda row, z: z if fn is None else fn(z)
    params = problem.layout.unravel(problem.values)
    return each_row(problem, params, lambda model, row: conditional_mean(model, row, of_z))
