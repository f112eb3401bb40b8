"""Find the operations whose last digits can show, and leave those to JAX.

`floor(1000 ** (1 / 3))` and `sqrt(x**a - least**a)` turn an error in the last digit into another
answer. So each operation tells those before it what it needs, from the outputs backwards.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from jaxest._jaxpr.jaxprs import BETALN, builtin_name, name_of, run
from jaxest.special.rules import SEAMLESS


class Need(enum.IntEnum):
    """How closely a value must follow JAX's own."""

    NOTHING = 0  # it is never read
    CLOSE = 1  # up to its last digits
    EXACT_DATA = 2  # exactly where it comes from the data alone, which can sit right on an edge
    EXACT = 3


# These hand on whatever is needed of their results.
_ARITHMETIC = {
    "add", "add_any", "sub", "neg", "mul", "dot_general", "reduce_sum", "reduce_prod", "cumsum",
    "select_n", "stop_gradient", "copy", "broadcast_in_dim", "reshape", "squeeze", "transpose",
    "rev", "slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add",
    "concatenate", "stack", "unstack", "split", "tile", "pad", "convert_element_type",
}  # fmt: skip
# Functions with a derivative of their own, where neither it nor the value jumps at a seam.
_SEAMLESS = {
    SEAMLESS, "logaddexp", "logaddexp2", "_logsumexp_impl", "_softmax", "_ndtr", "_log_ndtr",
    "hypot", "relu", "xlogy", "xlog1py",
}  # fmt: skip
_CONTINUOUS = {
    "exp", "exp2", "expm1", "logistic", "tanh", "sinh", "cosh", "asinh", "sin", "cos", "atan",
    "erf", "erfc", "square", "abs", "max", "min", "clamp", "reduce_max", "reduce_min",
}  # fmt: skip
# Continuous, but for a pole or the edge of a domain.
_SINGULAR = {
    "div", "pow", "integer_pow", "sqrt", "rsqrt", "cbrt", "log", "log1p", "lgamma", "digamma",
    "tan", "asin", "acos", "acosh", "atanh", "erf_inv",
}  # fmt: skip
# No rounding changes the sign of an exponential, or of sums and products of them.
_POSITIVE = {"exp", "exp2", "logistic", "erfc"}
_KEEPS_POSITIVE = {
    "add", "mul", "div", "sqrt", "reduce_sum", "reduce_prod", "cumsum", "dot_general",
    "broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate", "stack",
}  # fmt: skip
_PERIODIC = {"sin", "cos"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_CONTROL_FLOW = {"scan", "while", "cond", "remat2", "checkpoint"}


@dataclasses.dataclass(eq=False)
class _Value:
    generic: bool  # it depends on a parameter or a random draw, and meets an edge only by chance
    positive: bool = False
    need: Need = Need.NOTHING


def needs(closed: Any, parameters: Sequence[bool], of_outputs: Need) -> list[Need]:
    """What is needed of each equation's results, in the order in which `run` meets them.

    `parameters` says which inputs are parameters. Data needed exactly are reported as `EXACT`.
    """
    return _propagate(closed, [_Value(flag) for flag in parameters], of_outputs)


def _propagate(closed: Any, arguments: list[_Value], of_outputs: Need) -> list[Need]:
    steps = []

    def record(equation: JaxprEqn, inputs: list[Any], _: list[bool]) -> list[Any]:
        name = equation.primitive.name
        positive = name in _POSITIVE or (name in _KEEPS_POSITIVE and all(map(_is_positive, inputs)))
        generic = name.startswith("random_") or any(
            isinstance(x, _Value) and x.generic for x in inputs
        )
        outputs = [_Value(generic, positive) for _ in equation.outvars]
        steps.append((equation, inputs, outputs, generic))
        return outputs

    def ask(value: Any, need: Need) -> None:
        if isinstance(value, _Value):
            value.need = max(value.need, need)

    for output in run(closed, arguments, [False] * len(arguments), record):
        ask(output, of_outputs)
    found = []
    for equation, inputs, outputs, generic in reversed(steps):
        least = Need.CLOSE if equation.effects else Need.NOTHING
        need = max([least, *(value.need for value in outputs)])
        if need == Need.EXACT_DATA and not generic:
            need = Need.EXACT
        # Only JAX's own reduction suits data far beyond a period, where rounding has no part.
        found.append(Need.EXACT if equation.primitive.name in _PERIODIC and not generic else need)
        if need != Need.NOTHING:
            for value, asked in zip(inputs, _asks(equation, inputs, need, generic), strict=False):
                ask(value, asked)
    return found[::-1]


def _asks(equation: JaxprEqn, inputs: list[Any], need: Need, generic: bool) -> list[Need]:
    """What an equation needs of each input. One that is not known here needs them exact."""
    name, count = equation.primitive.name, len(inputs)
    if name == "is_finite" or (name in _COMPARISONS and _is_guard(*inputs)):
        return [Need.CLOSE] * count
    if need == Need.EXACT or _is_cast(equation):
        return [Need.EXACT] * count
    if name in _ARITHMETIC:
        return [need] * count
    if name in _CONTINUOUS or is_seamless(equation) or _is_square(equation):
        return [Need.CLOSE if generic else Need.EXACT] * count
    if name in _SINGULAR or builtin_name(equation) == BETALN:
        return [need if name == "div" else Need.EXACT_DATA, Need.EXACT_DATA]
    if name in _CONTROL_FLOW:
        bodies = jaxprs_in_params(equation.params)
        return [max(_asked_by(body, need, generic) for body in bodies)] * count
    return [Need.EXACT] * count


def _asked_by(body: Any, need: Need, generic: bool) -> Need:
    """The most that a loop or branch needs of any real input, since one can flow into another."""
    arguments = [_Value(generic) for _ in body.invars]
    _propagate(ClosedJaxpr(body, [_Value(generic) for _ in body.constvars]), arguments, need)
    real = (x for x, v in zip(arguments, body.invars, strict=True) if _is_inexact(v))
    return max([need, *(x.need for x in real)])


def is_seamless(equation: JaxprEqn) -> bool:
    """Whether this calls a function that is known not to jump, whatever it compares."""
    return name_of(equation) in _SEAMLESS


def _is_square(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "integer_pow" and equation.params["y"] == 2


def _is_inexact(variable: Any) -> bool:
    return hasattr(variable.aval, "dtype") and jnp.issubdtype(variable.aval.dtype, jnp.inexact)


def _is_cast(equation: Any) -> bool:
    return (
        equation.primitive.name == "convert_element_type"
        and equation.params["new_dtype"] != equation.invars[0].aval.dtype
    )


def _is_literal(x: Any) -> bool:
    return not isinstance(x, (_Value, Array))


def _is_positive(x: Any) -> bool:
    if _is_literal(x):
        return bool(np.all(np.asarray(x) > 0))
    return isinstance(x, _Value) and x.positive


def _is_guard(left: Any, right: Any) -> bool:
    """Whether a comparison only looks for NaN, an infinity or an underflow."""
    for value, bound in ((left, right), (right, left)):
        if _is_literal(bound):
            bound = np.asarray(bound)
            return bool(np.all(np.isinf(bound) | ((bound == 0) & _is_positive(value))))
    return left is right
