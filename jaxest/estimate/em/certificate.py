"""Certify a maximum from the EM map alone, at the cost of a few more steps.

At a stationary point the map's Jacobian is the fraction of missing information. Its eigenvalues
are below one exactly where the observed information is positive definite. So a regular maximum
draws back a push in every direction, and a saddle or a ridge does not.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxest.core.problem import Problem
from jaxest.estimate.driver import Problems
from jaxest.estimate.em.step import em_step
from jaxest.estimate.evaluate import natural
from jaxest.estimate.solution import Reason, Settings, Solution, moved
from jaxest.optimize.certificate import rounding_of
from jaxest.optimize.fixed_point import Chart, Stopping, iterate
from jaxest.optimize.linalg import norm

_PARTS = 4
_RETURNED = 3e-3  # of a push with unit elements, a flat direction keeps a part of length about 1
_PATIENCE = 0.1  # the share of steps that may gain nothing
_NUDGE = 1e-4
_LEVEL = 1e-2  # in standard errors


def free_chart(problem: Problems) -> Chart:
    """The problem's free coordinates, for `iterate`."""
    to_free = Partial(lambda problem, values: problem.run(_evaluable, values), problem)
    from_free = Partial(lambda problem, free: natural(problem, free, None).values, problem)
    return Chart(to_free, from_free, problem.layout.logarithmic)


def _evaluable(problem: Problem, values: Array, _: None) -> Array:
    return problem.layout.evaluable(values)


def _scales(problem: Problem, solution: Solution) -> Array:
    """About a standard error for each coordinate: how far a step on part of the rows moves it."""
    rows = problem.rows
    stride = next(n for n in itertools.count(int(0.618034 * rows)) if math.gcd(n, rows) == 1)
    order = (np.arange(rows - rows % _PARTS) * stride % rows).reshape(_PARTS, -1)

    def move(index: Array) -> Array:
        columns = tuple(column[index] for column in problem.columns)
        part = problem.replace(columns=columns, weights=problem.row_weights()[index], length=None)
        return problem.layout.unconstrain(em_step(part, solution.values)[1]) - solution.free

    moves = lax.map(move, order)
    return jnp.sqrt(jnp.nanmean(jnp.where(jnp.isfinite(moves), moves**2, jnp.nan), 0))


def certify(problem: Problem, solution: Solution, settings: Settings) -> Solution:
    """The solution as a peak, if EM returns to it from a push and its gradient is nil."""
    chart, free = free_chart(problem), solution.free
    sizes = np.random.default_rng(0).uniform(0.5, 1, len(free))
    signs = np.random.default_rng(1).choice([-1, 1], len(free))
    push = _scales(problem, solution) * (sizes * signs)
    step = jax.jit(lambda values: em_step(problem, values))
    returned = lambda values: norm((chart.to_free(values) - free) / push) < _RETURNED
    stopping = Stopping(settings.max_iter, 0.0, _PATIENCE, returned)
    orbit, trace = iterate(step, chart.from_free(free + push), stopping, 1, chart)
    # A wrong M-step can have a fixed point where the likelihood still has a slope.
    curved = _NUDGE**2 * (trace[0] - solution.objective)
    sloped = step(chart.from_free(free + _NUDGE * push))[0] - solution.objective - curved
    noise = rounding_of(solution.objective)
    peak = returned(orbit.image) & (jnp.abs(sloped) < _LEVEL * _NUDGE + noise + jnp.abs(curved) / 4)
    reason = jnp.where(peak, Reason.PEAK, Reason.UNFINISHED)
    return moved(problem, solution, free, solution.objective, reason)._replace(
        values=solution.values
    )
