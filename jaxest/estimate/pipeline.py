"""The stages of a fit, written once for the eager and the traced driver."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxest._runtime.batch import Batch, take
from jaxest._runtime.tracing import namespace, tracing
from jaxest.core.problem import Problem
from jaxest.estimate.driver import Procedure, drive
from jaxest.estimate.implicit import attach
from jaxest.estimate.optimiser import optimise, optimise_without_hessian, relabel
from jaxest.estimate.refine import refined
from jaxest.estimate.solution import (
    DENSE_LIMIT,
    LIGHT_SIZE,
    Reason,
    Settings,
    Solution,
    all_regular,
    among,
)
from jaxest.estimate.starts import seek
from jaxest.estimate.verdict.continuation import diagnose
from jaxest.estimate.verdict.valley import follow_valley
from jaxest.optimize import thresholds as th

_PASSES, _SEARCH_PASSES = 16, 256


@dataclasses.dataclass
class Run:
    """Fits in progress: `restarts` consecutive items for each of the `datasets` of a batch."""

    batch: Batch[Problem]
    datasets: np.ndarray
    settings: Settings
    restarts: int = 1
    progress: bool | None = False

    def __post_init__(self) -> None:
        self.members = np.repeat(self.datasets, self.restarts)
        self.problem = self.batch.groups[0]
        self.careful = self.problem.careful

    def _problems(self) -> Batch[Problem]:
        batch = lax.stop_gradient(self.batch) if tracing() else self.batch
        return batch.transform(lambda p: p.replace(careful=True)) if self.careful else batch

    def numbers(self) -> np.ndarray:
        """Which restart each item is."""
        return np.arange(len(self.members)) % self.restarts

    def map(self, kernel: Any, each: Any, shared: Any, passes: int = _PASSES) -> Any:
        """Map a kernel that makes about so many passes over its data."""
        with self.batch.compiling_for(len(self.members), passes):
            return self._problems().map(kernel, self.members, each, shared, self.progress)

    def update(self, needed: Any, kernel: Any, solution: Solution) -> Solution:
        with self.batch.compiling_for(len(self.members), _SEARCH_PASSES):
            return self._problems().update(
                needed, kernel, self.members, solution, self.settings, self.progress
            )

    def drive(self, procedure: Procedure, start: Any, needed: Any = None) -> Solution:
        """Run a procedure from `start`: on every item, or on those `needed`."""
        problems = self._problems()
        return drive(procedure, problems, self.members, start, self.settings, needed, self.progress)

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
        solution = self.drive(optimise, start)
        if not (tracing() or self.relabels) and all_regular(solution):
            return solution
        if self.problem.layout.free_size == 0:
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
            return self.drive(diagnose, solution, needed | level | (again & tracing()))
        # A level restart will rise no further, so it needs a diagnosis only if it is the best.
        while needed.any() or level[self.winners(solution)].any():
            needed[self.winners(solution)] |= level[self.winners(solution)]
            solution = self.drive(diagnose, solution, needed)
            level, needed = level & ~needed, np.zeros_like(needed)
        return solution

    def _through_valleys(self, solution: Solution) -> Solution:
        creeping = (solution.reason == Reason.EXHAUSTED) & (
            solution.iterations < self.settings.max_iter
        )
        return self.drive(follow_valley, solution, creeping)

    def _by_dataset(self, x: Any) -> Any:
        return x.reshape(len(self.datasets), self.restarts, *x.shape[1:])

    def winners(self, solution: Solution) -> Any:
        """The best item of each dataset. Collapsed restarts count only if there is no other."""
        xp = namespace()
        failed = among(solution.reason, Reason.NO_VALUE, Reason.BAD_DATA, Reason.BAD_START)
        score = xp.where(solution.reason == Reason.UNBOUNDED, -1e300, solution.objective)
        score = xp.where(failed | xp.isnan(score), -np.inf, score)
        # Of restarts that end at the same height, one with a verdict is the better.
        judged = among(solution.reason, Reason.PEAK, Reason.LIMIT, Reason.RIDGE, Reason.RUNS_OFF)
        score = score + th.GAIN * judged
        return np.arange(len(self.datasets)) * self.restarts + self._by_dataset(score).argmax(1)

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
