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

from jaxest.core.layout import Layout
from jaxest.core.problem import Problem
from jaxest.runtime.batch import Batch, take
from jaxest.runtime.kernels import Kernel, call, compiling_quickly
from jaxest.runtime.lanes import is_accelerator, local_devices, progress_bar
from jaxest.runtime.tracing import tracing
from jaxest.solvers.control import for_each

# Beyond these, compiling the whole procedure repays its few seconds.
_FEW_PROBLEMS, _MOST_PROBLEMS = 64, 2048
_MOST_WORK = 1 << 22  # numbers in a pass over more than a few problems
_QUICK_WORK = 1 << 16  # below this, optimising a kernel takes longer than all its runs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hosted:
    """Members of a batch, for a procedure on the host. Without `members`, the batch's only one."""

    members: np.ndarray | None
    batch: Batch[Problem] = dataclasses.field(metadata={"static": True})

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
        return _problems_last(self.batch.map(kernel, members, each, shared, repeated=True))


Problems = Problem | Hosted
Procedure = Callable[[Any, Any, Any], Any]


def suits_host(batch: Batch[Problem], count: int) -> bool:
    """Whether so many members are best driven from the host. Only rounding depends on it."""
    problem = batch.groups[0]
    if tracing() or problem.shards > 1 or is_accelerator(local_devices()[0]):
        return False
    small = count <= _MOST_PROBLEMS and count * problem.load().work <= _MOST_WORK
    return small or count <= _FEW_PROBLEMS


@np.errstate(all="ignore")
def on_host(
    procedure: Procedure,
    batch: Batch[Problem],
    total: int,
    members: np.ndarray,
    each: Any,
    shared: Any,
    progress: bool | None = False,
) -> Any:
    """What `batch.map` would give. `members` are some of the `total` that the caller fits."""
    with compiling_quickly(total * batch.groups[0].load().work < _QUICK_WORK):
        if total == 1 and type(batch) is Batch:
            found = procedure(Hosted(None, batch.member(members[0])), take(each, 0), shared)
            return jax.tree.map(lambda x: np.asarray(x)[None], found)
        with progress_bar(len(members), procedure.__name__, bool(progress)) as bar:
            found = procedure(Hosted(members, batch), _problems_last(each), shared)
            bar.update(len(members))
    return jax.tree.map(np.array, _problems_first(found, len(members)))


def _problems_last(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.ascontiguousarray(x.transpose(*range(1, x.ndim), 0)), tree)


def _problems_first(tree: Any, count: int) -> Any:
    whole = jax.tree.map(lambda x: for_each(x, count), tree)
    return jax.tree.map(lambda x: x.transpose(-1, *range(x.ndim - 1)), whole)
