"""Random keys as callers give them."""

import numbers
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest.runtime.tracing import namespace


def key_data(key: Any) -> Any:
    """The raw words of a JAX key or an integer seed. None is seed zero, so results repeat."""
    if key is None or isinstance(key, numbers.Integral):
        seed = int(key or 0) % 2**64
        return np.array(divmod(seed, 2**32), np.uint32)
    if not hasattr(key, "dtype"):
        raise TypeError(f"key must be a JAX random key or an integer seed, not {key!r}.")
    return namespace().asarray(jax.random.key_data(key))


def key_for(data: Any, *numbers: Any) -> Array:
    """The key that raw `data` give for one numbered use."""
    key = jax.random.wrap_key_data(data)
    for number in numbers:
        key = jax.random.fold_in(key, number)
    return key
