"""A regression for each of thousands of groups of very unequal sizes, from one long table."""

import functools
import warnings

import numpy as np
import pandas as pd
from harness import Contender, Workload

import jaxest as jx

GROUPS, SAMPLED = 3_000, 150  # the peer fits only the first few, which are typical
FORMULA = "y ~ x + z + I(x**2)"


def _table(draw):
    """Groups of 40 to several thousand rows, with text labels, in no order."""
    rng = np.random.default_rng(0)
    sizes = 40 + rng.lognormal(3.5, 1.5, GROUPS).astype(int)
    site = rng.permutation(np.repeat(np.arange(GROUPS), sizes))
    x, z = rng.normal(size=(2, len(site)))
    linear = rng.normal(0, 0.3, GROUPS)[site] + 0.4 * x - 0.3 * z - 0.1 * x**2
    labels = np.array([f"site {k:04}" for k in range(GROUPS)])
    return pd.DataFrame({"site": labels[site], "x": x, "z": z, "y": draw(rng, linear)})


def _agreement(ours, theirs):
    gap = np.nanmax(np.abs(ours - theirs) / ours[:, 1:])
    assert gap < 1e-2, f"the answers differ by {gap:.2g} standard errors"
    return f"within {gap:.0e} standard errors"


def _workload(title, family, peer, draw):
    import statsmodels.formula.api as smf

    warnings.simplefilter("ignore")
    table, model = _table(draw), jx.Regression(family(), FORMULA)
    few = table[table["site"] < f"site {SAMPLED:04}"]

    def ours():
        fits = jx.mle(model, table, by="site", progress=False)
        return np.stack([fits.flat_params, fits.flat_se], -2)

    def theirs():
        fits = (getattr(smf, peer)(FORMULA, part).fit(disp=0) for _, part in few.groupby("site"))
        return np.array([[fit.params, fit.bse] for fit in fits])

    sizes = table["site"].value_counts()
    contenders = {
        "jaxest": Contender(ours),
        "statsmodels, in a groupby": Contender(theirs, SAMPLED / GROUPS),
    }
    size = f"{GROUPS:,} groups of {sizes.min()} to {sizes.max():,} rows"
    return Workload(f"{title}, 4 coefficients, {size}", contenders, compare=_agreement)


def _successes(rng, linear):
    return (rng.logistic(size=len(linear)) < linear) * 1.0


def _counts(rng, linear):
    return rng.poisson(np.exp(linear))


WORKLOADS = {
    "logit": functools.partial(_workload, "Logistic regression", jx.Bernoulli, "logit", _successes),
    "poisson": functools.partial(_workload, "Poisson regression", jx.Poisson, "poisson", _counts),
}
