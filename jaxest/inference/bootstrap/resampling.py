"""The bootstrap: refits to resampled rows or clusters, or to data drawn from the fit."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._types import Column, Data, Seed, Targets
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError, check_count
from jaxest.core.keys import key_data
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Mark, Reason, Status
from jaxest.inference.bootstrap.parametric import redrawn
from jaxest.inference.bootstrap.result import Bootstrap, Plan, Units
from jaxest.inference.guards import (
    caution,
    caution_if_robust,
    is_clustered,
    require_estimate,
    require_rows,
    require_unclustered,
)
from jaxest.inference.quantity import quantity_of
from jaxest.inference.refits import Varied, members, refit_each, stacked, unstacked, varied
from jaxest.inference.rows import are_frequencies, host_weights, with_weights
from jaxest.inference.sandwich import unit_codes

_MOST_ROWS = 1 << 24  # of all the resamples that are held at one time
_TOLERANCE = 1e-3  # in standard errors; far below the Monte Carlo error


def bootstrap(
    fit: Fit,
    key: Seed = None,
    replicates: int = 2000,
    *,
    fn: Targets | None = None,
    clusters: Column | str | None = None,
    parametric: bool = False,
    design: Data = None,
    sampling_weights: bool = False,
    progress: bool | None = None,
) -> Bootstrap:
    """Refit to resampled data. Each refit gets the full verdict, and failures are counted.

    Args:
        fit: A converged fit, single or batched. The clusters and sampling weights of `jx.robust`
            carry over.
        key: A JAX key or an integer seed.
        replicates: The number of refits to each dataset.
        fn: A name or a function of the model to describe. By default, every parameter.
        clusters: A label for each row, or the name of a column of them, to resample whole clusters.
            By default those of the fit's errors, or the independent groups of its random effects.
        parametric: Whether to draw new data from the fitted model, keeping the covariates.
        design: For parametric draws, columns to add to the data, such as censoring limits.
        sampling_weights: Whether rows carry their weights with them. By default whole-number
            weights are frequencies, and the observations that they count are resampled.
        progress: Whether to show a bar. By default one appears after two seconds.

    Returns:
        The refits, with their errors and intervals. Failed refits give an `EstimationWarning`.

    Raises:
        DataError: If a single fit did not converge, if `fn` names no parameter, or if a fit with
            clustered errors is to be drawn from.
        ValueError: If `clusters` comes with `parametric`, or `design` without it.

    Examples:
        >>> fit = jx.mle(jx.Exponential(), [1.0, 2.0, 3.0, 2.0])
        >>> result = jx.bootstrap(fit, key=0, replicates=200)
        >>> print(result.estimates["rate"].shape, result.conf_int()["rate"].shape)
        (200,) (2,)
    """
    require_estimate(fit, "bootstrap")
    check_count("replicates", replicates, 2)
    if not (fit.batched or fit.converged):
        raise DataError(f"No refit can converge where the fit is not identified. {fit.message}")
    if parametric and clusters is not None:
        raise ValueError("A parametric bootstrap draws from the model, so it takes no clusters.")
    if design is not None and not parametric:
        raise ValueError("design is for drawing from the model, so it needs parametric=True.")
    if parametric:
        require_unclustered(fit, "A parametric bootstrap", "Leave parametric out to resample them.")
        caution_if_robust(fit, "bootstrap with parametric=True")
    if grouped := isinstance(problem := fit.problems.groups[0], Mixed):
        if not parametric:
            problem.require_groups(
                "Resampling", "Pass parametric=True for the parametric bootstrap."
            )
    elif not parametric:
        require_rows(fit, "Resampling", "Pass parametric=True, which needs sample_data.")
    quantity, singles = quantity_of(fit, fn), members(fit)
    clustered = clusters is not None or is_clustered(fit)
    codes = _own_codes(fit) if clustered and clusters is None else unit_codes(fit, clusters)
    sampling_weights = sampling_weights or fit.has_sampling_weights
    units = _groups(singles, codes) if grouped else _units(singles, codes, sampling_weights)
    values = np.full((len(singles), replicates, fit.layout.size), np.nan)
    status = np.full(values.shape[:2], Status.NOT_FINITE)

    def variations(number: int, single: Fit) -> Iterable[Varied]:
        random = np.random.default_rng([*key_data(key).tolist(), number])
        if parametric:
            seed = int(random.integers(2**63))
            return [redrawn(single, single, seed, replicates, design, sampling_weights)]
        if codes is None and (units[number].counts == 1).all():
            # The datasets of a batch keep one length, so that they share compiled code.
            rows = single.problems.groups[0].rows if fit.batched else None
            return _picked(single, rows, random, replicates)
        return _counted(single, units[number], random, replicates)

    jobs = ((k, x) for k, one in enumerate(singles) if one.converged for x in variations(k, one))
    done = np.zeros(len(singles), int)
    for number, batch, solution in refit_each(fit, jobs, _TOLERANCE, progress):
        refits = Fit(singles[number].problems, solution)
        own = number, slice(done[number], done[number] + len(batch.origins))
        values[own], status[own], done[number] = _limits_of(refits), refits.status, own[1].stop
    scheme = "clusters" if clustered else "groups" if grouped else "rows"
    plan = Plan("draws from the fitted model" if parametric else f"resampled {scheme}", units)
    values, status = unstacked(fit, (values, status))
    result = Bootstrap.of(fit, plan, values, status, quantity)
    if text := result.trouble():
        caution(text)
    return result


def _limits_of(refits: Fit) -> np.ndarray:
    """Each refit's estimates, which are infinite if they ran off; NaN if it has none."""
    marks, ran_off = refits.solution.marks, refits.solution.reason == Reason.RUNS_OFF
    ends = np.select(
        [marks == Mark.RISES, marks == Mark.FALLS], refits.layout.bounds[::-1], refits.flat_params
    )
    return np.where((refits.converged | ran_off)[:, None], ends, np.nan)


def _own_codes(fit: Fit) -> np.ndarray:
    """The clusters of the fit's errors."""
    if fit.sandwich is None or fit.sandwich.clusters is None:
        raise DataError(
            "This fit has clustered errors, but an earlier release stored it without its clusters. "
            "Pass them again as clusters=."
        )
    return stacked(fit, fit.sandwich.clusters)


def _groups(singles: list[Fit], codes: Any) -> list[Units]:
    """Random effects leave whole groups to resample, each of which is one term."""
    units = []
    for single, own in zip(singles, codes, strict=True):
        counts = single.problems.groups[0].grouping.counts[1:]  # type: ignore[attr-defined]
        units.append(Units(own[: len(counts)], counts, np.ones(own.max() + 1)))
    return units


def _units(singles: list[Fit], codes: Any, sampling_weights: bool) -> list[Units]:
    problems = [single.problems.groups[0] for single in singles]
    if sampling_weights and problems[0].weights is None:
        raise DataError("sampling_weights=True marks the fit's weights, but this fit has none.")
    weights = [host_weights(problem) for problem in problems]
    if codes is not None:
        return [
            Units(c[: len(w)], w, np.ones(c.max() + 1)) for c, w in zip(codes, weights, strict=True)
        ]
    units = []
    for weight in weights:
        live = weight > 0
        codes = np.maximum(np.cumsum(live) - 1, 0)
        if are_frequencies(weight, sampling_weights):
            units.append(Units(codes, live * 1.0, weight[live]))
        else:
            units.append(Units(codes, weight, np.ones(live.sum())))
    return units


def _picked(
    fit: Fit, rows: int | None, random: np.random.Generator, replicates: int
) -> Iterator[Varied]:
    """Resamples as row numbers. Unless `rows` is given, they have little padding to evaluate."""
    live = np.flatnonzero(host_weights(fit.problems.groups[0]) > 0)
    step = 1 << max(len(live).bit_length() - 4, 2)
    rows, kind = (
        rows or -(-len(live) // step) * step,
        np.min_scalar_type(max(int(live[-1]) + 1, 256)),
    )
    for count in _shares(replicates, rows):
        picks = random.integers(len(live), size=(count, rows), dtype=kind)
        picks = picks if live[-1] < len(live) else live.astype(kind)[picks]
        picks[:, len(live) :] = picks[:, :1]  # padding must not bring a row of its own
        yield varied(fit, np.zeros(count, int), _with_rows, picks, np.int64(len(live)))


def _counted(
    fit: Fit, units: Units, random: np.random.Generator, replicates: int
) -> Iterator[Varied]:
    """Resamples as weights: how often each cluster, or each row's observations, were drawn."""
    total = units.counts.sum()
    for count in _shares(replicates, len(units.codes)):
        times = random.multinomial(int(total), units.counts / total, count)
        yield varied(fit, np.zeros(count, int), _reweighted, times[:, units.codes] * units.weights)


def _shares(replicates: int, rows: int) -> list[int]:
    most = max(_MOST_ROWS // rows, 2)
    return [min(most, replicates - first) for first in range(0, replicates, most)]


def _with_rows(problem: Problem, rows: Array, length: Array) -> Problem:
    pick = lambda x: x.at[rows].get(mode="promise_in_bounds")
    columns, weights = jax.tree.map(pick, (problem.columns, problem.weights))
    return problem.replace(columns=columns, weights=weights, length=length)


def _reweighted(problem: Problem, weights: Array, _: None) -> Problem:
    if isinstance(problem, Mixed):
        return problem.counting(jnp.append(0, weights))
    return with_weights(problem, weights)
