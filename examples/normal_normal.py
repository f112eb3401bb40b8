"""A normal mean with a normal prior.

The built-in family gets the conjugate update, and a model of our own gets quadrature. Both agree
with the textbook's formula.
"""

import jax
import numpy as np

import jaxest as jx

mu, tau, sigma = 0.0, 1.0, 2.0
x = np.random.default_rng(0).normal(1.5, sigma, 12)
prior = {"loc": jx.Normal(mu, tau)}


class Measurement(jx.Model):
    loc: jax.Array = jx.param()

    def log_prob(self, x):
        return jax.scipy.stats.norm.logpdf(x, self.loc, sigma)


exact = jx.posterior(jx.Normal(scale=sigma), x, prior, fixed=["scale"])
general = jx.posterior(Measurement(), x, prior)

weight = (sigma**2 / len(x)) / (sigma**2 / len(x) + tau**2)
mean, variance = weight * mu + (1 - weight) * x.mean(), weight * tau**2
print(f"The prior's weight is {exact.prior_weight['loc']:.4f}; the formula gives {weight:.4f}.")
print(f"{'formula':<12}mean {mean:.8f}, variance {variance:.8f}")
for posterior in (exact, general):
    found = posterior.mean["loc"], posterior.sd["loc"] ** 2
    print(f"{posterior.method:<12}mean {found[0]:.8f}, variance {found[1]:.8f}")
    np.testing.assert_allclose(found, [mean, variance], 1e-6)

jx.plot(exact).savefig("normal_normal.png")
