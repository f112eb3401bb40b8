"""Maximum likelihood against closed forms and independent tools."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import statsmodels.api as sm
from jax.experimental.ode import odeint
from jax.scipy import stats
from user_models import Garch, Gaussian, Lifetime, Logistic, assert_same_fit, design, lifetimes

import jaxest as jx

X = np.random.default_rng(0).normal(3, 2, 50)
START = Gaussian(mean=0, variance=1)


@pytest.mark.quick
def test_normal_mean_and_variance():
    fit, n, v = jx.mle(START, X), len(X), X.var()
    np.testing.assert_allclose([fit.params["mean"], fit.params["variance"]], [X.mean(), v], 1e-10)
    np.testing.assert_allclose(fit.cov, np.diag([v / n, 2 * v**2 / n]), 1e-6, 1e-7)
    np.testing.assert_allclose(fit.loglik, -n / 2 * (np.log(2 * np.pi * v) + 1), 1e-12)
    np.testing.assert_allclose([fit.aic, fit.bic], np.array([4, 2 * np.log(n)]) - 2 * fit.loglik)
    assert (fit.status, fit.converged, fit.nobs) == (jx.Status.MAXIMUM, True, n)
    assert fit.names == ("mean", "variance")
    reach = 1.959963984540054 * np.sqrt(2 / n)
    np.testing.assert_allclose(fit.conf_int()["variance"], v * np.exp([-reach, reach]), 1e-6)


@pytest.mark.quick
def test_second_order_conditions():
    n, v = len(X), X.var()
    for checks in (jx.mle(START, X).checks, jx.check(Gaussian(mean=X.mean(), variance=v), X)):
        np.testing.assert_allclose(checks.gradient, 0, atol=1e-9)
        np.testing.assert_allclose(checks.hessian, np.diag([-n / v, -n / (2 * v**2)]), atol=1e-9)
        np.testing.assert_allclose(checks.determinant, n**2 / (2 * v**3))
        np.testing.assert_allclose(checks.eigenvalues, [-n / v, -n / (2 * v**2)])
        assert checks.is_maximum
    elsewhere = jx.check(Gaussian(mean=X.mean() + 0.01, variance=v), X)
    np.testing.assert_allclose(elsewhere.gradient[0], -0.01 * n / v)
    assert not elsewhere.is_maximum


def test_unset_parameters_and_a_models_own_start():
    class Started(Gaussian):
        def start(self, data, key):
            return self.replace(mean=data.mean(), variance=data.var())

    fit = jx.mle(Started(), X)
    assert_same_fit(fit, jx.mle(Gaussian(), X))
    assert fit.iterations < jx.mle(Gaussian(), X).iterations


def logistic_data(n, p, seed=0):
    rng = np.random.default_rng(seed)
    x = design(*rng.normal(size=(p - 1, n)))
    return {"x": x, "y": rng.random(n) < 1 / (1 + np.exp(-x @ rng.normal(0, p**-0.5, p)))}


@pytest.mark.parametrize(("n", "p"), [(300, 4), (600_001, 4), (4000, 220)])
def test_logistic_regression_of_any_size_matches_statsmodels(n, p):
    data = logistic_data(n, p)
    fit, peer = jx.mle(Logistic(beta=np.zeros(p)), data), sm.Logit(data["y"], data["x"]).fit(disp=0)
    np.testing.assert_allclose(fit.params["beta"], peer.params, atol=1e-7)
    np.testing.assert_allclose(fit.se["beta"], peer.bse, 1e-5)
    np.testing.assert_allclose(fit.loglik, peer.llf, 1e-11)


@pytest.mark.quick
def test_a_fixed_element_is_an_offset():
    data = logistic_data(300, 4)
    fit = jx.mle(Logistic(beta=[0, 0.5, 0, 0]), data, fixed=["beta[1]"])
    x, offset = data["x"][:, [0, 2, 3]], 0.5 * data["x"][:, 1]
    peer = sm.GLM(data["y"], x, sm.families.Binomial(), offset=offset).fit(tol=1e-12)
    np.testing.assert_allclose(fit.params["beta"], np.insert(peer.params, 1, 0.5), 1e-7)
    np.testing.assert_allclose(fit.se["beta"], np.insert(peer.bse, 1, 0), 1e-6)
    assert fit.names == ("beta[0]", "beta[2]", "beta[3]")
    np.testing.assert_allclose(fit.aic, peer.aic)


def test_everything_fixed_evaluates_the_likelihood():
    fit = jx.mle(START, X, fixed=["mean", "variance"])
    np.testing.assert_allclose(fit.loglik, stats.norm.logpdf(X).sum())


def test_an_optax_optimiser_reaches_the_same_fit():
    assert_same_fit(jx.mle(START, X, optimizer=optax.adam(0.1)), jx.mle(START, X))


@pytest.mark.quick
def test_a_prior_gives_the_posterior_mode():
    fit = jx.mle(
        Gaussian(mean=0, variance=4),
        X,
        fixed="variance",
        prior={"mean": Gaussian(mean=1, variance=0.5)},
    )
    precision = len(X) / 4 + 2
    np.testing.assert_allclose(fit.params["mean"], (X.sum() / 4 + 2) / precision)
    np.testing.assert_allclose(fit.se["mean"], precision**-0.5)
    np.testing.assert_allclose(fit.loglik, fit.model.log_likelihood(X))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).checks.hessian, [[-precision]])


def test_restarts_find_the_higher_peak():
    class Cauchy(jx.Model):
        theta: jax.Array

        def log_prob(self, x):
            return stats.cauchy.logpdf(x, self.theta)

    x = np.array([-1.6, -1.5, 3.0, 3.1, 3.2]) * 2
    assert jx.mle(Cauchy(theta=-3), x, restarts=1).params["theta"] < 0
    fit = jx.mle(Cauchy(theta=-3), x, restarts=200, key=jax.random.key(1))
    assert fit.params["theta"] > 5
    assert len(fit.restarts.optima) == 2


def garch_returns(n, seed):
    variance, returns = 1.0, np.random.default_rng(seed).normal(size=n)
    for t in range(n):
        returns[t] *= np.sqrt(variance)
        variance = 0.2 + 0.25 * returns[t] ** 2 + 0.55 * variance
    return returns


def test_dependent_rows_alone_and_in_a_ragged_batch():
    def loss(theta, returns):
        variance, total = returns.var(), 0
        for r in returns:
            total += (np.log(2 * np.pi * variance) + r**2 / variance) / 2
            variance = theta[0] + theta[1] * r**2 + theta[2] * variance
        return total

    series = [garch_returns(n, seed) for seed, n in enumerate([600, 450, 600])]
    start = Garch(omega=0.1, alpha=0.1, beta=0.8)
    fits = jx.mle(start, series, batched=True)
    assert_same_fit(fits[1], jx.mle(start, series[1]))
    assert fits.nobs.tolist() == [600, 450, 600]
    for fit, returns in zip(fits, series, strict=True):
        peer = scipy.optimize.minimize(loss, [0.2, 0.25, 0.55], (returns,), "Nelder-Mead", tol=1e-7)
        np.testing.assert_allclose(list(fit.params.values()), peer.x, 1e-5)
    with pytest.raises(jx.DataError, match="cannot use weights"):
        jx.mle(start, series[0], weights=np.ones(600))


class Decay(jx.Model):
    rate: jax.Array = jx.param(jx.positive, default=1.0)
    solver: str = "exact"

    def log_likelihood(self, y):
        times = jnp.linspace(0, 2, len(y))
        level = jnp.exp(-self.rate * times)
        if self.solver == "ode":
            level = odeint(lambda x, t, k: -k * x, 1.0, times, self.rate, rtol=1e-11, atol=1e-11)
        if self.solver == "loop":
            square = lambda state: (state[0] + 1, state[1] ** 2)
            root = jnp.exp(-self.rate * times / 8)
            level = jax.lax.while_loop(lambda state: state[0] < 3, square, (0, root))[1]
        return stats.norm.logpdf(y, level, 0.05).sum()


@pytest.mark.parametrize("solver", ["ode", "loop"])
def test_reverse_only_and_forward_only_likelihoods(solver):
    y = np.exp(-0.7 * np.linspace(0, 2, 8)) + 0.05 * np.random.default_rng(0).normal(size=8)
    assert_same_fit(jx.mle(Decay(solver=solver), y), jx.mle(Decay(), y), 1e-6)


def test_nested_models_constants_and_plain_equinox_modules():
    class Line(jx.Model):
        line: eqx.nn.Linear
        noise: Gaussian
        unit: jax.Array = jx.const(default=2.0)

        def log_prob(self, row):
            return self.noise.log_prob(row[1] - self.unit * self.line(row[0])[0])

    x, y = np.arange(50.0)[:, None], X + np.arange(50)
    model = Line(line=eqx.nn.Linear(1, 1, use_bias=False, key=jax.random.key(0)), noise=START)
    fit, peer = jx.mle(model, (x, y)), sm.OLS(y, design(x)).fit()
    assert list(fit.params) == ["line.weight", "noise.mean", "noise.variance"]
    found = [fit.model.noise.mean, 2 * fit.params["line.weight"][0, 0]]
    np.testing.assert_allclose(found, peer.params)


@pytest.mark.quick
def test_a_fit_pickles_and_reads_well():
    fit = jx.mle(Lifetime(shape=1, scale=1), lifetimes(200))
    copy = pickle.loads(pickle.dumps(fit))
    assert_same_fit(copy, fit)
    assert copy.summary() == fit.summary()
    assert copy.model.shape == fit.params["shape"]
    assert list(fit.to_frame()) == ["parameter", "estimate", "se", "z", "p", "lower", "upper"]
    with pytest.raises(ValueError, match=r"level=0\.95"):
        fit.conf_int(level=95)


def test_names_stay_text_in_the_notebook_view():
    class Named(Logistic):
        def element_labels(self):
            return {"beta": ["<script>", "a", "b", "c"]}

    view = jx.mle(Named(beta=np.zeros(4)), logistic_data(300, 4))._repr_html_()
    assert "beta[&lt;script&gt;]" in view
    assert "<script>" not in view


@pytest.mark.quick
def test_a_repeat_fit_compiles_nothing(caplog):
    jx.mle(Lifetime(shape=1, scale=1), lifetimes(200)).summary()
    with jax.log_compiles():
        jx.mle(Lifetime(shape=2, scale=3), lifetimes(190, seed=1)).summary()
    assert not [record for record in caplog.records if "compil" in record.message.lower()]


def test_a_hessian_too_large_for_memory_is_refused():
    class Means(jx.Model):
        means: jax.Array

        def log_likelihood(self, x):
            return stats.norm.logpdf(x, self.means).sum()

    x = np.random.default_rng(0).normal(size=100_000)
    fit = jx.mle(Means(means=np.zeros(len(x))), x)
    np.testing.assert_allclose(fit.params["means"], x, atol=1e-6)
    assert "more rows" in fit.summary()
    for request in (lambda: fit.se, lambda: fit.checks, lambda: jx.check(fit.model, x)):
        with pytest.raises(ValueError, match="too large for memory"):
            request()
