"""Risk curves of two estimators.

A simulation study compares the Bayes estimator of a binomial proportion with maximum likelihood.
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
        replicates=1500,
        estimators={"mle": jx.mle, "bayes": jx.Estimator(jx.posterior, prior={"p": jx.Beta(a, b)})},
    )

table = result.to_frame()[["truth", "estimator", "bias", "mse", "coverage_all", "boundary"]]
print(table.round(4).to_string(index=False), result.compare("mle"), sep="\n\n")
print(f"The exact risk of the Bayes estimator is {n / (4 * (n + np.sqrt(n)) ** 2):.4f}.")
jx.plot(result, measures=["mse", "coverage_all"]).savefig("risk_curves.png")
