"""Dependent rows: a GARCH(1, 1) model of one series, and of several of different lengths."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxest as jx


class Garch(jx.Model):
    omega: jax.Array = jx.param(jx.positive)
    alpha: jax.Array = jx.param(jx.unit_interval)
    beta: jax.Array = jx.param(jx.unit_interval)

    def log_likelihood_terms(self, returns):
        def step(variance, r):
            return self.omega + self.alpha * r**2 + self.beta * variance, variance

        variances = jax.lax.scan(step, jnp.var(returns), returns)[1]
        return jax.scipy.stats.norm.logpdf(returns, 0, jnp.sqrt(variances))


def simulated(n, rng):
    variance, returns = 1.0, rng.normal(size=n)
    for t in range(n):
        returns[t] *= np.sqrt(variance)
        variance = 0.2 + 0.25 * returns[t] ** 2 + 0.55 * variance
    return returns


rng = np.random.default_rng(0)
series = [simulated(n, rng) for n in (1500, 1000, 1500)]
print(jx.mle(Garch(), series[0]).summary(), end="\n\n")
print(jx.mle(Garch(), series, batched=True).summary())
