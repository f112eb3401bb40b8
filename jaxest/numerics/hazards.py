"""Find and defuse what goes wrong inside a user's function: singular points, edges, indexes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxest.numerics.jaxprs import apply, equations, rewrite, run
from jaxest.numerics.quotients import SOUND, quotient_rule

_SINGULAR = {
    "mul", "div", "pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "log", "log1p", "exp",
    "expm1", "lgamma", "erf", "erfc", "erf_inv", "atanh", "asin", "acos", "custom_jvp_call",
}  # fmt: skip
_COMPARISONS = {"lt", "le", "gt", "ge"}
_DOMAIN_STARTS = {"log": 0, "sqrt": 0, "rsqrt": 0, "pow": 0, "log1p": -1}


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jnp.floating))


def with_finite_derivatives(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with the same values, in which a singular intermediate counts as a constant.

    Automatic differentiation gives 0 * inf = NaN for `1 / (1 + a / dose)` at a dose of zero,
    and for the branch that a `where` discards. The true derivative is the one found here.
    """

    def rule(equation: JaxprEqn, inputs: list[Any], varying: list[bool]) -> list[Any]:
        shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
        inner = equation.params.get("call_jaxpr")
        if inner is not None and inner.jaxpr.debug_info.func_name in ("xlogy", "xlog1py"):
            return run(inner, inputs, varying, rule)  # their own rules divide zero by zero
        if not (
            any(varying)
            and equation.primitive.name in _SINGULAR
            and len(equation.outvars) == 1
            and all(_is_float(x) and jnp.shape(x) in (shape, ()) for x in inputs)
        ):
            return apply(equation, inputs)
        still = [jnp.broadcast_to(lax.stop_gradient(jnp.asarray(x)), shape) for x in inputs]
        if equation.primitive.name == "custom_jvp_call" and any(
            jnp.shape(x) != shape for x in inputs
        ):
            return apply(equation, inputs)

        def along(t: Array) -> Array:
            moved = [x + t if v else x for x, v in zip(still, varying, strict=True)]
            return apply(equation, moved)[0]

        zero = jnp.zeros((), still[0].dtype)
        first = lambda t: jax.jvp(along, (t,), (zero + 1,))
        (value, slope), (_, bend) = jax.jvp(first, (zero,), (zero + 1,))
        regular = jnp.isfinite(value)
        if equation.primitive.name not in SOUND:
            regular &= jnp.isfinite(slope) & jnp.isfinite(bend)
        harmless = [jnp.where(regular, x, 0.5) for x in inputs]
        return [jnp.where(regular, quotient_rule(equation, harmless, varying)[0], value)]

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
