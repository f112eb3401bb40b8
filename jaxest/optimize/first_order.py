"""Ascent by an optax optimiser, for problems whose Hessian is dear."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
lazy import optax

from jaxest.optimize.control import choose


def descend(
    value_and_grad: Callable[[Array], tuple[Array, Array]],
    start: Array,
    optimizer: Any,
    max_iter: Array,
    least_gain: float,
) -> tuple[Array, Array]:
    """The best point that `optimizer` (L-BFGS if None) meets, and the number of its steps."""

    @jax.custom_jvp
    def loss(point: Array) -> Array:
        return -value_and_grad(point)[0]

    @loss.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, gradient = value_and_grad(*primals)
        return -value, -gradient @ tangents[0]

    if optimizer is None:
        optimizer, patience = optax.lbfgs(memory_size=20), 2
        evaluate = optax.value_and_grad_from_state(loss)
    else:
        optimizer, patience = optax.with_extra_args_support(optimizer), 50
        evaluate = lambda point, state: jax.value_and_grad(loss)(point)

    def advance(carry: tuple) -> tuple:
        count, idle, point, state, best = carry
        value, gradient = evaluate(point, state=state)
        idle = jnp.where(value < best[0] - least_gain, 0, idle + 1)
        best = choose(value < best[0], (value, point), best)
        update, state = optimizer.update(
            gradient, state, point, value=value, grad=gradient, value_fn=loss
        )
        return count + 1, idle, point + update, state, best

    running = lambda carry: (carry[0] < max_iter) & (carry[1] < patience)
    carry: tuple = (0, 0, start, optimizer.init(start), (jnp.array(jnp.inf, start.dtype), start))
    carry = lax.while_loop(running, advance, carry)
    return carry[-1][1], carry[0]
