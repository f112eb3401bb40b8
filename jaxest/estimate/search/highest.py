"""Decide which datasets to search, and choose among the maxima found."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxest._runtime.batch import put, take
from jaxest._runtime.tracing import namespace, tracing
from jaxest.estimate.optima import REFUSED, Optima, outranks, standing
from jaxest.estimate.search.multistart import Finalists, Multistart
from jaxest.estimate.search.rule import sample_size
from jaxest.estimate.solution import Reason, Solution, among
from jaxest.optimize import thresholds as th

if TYPE_CHECKING:
    from jaxest.estimate.pipeline import Run


def highest(
    run: Run, search: Multistart, climbed: Solution, *labels: Any
) -> tuple[Solution, Optima]:
    """Finish a run whose own starts have been `climbed`, with any better ones that are found."""
    count = len(run.datasets)
    own = take(climbed, run.winners(climbed)) if run.restarts > 1 else climbed
    items = lambda rows: (rows[:, None] * run.restarts + np.arange(run.restarts)).ravel()
    try:
        starts, rows, found = _explore(run, search, own)
        if found is not None:
            best, optima = _finish(run, rows, take(climbed, items(rows)), found, labels)
    except jax.errors.JaxRuntimeError:  # a check or a solver in the model refused some start
        starts, found = np.full(count, REFUSED), None
    if found is None:
        return run.finish(climbed, *labels), Optima.unsearched(own, starts)
    if len(rows) == count:
        return best, optima
    rest = np.setdiff1d(np.arange(count), rows)
    plain = run.part(rest)
    solution = put(climbed, items(rest), plain.finish(take(climbed, items(rest)), *labels))
    run.careful |= plain.careful
    return put(solution, items(rows), best), put(Optima.unsearched(own, starts), rows, optima)


def _explore(run: Run, search: Multistart, own: Solution) -> tuple[Any, Any, Finalists | None]:
    """For each dataset, one if it is concave; which ones were searched; and what they showed."""
    datasets, decides = run.datasets, search.unset.any()
    sound = ~among(own.reason, Reason.BAD_DATA, Reason.BAD_START)
    if tracing():
        concave = search.concave(datasets, own)
        every = search.finalists(datasets, own, sound & ~concave)
        every = every._replace(starts=namespace().where(concave, 1, every.starts))
        return None, np.arange(len(datasets)), every

    starts, searched, found = np.zeros(len(datasets), int), datasets[:0], None

    def examine(rows: np.ndarray, thorough: bool) -> bool:
        nonlocal searched, found
        if len(regular := rows[own.reason[rows] == Reason.PEAK]):
            starts[regular] = search.concave(datasets[regular], take(own, regular))
        if not len(rows := rows[starts[rows] == 0]):
            return False
        ends = (search if thorough else search.brief).finalists(datasets[rows], take(own, rows))
        if thorough:
            searched, found = rows, ends
        return bool((ends.second if decides else ends.higher).any())

    size = sample_size(run.problem.rows, th.SAMPLE_DATASETS[0] if decides else th.LOOKED_AT)
    run.rule.apply(examine, sound, decides & (own.reason != Reason.PEAK), size)
    return starts, searched, found


def _finish(
    run: Run, rows: np.ndarray, own: Solution, found: Finalists, labels: tuple
) -> tuple[Solution, Optima]:
    """Finish the own starts beside the finalists. The winner takes the place of the worst."""
    xp, count, restarts = namespace(), len(rows), run.restarts
    by_dataset = lambda x: x.reshape(count, -1, *x.shape[1:])
    own, ends = jax.tree.map(by_dataset, own), take(found.ends, np.s_[:, 1:])
    blank = lambda x: xp.zeros((*ends.reason.shape, *x.shape[2:]), x.dtype)
    empty = found.reached[:, 1:] == 0
    ends = ends._replace(
        basis=blank(own.basis),
        factor=blank(own.factor),
        reason=xp.where(empty, Reason.BAD_START, Reason.UNFINISHED).astype(np.int32),
        iterations=ends.iterations + own.iterations.max(1, keepdims=True),
    )
    beside = lambda first, rest: xp.concatenate([first, rest], 1)
    spread = lambda x: beside(xp.repeat(x[:, :1], restarts, 1), x[:, 1:])
    table = jax.tree.map(beside, own, ends)
    width = table.reason.shape[1]
    eligible = spread(found.chosen)
    contests = True, eligible.ravel(), np.tile(np.arange(width) < restarts, count)
    wide = dataclasses.replace(run.part(rows), restarts=width, contests=contests)
    table = wide.finish(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), table), *labels)
    run.careful |= wide.careful

    table, each = jax.tree.map(by_dataset, table), np.arange(count)[:, None]
    merit = standing(table)[:, :restarts]
    incumbent = merit.argmax(1)
    wins = eligible & outranks(table, take(table, (each, incumbent[:, None])))
    winner = xp.where(wins.any(1), xp.where(wins, standing(table), -np.inf).argmax(1), incumbent)
    place = xp.where(winner < restarts, winner, merit.argmin(1))[:, None] == np.arange(restarts)
    best = take(table, (each, xp.where(place, winner[:, None], np.arange(restarts))))
    # The user's own start keeps its optimum, whatever else was found.
    reason = xp.where(place & (best.reason == Reason.SPURIOUS), Reason.PEAK, best.reason)
    best = best._replace(reason=reason.astype(np.int32))

    finalists = np.arange(restarts, width) + np.zeros((count, 1), int)
    listed = take(table, (each, beside(incumbent[:, None], finalists)))
    optima = Optima.of(listed, found.reached, found.starts)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), best), optima
