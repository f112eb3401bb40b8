"""Refit a fit's problems, each changed a little inside the kernel, so that no data are copied."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch, put, take
from jaxest._runtime.kernels import Kernel
from jaxest.core.keys import key_data
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.optimiser import relabel
from jaxest.estimate.pipeline import Run
from jaxest.estimate.solution import (
    Mark,
    Reason,
    Settings,
    Solution,
    among,
    default_tolerance,
    restarted,
)
from jaxest.optimize import thresholds as th

Change = Callable[[Problem, Any, Any], Problem]

_MANY_MEMBERS = 512  # whose separate runs take about as long as compiling one for them all
_MOST_POOLED = 1 << 24  # numbers that describe the variations of one run


@dataclasses.dataclass(frozen=True)
class Varied(Batch[Problem]):
    """Member i is `change(problem, own[i], common)`, for member `origins[i]` of another batch."""

    origins: Any = None
    change: Any = None
    own: Any = None
    common: Any = None

    def map(
        self,
        kernel: Kernel,
        members: np.ndarray,
        each: Any,
        shared: Any = None,
        progress: bool | None = False,
        repeated: bool = False,
    ) -> Any:
        return super().map(
            _changing(kernel, self.change),
            self.origins[members],
            (take(self.own, members), each),
            (self.common, shared),
            progress,
            repeated or len(members) == 1,
        )


@functools.cache
def _changing(kernel: Kernel, change: Change) -> Kernel:
    @functools.wraps(kernel)
    def changing(problem: Problem, each: tuple[Any, Any], shared: tuple[Any, Any]) -> Any:
        return kernel(change(problem, each[0], shared[0]), each[1], shared[1])

    return changing


def varied(fit: Fit, origins: np.ndarray, change: Change, own: Any, common: Any = None) -> Varied:
    """Variations on a fit's problems. `change` is a module-level function, like a kernel."""
    batch = fit.problems
    return Varied(batch.groups, batch.ranks, batch.places, origins, change, own, common)


def stacked(fit: Fit, tree: Any) -> Any:
    """Arrays of a fit with an axis of datasets, which a single fit's lack."""
    return jax.tree.map(lambda x: np.asarray(x) if fit.batched else np.asarray(x)[None], tree)


def unstacked(fit: Fit, tree: Any) -> Any:
    """The inverse of `stacked`."""
    return tree if fit.batched else take(tree, 0)


def members(fit: Fit) -> list[Fit]:
    """The fits of a batch, or a single fit alone in a list."""
    return list(fit) if fit.batched else [fit]


def first_model(fit: Fit) -> Any:
    """A fitted model with no batch axis."""
    return (fit[0] if fit.batched else fit).model


def warm(fit: Fit, origins: np.ndarray, free: Any = None) -> Solution:
    """Starts for refits of these datasets: at `free`, or else at their estimates."""
    start = take(stacked(fit, fit.solution._replace(basis=None, factor=None)), origins)
    return restarted(start, start.free if free is None else free)


def _align(problem: Problem, each: tuple[Solution, Array], _: None) -> Solution:
    return relabel(problem, *each)


def aligned(fit: Fit, origins: np.ndarray, solution: Solution) -> Solution:
    """The solutions labelled like their datasets' estimates; unfinished where that moved them."""
    if not Run(fit.problems, origins, Settings()).relabels:
        return solution
    return fit.problems.map(_align, origins, (solution, stacked(fit, fit.solution.values)[origins]))


def _starts(fit: Fit) -> np.ndarray:
    """Each estimate; but its own start if it lies at the end of a valley, too deep to come back."""
    solution = stacked(fit, fit.solution._replace(basis=None, factor=None))
    far = among(solution.marks, Mark.RISES, Mark.FALLS).any(1)
    far |= (fit.layout.logarithmic & (abs(solution.free) > th.FARTHEST)).any(1)
    return np.where(
        (far & (solution.reason == Reason.LIMIT))[:, None], solution.origin, solution.free
    )


def refit(fit: Fit, batch: Varied, tol: float = 0, progress: bool | None = False) -> Solution:
    """Fit each variation from its dataset's estimate, keeping the estimate's labels."""
    items, origins = np.arange(len(batch.origins)), batch.origins
    settings = Settings(tol=max(tol, default_tolerance()))
    run = Run(batch, items, settings, progress=progress)
    if fit.has_rivals and fit.layout.unset and not np.any(fit.improvable):
        # The estimate was the highest of several maxima, and each variation's may be another.
        run.unset, run.key = np.ones(fit.layout.free_size, bool), key_data(None)
    solution = run.solve(warm(fit, origins, _starts(fit)[origins]), relabelled=False)
    relabelled = aligned(fit, origins, solution)
    moved = np.flatnonzero((relabelled.free != solution.free).any(1) & np.isfinite(solution.loglik))
    if len(moved):
        start = warm(fit, origins[moved], relabelled.free[moved])
        solution = put(solution, moved, Run(batch, moved, settings).solve(start, relabelled=False))
    return solution


def refit_each(
    fit: Fit, jobs: Iterable[tuple[int, Varied]], tol: float = 0, progress: bool | None = False
) -> Iterator[tuple[int, Varied, Solution]]:
    """`refit` for each job: the number of one of the `members`, and variations on that alone.

    The jobs of a large batch share runs. Each member's come back in their own order.
    """
    pools = fit.batched and len(fit) >= _MANY_MEMBERS and not fit.has_rivals
    waiting: dict[Any, list[tuple[int, Varied]]] = {}
    held = 0
    for number, batch in jobs:
        if not pools or any(map(np.ndim, jax.tree.leaves(batch.common))):
            yield number, batch, refit(fit[number] if fit.batched else fit, batch, tol, progress)
            continue
        leaves = jax.tree.leaves(batch.own)
        kind = batch.change, *(x.shape[1:] for x in leaves)
        waiting.setdefault(kind, []).append((number, batch))
        if (held := held + sum(x.size for x in leaves)) >= _MOST_POOLED:
            for pool in waiting.values():
                yield from _together(fit, pool, tol, progress)
            waiting, held = {}, 0
    for pool in waiting.values():
        yield from _together(fit, pool, tol, progress)


def _together(
    fit: Fit, jobs: list[tuple[int, Varied]], tol: float, progress: bool | None
) -> Iterator[tuple[int, Varied, Solution]]:
    numbers, batches = zip(*jobs, strict=True)
    counts = [len(batch.origins) for batch in batches]
    own = jax.tree.map(lambda *x: np.concatenate(x), *(batch.own for batch in batches))
    common = jax.tree.map(lambda *x: np.repeat(x, counts), *(batch.common for batch in batches))
    whole = varied(fit, np.repeat(numbers, counts), _unshared(batches[0].change), (own, common))
    solution = refit(fit, whole, tol, progress)
    for job, count, end in zip(jobs, counts, np.cumsum(counts), strict=True):
        yield *job, take(solution, slice(end - count, end))


@functools.cache
def _unshared(change: Change) -> Change:
    return lambda problem, own, _: change(problem, *own)
