"""Residuals of any model: from its own tails where it has them, and otherwise by simulation."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import ndtri_exp

from jaxest._runtime.kernels import Kernel
from jaxest._types import Seed
from jaxest.checking.replicates import Setting, numbered_keys, run, tally
from jaxest.checking.response import Place, place_of, response_of
from jaxest.core.errors import ModelError, listing
from jaxest.core.keys import key_data
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.inference.bootstrap.parametric import extras_of, full_data
from jaxest.inference.guards import has_estimate, require_estimate
from jaxest.inference.refits import members, stacked, unstacked
from jaxest.inference.rows import host_weights, row_count

KINDS = ("quantile", "pearson", "response")
DRAWS = 2000  # for each row of a model without tails
_BLOCK = 2048  # rows at a time, since a variance may hold thousands of terms for each
_PASSES = {"quantile": 1, "response": 1, "pearson": 256}


def residuals(fit: Fit, kind: str = "quantile", *, key: Seed = None) -> np.ndarray:
    """How far each row's response lies from what the fitted model expects of it.

    Args:
        fit: A fit, single or batched.
        kind: "quantile" residuals are standard normal under any model that is right. A count or a
            censored row gets a random one from the range that it allows. "response" is the value
            less its mean, and "pearson" divides that by its standard deviation.
        key: A JAX key or an integer seed, for that randomisation and for any simulation.

    Returns:
        An array by row, after a batch's axis; a response with several elements adds an axis.
        It is NaN for a row that the fit left out, beyond the end of a shorter dataset, for a
        failed fit in a batch, and for a censored row unless `kind` is "quantile".

    Raises:
        DataError: If a single fit reached no maximum.
        ModelError: If the model has neither `log_cdf` nor `sample`.
        ValueError: If `kind` is unknown.
    """
    require_estimate(fit, "residuals")
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {listing([*map(repr, KINDS)])}, and is {kind!r}.")
    random, singles = np.random.default_rng(key_data(key)), members(fit)
    problems = [single.problems.groups[0] for single in singles]
    extras = [extras_of(p, single.source) for p, single in zip(problems, singles, strict=True)]
    values, keys = stacked(fit, fit.solution.values), numbered_keys(random, len(singles))
    kernel = evaluator(kind, place_of(problems[0].replace(values=values[0]), extras[0]), DRAWS)
    found: dict[int, np.ndarray] = {}
    places = fit.problems.places
    shapes = np.zeros(len(singles), int) if places is None else places.group
    for shape in np.unique(shapes):
        own = np.flatnonzero(shapes == shape)
        given = values[own], keys[own], [extras[k] for k in own], _PASSES[kind]
        raw = run(fit.problems, own, kernel, *given)
        part = normal_scores(randomised(raw, random)) if kind == "quantile" else raw.residual(kind)
        found |= {k: of_live_rows(problems[k], x) for k, x in zip(own.tolist(), part, strict=True)}
    result = side_by_side([found[k] for k in range(len(singles))])
    result[~stacked(fit, has_estimate(fit))] = np.nan
    if not fit.batched and kind == "quantile" and np.isnan(result).all():
        raise ModelError(f"The tails or the draws of {fit.layout.title} are NaN at every row.")
    return unstacked(fit, result)


def of_live_rows(problem: Problem, values: np.ndarray) -> np.ndarray:
    """Values by stored row, without the padding, and with NaN for rows that have no weight."""
    if not problem.form.rowwise:
        return values
    return np.where(host_weights(problem) > 0, values.T, np.nan).T[: row_count(problem)]


def side_by_side(arrays: Sequence[np.ndarray], fill: Any = np.nan) -> np.ndarray:
    """Arrays on a new first axis, with the shorter ones filled up."""
    shape = np.max([x.shape for x in arrays], 0)
    whole = np.full((len(arrays), *shape), fill)
    for k, x in enumerate(arrays):
        whole[k][tuple(map(slice, x.shape))] = x
    return whole


def randomised(tails: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """log u and log(1 - u) on a last axis, for a uniform u between the two ends of each response.

    `tails` is (..., ends, tails). Keeping both tails keeps the digits of a far outlier.
    """
    share = random.uniform(size=(*tails.shape[:-2], 1))
    with np.errstate(invalid="ignore"):
        return np.logaddexp(np.log1p(-share) + tails[..., 0, :], np.log(share) + tails[..., 1, :])


def normal_scores(logs: np.ndarray) -> np.ndarray:
    """The standard normal quantile that has these two tails."""
    return np.where(logs[..., 0] < logs[..., 1], 1, -1) * ndtri_exp(logs.min(-1))


class Moments(NamedTuple):
    """Each response, with its mean and variance."""

    observed: Any
    mean: Any
    variance: Any

    def residual(self, kind: str) -> np.ndarray:
        with np.errstate(all="ignore"):
            return (self.observed - self.mean) / np.sqrt(self.variance if kind == "pearson" else 1)


@functools.cache
def evaluator(kind: str, place: Place, draws: int) -> Kernel:
    """A kernel for `run`: the tails that `randomised` takes, or else `Moments`."""

    def evaluate(problem: Problem, setting: Setting) -> Any:
        model = problem.model(problem.layout.unravel(problem.values))
        if problem.form.rowwise:
            exact = _tails if kind == "quantile" else functools.partial(_moments, kind)
            rows = jax.tree.map(jnp.asarray, full_data(problem, setting.extras))
            found = lax.map(lambda row: exact(model, row, place), rows, batch_size=_BLOCK)
            if found is not None:
                return found
        if not (model.defines("sample") or model.defines("sample_data")):
            raise _lacking(problem, kind)
        return _simulated(problem, setting, kind, draws)

    return evaluate


def _tails(model: Any, row: Any, place: Place) -> Array | None:
    response = response_of(model, row, place)
    if response is None or not response.has_tails:
        return None
    found = jax.vmap(response.both_tails)(response.bounds())
    return jnp.where(jnp.isnan(response.value), jnp.nan, found)


def _moments(kind: str, model: Any, row: Any, place: Place) -> Moments | None:
    response, has_mean = response_of(model, row, place), model.defines("expected_value")
    if response is None or not (response.has_tails or (has_mean and kind == "response")):
        return None
    mean, variance = (None, None) if has_mean and kind == "response" else response.moments()
    mean = jnp.reshape(model.expected_value(row), response.value.shape) if has_mean else mean
    return Moments(response.exact_value, mean, variance)


def _simulated(problem: Problem, setting: Setting, kind: str, draws: int) -> Array | Moments:
    found = tally(problem, setting, draws)
    if kind != "quantile":
        model, mean = problem.model(problem.layout.unravel(problem.values)), found.mean
        if problem.form.rowwise and model.defines("expected_value"):
            known = jax.vmap(model.expected_value)(full_data(problem, setting.extras))
            mean = known.reshape(mean.shape) if known.size == mean.size else mean
        return Moments(found.observed, mean, found.variance)
    # The observation is one more draw, so its rank among them all is exactly uniform.
    ends = jnp.stack([found.below, found.below + found.equal + 1], -1)
    ends = jnp.where(jnp.isnan(found.mean)[..., None], jnp.nan, ends)
    return jnp.log(jnp.stack([ends, draws + 1 - ends], -1) / (draws + 1))


def _lacking(problem: Problem, kind: str) -> ModelError:
    title = problem.layout.title
    if not problem.form.rowwise:
        return ModelError(
            f"{title} takes its data whole, so its residuals are found by simulation. "
            "Define sample_data(key, design)."
        )
    mean = "expected_value(row), " * (kind == "response")
    text = f"{kind.capitalize()} residuals need {mean}log_cdf(x) or sample(key, row) from {title}."
    if len(problem.form.used) > 1:
        text += (
            " With several columns, log_cdf takes the row, and the response is the column 'y' or "
            "the one that response_values(data) returns."
        )
    return ModelError(text)
