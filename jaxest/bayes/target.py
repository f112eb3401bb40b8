"""The posterior density on an unconstrained scale, evaluated at many points of many datasets."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch
from jaxest._runtime.lanes import Load
from jaxest._runtime.traced import Traced
from jaxest.core.layout import Layout
from jaxest.core.problem import Problem

POINTS = 64  # evaluated together, so that one compiled kernel serves any number
# A bend in a log density is continued only if neither rounding nor a fading term can be its cause.
_LONG_STRIDE, _LEAST_BEND = 10.0, 1e-6


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """A problem, with the load of a kernel that is not a fit."""

    problem: Problem
    lanes: int = dataclasses.field(metadata={"static": True})
    passes: int = dataclasses.field(metadata={"static": True})

    def load(self) -> Load:
        return Load(self.problem.load().work * self.passes, self.lanes)


def tasks(problems: Batch[Problem], lanes: int, passes: int) -> Batch[Task]:
    groups = tuple(Task(problem, lanes, passes) for problem in problems.groups)
    return Batch(groups, problems.ranks, problems.places)


def log_jacobian(problem: Problem, free: Array) -> Array:
    """The log volume of the free natural coordinates per unit of `free`."""
    total, start = jnp.zeros(()), 0
    for name, slot in problem.layout.slots.items():
        own = free[start : (start := start + len(slot.logarithmic))]
        total += slot.log_jacobian(own, problem.layout.unravel(problem.values)[name])
    return total


def unbox(point: Any, box: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """The free coordinates that `point` stands for, and the log Jacobian.

    `box[..., 0]` and `box[..., 1]` are walls beyond which the posterior is zero, or infinite.
    The map puts them at infinity, where they no longer spoil the smoothness of the density.
    """
    below, above = xp.isfinite(box[..., 0]), xp.isfinite(box[..., 1])
    lower, upper = xp.where(below, box[..., 0], 0), xp.where(above, box[..., 1], 0)
    both, walled = below & above, below | above
    inner = xp.where(walled, point, 0)
    from_lower = xp.where(both, inner > 0, False) ^ below  # the nearer wall keeps more digits
    inward = xp.where(from_lower, inner, -inner)
    squeeze = xp.where(both, xp.log1p(xp.exp(xp.where(both, inward, 0))), 0)
    log_gap = inward - squeeze + xp.log(xp.where(both, upper - lower, 1))
    free = xp.where(from_lower, lower + xp.exp(log_gap), upper - xp.exp(log_gap))
    return xp.where(walled, free, point), xp.sum(log_gap - squeeze, -1)


def log_rest(problem: Problem, point: Array, box: Array | None) -> tuple[Array, Array]:
    """The free coordinates, and the log Jacobian of the whole map from `point` to the values."""
    free, stretch = (point, 0.0) if box is None else unbox(point, box)
    return free, stretch + log_jacobian(problem, free)


class Evaluation(NamedTuple):
    """For each dataset and point: the log posterior, its likelihood part, and the flat values."""

    height: np.ndarray
    loglik: np.ndarray
    values: np.ndarray


def _evaluate(task: Task, points: Array, _: None) -> tuple[Array, ...]:
    problem = task.problem

    def one(free: Array) -> tuple[Array, ...]:
        params = problem.params(free)
        loglik = problem.loglik(params)
        height = loglik + problem.penalty(params) + log_jacobian(problem, free)
        return jnp.where(height < jnp.inf, height, -jnp.inf), loglik, problem.layout.ravel(params)

    return jax.vmap(one)(points)


def _in_chunks(
    problems: Batch[Problem],
    kernel: Any,
    members: np.ndarray,
    points: np.ndarray,
    shared: Any = None,
) -> Any:
    """`kernel` on `points[i]`, of any length, for the dataset `members[i]`."""
    count, length, size = points.shape
    chunks = max(-(-length // POINTS), 2 if count == 1 else 1)  # a lone item would compile again
    if length != chunks * POINTS:
        points = points[:, np.minimum(np.arange(chunks * POINTS), length - 1)]
    each = points.reshape(-1, POINTS, size)
    found = tasks(problems, 1, 2).map(kernel, np.repeat(members, chunks), each, shared)
    return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[2:])[:, :length], found)


def evaluate(
    problems: Batch[Problem],
    members: np.ndarray,
    points: np.ndarray,
    box: np.ndarray,
    edge: np.ndarray | None = None,
) -> Evaluation:
    """The posterior at `points`, of shape (members, any, coordinates), inside each one's box.

    Beyond `edge`, which has the shape of `box`, the density is continued from within.
    """
    boxed = np.isfinite(box).any()
    free, stretch = unbox(points, box[:, None], np) if boxed else (points, 0)
    height, loglik, values = _in_chunks(problems, _evaluate, members, free)
    if edge is not None and len(rows := np.flatnonzero(np.isfinite(edge).any((1, 2)))):
        height = height.copy()
        height[rows] = _continued(problems, members[rows], free[rows], edge[rows], height[rows])
    if boxed:
        height = np.where(np.isfinite(height), height + stretch, -np.inf)
    return Evaluation(height, loglik, values)


def _continued(
    problems: Batch[Problem], members: np.ndarray, free: np.ndarray, edge: np.ndarray,
    height: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """`height`, with a power law's or a lognormal's tail where floats cannot hold the values."""
    rim = np.clip(free, edge[:, None, :, 0], edge[:, None, :, 1])
    outside = (rim != free).any(-1)
    if not (most := outside.sum(1).max()):
        return height
    picked = np.arange(len(free))[:, None], np.argsort(~outside, 1, kind="stable")[:, :most]
    rim, excess = rim[picked], (free - rim)[picked]
    stride = np.where(excess != 0, np.abs(rim), np.inf).min(-1) / 8
    strides = np.linalg.norm(excess, axis=-1) / stride
    back = np.nan_to_num(excess / strides[..., None])
    last, before, first = (
        _in_chunks(problems, _evaluate, members, rim - k * back)[0] for k in range(3)
    )
    bend = last - 2 * before + first
    bend = np.where((stride > _LONG_STRIDE) & (bend < -_LEAST_BEND), bend, 0)
    found = last + strides * (last - before) + strides * (strides + 1) / 2 * bend
    found = np.where(np.isfinite(found), found, -np.inf)
    height[picked] = np.where(outside[picked], found, height[picked])
    return height


def traced_function(problem: Problem, fn: Callable[[Any], Any]) -> Traced:
    """`fn(model)` as it stands now, as a function of one dataset's flat values and constants."""
    layout = problem.layout
    problem.checked_fingerprints()  # the function may call the model's methods
    of_values = lambda values, constants: fn(layout.build(layout.unravel(values), constants))
    return Traced.of(of_values, problem.values, problem.constants)


def _applied(task: Task, values: Array, fn: Traced) -> Array:
    found = jax.vmap(lambda flat: fn(flat, task.problem.constants))(values)
    return jnp.hstack([x.reshape(POINTS, -1).astype(float) for x in jax.tree.leaves(found)])


def apply(
    problems: Batch[Problem], members: np.ndarray, values: np.ndarray, fn: Traced
) -> np.ndarray:
    """The elements of `fn` at each of `values`, of shape (members, any, elements)."""
    return _in_chunks(problems, _applied, members, values, fn)


def _reach(layout: Layout, digits: float) -> np.ndarray:
    """How far each logarithm can go each way, losing at most that share of the `digits`."""
    info = np.finfo(jax.dtypes.canonicalize_dtype(float))
    # Only zero can be approached without end: next to any other limit the digits run out.
    limits = np.stack([limit[layout.independent] for limit in layout.bounds], -1)
    depth = np.where(np.isfinite(limits) & (limits != 0), -digits * np.log(info.eps), _far())
    return np.where(layout.logarithmic[:, None], depth, np.inf)


def _far() -> float:
    """The logarithm of a number whose square is still a float."""
    return 0.42 * np.log(np.finfo(jax.dtypes.canonicalize_dtype(float)).max)


def smooth_range(layout: Layout) -> np.ndarray:
    """How far each coordinate can go before rounding hides a gentle slope: (coordinates, 2)."""
    return _reach(layout, 0.62) * np.array([-1, 1])


def float_range(layout: Layout, box: np.ndarray) -> np.ndarray:
    """How far each coordinate can go before floats fail it, in the shape of `box`."""
    plain, walls = _reach(layout, 0.92), np.isfinite(box)
    boxed = np.where(walls, _far(), np.log(np.minimum(plain, np.exp(_far()))))
    return np.where(walls.any(-1, keepdims=True), boxed, plain) * np.array([-1, 1])
