"""Run a procedure on a batch: from the host, or compiled whole.

A procedure, such as the optimiser or the diagnosis, is written once. It reaches the model only
through `problem.run(kernel, ...)`. Given a `Problem` under a trace, it becomes one kernel. Given
`Hosted` problems, it runs in NumPy, and only the small kernels that it calls are compiled.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxest._runtime.batch import Batch, put, take
from jaxest._runtime.devices import on_accelerator
from jaxest._runtime.kernels import Kernel, call, call_each
from jaxest._runtime.lanes import progress_bar
from jaxest._runtime.tracing import tracing
from jaxest.core.layout import Layout
from jaxest.core.problem import Problem
from jaxest.optimize.control import for_each

# Beyond these, the whole procedure is compiled: that takes seconds, and then runs twice as fast.
_FEW_PROBLEMS, _MOST_PROBLEMS = 64, 2048
_ONE_BY_ONE = 12  # so few brief climbs on one dataset do not repay a kernel for many
_MOST_WORK = 1 << 19  # numbers in a pass over more than a few datasets
_MOST_REFIT_WORK = 1 << 22  # or over refits of one, which are seldom asked for twice


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hosted:
    """Members of a batch, for a procedure on the host. Without `members`, the batch's only one.

    Members that are `alike` are all that one, and use its compiled code in turn.
    """

    members: np.ndarray | None
    batch: Batch[Problem] = dataclasses.field(metadata={"static": True})
    alike: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def layout(self) -> Layout:
        return self.batch.groups[0].layout

    @property
    def careful(self) -> bool:
        return self.batch.groups[0].careful

    @property
    def blocks(self) -> int:
        return min(group.blocks for group in self.batch.groups)

    def run(self, kernel: Kernel, each: Any, shared: Any = None) -> Any:
        """`kernel(problem, each, shared)` for each problem, with their axis last."""
        if (members := self.members) is None:
            return call(kernel, self.batch.groups[0], each, shared)
        each = _problems_first(each, len(members))
        if self.alike:
            return _problems_last(call_each(kernel, self.batch.groups[0], each, shared))
        return _problems_last(self.batch.map(kernel, members, each, shared, repeated=True))


Problems = Problem | Hosted
Procedure = Callable[[Any, Any, Any], Any]


def suits_host(batch: Batch[Problem], count: int) -> bool:
    """Whether the host drives `count` items."""
    problem = batch.groups[0]
    if tracing() or problem.shards > 1 or on_accelerator():
        return False
    most = _MOST_REFIT_WORK if batch.is_one else _MOST_WORK
    return count <= _FEW_PROBLEMS or (
        count <= _MOST_PROBLEMS and count * problem.load().work <= most
    )


def is_small(batch: Batch[Problem], count: int) -> bool:
    """Whether the host drives `count` items of one dataset through the kernels of a single fit."""
    alone = type(batch) is Batch and batch.is_one and count <= _ONE_BY_ONE
    return alone and suits_host(batch, count) and batch.is_brief(1)


def drive(
    procedure: Procedure,
    batch: Batch[Problem],
    members: np.ndarray,
    each: Any,
    shared: Any,
    needed: Any = None,
    progress: bool | None = False,
    scale: int = 0,
) -> Any:
    """As `batch.map`, or with `needed` as `batch.update`. Only rounding depends on the driver.

    Work that is part of a call on `scale` items shares that call's driver and compiled code.
    """
    items = np.arange(len(members)) if needed is None or tracing() else np.flatnonzero(needed)
    count = max(len(items), scale or len(members))
    if not len(items):
        return each
    if not suits_host(batch, count):
        if needed is None:
            return batch.map(procedure, members, each, shared, progress, len(members) == 1 < count)
        return batch.update(needed, procedure, members, each, shared, progress)
    alike = is_small(batch, count)
    with batch.compiling_for(1 if alike else count), np.errstate(all="ignore"):
        if type(batch) is Batch and count == 1:
            alone = Hosted(None, batch.member(members[items[0]]))
            found = take(
                jax.tree.map(np.asarray, procedure(alone, take(each, items[0]), shared)), None
            )
        else:
            with progress_bar(len(items), procedure.__name__, bool(progress)) as bar:
                hosted = Hosted(members[items], batch, alike)
                found = procedure(hosted, _problems_last(take(each, items)), shared)
                bar.update(len(items))
            found = jax.tree.map(np.array, _problems_first(found, len(items)))
    return found if needed is None else put(each, items, found)


def _problems_last(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.ascontiguousarray(x.transpose(*range(1, x.ndim), 0)), tree)


def _problems_first(tree: Any, count: int) -> Any:
    whole = jax.tree.map(lambda x: for_each(x, count), tree)
    return jax.tree.map(lambda x: x.transpose(-1, *range(x.ndim - 1)), whole)
