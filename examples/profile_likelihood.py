"""Profile and induced likelihoods.

For a normal sample, the profiles of the variance and of the squared mean have closed forms, and
jaxest's agree with them.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxest as jx


class Normal(jx.Model):
    mean: jax.Array = jx.param()
    variance: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        return jax.scipy.stats.norm.logpdf(x, self.mean, jnp.sqrt(self.variance))


x = np.random.default_rng(0).normal(0.5, 2, 40)
n, v = len(x), x.var()
fit = jx.mle(Normal(), x)

variance = jx.profile(fit, "variance")
print(variance.summary(), end="\n\n")
s = np.array([1.0, 2.0, 5.0])
np.testing.assert_allclose(variance.loglik_at(s), -n / 2 * (np.log(2 * np.pi * s) + v / s))

# Two means have each square, and the induced likelihood takes the likelier.
squared = jx.profile(fit, {"mean squared": lambda model: model.mean**2})
print(squared.summary())
eta = np.array([0.0, 0.1, 1.0])
at_mean = lambda mean: -n / 2 * (np.log(2 * np.pi * (v + (mean - x.mean()) ** 2)) + 1)
likelier = np.maximum(at_mean(np.sqrt(eta)), at_mean(-np.sqrt(eta)))
np.testing.assert_allclose(squared.loglik_at(eta)["mean squared"], likelier)
np.testing.assert_allclose(squared.loglik_at(x.mean() ** 2)["mean squared"], fit.loglik)

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
jx.plot(variance, ax=left)
jx.plot(squared, ax=right)
figure.savefig("profile_likelihood.png")
