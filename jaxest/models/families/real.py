"""Families on the whole real line, with a location and a scale."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.constraints import positive
from jaxest.core.model import param
from jaxest.models.families.base import Continuous, given, mean, spread
from jaxest.numerics.special import log_ndtr
from jaxest.numerics.special.elementary import LOG_ROOT_TWO_PI


class LocationScale(Continuous):
    """A family in which `(x - loc) / scale` has a standard distribution."""

    def _standard(self, row: Any) -> Array:
        self._set_parameters()
        return (self._value(row) - self.loc) / self.scale

    def _inner_point(self) -> Array:
        return jax.lax.stop_gradient(self.loc)


class Normal(LocationScale):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    positional_fields: ClassVar[bool] = True
    loc: Array = param()
    scale: Array = param(positive)

    def log_prob(self, row: Any) -> Array:
        return -(self._standard(row) ** 2) / 2 - (jnp.log(self.scale) + LOG_ROOT_TWO_PI)

    def _log_tail(self, x: Array, upper: bool) -> Array:
        return log_ndtr(-self._standard(x) if upper else self._standard(x))

    def sample(self, key: Array, row: Any = None) -> Array:
        return jax.random.normal(key, self._shape()) * self.scale + self.loc

    def expected_value(self, row: Any = None) -> Array:
        return jnp.broadcast_to(self.loc, self._shape())

    def start(self, data: Any, key: Array) -> Self:
        x = self._value(data)
        loc = given(self.loc, mean(x))
        return self._fill(loc=loc, scale=spread(x - loc))

    def expected_stats(self, row: Any) -> tuple[Array, Array, Array]:
        gap = self._value(row) - self.loc
        return jnp.ones_like(gap), gap, gap**2

    def m_step(self, stats: tuple[Array, Array, Array]) -> Self:
        count, gaps, squares = stats
        shift = gaps / count
        variance = jnp.maximum(squares / count - shift**2, 0)
        return self.replace(loc=self.loc + shift, scale=jnp.sqrt(variance))
