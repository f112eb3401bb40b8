"""Families of counts that have no upper limit."""

from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxest._types import Data, Key, Row
from jaxest.core.constraints import positive
from jaxest.core.model import param
from jaxest.extend.special import Point, Tails, half_deviance_at_log, log_gamma_tail, with_ends
from jaxest.models.families.base import Family, given, mean
from jaxest.models.families.draws import draw_poisson, draw_unit_gamma
from jaxest.models.families.masses import is_not_count, log_peak, negative_binomial
from jaxest.special import half_deviance


class Count(Family):
    """A family on 0, 1, 2 and so on."""

    discrete: ClassVar[bool] = True
    support: ClassVar[str] = "a count: a whole number that is not negative"

    def log_prob(self, row: Row) -> Array:
        self.require_parameters()
        return self._within(row, self._log_mass)

    def _within(self, row: Row, log_mass: Callable[[Array], Array]) -> Array:
        x = self.as_value(row)
        outside = is_not_count(x)
        return jnp.where(outside, -jnp.inf, log_mass(jnp.where(outside, 0, x)))

    def in_support(self, row: Row) -> Array:
        x = self.as_value(row)
        return ~(is_not_count(x) | jnp.isnan(x))

    def log_cdf(self, x: Row) -> Array:
        return self._bounded_tail(x, upper=False)

    def log_sf(self, x: Row) -> Array:
        return self._bounded_tail(x, upper=True)

    def _bounded_tail(self, row: Row, upper: bool) -> Array:
        self.require_parameters()
        x = jnp.floor(self.as_value(row))
        below, above = x < 0, x == jnp.inf
        return with_ends(self._log_tail(jnp.where(below | above, 0, x), upper), below, above, upper)

    def _log_mass(self, x: Array) -> Array:
        raise NotImplementedError

    def _log_tail(self, x: Array, upper: bool) -> Array:
        raise NotImplementedError


class Poisson(Count):
    """The Poisson distribution.

    Args:
        rate: The mean. A rate of zero gives zero for certain.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    rate: Array = param(positive)

    def _log_mass(self, x: Array) -> Array:
        return jnp.where(self.rate < 0, -jnp.inf, log_peak(x) - half_deviance(x, self.rate))

    def log_prob_at_log(self, log_rate: ArrayLike, row: Row) -> Array:
        """`log_prob` at `rate = exp(log_rate)`, whatever the model's own rate is."""
        return self._within(row, lambda x: log_peak(x) - half_deviance_at_log(x, log_rate))

    def _log_tail(self, x: Array, upper: bool) -> Array:
        return log_gamma_tail(x + 1, self.rate, not upper)

    def sample(self, key: Key, row: Row = None) -> Array:
        return draw_poisson(key, *self.require_parameters())

    def expected_value(self, row: Row = None) -> Array:
        return self.rate

    def start(self, data: Data, key: Key) -> Self:
        return self.fill_unset(rate=mean(self.as_value(data)))

    def expected_stats(self, row: Row) -> tuple[Array, Array]:
        x = self.as_value(row)
        return jnp.ones_like(x), x

    def m_step(self, stats: tuple[Array, Array]) -> Self:
        return self.replace(rate=stats[1] / stats[0])


def _locate(least: Array, mean: Array, dispersion: Array) -> Point:
    """The probability of `least` or more is I_x(least, 1 / dispersion)."""
    y = 1 / (1 + mean * dispersion)
    return Point(1 / least, dispersion, least * y, mean * y, mean * dispersion * y, y)


_EXCEEDING = Tails(_locate)


class NegativeBinomial(Count):
    """Counts with variance `mean + dispersion * mean^2`.

    Args:
        mean: The mean, which is positive.
        dispersion: The reciprocal of R's `size` or `theta`. Zero gives the Poisson.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    mean: Array = param(positive)
    dispersion: Array = param(positive)

    def _log_mass(self, x: Array) -> Array:
        invalid = (self.mean < 0) | (self.dispersion < 0)
        return jnp.where(invalid, -jnp.inf, negative_binomial(x, self.mean, self.dispersion))

    def _log_tail(self, x: Array, upper: bool) -> Array:
        certain = self.mean == 0
        arguments = x + 1, jnp.where(certain, 1, self.mean), self.dispersion
        kernel = jnp.log(x + 1) + negative_binomial(*arguments)
        tail = _EXCEEDING.log_tail(kernel, *arguments, upper=not upper)
        return with_ends(tail, jnp.array(False), certain, upper)

    def sample(self, key: Key, row: Row = None) -> Array:
        first, second = jax.random.split(key)
        frailty = draw_unit_gamma(first, self.dispersion, self.batch_shape())
        return draw_poisson(second, self.mean * frailty)

    def expected_value(self, row: Row = None) -> Array:
        return jnp.broadcast_to(self.mean, self.batch_shape())

    def start(self, data: Data, key: Key) -> Self:
        x = self.as_value(data)
        centre = given(self.mean, mean(x))
        excess = mean((x - centre) ** 2 - x) / centre**2
        # A start far nearer to zero than its own error would lie on a plateau.
        return self.fill_unset(
            mean=centre, dispersion=jnp.maximum(excess, 0.5 / (centre * len(x) ** 0.5))
        )
