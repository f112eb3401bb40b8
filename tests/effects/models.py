"""Models with random effects as users write them."""

import jax
import jax.numpy as jnp

import jaxest as jx


class Growth(jx.Model):
    asymptote: jax.Array = jx.param()
    mid: jax.Array = jx.param()
    scale: jax.Array = jx.param(jx.positive)
    sd: jax.Array = jx.param(jx.positive)
    sigma: jax.Array = jx.param(jx.positive)
    u: jax.Array = jx.effect(by="Tree", follows=lambda m: jx.Normal(0, m.sd))

    def expected_value(self, row):
        return (self.asymptote + self.u) * jax.nn.sigmoid((row["age"] - self.mid) / self.scale)

    def log_prob(self, row):
        return jx.Normal(self.expected_value(row), self.sigma).log_prob(row["circumference"])

    def sample(self, key, row):
        return {"circumference": jx.Normal(self.expected_value(row), self.sigma).sample(key)}


class Level(jx.Model):
    mean: jax.Array = jx.param()
    sd: jax.Array = jx.param(jx.positive)
    noise: jax.Array = jx.param(jx.positive)
    phi: jax.Array = jx.param(jx.interval(-1, 1))
    u: jax.Array = jx.process(
        lambda m: jx.Normal(0, m.sd),
        lambda m, previous: jx.Normal(m.phi * previous, m.sd * jnp.sqrt(1 - m.phi**2)),
        over="time",
    )

    def expected_value(self, row):
        return self.mean + self.u

    def log_prob(self, row):
        return jx.Normal(self.mean + self.u, self.noise).log_prob(row["value"])

    def sample(self, key, row):
        return {"value": jx.Normal(self.mean + self.u, self.noise).sample(key)}


class Volatility(jx.Model):
    mu: jax.Array = jx.param()
    phi: jax.Array = jx.param(jx.interval(-1, 1))
    sigma: jax.Array = jx.param(jx.positive)
    h: jax.Array = jx.process(
        lambda m: jx.Normal(0, m.sigma / jnp.sqrt(1 - m.phi**2)),
        lambda m, previous: jx.Normal(m.phi * previous, m.sigma),
    )

    def log_prob(self, row):
        return jx.Normal(0, jnp.exp((self.mu + self.h) / 2)).log_prob(row["dat"])
