"""Rank models of the same data: fits by information criteria, and posteriors by leave-one-out."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxest.bayes.result import Posterior
from jaxest.checking.loo import Loo, loo, total
from jaxest.checking.residuals import side_by_side
from jaxest.core.errors import DataError
from jaxest.core.labels import Labels, common_labels
from jaxest.core.problem import Problem
from jaxest.core.tables import Page, Result, tidy
from jaxest.estimate.fit import Fit
from jaxest.estimate.observations import require_same_observations
from jaxest.inference import comparison as criteria


def compare(fits: Any, *more: Fit | Posterior | Loo) -> Any:
    """Several models of the same data: fits by AIC and BIC, or posteriors by leave-one-out.

    Args:
        fits: A list of fits or posteriors, or a dict of them by name; or the first of them.
            Results of `jx.loo` work too. Unless all are fits, all are ranked by leave-one-out.
        *more: The others, if `fits` is one.

    Returns:
        A `Comparison` or a `LooComparison`, whose arrays have a last axis of models. A fit that
        reached no maximum has NaN criteria.

    Raises:
        DataError: If there are fewer than two, or their observations or scales differ.
    """
    fits = [fits, *more] if isinstance(fits, (Fit, Posterior, Loo)) else fits
    fits = fits if isinstance(fits, Mapping) else list(fits)
    found = list(fits.values()) if isinstance(fits, Mapping) else fits
    if len(found) < 2 or not any(isinstance(x, (Posterior, Loo)) for x in found):
        return criteria.compare(fits)
    results = [x.result if isinstance(x, Loo) else x for x in found]
    if strangers := [x for x in results if not isinstance(x, (Fit, Posterior))]:
        raise TypeError(
            f"jx.compare takes fits and posteriors, not a {type(strangers[0]).__name__}."
        )
    if len({len(x) if x.batched else None for x in results}) > 1:
        raise DataError("The models are of different data: they are batches of different sizes.")
    labels = functools.reduce(common_labels, [x.labels for x in results])
    for other in results[1:]:
        require_same_observations(_datasets(results[0]), _datasets(other))
    scores = [x if isinstance(x, Loo) else loo(x) for x in found]
    _require_same_groups(scores)
    counts = side_by_side([x.counts for x in scores], 0.0)
    most = counts.max(0)
    if not (np.isclose(counts, most).all(-1) | ~counts.any(-1)).all():
        raise DataError("The models leave out different units, so their scores cannot be compared.")
    pointwise = np.moveaxis(side_by_side([x.pointwise for x in scores]), 0, -2)
    sizes = np.stack([x.p_loo for x in scores], -1)
    return LooComparison(criteria.model_names(fits, results), pointwise, most, sizes, labels)


def _require_same_groups(scores: Sequence[Loo]) -> None:
    if all(x.group is None for x in scores):
        return
    # Without random effects each row is a group, which an effect for each row matches.
    numbered = lambda x: np.where(x.counts > 0, np.cumsum(x.counts > 0, -1) - 1, -1)
    groups = side_by_side([numbered(x) if x.group is None else x.group for x in scores], -1)
    if not ((groups == groups.max(0)).all(-1) | (groups < 0).all(-1)).all():
        raise DataError(
            "The models leave out different groups of rows, so their scores cannot be compared. "
            "Give them random effects by the same groups, or compare fits by AIC and posteriors "
            "by jx.bayes_factor."
        )


def _datasets(result: Fit | Posterior) -> Iterator[Problem]:
    if isinstance(result, Fit):
        yield from criteria.datasets(result)
        return
    for member, mean in zip(result._ledger.member, result._ledger.mean, strict=True):
        problem = result.marginals.problems.member(int(member)).groups[0].pooled()
        yield problem.replace(values=np.where(np.isfinite(mean), mean, problem.values))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LooComparison(Result):
    """Each array has a last axis of models, in the order given; `pointwise` has rows after it."""

    names: list[Any]
    pointwise: np.ndarray
    counts: np.ndarray
    p_loo: np.ndarray
    labels: Labels | None = None

    @property
    def elpd(self) -> np.ndarray:
        """Each model's expected log predictive density. Higher is better."""
        return total(self.pointwise, self.counts[..., None, :])[0]

    @property
    def se(self) -> np.ndarray:
        """The standard error of each `elpd`. To judge a difference, use `se_diff`."""
        return total(self.pointwise, self.counts[..., None, :])[1]

    @property
    def _winner(self) -> np.ndarray:
        return np.where(np.isnan(self.elpd), -np.inf, self.elpd).argmax(-1)

    @property
    def _differences(self) -> tuple[np.ndarray, np.ndarray]:
        best = np.take_along_axis(self.pointwise, self._winner[..., None, None], -2)
        with np.errstate(invalid="ignore"):
            return total(self.pointwise - best, self.counts[..., None, :])

    @property
    def elpd_diff(self) -> np.ndarray:
        """Each model's `elpd` less that of the best."""
        return self._differences[0]

    @property
    def se_diff(self) -> np.ndarray:
        """The error of that difference, from the rows or groups in pairs."""
        return self._differences[1]

    def best(self) -> Any:
        """The name of the best model, for each dataset of a batch; None if none has a score."""
        names = np.fromiter([*self.names, None], object)
        return names[np.where(np.isfinite(self.elpd).any(-1), self._winner, -1)]

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        shown = ("elpd", "se", "p_loo", "elpd_diff", "se_diff")
        return tidy(list(map(str, self.names)), "model", **{k: getattr(self, k) for k in shown})

    def _page(self) -> Page:
        title = "Models compared by leave-one-out"
        if self.counts.ndim == 1:
            note = f"{self.best()} predicts best. A difference under twice its error may be chance."
            return Page(title, self._columns(), [note])
        wins = [list(self.best()).count(name) for name in self.names]
        return Page(
            f"{title} on {len(self.counts):,} datasets", {"model": self.names, "best": wins}
        )
