"""A test of fit whose null distribution allows for the estimation of the parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.batch import Batch
from jaxest._types import Data, Seed
from jaxest.checking.replicates import numbered_keys, run, undrawable
from jaxest.checking.residuals import evaluator, passes_of, randomised
from jaxest.checking.response import place_of
from jaxest.core.data.columns import as_arrays
from jaxest.core.data.groups import Split
from jaxest.core.data.selection import columns_in
from jaxest.core.errors import DataError, check_count
from jaxest.core.keys import key_data
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Reason, is_estimate
from jaxest.inference.bootstrap.parametric import expanded, extras_of, observation_rows, redrawn
from jaxest.inference.guards import caution, has_estimate, require_estimate, require_unclustered
from jaxest.inference.hypotheses import HypothesisTest
from jaxest.inference.refits import members, refit, unstacked
from jaxest.inference.rows import host_weights

_DRAWS = 200  # for each row of each replicate, in a model without tails
_TOLERANCE = 1e-3  # of a refit, in standard errors
_MOST_VALUES = 1 << 22  # residuals that are held at one time
_LEAST_LOG = -700.0  # an estimate on the edge of the support gives one row a tail of zero
_MANY_FAILURES = 0.05


def goodness_of_fit(
    fit: Fit, key: Seed = None, replicates: int = 999, *, design: Data = None
) -> HypothesisTest:
    """Test whether the data could have come from the fitted model.

    The statistic is Anderson and Darling's, on the quantile residuals. Its null distribution
    comes from datasets that are drawn from the fit and each fitted again.

    Args:
        fit: A fit, single or batched.
        key: A JAX key or an integer seed.
        replicates: The number of those datasets.
        design: Columns that drawing needs and the data lack, such as censoring limits. For
            `by=`, they have the rows of the long table.

    Returns:
        The statistic and its p-value; in a batch, for each dataset.

    Raises:
        DataError: If a single fit reached no maximum, if the fit has clustered errors, or if
            censored data lack their limits.
        ModelError: If the model has no `sample`.
    """
    require_estimate(fit, "goodness_of_fit")
    require_unclustered(fit, "jx.goodness_of_fit", "A random effect would put it in the model.")
    check_count("replicates", replicates)
    singles = members(fit)
    statistic = np.full(len(singles), np.nan)
    null = np.full((len(singles), replicates), np.nan)
    for number, single in enumerate(singles):
        if has_estimate(single):
            random = np.random.default_rng([*key_data(key).tolist(), number])
            sample = residual_sample(single, random, _own_design(fit, number, design), _DRAWS)
            measure = lambda logs, weights=sample.weights: anderson_darling(logs, weights)
            statistic[number] = measure(sample.logs[None])[0]
            found = sample.replicated(replicates, measure)
            null[number, : len(found)] = found
    # The data had an estimate, so they are compared with the replicates that have one too.
    tested, usable = ~np.isnan(statistic), (~np.isnan(null)).sum(1)
    p_value = (1 + (null >= statistic[:, None]).sum(1)) / (1 + usable)
    total, notes = tested.sum() * replicates, []
    if failed := total - usable.sum():
        notes.append(f"{failed:,} of {total:,} refits reached no maximum, and are left out.")
        if failed > _MANY_FAILURES * total:
            caution(notes[0])
    statistic, p_value, null = unstacked(fit, (statistic, np.where(tested, p_value, np.nan), null))
    source = f"that of {replicates:,} datasets drawn from the fit and fitted again"
    title = f"Anderson-Darling test of {fit.layout.title}"
    return HypothesisTest(title, statistic, np.nan, p_value, source, notes, null, fit.labels)


def _own_design(fit: Fit, number: int, design: Data) -> Data:
    """The design of one dataset: its own rows, if `by=` took it from a long table."""
    division = fit.source and fit.source.division
    if design is None or not division:
        return design
    design = as_arrays(design)
    if any(len(x) != division.length for x in columns_in(design)):
        raise DataError(f"The design must have the long table's {division.length:,} rows.")
    return Split(design, division.order, division.ends).part(number)


def anderson_darling(logs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The statistic of each sample of uniforms, from both their log tails: (samples, values, 2)."""
    order = np.argsort(logs[..., 0] - logs[..., 1], 1)
    logs = np.maximum(np.take_along_axis(logs, order[..., None], 1), _LEAST_LOG)
    shares = weights[order] / weights.sum()
    middle = np.cumsum(shares, 1) - shares / 2
    area = 2 * shares * (middle * logs[..., 0] + (1 - middle) * logs[..., 1])
    return -len(weights) * (1 + area.sum(1))


class ResidualSample(NamedTuple):
    """A fit's quantile residuals as one flat sample, with a value for each observation.

    Attributes:
        logs: Both log tails of each value.
        rows: The row of the data that each comes from.
        replicated: `replicated(count, summary)` draws so many datasets and fits them again. It
            stacks the summaries of their `logs`, without those whose fit failed.
    """

    logs: np.ndarray
    weights: np.ndarray
    rows: np.ndarray
    replicated: Callable[[int, Callable[[np.ndarray], np.ndarray]], np.ndarray]


def residual_sample(
    fit: Fit, random: np.random.Generator, design: Data, draws: int
) -> ResidualSample:
    """`draws` is the number for each row, if the residuals are found by simulation."""
    problem, sampling = fit.problems.groups[0], fit.has_sampling_weights
    rows = observation_rows(problem, sampling)
    extras = extras_of(problem, fit.source, design, rows)
    problem = expanded(problem, rows).replace(values=fit.solution.values)
    kernel = evaluator("quantile", place_of(problem, extras), draws)
    passes = passes_of("quantile", problem, draws)

    def evaluate(batch: Batch, items: np.ndarray, values: Any) -> np.ndarray:
        keys = numbered_keys(random, len(items))
        return randomised(run(batch, items, kernel, values, keys, extras, passes), random)

    (logs,) = evaluate(Batch.of(problem), np.zeros(1, int), problem.values[None])
    weights = host_weights(problem) if problem.pooled().form.rowwise else np.ones(len(logs))
    kept = (~np.isnan(logs[..., 0]).T & (weights > 0)).T
    if not kept.any():
        raise undrawable(fit.layout.title)
    stored = np.nonzero(kept)[0]

    def replicated(count: int, summary: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        batch = redrawn(fit, fit, int(random.integers(2**63)), count, design, sampling)
        solution: Any = refit(fit, batch, _TOLERANCE, None)
        if (solution.reason == Reason.BAD_DATA).all():
            raise undrawable(fit.layout.title)
        if not len(items := np.flatnonzero(is_estimate(solution.reason))):
            raise DataError(f"None of {count:,} datasets drawn from the fit could be fitted again.")
        pieces = np.array_split(items, min(1 + len(items) * logs.size // _MOST_VALUES, len(items)))
        return np.concatenate(
            [summary(evaluate(batch, some, solution.values[some])[:, kept]) for some in pieces]
        )

    return ResidualSample(
        logs[kept], weights[stored], stored if rows is None else rows[stored], replicated
    )
