"""When a standard error misleads.

A mixture of Beta(a, 1) and Beta(1, b) is uniform at weight 1/2 and a = b = 2, and also at
a = b = 1 with any weight. Uniform data therefore say nothing of the weight.
The Wald interval hides that, and the profile interval shows it.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxest as jx


class BetaMixture(jx.Model):
    pi: jax.Array = jx.param(jx.unit_interval)
    a: jax.Array = jx.param(jx.positive)
    b: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        first, second = self.a * x ** (self.a - 1), self.b * (1 - x) ** (self.b - 1)
        return jnp.log((1 - self.pi) * first + self.pi * second)


x = np.random.default_rng(1).random(1000)
fit = jx.mle(BetaMixture(pi=0.5, a=2.0, b=2.0), x)
with warnings.catch_warnings():  # there are several optima; the summary says if it met a better one
    warnings.simplefilter("ignore", jx.EstimationWarning)
    profile = jx.profile(fit, "pi")
print(f"Log-likelihood {fit.loglik:.3f}; Wald interval for pi {fit.conf_int()['pi'].round(3)}\n")
print(profile.summary())

assert fit.loglik < 1.92
assert profile.conf_int().tolist() == [0, 1]

jx.plot(profile, points=11).savefig("profile_beta_mixture.png")
