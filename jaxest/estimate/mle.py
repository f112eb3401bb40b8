"""Maximum likelihood."""

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxest._runtime.batch import take
from jaxest._runtime.devices import resident
from jaxest._runtime.tracing import tracing
from jaxest._types import Data, Fixed, Prior, Seed, Tied, Weights
from jaxest.core.data.grouping import take_in_groups
from jaxest.core.data.intake import Intake
from jaxest.core.errors import DataError, EstimationWarning, check_count
from jaxest.core.keys import key_data
from jaxest.core.labels import member_name
from jaxest.core.model import Model
from jaxest.estimate.effects.finish import finished, inexact
from jaxest.estimate.effects.start import pooled_start
from jaxest.estimate.fit import Fit
from jaxest.estimate.pipeline import Run
from jaxest.estimate.search.rule import searched
from jaxest.estimate.solution import (
    MAX_ITER,
    Reason,
    Settings,
    Solution,
    Status,
    all_regular,
    default_tolerance,
)
from jaxest.estimate.source import source_of
from jaxest.estimate.summary import offer
from jaxest.estimate.verdict.messages import impossible_rows


def mle(
    model: Model | Sequence[Model],
    data: Data,
    *,
    weights: Weights = None,
    by: Any = None,
    fixed: Fixed | None = None,
    tied: Tied | None = None,
    prior: Prior | None = None,
    missing: str = "error",
    restarts: int | None = None,
    key: Seed = None,
    batched: bool | Sequence[str] = False,
    max_iter: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
    optimizer: Any = None,
    nodes: int | None = None,
    reml: bool = False,
) -> Fit:
    """Fit a model by maximum likelihood, and say whether the estimate is a regular maximum.

    Args:
        model: A `jx.Model`. Where parameters are unset, the fit searches for the highest maximum.
            If all are set, it finds the one that they lead to, and warns if it sees a higher one.
        data: An array, a dict or tuple of arrays, or a data frame, with rows on the first axis.
        weights: How often each row occurs, or the name of a column that says so.
        by: A column's name, a list of them, or an array of labels. Each group gets its own fit.
        fixed: Values by name, such as {"shape": 2.0}; or names to hold at the model's values.
        tied: For a name such as "scale" or "beta[0]", the function of the model that it equals.
        prior: Distributions by name. The fit is then the posterior mode.
        missing: What to do with a row that has NaN in a column that the model reads: "error"
            raises, and "drop" leaves it out.
        restarts: 1 turns the search off. A larger number adds that many starts to it.
        key: A JAX key or an integer seed for the search and the restarts.
        batched: True if the data and weights have a leading axis of datasets or are lists, or
            if the data are a dict of tables; or which of "data", "model" and "weights" do.
        max_iter: The most steps to take; 4,000 by default.
        tol: The distance from the maximum to stop within, in standard errors; 1e-6 by default.
        progress: Whether to show a bar. By default one appears after two seconds.
        optimizer: An optax optimiser to run first. Newton's method finishes and judges the fit.
        nodes: For random effects, the number of quadrature nodes in each dimension; 1 is Laplace's
            approximation. By default the fit chooses the number and checks it.
        reml: For random effects, whether to maximise the restricted likelihood.

    Returns:
        A `Fit` with estimates, standard errors and a status. In a batch, each has a leading axis.
        A fit that is not a regular maximum gives an `EstimationWarning`.

    Raises:
        DataError: If the data, the weights, the start or a name cannot be used.
        ModelError: If the model's code cannot be traced, or lacks a likelihood.

    Examples:
        >>> fit = jx.mle(jx.Exponential(), [1.0, 2.0, 3.0, 2.0])
        >>> print(fit.status, round(fit.params["rate"], 3), round(fit.se["rate"], 3))
        MAXIMUM 0.5 0.25
    """
    intake = take_in_groups(
        model, data, weights=weights, by=by, fixed=fixed, tied=tied, prior=prior, missing=missing,
        batched=batched, nodes=nodes, reml=reml,
    )  # fmt: skip
    run = prepare(
        intake, restarts, key, MAX_ITER if max_iter is None else max_iter, tol, progress, optimizer
    )
    method = "posterior mode" if prior else "maximum likelihood"
    with resident(intake.batch):
        solution = run.solve(pooled_start(run))
    return announce(assemble(intake, run, solution, "REML" if reml else method))


def prepare(
    intake: Intake,
    restarts: int | None,
    key: Any,
    max_iter: int,
    tol: float | None,
    progress: bool | None,
    optimizer: Any = None,
) -> Run:
    """Check the options that every fitting verb shares."""
    form = intake.batch.groups[0].form
    given, restarts = restarts, form.restarts if restarts is None else restarts
    check_count("restarts", restarts)
    check_count("max_iter", max_iter, 0)
    if tol is not None and not tol >= 0:
        raise ValueError(f"tol must not be negative, and is {tol}.")
    # Tighter is below rounding. Looser saves only a step, and the verdict needs that step.
    least = default_tolerance()
    tol = least if tol is None else min(max(float(tol), least / 100), max(least, 1e-3))
    settings = Settings(
        int(max_iter),
        tol,
        key_data(key) if restarts > 1 or form.needs_start else None,
        restarts > 1,
        optimizer,
    )
    run = Run(intake.batch, intake.members, settings, int(restarts), progress)
    run.unset = None if given == 1 else searched(run.problem, restarts, max_iter, run.rule)
    run.key = key_data(key if isinstance(key, numbers.Integral) or not tracing() else None)
    if run.unset is None:
        run.rule.end_trial()
    return run


def assemble(intake: Intake, run: Run, solution: Solution, method: str, history: Any = None) -> Fit:
    """The `Fit` of each dataset's best restart."""
    if history is not None and run.restarts > 1:
        history = history[run.winners(solution)]
    batch, best, attempts = run.conclude(solution)
    optima = run.optima
    if intake.size is None:
        best, attempts, history, optima = take((best, attempts, history, optima), 0)
    source = None if tracing() else source_of(intake)
    return finished(Fit(batch, best, attempts, history, method, source=source, optima=optima))


def announce(fit: Fit) -> Fit:
    """Outside a trace, raise on a single fit's bad input, and warn once of anything irregular."""
    if tracing():
        return fit
    parts = [] if all_regular(fit.solution) else [_irregularity(fit)]
    parts += [text for text in inexact(fit) if text not in " ".join(parts)]
    if np.any(improvable := fit.improvable):
        first = member_name(fit.labels, int(np.argmax(improvable)))
        parts.append(
            f"In {improvable.sum():,} of the fits, the first being {first}, the start led "
            "to a lower maximum than another that was found. See .improvable and .better."
            if fit.batched
            else offer(fit)
        )
    if parts:
        warnings.warn(" ".join(parts), EstimationWarning, stacklevel=3)
    return fit


def _irregularity(fit: Fit) -> str:
    if fit.batched:
        first = int(np.argmax(fit.status != Status.MAXIMUM))
        counts = ", ".join(f"{count:,} {name}" for name, count in fit.status_counts().items())
        why = f".group({fit.groups[first]!r}).message" if fit.labels else f".message[{first}]"
        return f"Not every fit is a regular maximum: {counts}. See .status, and {why}."
    if fit.solution.reason in (Reason.BAD_DATA, Reason.BAD_START):
        raise DataError(fit.message)
    if fit.solution.reason == Reason.NO_VALUE and (
        rows := impossible_rows(fit.problems.groups[0], fit.solution)
    ):
        raise DataError(rows)
    return f"{fit.status.name}. {fit.message}"
