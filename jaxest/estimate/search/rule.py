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

# Searches some datasets, thoroughly or only as a sample, and says if any had a second optimum.
type Examine = Callable[[np.ndarray, bool], bool]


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
        alone: Whether no other call shares it, and so expects the same result of any chunk.
    """

    enabled: bool = True
    blind: bool = False
    offers: bool = True
    everyone: bool | None = None
    trial: bool = False
    alone: bool = False

    def end_trial(self) -> None:
        """Leave a call that has shown all that it was made for."""
        if self.trial:
            raise Decided

    def apply(self, examine: Examine, sound: np.ndarray, irregular: Any, size: int) -> None:
        """Have each `sound` dataset that needs it examined. A sample of `size` decides for all."""
        rows = np.flatnonzero(sound)
        if self.everyone is None:
            sample = sample_of(rows, size)
            few = len(rows) <= size and not self.trial
            self.everyone = few or (len(sample) > 0 and examine(sample, False))
        self.end_trial()
        if len(rows := np.flatnonzero(sound & (self.everyone | irregular))):
            examine(rows, True)


_shared: contextvars.ContextVar[Rule | None] = contextvars.ContextVar("rule", default=None)


@contextlib.contextmanager
def following(rule: Rule) -> Iterator[None]:
    """Make every fit in this context follow `rule`."""
    with _shared.set(rule):
        yield


def current_rule() -> Rule:
    """The shared rule, or else a new one."""
    return _shared.get() or Rule(alone=True)


def searched(problem: Problem, restarts: int, max_iter: int, rule: Rule) -> np.ndarray | None:
    """Marks the free coordinates in which the search may choose the start; None for no search.

    A model that has several starts of its own needs none, and one with random effects is searched
    with its rows pooled. Where no coordinate is marked, the
    search only looks for a higher maximum to offer.
    """
    form, layout = problem.form, problem.layout
    possible = 0 < layout.free_size <= FIRST_ORDER_SIZE and max_iter >= th.SEARCH_STEPS
    if (
        not (rule.enabled and possible)
        or form.restarts > 1
        or form.of_rows
        or (form.unimodal and not problem.penalties)
    ):
        return None
    unset = np.array([name in layout.unset for name in layout.slots])[layout.owners[1]]
    unset |= rule.blind or restarts > 1
    return unset if unset.any() or (rule.offers and not tracing()) else None


def sample_of(rows: np.ndarray, size: int) -> np.ndarray:
    """At most `size` of the rows, evenly spread."""
    return rows[np.linspace(0, len(rows) - 1, min(size, len(rows))).astype(int)]


def sample_size(rows: int, least: int = th.SAMPLE_DATASETS[0]) -> int:
    """How many datasets decide for a batch. Short ones are cheap, and more often multimodal."""
    return int(np.clip(th.SAMPLE_ROWS // rows, least, th.SAMPLE_DATASETS[1]))
