"""Functions of the parameters.

The maximum likelihood estimate of a function of the parameters is that function of their
estimates. This holds for a vector of functions, and for one that is not one-to-one.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxest as jx


class Normal(jx.Model):
    mean: jax.Array = jx.param()
    variance: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        return jax.scipy.stats.norm.logpdf(x, self.mean, jnp.sqrt(self.variance))


def quantities(model):
    sd = jnp.sqrt(model.variance)
    return {
        "sd": sd,
        "mean squared": model.mean**2,
        "quartiles": model.mean + sd * jax.scipy.stats.norm.ppf(jnp.array([0.25, 0.75])),
    }


x = np.random.default_rng(0).normal(1, 2, 40)
derived = jx.derive(jx.mle(Normal(), x), quantities)
print(derived.summary())

np.testing.assert_allclose(derived.value["sd"], x.std(), 1e-6)
np.testing.assert_allclose(derived.value["mean squared"], x.mean() ** 2, 1e-6)
np.testing.assert_allclose(derived.se["sd"], x.std() / np.sqrt(2 * len(x)), 1e-5)

jx.plot(derived).savefig("invariance.png")
