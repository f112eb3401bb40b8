"""The kernels through which the optimiser and the diagnosis see a model."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.batch import Batch
from jaxest._runtime.kernels import Kernel, foresee
from jaxest._runtime.settings import is_quick
from jaxest._runtime.tracing import namespace
from jaxest.core.gram import expand_loglik
from jaxest.core.problem import Problem, Stride
from jaxest.estimate.driver import Hosted, Problems
from jaxest.optimize import thresholds as th
from jaxest.optimize.certificate import rounding_of
from jaxest.optimize.control import per_problem
from jaxest.optimize.derivatives import Local, slopes_along

_POINTS = 64  # the host asks for values at up to so many points at a time, so one kernel serves
_NOISE_POINTS = 6
_LONG_PASS = 1 << 22  # numbers computed for one dataset


def foresee_fit(problem: Problem, values: bool) -> None:
    """Have the kernels of a small fit compile together; with `values`, that of a search too."""
    size, dtype = problem.layout.free_size, jax.dtypes.canonicalize_dtype(float)
    point, basis = np.zeros(size, dtype), np.eye(size, dtype=dtype)
    foresee(_expander(Hosted(None, Batch.of(problem))), problem, (point, basis, None), None)
    foresee(_natural, problem, (point, basis), None)
    if values:
        foresee(_objectives, problem, np.zeros((_POINTS, size), dtype), np.int64(0))


def expansion(problem: Problems, sampled: Any, point: Any, basis: Any) -> Local:
    """The objective's quadratic model. Unless `sampled` is None, from every so many blocks."""
    return _one_pass(_expander(problem), problem, sampled, point, basis)


def gradient(problem: Problems, point: Any) -> Any:
    """The objective's gradient in free coordinates."""
    return _one_pass(_gradient, problem, None, point)


def _one_pass(kernel: Kernel, problem: Problems, sampled: Any, *given: Any) -> Any:
    alone = isinstance(problem, Hosted) and problem.members is None
    if not alone or (parts := problem.batch.groups[0].parts) == 1:  # type: ignore[union-attr]
        stride = None if sampled is None else Stride(0 * sampled, sampled)
        return problem.run(kernel, (*given, stride))
    # A long pass goes in parts, which use every core and let Ctrl-C in between them.
    sampled = 1 if sampled is None else sampled
    parts = max(-(-parts // sampled), 2)
    strides = Stride(np.arange(parts) * sampled, np.full(parts, parts * sampled))
    members, batch = np.zeros(parts, int), problem.batch  # type: ignore[union-attr]
    estimates = batch.map(_on_part(kernel), members, strides, given, repeated=True)
    return jax.tree.map(lambda x: x.mean(0), estimates)


@functools.cache
def _on_part(kernel: Kernel) -> Kernel:
    return lambda problem, stride, given: kernel(problem, (*given, stride), None)


def _expander(problem: Problems) -> Kernel:
    """Differentiating in the predictors takes longer to compile, which only long work repays."""
    brief = isinstance(problem, Hosted) and problem.batch.groups[0].pass_cost < _LONG_PASS
    return _expand if brief or is_quick() else _expand_in_predictors


def _expand(problem: Problem, each: tuple[Array, Array, Stride | None], _: None) -> Local:
    point, basis, stride = each
    return problem.expand(point, basis, stride=stride)


def _expand_in_predictors(problem: Problem, each: tuple[Array, Array, Any], _: None) -> Local:
    if (loglik := expand_loglik(problem, *each)) is None:
        return _expand(problem, each, None)
    return problem.penalised(loglik, *each[:2])


def _gradient(problem: Problem, each: tuple[Array, Stride | None], _: None) -> Array:
    return problem.value_and_grad(*each)[1]


def objectives(problem: Problems, points: Any, _: None = None) -> Any:
    """The objective at each of a stack of points."""
    if isinstance(problem, Problem):
        return _objectives(problem, jnp.asarray(points), len(points))
    padded = np.resize(points, (-(-len(points) // _POINTS), _POINTS, *points.shape[1:]))
    counts = np.minimum(len(points) - _POINTS * np.arange(len(padded)), _POINTS)
    parts = [problem.run(_objectives, *some) for some in zip(padded, counts, strict=True)]
    return np.concatenate(parts)[: len(points)]


def _objectives(problem: Problem, points: Array, count: Any) -> Array:
    def store(state: tuple[Any, Array]) -> tuple[Any, Array]:
        k, values = state
        return k + 1, values.at[k].set(problem.objective(problem.params(points[k])))

    # Unlike a scan, this loop has what depends only on the data taken out of it.
    return lax.while_loop(lambda state: state[0] < count, store, (0, jnp.zeros(len(points))))[1]


def noise_at(problem: Problems, point: Any) -> Any:
    """The objective's noise from cancellation, seen over tiny steps in the logarithms."""
    xp, logarithmic = namespace(), problem.layout.logarithmic
    if not logarithmic.any():
        return xp.zeros_like(point[0])
    steps = th.NOISE_STEP * np.arange(_NOISE_POINTS)[:, None] * logarithmic
    values = objectives(problem, point + per_problem(steps, point))
    # A second difference has the errors of four values.
    noise = abs(xp.diff(values, 2, 0)).max(0) / 4 - rounding_of(values[0])
    return xp.maximum(xp.nan_to_num(noise, posinf=0), 0)


class Natural(NamedTuple):
    """The parameters at a point, their derivatives along a basis, and the penalty there."""

    values: Any
    factor: Any
    penalty: Any


def natural(problem: Problems, free: Any, basis: Any) -> Natural:
    """A point in the model's own parameters. Without a basis there is no factor."""
    return problem.run(_natural, (free, basis))


def _natural(problem: Problem, each: tuple[Array, Array | None], _: None) -> Natural:
    (free, basis), values = each, lambda u: problem.layout.ravel(problem.params(u))
    factor = None if basis is None else slopes_along(values, free, basis, "forward")
    return Natural(values(free), factor, problem.penalty(problem.params(free)))
