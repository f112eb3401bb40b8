"""Profile likelihoods of parameters and of functions of them."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxest._types import Numeric, Seed, Targets, Values
from jaxest.core.errors import DataError, check_count, listing
from jaxest.core.links import normal_quantile
from jaxest.core.tables import FitResult, Page, tidy
from jaxest.estimate.fit import Fit
from jaxest.inference.derived import at_95
from jaxest.inference.guards import caution, caution_if_robust, has_estimate, require_estimate
from jaxest.inference.profile.limits import End
from jaxest.inference.profile.search import ProfileSearch
from jaxest.inference.quantity import quantity_of
from jaxest.inference.refits import stacked, unstacked
from jaxest.inference.traced import Request


def profile(
    fit: Fit, name_or_fn: Targets | None = None, *, restarts: int | None = None, key: Seed = None
) -> Profile:
    """The profile likelihood of a quantity, with its likelihood-ratio intervals.

    The 95% limits are computed at once, and other levels and the curve on request.

    Args:
        fit: A fit, single or batched. If it has a prior, the profile includes it.
        name_or_fn: A parameter, an element such as "beta[1]", or a smooth function of the model;
            or a list or dict of those. Each element is profiled alone. By default, all parameters.
        restarts: How many other starts to try at each limit, in case a higher branch passes
            there. By default several are tried wherever that is cheap or the profile is irregular.
        key: A JAX key or an integer seed for those starts.

    Returns:
        The profile, which gives intervals at any level and the curve.

    Raises:
        DataError: If a single fit reached no maximum, or a name is unknown or wholly fixed.
        ModelError: If the function moves in steps that its derivative misses.

    Examples:
        >>> fit = jx.mle(jx.Exponential(), [1.0, 2.0, 3.0, 2.0])
        >>> print(jx.profile(fit, "rate").conf_int().round(3))
        [0.155 1.162]
    """
    require_estimate(fit, "profile")
    caution_if_robust(fit, "profile")
    if restarts is not None:
        check_count("restarts", restarts, 0)
    quantity = quantity_of(fit, name_or_fn)
    if quantity.function is None and fit.layout.fixed[quantity.positions].all():
        raise DataError(
            f"The fit holds {listing(quantity.shape.names)} fixed, so there is nothing to profile. "
            "Fit again without fixed=."
        )
    result = Profile(ProfileSearch(fit, quantity, restarts, key), name_or_fn)
    result._limits(0.95)
    if text := result._news():
        caution(text)
    return result


class Curve(NamedTuple):
    """Points on a profile, along a last axis."""

    values: Any
    loglik: Any


class Profile(FitResult):
    """The result of `jx.profile`. Each array has the quantity's shape, after a batch's axis."""

    def __init__(self, survey: ProfileSearch, asked: Any) -> None:
        self._survey, self._request, self._shape = survey, Request(asked), survey.quantity.shape
        self._found: dict[float, tuple[np.ndarray, np.ndarray]] = {}
        self._curves: dict[int, Curve] = {}
        self._told: set[str] = set()
        self._detached = False
        self._request.confirm(survey.quantity.function)

    def _restore(self, flat: np.ndarray, trailing: int = 0) -> Any:
        return self._shape.restore(unstacked(self.fit, flat), trailing)

    @property
    def fit(self) -> Fit:
        """The fit that was profiled."""
        return self._survey.fit

    @property
    def names(self) -> list[str]:
        """The name of each element of the quantity."""
        return self._shape.names

    @property
    def value(self) -> Any:
        """The estimate, where the profile peaks."""
        return self._restore(self._survey.value)

    @property
    def loglik(self) -> Any:
        """The log-likelihood at the estimate, plus any log prior."""
        return self.fit.solution.objective

    @property
    def improved(self) -> Any:
        """Whether the search has met a point above the fit's, which is then only a local peak."""
        return self._survey.improved if self.fit.batched else bool(self._survey.improved[0])

    @property
    def better(self) -> Fit | None:
        """The fit from the highest point met, or None if none was above the estimate."""
        return self._survey.better() if np.any(self.improved) else None

    def conf_int(self, *, level: float = 0.95) -> Values:
        """Likelihood-ratio intervals. One that the data do not bound ends at the range's end.

        Args:
            level: The probability that an interval covers the true value.

        Returns:
            The quantity's shape with a last axis of the two limits; or a dict of those by name.

        Raises:
            ValueError: If `level` is not between 0 and 1.
        """
        limits = self._limits(level)[0]
        if text := self._news():
            caution(text)
        return self._restore(limits.copy(), 1)

    def loglik_at(self, value: Numeric) -> Values:
        """The profile log-likelihood at a `value`, or at each of an array of them.

        It is -inf at a value that the quantity cannot take. The axes of `value` come last.
        """
        survey, value = self._working(), np.asarray(value, float)
        grid = np.broadcast_to(value.ravel(), (*survey.value.shape, value.size))
        heights = survey.heights(grid).reshape(*survey.value.shape, *value.shape)
        if text := self._news():
            caution(text)
        return self._restore(heights, value.ndim)

    def curve(self, points: int = 41) -> Curve:
        """The profile on a grid that reaches a little past the 95% limits.

        Args:
            points: The size of the grid; at least 3.

        Returns:
            `values` and `loglik`, each with the quantity's shape and a last axis of points.
        """
        curve = self.flat_curve(points)
        return Curve(self._restore(curve.values, 1), self._restore(curve.loglik, 1))

    def flat_curve(self, points: int = 41) -> Curve:
        """`curve` on this many `points`, with axes (datasets, elements, points)."""
        check_count("points", points, 3)
        if points not in self._curves:
            grid = self._grid(points)
            self._curves[points] = Curve(grid, self._working().heights(grid))
        if text := self._news():
            caution(text)
        return self._curves[points]

    def flat_conf_int(self, level: float = 0.95) -> np.ndarray:
        """`conf_int` at this `level`, with axes (datasets, elements, sides)."""
        return self._limits(level)[0]

    @np.errstate(all="ignore")
    def _grid(self, points: int) -> np.ndarray:
        (limits, ends), value = self._limits(0.95), self._survey.value[..., None]
        # An infinite estimate or limit gives way to a finite stretch beside the finite ones.
        known = np.ma.masked_invalid(np.concatenate([limits, value], -1))
        low, high = known.min(-1, keepdims=True).filled(0), known.max(-1, keepdims=True).filled(0)
        width = np.where(high > low, high - low, np.maximum(np.abs(low), 1))
        bounds = np.stack([self._shape.lower, self._shape.upper], -1)
        outwards, inner = np.array([-1, 1]), np.concatenate([low, high], -1)
        extra = np.where(ends == End.CROSSED, 0.3 * np.abs(limits - value), 0)
        extra = np.fmin(np.minimum(extra, 0.3 * np.abs(limits - bounds)), 0.3 * width)
        extra = np.where(np.isfinite(limits), extra, 4 * width)
        reach = np.clip(inner + outwards * extra, bounds[:, :1], bounds[:, 1:])
        middle = np.where(np.isfinite(value), value, reach.mean(-1, keepdims=True))
        middle = np.where(
            (middle == reach).any(-1, keepdims=True), reach.mean(-1)[..., None], middle
        )
        steps = np.linspace(-1, 1, points)
        sides = np.where(steps < 0, middle - reach[..., :1], reach[..., 1:] - middle)
        return np.clip(middle + steps * sides, reach[..., :1], reach[..., 1:])

    def _limits(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        depth = normal_quantile(level)
        if level not in self._found:
            self._found[level] = self._working().limits(depth)
        return self._found[level]

    def _working(self) -> ProfileSearch:
        """The survey, with its function traced again if it came through a pickle."""
        if self._detached:
            quantity = quantity_of(self.fit, self._request.get())
            self._request.confirm(quantity.function)
            self._survey.quantity, self._detached = quantity, False
        return self._survey

    def __getstate__(self) -> dict[str, Any]:
        state, survey = dict(self.__dict__), copy.copy(self._survey)
        if survey.quantity.function is not None:
            survey.quantity = survey.quantity._replace(function=None)
            state |= {"_survey": survey, "_detached": True}
        return state

    def _troubles(self) -> list[str]:
        survey, troubles = self._survey, []
        if survey.improved.any():
            gain = np.nanmax(survey.best_height - survey.top)
            where = f" in {survey.improved.sum():,} datasets (see .improved)" * self.fit.batched
            troubles.append(
                f"The profile met a better optimum{where}, higher by {gain:.3g}. The fit is only "
                "a local maximum, and the limits are measured from it: profile .better instead."
            )
        failed = functools.reduce(np.logical_or, (e == End.FAILED for _, e in self._found.values()))
        failed = failed.any(-1) & stacked(self.fit, has_estimate(self.fit))[:, None]
        if failed.any():
            names = listing([self.names[k] for k in np.flatnonzero(failed.any(0))])
            where = f" in {failed.any(1).sum():,} datasets" * self.fit.batched
            troubles.append(
                f"A limit of {names} is NaN{where}: on the way to it, refits found no maximum."
            )
        return troubles

    def _news(self) -> str:
        """The troubles that the caller has not yet been warned of."""
        news = [text for text in self._troubles() if text[:24] not in self._told]
        self._told.update(text[:24] for text in news)
        return " ".join(news)

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        value, limits = unstacked(self.fit, (self._survey.value, self._limits(0.95)[0]))
        return tidy(
            self.names, "quantity", estimate=value, lower=limits[..., 0], upper=limits[..., 1]
        )

    def _page(self) -> Page:
        ends, notes = self._limits(0.95)[1], []
        loose = np.isin(ends, [End.OPEN, End.EDGE]).any(0) & ~self._survey.fixed[:, None]
        for side, word in enumerate(("below", "above")):
            if names := [self.names[k] for k in np.flatnonzero(loose[:, side])]:
                notes.append(
                    f"The interval for {listing(names)} reaches the end of its range {word}"
                    + " in some datasets" * self.fit.batched
                    + ": the likelihood does not fall far enough there."
                )
        kind = "posterior" if self.fit.problems.groups[0].penalties else "likelihood"
        title = f"Profile {kind} of {self.fit.layout.title}"
        return Page(title, at_95(self._columns()), notes + self._troubles())
