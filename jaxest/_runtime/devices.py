"""The cores and devices at hand, and the data that are kept on an accelerator."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxest._runtime.tracing import tracing

SMALL = 1 << 12  # numbers; placing an array takes longer than the copy of so small a one
_LONG_COPY = 1 << 19
_DATA_SHARE = 0.15  # of an accelerator's memory; the rest is for the chunks that it works on
_uploaded: contextvars.ContextVar[dict[int, Any]] = contextvars.ContextVar("uploaded")

pool = functools.cache(ThreadPoolExecutor)


def workers() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_devices() -> list[Any]:
    """This process's devices, or only the one that `jax.default_device` names."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def is_accelerator(device: Any) -> bool:
    """Whether a device does best with wide lanes."""
    return device.platform != "cpu"


def memory_of(device: Any) -> int:
    """The bytes that JAX may use on an accelerator."""
    return int(device.memory_stats()["bytes_limit"])


def memory_needed(program: Any) -> int:
    """The bytes that one run of compiled code takes."""
    sizes = program.memory_analysis()
    return int(sizes.temp_size_in_bytes + sizes.argument_size_in_bytes + sizes.output_size_in_bytes)


def on_accelerator() -> bool:
    """Whether this thread's work goes to an accelerator."""
    return is_accelerator(local_devices()[0])


@contextlib.contextmanager
def resident(data: Any) -> Iterator[None]:
    """Upload the large arrays in `data` once for all the stages in this context, if they fit."""
    arrays = [x for x in jax.tree.leaves(data) if type(x) is np.ndarray and x.size > SMALL]
    device, *others = local_devices()
    wanted = is_accelerator(device) and not (others or tracing())
    fits = wanted and sum(x.nbytes for x in arrays) <= _DATA_SHARE * memory_of(device)
    with _uploaded.set({id(x): jax.device_put(x) for x in arrays if fits}):
        yield


def uploaded(x: Any) -> Any:
    """The copy of `x` that is `resident`, or else `x`."""
    return _uploaded.get({}).get(id(x), x)


def fill(target: np.ndarray, source: Any) -> None:
    """`target[...] = source`, on every core if that is long work."""
    count = workers() if target.size > _LONG_COPY and len(target) > 1 else 1
    parts = (np.array_split(np.asarray(x), count) for x in (target, source))
    copy = functools.partial(np.copyto, casting="unsafe")
    list((pool(count).map if count > 1 else map)(copy, *parts))
