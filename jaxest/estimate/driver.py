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
from jaxest._runtime.kernels import Kernel, call
from jaxest._runtime.lanes import is_accelerator, local_devices, progress_bar
from jaxest._runtime.tracing import tracing
from jaxest.core.layout import Layout
from jaxest.core.problem import Problem
from jaxest.optimize.control import for_each

# Beyond these, the whole procedure is compiled: that takes seconds, and then runs twice as fast.
_FEW_PROBLEMS, _MOST_PROBLEMS = 64, 2048
_MOST_WORK = 1 << 19  # numbers in a pass over more than a few datasets
_MOST_REFIT_WORK = 1 << 22  # or over refits of one, which are seldom asked for twice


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


def _suits_host(batch: Batch[Problem], count: int) -> bool:
    problem = batch.groups[0]
    if tracing() or problem.shards > 1 or is_accelerator(local_devices()[0]):
        return False
    most = _MOST_REFIT_WORK if batch.is_one else _MOST_WORK
    return count <= _FEW_PROBLEMS or (
        count <= _MOST_PROBLEMS and count * problem.load().work <= most
    )


def drive(
    procedure: Procedure,
    batch: Batch[Problem],
    members: np.ndarray,
    each: Any,
    shared: Any,
    needed: Any = None,
    progress: bool | None = False,
) -> Any:
    """As `batch.map`, or with `needed` as `batch.update`. Only rounding depends on the driver."""
    if not _suits_host(batch, len(members)):
        if needed is None:
            return batch.map(procedure, members, each, shared, progress)
        return batch.update(needed, procedure, members, each, shared, progress)
    items = np.arange(len(members)) if needed is None else np.flatnonzero(needed)
    if not len(items):
        return each
    with batch.compiling_for(len(members)), np.errstate(all="ignore"):
        if len(members) == 1 and type(batch) is Batch:
            found = procedure(Hosted(None, batch.member(members[0])), take(each, 0), shared)
            return jax.tree.map(lambda x: np.asarray(x)[None], found)
        with progress_bar(len(items), procedure.__name__, bool(progress)) as bar:
            found = procedure(
                Hosted(members[items], batch), _problems_last(take(each, items)), shared
            )
            bar.update(len(items))
    found = jax.tree.map(np.array, _problems_first(found, len(items)))
    return found if needed is None else put(each, items, found)


def _problems_last(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.ascontiguousarray(x.transpose(*range(1, x.ndim), 0)), tree)


def _problems_first(tree: Any, count: int) -> Any:
    whole = jax.tree.map(lambda x: for_each(x, count), tree)
    return jax.tree.map(lambda x: x.transpose(-1, *range(x.ndim - 1)), whole)
