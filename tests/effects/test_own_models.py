"""REML comparisons and derived quantities of a user's own model with an effect."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import jaxest as jx

RANDOM = np.random.default_rng(0)
GROUP, X = np.arange(60) // 5, RANDOM.normal(size=60)
TABLE = {"g": GROUP, "x": X, "y": X + RANDOM.normal(size=12)[GROUP] + RANDOM.normal(size=60)}


class Line(jx.Model):
    b: jax.Array = jx.param(shape=2)
    noise: jax.Array = jx.param(jx.positive)
    sd: jax.Array = jx.param(jx.positive)
    u: jax.Array = jx.effect(by="g", follows=lambda m: jx.Normal(0, m.sd))
    terms: jax.Array = jx.const()
    fan: jax.Array = jx.const()

    def location_coefficients(self):
        return "b"

    def log_prob(self, row):
        b, noise = self.b * self.terms, self.noise * (1 + self.fan * abs(row["x"]))
        return jx.Normal(b[0] + b[1] * row["x"] + self.u, noise).log_prob(row["y"])


def reml(terms=(1.0, 1.0), fan=0.0):
    return jx.mle(Line(terms=np.array(terms), fan=np.array(fan)), TABLE, reml=True, restarts=1)


@pytest.fixture(scope="module")
def fit():
    return reml()


def test_reml_fits_are_compared_if_their_covariates_are_the_same(fit):
    peer = smf.mixedlm("y ~ x", pd.DataFrame(TABLE), groups=GROUP).fit()
    fanned = reml(fan=0.5)
    np.testing.assert_allclose(jx.compare(fit, fanned).loglik, [peer.llf, fanned.loglik], 1e-6)
    for terms in ((1.0, 2.0), (2.0, 2.0)):
        with pytest.raises(jx.DataError, match="differ in their coefficients"):
            jx.compare(fit, reml(terms))


@pytest.mark.parametrize(
    "fn", [lambda m: m.b[0] + m.u, lambda m: m.u, lambda m: m.u.sum(), lambda m: {"u": m.u}]
)
def test_a_function_of_an_effect_is_refused_by_name(fit, fn):
    with pytest.raises(jx.ModelError, match=r"reads a random effect \(u\)"):
        jx.derive(fit, fn)


def test_another_fault_in_the_function_is_not_blamed_on_the_effect(fit):
    with pytest.raises(AttributeError, match="slope"):
        jx.derive(fit, lambda m: m.slope)
