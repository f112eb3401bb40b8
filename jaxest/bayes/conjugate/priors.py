"""Distributions that serve only as priors."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import multigammaln

from jaxest._types import Key, Row
from jaxest.core.constraints import cholesky, positive, positive_definite
from jaxest.core.model import Model, inner, param
from jaxest.models.families import InverseGamma, MultivariateNormal, Normal
from jaxest.optimize.linalg import cholesky_pair


def as_matrix(precision: Array, size: int) -> Array:
    """A number or a vector as the diagonal matrix that it stands for."""
    return precision if jnp.ndim(precision) == 2 else jnp.eye(size) * precision


def _log_root_determinant(upper: Array) -> Array:
    return jnp.sum(jnp.log(upper.diagonal()))


class Flat(Model):
    """The improper prior of constant density, on the parameter's natural scale."""

    def log_prob(self, row: Row) -> Array:
        return jnp.zeros(jnp.shape(row))


class OnVariance(Model):
    """A prior on the square of a scale: `{"scale": OnVariance(InverseGamma(2, 1))}`.

    In a joint prior, such as `NormalInverseGamma` for `("loc", "scale")`, the scale comes last.

    Args:
        variance: The distribution of the square.
    """

    positional_fields: ClassVar[bool] = True
    variance: Any = inner()

    def _with_last(self, change: Any, value: Any) -> Row:
        if isinstance(value, tuple):
            return (*value[:-1], change(value[-1]))
        if isinstance(self.variance, NormalInverseGamma):
            return jnp.asarray(value, float).at[..., -1].set(change(value[..., -1]))
        return change(value)

    def log_prob(self, row: Row) -> Array:
        joint = isinstance(row, tuple) or isinstance(self.variance, NormalInverseGamma)
        scale = row[-1] if isinstance(row, tuple) else row[..., -1] if joint else row
        density = self.variance.log_prob(self._with_last(jnp.square, row))
        return jnp.where(scale > 0, density + jnp.log(2 * scale), -jnp.inf)

    def sample(self, key: Key, row: Row = None) -> Row:
        return self._with_last(jnp.sqrt, self.variance.sample(key))

    def typical(self) -> Row:
        return self._with_last(jnp.sqrt, typical(self.variance))


class NormalInverseGamma(Model):
    """A mean or coefficients, and a variance v, in that order.

    v is `InverseGamma(shape, scale)`, and given v the first is normal about `loc` with the
    precision `precision / v`. For coefficients, `precision` is a number, a diagonal or a matrix.

    Args:
        loc: The centre of the mean: a number, or (p,) for coefficients.
        precision: A number, (p,) or (p, p).
        shape, scale: Those of the variance's distribution.
    """

    positional_fields: ClassVar[bool] = True
    loc: Array = param()
    precision: Array = param()
    shape: Array = param(positive)
    scale: Array = param(positive)

    def log_prob(self, row: Row) -> Array:
        mean, variance = row if isinstance(row, tuple) else (row[..., 0], row[..., 1])
        marginal = InverseGamma(self.shape, self.scale).log_prob(variance)
        if jnp.ndim(mean) == jnp.ndim(variance):
            return marginal + Normal(self.loc, jnp.sqrt(variance / self.precision)).log_prob(mean)
        upper = cholesky_pair(as_matrix(self.precision, mean.shape[-1]))[0]
        white = Normal(jnp.zeros(()), jnp.sqrt(variance)[..., None]).log_prob(
            (mean - self.loc) @ upper.T
        )
        return marginal + _log_root_determinant(upper) + jnp.sum(white, -1)

    def sample(self, key: Key, row: Row = None) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        variance = InverseGamma(self.shape, self.scale).sample(first)
        shape = jnp.broadcast_shapes(jnp.shape(self.loc), jnp.shape(self.precision)[:1])
        root = cholesky_pair(as_matrix(self.precision, int(np.prod(shape))))[1]
        noise = (root @ jax.random.normal(second, (len(root),))).reshape(shape)
        return self.loc + jnp.sqrt(variance) * noise, variance

    def typical(self) -> tuple[Array, Array]:
        return self.loc, self.scale / self.shape


class InverseWishart(Model):
    """A covariance matrix of order p, with the mean `scale / (df - p - 1)`.

    Args:
        df: The degrees of freedom, above p - 1.
        scale: A positive definite matrix, (p, p).
    """

    positional_fields: ClassVar[bool] = True
    df: Array = param(positive)
    scale: Array = param(positive_definite)

    def log_prob(self, row: Row) -> Array:
        size = self.scale.shape[-1]
        own = cholesky_pair(self.scale)[0]
        constant = self.df * (_log_root_determinant(own) - size / 2 * np.log(2))
        constant -= multigammaln(self.df / 2, size)

        def one(matrix: Array) -> Array:
            upper, whitener = cholesky_pair(matrix)
            power = (self.df + size + 1) * _log_root_determinant(upper)
            return constant - power - jnp.sum((own @ whitener) ** 2) / 2

        density = jnp.vectorize(one, signature="(n,n)->()")(row)
        return jnp.where(self.df > size - 1, density, jnp.nan)

    def sample(self, key: Key, row: Row = None) -> Array:
        # Bartlett's factor of a standard Wishart matrix.
        size, (first, second) = self.scale.shape[-1], jax.random.split(key)
        pivots = jnp.sqrt(jax.random.chisquare(first, self.df - np.arange(size)))
        factor = jnp.tril(jax.random.normal(second, (size, size)), -1) + jnp.diag(pivots)
        root = cholesky(self.scale) @ cholesky_pair(factor @ factor.T)[1]
        return root @ root.T

    def typical(self) -> Array:
        return self.scale / self.df


class NormalInverseWishart(Model):
    """A mean vector and a covariance, in that order.

    The covariance is `InverseWishart(df, scale)`, and given it the mean is normal about `loc`,
    as if it were known from `precision` observations.

    Args:
        loc: The centre of the mean, (p,).
        precision: A positive number.
        df, scale: Those of the covariance's distribution.
    """

    positional_fields: ClassVar[bool] = True
    loc: Array = param()
    precision: Array = param(positive)
    df: Array = param(positive)
    scale: Array = param(positive_definite)

    def log_prob(self, row: Row) -> Array:
        mean, cov = row
        conditional = MultivariateNormal(self.loc, cov / self.precision).log_prob(mean)
        return conditional + InverseWishart(self.df, self.scale).log_prob(cov)

    def sample(self, key: Key, row: Row = None) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        cov = InverseWishart(self.df, self.scale).sample(first)
        return MultivariateNormal(self.loc, cov / self.precision).sample(second), cov

    def typical(self) -> tuple[Array, Array]:
        return self.loc, self.scale / self.df


def typical(distribution: Any) -> Row:
    """A value at which the density is high. It exists where the mean does not."""
    own = isinstance(distribution, Model)
    return distribution.typical() if own else distribution.expected_value()
