"""Leave-one-out for a posterior: Pareto-smoothed importance sampling, and refits where it fails."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp
lazy from arviz_stats.base import array_stats

from jaxest._runtime.batch import take
from jaxest.bayes.export import log_terms
from jaxest.bayes.methods.diagnostics import effective_size
from jaxest.bayes.posterior import solve
from jaxest.bayes.result import Posterior
from jaxest.checking.units import Units, variations
from jaxest.core.data.intake import Intake
from jaxest.core.problem import Problem

MOST_K = 0.7  # the Pareto shape above which no practical number of draws is enough
_MOST_TERMS = 1 << 24  # held at one time
_MIRRORED, _REACH = 512, 2.0  # draws that look for an edge, and how much farther out they go
_RESTARTS, _CHAINS, _DRAWS = 4, 4, 1000  # of a refit, as in `jx.posterior`


class Estimates(NamedTuple):
    """By unit: its log predictive density without it and with it, and how the first was found."""

    held_out: np.ndarray
    within: np.ndarray
    pareto_k: np.ndarray
    refitted: np.ndarray
    unsure: np.ndarray  # its refit did not pass its checks


def held_out(posterior: Posterior, units: Units) -> Estimates:
    """The estimates for one dataset."""
    problem, chains = posterior._problem("jx.loo"), posterior._chains()
    draws, efficiency = chains.reshape(-1, chains.shape[-1]), 1.0
    if posterior.method == "nuts":
        moving = np.moveaxis(chains[..., ~problem.layout.held], -1, 0)
        efficiency = effective_size(moving).mean() / len(draws)
    found, within, shapes = np.empty((3, len(units.index)))
    for some in np.array_split(np.arange(len(found)), 1 + len(draws) * len(found) // _MOST_TERMS):
        terms = _terms_of(problem, draws, units.index[some])
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            # It negates its argument, so the ratios are those of leaving the unit out.
            logs, shape = array_stats.psislw(units.removed[some, None] * terms, efficiency)
        found[some] = logsumexp(logs + terms, 1) - logsumexp(logs, 1)
        within[some] = logsumexp(terms, 1) - np.log(len(draws))
        shapes[some] = np.where(np.ptp(terms, 1) == 0, -np.inf, shape)
    failed = ~(shapes <= min(MOST_K, 1 - 1 / np.log10(len(draws))))
    failed |= _bound_the_support(problem, draws, units)
    unsure = np.zeros(len(found), bool)
    if failed.any():
        found[failed], unsure[failed] = _refitted(posterior, units, failed)
    return Estimates(found, within, shapes, failed, unsure)


def _terms_of(problem: Problem, draws: np.ndarray, index: np.ndarray) -> np.ndarray:
    """(units, draws), without ever holding all the units at all the draws."""
    if problem.form.rowwise and len(draws) * problem.rows > _MOST_TERMS:
        rows = np.resize(index, 1 << (len(index) - 1).bit_length())
        problem = problem.replace(columns=take(problem.columns, rows), weights=None, length=None)
        index = np.arange(len(index))
    return log_terms(problem, draws).T[index]


def _bound_the_support(problem: Problem, draws: np.ndarray, units: Units) -> np.ndarray:
    """The units that alone rule out some parameters, as the largest does for a uniform's limit.

    Without one, the posterior has mass where there is no draw, and the Pareto shape cannot tell.
    """
    centre, count = np.median(draws, 0), min(_MIRRORED, 1 + _MOST_TERMS // problem.rows)
    mirrored = centre - _REACH * (draws[:: -(-len(draws) // count)] - centre)
    impossible = log_terms(problem, mirrored)[:, units.index] == -np.inf
    return impossible[impossible.sum(1) == 1].any(0)


def _refitted(posterior: Posterior, units: Units, chosen: np.ndarray) -> tuple[np.ndarray, ...]:
    """A unit's predictive density is a ratio of evidences: with one observation of it, and none.

    Unlike a mean over draws, that stays accurate for an outlier.
    """
    problem = posterior.marginals.problems.member(int(posterior._ledger.member[0])).groups[0]
    index, rest = np.tile(units.index[chosen], 2), (units.weights - units.removed)[chosen]
    weights = np.append(rest + 1, rest)
    unchanged = weights == np.tile(units.weights[chosen], 2)  # these are all one problem
    changes = np.where(unchanged, [[units.index[0]], [units.weights[0]]], [index, weights])
    changes, back = np.unique(changes, axis=1, return_inverse=True)
    batch = variations(problem, changes[0].astype(int), changes[1])
    intake = Intake(batch, changes.shape[1], None, ())
    method = "nuts" if posterior.method == "nuts" else "auto"
    refits = solve(intake, method, posterior.marginals.key, _RESTARTS, _CHAINS, _DRAWS)
    evidence, passed = (x[back].reshape(2, -1) for x in (refits.log_evidence, refits.converged))
    return evidence[0] - evidence[1], ~passed.all(0)
