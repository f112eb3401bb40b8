"""Starts for the search of a posterior, and Newton's method from each of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxest._runtime.batch import Batch
from jaxest.bayes.target import log_rest, unbox
from jaxest.core.model import Model
from jaxest.core.problem import Problem
from jaxest.estimate.driver import Problems, drive
from jaxest.estimate.solution import Settings, Solution
from jaxest.estimate.starts import begin, seek
from jaxest.optimize.control import per_problem
from jaxest.optimize.derivatives import Local, expand
from jaxest.optimize.newton.state import Options, Outcome
from jaxest.optimize.newton.step import maximise

_TOLERANCE = 1e-5  # in standard deviations


class Modes(NamedTuple):
    """Where a climb ended. At a peak, `basis @ basis.T` is the inverse curvature."""

    point: np.ndarray
    height: np.ndarray
    basis: np.ndarray
    outcome: np.ndarray


def _starts(problem: Problem, number: Array, settings: Settings) -> tuple[Solution, Array]:
    """The model's own start, and the same with the means of the priors that give one."""
    solution, layout = begin(problem, number, settings), problem.layout
    values = solution.values
    problem.penalty(layout.unravel(values))  # reports a prior's wrong shape
    for term in problem.penalties:
        prior, positions = term.distribution, term.positions  # type: ignore[attr-defined]
        if isinstance(prior, Model) and prior.defines("expected_value") and len(positions) == 1:
            mean = jnp.broadcast_to(prior.expected_value(), positions[0].shape)
            values = values.at[positions[0]].set(mean)
    central = layout.unconstrain(values)
    return solution, jnp.where(jnp.isfinite(central), central, solution.free)


def _local(problem: Problem, each: tuple[Array, Array, Array], _: None = None) -> Local:
    box, point, basis = each
    local = problem.expand(point, basis, lambda u: problem.params(unbox(u, box)[0]))
    rest = expand(lambda u: log_rest(problem, u, box)[1], point, basis, problem.form.mode)
    return jax.tree.map(jnp.add, local, rest)


def _climb(problem: Problems, each: tuple[Any, Any], steps: Any) -> tuple[Any, ...]:
    start, box = each
    logarithmic = per_problem(problem.layout.logarithmic, start) | (abs(box) < np.inf).any(1)
    tolerance = max(_TOLERANCE, 1e4 * float(np.finfo(start.dtype).eps))
    local = Partial(lambda problem, *each: problem.run(_local, each), problem, box)
    end = maximise(local, start, Options(logarithmic, steps, tolerance))
    return end.point, end.value, end.basis, end.outcome


def expansion(problems: Batch[Problem], members: np.ndarray, *each: np.ndarray) -> Any:
    """For a box, a point and a basis, the `Local` model there along the columns of the basis."""
    with problems.compiling_for(len(members)):
        return problems.map(_local, members, each, repeated=True)


def climb(
    problems: Batch[Problem], members: np.ndarray, starts: np.ndarray, box: np.ndarray, steps: int
) -> Modes:
    """Climb from `starts`, of shape (members, any, coordinates)."""
    count, tries, size = starts.shape
    # Like starts take like numbers of steps, so they share lanes.
    starts = starts.swapaxes(0, 1).reshape(-1, size).astype(jax.dtypes.canonicalize_dtype(float))
    each = starts, np.tile(box, (tries, 1, 1))
    found = drive(_climb, problems, np.tile(members, tries), each, np.int64(steps))
    by_dataset = lambda x: x.reshape(tries, count, *x.shape[1:]).swapaxes(0, 1)
    point, height, basis, outcome = map(by_dataset, found)
    return Modes(point, np.where(height < np.inf, height, -np.inf), basis, outcome)


def first_climbs(
    problems: Batch[Problem], members: np.ndarray, key: np.ndarray
) -> tuple[Batch[Problem], Solution, Modes]:
    """The problems as they must be differentiated, the checked starts, and where those lead."""
    form = problems.groups[0].form
    tries, size = min(form.restarts, 8), form.layout.free_size
    settings = Settings(key=key, restarts=tries > 1)
    numbers = np.tile(np.arange(tries), len(members))
    with problems.compiling_for(len(numbers)):
        begun, central = problems.map(_starts, np.repeat(members, tries), numbers, settings)
    starts = np.hstack([begun.free.reshape(-1, tries, size), central[::tries, None]])
    begun = jax.tree.map(lambda x: x[::tries], begun)
    box = np.broadcast_to([-np.inf, np.inf], (len(members), size, 2))
    found = climb(problems, members, starts, box, 300)
    lost = (found.height < -1e100).all(1) & (begun.reason == Outcome.RUNNING)
    if lost.any():
        begun = problems.update(lost, seek, members, begun, settings)
        starts[:, 0] = begun.free
        found = climb(problems, members, starts, box, 300)
    if ((found.outcome == Outcome.NO_SLOPE).any(1) & (found.outcome != Outcome.PEAK).all(1)).any():
        problems = problems.transform(lambda problem: problem.replace(careful=True))
        found = climb(problems, members, starts, box, 300)
    return problems, begun, found
