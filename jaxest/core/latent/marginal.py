"""One row's likelihood and conditional expectations, from its complete-data density."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jaxest._jaxpr.jaxprs import used_inputs
from jaxest._jaxpr.safe_derivatives import with_finite_derivatives
from jaxest._runtime.kernels import call_current
from jaxest._types import PyTree, Row
from jaxest.core.errors import ModelError
from jaxest.core.latent.domains import Finite, as_domain
from jaxest.optimize.quadrature import Rule

# `with refinement(level):` gives more nodes to every sum and quadrature traced inside it, however
# deep in a wrapper. It is part of the key under which `jit` keeps its traces.
refinement = jax.make_user_context(0)

_SCOPE = "latent_nodes"


def has_latent(model: Any) -> bool:
    """Whether the model declares a latent variable and its complete-data density."""
    return bool(model.defines("complete_log_prob") and model.defines("latent"))


def places_nodes(equation: Any) -> bool:
    """Whether a traced operation belongs to a sum or quadrature that may be too coarse."""
    return _SCOPE in str(equation.source_info.name_stack)


def _term(model: Any, row: Row, point: Array) -> Array:
    z, log_volume = as_domain(model.latent(row)).at(point)
    value = model.complete_log_prob(row, z)
    if isinstance(value, (tuple, list, dict, type(None))) or jnp.size(value) != 1:
        found = f"shape {jnp.shape(value)}" if hasattr(value, "shape") else type(value).__name__
        raise ModelError(
            f"complete_log_prob must return a scalar, but it returned {found}. It gets one row "
            "and one value of z; if either is a vector, sum over its elements."
        )
    return jnp.reshape(value, ()).astype(float) + log_volume


def _rule(model: Any, row: Row) -> Rule:
    """Nodes for this row. They count as constants, so a derivative is that of the integrand."""
    domain, level = as_domain(model.latent(row)), refinement.value
    if isinstance(domain, Finite):
        return domain.rule(lambda point: _term(model, row, point), level)
    numbers, static = eqx.partition((model, row), eqx.is_array)

    def search(numbers: Any) -> Rule:
        model, row = eqx.combine(numbers, static)
        return as_domain(model.latent(row)).rule(lambda point: _term(model, row, point), level)

    closed, shapes = jax.make_jaxpr(search, return_shape=True)(numbers)
    # Whatever enters a custom derivative counts as read, so the other columns stay outside.
    pairs = zip(jax.tree.leaves(numbers), used_inputs(closed.jaxpr), strict=True)
    needed = [x if used else jnp.zeros_like(x) for x, used in pairs]

    # Declaring the derivative keeps the search's loops from ruling out reverse mode.
    @jax.custom_jvp
    def place(needed: list[Array]) -> Rule:
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(closed)(*needed))

    place.defjvp(lambda args, _: (rule := place(*args), jax.tree.map(jnp.zeros_like, rule)))
    with jax.named_scope(_SCOPE):
        return place(lax.stop_gradient(needed))


def terms(model: Any, row: Row, points: Array) -> Array:
    """The complete-data log density at each node."""
    if not as_domain(model.latent(row)).discrete:
        return jax.vmap(lambda point: _term(model, row, point))(points)
    # A discrete z often multiplies a parameter by zero under a logarithm, as in xlogy(y, z * p).
    numbers, static = eqx.partition(model, eqx.is_array)
    term = with_finite_derivatives(lambda x, point: _term(eqx.combine(x, static), row, point))
    return jax.vmap(term, (None, 0))(numbers, points)


def _joint(model: Any, row: Row) -> tuple[Array, Array]:
    points, log_weights = _rule(model, row)
    return points, terms(model, row, points) + log_weights


def _marginal(model: Any, row: Row) -> Array:
    return jax.nn.logsumexp(_joint(model, row)[1])


def marginal_log_prob(model: Any, row: Row) -> Array:
    """The log density of a row, with the latent variable summed or integrated out."""
    row = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, (int, float)) else x, row)
    return jnp.asarray(call_current(_marginal, model, row))


def conditional(model: Any, row: Row) -> tuple[Array, Array]:
    """The nodes of a row, and the probability of each given the row."""
    points, joint = _joint(model, row)
    return points, jax.nn.softmax(joint)


def average(values: Array, probabilities: Array) -> Array:
    """The mean over the first axis. What has no probability may have any value."""
    probabilities = probabilities.reshape(-1, *[1] * (values.ndim - 1))
    return jnp.sum(probabilities * jnp.where(probabilities == 0, 0, values), 0)


def conditional_mean(model: Any, row: Row, fn: Callable[[Any, Array], Any]) -> Any:
    """E[fn(row, Z) | row], for any pytree that `fn` returns."""
    domain = as_domain(model.latent(row))
    points, probabilities = conditional(model, row)
    values = jax.vmap(lambda point: fn(row, domain.at(point)[0]))(points)
    return jax.tree.map(lambda x: average(x, probabilities), values)


@dataclasses.dataclass(frozen=True)
class Expectations:
    """What `m_step` gets from a derived E-step: sums of anything, given the data.

    `sum(fn)` is the weighted sum over rows of E[fn(row, Z) | row], for any pytree that `fn`
    returns. `count` is the sum of the weights.
    """

    sum: Callable[[Callable[[Row, Array], PyTree]], PyTree]
    count: Array

    def mean(self, fn: Callable[[Row, Array], PyTree]) -> PyTree:
        """The weighted mean over rows of E[`fn`(row, Z) | row]: `sum(fn)`, divided by `count`."""
        return jax.tree.map(lambda x: x / self.count, self.sum(fn))


def writes_e_step(model: Any) -> bool:
    """Whether the model has an E-step of its own."""
    return bool(model.defines("expected_stats") or model.defines("e_step"))


def derived_uses(model: Any, row: Row) -> Any:
    """All that derived steps compute from a row. Tracing it shows which columns they read."""
    if writes_e_step(model) or not model.defines("m_step"):
        return conditional(model, row)
    stats = Expectations(lambda fn: conditional_mean(model, row, fn), jnp.ones(()))
    return conditional(model, row), eqx.filter(model.m_step(stats), eqx.is_array)
