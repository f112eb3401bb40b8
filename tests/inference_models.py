"""Models for the tests of inference, written as a user would."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from scipy import stats
from user_models import Gaussian, PoissonRegression

import jaxest as jx

CUT = stats.chi2.ppf(0.95, 1) / 2


class Normal(Gaussian):
    def sample(self, key, row=None):
        return self.mean + jnp.sqrt(self.variance) * jax.random.normal(key)

    def expected_value(self, row=None):
        return self.mean


class Counts(PoissonRegression):
    def expected_value(self, row=None):
        return jnp.exp(self.b0 + self.b1 * row["x"])

    def sample(self, key, row=None):
        return {"y": jax.random.poisson(key, self.expected_value(row))}


class UnknownTrials(jx.Model):
    k: jax.Array = jx.param(jx.positive)
    p: jax.Array = jx.param(jx.unit_interval)

    def log_prob(self, x):
        ways = gammaln(self.k + 1) - gammaln(x + 1) - gammaln(self.k - x + 1)
        return ways + x * jnp.log(self.p) + (self.k - x) * jnp.log1p(-self.p)


class Autoregression(jx.Model):
    phi: jax.Array

    def log_likelihood(self, x):
        return -jnp.sum((x[1:] - self.phi * x[:-1]) ** 2) / 2

    def sample_data(self, key, design):
        step = lambda x, noise: (self.phi * x + noise, x)
        return jax.lax.scan(step, design[0], jax.random.normal(key, design.shape))[1]


class AutoregressionByStep(jx.Model):
    phi: jax.Array

    def log_likelihood_terms(self, x):
        return -((x[1:] - self.phi * x[:-1]) ** 2) / 2


def sample(size=30, mean=1.0, seed=0):
    return np.random.default_rng(seed).normal(mean, 2, size)


def fit_normal(x, **options):
    return jx.mle(Normal(mean=0.0, variance=1.0), x, **options)


def counts(size=30, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=size)
    return {"x": x, "y": rng.poisson(np.exp(1 + 0.5 * x + rng.normal(0, 0.4, size)))}


def fit_counts(data, **options):
    return jx.mle(Counts(b0=0.0, b1=0.0), data, **options)


def series(size=200, seed=0):
    x = np.random.default_rng(seed).normal(size=size)
    for t in range(1, size):
        x[t] += 0.5 * x[t - 1]
    return x


def mean_limits(x, level=0.95):
    """The likelihood-ratio interval for a normal mean, along the last axis."""
    reach = np.sqrt(x.var(-1) * np.expm1(stats.chi2.ppf(level, 1) / x.shape[-1]))
    return np.stack([x.mean(-1) - reach, x.mean(-1) + reach], -1)
