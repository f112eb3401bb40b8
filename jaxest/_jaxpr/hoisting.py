"""Do once, before a loop, the part of its body that never changes. XLA on a CPU does not."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from jaxest._jaxpr.jaxprs import apply, run

# These cost nothing where they are used, and memory anywhere else.
_FREE = {"broadcast_in_dim", "iota", "reshape", "squeeze"}


def hoisted(fn: Callable[[Array], Any], example: Array) -> Callable[[Array], Any]:
    """`fn`, with the operations that do not depend on its argument carried out now."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(example)
    results: list[list[Any] | None] = []

    def ahead(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
        outputs = [None] * len(equation.outvars) if any(varying) else apply(equation, inputs)
        results.append(None if any(varying) or equation.primitive.name in _FREE else outputs)
        return outputs

    run(closed, [None], [True], ahead)

    def rest(x: Array) -> Any:
        done = iter(results)
        rule = lambda equation, inputs, _: next(done) or apply(equation, inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), run(closed, [x], [True], rule))

    return rest
