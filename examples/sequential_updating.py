"""A conjugate posterior is the next prior: two halves of the data give what the whole does."""

import numpy as np

import jaxest as jx

x = np.random.default_rng(0).normal(5, 2, 20)
prior = {("loc", "scale"): jx.OnVariance(jx.NormalInverseGamma(0, 0.1, 2, 1))}

first = jx.posterior(jx.Normal(), x[:10], prior)
second = jx.posterior(jx.Normal(), x[10:], first.as_prior())
whole = jx.posterior(jx.Normal(), x, prior)

for label, posterior in (("first half", first), ("then the second", second), ("at once", whole)):
    family = posterior.as_prior()["loc", "scale"].variance
    print(
        f"{label:<16} NormalInverseGamma({family.loc:.5f}, {family.precision:g}, "
        f"{family.shape:g}, {family.scale:.5f})"
    )
for name in ("loc", "scale"):
    np.testing.assert_allclose(second.mean[name], whole.mean[name])
np.testing.assert_allclose(first.log_evidence + second.log_evidence, whole.log_evidence)
