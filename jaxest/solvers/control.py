"""Control flow that stays lazy under `vmap`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def choose(condition: Array, yes: T, no: T) -> T:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def when(condition: Array, update: Callable[[T], T], state: T) -> T:
    """`update(state)` if `condition`, else `state`.

    A vmapped `lax.cond` always runs both branches. A loop of no trips costs nothing.
    """
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.zeros((), bool), update(carry[1])),
        (condition, state),
    )[1]
