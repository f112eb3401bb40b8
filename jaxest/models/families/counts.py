"""Families of counts that have no upper limit."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.constraints import positive
from jaxest.core.model import param
from jaxest.models.families.base import Family, given, mean, with_ends
from jaxest.numerics.special import (
    half_deviance,
    log1p_excess,
    log_betainc,
    log_betaincc,
    log_gammainc,
    log_gammaincc,
    stirling_error,
)
from jaxest.numerics.special.elementary import LOG_ROOT_TWO_PI
from jaxest.numerics.special.gamma import count_stirling_error


def is_not_count(x: Array) -> Array:
    """Whether `x` is a number but not a count. NaN is left to give NaN."""
    return (x < 0) | (x > jnp.floor(x)) | (x == jnp.inf)


def log_peak(count: Array) -> Array:
    """The log probability of `count` under the Poisson distribution with that mean."""
    safe = jnp.where(count == 0, 1, count)
    return jnp.where(
        count == 0, 0, -jnp.log(safe) / 2 - LOG_ROOT_TWO_PI - count_stirling_error(safe)
    )


class Count(Family):
    """A family on 0, 1, 2 and so on."""

    discrete: ClassVar[bool] = True
    support: ClassVar[str] = "a count: a whole number that is not negative"

    def log_prob(self, row: Any) -> Array:
        self._set_parameters()
        x = self._value(row)
        outside = is_not_count(x)
        return jnp.where(outside, -jnp.inf, self._log_mass(jnp.where(outside, 0, x)))

    def in_support(self, row: Any) -> Array:
        x = self._value(row)
        return ~(is_not_count(x) | jnp.isnan(x))

    def log_cdf(self, x: Any) -> Array:
        return self._bounded_tail(x, upper=False)

    def log_sf(self, x: Any) -> Array:
        return self._bounded_tail(x, upper=True)

    def _bounded_tail(self, row: Any, upper: bool) -> Array:
        x = jnp.floor(self._value(row))
        below, above = x < 0, x == jnp.inf
        return with_ends(self._log_tail(jnp.where(below | above, 0, x), upper), below, above, upper)

    def _log_mass(self, x: Array) -> Array:
        raise NotImplementedError

    def _log_tail(self, x: Array, upper: bool) -> Array:
        raise NotImplementedError


class Poisson(Count):
    """The Poisson distribution with mean `rate`. A rate of zero gives zero for certain."""

    positional_fields: ClassVar[bool] = True
    rate: Array = param(positive)

    def _log_mass(self, x: Array) -> Array:
        return jnp.where(self.rate < 0, -jnp.inf, log_peak(x) - half_deviance(x, self.rate))

    def log_prob_at_log(self, log_rate: Any, row: Any) -> Array:
        """`log_prob` at `rate = exp(log_rate)`, whatever the model's own rate is."""
        return self.replace(rate=jnp.exp(log_rate)).log_prob(row)

    def _log_tail(self, x: Array, upper: bool) -> Array:
        return (log_gammainc if upper else log_gammaincc)(x + 1, self.rate)

    def sample(self, key: Array, row: Any = None) -> Array:
        return jax.random.poisson(key, *self._set_parameters())

    def expected_value(self, row: Any = None) -> Array:
        return self.rate

    def start(self, data: Any, key: Array) -> Self:
        return self._fill(rate=mean(self._value(data)))

    def expected_stats(self, row: Any) -> tuple[Array, Array]:
        x = self._value(row)
        return jnp.ones_like(x), x

    def m_step(self, stats: tuple[Array, Array]) -> Self:
        return self.replace(rate=stats[1] / stats[0])


class NegativeBinomial(Count):
    """Counts with variance `mean + dispersion * mean^2`. A dispersion of zero is Poisson."""

    positional_fields: ClassVar[bool] = True
    mean: Array = param(positive)
    dispersion: Array = param(positive)

    def _log_mass(self, x: Array) -> Array:
        mu, alpha = self.mean, self.dispersion
        ratio = (1 + alpha * x) / (1 + alpha * mu)
        gap = (x - mu) / (1 + alpha * mu)
        deviance = half_deviance(x, mu * ratio) - gap * log1p_excess(alpha * gap, ratio)
        stirling = stirling_error(x + 1 / alpha) - stirling_error(1 / alpha)
        return log_peak(x) - deviance - jnp.log1p(alpha * x) / 2 + stirling

    def _log_tail(self, x: Array, upper: bool) -> Array:
        odds = self.mean * self.dispersion
        return (log_betainc if upper else log_betaincc)(
            x + 1, 1 / self.dispersion, odds / (1 + odds)
        )

    def sample(self, key: Array, row: Any = None) -> Array:
        first, second = jax.random.split(key)
        shape, plain = self._shape(), self.dispersion < 1e-30
        size = 1 / jnp.where(plain, 1, self.dispersion)
        frailty = jnp.where(plain, 1, jax.random.gamma(first, size, shape) / size)
        return Poisson(self.mean * frailty).sample(second)

    def expected_value(self, row: Any = None) -> Array:
        return jnp.broadcast_to(self.mean, self._shape())

    def start(self, data: Any, key: Array) -> Self:
        x = self._value(data)
        centre = given(self.mean, mean(x))
        excess = mean((x - centre) ** 2 - x) / centre**2
        # A start far nearer to zero than its own error would lie on a plateau.
        return self._fill(
            mean=centre, dispersion=jnp.maximum(excess, 0.5 / (centre * len(x) ** 0.5))
        )
