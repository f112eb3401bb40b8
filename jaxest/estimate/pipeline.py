"""The stages of a fit, written once for the eager and the traced driver."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxest._runtime.batch import Batch, take
from jaxest._runtime.tracing import namespace, tracing
from jaxest.core.data.sampling import tabulated
from jaxest.core.problem import Problem
from jaxest.estimate.driver import Procedure, drive, is_small, suits_host
from jaxest.estimate.evaluate import foresee_fit
from jaxest.estimate.implicit import attach
from jaxest.estimate.optima import Optima, standing
from jaxest.estimate.optimiser import (
    approaches,
    optimise,
    optimise_without_hessian,
    relabel,
    samples_rows,
)
from jaxest.estimate.pilot import climb_from_pilot
from jaxest.estimate.refine import refined
from jaxest.estimate.search.highest import highest
from jaxest.estimate.search.multistart import Multistart
from jaxest.estimate.search.rule import Rule, current_rule
from jaxest.estimate.search.spurious import spurious
from jaxest.estimate.solution import (
    DENSE_LIMIT,
    LIGHT_SIZE,
    Reason,
    Settings,
    Solution,
    all_regular,
    among,
)
from jaxest.estimate.starts import begin, seek
from jaxest.estimate.verdict.continuation import diagnose
from jaxest.estimate.verdict.valley import follow_valley
from jaxest.optimize import thresholds as th

_PASSES, _SEARCH_PASSES = 16, 256


@dataclasses.dataclass
class Run:
    """Fits in progress: `restarts` consecutive items for each of the `datasets` of a batch.

    Attributes:
        unset: Marks the free coordinates left to the search, which has `key`. None if it has none.
        contests: Masks of items. The best of each, in each dataset, gets a verdict.
        scale: The number of items in the run that this one is a part of.
    """

    batch: Batch[Problem]
    datasets: np.ndarray
    settings: Settings
    restarts: int = 1
    progress: bool | None = False
    unset: np.ndarray | None = None
    key: Any = None
    contests: tuple[Any, ...] = (True,)
    scale: int = 0
    rule: Rule = dataclasses.field(default_factory=current_rule)

    def __post_init__(self) -> None:
        self.members = np.repeat(self.datasets, self.restarts)
        self.scale = self.scale or len(self.members)
        self.problem = self.batch.groups[0]
        self.careful = self.problem.careful
        self.optima: Optima | None = None

    def part(self, rows: np.ndarray) -> Run:
        """The same run on some of its datasets."""
        return dataclasses.replace(self, datasets=self.datasets[rows], unset=None)

    def _problems(self) -> Batch[Problem]:
        batch = lax.stop_gradient(self.batch) if tracing() else self.batch
        return batch.transform(lambda p: p.replace(careful=True)) if self.careful else batch

    def numbers(self) -> np.ndarray:
        """Which restart each item is."""
        return np.arange(len(self.members)) % self.restarts

    def map(self, kernel: Any, each: Any, shared: Any, passes: int = _PASSES) -> Any:
        """Map a kernel that makes about so many passes over its data."""
        with self.batch.compiling_for(self.scale, passes):
            return self._problems().map(kernel, self.members, each, shared, self.progress)

    def update(self, needed: Any, kernel: Any, solution: Solution) -> Solution:
        with self.batch.compiling_for(self.scale, _SEARCH_PASSES):
            return self._problems().update(
                needed, kernel, self.members, solution, self.settings, self.progress
            )

    def drive(self, procedure: Procedure, start: Any, needed: Any = None) -> Solution:
        """Run a procedure from `start`: on every item, or on those `needed`."""
        given = self._problems(), self.members, start, self.settings
        return drive(procedure, *given, needed, self.progress, self.scale)

    @property
    def light(self) -> bool:
        """Whether to try to do without a dense Hessian."""
        return self.problem.layout.free_size > (DENSE_LIMIT if tracing() else LIGHT_SIZE)

    @property
    def relabels(self) -> bool:
        """Fixed values and priors tell components apart, so then labels stay as they are."""
        problem = self.problem
        return problem.form.has_labels and not (problem.penalties or problem.layout.held.any())

    def solve(self, start: Any = None, like: Any = None, relabelled: bool = True) -> Solution:
        """Climb from earlier solutions, or else from each restart, and settle every verdict."""
        start = self.numbers() if start is None else start
        return refined(self, lambda: self._solve(start, like, relabelled))

    @np.errstate(over="ignore")  # some thresholds overflow float32
    def _solve(self, start: Any, like: Any, relabelled: bool) -> Solution:
        if self.light:
            start = self.map(optimise_without_hessian, start, self.settings)
            certain = not tracing() and (start.reason != Reason.UNFINISHED).all()
            if certain or self.problem.layout.free_size > DENSE_LIMIT:
                return start
        search = self._search()
        if self.problem.layout.free_size and is_small(self.batch, self.scale):
            with self.batch.compiling_for(1):
                foresee_fit(self._problems().groups[0], search is not None)
        solution = self._climb(search, start)
        if search is None:
            return self.finish(solution, like, relabelled)
        solution, self.optima = highest(self, search, solution, like, relabelled)
        return solution

    def _climb(self, search: Multistart | None, start: Any) -> Solution:
        """The first climbs, by a short cut where the data offer one."""
        if isinstance(start, Solution) or approaches(self.problem, self.settings):
            return self.drive(optimise, start)
        begun = lambda: self.map(begin, start, self.settings)
        single = type(self.batch) is Batch and self.batch.is_one and not tracing()
        if single and (table := tabulated(self._problems().groups[0])):
            return dataclasses.replace(self, batch=Batch.of(table)).drive(optimise, begun())
        if samples_rows(self.problem):
            return self.drive(optimise, start)
        large = not (tracing() or suits_host(self.batch, self.scale))
        if large and self.restarts == 1 and self.rule.alone:
            return climb_from_pilot(self, search, begun())
        # The search starts from solutions, and so shares this kernel if it does too.
        return self.drive(optimise, begun() if large or (search and search.unset.any()) else start)

    def _search(self) -> Multistart | None:
        if self.unset is None:
            return None
        search = Multistart(self._problems(), self.settings, self.unset, self.key, self.scale)
        return search if search.affordable(0) else None

    def finish(self, solution: Solution, like: Any, relabelled: bool) -> Solution:
        """Settle the verdicts of first climbs."""
        if self.problem.layout.free_size == 0:
            return solution
        if not (tracing() or self.relabels or self.restarts > 1) and all_regular(solution):
            return solution
        lost = (solution.reason == Reason.NO_VALUE) | (
            (solution.reason == Reason.NO_SLOPE) & (solution.objective < -th.OVERFLOWING)
        )
        solution = self.update(lost, seek, solution)
        if self.relabels and relabelled:
            solution = self.map(relabel, solution, like)
        again = lost | (solution.reason == Reason.UNFINISHED)
        # Under a trace every stage is compiled, so there the diagnosis does this climb.
        solution = solution if tracing() else self.drive(optimise, solution, again)

        solution = self._through_valleys(solution)
        blocked = among(solution.reason, Reason.NO_SLOPE, Reason.BLOCKED)
        self.careful = self.careful or tracing() or bool(blocked.any())
        level = solution.reason == Reason.LEVEL
        needed = blocked | among(solution.reason, Reason.KINKED, Reason.STALLED)
        if tracing() or self.restarts == 1:
            return self._sifted(
                self.drive(diagnose, solution, needed | level | (again & tracing()))
            )
        # A level restart will rise no further, so it needs a diagnosis only if it is the best.
        while True:
            solution = self._sifted(self.drive(diagnose, solution, needed))
            level, needed = level & ~needed, np.zeros_like(needed)
            for best in (self.winners(solution, items) for items in self.contests):
                needed[best] |= level[best]
            if not needed.any():
                return solution

    def _sifted(self, solution: Solution) -> Solution:
        """The solution with its spurious maxima marked."""
        if self.restarts == 1 or not self.rule.enabled:
            return solution
        aside = spurious(self._problems(), self.members, solution, self.restarts)
        reason = namespace().where(aside, Reason.SPURIOUS, solution.reason)
        return solution._replace(reason=reason.astype(np.int32))

    def _through_valleys(self, solution: Solution) -> Solution:
        creeping = (solution.reason == Reason.EXHAUSTED) & (
            solution.iterations < self.settings.max_iter
        )
        return self.drive(follow_valley, solution, creeping)

    def _by_dataset(self, x: Any) -> Any:
        return x.reshape(len(self.datasets), self.restarts, *x.shape[1:])

    def winners(self, solution: Solution, eligible: Any = True) -> Any:
        """The best item of each dataset."""
        merit = namespace().where(eligible, standing(solution), -np.inf)
        return np.arange(len(self.datasets)) * self.restarts + self._by_dataset(merit).argmax(1)

    def conclude(self, solution: Solution) -> tuple[Batch[Problem], Solution, Solution | None]:
        """The problems as solved, each one's best solution, and all its restarts."""
        batch, every = self.batch, None
        if self.careful:
            batch = batch.transform(lambda p: p.replace(careful=True))
        if self.restarts > 1:
            every = jax.tree.map(self._by_dataset, solution._replace(basis=None, factor=None))
            solution = take(solution, self.winners(solution))
        if tracing() and self.problem.layout.free_size:
            solution = batch.map(attach, self.datasets, lax.stop_gradient(solution))
        return batch, solution, every
