"""Run one kernel over many items: narrow vmapped lanes, in chunks, from a thread per core."""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm.auto import tqdm

from jaxest._runtime.devices import (
    SMALL,
    local_devices,
    memory_needed,
    memory_of,
    on_accelerator,
    pool,
    uploaded,
    workers,
)
from jaxest._runtime.kernels import Kernel, call, checked, compiled
from jaxest._runtime.mesh import is_spread
from jaxest._runtime.settings import current_settings, is_quick, standard, using
from jaxest._runtime.tracing import aligned_empty, tracing

_MAX_CHUNK = 1024
_CHUNK_WORK = 1 << 19  # numbers per pass over a chunk; a chunk then takes some milliseconds
_BRIEF_WORK = 1 << 16  # a single pass over fewer is not worth a thread
_ACCELERATOR_WORK = 1 << 26
_ACCELERATOR_LANES = 1 << 16  # a chunk waits for its slowest lane, which gets slower with the width
_FROM_ZERO = {"allow_negative_indices": False}  # or each array's index is wrapped by its own code
_MEMORY_SHARE = 0.4  # of an accelerator's, for each of the two chunks that it holds


class Load(NamedTuple):
    """What one item costs: numbers touched in a pass, and how many suit one vmap on a CPU."""

    work: int
    lanes: int


@functools.lru_cache(maxsize=512)
def _looped(kernel: Kernel, structure: Any, mapped: tuple[bool, ...], lanes: int) -> Kernel:
    """A function of the arguments' leaves that runs `kernel` on the first `count` lane groups."""

    def one(*leaves: Any) -> Any:
        return checked(kernel)(*jax.tree.unflatten(structure, leaves))

    def looped(count: Any, *leaves: Any) -> Any:
        # A vmapped loop runs until its slowest lane ends, so a CPU is best with few lanes.
        axes = tuple(0 if m else None for m in mapped)
        group = jax.jit(jax.vmap(one, axes) if lanes > 1 else one)
        shape = (-1, lanes) if lanes > 1 else (-1,)
        groups = len(leaves[mapped.index(True)]) // lanes
        grouped = [
            x.reshape(groups, *shape[1:], *x.shape[1:]) if m else x
            for x, m in zip(leaves, mapped, strict=True)
        ]
        get = functools.partial(lax.dynamic_index_in_dim, keepdims=False, **_FROM_ZERO)
        pick = lambda i: [get(x, i) if m else x for x, m in zip(grouped, mapped, strict=True)]
        results = jax.tree.map(
            lambda s: jnp.zeros((groups, *s.shape), s.dtype), group.eval_shape(*pick(0))
        )
        put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, **_FROM_ZERO)
        store = lambda i, out: jax.tree.map(lambda o, r: put(o, r, i), out, group(*pick(i)))
        results = lax.fori_loop(0, count, store, results)
        return jax.tree.map(lambda r: r.reshape(groups * lanes, *r.shape[len(shape) :]), results)

    return looped


@standard()
def run_items(
    kernel: Kernel,
    args: Any,
    index: list[np.ndarray | None],
    load: Load,
    bar: tqdm | None,
    repeated: bool = False,
    widest: int | None = None,
) -> Any:
    """`kernel(*args)` for each item, stacked.

    `index` has an entry for each leaf of `args`: None if the items share the leaf, and otherwise
    each item's position along the leaf's first axis. A kernel that is `repeated` runs briefly, and
    again for other numbers of items, so a lone item uses the code compiled for many. An
    accelerator gets at most `widest` lanes, and fewer if the compiled kernel needs too much memory.
    """
    leaves, structure = jax.tree.flatten(args)
    size = next(len(i) for i in index if i is not None)
    pairs = list(zip(map(uploaded, leaves), index, strict=True))

    def alone(item: int, lead: tuple[int, ...] = ()) -> Any:
        single = [x if i is None else x[i[item]] for x, i in pairs]
        return call(kernel, *jax.tree.unflatten(structure, single), lead=lead)

    if size == 1 and not repeated:
        return alone(0, (1,))
    if not tracing() and any(i is None and is_spread(x) for x, i in pairs):
        # One item already occupies every device, and all processes must keep the same order.
        return jax.tree.map(lambda *r: np.stack(r), *map(alone, range(size)))

    devices = local_devices()
    if not on_accelerator():
        # Lanes gain nothing in code that is not optimised, and they double the time to trace it.
        lanes, threads = 1 if is_quick() else load.lanes, max(workers(), len(devices))
        chunk = lanes * max(min(_CHUNK_WORK // load.work, _MAX_CHUNK) // lanes, 1)
    else:
        threads = 2 * len(devices)  # one chunk is copied while another runs
        share = 1 << (-(-size // len(devices)) - 1).bit_length()
        lanes = chunk = min(
            max(_ACCELERATOR_WORK // load.work, 1), share, widest or _ACCELERATOR_LANES
        )
    looped = _looped(kernel, structure, tuple(i is not None for i in index), lanes)

    if tracing():
        items = np.minimum(np.arange(-(-size // lanes) * lanes), size - 1)
        picked = [x if i is None else jnp.asarray(x)[i[items]] for x, i in pairs]
        return jax.tree.map(lambda r: r[:size], looped(len(items) // lanes, *picked))

    only_cpu = len(devices) == 1 and not on_accelerator()
    place = lambda x, d: x if only_cpu and np.size(x) < SMALL else jax.device_put(x, d)
    shared = [[place(x, d) if i is None else None for x, i in pairs] for d in devices]
    least = lanes * (_BRIEF_WORK // (lanes * load.work)) if repeated else 0
    rounds = max(-(-size // (chunk * threads)), 2)  # so that the threads end together
    stride = min(chunk, max(lanes * -(-size // (lanes * rounds * threads)), least))
    firsts = range(0, size, stride)

    def arguments(first: int) -> list[Any]:
        groups = -(-min(stride, size - first) // lanes)
        items = np.minimum(np.arange(first, first + groups * lanes), size - 1)
        turn = first // stride % len(devices)
        given = zip(pairs, shared[turn], strict=True)
        picked = [held if i is None else _take(x, i[items], chunk) for (x, i), held in given]
        # The count decides the device even for a kernel that shares nothing.
        return [place(np.int32(groups), devices[turn]), *picked]

    # Compiling here keeps the user's code in the caller's thread, under the caller's settings.
    ready = {first: arguments(first) for first in firsts[: len(devices)]}
    programs = [compiled(looped, *given) for given in ready.values()]
    if on_accelerator() and lanes > 1:
        excess = memory_needed(programs[0]) / (_MEMORY_SHARE * memory_of(devices[0]))
        if excess > 1:
            fewer = 1 << max(int(lanes / excess), 1).bit_length() - 1
            return run_items(kernel, args, index, load, bar, repeated, fewer)

    def chunk_from(first: int) -> Any:
        parts = programs[first // stride % len(devices)](
            *ready.pop(first, None) or arguments(first)
        )
        return jax.tree.map(lambda x: np.asarray(x)[: min(stride, size - first)], parts)

    if len(firsts) == 1:
        return jax.tree.map(np.array, chunk_from(0))
    shapes = programs[0].out_info  # type: ignore[attr-defined]
    results = jax.tree.map(lambda r: np.empty((size, *r.shape[1:]), r.dtype), shapes)
    if bar is not None and bar.n == 0:
        bar.unpause()  # compiling is not long work
    settings = current_settings()

    def work(first: int) -> int:
        with using(settings), standard():
            parts = chunk_from(first)
        for whole, part in zip(*map(jax.tree.leaves, (results, parts)), strict=True):
            whole[first : first + stride] = part
        return min(stride, size - first)

    # On Ctrl-C, closing the iterator cancels the chunks that have not begun.
    with contextlib.closing(pool(threads).map(work, firsts)) as counts:  # type: ignore[type-var]
        for count in counts:
            if bar is not None:
                bar.update(count)
    return results


def _take(x: Any, rows: np.ndarray, room: int) -> Any:
    """An array of `room` rows that begins with `x[rows]`. The kernel reads no others."""
    if isinstance(x, jax.Array) and on_accelerator():
        return x[np.resize(rows, room)]
    if rows[0] + room <= len(x) and (rows[1:] - rows[:-1] == 1).all():
        return x[rows[0] : rows[0] + room]
    taken = aligned_empty((room, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
    taken[: len(rows)] = x[rows]
    return taken


def progress_bar(total: int, label: str, progress: bool | None) -> tqdm:
    """A bar that shows at once if `progress` is true, and after two seconds if it is None."""
    delay = 0 if progress else 2
    return tqdm(total=total, desc=label, disable=progress is False, delay=delay, leave=False)
