"""Conjugate updates against closed forms, and against the general methods."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import HARD
from scipy import optimize, special, stats

import jaxest as jx

close = np.testing.assert_allclose
X = np.array([1.2, 0.3, 4.1])
COUNTS = np.array([0.0, 2, 1])
LINE = {"y": np.array([1.2, 0.3, 4.1, 2.5]), "x": np.array([0.5, -1, 2, 1.5])}
PLANE = np.random.default_rng(0).normal(size=(8, 2)) @ [[1, 0.5], [0, 2]] + 3
JOINT = jx.OnVariance(jx.NormalInverseGamma(0.5, 0.2, 2.0, 1.5))
SHEET = np.array([[2.0, 0.5], [0.5, 1.0]])
PAIRS = {
    "bernoulli": (jx.Bernoulli(), np.zeros(3), {"p": jx.Beta(0.5, 0.5)}, None),
    "binomial": (jx.Binomial(5), COUNTS, {"p": jx.Beta(2, 3)}, None),
    "poisson": (jx.Poisson(), COUNTS * 0, {"rate": jx.Gamma(0.2, 0.1)}, None),
    "exponential": (jx.Exponential(), X, {"rate": jx.Gamma(2, 1)}, None),
    "censored": (
        jx.Censored(jx.Exponential()), {"time": X, "event": np.array([1, 0, 0])},
        {"rate": jx.Gamma(1, 1)}, None,
    ),
    "gamma": (jx.Gamma(shape=2.5), X, {"rate": jx.Gamma(2, 1)}, ["shape"]),
    "mean": (jx.Normal(scale=2.0), X, {"loc": jx.Normal(1, 3)}, ["scale"]),
    "variance": (jx.Normal(loc=1.0), X, {"scale": jx.OnVariance(jx.InverseGamma(1, 1))}, ["loc"]),
    "normal": (jx.Normal(), X, {("loc", "scale"): JOINT}, None),
    "regression": (jx.Regression(jx.Normal(), "y", loc="x"), LINE, {("loc", "scale"): JOINT}, None),
    "coefficients": (
        jx.Regression(jx.Normal(scale=0.7), "y", loc="x"), LINE,
        {"loc": jx.Normal(0, 2)}, ["scale"],
    ),
    "categorical": (jx.Categorical(k=3), COUNTS, {"probs": jx.Dirichlet([0.5, 1, 2])}, None),
    "vector": (
        jx.MultivariateNormal(cov=SHEET), PLANE,
        {"loc": jx.MultivariateNormal([0.0, 1], 3 * SHEET[::-1, ::-1])}, ["cov"],
    ),
    "covariance": (
        jx.MultivariateNormal(loc=[3.0, 3]), PLANE, {"cov": jx.InverseWishart(5, SHEET)}, ["loc"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("pair", PAIRS)
def test_each_pair_agrees_with_quadrature(pair):
    model, data, prior, fixed = PAIRS[pair]
    exact = jx.posterior(model, data, prior, fixed=fixed)
    general = jx.posterior(model, data, prior, fixed=fixed, method="quadrature")
    assert (exact.method, general.method) == ("conjugate", "quadrature")
    close(general.log_evidence, exact.log_evidence, 0, 3e-4)
    limits = exact.credible_interval(), general.credible_interval()
    for name, sd in exact.sd.items():
        assert (abs(general.mean[name] - exact.mean[name]) <= 3e-4 * sd).all()
        assert (abs(limits[0][name] - limits[1][name]).T <= 5e-3 * sd.T).all()
        close(general.sd[name], sd, 5e-4)


def test_normal_inverse_wishart_agrees_with_nuts():
    prior = {("loc", "cov"): jx.NormalInverseWishart([2.0, 2], 0.5, 8, SHEET)}
    exact = jx.posterior(jx.MultivariateNormal(), PLANE, prior)
    sampled = jx.posterior(jx.MultivariateNormal(), PLANE, prior, method="nuts", draws=4000)
    close(sampled.log_evidence, exact.log_evidence, 0, 0.03)
    limits = exact.credible_interval(level=0.8), sampled.credible_interval(level=0.8)
    for name, sd in exact.sd.items():
        close((sampled.mean[name] - exact.mean[name]) / sd, 0, atol=0.05)
        close((limits[0][name] - limits[1][name]) / sd[..., None], 0, atol=0.12)
        close(sampled.sd[name], sd, 0.08)
    density = jx.InverseWishart(5, SHEET).log_prob(SHEET + np.eye(2))
    close(density, stats.invwishart(5, SHEET).logpdf(SHEET + np.eye(2)))


@pytest.mark.quick
def test_beta_binomial():
    a, b, y, n = 2.0, 3.0, 7, 20
    result = jx.posterior(jx.Binomial(n), np.array([y]), {"p": jx.Beta(a, b)})
    weight, true = (a + b) / (n + a + b), stats.beta(y + a, n - y + b)
    close(result.prior_weight["p"], weight)
    close(result.mean["p"], weight * a / (a + b) + (1 - weight) * y / n)
    close([result.as_prior()["p"].a, result.as_prior()["p"].b], true.args)
    close(result.log_evidence, stats.betabinom(n, a, b).logpmf(y))
    close(result.estimate("mode")["p"], (y + a - 1) / (n + a + b - 2))
    close(result.estimate("median")["p"], true.median())
    limits = result.credible_interval(level=0.9, kind="hpd")["p"]
    close([np.diff(true.cdf(limits))[0], np.divide(*true.pdf(limits))], [0.9, 1], 1e-4)
    close(result.derive(lambda m: m.p / (1 - m.p)).mean, (y + a) / (n - y + b - 1), 1e-6)
    new = np.arange(n + 2.0)
    close(result.predictive.log_prob(new), stats.betabinom(n, *true.args).logpmf(new))
    close(np.mean(jx.simulate(result.predictive, 0, 5000)), n * true.mean(), 0.02)
    none = jx.posterior(jx.Binomial(n), np.array([0]), {"p": jx.Beta(1, 1)})
    close(none.credible_interval(kind="hpd")["p"], [0, stats.beta(1, n + 1).ppf(0.95)])


def test_a_posterior_pickles():
    result = jx.posterior(jx.Binomial(20), np.array([7]), {"p": jx.Beta(2, 3)})
    assert pickle.loads(pickle.dumps(result)).summary() == result.summary()


def test_huge_counts():
    case = HARD["beta-binomial-posterior-huge-counts"]
    data, expect = {name: np.array([x]) for name, x in case["data"].items()}, case["expect"]
    result = jx.posterior(jx.Binomial(), data, {"p": jx.Beta(1, 1)})
    close([result.mean["p"], result.sd["p"]], list(expect["params"].values()), expect["rtol"])
    close(result.log_evidence, expect["log_marginal_likelihood"], expect["rtol"])


@pytest.mark.parametrize("shift", [0.0, 1e8])
def test_normal_normal(shift):
    mu, tau, sigma = 1.0 + shift, 3.0, 2.0
    result = jx.posterior(
        jx.Normal(scale=sigma), X + shift, {"loc": jx.Normal(mu, tau)}, fixed=["scale"]
    )
    weight = sigma**2 / 3 / (sigma**2 / 3 + tau**2)
    close(result.prior_weight["loc"], weight)
    close(result.mean["loc"] - shift, weight + (1 - weight) * X.mean())
    close(result.sd["loc"] ** 2, weight * tau**2)
    close(result.log_evidence, stats.multivariate_normal.logpdf(X - 1, None, 4 * np.eye(3) + 9))


@pytest.mark.parametrize(
    "pair", ["binomial", "censored", "variance", "normal", "regression", "vector"]
)
def test_two_halves_equal_the_whole(pair):
    model, data, prior, fixed = PAIRS[pair]
    part = lambda rows: jax.tree.map(lambda x: x[rows], data)
    first = jx.posterior(model, part(slice(2)), prior, fixed=fixed)
    second = jx.posterior(model, part(slice(2, None)), first.as_prior(), fixed=fixed)
    whole = jx.posterior(model, data, prior, fixed=fixed)
    assert second.method == "conjugate"
    jax.tree.map(lambda a, b: close(a, b, 1e-9), second.as_prior(), whole.as_prior())
    close(first.log_evidence + second.log_evidence, whole.log_evidence)


def test_batches_with_weights_and_their_own_priors():
    rng = np.random.default_rng(0)
    sets = [rng.poisson(3, n).astype(float) for n in (1, 7, 40)]
    weights = [rng.integers(1, 4, len(x)) for x in sets]
    first = jx.posterior(
        jx.Poisson(), sets, {"rate": jx.Gamma(2, 1)}, weights=weights, batched=True
    )
    second = jx.posterior(jx.Poisson(), sets, first.as_prior(), batched=True)
    shape = 2 + np.array([x @ (w + 1) for x, w in zip(sets, weights, strict=True)])
    true = stats.gamma(shape, scale=[1 / (1 + np.sum(w + 1)) for w in weights])
    close(second.mean["rate"], true.mean())
    close(second.credible_interval(level=0.5)["rate"].T, true.interval(0.5))
    close(second[1].as_prior()["rate"].shape, shape[1])
    with pytest.warns(jx.EstimationWarning, match="1 of 2"):
        bad = jx.posterior(jx.Poisson(), [X, COUNTS], {"rate": jx.Gamma(2, 1)}, batched=True)
    assert list(bad.status) == [jx.Status.NOT_FINITE, jx.Status.MAXIMUM]
    close(bad.mean["rate"], [np.nan, 5 / 4])


def test_what_only_looks_conjugate_is_integrated():
    class Doubled(jx.Poisson):
        def log_prob(self, x):
            return jax.scipy.stats.poisson.logpmf(x, 2 * self.rate)

    prior = {"rate": jx.Gamma(2, 1)}
    result = jx.posterior(Doubled(), COUNTS, prior)
    assert result.method == "quadrature" and np.isnan(result.prior_weight["rate"])
    close(result.mean["rate"], 5 / 7, 1e-6)
    with pytest.raises(ValueError, match="no conjugate update"):
        jx.posterior(Doubled(), COUNTS, prior, method="conjugate")
    between = jx.interval_censored([1.0], [2.0])
    result = jx.posterior(jx.Censored(jx.Exponential()), between, prior)
    assert result.method == "quadrature"
    close(result.log_evidence, np.log(1 / 4 - 1 / 9), 1e-6)


def test_users_extend_the_table():
    class Geometric(jx.Model):
        p: jax.Array = jx.param(jx.unit_interval)

        def log_prob(self, failures):
            return jnp.log(self.p) + failures * jnp.log1p(-self.p)

    @jx.conjugate(Geometric, "p", jx.Beta)
    def _(model, prior, total):
        count, failures = total(lambda x: (1, x))
        after = jx.Beta(prior.a + count, prior.b + failures)
        return after, (prior.a + prior.b) / (after.a + after.b)

    result = jx.posterior(Geometric(), 2 * COUNTS, {"p": jx.Beta(1, 2)})
    assert result.method == "conjugate"
    close([result.mean["p"], result.log_evidence], [1 / 3, special.betaln(4, 8) + np.log(2)])


@pytest.mark.quick
def test_bayes_factor_against_a_sharp_hypothesis():
    y = np.array([15])
    free = jx.posterior(jx.Binomial(20), y, {"p": jx.Beta(1, 1)})
    fair = jx.posterior(jx.Binomial(20, 0.5), y, {}, fixed=["p"])
    close(jx.bayes_factor(free, fair).value, 1 / 21 / stats.binom.pmf(15, 20, 0.5))
    assert "Bayes factor" in jx.bayes_factor(free, fair).summary()
    with pytest.raises(jx.DataError, match="same data"):
        jx.bayes_factor(free, jx.posterior(jx.Binomial(20), COUNTS, {"p": jx.Beta(1, 1)}))


@pytest.mark.quick
def test_empirical_bayes_in_closed_form():
    rng = np.random.default_rng(0)
    sets = [rng.poisson(rate, rng.integers(1, 9)) for rate in rng.gamma(3, 1 / 2, 30)]
    fit = jx.empirical_bayes(jx.Poisson(), sets, {"rate": jx.Gamma(1, 1)})
    total, n = np.array([(x.sum(), len(x)) for x in sets]).T
    cost = lambda p: -stats.nbinom.logpmf(total, p[0], p[1] / (p[1] + n)).sum()
    best = optimize.minimize(cost, [1, 1], method="Nelder-Mead", options={"xatol": 1e-8}).x
    close([fit.params["shape"], fit.params["rate"]], best, 1e-5)
    close(
        jx.posterior(jx.Poisson(), sets, fit.model.prior, batched=True).log_evidence.sum(),
        fit.loglik,
    )


def test_empirical_bayes_for_any_model():
    class Noisy(jx.Model):
        effect: jax.Array = jx.param()

        def log_prob(self, x):
            return jax.scipy.stats.norm.logpdf(x, self.effect)

    rng = np.random.default_rng(0)
    x = rng.normal(rng.normal(5, 2, (30, 1)), 1, (30, 4))
    fit = jx.empirical_bayes(Noisy(), x, {"effect": jx.Normal(0, 1)})
    means = x.mean(1)
    close([fit.params["loc"], fit.params["scale"] ** 2], [means.mean(), means.var() - 1 / 4], 1e-4)
    close(fit.se["loc"], means.std() / np.sqrt(30), 1e-3)


@pytest.mark.parametrize(
    ("prior", "words"),
    [
        ({"loc": jx.Normal(0, 1)}, "no prior for scale"),
        ({"mean": jx.Normal(0, 1)}, "no parameter 'mean'"),
        ({"loc": jx.Poisson(1), "scale": jx.Flat()}, "wrong support: Poisson is discrete"),
        ({"loc": jx.Flat(), "scale": jx.Normal(-9, 1)}, "wrong support: 100.0%"),
        ({"loc": jx.Dirichlet([1, 1]), "scale": jx.Flat()}, "wrong support: Dirichlet"),
        ({"loc": jx.Normal(0, -1), "scale": jx.Flat()}, "invalid scale"),
        ({"loc": jx.Normal([0, 1], 1), "scale": jx.Flat()}, r"has shape \(2,\)"),
        ({("loc", "scale"): JOINT.variance}, "OnVariance"),
    ],
)
def test_priors_that_cannot_be_meant(prior, words):
    with pytest.raises(jx.DataError, match=words):
        jx.posterior(jx.Normal(), X, prior)


def test_a_prior_that_overhangs_is_cut_with_a_warning():
    with pytest.warns(jx.EstimationWarning, match="50.0% of its mass"):
        result = jx.posterior(jx.Poisson(), np.zeros(1), {"rate": jx.Normal(0, 1)})
    close(result.log_evidence, np.log(2) + 0.5 + stats.norm.logsf(1), 1e-6)


def test_bad_data_are_named():
    with pytest.raises(jx.DataError, match="row 1"):
        jx.posterior(jx.Binomial(5), np.array([1, 9, 2]), {"p": jx.Beta(2, 3)})
