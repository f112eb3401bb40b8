"""What a model's `start` needs to fit a part of itself. All of it can be traced."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxest._jaxpr.jaxprs import equations
from jaxest.core.layout import Layout, params_of, with_params
from jaxest.core.model import Model
from jaxest.optimize.derivatives import Mode, expand
from jaxest.optimize.newton.state import Options, Outcome
from jaxest.optimize.newton.step import maximise

_STEPS = 100
_TOLERANCE = 1e-2  # in standard errors
_FORWARD_SIZE = 3  # up to this many parameters, forward mode is the quicker


def unconstrained[M: Model](model: M) -> tuple[Array, Callable[[Array], M]]:
    """The free coordinates of `model` as a vector, and the function from those to a model."""
    layout = Layout(model)
    values = layout.ravel(params_of(model))
    return layout.evaluable(values), lambda free: with_params(model, layout.constrain(free, values))


def is_interior(model: Model) -> Array:
    """Whether each parameter of `model` is finite and strictly inside its constraint."""
    layout = Layout(model)
    return jnp.isfinite(layout.unconstrain(layout.ravel(params_of(model)))).all()


def gradient(fn: Callable[[Array], Array], point: Array) -> Array:
    """The gradient of a scalar `fn` at the vector `point`, in a mode that its code allows."""
    return (jax.grad if _mode(fn, point) == "reverse" else jax.jacfwd)(fn)(point)


def rough_maximum[M: Model](objective: Callable[[M], Array], model: M) -> tuple[M, Array]:
    """Climb the scalar `objective` from `model`: the model reached, and whether it is at a peak."""
    free, at = unconstrained(model)
    fn = lambda free: objective(at(free))
    mode = _mode(fn, free)
    evaluate = lambda point, basis: expand(fn, point, basis, mode)
    ascent = maximise(evaluate, free, Options(Layout(model).logarithmic, _STEPS, _TOLERANCE))
    return at(ascent.point), ascent.outcome == Outcome.PEAK


def _mode(fn: Callable[[Array], Array], point: Array) -> Mode:
    names = {equation.primitive.name for equation in equations(jax.make_jaxpr(fn)(point).jaxpr)}
    if "custom_vjp_call" in names:
        return "reverse"
    return "forward" if "while" in names or len(point) <= _FORWARD_SIZE else "mixed"
