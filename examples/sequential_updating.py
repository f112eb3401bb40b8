"""Updating in sequence.

A conjugate posterior is the next prior, so two halves of the data give what the whole does.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import jaxest as jx

x = np.random.default_rng(0).normal(5, 2, 20)
prior = {("loc", "scale"): jx.OnVariance(jx.NormalInverseGamma(0, 0.1, 2, 1))}

first = jx.posterior(jx.Normal(), x[:10], prior)
second = jx.posterior(jx.Normal(), x[10:], first.as_prior())
whole = jx.posterior(jx.Normal(), x, prior)

figure, panel = plt.subplots(figsize=(6, 3.6), layout="constrained")
grid = np.linspace(3, 7, 200)
stages = [("first half", first, "C0"), ("then the second", second, "C1"), ("at once", whole, "k:")]
for label, posterior, style in stages:
    family = posterior.as_prior()["loc", "scale"].variance
    print(
        f"{label:<16} NormalInverseGamma({family.loc:.5f}, {family.precision:g}, "
        f"{family.shape:g}, {family.scale:.5f})"
    )
    width = np.sqrt(family.scale / (family.shape * family.precision))
    panel.plot(grid, stats.t.pdf(grid, 2 * family.shape, family.loc, width), style, label=label)
panel.set(xlabel="mean", ylabel="posterior density")
panel.legend(frameon=False)
figure.savefig("sequential_updating.png")

for name in ("loc", "scale"):
    np.testing.assert_allclose(second.mean[name], whole.mean[name])
np.testing.assert_allclose(first.log_evidence + second.log_evidence, whole.log_evidence)
