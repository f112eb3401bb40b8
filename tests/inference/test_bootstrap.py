"""The bootstrap against exact moments and SciPy, and tests against statsmodels."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from cases import quietly
from inference_models import (
    Autoregression,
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

X, DATA = sample(), counts()
SKEWED = np.random.default_rng(1).exponential(size=30)


def test_resampled_rows_give_the_exact_bootstrap_moments():
    result = jx.bootstrap(fit_normal(X), jax.random.key(0), 20_000)
    assert result.failed == 0
    assert_allclose(result.se["mean"], X.std() / np.sqrt(30), 0.02)
    assert_allclose(result.bias["variance"], -X.var() / 30, 0.2)
    assert_array_equal(result.values, jx.bootstrap(result.fit, 0, 20_000).values)
    sd = pickle.loads(pickle.dumps(result)).derive(lambda m: jnp.sqrt(m.variance))
    assert_allclose(sd.estimates**2, result.estimates["variance"])


@pytest.mark.parametrize("method", ["percentile", "bca"])
@pytest.mark.quick
def test_intervals_match_scipy(method):
    result = jx.bootstrap(fit_normal(SKEWED), 0, 20_000, fn="mean")
    same = type("Replicates", (), {"bootstrap_distribution": result.estimates})
    theirs = stats.bootstrap(
        (SKEWED,), np.mean, n_resamples=0, bootstrap_result=same, method=method
    )
    assert_allclose(result.conf_int(method=method), theirs.confidence_interval, 1e-3)


def test_frequencies_are_resampled_as_observations_and_sampling_weights_as_rows():
    weights = np.arange(30) % 5
    fit, expanded = fit_normal(X, weights=weights), X.repeat(weights)
    result = jx.bootstrap(fit, 0, 8000)
    assert_allclose(result.se["mean"], expanded.std() / np.sqrt(60), 0.04)
    whole = jx.bootstrap(fit_normal(expanded), 0, 8000)
    assert_allclose(result.flat_conf_int(0.8, "bca"), whole.flat_conf_int(0.8, "bca"), atol=0.08)
    sampled = jx.bootstrap(fit, 0, 8000, sampling_weights=True)
    assert_allclose(sampled.se["mean"], jx.robust(fit, sampling_weights=True).se["mean"], 0.07)


def test_clusters_are_resampled_whole():
    groups = np.arange(30) // 3
    x = X + 3 * sample(10, seed=1)[groups]
    result = jx.bootstrap(fit_normal(x), 0, 8000, clusters=groups)
    assert_allclose(result.se["mean"], x.reshape(10, 3).mean(1).std() / np.sqrt(10), 0.04)


def test_parametric_draws_give_the_sampling_distribution():
    weights = np.arange(30) % 3
    for fit in (fit_normal(X), fit_normal(X, weights=weights)):
        draws = jx.bootstrap(fit, 0, 4000, parametric=True).estimates["variance"]
        assert stats.kstest(30 * draws / fit.params["variance"], stats.chi2(29).cdf).pvalue > 0.01


def test_parametric_draws_keep_covariates_even_those_that_the_likelihood_ignores():
    class Censored(jx.Model):
        rate: jax.Array = jx.param(jx.positive)

        def log_prob(self, row):
            return row["event"] * jnp.log(self.rate) - self.rate * row["time"]

        def sample(self, key, row=None):
            time = jax.random.exponential(key) / self.rate
            return {"time": jnp.minimum(time, row["limit"]), "event": time < row["limit"]}

    time = np.random.default_rng(0).exponential(size=400)
    data = {"time": np.minimum(time, 0.5), "event": time < 0.5}
    fit = jx.mle(Censored(rate=1.0), data | {"limit": np.full(400, 0.5), "id": ["a"] * 400})
    result = jx.bootstrap(fit, 0, 1000, parametric=True)
    assert_allclose(result.se["rate"], fit.se["rate"], 0.1)
    fit = jx.mle(Censored(rate=1.0), data)
    given = jx.bootstrap(fit, 0, 1000, parametric=True, design={"limit": 0.5})
    assert_allclose(given.values, result.values)
    with pytest.raises(jx.DataError, match="'limit'"):
        jx.bootstrap(fit, 0, 10, parametric=True)


def test_dependent_data_need_the_parametric_bootstrap():
    fit = jx.mle(Autoregression(phi=0.0), series())
    with pytest.raises(jx.ModelError, match="parametric=True"):
        jx.bootstrap(fit, 0)
    assert_allclose(jx.bootstrap(fit, 0, parametric=True).se["phi"], fit.se["phi"], 0.1)


def test_failed_refits_are_counted():
    with pytest.warns(jx.EstimationWarning, match="refits failed"):
        result = jx.bootstrap(fit_normal(np.array([1.0, 1, 1, 1, 2])), 0, 300)
    constant = 0.8**5 + 0.2**5
    assert abs(result.failed - 300 * constant) < 4 * np.sqrt(300 * constant * (1 - constant))
    assert np.isnan(result.estimates["mean"]).sum() == result.failed
    assert np.isfinite(result.conf_int()["variance"]).all()
    assert "NO_FINITE_MAXIMUM" in result.summary()


def test_a_ragged_batch_with_a_fixed_parameter_and_a_bad_dataset():
    data = [X[:12], X, np.array([np.nan, 1.0])]
    fits = quietly(fit_normal, data, fixed=["variance"], batched=True)
    result = jx.bootstrap(fits, 0, 4000)
    assert_allclose(result.se["mean"], [x.std() / np.sqrt(len(x)) for x in data], 0.05)
    assert result.failed.tolist() == [0, 0, 4000]
    assert result.conf_int(method="bca")["variance"][:2].tolist() == [[1, 1], [1, 1]]


def test_bootstrap_requests_that_make_no_sense():
    fit = fit_normal(X)
    with pytest.raises(ValueError, match="replicates"):
        jx.bootstrap(fit, 0, 1)
    with pytest.raises(ValueError, match="no clusters"):
        jx.bootstrap(fit, 0, clusters=np.arange(30), parametric=True)
    with pytest.raises(jx.ModelError, match="Define sample"):
        jx.bootstrap(jx.mle(Gaussian(mean=0.0, variance=1.0), X), 0, parametric=True)
    with pytest.raises(ValueError, match="'percentile' or 'bca'"):
        jx.bootstrap(fit, 0, 10).conf_int(method="student")


@pytest.mark.quick
def test_the_three_tests_match_statsmodels():
    small, large = fit_counts(DATA, fixed=["b1"]), fit_counts(DATA)
    glm = lambda x: sm.GLM(DATA["y"], x, sm.families.Poisson()).fit(tol=1e-13)
    null, full = glm(np.ones(30)), glm(design(DATA["x"]))
    test = jx.lr_test(small, large)
    assert_allclose(test.statistic, 2 * (full.llf - null.llf), 1e-8)
    assert_allclose(test.p_value, stats.chi2.sf(test.statistic, 1))
    assert test.to_frame()["df"].tolist() == [1]
    assert_allclose(jx.wald_test(large, "b1").p_value, full.pvalues[1], 1e-4)
    joint = full.wald_test((np.eye(2), [1, 0.5]), scalar=True).statistic
    assert_allclose(jx.wald_test(large, {"b0": 1, "b1": 0.5}).statistic, joint, 1e-5)
    assert_allclose(jx.wald_test(large, lambda m: [m.b0, 2 * m.b1], 1).statistic, joint, 1e-5)
    score = null.score_test(DATA["x"][:, None])[0]
    assert_allclose(jx.score_test(small).statistic, score, 1e-6)
    robust = jx.robust(large)
    assert_allclose(
        jx.wald_test(robust, "b1").statistic, (full.params[1] / robust.se["b1"]) ** 2, 1e-6
    )


def test_tests_in_a_batch_hold_their_size():
    x = sample((2000, 100), mean=0)
    small, large = fit_normal(x, fixed=["mean"], batched=True), fit_normal(x, batched=True)
    t2 = 100 * x.mean(1) ** 2 / x.var(1)
    assert_allclose(jx.lr_test(small, large).statistic, 100 * np.log1p(t2 / 100), 1e-6, 1e-9)
    assert_allclose(jx.wald_test(large, "mean").statistic, t2, 1e-4, 1e-9)
    assert 0.035 < (jx.score_test(small).p_value < 0.05).mean() < 0.075
    comparison = jx.compare({"zero": small, "free": large})
    assert_array_equal(comparison.best() == "free", large.aic < small.aic)


def test_a_bootstrap_null_gives_the_exact_p_value():
    x = X[:6] - 0.2
    test = jx.lr_test(fit_normal(x, fixed=["mean"]), fit_normal(x), bootstrap=4999, key=0)
    assert_allclose(test.p_value, stats.ttest_1samp(x, 0).pvalue, atol=0.015)
    assert stats.kstest(5 * np.expm1(test.null_statistics / 6), stats.f(1, 5).cdf).pvalue > 0.01


def test_a_null_on_a_limit_halves_the_p_value():
    class Extra(jx.Model):
        tau: jax.Array = jx.param(jx.positive)

        def log_prob(self, x):
            return jax.scipy.stats.norm.logpdf(x, 1, jnp.sqrt(2 + self.tau))

    small = jx.mle(Extra(tau=0.0), X, fixed=["tau"])
    test = jx.lr_test(small, jx.mle(Extra(tau=1.0), X))
    ratio = np.mean((X - 1) ** 2) / 2
    assert_allclose(test.p_value, stats.chi2.sf(30 * (ratio - 1 - np.log(ratio)), 1) / 2, 1e-6)
    assert "tau is held on its limit" in test.null


def test_counting_components_needs_a_bootstrap_null_and_refits_keep_their_labels():
    rng = np.random.default_rng(0)
    y = rng.poisson(np.where(rng.random(120) < 0.4, 2, 9))
    one, two = jx.mle(jx.Poisson(), y), jx.mle(jx.Mixture(jx.Poisson(), k=2), y, restarts=2)
    with pytest.warns(jx.EstimationWarning, match="bootstrap=999"):
        assert np.isnan(jx.lr_test(one, two).p_value)
    test = jx.lr_test(one, two, bootstrap=39)
    assert test.p_value == 1 / 40
    assert np.median(test.null_statistics) < stats.chi2.median(2)
    rates = jx.bootstrap(two, 0, 200).estimates["rate"]
    assert (rates[:, 0] < rates[:, 1]).all()
    assert_allclose(rates.std(0), two.se["rate"], 0.35)


def test_fits_to_different_data_are_refused():
    large = fit_counts(DATA)
    for data, options in [
        (counts(seed=1), {}),
        (DATA | {"y": DATA["y"][::-1]}, {}),
        ({name: column[1:] for name, column in DATA.items()}, {}),
        (DATA, {"weights": np.full(30, 2)}),
    ]:
        small = fit_counts(data, fixed=["b1"], **options)
        for verb in (jx.lr_test, jx.compare):
            with pytest.raises(jx.DataError, match="different data"):
                verb(small, large)
    with pytest.raises(jx.DataError, match="different data"):
        jx.compare([fit_normal(X), fit_normal(np.exp(X))])
    plain = jx.lr_test(jx.mle(jx.Poisson(), DATA["y"]), large)
    assert_allclose(plain.statistic, jx.lr_test(fit_counts(DATA, fixed=["b1"]), large).statistic)


def test_tests_that_make_no_sense():
    small, large = fit_counts(DATA, fixed=["b1"]), fit_counts(DATA)
    with pytest.raises(jx.DataError, match="fewer free parameters"):
        jx.lr_test(large, small)
    nothing_free = jx.mle(
        Counts(b0=large.params["b0"], b1=large.params["b1"]), DATA, fixed=["b0", "b1"]
    )
    with pytest.raises(jx.DataError, match="not nested"):
        jx.lr_test(nothing_free, small)
    with pytest.raises(jx.DataError, match="b1 has no Wald error"):
        jx.wald_test(small, "b1")
    with pytest.raises(jx.DataError, match="singular"):
        jx.wald_test(large, lambda m: [m.b1, 2 * m.b1])
    with pytest.raises(jx.DataError, match="inside the parameter's range"):
        jx.wald_test(fit_normal(X), "variance")
    with pytest.raises(jx.DataError, match="held fixed"):
        jx.score_test(large)
    with pytest.raises(jx.DataError, match="positive definite"):
        jx.score_test(jx.mle(Normal(mean=9.0, variance=1.0), X, fixed=["mean"]))


@pytest.mark.quick
def test_compare_ranks_fits_and_sets_a_failed_one_aside():
    fits = [fit_normal(X, fixed=["mean"]), fit_normal(X)]
    comparison = jx.compare(fits)
    assert_allclose(comparison.aic, [fit.aic for fit in fits])
    assert_allclose(comparison.bic, [fit.bic for fit in fits])
    assert_allclose(comparison.weights[0], 1 / (1 + np.exp((fits[0].aic - fits[1].aic) / 2)))
    assert comparison.best("bic") == "Normal (1)"
    with pytest.warns(jx.EstimationWarning, match="stopped"):
        comparison = jx.compare({"null": fits[0], "stopped": quietly(fit_normal, X, max_iter=1)})
    assert comparison.best() == "null"
    assert comparison.to_frame()["status"].tolist() == ["MAXIMUM", "NOT_CONVERGED"]


@pytest.mark.parametrize(
    ("family", "x"),
    [(jx.Bernoulli(), 1.0 * (np.arange(20) < 4)), (jx.Poisson(), np.arange(12.0) ** 2 // 40)],
)
def test_bca_counts_half_of_the_replicates_that_tie_with_the_estimate(family, x):
    result = jx.bootstrap(jx.mle(family, x), 0, 4000)
    ((name, estimates),) = result.estimates.items()
    exact = np.round(estimates * len(x)) / len(x)
    assert np.mean(exact == x.mean()) > 0.08
    same = type("Replicates", (), {"bootstrap_distribution": exact})
    theirs = stats.bootstrap((x,), np.mean, n_resamples=0, bootstrap_result=same, method="bca")
    assert_allclose(result.conf_int(method="bca")[name], theirs.confidence_interval, 2e-3)
    rounded = result.derive(lambda m: jnp.round(getattr(m, name) * len(x)) / len(x))
    assert_allclose(rounded.conf_int(method="bca"), theirs.confidence_interval, 2e-3)


def test_refits_that_run_off_count_in_the_intervals():
    data = {
        "x": np.repeat([0.0, 1.0], 20),
        "y": 1.0 * (np.arange(40) % 20 < np.repeat([10, 2], 20)),
    }
    fit = jx.mle(jx.Regression(jx.Bernoulli(), p="x"), data)
    with pytest.warns(jx.EstimationWarning, match="NO_FINITE_MAXIMUM"):
        result = jx.bootstrap(fit, 0, 200, fn="p[x]")
    assert abs(result.failed - 200 * 0.95**40) < 15  # no success is drawn where x is 1
    assert np.isnan(result.estimates).sum() == result.failed
    assert np.isfinite(result.se)
    assert result.conf_int()[0] == -np.inf
    assert result.derive(lambda m: jnp.exp(m.coef["p"][1])).conf_int()[0] == 0
