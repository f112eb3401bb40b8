"""The Bayes estimator of a proportion.

With a beta prior, the posterior mean is a weighted mean of the prior's mean and the observed
proportion. jaxest recognises the conjugate pair and gives the posterior in closed form.
"""

import numpy as np

import jaxest as jx

a, b, successes, trials = 2.0, 3.0, 7, 20
posterior = jx.posterior(jx.Binomial(trials), np.array([successes]), {"p": jx.Beta(a, b)})
print(posterior.summary())

weight, family = posterior.prior_weight["p"], posterior.as_prior()["p"]
blend = weight * a / (a + b) + (1 - weight) * successes / trials
print(f"\nThe posterior is Beta({family.a:g}, {family.b:g}).")
print(f"{weight:.2f} of the prior mean and {1 - weight:.2f} of the proportion make {blend:.4f}.")
np.testing.assert_allclose(posterior.mean["p"], [blend, (successes + a) / (trials + a + b)])

jx.plot(posterior).savefig("beta_binomial.png")
