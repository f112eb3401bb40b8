"""Where each of a fit's starts ended."""

import dataclasses
from typing import Any

import numpy as np

from jaxest._runtime.tracing import namespace
from jaxest.core.layout import Layout
from jaxest.core.tables import Page, Result
from jaxest.estimate.solution import STATUS_OF, Reason, Solution, Status, among

_SAME_HEIGHT = 1e-5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Restarts(Result):
    """Each attribute has an axis of restarts, after that of the datasets in a batch."""

    attempts: Solution
    best: Any
    layout: Layout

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
    def reached_best(self) -> Any:
        """How many restarts ended as high as the chosen one."""
        return (abs(self.attempts.objective - self.best[..., None]) < _SAME_HEIGHT).sum(-1)

    @property
    def optima(self) -> np.ndarray:
        """The distinct heights of the maxima that one dataset's restarts found, highest first."""
        if self.loglik.ndim > 1:
            raise ValueError("Optima are listed for one dataset: use fit[i].restarts.optima.")
        found = among(self.attempts.reason, Reason.PEAK, Reason.LIMIT, Reason.RIDGE, Reason.LEVEL)
        heights = np.sort(np.asarray(self.attempts.objective)[found])[::-1]
        return heights[np.diff(heights, prepend=np.inf) < -_SAME_HEIGHT]

    def __len__(self) -> int:
        return self.loglik.shape[-1]

    def __repr__(self) -> str:
        return self.summary()

    def sentence(self) -> str:
        text = f"{self.reached_best} of {len(self)} starts reached this optimum."
        others = [f"{x:.8g}" for x in self.optima if abs(x - self.best) >= _SAME_HEIGHT]
        collapsed = int(np.sum(self.attempts.reason == Reason.UNBOUNDED))
        text += f" Other optima: {', '.join(others[:5])}." if others else ""
        return text + (f" {collapsed} collapsed." if collapsed else "")

    def _page(self) -> Page:
        places = np.indices(self.loglik.shape).reshape(self.loglik.ndim, -1)
        labels = ("dataset", "restart")[-len(places) :]
        table: dict[str, Any] = dict(zip(labels, places, strict=True))
        table |= {
            "loglik": np.ravel(self.loglik),
            "status": [Status(s).name for s in np.ravel(self.status)],
        }
        values = np.reshape(self.attempts.values, (-1, self.layout.size))
        table |= dict(zip(self.layout.names, values.T, strict=True))
        return Page("Restarts", table, [self.sentence()] if len(places) == 1 else [])
