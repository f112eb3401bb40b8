"""Regression against statsmodels and closed forms, and its formula front end."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxest as jx

ROWS = 60


def frame(seed=0):
    rng = np.random.default_rng(seed)
    x, group = rng.uniform(1, 3, ROWS), np.resize(["a", "b", "c"], ROWS)
    y = 1 + x + (group == "b") + rng.normal(0, 0.3, ROWS)
    return pd.DataFrame({"x": x, "group": group, "y": y, "note": "unused"})


def linear(formula="y ~ center(x) + group"):
    return jx.Regression(jx.Normal(), formula)


@pytest.mark.quick
def test_formula_names_and_new_data():
    data = frame()
    fit, exact = jx.mle(linear(), data), smf.ols("y ~ x + group", data).fit()
    assert "loc[group[T.b]]" in fit.summary()
    assert fit.iterations <= 3
    assert_allclose(fit.loglik, exact.llf)
    new = pd.DataFrame({"x": [0.0, 9.0], "group": ["c", "c"]})
    restored = pickle.loads(pickle.dumps(fit))
    assert_allclose(jx.predict(restored, new).value, exact.predict(new), 1e-7)
    with pytest.raises(jx.DataError, match=r"levels.*'d'"):
        jx.predict(fit, new.assign(group="d"))
    drawn = jx.simulate(fit, 0, design=data.drop(columns="y"))
    moved = jx.predict(fit, drawn | {"x": drawn["x"] + 1}).value
    assert_allclose(moved, exact.fittedvalues + exact.params["x"], 1e-7)
    assert abs(np.std(drawn["y"] - exact.fittedvalues) / fit.params["scale"] - 1) < 0.3


def test_a_repeated_formula_shares_compiled_code_but_never_its_centres():
    form = lambda fit: fit.problems.groups[0].form
    first, again = jx.mle(linear(), frame()), jx.mle(linear(), frame())
    assert form(first) is form(again)
    assert form(jx.mle(linear(), pl.from_pandas(frame()))) is form(first)
    other = jx.mle(linear(), frame(1))
    assert form(other) is form(first)
    for fit, data in ((first, frame()), (other, frame(1))):
        assert_allclose(
            fit.model.prepare_data(frame(2))[1]["~ center(x) + group"][:, 1],
            frame(2).x - data.x.mean(),
        )


def test_incomplete_rows_stay_in_place():
    data = frame().set_index(np.arange(ROWS)[::-1])
    data.iloc[4, 0], data.iloc[7, 1] = np.nan, None
    model = linear("np.log(y) ~ center(x) + group")
    with pytest.raises(jx.DataError, match="rows 4 and 7"):
        jx.mle(model, data)
    weights = np.arange(ROWS) % 4
    fit = jx.mle(model, data, missing="drop", weights=weights)
    repeated = data.iloc[np.repeat(np.arange(ROWS), weights)].dropna().reset_index()
    assert_allclose(fit.loglik, smf.ols("np.log(y) ~ x + group", repeated).fit().llf)


def test_unused_levels_and_other_formulas():
    data = frame().astype({"group": pd.CategoricalDtype(["c", "z", "a", "b"])})
    labels = lambda model, data: model.prepare_data(data)[0].element_labels()["loc"]
    assert labels(linear("y ~ group"), data) == ("Intercept", "group[T.a]", "group[T.b]")
    assert labels(linear("y ~ ."), data[["y", "x"]]) == ("Intercept", "x")
    assert labels(linear("y ~ 1"), data) == ("Intercept",)
    assert labels(jx.Regression(jx.Normal(), "y ~ x", intercept=False), data) == ("x",)


@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_links_keep_their_digits_at_an_extreme_covariate(link):
    rng = np.random.default_rng(1)
    x = rng.normal(size=ROWS)
    y = (x + rng.normal(size=ROWS) > 0) * 1.0
    chosen = {"probit": sm.families.links.Probit, "cloglog": sm.families.links.CLogLog}[link]
    exact = sm.GLM(y, sm.add_constant(x), sm.families.Binomial(chosen())).fit(tol=1e-13)
    data = {"x": np.append(x, 40), "y": np.append(y, 1)}
    fit = jx.mle(jx.Regression(jx.Bernoulli(), p="x", link=link), data)
    assert_allclose(fit.params["p"], exact.params, 1e-5)


def test_batches_in_any_units_with_an_offset():
    rng = np.random.default_rng(2)
    units = 10.0 ** rng.uniform(-8, 8, (20, 1, 2))
    x = np.stack([np.ones((20, ROWS)), rng.normal(size=(20, ROWS))], -1)
    offset = rng.normal(size=(20, ROWS)) + 30
    y = rng.poisson(np.exp(x @ [-29, 0.5] + offset))
    model = jx.Regression(jx.Poisson(), rate="x", offset="o")
    fits = jx.mle(model, {"y": y, "x": x * units, "o": offset}, batched=True)
    exact = [sm.GLM(y[k], x[k], sm.families.Poisson(), offset[k]).fit() for k in range(20)]
    assert_allclose(fits.params["rate"] * units[:, 0], [fit.params for fit in exact], 1e-6)
    assert_allclose(fits.se["rate"] * units[:, 0], [fit.bse for fit in exact], 1e-4)


def test_ragged_formula_batch_with_a_fixed_scale():
    parts = [frame(3)[:40], frame(4)]
    model = jx.Regression(jx.Normal(scale=0.5), "y ~ x")
    fits = jx.mle(model, parts, batched=True, fixed=["scale"])
    exact = [smf.ols("y ~ x", part).fit() for part in parts]
    assert_allclose(fits.params["loc"], [fit.params for fit in exact], 1e-7)
    assert_allclose(fits.se["loc"], [0.5 * fit.bse / fit.scale**0.5 for fit in exact], 1e-6)


def test_location_and_scale():
    data = frame()
    fit = jx.mle(jx.Regression(jx.Normal(), "y ~ 0 + group", scale="~ 0 + group"), data)
    groups = data.groupby("group").y
    assert_allclose(fit.params["loc"], groups.mean(), 1e-7)
    assert_allclose(np.exp(fit.params["scale"]), groups.std(ddof=0), 1e-6)


def test_multinomial_logit():
    rng = np.random.default_rng(5)
    x, y = rng.normal(size=ROWS), rng.integers(0, 3, ROWS)
    fit = jx.mle(jx.Regression(jx.Categorical(), probs="x"), {"x": x, "y": y})
    exact = sm.MNLogit(y, sm.add_constant(x)).fit(disp=0)
    assert_allclose([fit.params["probs"].T, fit.se["probs"].T], [exact.params, exact.bse], 1e-5)


def test_vector_response():
    rng = np.random.default_rng(6)
    x, y = rng.normal(size=(ROWS, 2)), rng.normal(size=(ROWS, 2))
    fit = jx.mle(jx.Regression(jx.MultivariateNormal(), loc="x"), {"x": x, "y": y})
    assert_allclose(fit.params["loc"].T, np.linalg.lstsq(x, y)[0], 1e-6)


def test_simulation_with_trials_and_censoring():
    design = {"x": np.ones(4000), "n": np.full(4000, 10), "limit": np.full(4000, 2.0)}
    for model in (
        jx.Regression(jx.Binomial(), "k", p="x", n="n", coef=[-1, 1]),
        jx.Regression(jx.Binomial(), ("k", "n"), p="x", coef=[-1, 1]),
    ):
        assert_allclose(jx.simulate(model, 0, design=design)["k"].mean(), 5, atol=0.1)
    family = jx.Censored(jx.Exponential(), "t", observed="died", right="limit")
    drawn = jx.simulate(jx.Regression(family, rate="x", coef=[-1, 1]), 0, design=design)
    assert ((drawn["t"] < 2) == drawn["died"]).all()
    assert_allclose(drawn["died"].mean(), 1 - np.exp(-2), atol=0.02)


def test_censored_response_as_one_entry_of_the_data():
    model = jx.Regression(jx.Censored(jx.Exponential()), rate="x", coef=[0.0, 1.0])
    data = {"y": jx.right_censored([2.0, 3.0], observed=[True, False]), "x": np.array([0.0, 1.0])}
    assert_allclose(model.log_likelihood(data), -2 - 3 * np.e)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mu": "x"}, "no parameter 'mu'. It has loc and scale"),
        ({}, "Link at least one"),
        ({"loc": np.ones(3)}, "names of columns"),
        ({"loc": "x", "link": "logg"}, "no link 'logg'"),
        ({"loc": "x", "offset": {"scale": "x"}}, "only loc"),
        ({"loc": "y ~ x", "response": "x"}, "both 'x' and 'y'"),
        ({"loc": "z"}, "'z', which is not a column"),
        ({"loc": "~ z"}, "does not fit the data"),
        ({"loc": "x", "coef": [1.0]}, "2 covariates"),
        ({"loc": ["x", "group"]}, "'group', which holds text"),
        ({"loc": "x", "response": "w"}, "'w', which is not a column"),
    ],
)
def test_bad_requests_name_the_cause(options, words):
    with pytest.raises(ValueError, match=words):
        jx.mle(jx.Regression(jx.Normal(scale=1.0), **options), frame())


def test_a_formula_never_takes_numbers_for_categories():
    data = frame()
    exact = smf.ols("y ~ x + group", data[1:]).fit()
    boxed = data.assign(x=pd.Series([None, *data["x"][1:]], dtype=object))
    assert_allclose(jx.mle(linear(), boxed, missing="drop").loglik, exact.llf)
    with pytest.raises(jx.DataError, match=r"element 'center.x.'.*row 0"):
        jx.mle(linear(), boxed)
    with pytest.raises(jx.DataError, match="'x' holds numbers as text, such as 'about 3'"):
        jx.mle(linear("y ~ x"), data.assign(x=[*map(str, data["x"][1:]), "about 3"]))
    with pytest.raises(jx.DataError, match="no rows"):
        jx.mle(linear(), data[:0])
