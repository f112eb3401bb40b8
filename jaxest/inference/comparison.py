"""Rank fits to the same data by information criteria."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxest.core.errors import DataError, listing
from jaxest.core.labels import Labels, common_labels
from jaxest.core.problem import Problem
from jaxest.core.tables import Page, Result, tidy
from jaxest.estimate.criteria import Criteria
from jaxest.estimate.fit import Fit
from jaxest.estimate.observations import require_same_observations
from jaxest.estimate.solution import Status
from jaxest.inference.effects.comparable import (
    COMMON_RULE,
    mixes_rules,
    on_common_rule,
    require_same_restriction,
)
from jaxest.inference.guards import caution, has_estimate, require_fit

_TIE = 1e-4  # a model with a redundant term ties with the one without it, which is preferred


def compare(fits: Any, *more: Fit) -> Comparison:
    """AIC and BIC of several fits to the same data.

    Args:
        fits: A list of fits or a dict of them by name; or the first of them.
        *more: The others, if `fits` is one fit.

    Returns:
        The criteria, with a last axis of models. A fit that reached no maximum has NaN.

    Raises:
        DataError: If there are fewer than two fits, or their observations or scales differ.
    """
    fits = [fits, *more] if isinstance(fits, Fit) else fits
    found = list(fits.values() if isinstance(fits, Mapping) else fits)
    if len(found) < 2:
        raise DataError("jx.compare needs at least two fits, in a list or in a dict by name.")
    for fit in found:
        require_fit(fit, "compare")
    for fit in found[1:]:
        require_same_data(found[0], fit)
    names, notes = model_names(fits, found), [COMMON_RULE] * any(mixes_rules(found))
    found = on_common_rule(found)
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
    sizes, unit = np.stack([fit.degrees_of_freedom for fit in found], -1), common_unit(found)
    status = np.stack([fit.status for fit in found], -1)
    return Comparison(
        names, sizes, loglik / unit[..., None], nobs / unit, status, found[0].labels, notes
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Each array has a last axis of models, in the order given."""

    names: list[Any]
    parameters: np.ndarray
    loglik: np.ndarray
    nobs: np.ndarray
    status: np.ndarray
    labels: Labels | None = None
    notes: Sequence[str] = ()

    @property
    def _criteria(self) -> Criteria:
        return Criteria(self.loglik, np.asarray(self.nobs)[..., None], self.parameters)

    @property
    def aic(self) -> np.ndarray:
        """Akaike's information criterion of each model. Lower is better."""
        return self._criteria.aic

    @property
    def bic(self) -> np.ndarray:
        """The Bayesian information criterion of each, with one sample size for them all."""
        return self._criteria.bic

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
        scores = getattr(self, criterion.lower()) + _TIE * (self.status == Status.NOT_IDENTIFIED)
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
            return Page("Models compared", self._columns(), [note, *self.notes])
        wins = lambda criterion: [list(self.best(criterion)).count(name) for name in self.names]
        table = {"model": self.names, "best by AIC": wins("aic"), "best by BIC": wins("bic")}
        return Page(f"Models compared on {len(self.loglik):,} datasets", table, self.notes)


def model_names(given: Any, fits: Sequence[Any]) -> list[Any]:
    """The keys, if the `fits` were `given` in a dict; or else their titles, made distinct."""
    if isinstance(given, Mapping):
        return list(given)
    names = [fit.layout.title for fit in fits]
    return [f"{name} ({k})" if names.count(name) > 1 else name for k, name in enumerate(names)]


def _above_least(scores: np.ndarray) -> np.ndarray:
    return scores - np.fmin.reduce(scores, -1, keepdims=True)


def require_same_data(one: Fit, other: Fit) -> None:
    """Refuse two fits whose likelihoods are not of the same observations."""
    sizes = [len(fit) if fit.batched else None for fit in (one, other)]
    if sizes[0] != sizes[1]:
        raise DataError("The fits are to different data: they are batches of different sizes.")
    common_labels(one.labels, other.labels)
    require_same_observations(datasets(one), datasets(other))
    require_same_restriction(one, other)


def datasets(fit: Fit) -> Iterator[Problem]:
    """Each problem, set at its estimate."""
    for member, values in enumerate(np.atleast_2d(fit.solution.values)):
        yield fit.problems.member(member).groups[0].pooled().replace(values=values)


def common_unit(fits: Sequence[Fit]) -> np.ndarray:
    """The weight of one observation. What one fit says of the weights holds for them all."""
    return np.asarray(fits[0].weight_unit(any(fit.has_sampling_weights for fit in fits)))
