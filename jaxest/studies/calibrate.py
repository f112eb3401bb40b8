"""A study at the user's own estimate and design."""

import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._types import Data, Generator, Seed, Targets
from jaxest.core.data.columns import as_arrays
from jaxest.core.effects.labels import with_numeric_labels
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError, listing
from jaxest.core.problem import Problem
from jaxest.core.simulate import draw
from jaxest.core.tables import Page
from jaxest.estimate.em.algorithm import em
from jaxest.estimate.fit import Fit
from jaxest.estimate.mle import mle
from jaxest.inference.guards import is_clustered, is_robust, require_estimate
from jaxest.inference.rows import host_weights, row_count
from jaxest.inference.sandwich import robust
from jaxest.studies.estimators import Estimator
from jaxest.studies.result import Study, with_error
from jaxest.studies.study import announce, conduct, make_plan

_EXCESS = 1.5  # intervals may miss this many times as often as they claim


def calibrate(
    fit: Fit,
    key: Seed = None,
    *,
    replicates: int = 2000,
    n: Any = None,
    design: Data = None,
    generator: Generator | None = None,
    targets: Targets | None = None,
    interval: Any = None,
    level: float = 0.95,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Any = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Calibration:
    """Whether a fit's intervals hold at its own sample size, if the fitted model is the truth.

    Each replicate keeps the fit's covariates, and is fitted as it was: by the same method, from
    the same start, with the same fixed values, prior and restarts.

    Args:
        fit: A single fit.
        key: A JAX key or an integer seed.
        replicates: The number of datasets.
        n: Another sample size than the fit's, or a list of them.
        design: Columns to add to the fit's data, such as censoring limits. With `n`, or as a
            function, it replaces them.
        generator: Draws each dataset, in place of the model and the fit's covariates.
        interval: As for `jx.study`. By default the fit's own: "wald", or "robust" with the
            same `adjust`.
        targets, level, checkpoint, executor, chunk_size, progress: As for `jx.study`.

    Returns:
        A study of the fit's own procedure, with a verdict on its intervals.

    Raises:
        DataError: If the fit is a batch or reached no maximum, or if it has clustered errors or
            sampling weights and there is no `interval`.

    Examples:
        >>> fit = jx.mle(jx.Exponential(), [1.0, 2.0, 3.0, 2.0])
        >>> check = jx.calibrate(fit, key=0)
        >>> print(check.trustworthy, check.table["coverage_all"].round(2))
        True [0.93]
    """
    require_estimate(fit, "calibrate")
    if fit.batched:
        raise DataError("calibrate takes one fit. Pick one from the batch, as in fits[0].")
    if n is None and (generator is not None or callable(design)):
        n = round(float(fit.nobs))
    elif n is None:
        design = _own_rows(fit, design)
        if fit.problems.groups[0].form.accepts_missing:
            design, generator = None, functools.partial(_with_gaps, design)
            n = round(float(fit.nobs))
    estimator, interval = _procedure(fit), _interval(fit) if interval is None else interval
    plan = make_plan(
        fit.model, n, key, {estimator.method.__name__: estimator}, targets, design, generator,
        None, interval, level, {},
    )  # fmt: skip
    result = conduct(plan, replicates, 0.0, checkpoint, executor, chunk_size, progress)
    calibration = Calibration(result.cells, result.level, plan=plan)
    announce(calibration)
    return calibration


def _with_gaps(design: Any, key: Any, n: int, truth: Any) -> Any:
    """What was missing stays missing, so that a replicate holds no more than the data do."""
    drawn = draw(truth, key, None, design)
    if isinstance(drawn, dict) and isinstance(design, dict):
        design = {name: design.get(name, 0.0) for name in drawn}
    elif isinstance(design, dict) and len(design) == 1:  # a table stands for its only column
        (design,) = design.values()
    return jax.tree.map(lambda new, old: jnp.where(np.isnan(old), np.nan, new), drawn, design)


def _own_rows(fit: Fit, extra: Any) -> Any:
    """The fit's data with the `extra` columns, each row as often as its weight says."""
    problem = fit.problems.groups[0].pooled()
    if fit.source is None:
        raise DataError("This fit does not hold the data as given. Pass n=, and any design=.")
    data, member = fit.source.data, fit.source.member
    data = data[member] if member is not None and isinstance(data, list) else data
    data = as_arrays(with_numeric_labels(fit.model, data))
    if member is not None and _is_stacked(data, problem):
        data = jax.tree.map(lambda x: x[member] if np.ndim(x) else x, data)
    if extra is not None:
        extra = as_arrays(extra)
        data = data | extra if isinstance(data, dict) and isinstance(extra, dict) else extra
    if not problem.form.rowwise or problem.weights is None:
        return data
    weights = host_weights(problem)[: row_count(problem)]
    if (weights % 1).any():
        raise DataError(
            "The fit's weights are not whole numbers, so they do not say which rows to draw. "
            "Pass n= with a design=, or a generator=."
        )
    return jax.tree.map(lambda x: np.repeat(x, weights.astype(int), 0) if np.ndim(x) else x, data)


def _is_stacked(data: Any, problem: Problem) -> bool:
    """Whether the data are those of a whole batch."""
    leaves = jax.tree.leaves(data, is_leaf=lambda x: x is None)
    given, stored = np.squeeze(leaves[problem.form.used[0]]), np.squeeze(problem.columns[0])
    return given.ndim > stored.ndim


def _procedure(fit: Fit) -> Estimator:
    """The call that made the fit."""
    problem, layout = fit.problems.groups[0], fit.layout
    unset: dict[str, Any] = dict.fromkeys(layout.unset)
    start = problem.model(layout.unravel(problem.values) | unset)
    fixed = {layout.names[k]: float(problem.values[k]) for k in np.flatnonzero(layout.fixed)}
    # The start holds the values that were set in the model.
    named = any(layout.fixed[layout.locate(name)].any() for name in unset)
    options: dict[str, Any] = {"fixed": fixed if named else list(fixed)}
    if layout.ties:
        options["tied"] = {tie.name: tie.fn for tie in layout.ties}
    if problem.penalties:
        options["prior"] = {term.key: term.distribution for term in problem.penalties}  # type: ignore[attr-defined]
    if isinstance(problem, Mixed):
        options |= {} if problem.integration.automatic else {"nodes": problem.integration.nodes}
        options |= {"reml": True} if problem.integration.coefficients else {}
    if (restarts := fit.restart_option) is not None:
        options["restarts"] = restarts
    return Estimator(em if fit.method.startswith("EM") else mle, start, **options)


def _interval(fit: Fit) -> Any:
    if is_clustered(fit) or fit.has_sampling_weights:
        raise DataError(
            f"This fit has errors from {fit.errors}, but the model draws independent rows of "
            "equal weight. Pass a generator=, and as interval= a function of the fit such as "
            "lambda fit: jx.robust(fit, clusters='id')."
        )
    if fit.adjust:
        return functools.partial(robust, adjust=fit.adjust)
    return "robust" if is_robust(fit) else "wald"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibration(Study):
    """A study of a fit's own procedure, with a verdict on its intervals."""

    @property
    def least_coverage(self) -> float:
        """The coverage that an interval needs: 0.925 for one of 95%."""
        return 1 - _EXCESS * (1 - self.level)

    @property
    def trustworthy(self) -> bool:
        """Whether every interval covers often enough. One that a fit fails to give is a miss."""
        return bool((self.table["coverage_all"] >= self.least_coverage).all())

    @property
    def message(self) -> str:
        """The verdict in words."""
        table, least = self.table, self.least_coverage
        coverage, error = np.nan_to_num(table["coverage_all"]), table["coverage_all_mcse"]
        labels = [name for name in ("estimator", "n") if len(set(table[name])) > 1]
        short = [
            " ".join([table["parameter"][k], *(f"[{x} {table[x][k]}]" for x in labels)])
            + f" covers {with_error(coverage[k], error[k])}"
            for k in np.flatnonzero(coverage < least)
        ]
        claim = f"The {100 * self.level:g}% intervals"
        if short:
            text = f"{claim} cannot be trusted here: {listing(short)}, short of {least:g}."
            if self.plan and {e.interval_name for e in self.plan.estimators.values()} == {"wald"}:
                text += " Try interval='profile'."
        else:
            text = f"{claim} can be trusted here, if the model is right"
            text += f": each covers at least {least:g}."
        count = table["replicates"]
        clear = np.abs(coverage - least) > 2 * np.sqrt(least * (1 - least) / count)
        if not (clear[coverage < least].any() if short else clear.all()):
            text += " That is within Monte Carlo error, so more replicates may change the verdict."
        return text

    def _page(self) -> Page:
        page = super()._page()
        return Page(f"Calibration of {self._title()}", page.table, [*page.notes, self.message])
