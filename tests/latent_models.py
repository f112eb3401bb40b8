"""Models written with a latent variable and no EM step, and data for them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlog1py, xlogy
from jax.scipy.stats import norm

import jaxest as jx


def poisson(k, mean):
    return k * jnp.log(mean) - mean - gammaln(k + 1)


def log_choose(n, k):
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


class BetaMixture(jx.Model):
    pi: jax.Array = jx.param(jx.unit_interval)
    a: jax.Array = jx.param(jx.positive)
    b: jax.Array = jx.param(jx.positive)

    def latent(self, x):
        return 2

    def complete_log_prob(self, x, z):
        first = jnp.log((1 - self.pi) * self.a) + (self.a - 1) * jnp.log(x)
        second = jnp.log(self.pi * self.b) + (self.b - 1) * jnp.log1p(-x)
        return jnp.where(z == 0, first, second)


class CensoredExponential(jx.Model):
    rate: jax.Array = jx.param(jx.positive)

    def latent(self, row):
        return jx.Continuous(row["time"], jnp.where(row["seen"], row["time"], jnp.inf))

    def complete_log_prob(self, row, z):
        return jnp.log(self.rate) - self.rate * z


class PoissonRates(jx.Model):
    beta: jax.Array = jx.param(jx.positive)
    tau: jax.Array = jx.param(jx.positive)
    accepts_missing = True

    def latent(self, row):
        return jx.Count(observed=row["x"])

    def complete_log_prob(self, row, x):
        tau = self.tau[row["index"]]
        return poisson(x, tau) + poisson(row["y"], self.beta * tau)


class Occupancy(jx.Model):
    psi: jax.Array = jx.param(jx.unit_interval)
    p: jax.Array = jx.param(jx.unit_interval)

    def latent(self, visits):
        return jx.Finite(2, allowed=[visits.sum() == 0, True])

    def complete_log_prob(self, visits, z):
        seen = xlogy(visits, z * self.p) + xlog1py(1 - visits, -z * self.p)
        return jnp.log(jnp.where(z, self.psi, 1 - self.psi)) + seen.sum()

    def sample(self, key, row=None):
        first, second = jax.random.split(key)
        present = jax.random.bernoulli(first, self.psi)
        return jax.random.bernoulli(second, present * self.p, (4,)).astype(float)


class Linkage(jx.Model):
    theta: jax.Array = jx.param(jx.unit_interval)

    def latent(self, counts):
        return jx.Count(upper=counts[0])

    def complete_log_prob(self, counts, z):
        cells = jnp.array([counts[0] - z, z, counts[1], counts[2], counts[3]])
        t = self.theta
        probs = jnp.array([2, t, 1 - t, 1 - t, t]) / 4
        return gammaln(cells.sum() + 1) + jnp.sum(cells * jnp.log(probs) - gammaln(cells + 1))


class RandomIntercept(jx.Model):
    intercept: jax.Array
    slope: jax.Array
    sd_subject: jax.Array = jx.param(jx.positive)
    sd_residual: jax.Array = jx.param(jx.positive)

    def latent(self, subject):
        return jx.Continuous()

    def complete_log_prob(self, subject, u):
        mean = self.intercept + self.slope * subject["x"] + u
        given = norm.logpdf(subject["y"], mean, self.sd_residual).sum()
        return given + norm.logpdf(u, 0, self.sd_subject)


def sites(n=200, seed=0):
    rng = np.random.default_rng(seed)
    return ((rng.random((n, 1)) < 0.6) & (rng.random((n, 4)) < 0.3)).astype(float)
