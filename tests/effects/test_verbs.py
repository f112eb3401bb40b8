"""The verbs on a balanced one-way layout, where nearly everything has a closed form."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from cases import quietly
from scipy import optimize, stats

import jaxest as jx

GROUPS, SIZE = 12, 5
RANDOM = np.random.default_rng(0)
Y = 10 + 2 * RANDOM.normal(size=(GROUPS, 1)) + RANDOM.normal(size=(GROUPS, SIZE))
TABLE = pd.DataFrame({"g": np.repeat([f"site {k}" for k in range(GROUPS)], SIZE), "y": Y.ravel()})
MODEL = jx.Regression(jx.Normal(), "y ~ (1 | g)")


def closed_form(y):
    """The scale, the mean and the groups' deviation."""
    within = y.var(-1, ddof=1).mean(-1)
    between = np.maximum(y.mean(-1).var(-1) - within / SIZE, 0)
    scale = np.sqrt(np.where(between > 0, within, y.var((-1, -2))))
    return np.stack([scale, y.mean((-1, -2)), np.sqrt(between)], -1)


def loglik(scale, mean, sd):
    cov = scale**2 * np.eye(SIZE) + sd**2
    return stats.multivariate_normal(np.full(SIZE, mean), cov).logpdf(Y).sum()


@pytest.fixture(scope="module")
def fit():
    return jx.mle(MODEL, TABLE)


def test_the_table_may_come_in_any_order_and_any_types(fit):
    np.testing.assert_allclose(fit.flat_params, closed_form(Y), 1e-6)
    shuffled, codes = TABLE.sample(frac=1, random_state=0), np.arange(60) // SIZE
    for table in (
        shuffled.astype({"g": "category"}),
        pl.DataFrame({"g": shuffled["g"].tolist(), "y": shuffled["y"].tolist()}),
        TABLE.assign(g=2**60 + codes),
        TABLE.assign(g=pd.array(codes, "Int8")),
        TABLE.assign(g=pd.Timestamp("2020") + pd.to_timedelta(codes, "D")),
    ):
        np.testing.assert_allclose(jx.mle(MODEL, table).flat_params, fit.flat_params, 1e-6)


def test_weights_repeat_a_row_within_its_group_and_incomplete_rows_drop(fit):
    weights = np.arange(60) % 3 % 2 + (np.arange(60) % 20 == 1)
    repeated = jx.mle(MODEL, TABLE.loc[TABLE.index.repeat(weights * 2)])
    np.testing.assert_allclose(jx.mle(MODEL, TABLE, weights=weights * 2).loglik, repeated.loglik)
    gaps = pd.concat([TABLE, pd.DataFrame({"g": [None, "new"], "y": [1.0, None]})])
    dropped = jx.mle(MODEL, gaps, missing="drop")
    np.testing.assert_allclose(dropped.flat_params, fit.flat_params, 1e-6)
    assert (dropped.nobs, len(jx.effects(dropped).labels["g"])) == (60, GROUPS)


def test_reml_is_the_analysis_of_variance_and_spends_nothing_on_a_fixed_coefficient():
    model, x = jx.Regression(jx.Normal(), "y ~ x + (1 | g)"), np.arange(60) // SIZE
    fit = jx.mle(model, TABLE.assign(x=x), reml=True, fixed={"loc[x]": 0.0})
    within, between = Y.var(1, ddof=1).mean(), Y.mean(1).var(ddof=1)
    np.testing.assert_allclose(fit.params["g.sd"] ** 2, between - within / SIZE, 1e-6)
    np.testing.assert_allclose(fit.se["loc"], [np.sqrt(between / GROUPS), 0], 1e-6)


def test_an_effect_for_each_row_cannot_be_told_from_the_noise():
    fit = quietly(jx.mle, MODEL, TABLE.assign(g=np.arange(60)))
    assert fit.status == jx.Status.NOT_IDENTIFIED
    assert "scale" in fit.message
    assert "g.sd" in fit.message


def test_a_profile_of_the_deviation(fit):
    for limit in np.ravel(jx.profile(fit, "g.sd").conf_int()):
        lowest = optimize.minimize_scalar(lambda s, sd=limit: -loglik(s, Y.mean(), sd), (0.8, 1.1))
        np.testing.assert_allclose(2 * (fit.loglik + lowest.fun), stats.chi2.ppf(0.95, 1), 1e-3)


def test_the_bootstrap_resamples_whole_groups(fit):
    draws = quietly(jx.bootstrap, fit, 0, 400).estimates["loc"][:, 0]
    np.testing.assert_allclose(draws.std(), Y.mean(1).std() / np.sqrt(GROUPS), 0.12)


def test_the_parametric_bootstrap_draws_new_effects(fit):
    draws = quietly(jx.bootstrap, fit, 0, 400, parametric=True).estimates["loc"][:, 0]
    np.testing.assert_allclose(draws.std(), fit.se["loc"][0], 0.12)


def test_a_study_matches_the_closed_form_also_on_the_boundary(compile_whole):
    compile_whole()
    coef = {"loc": [10.0], "g.sd": 0.4}
    truth = jx.Regression(jx.Normal(scale=1.0), "y ~ (1 | g)", coef=coef)
    study = quietly(jx.study, truth, key=0, replicates=60, design=TABLE[["g"]])
    data = study.plan.datasets(0, 0, 60)
    exact = closed_form(data["y"].reshape(60, GROUPS, SIZE))
    assert 0 < (exact[:, 2] == 0).sum() < 30
    (outcome,) = study.cells[0].outcomes.values()
    np.testing.assert_allclose(outcome.estimate, exact, atol=1e-5)


def test_the_posterior_of_the_mean_is_normal():
    known = {"scale": 1.0, "g.sd": [2.0]}
    posterior = jx.posterior(MODEL, TABLE, {"loc": jx.Normal(0.0, 3.0)}, fixed=known)
    information = GROUPS / (4 + 1 / SIZE)
    precision = information + 1 / 9
    np.testing.assert_allclose(posterior.mean["loc"], information * Y.mean() / precision, 1e-6)
    np.testing.assert_allclose(posterior.sd["loc"], precision**-0.5, 1e-5)
