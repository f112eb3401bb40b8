"""Which parameters and which datasets a call searches."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxest._runtime.tracing import tracing
from jaxest.core.problem import Problem
from jaxest.estimate.optimiser import FIRST_ORDER_SIZE
from jaxest.optimize import thresholds as th


class Decided(Exception):
    """Ends a call that was made only to learn `Rule.everyone`."""


@dataclasses.dataclass
class Rule:
    """Several calls can share one rule, as the chunks of a study do.

    Attributes:
        enabled: If not, the fit is the highest end of its own starts, spurious or not.
        blind: Whether set values are only placeholders, to be searched like unset ones.
        offers: Whether to look for a higher maximum than that of a start which was set.
        everyone: Whether regular fits are searched too. None until a sample has shown it.
        trial: Whether the call is to end once that is known.
    """

    enabled: bool = True
    blind: bool = False
    offers: bool = True
    everyone: bool | None = None
    trial: bool = False

    def apply(
        self, examine: Callable[[np.ndarray], bool], sound: np.ndarray, irregular: Any, rows: int
    ) -> None:
        """Have each `sound` dataset that needs it examined, once.

        `examine` searches some datasets, of so many `rows`, and says if any had a second optimum.
        """
        waiting = sound.copy()
        if self.everyone is None and len(sample := np.flatnonzero(sound)):
            size = min(sample_size(rows), len(sample))
            sample = sample[np.linspace(0, len(sample) - 1, size).astype(int)]
            self.everyone, waiting[sample] = examine(sample), False
        if self.trial:
            raise Decided
        if len(rest := np.flatnonzero(waiting & (bool(self.everyone) | irregular))):
            examine(rest)


_shared: contextvars.ContextVar[Rule | None] = contextvars.ContextVar("rule", default=None)


@contextlib.contextmanager
def following(rule: Rule) -> Iterator[None]:
    """Make every fit in this context follow `rule`."""
    token = _shared.set(rule)
    try:
        yield
    finally:
        _shared.reset(token)


def current_rule() -> Rule:
    """The shared rule, or else a new one."""
    return _shared.get() or Rule()


def searched(problem: Problem, restarts: int, max_iter: int, rule: Rule) -> np.ndarray | None:
    """Marks the free coordinates in which the search may choose the start; None for no search.

    A model that has several starts of its own needs none. Where no coordinate is marked, the
    search only looks for a higher maximum to offer.
    """
    form, layout = problem.form, problem.layout
    possible = 0 < layout.free_size <= FIRST_ORDER_SIZE and max_iter >= th.SEARCH_STEPS
    if (
        not (rule.enabled and possible)
        or form.restarts > 1
        or (form.unimodal and not problem.penalties)
    ):
        return None
    unset = np.array([name in layout.unset for name in layout.slots])[layout.owners[1]]
    unset |= rule.blind or restarts > 1
    return unset if unset.any() or (rule.offers and not tracing()) else None


def sample_size(rows: int) -> int:
    """How many datasets decide for a batch. Short ones are cheap, and more often multimodal."""
    return int(np.clip(th.SAMPLE_ROWS // rows, *th.SAMPLE_DATASETS))
