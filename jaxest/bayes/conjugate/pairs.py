"""The built-in conjugate pairs. Each returns the posterior and the prior's weight in its mean."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.bayes.conjugate.priors import (
    InverseWishart,
    NormalInverseGamma,
    NormalInverseWishart,
    as_matrix,
)
from jaxest.bayes.conjugate.rules import conjugate
from jaxest.models.censoring.censored import Censored
from jaxest.models.families import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Dirichlet,
    Exponential,
    Gamma,
    InverseGamma,
    MultivariateNormal,
    Normal,
    Poisson,
)
from jaxest.models.regression.links import LINKS
from jaxest.models.regression.model import Regression
from jaxest.optimize.linalg import cholesky_pair

Total = Callable[[Callable[[Any], Any]], Any]


def _value(row: Any) -> Array:
    return jnp.asarray(jax.tree.leaves(row)[0], float)


def _share(before: Array, after: Array) -> Array:
    """The prior's weight, which is undefined if the prior has no mean."""
    return jnp.where(before > 0, before / after, jnp.nan)


@conjugate(Bernoulli, "p", Beta)
@conjugate(Binomial, "p", Beta)
def _beta(model: Any, prior: Beta, total: Total) -> tuple[Beta, Array]:
    successes, failures = total(model.expected_stats)
    posterior = Beta(prior.a + successes, prior.b + failures)
    return posterior, (prior.a + prior.b) / (posterior.a + posterior.b)


@conjugate(Categorical, "probs", Dirichlet)
def _dirichlet(model: Any, prior: Dirichlet, total: Total) -> tuple[Dirichlet, Array]:
    counts = total(model.expected_stats)
    after = prior.concentration + counts
    return Dirichlet(after), 1 - jnp.sum(counts) / jnp.sum(after)


def _gamma(prior: Gamma, events: Array, exposure: Array) -> tuple[Gamma, Array]:
    return Gamma(prior.shape + events, prior.rate + exposure), prior.rate / (prior.rate + exposure)


@conjugate(Poisson, "rate", Gamma)
def _poisson(model: Any, prior: Gamma, total: Total) -> tuple[Gamma, Array]:
    return _gamma(prior, *total(lambda row: (_value(row), 1.0)))


@conjugate(Exponential, "rate", Gamma)
@conjugate(Gamma, "rate", Gamma)
def _waiting(model: Any, prior: Gamma, total: Total) -> tuple[Gamma, Array]:
    return _gamma(prior, *total(lambda row: (getattr(model, "shape", 1.0), _value(row))))


@conjugate(Censored, "rate", Gamma, when=lambda model: type(model.family) is Exponential)
def _censored(model: Censored, prior: Gamma, total: Total) -> tuple[Gamma, Array]:
    """A row adds `events * log(rate) - exposure * rate`, however the data spell its censoring.

    At a huge rate the two derivatives give these without cancelling. Left or interval censoring
    has another form, which the check of every update detects.
    """
    rate = 2.0 ** (jnp.finfo(float).nmant + 8)

    def stats(row: Any) -> tuple[Array, Array]:
        slope = jax.grad(lambda r: model.replace(family=Exponential(r)).log_prob(row).sum())
        first, second = jax.jvp(slope, (rate,), (rate,))
        return -second * rate, -second - first

    return _gamma(prior, *total(stats))


def _linear(model: Regression) -> bool:
    links = [(predictor.name, predictor.link) for predictor in model.predictors]
    return type(model.family) is Normal and links == [("loc", LINKS["identity"])]


def _observation(model: Any, row: Any) -> tuple[Array, Array]:
    """A normal model's row as covariates and a response."""
    if type(model) is Normal:
        return jnp.ones(1), _value(row).reshape(())
    (predictor,) = model.predictors
    return predictor.covariates(row), _value(model.read(row)).reshape(()) - predictor.shift(row)


def _least_squares(
    model: Any, loc: Array, precision: Array, total: Total
) -> tuple[Array, Array, Array, Array]:
    """The posterior's coefficients and precision, its inverse, and the prior's weights.

    Precisions are in units of one observation's.
    """

    def sums(row: Any, about: Array) -> tuple[Array, Array]:
        x, y = _observation(model, row)
        return jnp.outer(x, x), x * (y - x @ about)

    after = precision + total(lambda row: sums(row, loc)[0])
    root = cholesky_pair(after)[1]
    inverse, mean = root @ root.T, loc
    slope = lambda about: total(lambda row: sums(row, about)[1]) - precision @ (about - loc)
    for _ in range(2):  # the second pass regains what the normal equations lose
        mean = mean + root @ (root.T @ slope(mean))
    return mean, after, inverse, jnp.sum(inverse * precision, 1)


def _size(model: Any) -> int:
    return 1 if type(model) is Normal else model.coef["loc"].shape[-1]


def _squares(model: Any, coefficients: Array, total: Total) -> tuple[Array, Array]:
    """The number of rows and the sum of their squared residuals."""
    residual = lambda x, y: y - x @ jnp.ravel(coefficients)
    return total(lambda row: (1.0, residual(*_observation(model, row)) ** 2))


@conjugate(Normal, "loc", Normal)
def _normal(model: Any, prior: Normal, total: Total) -> tuple[Normal, Array]:
    precision = jnp.reshape((model.scale / prior.scale) ** 2, (1, 1))
    mean, _, inverse, weight = _least_squares(model, jnp.ravel(prior.loc), precision, total)
    return Normal(mean[0], model.scale * jnp.sqrt(inverse[0, 0])), weight[0]


@conjugate(Regression, "loc", Normal, when=_linear)
@conjugate(Regression, "loc", MultivariateNormal, when=_linear)
def _coefficients(model: Regression, prior: Any, total: Total) -> tuple[Any, Array]:
    size, variance = _size(model), model.family.scale**2
    root = cholesky_pair(as_matrix(prior.scale**2, size) if type(prior) is Normal else prior.cov)[1]
    loc = jnp.broadcast_to(prior.loc, (size,))
    mean, _, inverse, weights = _least_squares(model, loc, variance * root @ root.T, total)
    return MultivariateNormal(mean, variance * inverse), weights


@conjugate(Normal, "scale", InverseGamma, on_variance=True)
def _variance(model: Any, prior: InverseGamma, total: Total) -> tuple[InverseGamma, Array]:
    count, squares = _squares(model, model.loc, total)
    posterior = InverseGamma(prior.shape + count / 2, prior.scale + squares / 2)
    return posterior, _share(prior.shape - 1, posterior.shape - 1)


@conjugate(Normal, ("loc", "scale"), NormalInverseGamma, on_variance=True)
@conjugate(Regression, ("loc", "scale"), NormalInverseGamma, on_variance=True, when=_linear)
def _normal_inverse_gamma(model: Any, prior: NormalInverseGamma, total: Total) -> tuple[Any, Any]:
    size = _size(model)
    loc, precision = jnp.broadcast_to(prior.loc, (size,)), as_matrix(prior.precision, size)
    mean, after, _, weights = _least_squares(model, loc, precision, total)
    count, squares = _squares(model, mean, total)
    squares += (mean - loc) @ precision @ (mean - loc)
    if type(model) is Normal:
        mean, after, weights = mean[0], after[0, 0], weights[0]
    posterior = NormalInverseGamma(mean, after, prior.shape + count / 2, prior.scale + squares / 2)
    return posterior, (weights, _share(prior.shape - 1, posterior.shape - 1))


def _complete(model: MultivariateNormal) -> bool:
    return not model.incomplete


def _scatter(about: Array, total: Total) -> Array:
    return total(lambda row: jnp.outer(_value(row) - about, _value(row) - about))


@conjugate(MultivariateNormal, "loc", MultivariateNormal, when=_complete)
def _mean_vector(model: Any, prior: MultivariateNormal, total: Total) -> tuple[Any, Array]:
    count, gaps = total(lambda row: (1.0, _value(row) - prior.loc))
    root = cholesky_pair(prior.cov + model.cov / count)[1]
    gain = prior.cov @ root @ root.T
    cov = gain @ model.cov / count
    return MultivariateNormal(
        prior.loc + gain @ gaps / count, (cov + cov.T) / 2
    ), 1 - gain.diagonal()


@conjugate(MultivariateNormal, "cov", InverseWishart, when=_complete)
def _covariance(model: Any, prior: InverseWishart, total: Total) -> tuple[InverseWishart, Array]:
    df, order = prior.df + total(lambda row: 1.0), len(prior.scale)
    posterior = InverseWishart(df, prior.scale + _scatter(model.loc, total))
    return posterior, _share(prior.df - order - 1, df - order - 1)


@conjugate(MultivariateNormal, ("loc", "cov"), NormalInverseWishart, when=_complete)
def _normal_inverse_wishart(model: Any, prior: NormalInverseWishart, total: Total) -> tuple:
    count, gaps = total(lambda row: (1.0, _value(row) - prior.loc))
    precision, df, order = prior.precision + count, prior.df + count, len(prior.scale)
    shift = gaps / precision
    loc = prior.loc + shift
    scale = prior.scale + _scatter(loc, total) + prior.precision * jnp.outer(shift, shift)
    weights = prior.precision / precision, _share(prior.df - order - 1, df - order - 1)
    return NormalInverseWishart(loc, precision, df, scale), weights
