"""The marginal distributions of the conjugate families, for a batch of posteriors.

Each has SciPy's `mean`, `std` and `ppf`. There is one for each name that a prior covers.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy  # its stats load slowly, and on first use
from scipy import special

from jaxest.bayes.conjugate.priors import (
    InverseWishart,
    NormalInverseGamma,
    NormalInverseWishart,
    OnVariance,
)
from jaxest.models.families import Beta, Dirichlet, Gamma, InverseGamma, MultivariateNormal, Normal


class _Student(NamedTuple):
    df: Any
    loc: Any
    scale: Any

    def mean(self) -> Any:
        return np.where(self.df > 1, self.loc, np.nan)

    def std(self) -> Any:
        return self.scale * np.sqrt(self.df / np.maximum(self.df - 2, 0))

    def ppf(self, p: Any) -> Any:
        return scipy.stats.t.ppf(p, self.df, self.loc, self.scale)


class _RootOfInverseGamma(NamedTuple):
    shape: Any
    scale: Any

    def mean(self) -> Any:
        return np.where(
            self.shape > 0.5, np.sqrt(self.scale) * special.poch(self.shape, -0.5), np.inf
        )

    def std(self) -> Any:
        square = self.scale / (self.shape - 1)
        variance = np.where(self.shape > 1e7, square / (4 * self.shape), square - self.mean() ** 2)
        return np.where(self.shape > 1, np.sqrt(variance), np.inf)

    def ppf(self, p: Any) -> Any:
        return np.sqrt(scipy.stats.invgamma.ppf(p, self.shape, scale=self.scale))


class _Covariance(NamedTuple):
    """The elements of an inverse Wishart matrix. Only the diagonal has known quantiles."""

    spare: Any  # the degrees of freedom beyond the order
    scale: Any

    def mean(self) -> Any:
        return np.where(self.spare > 1, self.scale / (self.spare - 1), np.nan)

    def std(self) -> Any:
        spare, diagonal = self.spare, _diagonal(self.scale)
        products = diagonal[:, :, None] * diagonal[:, None]
        variance = (spare + 1) * self.scale**2 + (spare - 1) * products
        return np.where(spare > 3, np.sqrt(variance / (spare * (spare - 3))) / (spare - 1), np.inf)

    def ppf(self, p: Any) -> Any:
        quantile = scipy.stats.invgamma.ppf(p, (self.spare + 1) / 2, scale=self.scale / 2)
        return np.where(np.eye(self.scale.shape[-1]), quantile, np.nan)


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


@functools.singledispatch
def marginals(family: Any) -> list[Any] | None:
    """None for a family that is not known here. Its summaries then come from its density."""
    return None


marginals.register(Beta, lambda f: [scipy.stats.beta(f.a, f.b)])
marginals.register(Gamma, lambda f: [scipy.stats.gamma(f.shape, scale=1 / f.rate)])
marginals.register(Normal, lambda f: [scipy.stats.norm(f.loc, f.scale)])
marginals.register(
    MultivariateNormal, lambda f: [scipy.stats.norm(f.loc, np.sqrt(_diagonal(f.cov)))]
)


@marginals.register
def _dirichlet(family: Dirichlet) -> list[Any]:
    own = family.concentration
    return [scipy.stats.beta(own, own.sum(-1, keepdims=True) - own)]


@marginals.register
def _on_variance(family: OnVariance) -> list[Any] | None:
    inner = family.variance
    if not isinstance(inner, (InverseGamma, NormalInverseGamma)):
        return None
    scale = _RootOfInverseGamma(inner.shape, inner.scale)
    if isinstance(inner, InverseGamma):
        return [scale]
    df, variance = 2 * inner.shape, inner.scale / inner.shape
    if inner.loc.ndim == 1:
        return [_Student(df, inner.loc, np.sqrt(variance / inner.precision)), scale]
    variances = variance[:, None] * _diagonal(np.linalg.inv(inner.precision))
    return [_Student(df[:, None], inner.loc, np.sqrt(variances)), scale]


@marginals.register(InverseWishart)
@marginals.register(NormalInverseWishart)
def _wishart(family: Any) -> list[Any]:
    spare = family.df[:, None] - family.scale.shape[-1]
    cov = _Covariance(spare[..., None], family.scale)
    if isinstance(family, InverseWishart):
        return [cov]
    variances = _diagonal(family.scale) / (family.precision[:, None] * (spare + 1))
    return [_Student(spare + 1, family.loc, np.sqrt(variances)), cov]
