"""Families of extreme values, and the uniform, whose estimates are extremes."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from scipy.special import zeta

from jaxest._types import Data, Key, Numeric, Row
from jaxest.core.constraints import Constraint, positive
from jaxest.core.model import param
from jaxest.extend import Between
from jaxest.extend.special import horner, with_ends
from jaxest.models.families.base import Continuous, given, mean, quantiles, spread
from jaxest.models.families.real import LocationScale
from jaxest.special import expm1_ratio, log1mexp_of_log, log1p_ratio


def _gumbel_density(z: Array) -> Array:
    return -z - jnp.exp(-z)


def _gumbel_tail(z: Array, upper: bool) -> Array:
    return log1mexp_of_log(-z) if upper else -jnp.exp(-z)


class Gumbel(LocationScale):
    """The Gumbel distribution of maxima, with distribution function `exp(-exp(-z))`.

    Args:
        loc: The mode.
        scale: Positive; z is `(x - loc) / scale`.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    loc: Array = param()
    scale: Array = param(positive)

    def _log_standard(self, z: Array) -> Array:
        return _gumbel_density(z)

    def _log_tail(self, x: Array, upper: bool) -> Array:
        return _gumbel_tail(self._standard(x), upper)

    def _draw(self, key: Key, shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, shape)

    def expected_value(self, row: Row = None) -> Array:
        return self.loc + np.euler_gamma * self.scale

    def start(self, data: Data, key: Key) -> Self:
        x = self.as_value(data)
        centre = given(self.loc, mean(x))
        scale, least = given(self.scale, spread(x - centre) * math.sqrt(6) / math.pi), jnp.min(x, 0)
        return self.fill_unset(
            loc=least - scale * jnp.log(mean(jnp.exp((least - x) / scale))), scale=scale
        )


class GEV(LocationScale):
    """The generalised extreme value distribution, `exp(-(1 + shape * z)^(-1 / shape))`.

    Args:
        loc: The location.
        scale: Positive; z is `(x - loc) / scale`.
        shape: A negative one bounds the upper tail, and zero is Gumbel. It is minus SciPy's `c`.
    """

    positional_fields: ClassVar[bool] = True
    loc: Array = param()
    scale: Array = param(positive)
    shape: Array = param()

    def _reduced(self, z: Array) -> tuple[Array, Array]:
        """The Gumbel variable that matches z, and whether z is beyond the end of the support."""
        beyond = self.shape * z <= -1
        z = jnp.where(beyond, 0, z)
        return z * log1p_ratio(self.shape * z), beyond

    def _log_standard(self, z: Array) -> Array:
        reduced, beyond = self._reduced(z)
        return jnp.where(beyond, -jnp.inf, _gumbel_density(reduced) - self.shape * reduced)

    def _log_tail(self, x: Array, upper: bool) -> Array:
        z = self._standard(x)
        (reduced, beyond), left = self._reduced(z), jnp.signbit(z)
        return with_ends(_gumbel_tail(reduced, upper), beyond & left, beyond & ~left, upper)

    def _draw(self, key: Key, shape: tuple[int, ...]) -> Array:
        return _unreduced(jax.random.gumbel(key, shape), self.shape)

    def expected_value(self, row: Row = None) -> Array:
        near, finite = jnp.abs(self.shape) < 0.01, self.shape < 1
        far = jnp.where(near | ~finite, 0.5, self.shape)
        series = horner([np.euler_gamma, *(zeta(k) / k for k in range(2, 10))], self.shape)
        reduced = jnp.where(near, series, gammaln(1 - far) / far)
        return jnp.where(finite, self.loc + self.scale * _unreduced(reduced, self.shape), jnp.inf)

    def start(self, data: Data, key: Key) -> Self:
        # Between quantiles that are evenly spaced for the Gumbel, the gaps grow geometrically.
        x, reduced = self.as_value(data), np.array([-0.75, 0.5, 1.75])
        least, low, middle, high, most = quantiles(x, [0, *np.exp(-np.exp(-reduced)), 1])
        shape = jnp.log((high - middle) / (middle - low)) / 1.25
        shape = given(self.shape, jnp.where(jnp.isfinite(shape), jnp.maximum(shape, -0.5), 0))
        width = jnp.where(high > low, high - low, most - least)
        scale = given(self.scale, width / (_unreduced(1.75, shape) - _unreduced(-0.75, shape)))
        loc = given(self.loc, middle - scale * _unreduced(0.5, shape))

        # Move one parameter so that no row is near the end of the support, or deep in the
        # left tail, where the log density falls exponentially.
        reach = jnp.maximum(shape * (loc - least), shape * (loc - most)) / scale
        excess = jnp.maximum(reach / 0.85, 1)
        if self.shape is None:
            shape = shape / excess
        elif self.scale is None:
            scale = scale * excess
        else:
            loc = loc + (jnp.where(shape > 0, least, most) - loc) * (1 - 1 / excess)
        scale = jnp.maximum(scale, (least - loc) / _unreduced(-3.0, shape))
        return self.fill_unset(loc=loc, scale=scale, shape=shape)


def _unreduced(reduced: Numeric, shape: Array) -> Array:
    """The standard GEV variable that matches a Gumbel one."""
    return reduced * expm1_ratio(shape * reduced)


class Uniform(Continuous):
    """The uniform distribution on a closed interval.

    Args:
        low: The lower end.
        high: The upper end.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    low: Array = param()
    high: Array = param()

    def log_prob(self, row: Row) -> Array:
        (low, high), x = self.require_parameters(), self.as_value(row)
        inside = jnp.where(jnp.isnan(x), x, -jnp.log(high - low))
        return jnp.where((x < low) | (x > high), -jnp.inf, inside)

    def support_constraint(self) -> Constraint:
        return Between(self.low, self.high)

    def _log_tail(self, x: Array, upper: bool) -> Array:
        below, above = x <= self.low, x >= self.high
        x = jnp.where(below | above, (self.low + self.high) / 2, x)
        share, rest = (self.high - x, x - self.low) if upper else (x - self.low, self.high - x)
        return with_ends(-jnp.log1p(rest / share), below, above, upper)

    def sample(self, key: Key, row: Row = None) -> Array:
        return jax.random.uniform(key, self.batch_shape(), minval=self.low, maxval=self.high)

    def expected_value(self, row: Row = None) -> Array:
        return (self.low + self.high) / 2

    def start(self, data: Data, key: Key) -> Self:
        x = self.as_value(data)
        low, high = given(self.low, jnp.min(x, 0)), given(self.high, jnp.max(x, 0))
        # The margin covers the rows that a start is not shown, and keeps it off the edge.
        margin = jnp.where(high > low, (high - low) * 20 / (len(x) + 20), jnp.abs(high) + 1)
        return self.fill_unset(low=low - margin, high=high + margin)
