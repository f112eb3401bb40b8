"""A fit in words and a table."""

from typing import TYPE_CHECKING

import numpy as np

from jaxest.core.data.faults import count_missing
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import listing
from jaxest.core.tables import Page, tidy
from jaxest.estimate.effects.accuracy import method_of
from jaxest.estimate.optima import REFUSED
from jaxest.estimate.restarts import Restarts
from jaxest.estimate.solution import Status

if TYPE_CHECKING:
    from jaxest.estimate.fit import Fit


def page(fit: Fit) -> Page:
    """The summary of a fit, or of a batch."""
    title = f"{fit.layout.title} by {fit.method}"
    if fit.batched:
        return _batch_page(fit, title)
    if fit.solution.factor is None:  # a summary must not cost a dense Hessian
        table = tidy(fit.layout.names, estimate=fit.flat_params)
        errors = "Standard errors are formed on first use of .se."
    else:
        table = dict(fit._columns())
        table["se"] = np.where(fit.layout.fixed, "fixed", table["se"].astype(object))
        table["95% lower"], table["95% upper"] = table.pop("lower"), table.pop("upper")
        errors = f"Standard errors from {fit.errors}."
    table = {name: np.asarray(x)[~fit.layout.redundant] for name, x in table.items()}
    notes = [
        f"Log-likelihood {fit.loglik:.8g}, AIC {fit.aic:.8g}, BIC {fit.bic:.8g}; "
        f"{fit.nobs:,.12g} observations, {fit.iterations} iterations.",
        errors,
        *fit.withheld_errors(),
    ]
    if tied := [fit.layout.names[k] for k in np.flatnonzero(fit.layout.tied)]:
        notes.append(f"Tied to the others, with errors by the delta method: {listing(tied)}.")
    if fit.problems.groups[0].form.accepts_missing:
        notes += count_missing(fit.problems.groups[0])
    if isinstance(problem := fit.problems.groups[0], Mixed):
        notes.append(method_of(problem))
    notes += _search_notes(fit)
    return Page(title, table, [*notes, f"{fit.status.name}. {fit.message}"])


def _search_notes(fit: Fit) -> list[str]:
    starts = 0 if fit.optima is None else fit.optima.starts
    notes = [fit.restarts.sentence()] if starts > 1 or fit.attempts is not None else []
    if starts == 1:
        notes.append("One start sufficed: the objective is concave along every line tried.")
    if starts == REFUSED:
        notes.append("The model raised an error at other starts, so a higher maximum may exist.")
    return notes + ([offer(fit)] if fit.improvable else [])


def _batch_page(fit: Fit, title: str) -> Page:
    converged = np.asarray(fit.converged)
    counts = ", ".join(f"{count:,} {name}" for name, count in fit.status_counts().items())
    if fit.labels is not None:
        found = dict(zip(fit.layout.names, np.asarray(fit.flat_params).T, strict=True))
        status = [Status(code).name for code in fit.status]
        each = {"dataset": range(len(fit)), **found, "observations": fit.nobs, "status": status}
        return Page(f"{title}, {len(fit):,} groups", each, [f"{counts}."])
    if not converged.any():
        return Page(f"{title}, {len(fit):,} datasets", {}, [f"{counts}."])
    estimates = np.ma.masked_invalid(np.asarray(fit.flat_params)[converged])
    se = np.ma.masked_invalid(np.asarray(fit.flat_se)[converged])
    columns = {
        "mean": estimates.mean(0),
        "sd": estimates.std(0),
        "median": np.ma.median(estimates, 0),
        "median se": np.ma.median(se, 0),
    }
    table = tidy(fit.layout.names, **{name: x.filled(np.nan) for name, x in columns.items()})
    notes = [f"{counts}.", "The table describes the finite estimates of the converged fits."]
    if count := np.sum(fit.improvable):
        notes.append(f"{count:,} have a higher maximum than their start led to: see .better.")
    return Page(f"{title}, {len(fit):,} datasets", table, notes)


def offer(fit: Fit) -> str:
    """What to say of a higher maximum, for a single fit that is `improvable`."""
    assert fit.optima is not None
    ends = Restarts(fit.optima, fit.solution.objective, fit.layout)
    other = ends.describe(fit.optima.above(fit.solution))
    return (
        f"Your start did not lead to the best maximum found, which is {other}. "
        "Use fit.better for that one, or restarts=1 to keep this one without looking."
    )
