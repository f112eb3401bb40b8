"""Families of proportions."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxest._types import Data, Key, Row
from jaxest.core.constraints import Constraint, positive, simplex
from jaxest.core.model import param
from jaxest.extend.special import log_beta_tail, log_gamma_peak, log_product_gap
from jaxest.models.families.base import Continuous, Multivariate, given, mean
from jaxest.models.families.positive import gamma_density, power_at_zero


def _concentration_start(x: Array) -> Array:
    """The mean proportions, times a total that matches their geometric means."""
    centre = mean(x)
    gap = -jnp.sum(centre * mean(log_product_gap(x, 1 / centre)), -1, keepdims=True)
    free = x.shape[-1] - 1
    # The total is free / (2 gap) if it is large, and twice that if it is small.
    total = free / (2 * gap) * (1 + gap / (gap + 3 * free))
    return centre * jnp.where(gap > 0, total, 2)


def draw_proportions(key: Key, concentration: Array) -> Array:
    """Dirichlet draws. One that rounds to 0 or 1 becomes the nearest number in the support."""
    x = jax.nn.softmax(jax.random.loggamma(key, concentration))
    limits = jnp.finfo(x.dtype)
    return jnp.clip(x, limits.tiny, 1 - limits.epsneg)


class Beta(Continuous):
    """The beta distribution on the open unit interval, with mean `a / (a + b)`.

    Args:
        a, b: The two shapes, which are positive.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    support_bounds: ClassVar[tuple[float, float]] = (0.0, 1.0)
    support: ClassVar[str] = "strictly between 0 and 1"
    a: Array = param(positive)
    b: Array = param(positive)

    def log_prob(self, row: Row) -> Array:
        a, b = self.require_parameters()
        x = self.as_value(row)
        outside = (x <= 0) | (x >= 1)
        safe, total = jnp.where(outside, 0.5, x), a + b
        # The two shares are independent gamma variables, given that their total is one.
        shares = gamma_density(a, safe, total / a) + gamma_density(b, 1 - safe, total / b)
        inside = shares - log_gamma_peak(total)
        at_edge = jnp.where(x == 0, power_at_zero(a, jnp.log(b)), power_at_zero(b, jnp.log(a)))
        return jnp.where(outside, jnp.where((x == 0) | (x == 1), at_edge, -jnp.inf), inside)

    def _log_tail(self, x: Array, upper: bool) -> Array:
        return log_beta_tail(self.a, self.b, x, upper)

    def sample(self, key: Key, row: Row = None) -> Array:
        pair = jnp.stack(jnp.broadcast_arrays(*self.require_parameters()), -1)
        return draw_proportions(key, pair)[..., 0]

    def expected_value(self, row: Row = None) -> Array:
        return self.a / (self.a + self.b)

    def start(self, data: Data, key: Key) -> Self:
        x = self.as_value(data)
        odds = mean(x) / mean(1 - x)
        if self.a is None and self.b is not None:
            return self.fill_unset(a=self.b * odds)
        a = given(self.a, _concentration_start(jnp.stack([x, 1 - x], -1))[..., 0])
        return self.fill_unset(a=a, b=a / odds)


class Dirichlet(Multivariate):
    """The Dirichlet distribution of proportions that sum to one along the last axis.

    Args:
        concentration: Positive numbers, (variables,). The mean is proportional to them.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    support: ClassVar[str] = "a vector of positive numbers that sum to 1"
    concentration: Array = param(positive)

    def support_constraint(self) -> Constraint:
        return simplex

    def log_prob(self, row: Row) -> Array:
        (concentration,) = self.require_parameters()
        x = self.as_vector(row, concentration)
        total = jnp.sum(concentration, -1, keepdims=True)
        parts = gamma_density(concentration, jnp.where(x <= 0, 1, x), total / concentration)
        # A part that is zero adds the limit of its density.
        parts = jnp.where(x == 0, power_at_zero(concentration, jnp.log(total)), parts)
        outside = (x < 0).any(-1) | _misses_one(x)
        return jnp.where(outside, -jnp.inf, jnp.sum(parts, -1) - log_gamma_peak(total[..., 0]))

    def in_support(self, row: Row) -> Array:
        x = self.as_value(row)
        return (x > 0).all(-1) & ~_misses_one(x)

    def sample(self, key: Key, row: Row = None) -> Array:
        return draw_proportions(key, *self.require_parameters())

    def expected_value(self, row: Row = None) -> Array:
        return self.concentration / jnp.sum(self.concentration, -1, keepdims=True)

    def start(self, data: Data, key: Key) -> Self:
        return self.fill_unset(concentration=_concentration_start(self.as_vectors(data)))


def _misses_one(x: Array) -> Array:
    """Whether the sum is further from one than single precision explains."""
    return jnp.abs(jnp.sum(jax.lax.stop_gradient(x), -1) - 1) > 1e-6
