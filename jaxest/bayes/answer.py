"""What each method of finding a posterior returns, and the codes in it."""

import abc
import dataclasses
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np

from jaxest._runtime.batch import Batch
from jaxest._runtime.traced import Traced
from jaxest.bayes.atoms import Atoms, settled_moments
from jaxest.bayes.target import apply
from jaxest.core.problem import Problem
from jaxest.estimate.solution import Status


class Finding(IntEnum):
    """Why a posterior has its status."""

    PASSED = 0
    BAD_DATA = 1
    BAD_START = 2
    NO_DENSITY = 3
    IMPROPER = 4
    UNRESOLVED = 5  # the quadrature's error is above its tolerance
    SEVERAL_MODES = 6
    UNMIXED = 7
    DIVERGENT = 8
    NOT_NORMAL = 9
    OUT_OF_RANGE = 10  # proper, but with mass beyond the floats that the method has not counted


STATUS_OF = np.full(len(Finding), Status.NOT_CONVERGED)
STATUS_OF[Finding.PASSED] = Status.MAXIMUM
STATUS_OF[[Finding.BAD_DATA, Finding.BAD_START, Finding.NO_DENSITY]] = Status.NOT_FINITE
STATUS_OF[Finding.IMPROPER] = Status.NO_FINITE_MAXIMUM


@dataclasses.dataclass(eq=False)
class Answer(abc.ABC):
    """One method's posteriors for the `members` of a batch. `rows` index its arrays."""

    method: ClassVar[str]

    problems: Batch[Problem]
    members: np.ndarray
    mean: Any
    sd: Any
    log_evidence: Any
    finding: np.ndarray
    diagnostics: dict[str, np.ndarray]

    @abc.abstractmethod
    def atoms(self, rows: np.ndarray, fine: bool = True) -> Atoms:
        """Points that give expectations, and if `fine` are dense enough for quantiles too."""

    @abc.abstractmethod
    def atom_count(self) -> int:
        """About how many points `atoms` gives for a dataset."""

    def atoms_of(self, rows: np.ndarray, fn: Traced | None) -> Atoms:
        """The atoms of `fn(model)`; of the model's own elements if `fn` is None."""
        atoms = self.atoms(rows)
        if fn is None:
            return atoms
        return Atoms(apply(self.problems, self.members[rows], atoms.values, fn), atoms.weights)

    def moments_of(self, rows: np.ndarray, fn: Traced) -> np.ndarray:
        """The mean and the standard deviation of `fn(model)`: (rows, 2, elements)."""
        return settled_moments(self.atoms_of(rows, fn))

    def typical(self, rows: np.ndarray) -> np.ndarray | None:
        """Flat values near the highest mode, if they are known without the atoms."""
        return None

    def exact_quantiles(self, rows: np.ndarray, probabilities: np.ndarray) -> np.ndarray | None:
        """The quantiles of each element at (rows, any, elements), if they have a closed form."""
        return None


def slices(rows: np.ndarray, numbers: int) -> Iterator[np.ndarray]:
    """`rows` in pieces that bound the memory in use, if each row takes so many `numbers`."""
    step = max((1 << 21) // numbers, 1)
    return (rows[first : first + step] for first in range(0, len(rows), step))


def generator(key: Any, *numbers: int) -> np.random.Generator:
    """NumPy's generator for one numbered use of raw key data. It compiles nothing."""
    return np.random.default_rng([*map(int, key), *numbers])
