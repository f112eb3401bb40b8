"""Residuals of any model: from its own tails where it has them, and otherwise by simulation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import ndtri_exp

from jaxest._runtime.kernels import Kernel
from jaxest._types import Seed
from jaxest.checking.replicates import Setting, numbered_keys, run, summed, tally
from jaxest.checking.response import Place, place_of, response_of
from jaxest.core.data.groups import Division
from jaxest.core.effects.by_row import fitted_effects
from jaxest.core.effects.draws import draw_effects
from jaxest.core.effects.fields import with_effects
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.keys import key_data, key_for
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.inference.bootstrap.parametric import extras_of, full_data
from jaxest.inference.guards import has_estimate, require_estimate
from jaxest.inference.refits import members, stacked, unstacked
from jaxest.inference.rows import host_weights, row_count
from jaxest.models.wrapper import has_tails

KINDS = ("quantile", "pearson", "response")
DRAWS = 2000  # for each row of a model without tails
_BLOCK = 2048  # rows at a time, since a variance may hold thousands of terms for each
_PASSES = {"quantile": 16, "response": 1, "pearson": 256}


def residuals(fit: Fit, kind: str = "quantile", *, key: Seed = None) -> np.ndarray:
    """How far each row's response lies from what the fitted model expects of it.

    Args:
        fit: A fit, single or batched.
        kind: "quantile" residuals are standard normal under any model that is right. A count or a
            censored row gets a random one from the range that it allows. "response" is the value
            less its mean, and "pearson" divides that by its standard deviation. Those two
            take random effects at their fitted values, and quantile residuals average over them.
        key: A JAX key or an integer seed, for that randomisation and for any simulation.

    Returns:
        An array by row, after a batch's axis; for `by=`, by row of the long table, with no such
        axis. A response with several elements adds a last axis.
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
    first = problems[0].replace(values=values[0])
    kernel, passes = (
        evaluator(kind, place_of(first, extras[0]), DRAWS),
        passes_of(kind, first, DRAWS),
    )
    found: dict[int, np.ndarray] = {}
    places = fit.problems.places
    shapes = np.zeros(len(singles), int) if places is None else places.group
    for shape in np.unique(shapes):
        own = np.flatnonzero(shapes == shape)
        given = values[own], keys[own], [extras[k] for k in own], passes
        raw = run(fit.problems, own, kernel, *given)
        part = normal_scores(randomised(raw, random)) if kind == "quantile" else raw.residual(kind)
        found |= {k: of_live_rows(problems[k], x) for k, x in zip(own.tolist(), part, strict=True)}
    result = side_by_side([found[k] for k in range(len(singles))])
    result[~stacked(fit, has_estimate(fit))] = np.nan
    if not fit.batched and kind == "quantile" and np.isnan(result).all():
        raise ModelError(f"The tails or the draws of {fit.layout.title} are NaN at every row.")
    if fit.source is not None and fit.source.division is not None:
        return _in_long_table(result, [len(found[k]) for k in sorted(found)], fit.source.division)
    return unstacked(fit, result)


def _in_long_table(values: np.ndarray, lengths: list[int], division: Division) -> np.ndarray:
    """Values by group and row, at the places that the rows had before they were divided."""
    sizes = np.diff(division.ends, prepend=0)
    if not np.array_equal(lengths, sizes):
        raise DataError(
            "The model's residuals are not one for each row of the table. Take those of one "
            "group at a time, as in jx.residuals(fits.group(label))."
        )
    whole = np.full((division.length, *values.shape[2:]), np.nan)
    whole[division.order] = values[np.arange(values.shape[1]) < sizes[:, None]]
    return whole


def of_live_rows(problem: Problem, values: np.ndarray) -> np.ndarray:
    """Values by stored row, without the padding, and with NaN for rows that have no weight."""
    if not problem.pooled().form.rowwise:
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


def passes_of(kind: str, problem: Problem, draws: int) -> int:
    """About how many passes over the data the residuals take, which decides how they compile."""
    model = problem.model(problem.layout.unravel(problem.values))
    if kind == "quantile" and problem.form.effects:
        return draws
    exact = has_tails(model) or (kind == "response" and model.defines("expected_value"))
    return _PASSES[kind] if exact and problem.pooled().form.rowwise else draws


@functools.cache
def evaluator(kind: str, place: Place, draws: int) -> Kernel:
    """A kernel for `run`: the tails that `randomised` takes, or else `Moments`."""

    def evaluate(problem: Problem, setting: Setting) -> Any:
        if isinstance(problem, Mixed) and kind != "quantile":
            setting = setting._replace(effects=fitted_effects(problem))
        problem = problem.pooled()
        model = problem.model(problem.layout.unravel(problem.values))
        if problem.form.rowwise:
            if kind != "quantile":
                found = _by_row(problem, setting, functools.partial(_moments, kind, place))
            elif problem.form.effects:
                found = _marginal_tails(problem, setting, place, draws)
            else:
                found = _by_row(problem, setting, functools.partial(_tails, place))
            if found is not None:
                return found
        if not (model.defines("sample") or model.defines("sample_data")):
            raise _lacking(problem, kind)
        return _simulated(problem, setting, kind, draws)

    return evaluate


def _by_row(problem: Problem, setting: Setting, fn: Callable[[Any, Any], Any]) -> Any:
    """`fn(model, row)` at each row, where the model has the setting's effects; or None."""
    model = problem.model(problem.layout.unravel(problem.values))
    rows = jax.tree.map(jnp.asarray, full_data(problem, setting.extras))
    one = lambda x: fn(with_effects(model, x[1]) if x[1] else model, x[0])
    if jax.eval_shape(jax.vmap(one), (rows, setting.effects)) is None:
        return None
    return lax.map(one, (rows, setting.effects), batch_size=_BLOCK)


def _marginal_tails(problem: Problem, setting: Setting, place: Place, draws: int) -> Array | None:
    """The tails on average over new effects. Unlike drawn responses, they allow for censoring.

    None where drawn responses will do, as they take a fraction of the time.
    """
    model = problem.model(problem.layout.unravel(problem.values))

    def tails(own: Any, row: Any) -> Array | None:
        censored = getattr(response_of(own, row, place), "censoring", None) is not None
        return _tails(place, own, row) if censored or not own.defines("sample") else None

    def below(number: Any) -> Array | None:
        key, chains = key_for(setting.key, number), setting.extras.chains
        effects = draw_effects(model, key, problem.data(), problem.rows, chains)
        logs = _by_row(problem, setting._replace(effects=effects), tails)
        return None if logs is None else jnp.exp(logs[..., 0])

    if (shape := jax.eval_shape(below, 0)) is None:
        return None
    return _ranked(summed(problem, below, draws, shape.size), draws)


def _ranked(counts: Array, draws: int) -> Array:
    """The tails, from the number of draws below each end of a response on the last axis.

    The observation is one more draw, so its rank among them all is exactly uniform.
    """
    ends = counts + np.arange(2)
    return jnp.log(jnp.stack([ends, draws + 1 - ends], -1) / (draws + 1))


def _tails(place: Place, model: Any, row: Any) -> Array | None:
    response = response_of(model, row, place)
    if response is None or not response.has_tails:
        return None
    found = jax.vmap(response.both_tails)(response.bounds())
    return jnp.where(jnp.isnan(response.value), jnp.nan, found)


def _moments(kind: str, place: Place, model: Any, row: Any) -> Moments | None:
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
            known = _by_row(problem, setting, lambda own, row: own.expected_value(row))
            mean = known.reshape(mean.shape) if known.size == mean.size else mean
        return Moments(found.observed, mean, found.variance)
    counts = jnp.stack([found.below, found.below + found.equal], -1)
    return _ranked(jnp.where(jnp.isnan(found.mean)[..., None], jnp.nan, counts), draws)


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
