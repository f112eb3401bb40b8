"""Profiles against closed forms and against SciPy, regular and otherwise."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import HARD, hard_data, quietly
from inference_models import CUT, Autoregression, Normal, fit_normal, mean_limits, sample, series
from latent_models import BetaMixture
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from support import model
from user_models import Logistic, design

import jaxest as jx

X = sample()


def variance_profile(s, x=X):
    return -len(x) / 2 * (np.log(2 * np.pi * s) + x.var() / s)


def mean_profile(m, x=X):
    return -len(x) / 2 * (np.log(2 * np.pi * (x.var() + (m - x.mean()) ** 2)) + 1)


def squared_mean(model):
    return model.mean**2


@pytest.mark.quick
def test_the_profile_of_a_variance_has_its_closed_form():
    profile = jx.profile(fit_normal(X), "variance")
    values = np.array([0.01, 1, X.var(), 5, 1e4])
    assert_allclose(profile.loglik_at(values), variance_profile(values), 1e-9)
    assert profile.loglik_at(-1.0) == -np.inf
    assert_allclose(variance_profile(profile.conf_int()), profile.loglik - CUT, 1e-8)
    curve = profile.curve()
    assert_allclose(curve.loglik, variance_profile(curve.values), 1e-9)
    assert curve.values[0] < profile.conf_int()[0] < profile.conf_int()[1] < curve.values[-1]


@pytest.mark.parametrize("shift", [1.0, -0.6, -0.78, -3.0])
def test_the_induced_likelihood_of_a_many_to_one_function_takes_the_higher_branch(shift):
    x = X + shift
    fit = fit_normal(x)
    profile = jx.profile(fit, lambda m: m.mean**2)
    eta = np.array([0, 1e-3, 0.3, 2, 50])
    expected = np.maximum(mean_profile(np.sqrt(eta), x), mean_profile(-np.sqrt(eta), x))
    assert_allclose(profile.loglik_at(eta), expected, 1e-8)
    assert_allclose(profile.value, x.mean() ** 2, 1e-5)
    assert_allclose(profile.loglik_at(x.mean() ** 2), fit.loglik, 1e-9)
    assert profile.loglik_at(-0.5) == -np.inf
    ends = mean_limits(x)
    assert_allclose(profile.conf_int(), [(ends**2).min() * (ends.prod() > 0), max(ends**2)], 1e-6)


def test_a_branch_that_warm_starts_never_reach_is_found():
    # The function dips between the estimate and the side of the interval where it is greatest.
    x = X - X.mean() + 0.1
    fn = lambda m: jnp.where(m.mean > 0, m.mean**3, -10 * m.mean**3)
    profile, lowest = jx.profile(fit_normal(x), fn), mean_limits(x)[0]
    assert_allclose(profile.conf_int()[1], -10 * lowest**3, 1e-6)
    assert_allclose(profile.loglik_at(1.0), mean_profile(-(0.1 ** (1 / 3)), x), 1e-8)


@pytest.mark.parametrize("level", [0.1, 0.68, 0.95, 0.999999])
def test_limits_at_any_level(level):
    limits = jx.profile(fit_normal(X)).conf_int(level=level)
    assert list(limits) == ["mean", "variance"]
    assert_allclose(limits["mean"], mean_limits(X, level), 1e-6)


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-8), (0, 1e8), (1e6, 1)])
def test_limits_do_not_depend_on_units(offset, unit):
    fit = jx.mle(Normal(mean=offset, variance=unit**2), offset + unit * X)
    limits = jx.profile(fit, "mean").conf_int()
    assert_allclose((limits - offset) / unit, mean_limits(X), 1e-6)


def test_intervals_are_invariant_under_monotone_functions():
    fit = fit_normal(X)
    limits = jx.profile(fit, "variance").conf_int()
    found = jx.profile(fit, lambda m: {"sd": jnp.sqrt(m.variance), "precision": 1 / m.variance})
    assert_allclose(found.conf_int()["sd"], np.sqrt(limits), 1e-6)
    assert_allclose(found.conf_int()["precision"], 1 / limits[::-1], 1e-6)


def test_weights_and_fixed_parameters():
    weights = np.arange(30) % 3
    fit = fit_normal(X, weights=weights)
    assert_allclose(jx.profile(fit, "mean").conf_int(), mean_limits(X.repeat(weights)), 1e-6)
    known = fit_normal(X, fixed=["variance"])
    limits = jx.profile(known).conf_int()
    assert_allclose(limits["mean"], known.conf_int()["mean"], 1e-6)
    assert limits["variance"].tolist() == [1, 1]
    with pytest.raises(jx.DataError, match="holds variance fixed"):
        jx.profile(known, "variance")


@pytest.mark.parametrize("size", [8, 200])
def test_a_large_batch_matches_the_closed_form_and_isolates_a_bad_dataset(size):
    x = sample((600, size))
    x[3, 0] = np.nan
    fits = quietly(fit_normal, x, batched=True)
    profile = jx.profile(fits)
    assert_allclose(profile.conf_int()["mean"], mean_limits(x), atol=1e-5 * 2 / np.sqrt(size))
    ends, v = profile.conf_int()["variance"], x.var(1)[:, None]
    drops = np.delete(size / 2 * (np.log(ends / v) + v / ends - 1), 3, 0)
    assert_allclose(drops, CUT, 1e-5)
    assert len(profile.to_frame()) == 1200


def test_a_ragged_batch():
    data = [X[:9], X, X[:20]]
    profile = jx.profile(fit_normal(data, batched=True), "mean")
    assert_allclose(profile.conf_int(), [mean_limits(x) for x in data], 1e-6)
    assert_allclose(profile.loglik_at(0.0), [mean_profile(0, x) for x in data], 1e-9)


def test_a_whole_data_model():
    fit = jx.mle(Autoregression(phi=0.0), series())
    assert_allclose(jx.profile(fit, "phi").conf_int(), fit.conf_int()["phi"], 1e-6)


def test_an_overlap_of_one_pair_gives_a_lopsided_interval():
    data, case = hard_data("logit-one-overlap-finite"), HARD["logit-one-overlap-finite"]["expect"]
    fit = jx.mle(Logistic(beta=np.zeros(2)), {"x": design(data["x"]), "y": data["y"]})
    for name in ("beta[1]", ("beta", 1)):
        assert_allclose(jx.profile(fit, name).conf_int(), case["profile_ci95"]["b1"], case["rtol"])
    assert jx.profile(fit, "beta").conf_int().shape == (2, 2)


def test_an_estimate_on_a_boundary_has_a_one_sided_interval():
    case, y = HARD["negbin-underdispersed"]["expect"], hard_data("negbin-underdispersed")["y"]
    fit = quietly(jx.mle, jx.NegativeBinomial(), y)
    profile, upper = jx.profile(fit, "dispersion"), case["profile_ci95"]["alpha"][1]
    assert_allclose(profile.conf_int(), [0, upper], case["rtol"])
    assert_allclose(profile.loglik_at([0, upper]), fit.loglik - np.array([0, CUT]), 1e-7)
    assert "end of its range below" in profile.summary()
    both = jx.profile(fit, lambda m: [m.dispersion / (1 + m.dispersion), 1 / m.dispersion])
    assert_allclose(both.conf_int(), [[0, upper / (1 + upper)], [1 / upper, np.inf]], 1e-5)
    assert np.isnan(jx.derive(fit, lambda m: m.mean * m.dispersion).se)
    assert_allclose(jx.derive(fit, lambda m: 2 * m.mean).se, 2 * case["se"]["mu"], 1e-5)


def test_a_limit_that_the_data_do_not_bound_is_infinite():
    x = stats.t.ppf((np.arange(30) + 0.5) / 30, 3)
    fit = jx.mle(jx.StudentT(), x)
    lower, upper = jx.profile(fit, "df").conf_int()
    assert fit.loglik - stats.norm.logpdf(x, x.mean(), x.std()).sum() < CUT
    assert upper == np.inf
    cost = lambda p: -stats.t.logpdf(x, lower, p[0], np.exp(p[1])).sum()
    assert_allclose(-optimize.minimize(cost, [0, 0]).fun, fit.loglik - CUT, 1e-7)


def test_an_interval_ends_at_the_edge_of_the_support():
    class Shifted(jx.Model):
        start: jax.Array
        scale: jax.Array = jx.param(jx.positive)

        def log_prob(self, x):
            density = -(x - self.start) / self.scale - jnp.log(self.scale)
            return jnp.where(x >= self.start, density, -jnp.inf)

    x = hard_data("shifted-exponential-support")["x"]
    fit = quietly(jx.mle, Shifted(start=40.0, scale=5.0), x)
    lowest = x.mean() - (x.mean() - x.min()) * np.exp(CUT / len(x))
    assert_allclose(jx.profile(fit, "start").conf_int(), [lowest, x.min()], 1e-7)


def test_a_ridge_bounds_only_what_is_identified():
    data = hard_data("logit-redundant-dummy")
    rows = {"x": design(data["a"], data["b"], data["c"]), "y": data["y"]}
    fit = quietly(jx.mle, Logistic(beta=np.zeros(4)), rows)
    limits = jx.profile(fit, "beta").conf_int()
    assert limits[1:].tolist() == [[-np.inf, np.inf]] * 3
    loglik = lambda b: 2 * special.log_expit(b) + 6 * special.log_expit(-b)
    assert_allclose(loglik(limits[0]), loglik(-np.log(3)) - CUT, 1e-6)
    for errors in (fit, jx.robust(fit)):  # the model is saturated, so the two agree
        derived = jx.derive(errors, lambda m: [m.beta[1] + m.beta[3], m.beta[1] - m.beta[3]])
        assert_allclose(derived.value[0], np.log(5), 1e-5)
        assert_allclose(derived.se, [np.sqrt(1 / 2 + 1 / 6 + 1 / 5 + 1 / 3), np.nan], 1e-4)


def test_a_correlation_is_profiled_and_its_diagonal_stays():
    class Standard(jx.Model):
        r: jax.Array = jx.param(jx.correlation)

        def log_prob(self, x):
            r = self.r[1, 0]
            return -(jnp.log1p(-r * r) + (x @ x - 2 * r * x[0] * x[1]) / (1 - r * r)) / 2

    x = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 30)
    limits = jx.profile(jx.mle(Standard(r=np.eye(2)), x), "r").conf_int()
    assert_allclose(limits[0, 0], 1)
    loglik = lambda r: stats.multivariate_normal.logpdf(x, cov=[[1, r], [r, 1]]).sum()
    top = -optimize.minimize_scalar(lambda r: -loglik(r), bounds=(0, 0.99)).fun
    assert_allclose([loglik(r) for r in limits[0, 1]], top - CUT, 1e-7)


def test_a_better_optimum_on_the_way_is_reported():
    class Cauchy(jx.Model):
        loc: jax.Array

        def log_prob(self, x):
            return -jnp.log1p((x - self.loc) ** 2)

    x = np.array([-2.0, -1.9, 1.7, 2.0, 2.3])
    fit = jx.mle(Cauchy(loc=-2.0), x, restarts=1)
    with pytest.warns(jx.EstimationWarning, match="better optimum"):
        profile = jx.profile(fit, "loc")
    assert profile.improved
    assert_allclose(profile.better.loglik, jx.mle(Cauchy(loc=2.0), x).loglik)
    assert jx.profile(profile.better, "loc").better is None


def test_a_beta_mixture_that_looks_uniform_says_nothing_of_its_weight():
    start, data = BetaMixture(pi=0.5, a=2.0, b=2.0), np.random.default_rng(0).random((30, 1000))
    fits = [fit for x in data if (fit := quietly(jx.mle, start, x)).loglik < CUT]
    assert len(fits) > 15
    for fit in fits:
        assert quietly(jx.profile, fit, "pi").conf_int().tolist() == [0, 1]


def test_a_beta_mixture_that_is_identified_bounds_its_weight():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(1000) < 0.5, rng.beta(1, 5, 1000), rng.beta(3, 1, 1000))
    fit = jx.mle(BetaMixture(pi=0.5, a=2.0, b=2.0), x)
    for pi in jx.profile(fit, "pi").conf_int():
        density = lambda a, b, pi=pi: (1 - pi) * a * x ** (a - 1) + pi * b * (1 - x) ** (b - 1)
        best = optimize.minimize(lambda p, f=density: -np.log(f(*p)).sum(), [3, 5])
        assert_allclose(-best.fun, fit.loglik - CUT, 1e-6)


@pytest.mark.quick
def test_a_contour_lies_at_its_level():
    fit = fit_normal(X)
    region = jx.contour(fit, "mean", "variance", level=0.9)
    mean, variance = region.points.T
    loglik = stats.norm.logpdf(X[:, None], mean, np.sqrt(variance)).sum(0)
    assert_allclose(2 * (fit.loglik - loglik), stats.chi2.ppf(0.9, 2), 1e-4)
    assert_allclose([mean.min(), mean.max()], mean_limits(X, stats.chi2.cdf(4.60517, 1)), 2e-2)
    assert list(region.to_frame()) == ["mean", "variance"]
    with pytest.raises(jx.DataError, match="exactly two"):
        jx.contour(fit, "mean")
    with pytest.raises(jx.DataError, match="move apart"):
        jx.contour(fit, "mean", lambda m: 2 * m.mean)


def test_profiles_pickle():
    fit = fit_normal(X)
    for what in ("mean", squared_mean):
        profile = jx.profile(fit, what)
        again = pickle.loads(pickle.dumps(profile))
        assert_allclose(again.conf_int(level=0.8), profile.conf_int(level=0.8))
    again = pickle.loads(pickle.dumps(jx.profile(fit, lambda m: m.mean**2)))
    assert_allclose(again.conf_int(), profile.conf_int())
    with pytest.raises(jx.DataError, match="pickled without its function"):
        again.conf_int(level=0.8)


def test_requests_that_make_no_sense():
    fit = fit_normal(X)
    with pytest.raises(jx.DataError, match="NOT_CONVERGED"):
        jx.profile(quietly(fit_normal, X, max_iter=1), "mean")
    with pytest.raises(ValueError, match=r"level=0\.95"):
        jx.profile(fit, "mean").conf_int(level=95)
    with pytest.raises(jx.DataError, match="no parameter 'mu'"):
        jx.profile(fit, "mu")
    with pytest.raises(TypeError, match=r"result of jx\.mle"):
        jx.profile(fit.model, "mean")
    with pytest.raises(TypeError, match="batched fit"):
        jax.jit(lambda fit: jx.profile(fit, "mean").value)(fit)
    with pytest.warns(jx.EstimationWarning, match="ignores this fit's robust errors"):
        limits = jx.profile(jx.robust(fit), "mean").conf_int()
    assert_allclose(limits, mean_limits(X), 1e-6)


def test_a_ratio_that_is_open_on_one_side_has_an_infinite_limit():
    x = np.random.default_rng(0).normal(size=(400, 25, 2)) + np.array([1.5, 0.2])
    density = lambda m, row: -((row[0] - m.a) ** 2 + (row[1] - m.b) ** 2) / 2
    fits = jx.mle(model(density, a=jx.real, b=jx.real)(a=0.0, b=0.0), x, batched=True)
    limits = jx.profile(fits, lambda m: m.a / m.b).conf_int()
    for (a, b), found in zip(x.mean(1), limits, strict=True):
        k = 2 * CUT / 25
        fieller = np.sort(np.roots([b**2 - k, -2 * a * b, a**2 - k]))
        if b**2 < k:
            fieller = [fieller[1], np.inf] if b > 0 else [-np.inf, fieller[0]]
        assert_allclose(found, fieller, 1e-4)
    assert 100 < np.isinf(limits).sum() < 400
