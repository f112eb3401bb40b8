"""Families on the whole real line, with a location and a scale."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxest._types import Data, Key, Row
from jaxest.core.constraints import positive
from jaxest.core.model import param
from jaxest.extend.special import (
    LOG_ROOT_TWO_PI,
    Point,
    Tails,
    piecewise,
    stirling_error_at_reciprocal,
)
from jaxest.models.families.base import Continuous, given, mean, quantiles, spread
from jaxest.models.families.draws import draw_unit_gamma
from jaxest.special import log1p_excess, log1p_ratio, log_ndtr, log_sigmoid


class LocationScale(Continuous):
    """A family in which `(x - loc) / scale` has a standard distribution."""

    def log_prob(self, row: Row) -> Array:
        self.require_parameters()
        x = self.as_value(row)
        return jnp.where(
            jnp.isinf(x), -jnp.inf, self._log_standard(self._standard(x)) - jnp.log(self.scale)
        )

    def sample(self, key: Key, row: Row = None) -> Array:
        return self._draw(key, self.batch_shape()) * self.scale + self.loc

    def expected_value(self, row: Row = None) -> Array:
        return jnp.broadcast_to(self.loc, self.batch_shape())

    def _standard(self, x: Array) -> Array:
        return (x - self.loc) / self.scale

    def _inner_point(self) -> Array:
        return jax.lax.stop_gradient(self.loc)

    def _log_tail(self, x: Array, upper: bool) -> Array:
        return self._log_standard_cdf(-self._standard(x) if upper else self._standard(x))

    def _log_standard(self, z: Array) -> Array:
        raise NotImplementedError

    def _log_standard_cdf(self, z: Array) -> Array:
        """The log distribution function of a symmetric family, which gives both its tails."""
        raise NotImplementedError

    def _draw(self, key: Key, shape: tuple[int, ...]) -> Array:
        raise NotImplementedError

    def _quartile_start(self, x: Array, quartiles: Array, upper_quartile: ArrayLike) -> Self:
        """Match the median and the quartiles, given the upper one of the standard form."""
        loc = given(self.loc, quartiles[1])
        width = (jnp.abs(quartiles[2] - loc) + jnp.abs(loc - quartiles[0])) / 2
        return self.fill_unset(
            loc=loc, scale=jnp.where(width > 0, width / upper_quartile, spread(x - loc))
        )


class Normal(LocationScale):
    """The normal distribution.

    Args:
        loc: The mean.
        scale: The standard deviation.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    loc: Array = param()
    scale: Array = param(positive)

    def log_prob(self, row: Row) -> Array:
        self.require_parameters()
        z = self._standard(self.as_value(row))
        return -z * z / 2 - (jnp.log(self.scale) + LOG_ROOT_TWO_PI)

    def from_normal(self, z: Array) -> Array:
        loc, scale = self.require_parameters()
        return loc + scale * z

    def _log_standard_cdf(self, z: Array) -> Array:
        return log_ndtr(z)

    def _draw(self, key: Key, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, shape)

    def start(self, data: Data, key: Key) -> Self:
        x = self.as_value(data)
        loc = given(self.loc, mean(x))
        return self.fill_unset(loc=loc, scale=spread(x - loc))

    def expected_stats(self, row: Row) -> tuple[Array, Array, Array]:
        gap = self.as_value(row) - self.loc
        return jnp.ones_like(gap), gap, gap**2

    def m_step(self, stats: tuple[Array, Array, Array]) -> Self:
        count, gaps, squares = stats
        shift = gaps / count
        variance = jnp.maximum(squares / count - shift**2, 0)
        return self.replace(loc=self.loc + shift, scale=jnp.sqrt(variance))


class Logistic(LocationScale):
    """The logistic distribution, with distribution function `sigmoid((x - loc) / scale)`.

    Args:
        loc: The mean.
        scale: Positive. The standard deviation is pi / sqrt(3) times it.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    loc: Array = param()
    scale: Array = param(positive)

    def _log_standard(self, z: Array) -> Array:
        return _log_logistic(z)

    def _log_standard_cdf(self, z: Array) -> Array:
        return log_sigmoid(z)

    def _draw(self, key: Key, shape: tuple[int, ...]) -> Array:
        return jax.random.logistic(key, shape)

    def start(self, data: Data, key: Key) -> Self:
        x = self.as_value(data)
        loc = given(self.loc, mean(x))
        return self.fill_unset(loc=loc, scale=mean(jnp.abs(x - loc)) / math.log(4))


@piecewise
def _log_logistic(z: Array) -> Array:
    toward = jnp.where(jnp.signbit(z), -z, z)
    return 2 * log_sigmoid(toward) - toward


class Cauchy(LocationScale):
    """The Cauchy distribution.

    Args:
        loc: The median.
        scale: The distance from the median to each quartile.
    """

    positional_fields: ClassVar[bool] = True
    loc: Array = param()
    scale: Array = param(positive)

    def _log_standard(self, z: Array) -> Array:
        return -jnp.log(math.pi * (1 + z * z))

    def _log_standard_cdf(self, z: Array) -> Array:
        negative = jnp.signbit(z)
        tail = jnp.arctan2(1, jnp.where(negative, -z, z)) / math.pi
        return jnp.where(negative, jnp.log(tail), jnp.log1p(-tail))

    def _draw(self, key: Key, shape: tuple[int, ...]) -> Array:
        return jax.random.cauchy(key, shape)

    def expected_value(self, row: Row = None) -> Array:
        """NaN, since the distribution has no mean."""
        return jnp.full(self.batch_shape(), jnp.nan)

    def start(self, data: Data, key: Key) -> Self:
        x = self.as_value(data)
        return self._quartile_start(x, quantiles(x, [0.25, 0.5, 0.75]), 1.0)


def _locate(z: Array, over_df: Array) -> Point:
    """The probability of lying within z of zero is I_x(1 / 2, df / 2)."""
    y = 1 / (1 + z * z * over_df)
    return Point(2.0, 2 * over_df, y / 2, z * z * y / 2, z * z * over_df * y, y)


_WITHIN = Tails(_locate)


class StudentT(LocationScale):
    """Student's t distribution, shifted and scaled.

    Args:
        df: The degrees of freedom, which are positive. Infinity gives the normal.
        loc: The median.
        scale: Positive. `(x - loc) / scale` has the standard t distribution.
    """

    positional_fields: ClassVar[bool] = True
    df: Array = param(positive)
    loc: Array = param()
    scale: Array = param(positive)

    def _log_standard(self, z: Array) -> Array:
        u, error = 1 / self.df, stirling_error_at_reciprocal
        constant = log1p_excess(u) / 2 + error(2 * u / (1 + u)) - error(2 * u) - LOG_ROOT_TWO_PI
        constant = jnp.where(self.df < 0, jnp.nan, constant)
        return constant - (1 + u) / 2 * (z * z * log1p_ratio(z * z * u))

    def _log_standard_cdf(self, z: Array) -> Array:
        # The nearer tail of |z| is |z| times this ratio, which is smooth through z = 0.
        log_ratio = self._log_standard(z) + _WITHIN.log_nearer(z, 1 / self.df) - math.log(2)
        inner = _WITHIN.locate(z, 1 / self.df).is_low
        central = jnp.log(0.5 + jnp.where(inner, z, 0) * jnp.exp(log_ratio))
        outer = jnp.where(inner, -1, jnp.log(jnp.abs(jnp.where(inner, 1, z))) + log_ratio)
        outer = jnp.where(jnp.signbit(z), outer, jnp.log1p(-jnp.exp(outer)))
        return jnp.where(inner, central, outer)

    def _draw(self, key: Key, shape: tuple[int, ...]) -> Array:
        first, second = jax.random.split(key)
        return jax.random.normal(first, shape) / jnp.sqrt(
            draw_unit_gamma(second, 2 / self.df, shape)
        )

    def expected_value(self, row: Row = None) -> Array:
        return jnp.where(self.df > 1, super().expected_value(), jnp.nan)

    def start(self, data: Data, key: Key) -> Self:
        x = self.as_value(data)
        points = quantiles(x, [0.025, 0.25, 0.5, 0.75, 0.975])
        # Curves in 1 / df, matched to how far these quantiles of the t exceed the normal's.
        excess = jnp.log((points[4] - points[0]) / (points[3] - points[1]) / 2.906)
        excess = jnp.where(jnp.isfinite(excess), jnp.maximum(excess, 0.05), 0.2)
        df = given(self.df, 1 / excess + 0.3 / (1 + excess / 10))
        quartile = 0.6745 * jnp.exp((0.38 + 0.025 / df) / df)
        return self._quartile_start(x, points[1:4], quartile).fill_unset(df=df)
