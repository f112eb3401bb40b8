"""The independent groups of a fit with random effects, as units to resample or to sum scores in."""

from typing import Any

import numpy as np

from jaxest.core.effects.by_row import groups_of
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError
from jaxest.estimate.fit import Fit
from jaxest.inference.rows import cluster_codes, host_weights, row_count


def group_codes(fit: Fit, clusters: Any) -> np.ndarray:
    """Number each dataset's terms by group, or by `clusters` of groups; zero for padding."""
    problems: list[Any] = [
        fit.problems.member(k).groups[0] for k in range(fit.solution.reason.size)
    ]
    codes = np.zeros((len(problems), max(len(x.grouping.counts) for x in problems) - 1), int)
    if clusters is not None:
        live = lambda k: host_weights(problems[k]) > 0
        labels = cluster_codes(fit, clusters, list(map(row_count, problems)), live)
    for k, problem in enumerate(problems):
        count = problem.group_count
        codes[k, :count] = np.arange(count) if clusters is None else _of_groups(problem, labels[k])
    return codes


def _of_groups(problem: Mixed, labels: np.ndarray) -> np.ndarray:
    terms, of_rows = groups_of(problem)
    live = np.flatnonzero(of_rows >= 0)
    pairs = np.unique([terms[of_rows[live]], labels[live]], axis=1)
    if pairs.shape[1] > problem.group_count:
        raise DataError(
            "Rows that share a random effect are dependent, so they must be in one cluster. Leave "
            "clusters out to use the effects' own groups."
        )
    return pairs[1]
