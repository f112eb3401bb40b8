"""A user's models and a table, shared so that they compile once."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy import stats

import jaxest as jx


class Line(jx.Model):
    """It has a sampler and no tails."""

    a: jax.Array = jx.param(default=0.0)
    b: jax.Array = jx.param(default=0.0)
    sd: jax.Array = jx.param(jx.positive, default=1.0)

    def expected_value(self, row):
        return self.a + self.b * row["dose"]

    def log_prob(self, row):
        return stats.norm.logpdf(row["effect"], self.expected_value(row), self.sd)

    def sample(self, key, row):
        return {**row, "effect": self.expected_value(row) + self.sd * jax.random.normal(key)}


class Geometric(jx.Model):
    """It has one tail and no sampler, and does not say that it is discrete."""

    p: jax.Array = jx.param(jx.unit_interval, default=0.5)

    def log_prob(self, x):
        return jnp.log(self.p) + x * jnp.log1p(-self.p)

    def log_sf(self, x):
        return (x + 1) * jnp.log1p(-self.p)


def doses(n=30):
    rng = np.random.default_rng(1)
    dose = rng.uniform(0, 4, n)
    return {"dose": dose, "effect": 1 + 2 * dose + rng.normal(size=n)}


def visits(n=60):
    rng = np.random.default_rng(2)
    age, arm = rng.uniform(0, 2, n), rng.choice(["$a$", "_b"], n)
    return pd.DataFrame({"age": age, "arm": arm, "y": rng.poisson(np.exp(age + (arm == "_b")))})


def lifetimes(n=60):
    rng = np.random.default_rng(3)
    time, limit = rng.exponential(2, n), rng.uniform(0, 5, n)
    return {"time": np.minimum(time, limit), "event": time < limit}, limit


def fitted(model, data, **options):
    """These likelihoods have one maximum, and the search for others takes long to compile."""
    return jx.mle(model, data, restarts=1, **options)
