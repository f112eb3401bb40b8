"""Simulated tables, and tables of fits, for regressions of several families."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import jaxest as jx

FORMULA = "y ~ x + arm"
RANDOM = np.random.default_rng(0)
DESIGN = pd.DataFrame({"x": RANDOM.normal(size=60), "arm": ["a", "b"] * 30})
DATA = DESIGN.assign(y=RANDOM.negative_binomial(2, 2 / (2 + np.exp(1 + DESIGN["x"] / 2))))


@pytest.fixture(scope="module")
def fit():
    return jx.mle(jx.Regression(jx.Poisson(), FORMULA), DATA)


@pytest.mark.quick
def test_a_simulated_table_has_the_design_and_the_response(fit):
    drawn = pd.DataFrame(jx.simulate(fit, 0, design=DESIGN))
    pd.testing.assert_frame_equal(drawn.drop(columns="y"), DESIGN, check_like=True)
    assert_allclose(jx.mle(fit.model, drawn).loglik, smf.poisson(FORMULA, drawn).fit(disp=0).llf)
    exact = stats.poisson.logpmf(drawn["y"], smf.poisson(FORMULA, DATA).fit(disp=0).predict())
    assert_allclose(fit.model.log_likelihood(drawn), exact.sum())


def test_draws_under_a_trace_keep_the_matrix_that_traced_columns_cannot_give(fit):
    design = DESIGN.assign(arm=DESIGN["arm"] == "b")
    model = jx.Regression(jx.Poisson(), FORMULA, coef=fit.params["rate"]).prepare_data(design)[0]
    drawn = jax.jit(lambda key: jx.simulate(model, key, design=design))(jax.random.key(0))
    exact = fit.model.log_likelihood(DESIGN.assign(y=np.asarray(drawn["y"])))
    assert_allclose(jax.jit(lambda data: model.log_likelihood(data))(drawn), exact)


def test_a_table_aligns_the_coefficients_that_the_formulas_explain(fit):
    wide = jx.mle(jx.Regression(jx.NegativeBinomial(), "y ~ x"), DATA)
    found = jx.table({"Poisson": fit, "NB": wide})
    assert found.terms == [
        *(f"rate/mean[{name}]" for name in ("Intercept", "x", "arm[T.b]")),
        "dispersion",
    ]
    peers = smf.poisson(FORMULA, DATA), smf.negativebinomial("y ~ x", DATA)
    assert_allclose(found.estimate[1], [x.fit(disp=0).params["x"] for x in peers], 1e-4)
    assert "The coefficients are those of rate in Poisson; of mean in NB." in found.notes


def test_the_coefficients_of_a_spread_stay_apart(fit):
    spread = jx.mle(jx.Regression(jx.Normal(), "y", scale="~ x"), DATA)
    assert {"rate[x]", "scale[x]", "loc"} < {*jx.table(fit, spread).terms}
