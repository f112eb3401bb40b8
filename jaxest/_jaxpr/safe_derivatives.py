"""Find and defuse what goes wrong inside a user's function: singular points, edges, indexes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxest._jaxpr.jaxprs import apply, equations, name_of, rewrite, run
from jaxest._jaxpr.quotients import as_power, is_real, operands, quotient_rule, sound_log

_SINGULAR = {
    "mul", "div", "pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "log", "log1p", "exp",
    "expm1", "lgamma", "erf", "erfc", "erf_inv", "atanh", "asin", "acos",
}  # fmt: skip
# Where a value is finite and one of its first two derivatives is not.
_CUSPS: dict[str, Callable[..., Array]] = {
    "sqrt": lambda x: x == 0,
    "cbrt": lambda x: x == 0,
    "pow": lambda x, y: (x == 0) & (y < 2) & (y != 1),
    "asin": lambda x: jnp.abs(x) == 1,
    "acos": lambda x: jnp.abs(x) == 1,
}
_HARMLESS = 0.5  # an argument at which all of these are regular
_COMPARISONS = {"lt", "le", "gt", "ge"}
_DOMAIN_STARTS = {"log": 0, "sqrt": 0, "rsqrt": 0, "pow": 0, "log1p": -1}


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jnp.floating))


# A negative base allows only whole exponents, so there the exponent counts as a constant.
_power = as_power(lax.pow, lambda x: sound_log(jnp.where(x < 0, 1, x)))


def _is_regular(equation: JaxprEqn, point: list[Array]) -> Array:
    """Where a primitive with a finite value has derivatives, however large."""
    regular = jnp.isfinite(point[0]) & jnp.isfinite(point[-1])
    cusp = _CUSPS.get(equation.primitive.name)
    return regular & jnp.logical_not(cusp(*point)) if cusp else regular


def _seems_regular(equation: JaxprEqn, point: list[Array], varying: list[bool]) -> Array:
    """The same for a function with its own derivative, which can only be tried."""

    def along(t: Array) -> Array:
        moved = [x + t if v else x for x, v in zip(point, varying, strict=True)]
        return apply(equation, moved)[0]

    zero = jnp.zeros((), point[0].dtype)
    first = lambda t: jax.jvp(along, (t,), (zero + 1,))[1]
    slope, bend = jax.jvp(first, (zero,), (zero + 1,))
    # Whatever the bend, a function is no constant where it has a slope other than zero.
    return jnp.isfinite(slope) & (jnp.isfinite(bend) | jnp.isfinite(1 / slope))


def _is_elementwise_call(equation: Any) -> bool:
    result = equation.outvars[0].aval
    alike = lambda x: x.shape == result.shape and x.dtype == result.dtype
    return equation.primitive.name == "custom_jvp_call" and all(
        alike(x.aval) for x in equation.invars
    )


def with_finite_derivatives(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with the same values, in which a singular intermediate counts as a constant.

    Automatic differentiation gives 0 * inf = NaN for `1 / (1 + a / dose)` at a dose of zero,
    and for the branch that a `where` discards. The true derivative is the one found here.
    """

    def rule(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
        name = equation.primitive.name
        if name_of(equation) in ("xlogy", "xlog1py") and not varying[0]:
            # Their own rules divide zero by zero.
            return run(equation.params["call_jaxpr"], inputs, varying, rule)
        if not (any(varying) and is_real(equation)):
            return apply(equation, inputs)
        still = lambda: lax.stop_gradient(operands(equation, inputs))
        if name in _SINGULAR:
            regular = _is_regular(equation, still())
        elif _is_elementwise_call(equation):
            regular = _seems_regular(equation, still(), varying)
        else:
            return apply(equation, inputs)
        (value,) = apply(equation, lax.stop_gradient(inputs))
        regular &= jnp.isfinite(value)
        harmless = [jnp.where(regular, x, _HARMLESS) for x in operands(equation, inputs)]
        (moving,) = (
            [_power(*harmless)] if name == "pow" else quotient_rule(equation, harmless, varying)
        )
        return [jnp.where(regular, moving, value)]

    return rewrite(fn, rule)


def margins(fn: Callable[..., Any]) -> Callable[..., Array]:
    """A function that lists the quantities whose change of sign can make `fn` undefined.

    These are the two sides' difference in each comparison, and the arguments of logarithms and
    roots. The edge of a support is a zero of one of them.
    """

    def listed(*args: Any) -> Array:
        found = [jnp.ones(1)]

        def rule(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
            name = equation.primitive.name
            if any(varying) and _is_float(inputs[0]):
                if name in _COMPARISONS:
                    found.append(jnp.ravel(inputs[0] - inputs[1]))
                elif name in _DOMAIN_STARTS and varying[0]:
                    found.append(jnp.ravel(inputs[0] - _DOMAIN_STARTS[name]))
                elif name == "custom_jvp_call":
                    inner = equation.params["call_jaxpr"]
                    if not any(e.primitive.name == "while" for e in equations(inner.jaxpr)):
                        run(inner, inputs, varying, rule)
            return apply(equation, inputs)

        rewrite(fn, rule)(*args)
        return jnp.concatenate(found)

    return listed


def indexes_fit(fn: Callable[..., Any]) -> Callable[..., Array]:
    """A function that tells whether `fn` indexes within bounds. JAX itself clamps silently."""

    def fits(*args: Any) -> Array:
        found = [jnp.array(True)]

        def rule(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
            name, params = equation.primitive.name, equation.params
            starts = {}
            if name == "dynamic_slice":
                starts = dict(enumerate(inputs[1:]))
            elif name == "gather" and params["mode"] != lax.GatherScatterMode.CLIP:
                axes = params["dimension_numbers"].start_index_map
                starts = {axis: inputs[1][..., k] for k, axis in enumerate(axes)}
            for axis, start in starts.items():
                last = jnp.shape(inputs[0])[axis] - params["slice_sizes"][axis]
                found.append(jnp.all((start >= 0) & (start <= last)))
            return apply(equation, inputs)

        rewrite(fn, rule)(*args)
        return jnp.stack(found).all()

    return fits
