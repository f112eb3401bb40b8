"""Read from a trace whether a function is a polynomial in some inputs, and of what degree."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

_LINEAR = frozenset({
    "add", "add_any", "broadcast_in_dim", "concatenate", "copy", "copy_p", "cumsum", "neg", "pad",
    "reduce_sum", "reshape", "rev", "slice", "split", "squeeze", "stack", "sub", "transpose",
    "unstack",
})  # fmt: skip
_INDEXING = ("dynamic_slice", "gather")


def degrees(jaxpr: Any, given: Sequence[float]) -> list[float]:
    """A bound on each output's degree, given those of the inputs; infinite if there is none."""
    known = dict(zip(jaxpr.invars, given, strict=True))
    read = lambda atoms: [0 if isinstance(x, Literal) else known.get(x, 0) for x in atoms]
    for equation in jaxpr.eqns:
        inputs = read(equation.invars)
        if equation.primitive.name == "jit":
            outputs = degrees(equation.params["jaxpr"].jaxpr, inputs)
        else:
            outputs = [_degree(equation, inputs) if any(inputs) else 0] * len(equation.outvars)
        known.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _degree(equation: Any, inputs: list[float]) -> float:
    name, params = equation.primitive.name, equation.params
    if name in _LINEAR or (name == "select_n" and not inputs[0]):
        return max(inputs)
    if name == "convert_element_type" and params["new_dtype"].kind == "f":
        return inputs[0]
    if name in ("mul", "dot_general"):
        return sum(inputs)
    if name in ("div", *_INDEXING) and not any(inputs[1:]):
        return inputs[0]
    power = 2 if name == "square" else params["y"] if name == "integer_pow" else -1
    return power * inputs[0] if power > 0 else math.inf
