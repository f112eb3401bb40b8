"""Where each of a fit's starts ended."""

import dataclasses
from typing import Any

import numpy as np

from jaxest._runtime.tracing import namespace
from jaxest.core.labels import Labels
from jaxest.core.layout import Layout
from jaxest.core.tables import Page, Result
from jaxest.estimate.optima import Optima
from jaxest.estimate.solution import STATUS_OF, Reason, Solution, Status, among
from jaxest.optimize import thresholds as th

_NAMED_VALUES, _NAMED_ENDS = 8, 3  # how many a sentence lists


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Restarts(Result):
    """Where the starts ended. Each attribute has an axis of ends, after a batch's axis.

    With `restarts=` there is one for each start. The default search keeps only the few highest
    distinct ends, and counts in `reached` the starts that came to each.
    """

    attempts: Solution | Optima
    best: Any
    layout: Layout
    labels: Labels | None = None

    @property
    def loglik(self) -> Any:
        return self.attempts.loglik

    @property
    def status(self) -> Any:
        """Of the restarts that end level, only the best is diagnosed; others are NOT_CONVERGED."""
        return namespace().asarray(STATUS_OF)[self.attempts.reason]

    @property
    def params(self) -> dict[str, Any]:
        return self.layout.unravel(self.attempts.values)

    @property
    def reached(self) -> Any:
        """How many starts came to each end."""
        return getattr(self.attempts, "reached", np.ones(self.loglik.shape, int))

    @property
    def starts(self) -> Any:
        """How many starts were climbed."""
        return np.maximum(getattr(self.attempts, "starts", 0), self.reached.sum(-1))

    @property
    def reached_best(self) -> Any:
        """How many starts ended as high as the chosen one."""
        with np.errstate(invalid="ignore"):
            same = abs(self.attempts.objective - self.best[..., None]) < th.SAME_OPTIMUM
        return (same * self.reached).sum(-1)

    @property
    def optima(self) -> np.ndarray:
        """The distinct heights of the maxima that one dataset's restarts found, highest first."""
        if self.loglik.ndim > 1:
            raise ValueError("Optima are listed for one dataset: use fit[i].restarts.optima.")
        ends = self._distinct(
            Reason.PEAK, Reason.LIMIT, Reason.RIDGE, Reason.LEVEL, Reason.SPURIOUS
        )
        return np.asarray(self.attempts.objective)[ends]

    def _distinct(self, *reasons: Reason) -> np.ndarray:
        """The ends with these reasons, highest first. Of copies, which are as high, only one."""
        heights = np.asarray(self.attempts.objective)
        ends = np.flatnonzero(among(self.attempts.reason, *reasons) & (self.reached > 0))
        ends = ends[np.argsort(-heights[ends], kind="stable")]
        return ends[np.diff(heights[ends], prepend=np.inf) < -th.SAME_OPTIMUM]

    def describe(self, end: int) -> str:
        """The height and the place of an end, in words."""
        free = np.flatnonzero(~self.layout.held)
        values = [f"{self.layout.names[k]} = {self.attempts.values[end, k]:.4g}" for k in free]
        place = ", ".join(values[:_NAMED_VALUES] + ["..."] * (len(values) > _NAMED_VALUES))
        gap = self.attempts.objective[end] - self.best
        return f"{abs(gap):.3g} {'higher' if gap > 0 else 'lower'} at {place}"

    def __len__(self) -> int:
        return self.loglik.shape[-1]

    def __repr__(self) -> str:
        return self.summary()

    def sentence(self) -> str:
        heights, reason = self.attempts.objective, self.attempts.reason
        lower = lambda ends: ends[heights[ends] < self.best - th.SAME_OPTIMUM]
        maxima = lower(self._distinct(Reason.PEAK, Reason.LIMIT, Reason.RIDGE))
        close = heights[maxima] > self.best - th.RIVAL
        aside, rising = self._distinct(Reason.SPURIOUS), self._distinct(Reason.RUNS_OFF)
        lists = {
            "A rival within the 95% cut-off is {}.": maxima[close],
            "The likelihood also rises towards a limit, {}.": rising[
                heights[rising] > self.best + th.SAME_OPTIMUM
            ],
            "Set aside as spurious, since it rests on a few rows: a maximum {}.": aside[
                heights[aside] > self.best + th.SAME_OPTIMUM
            ],
        }
        parts = [f"{self.reached_best} of {self.starts} starts reached this optimum."]
        parts += [
            text.format(self.describe(k)) for text, x in lists.items() for k in x[:_NAMED_ENDS]
        ]
        if others := [f"{x:.8g}" for x in heights[maxima[~close][:_NAMED_ENDS]]]:
            parts.append(f"Other optima: {', '.join(others)}.")
        if collapsed := self.reached[reason == Reason.UNBOUNDED].sum():
            parts.append(f"{collapsed} collapsed.")
        return " ".join(parts)

    def _page(self) -> Page:
        places = np.indices(self.loglik.shape).reshape(self.loglik.ndim, -1)
        labels = ("dataset", "restart")[-len(places) :]
        table: dict[str, Any] = dict(zip(labels, places, strict=True))
        table |= {
            "loglik": np.ravel(self.loglik),
            "status": [Status(s).name for s in np.ravel(self.status)],
        }
        if isinstance(self.attempts, Optima):
            table["starts"] = np.ravel(self.reached)
        values = np.reshape(self.attempts.values, (-1, self.layout.size))
        table |= dict(zip(self.layout.names, values.T, strict=True))
        return Page("Restarts", table, [self.sentence()] if len(places) == 1 else [])
