"""Leave-one-out cross-validation of a posterior or a fit."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxest._runtime.tracing import tracing
from jaxest.bayes.export import log_terms
from jaxest.bayes.result import Posterior
from jaxest.checking import loo_fit, loo_posterior
from jaxest.checking.residuals import side_by_side
from jaxest.checking.units import require_units, units_of
from jaxest.core.errors import rows_named
from jaxest.core.tables import Page, Result
from jaxest.estimate.fit import Fit
from jaxest.inference.guards import caution, has_estimate, require_estimate


def loo(result: Posterior | Fit) -> Loo:
    """How well the model predicts each row from all the others.

    A posterior's draws are reweighted, and a fit of many rows takes one Newton step for each.
    The rows for which that cannot be trusted, and all those of a small fit, are fitted again.

    Args:
        result: A posterior or a fit, single or batched.

    Returns:
        The log predictive density of each row, with their total `elpd` and its error `se`.
        A row that the others cannot predict is NaN, with an `EstimationWarning`.

    Raises:
        DataError: If a single fit reached no maximum, or there is no posterior.
        ModelError: If the model has no `log_prob` for independent rows.
    """
    if not isinstance(result, (Fit, Posterior)) or tracing():
        raise TypeError(
            f"jx.loo takes a posterior or a fit, outside jit, vmap and grad; "
            f"not a {type(result).__name__}."
        )
    if isinstance(result, Fit):
        require_estimate(result, "loo")
    elif not result.batched:
        result._source("jx.loo")
    one = _of_fit if isinstance(result, Fit) else _of_posterior
    found = [one(x) for x in (result if result.batched else [result])]  # type: ignore[attr-defined,arg-type]
    fills = np.nan, np.nan, np.nan, False, False, 0.0
    arrays = [
        side_by_side(x, fill) for x, fill in zip(zip(*found, strict=True), fills, strict=True)
    ]
    answer = Loo(result, *(x if result.batched else x[0] for x in arrays))
    for text in answer._troubles():
        caution(text)
    return answer


def _nothing(length: int) -> tuple[np.ndarray, ...]:
    """For a member of a batch that has no estimate."""
    return (*np.full((3, length), np.nan), *np.zeros((2, length), bool), np.zeros(length))


def _of_fit(fit: Fit) -> tuple[np.ndarray, ...]:
    require_units(problem := fit.problems.groups[0])
    if not has_estimate(fit):
        return _nothing(1)
    units = units_of(problem, fit.has_sampling_weights)
    found, refitted = loo_fit.held_out(fit, units)
    within = log_terms(problem, fit.solution.values)[units.index]
    numbers = map(units.spread, (found, within, np.nan * found))
    flags = (units.spread(x, False) for x in (refitted, False))
    return (*numbers, *flags, units.spread(units.counts, 0.0))


def _of_posterior(posterior: Posterior) -> tuple[np.ndarray, ...]:
    require_units(posterior.marginals.problems.groups[0])
    if posterior._ledger.answer[0] < 0:
        return _nothing(1)
    units = units_of(posterior._problem("jx.loo"))
    found = loo_posterior.held_out(posterior, units)
    flags = (units.spread(x, False) for x in (found.refitted, found.unsure))
    return (*map(units.spread, found[:3]), *flags, units.spread(units.counts, 0.0))


def total(pointwise: np.ndarray, counts: np.ndarray) -> tuple[Any, Any]:
    """The sum over observations on the last axis, and its standard error."""
    with np.errstate(all="ignore"):
        size, live = counts.sum(-1), np.where(counts > 0, pointwise, 0)
        mean = (counts * live).sum(-1) / size
        variance = (counts * (live - mean[..., None]) ** 2).sum(-1) / (size - 1)
        return size * mean, np.sqrt(size * variance)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loo(Result):
    """Each array is by row, after a batch's axis.

    Attributes:
        pointwise: The log density of one observation of the row, given all the others.
        within: The same given all the data.
        pareto_k: The shape of the tail of a posterior's importance ratios; NaN for a fit.
        refitted: Whether the model was fitted again without the row.
        unsure: Whether that posterior failed its checks.
        counts: How many observations the row is worth. One that the fit left out has none.
    """

    result: Any
    pointwise: np.ndarray
    within: np.ndarray
    pareto_k: np.ndarray
    refitted: np.ndarray
    unsure: np.ndarray
    counts: np.ndarray

    @property
    def elpd(self) -> Any:
        """The expected log predictive density of as many new observations. Higher is better."""
        return total(self.pointwise, self.counts)[0]

    @property
    def se(self) -> Any:
        return total(self.pointwise, self.counts)[1]

    @property
    def p_loo(self) -> Any:
        """The effective number of parameters: how much better the model fits what it has seen."""
        return total(self.within, self.counts)[0] - self.elpd

    def _troubles(self) -> list[str]:
        def where(mask: np.ndarray) -> str:
            if mask.ndim == 1:
                return rows_named(np.flatnonzero(mask).tolist())
            return f"some rows of {mask.any(1).sum():,} datasets"

        texts = []
        if (lost := np.isnan(self.pointwise) & (self.counts > 0)).any():
            texts.append(
                f"Without {where(lost)} the other rows do not determine the parameters, as when a "
                "category has one row. So elpd is NaN. A proper prior, or a simpler model, helps."
            )
        if (never := self.pointwise == -np.inf).any():
            texts.append(f"The fit to the other rows makes {where(never)} impossible.")
        if (unsure := self.unsure & ~lost).any():
            texts.append(f"The posterior without {where(unsure)} did not pass its checks.")
        used = self.counts.any(-1)
        if isinstance(self.result, Posterior) and (used & ~np.asarray(self.result.converged)).any():
            texts.append("These figures rest on a posterior that did not pass its checks.")
        return texts

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        live = np.nonzero(self.counts)
        table = dict(zip(("dataset", "row")[-len(live) :], live, strict=True))
        table["elpd"] = self.pointwise[live]
        if isinstance(self.result, Posterior):
            table["pareto_k"] = self.pareto_k[live]
        return table | {"refitted": self.refitted[live]}  # type: ignore[return-value]

    def _page(self) -> Page:
        table: dict[str, Any] = {"dataset": range(len(self.counts))} if self.counts.ndim > 1 else {}
        table |= {name: np.atleast_1d(getattr(self, name)) for name in ("elpd", "se", "p_loo")}
        refits, rows = int(self.refitted.sum()), np.count_nonzero(self.counts)
        how = "one Newton step" if isinstance(self.result, Fit) else "importance sampling"
        note = f"{refits:,} of {rows:,} rows were left out by refitting"
        note += f", and the others by {how}." if refits < rows else "."
        note = note if refits else f"All {rows:,} rows were left out by {how}."
        return Page(
            f"Leave-one-out for {self.result.layout.title}", table, [note, *self._troubles()]
        )
