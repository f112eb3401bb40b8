"""Derived quantities, robust errors, predictions and simulation."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from cases import HARD, hard_data, quietly
from inference_models import (
    Autoregression,
    AutoregressionByStep,
    Counts,
    Normal,
    counts,
    fit_counts,
    fit_normal,
    sample,
    series,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from user_models import Gaussian, design

import jaxest as jx
from jaxest.inference.quantity import quantity_of

X, DATA = sample(), counts()
GROUPS = np.array(list("abcdef")).repeat(5)
SCALE = 1.0


def glm(data=DATA, **options):
    model = sm.GLM(data["y"], design(data["x"]), sm.families.Poisson())
    return model.fit(tol=1e-13, **options)


def cluster_cov(data, groups):
    options = {"groups": np.unique(groups, return_inverse=True)[1], "use_correction": False}
    return glm(data, cov_type="cluster", cov_kwds=options).cov_params()


@pytest.mark.quick
def test_the_estimate_of_a_function_is_the_function_of_the_estimate():
    m, v, n = X.mean(), X.var(), len(X)
    derived = jx.derive(fit_normal(X), lambda model: (model.mean**2, jnp.sqrt(model.variance)))
    assert_allclose(derived.value, [m**2, np.sqrt(v)], 1e-7)
    assert_allclose(derived.cov, np.diag([4 * m**2 * v / n, v / (2 * n)]), 1e-5, 1e-7)
    reach = stats.norm.ppf(0.95) * derived.se[:, None] * [-1, 1]
    assert_allclose(derived.conf_int(level=0.9), derived.value[:, None] + reach)
    assert_allclose(pickle.loads(pickle.dumps(derived)).se, derived.se)


def test_results_take_the_shape_of_the_request():
    fit = fit_normal(X)
    assert jx.derive(fit, lambda m: m.mean).conf_int().shape == (2,)
    assert_allclose(jx.derive(fit, "variance").conf_int(), fit.conf_int()["variance"])
    derived = jx.derive(fit, {"matrix": lambda m: m.mean * np.ones((2, 3)), "v": "variance"})
    assert derived.conf_int()["matrix"].shape == (2, 3, 2)
    assert derived.to_frame()["quantity"].tolist()[-2:] == ["matrix[1, 2]", "v"]


def test_a_constraint_keeps_an_interval_in_range():
    fit = fit_normal(X[:3])
    assert jx.derive(fit, lambda m: m.variance).conf_int()[0] < 0
    limits = jx.derive(fit, lambda m: m.variance, constraint=jx.positive).conf_int()
    assert_allclose(limits, fit.conf_int()["variance"])
    with pytest.raises(ValueError, match="is positive, but it is not"):
        jx.derive(fit, lambda m: -m.variance, constraint=jx.positive)


def test_code_is_shared_by_what_a_function_computes_and_never_stale(monkeypatch):
    fit, table = fit_normal(X), np.array([1.0, 2.0])
    code = lambda fn: quantity_of(fit, fn).function.code
    assert code(lambda m: 2.0 * jax.nn.relu(m.mean)) == code(lambda m: 3.0 * jax.nn.relu(m.mean))
    assert code(lambda m: m.mean**2) != code(lambda m: m.mean**3)
    assert code(lambda m: m.mean - m.variance) != code(lambda m: m.variance - m.mean)
    nested = lambda a: lambda m: jax.jit(lambda x: x * a)(m.mean)
    for factor in (2.0, 3.0, np.ones(2), np.zeros(2)):
        assert_allclose(jx.derive(fit, nested(factor)).value, factor * X.mean(), 1e-7)
    fn = lambda m: SCALE * table * m.mean
    assert_allclose(jx.derive(fit, fn).value, X.mean() * np.array([1, 2]), 1e-7)
    monkeypatch.setitem(globals(), "SCALE", 10.0)
    table[1] = 5
    assert_allclose(jx.derive(fit, fn).value, X.mean() * np.array([10, 50]), 1e-7)


def test_a_fixed_parameter_adds_no_error():
    derived = jx.derive(fit_normal(X, fixed=["variance"]), lambda m: m.mean + m.variance)
    assert_allclose([derived.value, derived.se], [X.mean() + 1, 30**-0.5], 1e-6)


def test_derive_and_robust_in_a_ragged_batch_with_a_failure():
    data = [X[:10], X, np.array([1.0, np.nan])]
    fits = jx.robust(quietly(fit_normal, data, batched=True))
    derived = jx.derive(fits, lambda m: 2 * m.variance)
    expected = [2 * np.sqrt(((x - x.mean()) ** 2).var() / len(x)) for x in data]
    assert_allclose(derived.se, expected, 1e-5)
    assert_allclose(derived.value, [2 * x.var() for x in data], 1e-6)


def test_derive_and_robust_under_jit():
    fit = fit_counts(DATA)
    se = lambda fit: jx.derive(jx.robust(fit, GROUPS), lambda m: jnp.exp(m.b1)).se
    assert_allclose(jax.jit(se)(fit), se(fit))


@pytest.mark.quick
def test_the_sandwich_matches_statsmodels_and_is_idempotent():
    fit = fit_counts(DATA)
    robust = jx.robust(fit)
    assert_allclose(robust.cov, glm(cov_type="HC0").cov_params(), 1e-5)
    assert_allclose(jx.robust(robust).cov, robust.cov)
    assert_allclose(jx.robust(fit, adjust=True).cov, robust.cov * 30 / 29)
    assert robust.params == fit.params
    assert "sandwich" in robust.summary()


def test_the_sandwich_over_many_blocks_of_rows():
    data = counts(20_000)
    assert_allclose(jx.robust(fit_counts(data)).cov, glm(data, cov_type="HC0").cov_params(), 1e-5)


@pytest.mark.quick
def test_clusters_by_array_and_by_column():
    fit = fit_counts(pd.DataFrame(DATA | {"site": GROUPS}))
    for clusters in ("site", GROUPS, list(GROUPS), pd.Series(GROUPS, dtype="category")):
        assert_allclose(jx.robust(fit, clusters).cov, cluster_cov(DATA, GROUPS), 1e-5)
    assert_allclose(jx.robust(fit, np.arange(30)).cov, jx.robust(fit).cov)
    for clusters, words in [
        ("town", "not a column"),
        (GROUPS[1:], "each of 30 rows"),
        (np.zeros(30), "one cluster"),
        ([None, *GROUPS[1:]], "missing in row 0"),
    ]:
        with pytest.raises(jx.DataError, match=words):
            jx.robust(fit, clusters)


def test_clusters_in_a_ragged_batch_and_in_its_members():
    data = [DATA | {"site": GROUPS}, counts(20, 1) | {"site": GROUPS[10:]}]
    fits = fit_counts(data, batched=True)
    expected = [cluster_cov(one, one["site"]) for one in data]
    assert_allclose(jx.robust(fits, "site").cov, expected, 1e-5)
    assert_allclose(jx.robust(fits[1], "site").cov, expected[1], 1e-5)


def test_a_dropped_row_needs_no_cluster():
    data = DATA | {"x": np.append(np.nan, DATA["x"][1:])}
    robust = jx.robust(fit_counts(data, missing="drop"), [None, *GROUPS[1:]])
    assert_allclose(robust.cov, cluster_cov({k: x[1:] for k, x in DATA.items()}, GROUPS[1:]), 1e-5)


def test_frequency_weights_equal_expanded_rows():
    data = hard_data("poisson-frequency-weights-sandwich")
    case = HARD["poisson-frequency-weights-sandwich"]["expect"]
    robust = jx.robust(fit_counts(data, weights="weight"))
    assert robust.se == pytest.approx(case["se_sandwich"], case["rtol"])


def test_sampling_weights_enter_squared_so_that_their_scale_is_immaterial():
    w = np.random.default_rng(0).uniform(1, 5, 30)
    mean = np.average(X, weights=w)
    for scale in (1, 1000):
        robust = jx.robust(fit_normal(X, weights=scale * w), sampling_weights=True)
        assert_allclose(robust.se["mean"], np.linalg.norm(w * (X - mean)) / w.sum(), 1e-5)
    with pytest.raises(jx.DataError, match="has none"):
        jx.robust(fit_normal(X), sampling_weights=True)


def test_dependent_data_need_terms():
    x = series()
    fit = jx.mle(AutoregressionByStep(phi=0.0), x)
    ols = sm.OLS(x[1:], x[:-1])
    assert_allclose(jx.robust(fit).se["phi"], ols.fit(cov_type="HC0").bse[0], 1e-6)
    options = {"groups": np.arange(199) // 10, "use_correction": False}
    clustered = ols.fit(cov_type="cluster", cov_kwds=options).bse[0]
    assert_allclose(jx.robust(fit, options["groups"]).se["phi"], clustered, 1e-6)
    with pytest.raises(jx.ModelError, match="log_likelihood_terms"):
        jx.robust(jx.mle(Autoregression(phi=0.0), x))


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.quick
def test_predictions_have_the_intervals_of_a_generalised_linear_model(robust):
    fit, x = fit_counts(DATA), np.array([-8.0, 0, 1, 3])
    prediction = jx.predict(jx.robust(fit) if robust else fit, {"x": x})
    expected = glm(cov_type="HC0" if robust else "nonrobust").get_prediction(design(x))
    assert_allclose(prediction.value, expected.predicted_mean, 1e-6)
    assert_allclose(prediction.se, expected.se_mean, 1e-5)
    assert_allclose(prediction.conf_int(level=0.9), expected.conf_int(alpha=0.1), 1e-5)
    again = pickle.loads(pickle.dumps(prediction))
    assert_allclose(again.conf_int(level=0.5), expected.conf_int(alpha=0.5), 1e-5)
    assert again.to_frame()["row"].tolist() == [0, 1, 2, 3]


def test_predictions_by_default_by_function_and_in_a_batch():
    fit = fit_counts(DATA)
    assert_allclose(jx.predict(fit).value, glm().fittedvalues, 1e-6)
    both = jx.predict(fit, {"x": 2.0}, lambda m, row: jnp.array([m.b0, m.b1 * row["x"]]))
    assert_allclose(both.conf_int()[0], glm().conf_int() * [[1], [2]], 1e-5)
    data = [DATA, counts(20, 1)]
    batch = jx.predict(fit_counts(data, batched=True), {"x": [0.0, 1.0]})
    expected = [glm(one).get_prediction(design([0.0, 1.0])).conf_int() for one in data]
    assert_allclose(batch.conf_int(), expected, 1e-5)
    with pytest.raises(jx.DataError, match="reads 'x'"):
        jx.predict(fit, {"z": [1.0]})
    with pytest.raises(jx.ModelError, match="expected_value"):
        jx.predict(jx.mle(Gaussian(mean=0.0, variance=1.0), X), X)


def test_a_prediction_interval_includes_the_noise_of_a_new_row():
    limits = jx.predict(fit_normal(X), X[:1]).prediction_interval(draws=100_000)
    reach = stats.t.ppf(0.975, 30) * np.sqrt(X.var() * 31 / 30)
    assert_allclose(limits[0], X.mean() + np.array([-reach, reach]), atol=0.1)
    fit = fit_counts(DATA)
    low, high = jx.predict(fit, {"x": [0.0]}).prediction_interval(level=0.8)[0]
    assert_allclose([low, high], stats.poisson.interval(0.8, np.exp(fit.params["b0"])), atol=1)


@pytest.mark.quick
def test_simulated_rows_follow_the_model_and_repeat():
    model = Normal(mean=3.0, variance=4.0)
    x = jx.simulate(model, jax.random.key(1), n=5000)
    assert stats.kstest(x, stats.norm(3, 2).cdf).pvalue > 0.01
    assert_array_equal(x, jx.simulate(model, 1, 5000))
    assert_allclose(jax.jit(lambda m: jx.simulate(m, 1, 5000))(model), x)


def test_a_design_keeps_its_columns():
    frame = pd.DataFrame({"x": np.tile([0.0, 1.0], 2000), "site": "a"})
    data = jx.simulate(Counts(b0=1.0, b1=1.0), 0, design=frame)
    assert set(data) == {"x", "y", "site"}
    assert_allclose(data["y"].reshape(-1, 2).mean(0), np.exp([1, 2]), 0.05)
    assert jx.simulate(Autoregression(phi=0.5), 0, design=np.zeros(7)).shape == (7,)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (Counts(b0=1.0, b1=1.0), {"n": 5}, "needs design="),
        (Counts(b0=1.0, b1=1.0), {"n": 5, "design": {"x": np.ones(3)}}, "must agree"),
        (Normal(mean=0.0, variance=1.0), {}, "Give n"),
        (Normal(mean=0.0, variance=1.0), {"n": 2.5}, "whole number"),
        (Normal(mean=0.0), {"n": 5}, "a value for variance"),
        (Normal(mean=0.0, variance=-1.0), {"n": 5}, "variance must be positive"),
        (Gaussian(mean=0.0, variance=1.0), {"n": 5}, "Define sample"),
    ],
)
def test_simulate_says_what_it_lacks(model, options, words):
    with pytest.raises(ValueError, match=words):
        jx.simulate(model, 0, **options)


def test_a_function_that_cannot_be_traced_is_explained():
    with pytest.raises(jx.ModelError, match=r"jax\.numpy"):
        jx.derive(fit_normal(X), lambda m: np.sqrt(m.variance))
    with pytest.raises(jx.ModelError, match="must return a number"):
        jx.derive(fit_normal(X), lambda m: m)


def bisected_median(m):
    def halve(_, ends):
        middle = ends.mean()
        below = m.log_cdf(middle) < jnp.log(0.5)
        return jnp.where(below, ends.at[0].set(middle), ends.at[1].set(middle))

    return jax.lax.fori_loop(0, 60, halve, jnp.array([0.0, 100.0])).mean()


def median(m):
    return jnp.log(2) / m.rate


TIMES, GRID = np.random.default_rng(0).exponential(3, (2, 120)), jnp.linspace(0, 10, 2001)


@pytest.mark.parametrize(
    ("stepwise", "smooth", "rtol"),
    [
        (bisected_median, median, 1e-4),
        (lambda m: bisected_median(m) + 3 * m.rate, lambda m: median(m) + 3 * m.rate, 1e-4),
        (lambda m: jnp.round(median(m), 2), median, 0.01),
        (lambda m: GRID[jnp.searchsorted(m.log_cdf(GRID), np.log(0.5))], median, 0.01),
        (lambda m: jnp.where(m.rate < 0.35, median(m), jnp.log(2) / m.rate), median, 1e-12),
    ],
)
def test_a_quantity_that_bisects_rounds_or_looks_up_has_its_error(stepwise, smooth, rtol):
    fits = jx.mle(jx.Exponential(), TIMES, batched=True)
    for fit in (fits, jx.robust(fits[0])):
        assert_allclose(jx.derive(fit, stepwise).se, jx.derive(fit, smooth).se, rtol)


def test_steps_in_other_verbs():
    fit = jx.mle(jx.Exponential(), TIMES[0])
    expected = jx.derive(fit, median)
    assert_allclose(jax.jit(lambda fit: jx.derive(fit, bisected_median).se)(fit), expected.se, 1e-4)
    tests = [jx.wald_test(fit, fn, 2.0).statistic for fn in (bisected_median, median)]
    assert_allclose(*tests, 1e-3)
    assert_allclose(jx.predict(fit, X[:1], lambda m, _: bisected_median(m)).se, expected.se, 1e-4)
    with pytest.raises(jx.ModelError, match="bisects"):
        jx.profile(fit, bisected_median)


@pytest.mark.parametrize("coarse", [lambda m: jnp.round(median(m)), lambda m: m.rate > 0.5])
def test_steps_as_large_as_the_error_withhold_it(coarse):
    fit = jx.mle(jx.Exponential(), TIMES[0])
    with pytest.warns(jx.EstimationWarning, match="moves in steps"):
        derived = jx.derive(fit, {"coarse": coarse, "constant": lambda m: 1.0, "median": median})
    assert np.isnan(derived.se["coarse"])
    assert_allclose(derived.se["median"], jx.derive(fit, median).se)
    assert derived.se["constant"] == 0


@pytest.mark.parametrize(("rows", "columns"), [(8, 1), (5, 2), (12, 6), (30, 20), (300, 3)])
def test_a_prediction_interval_of_a_small_regression_is_students(rows, columns):
    rng = np.random.default_rng(0)
    x, y = np.c_[np.ones(rows), rng.normal(size=(rows, columns - 1))], rng.normal(size=rows)
    fit = jx.mle(jx.Regression(jx.Normal(), loc="x"), {"x": x, "y": y})
    limits = jx.predict(fit, {"x": x[:2]}).prediction_interval()
    expected = sm.OLS(y, x).fit().get_prediction(x[:2]).conf_int(obs=True)
    assert_allclose(np.diff(limits), np.diff(expected), 0.05)


def test_a_prediction_interval_from_five_waiting_times_is_exact():
    x = TIMES[0, :5]
    prediction = jx.predict(jx.mle(jx.Exponential(), x), x[:1])
    limits = prediction.prediction_interval(level=0.8, draws=100_000)
    assert_allclose(limits[0], x.mean() * np.array(stats.f.interval(0.8, 2, 10)), 0.04)


def test_a_prediction_interval_reaches_past_the_estimated_edges_of_the_support():
    x = np.random.default_rng(0).random(10)
    limits = jx.predict(quietly(jx.mle, jx.Uniform(), x), x[:1]).prediction_interval(draws=50_000)
    # A new value exceeds the largest by c ranges with probability (1 + c) ** (1 - n) / (n + 1).
    reach = np.ptp(x) * ((0.025 * 11) ** (-1 / 9) - 1)
    assert_allclose(limits[0], [x.min() - reach, x.max() + reach], atol=0.03)
