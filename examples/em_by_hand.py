"""EM with your own steps.

Three classical uses of EM each have their E-step and M-step written out: censored waiting times,
Poisson counts with a missing value, and a mixture of beta distributions. jaxest adds the standard
errors, the restarts and the verdict.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.stats import poisson

import jaxest as jx

rng = np.random.default_rng(0)


class Waiting(jx.Model):
    """Exponential times. A censored one is expected to last another 1 / rate."""

    rate: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        return row["seen"] * jnp.log(self.rate) - self.rate * row["time"]

    def expected_stats(self, row):
        return 1.0, row["time"] + (1 - row["seen"]) / self.rate

    def m_step(self, stats):
        return Waiting(rate=stats[0] / stats[1])


time = np.minimum(rng.exponential(2.0, 60), 2.5)
seen = time < 2.5
print(jx.em(Waiting(rate=1), {"time": time, "seen": seen}).summary())
rate = seen.sum() / time.sum()
print(f"In closed form: {rate:.6g}, with standard error {rate / seen.sum() ** 0.5:.6g}.\n")


class Rates(jx.Model):
    """x ~ Poisson(tau) and y ~ Poisson(beta * tau), with a tau for each row and some x missing."""

    beta: jax.Array = jx.param(jx.positive)
    tau: jax.Array = jx.param(jx.positive)
    accepts_missing = True

    def log_likelihood(self, data):
        of_x = jnp.where(
            jnp.isnan(data["x"]), 0, poisson.logpmf(jnp.nan_to_num(data["x"]), self.tau)
        )
        return jnp.sum(of_x + poisson.logpmf(data["y"], self.beta * self.tau))

    def e_step(self, data):
        return jnp.where(jnp.isnan(data["x"]), self.tau, data["x"]), data["y"]

    def m_step(self, stats):
        x, y = stats
        return Rates(beta=y.sum() / x.sum(), tau=(x + y) / (y.sum() / x.sum() + 1))


x, y = np.array([np.nan, 4, 9, 3, 7]), np.array([5, 9, 14, 8, 12])
fit = jx.em(Rates(beta=1, tau=np.ones(5)), {"x": x, "y": y}, accelerate=False)
print(fit.summary())
print(f"In closed form: beta {y[1:].sum() / x[1:].sum():.6g}.")
print("No step lowers the log-likelihood:", np.round(fit.trace[:5], 4), "...\n")


class BetaMixture(jx.Model):
    """(1 - pi) Beta(a, 1) + pi Beta(1, b)."""

    pi: jax.Array = jx.param(jx.unit_interval)
    a: jax.Array = jx.param(jx.positive)
    b: jax.Array = jx.param(jx.positive)

    def parts(self, x):
        first = jnp.log((1 - self.pi) * self.a) + (self.a - 1) * jnp.log(x)
        return first, jnp.log(self.pi * self.b) + (self.b - 1) * jnp.log1p(-x)

    def log_prob(self, x):
        return jnp.logaddexp(*self.parts(x))

    def expected_stats(self, x):
        w = jnp.exp(self.parts(x)[1] - self.log_prob(x))
        return w, 1 - w, (1 - w) * jnp.log(x), w * jnp.log1p(-x)

    def m_step(self, stats):
        second, first, log_x, log_rest = stats
        return BetaMixture(pi=second / (first + second), a=-first / log_x, b=-second / log_rest)


# At a = b = 2 the density is uniform: the parameters cannot be recovered, and optima are many.
figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
grid = np.linspace(0.001, 0.999, 200)
for panel, (a, b) in zip(panels, [(3, 5), (2, 2)], strict=True):
    x = np.where(rng.random(1000) < 0.5, rng.beta(a, 1, 1000), rng.beta(1, b, 1000))
    print(f"True pi = 0.5, a = {a}, b = {b}:")
    fit = jx.em(BetaMixture(pi=0.4, a=2.5, b=3.5), x, restarts=20)
    print(fit.summary(), end="\n\n")
    panel.hist(x, bins=20, density=True, color="0.85")
    panel.plot(grid, np.exp(fit.model.log_prob(grid)), label="fit")
    panel.plot(grid, np.exp(fit.model.parts(grid)).T, "--", label=["Beta(a, 1)", "Beta(1, b)"])
    panel.set(title=f"True a = {a}, b = {b}", xlabel="x")
panels[0].set_ylabel("density")
panels[0].legend(frameon=False)
figure.savefig("em_by_hand.png")
