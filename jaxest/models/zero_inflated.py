"""Responses with more zeros than their family gives."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxest._types import Data, Key, Numeric, Row, Stats
from jaxest.core.constraints import unit_interval
from jaxest.core.model import Model, param
from jaxest.models.censoring.data import points_of
from jaxest.models.censoring.tails import log_cdf, log_sf
from jaxest.models.wrapper import Wrapper, only, start


class ZeroInflated(Wrapper):
    """Zero with probability `zero`, and otherwise a draw from the family.

    A family of counts adds zeros of its own. One with `discrete = False` adds none, which gives a
    two-part model; one that does not say is taken for counts.

    Args:
        family: The distribution of the other rows.
        zero: The probability of an extra zero, to simulate from or to start at.
        response: The response's column, "y" by default.

    Raises:
        ModelError: If the family is not a model with `log_prob`.
    """

    zero: Array = param(unit_interval)

    def __init__(self, family: Model, zero: Numeric = None, *, response: str | None = None) -> None:
        self.family, self.zero, self.response = family, zero, response

    @property
    def discrete(self) -> bool:  # type: ignore[override]
        return super().discrete is not False

    @property
    def support_bounds(self) -> tuple[float, float]:  # type: ignore[override]
        return self.family.support_bounds

    def defines(self, method: str) -> bool:
        if method in ("expected_stats", "m_step"):
            closed = self.family.defines("expected_stats") and self.family.defines("m_step")
            return closed and not isinstance(self.family, Wrapper)
        return super().defines(method)

    def _parts(self, response: Array) -> tuple[Array, Array]:
        """The value at which to evaluate the family, and the log density of its part."""
        x = response if self.discrete else jnp.where(response == 0, 0.5, response)
        density = jnp.log1p(-self.zero) + self.family.log_prob(x)
        return x, density if self.discrete else jnp.where(response == 0, -jnp.inf, density)

    def _with_zeros(self, present: Array, log_rest: Array) -> Array:
        # The sum has no logarithm of `zero`, so that its derivatives hold at zero itself.
        total = jnp.where(present, self.zero + jnp.exp(jnp.where(present, log_rest, 0)), 1)
        return jnp.where(present, jnp.log(total), log_rest)

    def response_log_prob(self, response: Array) -> Array:
        return self._with_zeros(response == 0, self._parts(response)[1])

    def response_in_support(self, response: Array) -> Array:
        whole = response == jnp.floor(response) if self.discrete else True
        return (response == 0) | (self.family.in_support(response) & whole)

    def describe_support(self) -> str | None:
        needs = self.family.describe_support()
        if super().discrete is None:
            return "a count, unless the family declares discrete = False"
        return needs if self.discrete or not needs else f"zero, or {needs}"

    def log_cdf(self, x: Array) -> Array:
        return self._with_zeros(x >= 0, jnp.log1p(-self.zero) + log_cdf(self.family, x))

    def log_sf(self, x: Array) -> Array:
        return self._with_zeros(x < 0, jnp.log1p(-self.zero) + log_sf(self.family, x))

    def response_sample(self, key: Key) -> Array:
        first, second = jax.random.split(key)
        draw = self.family.sample(first)
        shape = jnp.broadcast_shapes(jnp.shape(draw), jnp.shape(self.zero))
        return jnp.where(jax.random.uniform(second, shape) < self.zero, 0, draw)

    def expected_value(self, row: Row = None) -> Array:
        return (1 - self.zero) * self.family.expected_value(row)

    def response_start(self, responses: Data, data: Data, key: Key) -> Self:
        points = points_of(responses)
        share = (jnp.sum(points == 0) + 0.5) / (len(points) + 1)
        zero = (0.6 * share if self.discrete else share) if self.zero is None else self.zero
        points, data = only(points != 0, (points, data))
        return self.replace(family=start(self.family, points, data, key), zero=zero)

    def expected_stats(self, row: Row) -> tuple[Array, Array, Stats]:
        response = self.read(row)
        x, log_part = self._parts(response)
        share = jnp.where(response == 0, jax.nn.sigmoid(log_part - jnp.log(self.zero)), 1)
        stats = jax.tree.map(lambda s: share * s, self.family.expected_stats(x))
        return 1 - share, share, stats

    def m_step(self, stats: tuple[Array, Array, Stats]) -> Self:
        zeros, others, own = stats
        return self.replace(family=self.family.m_step(own), zero=zeros / (zeros + others))
