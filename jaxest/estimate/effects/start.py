"""Starts for a model with random effects that has none of its own.

The search runs on the pooled rows, where a pass is cheap and units can be read. What that fit
cannot see are the parameters of the effects, whose magnitudes are then scanned one at a time.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch
from jaxest._runtime.kernels import call
from jaxest._runtime.tracing import tracing
from jaxest.core.effects.problem import Mixed
from jaxest.core.layout import Layout
from jaxest.core.problem import Problem
from jaxest.estimate.driver import drive
from jaxest.estimate.effects.accuracy import foresee_error
from jaxest.estimate.evaluate import foresee_fit, natural, objectives
from jaxest.estimate.pipeline import Run
from jaxest.estimate.search.rule import Rule, searched
from jaxest.estimate.solution import Mark, Reason, Solution, among, is_estimate, restarted
from jaxest.optimize.derivatives import slopes_along
from jaxest.optimize.linalg import scatter

_MAGNITUDES = 1.5 * np.arange(-2, 3), 1.5 * np.arange(-12, 13)  # extreme ones are slow to evaluate
_PROBES = 16  # rows
_UNFELT = 1e-13
_TOLERATED = 2.0  # of log-likelihood, to start clear of the plateau where an effect has vanished


def pooled_start(run: Run) -> Solution | None:
    """A start for each item; None if the model's own will do."""
    problem, layout = run.problem, run.problem.layout
    if not isinstance(problem, Mixed) or tracing():
        return None
    model = layout.build(dict.fromkeys(layout.slots, 0.0), problem.constants)
    wanted = layout.unset and run.restarts == 1 and not model.defines("start")
    if run.scale == 1 and run.batch.is_one and layout.free_size:
        with run.batch.compiling_for(1):
            if problem.blocks == 1:  # a pass in parts has another kernel
                foresee_fit(problem, bool(wanted))
            if problem.integration.automatic and not problem.is_exact:
                foresee_error(problem)
    if not wanted:
        return None
    hidden, centres = hidden_parameters(run.batch)
    hidden = [name for name in hidden if not layout.held[layout.locate(name)].any()]
    pooled = Run(_pooled(run.batch, hidden, centres), run.datasets, run.settings, key=run.key)
    pooled.rule = Rule(offers=False)
    pooled.unset = searched(pooled.problem, 1, run.settings.max_iter, pooled.rule)
    found = pooled.solve()

    of_names = lambda names: np.array([name in names for name in layout.slots])[layout.owners[1]]
    unset, free = of_names(layout.unset), np.zeros((len(run.members), layout.free_size))
    free[:, ~of_names(hidden)] = found.free
    judged = is_estimate(found.reason) | (found.reason == Reason.RUNS_OFF)
    seen = judged[:, None] & (found.marks[:, layout.independent] == Mark.REGULAR)
    free, unseen = np.where(seen, free, 0), unset & (~seen | of_names(hidden))
    if not unset.all():
        free = np.where(unset, free, run.map(_own_coordinates, run.numbers(), None))
    scanned = np.flatnonzero(unseen.any(0) & _has_magnitude(layout))
    for k in scanned.tolist() * min(len(scanned), 2):
        free[:, k] = np.where(unseen[:, k], _scanned(run, free, k), free[:, k])
    bad = among(found.reason, Reason.BAD_DATA, Reason.BAD_START)
    start = restarted(found, free)
    values = np.where(bad[:, None], found.values, run.map(natural, free, None).values)
    return start._replace(values=values, reason=np.where(bad, found.reason, start.reason))


def hidden_parameters(batch: Batch[Problem]) -> tuple[list[str], Any]:
    """The parameters that the pooled rows do not depend on, and the centre of every element."""
    layout, problem = batch.groups[0].layout, batch.member(0).groups[0].pooled()
    rows = np.linspace(0, problem.rows - 1, _PROBES).astype(int)
    # Real rows may saturate the model at an arbitrary point, and scaled ones may miss a condition.
    scaled = lambda x: x / np.maximum(np.abs(x).max(0), 1) if x.dtype.kind == "f" else x
    columns = tuple(np.concatenate([x[rows], scaled(x[rows])]) for x in problem.columns)
    probe = problem.replace(columns=columns, weights=None, length=None, penalties=())
    with batch.compiling_for(0):
        slopes, centres = map(np.asarray, call(_slopes, probe, scatter(layout.free_size, 0)))
    felt = (np.abs(slopes) > _UNFELT).any(0) | np.isnan(slopes).all(0)
    names = [name for k, name in enumerate(layout.slots) if not felt[layout.owners[1] == k].any()]
    return names if felt.any() else [], centres


def _slopes(problem: Problem, free: Array) -> tuple[Array, Array]:
    terms = lambda u: problem.terms(problem.params(u))
    slopes = slopes_along(terms, free, jnp.eye(len(free)), problem.mode)
    return slopes, problem.layout.ravel(problem.params(0 * free))


def _pooled(batch: Batch[Problem], hidden: list[str], centres: Any) -> Batch[Problem]:
    """The pooled rows, with the `hidden` parameters held so that the fit is regular."""

    def pool(problem: Problem) -> Problem:
        rows = problem.pooled()
        values = np.where(np.isnan(np.asarray(rows.values)), centres, rows.values)
        return rows.replace(values=values, form=rows.form.holding(tuple(hidden)), penalties=())

    groups = tuple(map(pool, batch.groups))
    ranks = tuple(x[: len(jax.tree.leaves(groups[0]))] for x in batch.ranks)
    return dataclasses.replace(batch, groups=groups, ranks=ranks)


def _own_coordinates(problem: Problem, *_: object) -> Array:
    return problem.layout.unconstrain(problem.values)


def _has_magnitude(layout: Layout) -> np.ndarray:
    """The coordinates that may be a scale or its logarithm, and not a correlation, say."""
    alone = np.array([slot.constraint.elementwise for slot in layout.slots.values()])
    unbounded = np.isinf(layout.bounds[1][layout.independent])
    return unbounded & (layout.logarithmic | alone[layout.owners[1]])


def _scanned(run: Run, free: np.ndarray, k: int) -> np.ndarray:
    """The best magnitude for coordinate `k`; but if a plateau is about as good, its near edge."""
    for magnitudes in _MAGNITUDES:
        points = np.repeat(free[:, None], len(magnitudes), 1)
        points[..., k] = magnitudes
        heights = drive(objectives, run.batch, run.members, points, None, scale=run.scale)
        heights = np.where(np.isfinite(heights), heights, -np.inf)
        good = heights >= heights.max(1, keepdims=True) - _TOLERATED
        lowest, highest = good.argmax(1), -1 - good[:, ::-1].argmax(1)
        place = np.where(good[:, 0], highest, np.where(good[:, -1], lowest, heights.argmax(1)))
        if (np.abs(magnitudes[place]) < magnitudes[-1]).all():
            break
    return np.where(good[:, 0] & good[:, -1], 0, magnitudes[place])
