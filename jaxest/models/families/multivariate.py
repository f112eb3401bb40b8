"""The multivariate normal distribution, in which NaN marks a value that is missing at random."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._types import Data, Key, Row
from jaxest.core.constraints import positive_definite
from jaxest.core.model import param
from jaxest.extend import cholesky, cholesky_pair, is_array, is_tracer, read
from jaxest.extend.special import LOG_ROOT_TWO_PI
from jaxest.models.families.base import Multivariate, given


def _whitener(cov: Array) -> Array:
    """The upper triangular W with inv(cov) = W W', for each matrix."""
    return jnp.vectorize(lambda m: cholesky_pair(m)[1], signature="(n,n)->(n,n)")(cov)


def _times(vector: Array, matrix: Array) -> Array:
    return jnp.einsum("...i,...ij->...j", vector, matrix)


def _outer(a: Array, b: Array) -> Array:
    return a[..., :, None] * b[..., None, :]


def _has_nan(x: Any) -> bool:
    return is_array(x) and not is_tracer(x) and x.size > 0 and bool(np.isnan(np.asarray(x).min()))


class MultivariateNormal(Multivariate):
    """The normal distribution of vectors of length d.

    Args:
        loc: The mean, (d,).
        cov: The covariance matrix, (d, d).
        incomplete: Whether a row may have NaN, and then adds the density of its other entries.
            That costs a factorisation for each row, so a fit turns it on only if the data need it.
    """

    positional_fields: ClassVar[bool] = True
    accepts_missing: ClassVar[bool] = True
    support: ClassVar[str] = "a vector of finite numbers, with NaN for any that are missing"
    loc: Array = param()
    cov: Array = param(positive_definite)
    incomplete: bool = False

    def prepare_data(self, data: Data) -> tuple[Self, Data]:
        model, data = super().prepare_data(data)
        if not self.incomplete and any(is_tracer(x) or _has_nan(x) for x in read(data).leaves):
            return model.replace(incomplete=True), data
        return model, data

    def pool_structure(self, versions: Sequence[Self]) -> Self:
        return (
            super().pool_structure(versions).replace(incomplete=any(x.incomplete for x in versions))
        )

    def _observed(self, row: Row) -> tuple[Array, Array | None, Array]:
        """The deviations, which are seen (None for all), and the whitener of those seen."""
        loc, cov = self.require_parameters()
        x = self.as_vector(row, cov)
        if not (self.incomplete or _has_nan(x)):
            return x - loc, None, _whitener(cov)
        seen = ~jnp.isnan(x)
        # A missing entry becomes a standard normal that is independent of the rest, and is zero.
        marginal = jnp.where(_outer(seen, seen), cov, jnp.eye(x.shape[-1]))
        return jnp.where(seen, x - loc, 0), seen, _whitener(marginal)

    def log_prob(self, row: Row) -> Array:
        gap, seen, whitener = self._observed(row)
        size = gap.shape[-1] if seen is None else jnp.sum(seen, -1)
        log_scale = jnp.sum(jnp.log(jnp.diagonal(whitener, axis1=-2, axis2=-1)), -1)
        return log_scale - size * LOG_ROOT_TWO_PI - jnp.sum(_times(gap, whitener) ** 2, -1) / 2

    def from_normal(self, z: Array) -> Array:
        loc, cov = self.require_parameters()
        # A correlation that has rounded to one must still have a factor.
        cov = cov * (1 + 8 * jnp.finfo(z.dtype).eps * np.eye(cov.shape[-1]))
        return loc + _times(z, cholesky(cov).mT)

    def in_support(self, row: Row) -> Array:
        return ~jnp.isinf(self.as_value(row)).any(-1)

    def sample(self, key: Key, row: Row = None) -> Array:
        noise = jax.random.normal(key, self.expected_value().shape)
        return self.loc + _times(noise, cholesky(self.cov).mT)

    def expected_value(self, row: Row = None) -> Array:
        loc, cov = self.require_parameters()
        return jnp.broadcast_to(loc, jnp.broadcast_shapes(jnp.shape(loc), cov.shape[:-1]))

    def start(self, data: Data, key: Key) -> Self:
        x = self.as_vectors(data)
        seen = ~jnp.isnan(x)
        counts = jnp.maximum(jnp.sum(seen, 0), 1)
        loc = given(self.loc, jnp.sum(jnp.where(seen, x, 0), 0) / counts)
        gaps = jnp.where(seen, x - loc, 0) / jnp.sqrt(counts)
        cov = jnp.einsum("n...i,n...j->...ij", gaps, gaps)
        variances = jnp.diagonal(cov, axis1=-2, axis2=-1)
        diagonal = jnp.eye(x.shape[-1]) * jnp.where(variances > 0, variances, 1)[..., None]
        pivots = jnp.diagonal(cholesky(cov), axis1=-2, axis2=-1) ** 2
        regular = (pivots > 100 * jnp.finfo(x.dtype).eps * variances).all()
        return self.fill_unset(loc=loc, cov=jnp.where(regular, cov, diagonal))

    def expected_stats(self, row: Row) -> tuple[Array, Array, Array]:
        gap, seen, whitener = self._observed(row)
        if seen is None:
            return jnp.ones(gap.shape[:-1]), gap, _outer(gap, gap)
        loadings = jnp.where(seen[..., None, :], self.cov, 0) @ whitener
        filled = jnp.where(seen, gap, _times(_times(gap, whitener), loadings.mT))
        uncertain = jnp.where(_outer(~seen, ~seen), self.cov - loadings @ loadings.mT, 0)
        return jnp.ones(gap.shape[:-1]), filled, _outer(filled, filled) + uncertain

    def m_step(self, stats: tuple[Array, Array, Array]) -> Self:
        count, gaps, squares = stats
        shift = gaps / count[..., None]
        cov = squares / count[..., None, None] - _outer(shift, shift)
        return self.replace(loc=self.loc + shift, cov=(cov + cov.mT) / 2)
