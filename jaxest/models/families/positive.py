"""Families on the positive numbers."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from jaxest._types import Data, Key, Row
from jaxest.core.constraints import positive
from jaxest.core.model import param
from jaxest.extend.special import log_gamma_peak, log_gamma_tail, log_product, log_product_gap
from jaxest.models.families.base import Continuous, given, mean, spread
from jaxest.models.families.real import Normal
from jaxest.special import log1mexp, log1mexp_of_log


class Positive(Continuous):
    """A family on the positive numbers."""

    support_bounds: ClassVar[tuple[float, float]] = (0.0, math.inf)
    support: ClassVar[str] = "a positive, finite number"

    def log_prob(self, row: Row) -> Array:
        self.require_parameters()
        x = self.as_value(row)
        outside = (x <= 0) | (x == jnp.inf)
        at_edge = jnp.where(x == 0, self._log_density_at_zero(), -jnp.inf)
        inside = self._log_density(jnp.where(outside, self._inner_point(), x))
        return jnp.where(outside, at_edge, inside)

    def _log_density(self, x: Array) -> Array:
        raise NotImplementedError

    def _log_density_at_zero(self) -> ArrayLike:
        return -jnp.inf


def power_at_zero(shape: Array, value_at_one: ArrayLike) -> Array:
    """The log of a density at zero, where it behaves as x^(shape - 1)."""
    limit = -jnp.inf * jnp.log(jax.lax.stop_gradient(shape))
    return jnp.where(shape == 1, value_at_one, limit)


def gamma_kernel(shape: Array, x: Array, factor: Array) -> Array:
    """The log of x times the gamma density whose mean is 1 / factor.

    Its terms are small near the mean, so it keeps its digits however large the shape is.
    """
    return shape * log_product_gap(x, factor) + log_gamma_peak(shape)


def gamma_density(shape: Array, x: Array, factor: Array) -> Array:
    """The log of the gamma density whose mean is 1 / factor, at one logarithm for each x."""
    return gamma_kernel(shape, x, factor) - (log_product(x, factor) - jnp.log(factor))


def _gamma_start(x: Array, shape: Array | None, rate: Array | None) -> tuple[Array, Array]:
    """Approximate roots of the score equations."""
    if shape is None and rate is not None:
        target = mean(jnp.log(x * rate))  # the digamma function of the shape
        shape = jnp.where(target > -2.2, jnp.exp(target) + 0.5, -1 / (target + np.euler_gamma))
    elif shape is None:
        gap = -mean(log_product_gap(x, 1 / mean(x)))  # log(shape) - digamma(shape)
        shape = (3 - gap + jnp.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
        shape = jnp.where(gap > 0, shape, 1)
    return shape, shape / mean(x)


class Exponential(Positive):
    """The exponential distribution.

    Args:
        rate: The hazard, which is positive. The mean is `1 / rate`.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    support: ClassVar[str] = "a finite number that is not negative"
    rate: Array = param(positive)

    def log_prob(self, row: Row) -> Array:
        self.require_parameters()
        x = self.as_value(row)
        outside = (x < 0) | (x == jnp.inf)
        return jnp.where(
            outside, -jnp.inf, jnp.log(self.rate) - self.rate * jnp.where(outside, 0, x)
        )

    def in_support(self, row: Row) -> Array:
        return super().in_support(row) | (self.as_value(row) == 0)

    def _log_tail(self, x: Array, upper: bool) -> Array:
        return -self.rate * x if upper else log1mexp(-self.rate * x)

    def sample(self, key: Key, row: Row = None) -> Array:
        return jax.random.exponential(key, self.batch_shape()) / self.rate

    def expected_value(self, row: Row = None) -> Array:
        return 1 / self.rate

    def start(self, data: Data, key: Key) -> Self:
        return self.fill_unset(rate=1 / mean(self.as_value(data)))

    def expected_stats(self, row: Row) -> tuple[Array, Array]:
        x = self.as_value(row)
        return jnp.ones_like(x), x

    def m_step(self, stats: tuple[Array, Array]) -> Self:
        return self.replace(rate=stats[0] / stats[1])


class LogNormal(Positive):
    """The distribution whose logarithm is normal.

    Args:
        loc: The mean of the logarithm.
        scale: The standard deviation of the logarithm.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    loc: Array = param()
    scale: Array = param(positive)

    def _normal(self) -> Normal:
        return Normal(self.loc, self.scale)

    def from_normal(self, z: Array) -> Array:
        return jnp.exp(self._normal().from_normal(z))

    def _log_density(self, x: Array) -> Array:
        return self._normal().log_prob(jnp.log(x)) - jnp.log(x)

    def _log_tail(self, x: Array, upper: bool) -> Array:
        return self._normal()._log_tail(jnp.log(x), upper)

    def sample(self, key: Key, row: Row = None) -> Array:
        self.require_parameters()
        return jnp.exp(self._normal().sample(key))

    def expected_value(self, row: Row = None) -> Array:
        return jnp.exp(self.loc + self.scale**2 / 2)

    def start(self, data: Data, key: Key) -> Self:
        return self.fill_unset(
            **self._normal().start(jnp.log(self.as_value(data)), key)._parameters()
        )

    def expected_stats(self, row: Row) -> tuple[Array, Array, Array]:
        return self._normal().expected_stats(jnp.log(self.as_value(row)))

    def m_step(self, stats: tuple[Array, Array, Array]) -> Self:
        return self.replace(**self._normal().m_step(stats)._parameters())


class Gamma(Positive):
    """The gamma distribution, with mean `shape / rate`.

    Args:
        shape: Positive. A shape of 1 gives the exponential.
        rate: Positive. It is the reciprocal of SciPy's `scale`.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    shape: Array = param(positive)
    rate: Array = param(positive)

    def _log_density(self, x: Array) -> Array:
        return gamma_density(self.shape, x, self.rate / self.shape)

    def _log_density_at_zero(self) -> Array:
        return power_at_zero(self.shape, jnp.log(self.rate))

    def _log_tail(self, x: Array, upper: bool) -> Array:
        return log_gamma_tail(self.shape, self.rate * x, upper)

    def sample(self, key: Key, row: Row = None) -> Array:
        return _representable(jax.random.gamma(key, self.shape, self.batch_shape()) / self.rate)

    def expected_value(self, row: Row = None) -> Array:
        return self.shape / self.rate

    def start(self, data: Data, key: Key) -> Self:
        shape, rate = _gamma_start(self.as_value(data), self.shape, self.rate)
        return self.fill_unset(shape=shape, rate=rate)


class InverseGamma(Positive):
    """The distribution whose reciprocal is `Gamma(shape, rate=scale)`.

    Args:
        shape: Positive.
        scale: Positive. If `shape` exceeds 1, the mean is `scale / (shape - 1)`.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    shape: Array = param(positive)
    scale: Array = param(positive)

    def _log_density(self, x: Array) -> Array:
        factor = self.scale / self.shape
        return gamma_kernel(self.shape, 1 / x, factor) + (
            log_product(1 / x, factor) - jnp.log(factor)
        )

    def _log_tail(self, x: Array, upper: bool) -> Array:
        return log_gamma_tail(self.shape, self.scale * (1 / x), not upper)

    def sample(self, key: Key, row: Row = None) -> Array:
        return _representable(self.scale / jax.random.gamma(key, self.shape, self.batch_shape()))

    def expected_value(self, row: Row = None) -> Array:
        return jnp.where(self.shape > 1, self.scale / (self.shape - 1), jnp.inf)

    def typical(self) -> Array:
        return self.scale / self.shape

    def start(self, data: Data, key: Key) -> Self:
        shape, scale = _gamma_start(1 / self.as_value(data), self.shape, self.scale)
        return self.fill_unset(shape=shape, scale=scale)


class Weibull(Positive):
    """The Weibull distribution, with survival function `exp(-(x / scale)^shape)`.

    Args:
        shape: Positive. The hazard rises if it exceeds 1, and falls if it is less.
        scale: Positive, in the units of the data.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    shape: Array = param(positive)
    scale: Array = param(positive)

    def _inner_point(self) -> Array:
        return jax.lax.stop_gradient(self.scale)

    def _log_density(self, x: Array) -> Array:
        z = log_product(x, 1 / self.scale)
        return jnp.log(self.shape / self.scale) + (self.shape - 1) * z - jnp.exp(self.shape * z)

    def _log_density_at_zero(self) -> Array:
        return power_at_zero(self.shape, -jnp.log(self.scale))

    def _log_tail(self, x: Array, upper: bool) -> Array:
        z = self.shape * log_product(x, 1 / self.scale)
        return -jnp.exp(z) if upper else log1mexp_of_log(z)

    def sample(self, key: Key, row: Row = None) -> Array:
        unit = jax.random.exponential(key, self.batch_shape())
        return _representable(self.scale * unit ** (1 / self.shape))

    def expected_value(self, row: Row = None) -> Array:
        return self.scale * jnp.exp(gammaln(1 + 1 / self.shape))

    def start(self, data: Data, key: Key) -> Self:
        logs = jnp.log(self.as_value(data))
        shape = math.pi / math.sqrt(6) / spread(logs - mean(logs))
        shape = given(self.shape, jnp.where(shape < jnp.inf, shape, 1))
        top = jnp.max(logs, 0)
        scale = jnp.exp(top + jnp.log(mean(jnp.exp(shape * (logs - top)))) / shape)
        return self.fill_unset(shape=shape, scale=scale)


def _representable(x: Array) -> Array:
    """A draw that underflows or overflows becomes the nearest number in the support."""
    limits = jnp.finfo(x.dtype)
    return jnp.clip(x, limits.tiny, limits.max)
