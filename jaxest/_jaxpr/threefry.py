"""JAX's own random bits, computed faster on a CPU.

There JAX runs the Threefry hash as a loop, whose every round passes through memory.
Written out, the rounds fuse with what uses them.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxest._jaxpr.exactness import Need
from jaxest._jaxpr.jaxprs import Planned, Rule
from jaxest._jaxpr.quotients import quotient_rule
from jaxest._jaxpr.vector_math import vector_plan

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_WORTHWHILE = 32  # fewer hashes do not repay the longer compilation


def _hashes(keys: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Two words for each key and each position in `shape`."""
    words = jax.random.key_data(keys)
    first, second = (words[..., k].reshape(keys.shape + (1,) * len(shape)) for k in (0, 1))
    schedule = first, second, first ^ second ^ _PARITY
    counts = jnp.arange(math.prod(shape), dtype=np.uint32).reshape((1,) * keys.ndim + shape)
    x, y = first, second + counts
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            x = x + y
            y = (y << bits | y >> 32 - bits) ^ x
        x, y = x + schedule[(group + 1) % 3], y + schedule[(group + 2) % 3] + (group + 1)
    return x, y


def _unroll(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
    name, options = equation.primitive.name, equation.params
    if not (
        (name == "random_split" or (name == "random_bits" and options["bit_width"] >= 32))
        and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
        and jax.random.key_impl(inputs[0]) == "threefry2x32"
        and _WORTHWHILE <= math.prod(equation.outvars[0].aval.shape) < 2**32  # type: ignore[attr-defined]
    ):
        return quotient_rule(equation, inputs, varying)
    x, y = _hashes(inputs[0], tuple(options["shape"]))
    if name == "random_split":
        return [jax.random.wrap_key_data(jnp.stack([x, y], -1), impl="threefry2x32")]
    return [x ^ y if options["bit_width"] == 32 else x.astype(np.uint64) << 32 | y]


@Planned
def unrolled(closed: Any, varying: Sequence[bool]) -> Rule:
    """A rule for `jaxprs.run` that changes no bits, and speeds up what is made of them too."""
    # The results are data, which whoever reads them may round or compare.
    return vector_plan(closed, [False] * len(varying), Need.EXACT_DATA, _unroll)
