"""Tell ordinary calls from those made under `jit`, `vmap` or `grad`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

with jax.ensure_compile_time_eval():
    _EAGER = get_opaque_trace_state()


def tracing() -> bool:
    """Whether a JAX transformation is recording the current call."""
    return bool(get_opaque_trace_state() != _EAGER)


def namespace() -> Any:
    """NumPy, which compiles nothing, unless the call is being traced."""
    return jnp if tracing() else np


def is_double() -> bool:
    """Whether JAX computes in float64."""
    return jax.dtypes.canonicalize_dtype(float) == np.float64


def is_array(x: Any) -> bool:
    """Whether `x` is a NumPy or JAX array or scalar."""
    return isinstance(x, (np.ndarray, np.generic, jax.Array))


def is_tracer(x: Any) -> bool:
    """Whether `x` stands for a value that is not known yet."""
    return isinstance(x, jax.core.Tracer)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array on a 64-byte boundary, which JAX reads on a CPU without a copy."""
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= length
    if size < 1 << 16:
        return np.empty(shape, dtype)
    raw = np.empty(size + 64, np.uint8)
    offset = -raw.ctypes.data % 64
    return raw[offset : offset + size].view(dtype).reshape(shape)
