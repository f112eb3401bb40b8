"""Rank fits to the same data by information criteria."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxest._runtime.mesh import on_host
from jaxest.core.data.columns import column_names
from jaxest.core.errors import DataError, listing
from jaxest.core.problem import Problem
from jaxest.core.tables import Page, Result, tidy
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Status
from jaxest.inference.guards import caution, has_estimate, require_fit
from jaxest.inference.rows import host_weights

_RESPONSE = "column 'y'"


def compare(fits: Any, *more: Fit) -> "Comparison":
    """AIC and BIC of several fits to the same data.

    Args:
        fits: A list of fits or a dict of them by name; or the first of them.
        *more: The others, if `fits` is one fit.

    Returns:
        The criteria, with a last axis of models. A fit that reached no maximum has NaN.

    Raises:
        DataError: If there are fewer than two fits, or their data differ.
    """
    fits = [fits, *more] if isinstance(fits, Fit) else fits
    found = list(fits.values() if isinstance(fits, Mapping) else fits)
    if len(found) < 2:
        raise DataError("jx.compare needs at least two fits, in a list or in a dict by name.")
    for fit in found:
        require_fit(fit, "compare")
        require_same_data(found[0], fit)
    names = [fit.layout.title for fit in found]
    names = [f"{name} ({k})" if names.count(name) > 1 else name for k, name in enumerate(names)]
    names = list(fits) if isinstance(fits, Mapping) else names
    # The height at which a failed fit stopped says nothing of its model.
    loglik = np.stack([np.where(has_estimate(fit), fit.loglik, np.nan) for fit in found], -1)
    if np.isnan(loglik).any():
        failed = np.isnan(loglik).reshape(-1, len(found)).any(0)
        caution(
            f"No maximum was reached by {listing([names[k] for k in np.flatnonzero(failed)])}, "
            "so its criteria are NaN."
        )
    # One count for all, as a model of groups has fewer rows than one of their members.
    nobs = np.max([fit.solution.nobs for fit in found], 0)
    sizes = np.array([fit.layout.free_size for fit in found])
    return Comparison(names, sizes, loglik, nobs, np.stack([fit.status for fit in found], -1))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Each array has a last axis of models, in the order given."""

    names: list[Any]
    parameters: np.ndarray
    loglik: np.ndarray
    nobs: np.ndarray
    status: np.ndarray

    @property
    def aic(self) -> np.ndarray:
        return 2 * self.parameters - 2 * self.loglik

    @property
    def bic(self) -> np.ndarray:
        return np.log(self.nobs)[..., None] * self.parameters - 2 * self.loglik

    @property
    def weights(self) -> np.ndarray:
        """Akaike weights, which sum to one."""
        odds = np.exp(-_above_least(self.aic) / 2)
        return odds / np.maximum(np.nansum(odds, -1, keepdims=True), 1)

    def best(self, criterion: str = "aic") -> Any:
        """The name of the best model, for each dataset of a batch; None if every fit failed.

        Args:
            criterion: "aic" or "bic". The lowest wins.

        Raises:
            ValueError: If `criterion` is neither.
        """
        if criterion.lower() not in ("aic", "bic"):
            raise ValueError(f"criterion must be 'aic' or 'bic', and is {criterion!r}.")
        scores = getattr(self, criterion.lower())
        winner = np.nan_to_num(scores, nan=np.inf).argmin(-1)
        names = np.fromiter([*self.names, None], object)
        return names[np.where(np.isnan(scores).all(-1), -1, winner)]

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        return tidy(
            list(map(str, self.names)),
            "model",
            parameters=self.parameters,
            loglik=self.loglik,
            aic=self.aic,
            delta_aic=_above_least(self.aic),
            weight=self.weights,
            bic=self.bic,
            delta_bic=_above_least(self.bic),
            status=np.array([status.name for status in Status], object)[self.status],
        )

    def _page(self) -> Page:
        if self.loglik.ndim == 1:
            note = f"AIC prefers {self.best('aic')}, and BIC prefers {self.best('bic')}."
            return Page("Models compared", self._columns(), [note])
        wins = lambda criterion: [list(self.best(criterion)).count(name) for name in self.names]
        table = {"model": self.names, "best by AIC": wins("aic"), "best by BIC": wins("bic")}
        return Page(f"Models compared on {len(self.loglik):,} datasets", table)


def _above_least(scores: np.ndarray) -> np.ndarray:
    return scores - np.fmin.reduce(scores, -1, keepdims=True)


def require_same_data(one: Fit, other: Fit) -> None:
    """Refuse two fits whose likelihoods are not of the same observations."""
    sizes = [len(fit) if fit.batched else None for fit in (one, other)]
    if sizes[0] != sizes[1]:
        raise DataError("The fits are to different data: they are batches of different sizes.")
    for member in range(sizes[0] or 1):
        if reason := _difference(*(fit.problems.member(member).groups[0] for fit in (one, other))):
            where = f" in dataset {member}" * one.batched
            raise DataError(
                f"The fits are to different data{where}: {reason}. Likelihoods can be compared "
                "only on the same observations, in the same order and units."
            )


def _difference(one: Problem, other: Problem) -> str:
    (first, first_weights), (second, second_weights) = _contents(one), _contents(other)
    equal = lambda a, b: a.size == b.size and np.array_equal(a.ravel(), b.ravel(), equal_nan=True)
    unweighted = (first_weights == 1).all() and (second_weights == 1).all()
    if not (unweighted or equal(first_weights, second_weights)):
        return "their weights differ, or missing values dropped different rows"
    # Beside a common response, matrices of covariates may differ. Nothing else of one name may.
    shared = [k for k in first if k in second and first[k].shape == second[k].shape]
    changed = [k for k in shared if not equal(first[k], second[k])]
    kept = [k for k in shared if k not in changed and (first[k].ndim < 2 or k == _RESPONSE)]
    if wrong := [k for k in changed if first[k].ndim < 2 or k == _RESPONSE or not kept]:
        return f"they disagree on {wrong[0]}"
    # A column that never varies, such as an intercept, is no sign of common data.
    telling = [x for x in first.values() if x.size and (x != x.flat[0]).any()] or first.values()
    if not any(equal(a, b) for a in telling for b in second.values()):
        counts = sorted({len(first_weights), len(second_weights)})
        return f"they share no column, and have {listing(counts)} rows"
    return ""


def _contents(problem: Problem) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The columns that a likelihood reads, by name, and the weights; without padding."""
    form, names = problem.form, column_names(problem.form.structure)
    rows = ... if problem.length is None else slice(int(problem.length))
    columns = {names[k]: on_host(x)[rows] for k, x in zip(form.used, problem.columns, strict=True)}
    return columns, host_weights(problem)[rows]
