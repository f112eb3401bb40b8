"""Where a fit begins: given values, the model's own start, restarts, and a way out of NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.data.padding import bucket
from jaxest.core.data.sampling import strata
from jaxest.core.hooks import started
from jaxest.core.keys import key_for
from jaxest.core.problem import Problem, weighted_sum
from jaxest.estimate.solution import LIGHT_SIZE, Reason, Settings, Solution
from jaxest.optimize.control import choose
from jaxest.optimize.linalg import scatter

_START_ROWS = 2048
_SEEK_ROWS = 256


def _typical_rows(problem: Problem) -> object:
    """Rows in proportion to their weights, so that `start` needs to know nothing of weights."""
    if not (problem := problem.pooled()).form.rowwise:
        return problem.data()
    count = min(bucket(problem.rows), _START_ROWS)
    targets = (np.arange(count) + 0.5) / count if count >= problem.rows else strata(count)
    rows: Any
    if problem.weights is None:
        rows = (targets * (problem.rows if problem.length is None else problem.length)).astype(int)
    else:
        reached = jnp.cumsum(problem.row_weights())
        rows = jnp.searchsorted(reached, targets * reached[-1], side="right")
    return problem.form.assemble([column[rows] for column in problem.columns], (count,))


def _filled(problem: Problem, key: Array) -> Array:
    """The values, with the unset ones from the model's `start`, or else at their centre."""
    layout = problem.layout
    given = layout.unravel(problem.values)
    params = given | {n: problem.params(jnp.zeros(layout.free_size))[n] for n in layout.unset}
    fixed = layout.unravel(layout.fixed)
    unset = [name for name in layout.unset if not fixed[name].all()]
    model = layout.build(given | dict.fromkeys(unset), problem.constants)
    if model.defines("start"):
        proposed = started(model, _typical_rows(problem), key)
        for name in [n for n in proposed if n in layout.unset or model.revises_start]:
            # Degenerate data can push a proposal onto a limit, such as a scale of zero.
            slot, value = layout.slots[name], proposed[name]
            if fixed[name].any() and not slot.constraint.elementwise:  # it must leave them room
                value = slot.constrain(slot.unconstrain(value), given[name])
            usable = jnp.isfinite(slot.unconstrain(value)).all()
            params[name] = jnp.where(usable, value, params[name])
    return jnp.where(layout.held, problem.values, layout.ravel(params))


def _scattered(problem: Problem, free: Array, key: Array) -> Array:
    """A random start about as far from `free` as one row's uncertainty."""
    spread = jnp.maximum(jnp.abs(free), 1)
    logarithmic = problem.layout.logarithmic
    if len(free) <= LIGHT_SIZE and not logarithmic.all():
        curvature = jnp.abs(problem.expand(free, jnp.eye(len(free))).curvature.diagonal())
        natural = jnp.sqrt(problem.nobs() / curvature)
        spread = jnp.where(jnp.isfinite(natural) & (natural > 0), natural, spread)
    return free + jnp.where(logarithmic, 1, spread) * jax.random.normal(key, free.shape)


def begin(problem: Problem, number: Array, settings: Settings) -> Solution:
    """The `number`-th start, checked along with the data."""
    layout = problem.layout
    key = lambda k: key_for(settings.key, k)
    fill = lambda k: _filled(problem, key(k)) if problem.form.needs_start else problem.values
    values = fill(number)
    free = layout.unconstrain(values)
    if settings.restarts and problem.form.restarts == 1:  # else its own starts differ
        repeated = (number > 0) & (values == fill(0)).all()
        free = jnp.where(repeated, _scattered(problem, free, key(number)), free)
    if layout.ties:
        values = layout.ravel(layout.tie(layout.unravel(values), problem.constants))
    reason = jnp.where(layout.admits(values).all(), Reason.UNFINISHED, Reason.BAD_START)
    reason = jnp.where(problem.data_are_valid(layout.unravel(values)), reason, Reason.BAD_DATA)
    unknown, marks = jnp.full((), jnp.nan), jnp.zeros(layout.size, jnp.int8)
    return Solution(
        free, free, values, None, None, unknown, unknown, problem.nobs(),
        reason.astype(jnp.int32), marks, jnp.zeros((), int),
    )  # fmt: skip


def seek(problem: Problem, solution: Solution, settings: Settings) -> Solution:
    """Move a start where the likelihood is not finite, one coordinate at a time.

    Each coordinate tries steps of every magnitude. The best has the fewest impossible rows, and
    then the highest likelihood.
    """
    size = problem.layout.free_size
    steps = np.concatenate([sign * 4.0 ** np.arange(-16, 28) for sign in (1, -1)])

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rounds, start, _ = state
        columns = problem.columns
        if problem.form.rowwise and problem.rows > 2 * _SEEK_ROWS:
            bad = ~jnp.isfinite(problem.terms(problem.params(start)))
            spread = np.linspace(0, problem.rows - 1, _SEEK_ROWS).astype(int)
            rows = jnp.concatenate([jnp.nonzero(bad, size=_SEEK_ROWS)[0], spread])
            columns = tuple(column[rows] for column in columns)
        sample = problem.replace(columns=columns)

        def score(free: Array) -> tuple[Array, Array]:
            params = problem.params(free)
            terms = jnp.append(sample.terms(params), problem.penalty(params))
            usable = jnp.abs(terms) < 1e100
            return jnp.sum(~usable), weighted_sum(jnp.where(usable, terms, 0), None)

        def improve(k: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            # The first line shrinks all coordinates together, and the last pushes them all.
            free = best[0]
            line = jnp.where(k == size, scatter(size, rounds), jnp.arange(size) == k)
            tried = free + steps[:, None] * line
            tried = jnp.where(
                k < 0, free * np.append(0.5 ** np.arange(len(steps) - 1), 0)[:, None], tried
            )
            tried = jnp.vstack([free, free * (1 - line), tried])
            failures, values = lax.map(score, tried, batch_size=len(tried) // 9)
            winner = jnp.argmax(jnp.where(failures == failures.min(), values, -jnp.inf))
            return choose(
                failures.min() < failures[0], (tried[winner], failures.min()), (free, failures[0])
            )

        free, _ = lax.fori_loop(-1, size + 1, improve, (start, jnp.zeros((), int)))
        return rounds + 1, free, (free != start).any()

    state = (jnp.zeros((), int), solution.free, jnp.array(True))
    free = lax.while_loop(lambda s: (s[0] < 8) & s[2], sweep, state)[1]
    return solution._replace(origin=free, free=free)
