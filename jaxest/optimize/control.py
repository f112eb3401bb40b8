"""Control flow for code that runs both under a trace and in NumPy on the host.

Such code is written for one problem. On the host it also serves many at once: each array then has
a last axis of problems, which broadcasts, so the code reduces only over leading axes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jaxest._runtime.tracing import is_tracer, namespace, tracing


def per_problem(constant: Any, vector: Any) -> Any:
    """`constant`, with an axis to broadcast over the problems if `vector` has one."""
    return constant[..., None] if vector.ndim > 1 else constant


def choose(condition: Any, yes: Any, no: Any) -> Any:
    """`where`, over two pytrees."""
    if type(condition) is np.bool_:
        chosen = yes if condition else no
        # Python's own numbers would compare to a bool, whose ~ is not its negation.
        return np.asarray(chosen)[()] if isinstance(chosen, (int, float)) else chosen
    where = (np if type(condition) is np.ndarray and not tracing() else jax.numpy).where
    if isinstance(yes, (tuple, dict)) or hasattr(yes, "__dataclass_fields__"):
        return jax.tree.map(lambda a, b: a if a is b else where(condition, a, b), yes, no)
    return where(condition, yes, no)


def first_of(cases: Sequence[tuple[Any, Any]], otherwise: Any) -> Any:
    """The value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = choose(condition, value, otherwise)
    return otherwise


def while_loop[T](
    running: Callable[[T], Any], step: Callable[[T, Any], T], state: T, given: Any
) -> T:
    """Repeat `step(state, given)`. On the host, each problem leaves the loop when it ends.

    So all that differs between problems must reach `step` through `state` or `given`.
    """
    if tracing():
        return lax.while_loop(running, lambda state: step(state, given), _mapped_alike(state))
    active = running(state)
    if not active.ndim:
        while active:
            active = running(state := step(state, given))
        return state
    problems, ended = np.arange(len(active)), []
    while active.any():
        if not active.all():
            ended.append(_subset((problems, state), ~active))
            problems, state, given = _subset((problems, state, given), active)
        active = running(state := step(state, given))
    return _merged([*ended, (problems, state)]) if ended else state


@custom_vmap
def _mapped_alike(state: Any) -> Any:
    """Under `vmap`, map every leaf. Else JAX traces a loop again and again to learn which vary."""
    return state


@_mapped_alike.def_vmap
def _(size: int, mapped: list[Any], state: Any) -> tuple[Any, Any]:
    spread = lambda x, has_axis: x if has_axis else lax.broadcast(x, (size,))
    return jax.tree.map(spread, state, mapped[0]), jax.tree.map(lambda _: True, state)


def when[T](condition: Any, update: Callable[[T, Any], T], state: T, given: Any) -> T:
    """`update(state, given)` where `condition` holds, and `state` elsewhere.

    A vmapped `lax.cond` always runs both branches. A loop of no trips costs nothing.
    """

    def once(carry: tuple[Any, T], given: Any) -> tuple[Any, T]:
        if tracing():  # else XLA moves what does not depend on the carry out of the loop
            traced, rest = eqx.partition((carry, given), is_tracer)
            carry, given = eqx.combine(lax.optimization_barrier(traced), rest)
        return carry[0] & False, update(carry[1], given)

    carry = namespace().asarray(condition), state
    return while_loop(lambda carry: carry[0], once, carry, given)[1]


def _subset(tree: Any, chosen: np.ndarray) -> Any:
    index = np.flatnonzero(chosen)
    varies = lambda x: getattr(x, "shape", ())[-1:] == chosen.shape
    return jax.tree.map(lambda x: x.take(index, -1) if varies(x) else x, tree)


def _merged[T](parts: list[tuple[np.ndarray, T]]) -> T:
    problems, states = zip(*parts, strict=True)
    order = np.argsort(np.concatenate(problems))

    def merge(*pieces: Any) -> np.ndarray:
        whole = [for_each(x, len(own)) for x, own in zip(pieces, problems, strict=True)]
        return np.concatenate(whole, -1).take(order, -1)

    return jax.tree.map(merge, *states)


def for_each(x: Any, count: int) -> np.ndarray:
    """`x` with its last axis, if that only broadcasts, repeated for `count` problems."""
    shape = np.shape(x)
    return x if shape[-1:] == (count,) else np.broadcast_to(x, (*shape[:-1], count))
