"""Check the parts of a model's code against each other."""

import numbers
import warnings
from typing import Any

import jax
import numpy as np

from jaxest._runtime.tracing import tracing
from jaxest._types import Data, Fixed, Seed, Weights
from jaxest.core.data.columns import as_arrays
from jaxest.core.data.intake import take_in
from jaxest.core.effects.fields import effects_of
from jaxest.core.effects.labels import with_numeric_labels
from jaxest.core.errors import DataError, EstimationWarning, ModelError, check_count, listing
from jaxest.core.keys import key_data
from jaxest.core.layout import params_of
from jaxest.core.model import Model
from jaxest.core.simulate import simulate
from jaxest.estimate.em.step import has_steps
from jaxest.estimate.fit import Fit
from jaxest.estimate.mle import announce, assemble, prepare
from jaxest.estimate.solution import Reason
from jaxest.inference.audit.em import check_em, moves_fixed
from jaxest.inference.audit.findings import Audit, Finding
from jaxest.inference.audit.sampler import CHECKS, check_sampler

_ROWS = 500  # in a simulated dataset
_DRAWN_ROWS, _DRAWN_DATASETS = 50_000, 1000
_DRAWN_WORK = 2e7  # numbers that the draws' likelihood may take


def audit(
    model: Model | Fit,
    data: Data = None,
    key: Seed = None,
    *,
    n: int | None = None,
    design: Data = None,
    weights: Weights = None,
    fixed: Fixed | None = None,
    draws: int | None = None,
) -> Audit:
    """Test a model's sampler and EM steps against its likelihood, and name what is wrong.

    Args:
        model: A model at plausible values. With unset parameters, it is first fitted to `data`.
            A single fit stands for its model, data and fixed parameters.
        data: A dataset for the checks of EM, and the design of the draws. By default one is drawn.
        key: A JAX key or an integer seed.
        n: The number of rows in a drawn dataset; 500 by default.
        design: Covariates and censoring limits to draw with, in place of those of `data`.
        weights: How often each row of `data` occurs, or the name of a column that says so.
        fixed: Parameters that are not estimated, and so are not checked.
        draws: How many rows to draw, or datasets if the rows are dependent. More show smaller
            faults. By default up to 50,000 rows or 1,000 datasets.

    Returns:
        What each check found. It is true if some check was made and none failed.

    Raises:
        ModelError: If the model has neither a sampler nor EM steps.
        DataError: If there are no data, and a parameter is unset or there is no sampler.
        TypeError: Under `jit`, `vmap` or `grad`.

    Examples:
        >>> print(jx.audit(jx.Exponential(rate=1.7)).passed)
        True
    """
    if tracing():
        raise TypeError("jx.audit cannot run under jit, vmap or grad.")
    if _is_key(data):
        data, key = key, data
    if isinstance(model, Fit):
        model, data, weights, fixed = _unpack(model, data, weights, fixed)
    if not isinstance(model, Model):
        raise ModelError(f"jx.audit takes an instance of jx.Model or a fit, not {model!r}.")
    for name, count in (("n", n), ("draws", draws)):
        check_count(name, 2 if count is None else count, 2)
    samples = model.defines("sample") or model.defines("sample_data")
    steps = has_steps(model) and not effects_of(model)  # whose steps are the library's own
    if not (samples or steps):
        raise ModelError(
            f"jx.audit tests a sampler or EM steps against the likelihood, and "
            f"{type(model).__name__} has neither. Define sample(key, row=None)."
        )
    if unset := [name for name, value in params_of(model).items() if value is None]:
        if data is None:
            raise DataError(f"jx.audit needs a value for {listing(unset)}, or data to fit.")
        model = _fit(model, data, weights, fixed).model
    design = data if design is None else design
    n = (n or _ROWS) if design is None else None
    if data is None and not samples:
        raise DataError(f"{type(model).__name__} has no sampler, so jx.audit needs data.")
    example = simulate(model, key, n, design) if data is None else data

    findings = [Finding(CHECKS[1], None, "The model has no sampler.")]
    if samples:
        findings = _sampler_findings(model, example, design, n, draws, fixed, key)
    # The checks of EM hold on any data that the likelihood allows, even a faulty sampler's.
    if steps and (data is not None or findings[0].passed is not False):
        findings += _em_findings(model, example, weights, fixed)
    return Audit(type(model).__name__, tuple(findings))


def _is_key(x: Any) -> bool:
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return True
    raw = isinstance(x, jax.Array) and x.dtype == np.uint32 and x.shape == (2,)
    return raw or isinstance(x, numbers.Integral)


def _unpack(fit: Fit, data: Any, weights: Any, fixed: Any) -> tuple[Any, ...]:
    if fit.batched:
        raise DataError("jx.audit takes one fit. Pick one from the batch, as in fits[0].")
    fit.require_unchanged()
    if fixed is None:
        fixed = fit.layout.restrictions
    if data is None and fit.source is not None and fit.source.member is None:
        problem = fit.problems.groups[0]
        data = fit.source.data
        weights = None if problem.weights is None else problem.weights[: problem.length]
    return fit.model, data, weights, fixed


def _fit(model: Any, data: Any, weights: Any, fixed: Any) -> Fit:
    """The maximum likelihood fit, to data laid out as EM needs them."""
    intake = take_in(model, data, weights=weights, fixed=fixed, as_given=model.defines("e_step"))
    run = prepare(intake, None, None, 1000, None, False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EstimationWarning)
        return announce(assemble(intake, run, run.solve(), "maximum likelihood"))


def _sampler_findings(
    model: Any, example: Any, design: Any, n: int | None, draws: int | None, fixed: Any, key: Any
) -> list[Finding]:
    problem = take_in(model, example).batch.groups[0]
    work = problem.load().work if problem.form.effects else problem.form.row_work
    most = _DRAWN_ROWS if problem.form.rowwise else _DRAWN_DATASETS
    draws = draws or int(np.clip(_DRAWN_WORK / work, most / 10, most))
    if design is not None:
        model, design = model.prepare_data(design)
        design = as_arrays(with_numeric_labels(model, design))
    try:
        return check_sampler(model, design, n, draws, fixed, key_data(key))
    except DataError as refusal:  # censored data, say, do not show the limits of all rows
        return [Finding(CHECKS[1], None, str(refusal))]


def _em_findings(model: Any, data: Any, weights: Any, fixed: Any) -> list[Finding]:
    fit = _fit(model, data, weights, fixed)
    if moves_fixed(fit.problems.groups[0], model):
        fit = _fit(model, data, weights, None)
    found = check_em(model, fit)
    if fit.problems.groups[0].form.approximate:
        exact = bool(fit.solution.reason != Reason.INEXACT)
        detail, suspects = ("", ()) if exact else (fit.message, ("latent",))
        found.insert(0, Finding("sum or quadrature is accurate", exact, detail, suspects))
    return found
