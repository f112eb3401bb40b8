"""The result of a bootstrap: its replicates, and the errors and intervals that they give."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from jaxest._types import Targets, Values
from jaxest.core.errors import ModelError, listing
from jaxest.core.links import normal_quantile
from jaxest.core.tables import FitResult, Page, tidy
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Status, among
from jaxest.inference.derived import at_95
from jaxest.inference.quantity import (
    Linear,
    Quantity,
    Shape,
    by_likelihood,
    linearise,
    quantity_of,
    values_at,
)
from jaxest.inference.refits import members, stacked, unstacked
from jaxest.inference.rows import has_scores, row_scores


class Units(NamedTuple):
    """What is resampled from one dataset."""

    codes: np.ndarray  # the unit that each stored row belongs to
    weights: np.ndarray  # the weight that a row brings each time its unit is drawn
    counts: np.ndarray  # how often each unit occurs in the data


class Plan(NamedTuple):
    scheme: str
    units: list[Units]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(FitResult):
    """The result of `jx.bootstrap`. Each attribute is a dict by parameter, or has `fn`'s shape.

    `status` is the verdict on each refit. Those that did not converge are NaN in `estimates`, and
    are left out of the bias and the error. One that ran off to infinity counts in the intervals.
    """

    fit: Fit
    plan: Plan
    values: np.ndarray  # every parameter of every refit
    status: np.ndarray
    shape: Shape
    linear: Linear
    draws: np.ndarray  # (replicates, elements)

    @staticmethod
    def of(
        fit: Fit, plan: Plan, values: np.ndarray, status: np.ndarray, quantity: Quantity
    ) -> Bootstrap:
        """The refits of `fit` by `plan`, with their `values` and `status`, as a `quantity`."""
        flat = values.reshape(-1, values.shape[-1])
        draws = values_at(fit, quantity, np.arange(len(flat)) // values.shape[-2], flat)
        draws = np.where(np.isnan(flat).any(1, keepdims=True), np.nan, draws)
        linear = linearise(by_likelihood(fit), quantity)
        return Bootstrap(
            fit, plan, values, status, quantity.shape, linear, draws.reshape(*status.shape, -1)
        )

    def derive(self, fn: Targets) -> Bootstrap:
        """The same refits, seen through `fn`: a name, a function of the model, or several."""
        return Bootstrap.of(
            self.fit, self.plan, self.values, self.status, quantity_of(self.fit, fn)
        )

    @property
    def replicates(self) -> int:
        """The number of refits to each dataset."""
        return self.status.shape[-1]

    @property
    def failed(self) -> Any:
        """How many refits did not converge."""
        return (~self._converged).sum(-1)

    @property
    def _converged(self) -> np.ndarray:
        return among(self.status, Status.MAXIMUM, Status.BOUNDARY)

    @property
    def value(self) -> Any:
        """The estimate from the data themselves."""
        return self.shape.restore(self.linear.value)

    @property
    def estimates(self) -> Any:
        """The estimate from each replicate, along a first axis (the second, in a batch)."""
        return self.shape.restore(np.where(self._converged[..., None], self.draws, np.nan))

    @functools.cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        known = ~np.isnan(self.draws) & self._converged[..., None]
        with np.errstate(all="ignore"):
            mean = self.draws.sum(-2, where=known) / known.sum(-2)
            squares = ((self.draws - mean[..., None, :]) ** 2).sum(-2, where=known)
            return mean - self.linear.value, np.sqrt(squares / np.maximum(known.sum(-2) - 1, 0))

    @property
    def bias(self) -> Any:
        """The mean of the converged replicates, minus the estimate."""
        return self.shape.restore(self._moments[0])

    @property
    def se(self) -> Any:
        """The standard deviation of the converged replicates."""
        return self.shape.restore(self._moments[1])

    def conf_int(self, *, level: float = 0.95, method: str = "percentile") -> Values:
        """Bootstrap intervals.

        Args:
            level: The probability that an interval covers the true value.
            method: "percentile", or "bca" to correct for bias and skewness.

        Returns:
            The quantity's shape with a last axis of the two limits; or a dict of those by name.

        Raises:
            ValueError: If `level` is not between 0 and 1, or `method` is unknown.
        """
        return self.shape.restore(self.flat_conf_int(level, method), 1)

    def flat_conf_int(self, level: float = 0.95, method: str = "percentile") -> np.ndarray:
        """`conf_int` by `level` and `method`, of shape (elements, 2) after a batch's axis."""
        if method.lower() not in ("percentile", "bca"):
            raise ValueError(f"method must be 'percentile' or 'bca', and is {method!r}.")
        z = normal_quantile(level) * np.array([-1, 1])
        draws = np.sort(self.draws.swapaxes(-1, -2), -1)  # NaN goes last
        count, value = (~np.isnan(draws)).sum(-1, keepdims=True), self.linear.value[..., None]
        with np.errstate(all="ignore"):
            if method.lower() == "bca":
                # Refits that tie with the estimate, as on counts, differ by their tolerance.
                tie = 1e-3 * np.nan_to_num(self._moments[1], nan=0, posinf=0)[..., None]
                below = 0.5 * (draws < value - tie) + 0.5 * (draws <= value + tie)
                shift = ndtri(below.sum(-1, keepdims=True) / count)
                stretch = 1 - self._acceleration[..., None] * (shift + z)
                z = shift + (shift + z) / np.maximum(stretch, 0)
            place = ndtr(z) * (count - 1)
            pick = lambda k: np.take_along_axis(draws, np.nan_to_num(k).astype(int), -1)
            low, high = pick(np.floor(place)), pick(np.ceil(place))
            between = np.where(np.isfinite(high - low), low + place % 1 * (high - low), low)
        return np.where(np.isnan(place), np.nan, between)

    @functools.cached_property
    def _acceleration(self) -> np.ndarray:
        """A sixth of the skewness of the estimate, from the influence of each resampled unit."""
        if not has_scores(self.fit):
            raise ModelError(
                "BCa needs the influence of each row. Define log_likelihood_terms(data), "
                "or use method='percentile'."
            )
        # However coarse a quantity's steps, their trend shows which units move it.
        roots, found = stacked(self.fit, self.linear._replace(coarse=False).root), []
        for single, units, root in zip(members(self.fit), self.plan.units, roots, strict=True):
            influence, counts = single.map(row_scores, None, single.dense) @ root.T, np.ones(1)
            if single.problems.groups[0].pooled().form.rowwise:
                totals, counts = np.zeros((len(units.counts), len(root))), units.counts
                np.add.at(totals, units.codes, influence * units.weights[:, None])
                influence = totals
            cubes, squares = ((counts[:, None] * influence**power).sum(0) for power in (3, 2))
            found.append(np.where(squares == 0, 0, cubes / (6 * squares**1.5)))
        return unstacked(self.fit, np.array(found))

    def trouble(self) -> str:
        """A sentence on the refits that failed, if any did."""
        status = self.status[np.asarray(self.fit.converged)]
        counts = np.bincount(status.ravel(), minlength=len(Status))
        kinds = [s for s in Status if s not in (Status.MAXIMUM, Status.BOUNDARY) and counts[s]]
        if not kinds:
            return ""
        return (
            f"{sum(counts[kinds]):,} of {status.size:,} refits failed "
            f"({listing([f'{counts[s]:,} {s.name}' for s in kinds])}). They are often the most "
            "extreme, and are left out of the errors. The intervals count those that ran off to "
            "infinity."
        )

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        (bias, se), (lower, upper) = self._moments, np.moveaxis(self.flat_conf_int(), -1, 0)
        columns = {"estimate": self.linear.value, "bias": bias, "se": se}
        failed = np.asarray(self.failed)[..., None]
        return tidy(self.shape.names, **columns, lower=lower, upper=upper, failed=failed)

    def _page(self) -> Page:
        table = {name: x for name, x in at_95(self._columns()).items() if name != "failed"}
        notes = [f"Percentile intervals from {self.replicates:,} refits to {self.plan.scheme}."]
        if limited := int((self.status == Status.BOUNDARY).sum()):
            notes.append(f"{limited:,} refits ended on a boundary, and count at its value.")
        if np.any(self.fit.status == Status.BOUNDARY):
            notes.append(
                "The estimate is on a boundary, where bootstrap intervals need not have their "
                "stated coverage. Compare jx.profile."
            )
        notes.append(self.trouble() or "No refit failed.")
        return Page(f"Bootstrap of {self.fit.layout.title}", table, notes)
