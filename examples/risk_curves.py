"""The Bayes estimator of a binomial proportion against the MLE: risk and coverage.

With a Beta(a, b) prior and y successes in n trials, the posterior mean is (y + a) / (n + a + b).
For a = b = sqrt(n) / 2 its risk is the same at every p.
"""

import warnings

import numpy as np

import jaxest as jx

n = 16
a = b = np.sqrt(n) / 2

with warnings.catch_warnings():
    # With no successes, or no failures, the MLE is on a boundary. The table counts those fits.
    warnings.simplefilter("ignore", jx.EstimationWarning)
    result = jx.study(
        [jx.Bernoulli(p) for p in np.linspace(0.05, 0.95, 7)],
        n=n,
        replicates=4000,
        estimators={"mle": jx.mle, "bayes": jx.Estimator(jx.posterior, prior={"p": jx.Beta(a, b)})},
    )

print(result.summary())
print(result.compare("mle"))
print(f"The exact risk of the Bayes estimator is {n / (4 * (n + np.sqrt(n)) ** 2):.4f}.")
figure = jx.plot(result, measures=["mse", "coverage_all"])  # figure.savefig("risk.png") keeps it
