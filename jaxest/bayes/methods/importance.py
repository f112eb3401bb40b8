"""Normal approximations put to the test: Laplace's method, and the evidence from draws."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from scipy.special import expit, gammaln

from jaxest._runtime.batch import Batch, take
from jaxest.bayes.answer import Answer, Finding, generator, slices
from jaxest.bayes.atoms import Atoms, moments, normalised, settled_moments
from jaxest.bayes.methods.diagnostics import effective_size
from jaxest.bayes.methods.mode_search import ModeSearch
from jaxest.bayes.target import evaluate
from jaxest.core.problem import Problem

MOST_DISCREPANCY = 0.1  # of the log evidence, and of moments in standard deviations
MOST_BEYOND = 1e-3  # the share of the mass that may lie where no draw can go
_DRAWS = 1 << 13
_HEAVY = 3  # degrees of freedom of the draws that explore the tails


def _log_normal(white: np.ndarray) -> np.ndarray:
    return -0.5 * (np.sum(white**2, -1) + white.shape[-1] * np.log(2 * np.pi))


def _log_student(white: np.ndarray) -> np.ndarray:
    size = white.shape[-1]
    constant = (
        gammaln((_HEAVY + size) / 2) - gammaln(_HEAVY / 2) - size / 2 * np.log(_HEAVY * np.pi)
    )
    return constant - (_HEAVY + size) / 2 * np.log1p(np.sum(white**2, -1) / _HEAVY)


def bridge(
    log_density: Callable[[np.ndarray], np.ndarray], found: ModeSearch,
    points: np.ndarray, heights: np.ndarray, rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """The log evidence and its Monte Carlo error, by bridge sampling.

    A normal is fitted to the first half of each chain, and bridged to the second half.
    """
    count, chains, draws, size = points.shape
    whitened = np.nan_to_num(
        (points - found.centre[:, None, None]) @ np.linalg.inv(found.basis).mT[:, None]
    )
    early, late = (x.reshape(count, -1, size) for x in np.split(whitened, [draws // 2], 2))
    mean = early.mean(1, keepdims=True)
    covariance = (early - mean).mT @ (early - mean) / early.shape[1]
    root = np.linalg.cholesky(covariance + np.eye(size) * (1e-9 + 1e-3 * covariance))
    volume = np.linalg.slogdet(found.basis @ root)[1][:, None]
    white = rng.normal(size=late.shape[1:])
    proposed = found.centre[:, None] + (mean + white @ root.mT) @ found.basis.mT
    theirs = log_density(proposed) + volume - _log_normal(white)
    ours = heights[:, :, draws // 2 :].reshape(count, -1) + volume
    ours -= _log_normal((late - mean) @ np.linalg.inv(root).mT)
    estimate = np.median(ours, 1, keepdims=True)
    for _ in range(100):
        above, below = expit(theirs - estimate), expit(estimate - ours)
        estimate = estimate + (change := np.log(above.mean(1) / below.mean(1)))[:, None]
        if not (np.abs(change) > 1e-5).any():
            break
    relative = lambda x: x.var(1) / x.mean(1) ** 2
    independent = effective_size(below.reshape(count, chains, -1))
    return estimate[:, 0], np.sqrt(relative(above) / len(white) + relative(below) / independent)


def _balanced(key: np.ndarray, size: int) -> np.ndarray:
    """Normal draws whose mean and covariance are exact, so that a normal posterior's are."""
    half = generator(key, 2).normal(size=(max(_DRAWS // 2, 4 * size), size))
    half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
    return np.vstack([half, -half])


@dataclasses.dataclass(eq=False)
class Laplace(Answer):
    method: ClassVar[str] = "laplace"

    found: ModeSearch
    white: np.ndarray

    def atom_count(self) -> int:
        return len(self.white)

    def atoms(self, rows: np.ndarray, fine: bool = True) -> Atoms:
        own = take(self.found, rows)
        points = own.centre[:, None] + self.white @ own.basis.mT
        values = evaluate(self.problems, self.members[rows], points, own.box).values
        return Atoms(values, np.full(values.shape[:2], 1 / values.shape[1]))


def laplace(
    problems: Batch[Problem], members: np.ndarray, found: ModeSearch, key: np.ndarray
) -> Laplace:
    """The normal that matches the mode on the unconstrained scale, and how far off it is."""
    (count, size), elements = found.centre.shape, problems.groups[0].layout.size
    white = _balanced(key, size)
    heavy = white / np.sqrt(generator(key, 3).chisquare(_HEAVY, (len(white), 1)) / _HEAVY)
    both = np.vstack([white, heavy])
    proposal = np.logaddexp(_log_normal(both), _log_student(both)) + np.log(len(white))
    volume = np.linalg.slogdet(found.basis)[1]
    log_evidence = found.heights[:, 0] + volume + size / 2 * np.log(2 * np.pi)
    mean, sd = np.empty((2, count, elements))
    discrepancy, ess = np.empty((2, count))
    for rows in slices(np.arange(count), len(both) * elements):
        own = take(found, rows)
        points = own.centre[:, None] + both @ own.basis.mT
        height, _, values = evaluate(problems, members[rows], points, own.box)
        even = np.full((len(rows), len(white)), 1 / len(white))
        mean[rows], sd[rows] = settled_moments(Atoms(values[:, : len(white)], even)).swapaxes(0, 1)
        weights, log_sum = normalised(height - proposal)
        true_mean, true_sd = moments(Atoms(values, weights))
        gaps = np.maximum(np.abs(true_mean - mean[rows]), np.abs(true_sd - sd[rows]))
        gaps = np.where(gaps == 0, 0, gaps / true_sd).max(1)
        discrepancy[rows] = np.maximum(gaps, np.abs(log_sum + volume[rows] - log_evidence[rows]))
        ess[rows] = 1 / np.sum(weights**2, 1)
    modes = (found.importance > MOST_DISCREPANCY).sum(1)
    close = found.peaked & (discrepancy <= MOST_DISCREPANCY) & (ess > len(white) / 10)
    finding = np.select(
        [modes > 1, ~close, found.beyond > MOST_BEYOND],
        [Finding.SEVERAL_MODES, Finding.NOT_NORMAL, Finding.OUT_OF_RANGE],
        Finding.PASSED,
    )
    diagnostics = {"discrepancy": discrepancy, "importance_ess": ess, "modes": modes}
    return Laplace(problems, members, mean, sd, log_evidence, finding, diagnostics, found, white)
