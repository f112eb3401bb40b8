"""Gaussian components: restricted covariances, and an E-step by matrix products."""

from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxest._types import Data, Key, Row, Stats
from jaxest.core.constraints import positive
from jaxest.core.model import Model, param
from jaxest.extend import cholesky_pair
from jaxest.extend.special import LOG_ROOT_TWO_PI
from jaxest.models.families.base import Multivariate
from jaxest.models.mixture.components import Stack


class DiagonalNormal(Multivariate):
    """Independent normal columns. `cov` holds their variances, or one for all if `spherical`."""

    accepts_missing: ClassVar[bool] = True
    support: ClassVar[str] = "a vector of finite numbers, with NaN for any that are missing"
    loc: Array = param()
    cov: Array = param(positive)
    spherical: bool = False

    def _gaps(self, row: Row) -> tuple[Array, Array]:
        x = self.as_vector(row, self.require_parameters()[0])
        seen = ~jnp.isnan(x)
        return jnp.where(seen, x - self.loc, 0), seen.astype(float)

    def log_prob(self, row: Row) -> Array:
        gaps, seen = self._gaps(row)
        return -jnp.sum(gaps**2 / (2 * self.cov) + seen * (jnp.log(self.cov) / 2 + LOG_ROOT_TWO_PI))

    def in_support(self, row: Row) -> Array:
        return ~jnp.isinf(self.as_value(row)).any(-1)

    def sample(self, key: Key, row: Row = None) -> Array:
        return self.loc + jnp.sqrt(self.cov) * jax.random.normal(key, self.loc.shape)

    def expected_value(self, row: Row = None) -> Array:
        return self.loc

    def start(self, data: Data, key: Key) -> Self:
        x = self.as_vectors(data)
        variances = jnp.nanvar(x, 0)
        return self.fill_unset(
            loc=jnp.nanmean(x, 0), cov=variances.mean() if self.spherical else variances
        )

    def expected_stats(self, row: Row) -> tuple[Array, Array, Array]:
        gaps, seen = self._gaps(row)
        return seen, gaps, gaps**2

    def m_step(self, stats: tuple[Array, Array, Array]) -> Self:
        counts, gaps, squares = stats
        shift = gaps / jnp.where(counts > 0, counts, 1)
        squares = jnp.maximum(squares - gaps * shift, 0)
        if self.spherical:
            counts, squares = counts.sum(), squares.sum()
        return self.replace(
            loc=self.loc + shift, cov=jnp.where(counts > 0, squares / counts, self.cov)
        )


class Normals(Stack):
    """Normal components of one variable, which may share their scale."""

    @property
    def closed(self) -> bool:
        return self.shared in ((), ("scale",))

    def pooled(self, values: Array, shares: Array) -> Array:
        if self.shared != ("scale",):
            return super().pooled(values, shares)
        return jnp.sqrt(super().pooled(values**2, shares))


class Gaussians(Stack):
    """Multivariate normal components, which may share their covariance."""

    @property
    def closed(self) -> bool:
        tied = self.shared == ("cov",) and not isinstance(self.family, DiagonalNormal)
        return tied or not self.shared

    def widths(self) -> Array:
        def width(model: Model) -> Array:
            variances = model.cov if isinstance(model, DiagonalNormal) else model.cov.diagonal()
            return jnp.sqrt(variances) * jnp.ones_like(model.loc)

        return self.map(width)

    def evaluate(self, rows: Data, lead: int = 1) -> tuple[Array, Callable[[Array], Stats]]:
        diagonal = isinstance(self.family, DiagonalNormal)
        if diagonal or self.family.incomplete or not isinstance(rows, jax.Array):
            return super().evaluate(rows, lead)
        loc, (roots, inverses) = self.map(lambda model: (model.loc, cholesky_pair(model.cov)))
        k, d = loc.shape
        centre = loc.mean(0, keepdims=True)
        x, loc = (self.family.as_vector(rows, loc).reshape(-1, d) - centre).T, loc - centre
        x = jnp.concatenate([x, jnp.ones_like(x[:1])])
        # The rows are whitened before they are squared. Expanding the square first would lose
        # twice as many digits, which for distant clusters is all of them.
        whiten = jnp.concatenate(
            [inverses.mT, -jnp.sum(loc[..., None] * inverses, 1)[..., None]], 2
        )
        z = (whiten.reshape(k * d, d + 1) @ x).reshape(k, d, -1)
        heights = jnp.sum(jnp.log(jnp.diagonal(inverses, 0, 1, 2)) - LOG_ROOT_TWO_PI, 1)

        def statistics(shares: Array) -> tuple[Array, Array, Array]:
            shares = shares.reshape(k, -1)
            sums = (z * shares[:, None]).reshape(k * d, -1) @ x.T
            sums = jnp.sum(roots[..., None] * sums.reshape(k, d, 1, d + 1), 1)
            gaps = sums[..., d]
            return shares.sum(1), gaps, sums[..., :d] - gaps[..., None] * loc[:, None]

        return (heights[:, None] - jnp.sum(z * z, 1) / 2).reshape(k, *rows.shape[:lead]), statistics
