"""Random keys as callers give them."""

import numbers
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest._runtime.tracing import is_tracer, namespace

_IMPLEMENTATION = "threefry2x32"  # whatever JAX's default is, so that a seed means one thing


def key_data(key: Any) -> Any:
    """The raw words of a JAX key or an integer seed. None is seed zero, so results repeat."""
    if key is None or isinstance(key, numbers.Integral):
        seed = int(key or 0) % 2**64
        return np.array(divmod(seed, 2**32), np.uint32)
    if not hasattr(key, "dtype"):
        raise TypeError(f"key must be a JAX random key or an integer seed, not {key!r}.")
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed and key.shape == () and key.dtype.kind in "iu":
        return key_data(jax.random.key(key, impl=_IMPLEMENTATION) if is_tracer(key) else int(key))
    words = jax.random.key_data(key) if typed else key
    if words.shape != (2,):  # a key of another implementation seeds one of jaxest's
        words = jax.random.bits(key, (2,), np.uint32)
    return namespace().asarray(words)


def key_for(data: Any, *numbers: Any) -> Array:
    """The key that raw `data` give for one numbered use."""
    key = jax.random.wrap_key_data(data, impl=_IMPLEMENTATION)
    for number in numbers:
        key = jax.random.fold_in(key, number)
    return key
