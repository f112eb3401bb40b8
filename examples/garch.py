"""A GARCH model of volatility.

The rows of a time series depend on each other, so the model takes its data whole. The same class
fits one series, or several of different lengths in one call.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxest as jx


class Garch(jx.Model):
    omega: jax.Array = jx.param(jx.positive)
    alpha: jax.Array = jx.param(jx.unit_interval)
    beta: jax.Array = jx.param(jx.unit_interval)

    def volatility(self, returns):
        def step(variance, r):
            return self.omega + self.alpha * r**2 + self.beta * variance, variance

        return jnp.sqrt(jax.lax.scan(step, jnp.var(returns), returns)[1])

    def log_likelihood_terms(self, returns):
        return jax.scipy.stats.norm.logpdf(returns, 0, self.volatility(returns))


def simulated(n, rng):
    variance, returns = 1.0, rng.normal(size=n)
    for t in range(n):
        returns[t] *= np.sqrt(variance)
        variance = 0.2 + 0.25 * returns[t] ** 2 + 0.55 * variance
    return returns


rng = np.random.default_rng(0)
series = [simulated(n, rng) for n in (1500, 1000, 1500)]
fit = jx.mle(Garch(), series[0])
print(fit.summary(), end="\n\n")
print(jx.mle(Garch(), series, batched=True).summary())

figure, panel = plt.subplots(figsize=(7, 3.4), layout="constrained")
band = 2 * fit.model.volatility(series[0])[:300]
panel.fill_between(range(300), -band, band, alpha=0.3, label="two fitted standard deviations")
panel.plot(series[0][:300], "k.", markersize=3, label="returns")
panel.set(xlabel="day", ylabel="return")
figure.legend(loc="outside lower center", ncols=2, frameon=False)
figure.savefig("garch.png")
