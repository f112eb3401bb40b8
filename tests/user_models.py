"""Models written as a user would, shared by the engine's tests so that they compile once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import gammaln

import jaxest as jx


class Gaussian(jx.Model):
    mean: jax.Array = jx.param()
    variance: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        return -(jnp.log(2 * jnp.pi * self.variance) + (x - self.mean) ** 2 / self.variance) / 2


class Lifetime(jx.Model):
    shape: jax.Array = jx.param(jx.positive)
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        z = jnp.log(row["time"] / self.scale)
        hazard = jnp.log(self.shape / self.scale) + (self.shape - 1) * z
        return row["event"] * hazard - jnp.exp(self.shape * z)


class Logistic(jx.Model):
    beta: jax.Array

    def log_prob(self, row):
        eta = row["x"] @ self.beta
        return row["y"] * eta - jnp.logaddexp(0, eta)

    def in_support(self, row):
        return (row["y"] == 0) | (row["y"] == 1)


class PoissonRegression(jx.Model):
    b0: jax.Array
    b1: jax.Array

    def log_prob(self, row):
        eta = self.b0 + self.b1 * row["x"]
        return row["y"] * eta - jnp.exp(eta) - gammaln(row["y"] + 1)


class Garch(jx.Model):
    omega: jax.Array = jx.param(jx.positive)
    alpha: jax.Array = jx.param(jx.unit_interval)
    beta: jax.Array = jx.param(jx.unit_interval)

    def log_likelihood(self, returns):
        def step(variance, r):
            return self.omega + self.alpha * r**2 + self.beta * variance, variance

        variances = jax.lax.scan(step, jnp.var(returns), returns)[1]
        return stats.norm.logpdf(returns, 0, jnp.sqrt(variances)).sum()


def lifetimes(shape, seed=0):
    rng = np.random.default_rng(seed)
    time, limit = 2 * rng.weibull(1.5, shape), rng.exponential(5, shape)
    return {"time": np.minimum(time, limit), "event": 1.0 * (time < limit)}


def design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def assert_same_fit(one, other, rtol=1e-7):
    assert one.status == other.status
    np.testing.assert_allclose(one.loglik, other.loglik, rtol)
    for name in one.params:
        np.testing.assert_allclose(one.params[name], other.params[name], rtol, err_msg=name)
        np.testing.assert_allclose(one.se[name], other.se[name], max(rtol, 2e-6), err_msg=name)
