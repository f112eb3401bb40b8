"""A batch of like pytrees, and the one runner that maps a kernel over them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxest._runtime.kernels import Kernel
from jaxest._runtime.lanes import progress_bar, run_items
from jaxest._runtime.settings import compiling_quickly
from jaxest._runtime.tracing import namespace, tracing

PASSES = 16  # in a typical fit
_QUICK_WORK = 1 << 20  # numbers in all; below this, optimising a kernel takes longer than its runs


@dataclasses.dataclass(frozen=True, eq=False)
class Places:
    """Where each member of a ragged batch is: its group, and its position there."""

    group: np.ndarray
    position: np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch[T]:
    """Members stacked in groups of equal shape. Each member has a `load`.

    `ranks` gives, per group, the dimensions of each leaf of one member. A leaf with more is
    stacked and the others are shared, so a batch that `vmap` returns is a batch too.
    `labels` are the caller's names for the members.
    """

    groups: tuple[T, ...]
    ranks: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    places: Places | None = dataclasses.field(default=None, metadata={"static": True})
    labels: Any = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    @staticmethod
    def of(member: T) -> Batch[T]:
        """A batch whose members all equal `member`."""
        return Batch((member,), (tuple(np.ndim(x) for x in jax.tree.leaves(member)),))

    @property
    def is_one(self) -> bool:
        """Whether all the members are the same."""
        pairs = zip(jax.tree.leaves(self.groups[0]), self.ranks[0], strict=True)
        return self.places is None and all(np.ndim(x) == rank for x, rank in pairs)

    def is_brief(self, count: int, passes: int = PASSES) -> bool:
        """Whether so many passes over `count` members take less time than optimising their code."""
        work = max(group.load().work for group in self.groups)  # type: ignore[attr-defined]
        return passes * count * work < _QUICK_WORK

    def compiling_for(self, count: int, passes: int = PASSES) -> contextlib.AbstractContextManager:
        """A context in which to compile kernels that make so many passes over `count` members."""
        return compiling_quickly(not tracing() and self.is_brief(count, passes))

    def member(self, index: int) -> Batch[T]:
        """One member, as a batch."""
        group = 0 if self.places is None else int(self.places.group[index])
        position = index if self.places is None else int(self.places.position[index])
        leaves, structure = jax.tree.flatten(self.groups[group])
        ranks = self.ranks[group]
        picked = [x[position] if np.ndim(x) > r else x for x, r in zip(leaves, ranks, strict=True)]
        return Batch((jax.tree.unflatten(structure, picked),), (ranks,))

    def collect(self, leaf: Callable[[T], Any], rank: int, size: int | None) -> Any:
        """One leaf of each of `size` members, stacked; or of the only member if `size` is None."""
        if size is None:
            return leaf(self.groups[0])
        xp = namespace()
        counts = [size] if self.places is None else np.bincount(self.places.group)
        parts = [
            xp.broadcast_to(x, (count, *np.shape(x))) if np.ndim(x) == rank else x
            for x, count in zip(map(leaf, self.groups), counts, strict=True)
        ]
        if self.places is None:
            return parts[0]
        return xp.concatenate(parts)[
            np.cumsum([0, *counts])[self.places.group] + self.places.position
        ]

    def transform(self, change: Callable[[T], T]) -> Batch[T]:
        """Apply to every group a change that keeps its leaves' ranks."""
        return dataclasses.replace(self, groups=tuple(map(change, self.groups)))

    def map(
        self,
        kernel: Kernel,
        members: np.ndarray,
        each: Any,
        shared: Any = None,
        progress: bool | None = False,
        repeated: bool = False,
    ) -> Any:
        """Stack `kernel(self[m], each[i], shared)` for the i-th entry m of `members`.

        Compiled code is kept per kernel, so a kernel should be a module-level function. One that
        is `repeated` runs briefly, and again for other members.
        """
        shown = progress is not False and len(members) > 1 and not tracing()
        label = kernel.__name__.strip("_")
        parts, order = [], []
        with (
            progress_bar(len(members), label, progress)
            if shown
            else contextlib.nullcontext() as bar
        ):
            for number, (group, ranks) in enumerate(zip(self.groups, self.ranks, strict=True)):
                items, positions = np.arange(len(members)), members
                if self.places is not None:
                    items = np.flatnonzero(self.places.group[members] == number)
                    positions = self.places.position[members[items]]
                if len(items) == 0:
                    continue
                leaves = zip(jax.tree.leaves(group), ranks, strict=True)
                index = [positions if np.ndim(x) > rank else None for x, rank in leaves]
                index += [items] * len(jax.tree.leaves(each))
                index += [None] * len(jax.tree.leaves(shared))
                load = group.load()  # type: ignore[attr-defined]
                parts.append(run_items(kernel, (group, each, shared), index, load, bar, repeated))
                order.append(items)
        if len(parts) == 1:
            return parts[0]
        back, xp = np.argsort(np.concatenate(order)), namespace()
        return jax.tree.map(lambda *pieces: xp.concatenate(pieces)[back], *parts)

    def update(
        self,
        needed: Any,
        kernel: Kernel,
        members: np.ndarray,
        each: Any,
        shared: Any = None,
        progress: bool | None = False,
    ) -> Any:
        """`each`, with the `needed` items replaced by what `kernel` makes of them.

        Outside a trace nothing is compiled unless some item needs it.
        """
        if tracing():
            return self.map(_gated(kernel), members, (needed, each), shared)
        items = np.flatnonzero(needed)
        if len(items) == 0:
            return each
        changed = self.map(kernel, members[items], take(each, items), shared, progress)
        return put(each, items, changed)


def take(tree: Any, index: Any) -> Any:
    """`leaf[index]` for each leaf."""
    return jax.tree.map(lambda x: x[index], tree)


def put(tree: Any, index: Any, new: Any) -> Any:
    """A copy of `tree` with `leaf[index]` replaced in each leaf."""

    def replaced(old: np.ndarray, part: np.ndarray) -> np.ndarray:
        copy = np.array(old)
        copy[index] = part
        return copy

    return jax.tree.map(replaced, tree, new)


@functools.cache
def _gated(kernel: Kernel) -> Kernel:
    def gated(member: Any, each: Any, shared: Any) -> Any:
        # Unlike a cond, a loop of no trips stays lazy under vmap.
        step = lambda carry: (carry[0] & False, kernel(member, carry[1], shared))
        return lax.while_loop(lambda carry: carry[0], step, each)[1]

    return gated
