"""Leave-one-out for a fit: refits, or one Newton step for each of many units."""

from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.checking.units import Units, own_terms, reweighted
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Mark, Reason, Solution, is_estimate
from jaxest.inference.refits import Varied, members, refit_each, varied
from jaxest.inference.rows import row_scores

MOST_EXACT = 1000  # units; the refits take time in the square of their number
MOST_EXACT_GROUPS = 100  # whose refits each integrate the effects out
_MOST_SHIFT = 0.1  # the squared length of a step that is trusted, in standard errors
_MOST_LEVERAGE = 0.2  # the share of the information in a unit whose step is trusted
_PROBE = 0.1  # in standard errors, for second differences
_AT_ONCE = 4096  # refits, each of which holds a Hessian


def held_out(fit: Fit, units: Mapping[int, Units]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Each unit's log density under the fit to the others, and whether that took a refit.

    `units` are those of some of the fit's datasets, by number.
    """
    singles = members(fit)
    found = {k: _stepped(singles[k], own) for k, own in units.items()}

    def jobs() -> Iterator[tuple[int, Varied]]:
        for k, own in units.items():
            chosen = np.flatnonzero(found[k][1])
            for first in range(0, len(chosen), _AT_ONCE):
                some = chosen[first : first + _AT_ONCE]
                changes = own.index[some], (own.weights - own.removed)[some]
                yield k, varied(singles[k], np.zeros(len(some), int), reweighted, changes)

    for k, batch, solution in refit_each(fit, jobs(), progress=None):
        places = np.flatnonzero(np.isin(units[k].index, batch.own[0]))
        found[k][0][places] = _predicted(singles[k], batch.own[0], solution)
    return found


def _stepped(fit: Fit, units: Units) -> tuple[np.ndarray, np.ndarray]:
    """The densities after one step, and which units need a refit instead."""
    most, step = (MOST_EXACT, _newton) if units.of_rows is None else (MOST_EXACT_GROUPS, _of_groups)
    if len(units.index) <= most or fit.solution.reason != Reason.PEAK:
        return np.full(len(units.index), np.nan), np.ones(len(units.index), bool)
    found, shift, leverage = fit.map(step, (units.index, units.removed), fit.dense)
    trusted = (shift < _MOST_SHIFT) & (abs(leverage) < _MOST_LEVERAGE) & np.isfinite(found)
    return found.copy(), ~trusted


def _newton(problem: Problem, solution: Solution, units: tuple[Array, Array]) -> tuple[Array, ...]:
    """The term after one step, the step's squared length, and the unit's leverage.

    In the coordinates of `basis` the information is the identity, less the unit's own share. That
    share is taken along the unit's score, which is exact where it has rank one, as in a GLM.
    """
    (index, removed), free, basis = units, solution.free, solution.basis
    shared = lambda move: problem.terms(problem.params(free + basis @ move))[index]
    own = lambda moves: own_terms(problem, index, free + moves @ basis.T)
    centre = shared(jnp.zeros(len(free)))
    bend = lambda at, x: removed * (2 * centre - at(_PROBE * x) - at(-_PROBE * x)) / _PROBE**2
    add = lambda total, axis: (total + bend(shared, axis), None)
    leverage = lax.scan(add, jnp.zeros(len(index)), jnp.eye(len(free)))[0]
    scores = row_scores(problem, solution)[index]
    sizes = jnp.linalg.norm(scores, axis=1, keepdims=True)
    share = bend(own, scores / jnp.where(sizes > 0, sizes, 1))
    steps = -(removed / (1 - share))[:, None] * scores
    return own(steps), jnp.sum(steps**2, 1), leverage


def _of_groups(
    problem: Problem, solution: Solution, units: tuple[Array, Array]
) -> tuple[Array, ...]:
    """As `_newton`, by each group's quadratic model, since one pass gives the terms of them all."""
    (index, _), size = units, len(solution.free)
    i, j = np.triu_indices(size)
    moves = _PROBE * (np.eye(size)[i] + np.eye(size)[j]) / 2
    at = lambda move: problem.terms(problem.params(solution.free + solution.basis @ move))[index]
    terms = lax.map(at, jnp.asarray(np.vstack([np.zeros(size), moves, -moves]))).T
    centre, (ahead, behind) = terms[:, 0], jnp.split(terms[:, 1:], 2, 1)
    scores = (ahead - behind)[:, i == j] / (2 * _PROBE)
    bends = (2 * centre[:, None] - ahead - behind) / _PROBE**2
    diagonal = bends[:, i == j]
    entries = 2 * bends - (diagonal[:, i] + diagonal[:, j]) / 2
    share = jnp.zeros((len(index), size, size)).at[:, i, j].set(entries).at[:, j, i].set(entries)
    steps = -jnp.linalg.solve(jnp.eye(size) - share, scores[..., None])[..., 0]
    found = centre + jnp.vecdot(steps, scores - jnp.matvec(share, steps) / 2)
    return found, jnp.sum(steps**2, 1), jnp.linalg.norm(share, axis=(1, 2))


def _term(problem: Problem, each: tuple[Array, Array], _: None) -> Array:
    return own_terms(problem, each[0][None], each[1][None])[0]


def _predicted(fit: Fit, index: np.ndarray, solution: Solution) -> np.ndarray:
    origins = np.zeros(len(index), int)
    with fit.problems.compiling_for(1):
        found = fit.problems.map(_term, origins, (index, solution.free))
    # If only this unit identified a parameter, the others have no prediction for it.
    flat = lambda marks: (marks == Mark.FLAT).sum(-1)
    known = is_estimate(solution.reason) & (flat(solution.marks) <= flat(fit.solution.marks))
    return np.where(known, found, np.nan)
