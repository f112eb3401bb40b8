"""Have each costly value of a pass computed once.

XLA gives every sum a loop of its own, and copies into it all that the sum reads, exponentials
included. A Hessian has many sums. A barrier makes XLA store a value instead.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxest._jaxpr.jaxprs import reads

_WORTH_STORING = 12  # operations saved for each number; storing it costs a few, and a kernel
_MOST_REPEATS = 4  # the compiler lifts what is constant out of a long loop by itself
_FUNCTION = 24  # the cost of an exponential or the like
_COSTS = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "copy"), 0),
    **dict.fromkeys(("stop_gradient", "neg"), 0),
    **dict.fromkeys(("add", "add_any", "sub", "mul", "square", "integer_pow", "abs", "max"), 1),
    **dict.fromkeys(("min", "sign", "floor", "round", "select_n", "convert_element_type"), 1),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite"), 1),
    **dict.fromkeys(("bitcast_convert_type", "shift_left", "shift_right_arithmetic", "clamp"), 1),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "pow"), _FUNCTION),
    **dict.fromkeys(("sin", "cos", "tan", "atan", "atan2", "sinh", "cosh", "asinh"), _FUNCTION),
    **dict.fromkeys(("erf", "erfc", "lgamma", "digamma", "bessel_i0e", "bessel_i1e"), _FUNCTION),
    **dict.fromkeys(("div", "sqrt", "rsqrt"), _FUNCTION // 4),
}


def is_elementwise(equation: JaxprEqn) -> bool:
    """Whether XLA computes the result inside the loops that read it."""
    return equation.primitive.name in _COSTS


def with_barriers(equations: list[JaxprEqn], outputs: Sequence[Any]) -> list[JaxprEqn]:
    """The same computation, in which the values that are worth it are stored."""
    chosen, result = _worth_storing(equations, outputs), []
    for equation in equations:
        if id(equation) not in chosen:
            result.append(equation)
            continue
        value = Var(equation.outvars[0].aval)
        result += [
            equation.replace(outvars=[value]),
            equation.replace([value], None, lax.optimization_barrier_p, {}),
        ]
    return result


def _worth_storing(equations: list[JaxprEqn], outputs: Sequence[Any]) -> set[int]:
    """The identities of the equations whose results would cost more to repeat than to store."""
    size = lambda v: max(math.prod(getattr(v.aval, "shape", ())), 1)
    readers = Counter(v for equation in equations for v in reads(equation))
    costs: dict[Any, float] = defaultdict(float)  # of a value, with those that only it reads
    for equation in filter(is_elementwise, equations):
        result = equation.outvars[0]
        own = (costs[v] * size(v) / size(result) for v in reads(equation) if readers[v] == 1)
        costs[result] = _COSTS[equation.primitive.name] + sum(own)

    chosen = set()
    loops: dict[Any, dict[int, int]] = defaultdict(dict)  # the length of each that needs a value
    loops.update({v: {id(v): size(v)} for v in outputs if not isinstance(v, Literal)})
    for equation in reversed(equations):
        if is_elementwise(equation):
            result = equation.outvars[0]
            within = loops[result]
            repeats = sum(min(length / size(result), _MOST_REPEATS) for length in within.values())
            if (repeats - 1) * costs[result] > _WORTH_STORING and _COSTS[equation.primitive.name]:
                chosen.add(id(equation))
                within = {id(equation): size(result)}
        else:
            within = {id(equation): max(map(size, reads(equation)), default=1)}
        for v in reads(equation):
            loops[v].update(within)
    return chosen
