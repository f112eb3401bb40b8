"""What the fitting kernels return, and the codes in it."""

import dataclasses
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest._runtime.tracing import is_double, namespace
from jaxest.estimate.driver import Problems
from jaxest.estimate.evaluate import natural
from jaxest.optimize.control import choose, per_problem
from jaxest.optimize.newton.state import Outcome

MAX_ITER = 4000  # a narrow curved valley can take thousands of steps
LIGHT_SIZE = 200  # beyond this many parameters, a fit is judged without a dense Hessian
DENSE_LIMIT = 5000  # the solver holds about twenty matrices of this order, 4 GB in all


class Status(IntEnum):
    """The verdict on a fit. A fit gets the first of these that applies.

    Attributes:
        NOT_FINITE: The likelihood or a derivative is NaN or infinite, or the data are invalid.
        NO_FINITE_MAXIMUM: A real parameter goes to infinity, or the likelihood is unbounded.
        NOT_CONVERGED: The optimiser stopped short of a maximum, or a posterior failed its checks.
        BOUNDARY: The supremum is at a limit of a constraint, or at the edge of the support.
        NOT_IDENTIFIED: The likelihood is flat in some direction.
        MAXIMUM: An interior maximum with a negative definite Hessian. For a posterior, every
            check has passed.
    """

    NOT_FINITE = 0
    NO_FINITE_MAXIMUM = 1
    NOT_CONVERGED = 2
    BOUNDARY = 3
    NOT_IDENTIFIED = 4
    MAXIMUM = 5

    def __str__(self) -> str:
        return self.name


class Reason(IntEnum):
    """Why a fit has its status. The first few are the Newton solver's outcomes."""

    UNFINISHED = Outcome.RUNNING
    PEAK = Outcome.PEAK
    LEVEL = Outcome.LEVEL
    KINKED = Outcome.KINKED
    STALLED = Outcome.STALLED
    BLOCKED = Outcome.BLOCKED
    UNBOUNDED = Outcome.RUNAWAY
    EXHAUSTED = Outcome.EXHAUSTED
    NO_VALUE = Outcome.NO_VALUE
    NO_SLOPE = Outcome.NO_SLOPE
    BAD_DATA = 10
    BAD_START = 11
    RUNS_OFF = 12
    LIMIT = 13
    RIDGE = 14
    BAD_M_STEP = 15
    SHORT_OF_PEAK = 16
    INEXACT = 17
    SPURIOUS = 18  # a peak that was set aside


def _statuses() -> np.ndarray:
    table = np.full(len(Reason), Status.NOT_CONVERGED)
    table[[Reason.BLOCKED, Reason.NO_VALUE, Reason.NO_SLOPE]] = Status.NOT_FINITE
    table[[Reason.BAD_DATA, Reason.BAD_START]] = Status.NOT_FINITE
    table[[Reason.UNBOUNDED, Reason.RUNS_OFF]] = Status.NO_FINITE_MAXIMUM
    table[Reason.LIMIT] = Status.BOUNDARY
    table[Reason.RIDGE] = Status.NOT_IDENTIFIED
    table[[Reason.PEAK, Reason.SPURIOUS]] = Status.MAXIMUM
    return table


STATUS_OF = _statuses()


def among(code: Any, *choices: int) -> Any:
    """Whether a code, or each in an array of them, is one of `choices`."""
    found = code == int(choices[0])  # NumPy is slow to compare with an enum
    for choice in choices[1:]:
        found = found | (code == int(choice))
    return found


def is_estimate(reason: Any) -> Any:
    """Whether a fit with this reason is at a maximum: inside, on a limit or along a ridge."""
    return among(reason, Reason.PEAK, Reason.LIMIT, Reason.RIDGE)


class Mark(IntEnum):
    """What is known of one element of a parameter. Only a regular one has a Wald error."""

    REGULAR = 0
    UNKNOWN = 1
    FLAT = 2
    EDGE = 3  # part of an active constraint, or of the support's edge
    AT_LOWER = 4
    AT_UPPER = 5
    FALLS = 6
    RISES = 7


class Solution(NamedTuple):
    """One fit. `basis` and `factor` are square roots of the covariance of `free` and `values`.

    Both are None for a large fit, until they are needed. Where a fit awaits its diagnosis, the
    first row of `basis` holds the root of each coordinate's largest curvature so far.
    """

    origin: Array
    free: Array
    values: Any
    basis: Any
    factor: Any
    objective: Any
    loglik: Any
    nobs: Array
    reason: Any
    marks: Any
    iterations: Array


def default_tolerance() -> float:
    """In standard errors; as tight as the floating-point type allows."""
    return 1e-6 if is_double() else 3e-3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Settings:
    """The caller's options for the solvers. `key` is raw key data."""

    max_iter: Any = MAX_ITER
    tol: Any = dataclasses.field(default_factory=default_tolerance)
    key: Any = None
    restarts: bool = dataclasses.field(default=False, metadata={"static": True})
    optimizer: Any = dataclasses.field(default=None, metadata={"static": True})


def all_regular(solution: Solution) -> bool:
    """Whether every fit is at a regular peak."""
    return not np.count_nonzero(solution.reason - int(Reason.PEAK))


def restarted(old: Solution, free: Any) -> Solution:
    """Starts at `free`, for the problems that `old` solved."""
    xp, free = namespace(), free.astype(old.free.dtype)
    return old._replace(
        origin=free,
        free=free,
        basis=None,
        factor=None,
        reason=xp.full_like(old.reason, Reason.UNFINISHED),
        iterations=xp.zeros_like(old.iterations),
    )


def moved(
    problem: Problems, old: Solution, free: Any, objective: Any, reason: Any, basis: Any = None
) -> Solution:
    """`old` at a new point. Bad data or a bad start outrank any other reason."""
    xp, (values, factor, penalty) = namespace(), natural(problem, free, basis)
    reason = choose(among(old.reason, Reason.BAD_DATA, Reason.BAD_START), old.reason, reason)
    objective = choose(among(reason, Reason.BAD_DATA), np.nan, objective).astype(values.dtype)
    regular = among(reason, Reason.PEAK) | per_problem(problem.layout.fixed, free)
    return old._replace(
        free=free,
        values=choose(among(reason, Reason.BAD_START), old.values, values),
        basis=None if basis is None else basis.astype(values.dtype),
        factor=factor,
        objective=objective,
        loglik=objective - penalty,
        reason=xp.asarray(reason, np.int32),
        marks=xp.where(regular, int(Mark.REGULAR), int(Mark.UNKNOWN)).astype(np.int8),
    )
