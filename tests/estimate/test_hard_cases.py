"""Small inputs on which other tools fail, each as a user's own model with a naive start."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import HARD, assert_hard, hard_data, quietly
from jax.scipy import stats
from jax.scipy.special import gammaln, xlog1py, xlogy
from user_models import Logistic, PoissonRegression, design

import jaxest as jx


def positive():
    return jx.param(jx.positive, default=1.0)


def logistic(name, *columns):
    data = hard_data(name)
    x = design(*(data[column] for column in columns))
    return quietly(jx.mle, Logistic(beta=np.zeros(x.shape[1])), {"x": x, "y": data["y"]})


def by_index(values):
    return {f"b{k}": value for k, value in enumerate(values["beta"])}


def test_quasi_separation():
    name = "logit-quasi-separation-two-covariates"
    fit = logistic(name, "x1", "x2")
    assert_hard(name, fit, words=["separation", "beta[1] -> +inf and beta[2] -> +inf together"])
    assert np.isfinite(fit.se["beta"]).tolist() == [True, False, False]


def test_nearly_separated_is_a_maximum():
    fit = logistic("logit-one-overlap-finite", "x")
    assert_hard("logit-one-overlap-finite", fit, by_index(fit.params), by_index(fit.se))


def test_redundant_dummy():
    fit = logistic("logit-redundant-dummy", "a", "b", "c")
    words = ["beta[1] by +1, beta[2] by +1 and beta[3] by -1"]
    assert_hard("logit-redundant-dummy", fit, by_index(fit.params), by_index(fit.se), words)
    _, a, b, c = fit.params["beta"]
    identified = HARD["logit-redundant-dummy"]["expect"]["identified"]
    np.testing.assert_allclose([a + c, b + c], list(identified.values()), 1e-6)


def test_response_outside_the_support():
    with pytest.raises(jx.DataError, match=r"support.*column 'y' is 2"):
        logistic("logit-response-coded-1-2", "x")


def test_unbounded_at_a_threshold():
    class ThresholdGamma(jx.Model):
        loc: jax.Array = 9.0
        shape: jax.Array = positive()
        scale: jax.Array = positive()

        def log_prob(self, x):
            return stats.gamma.logpdf(x, self.shape, self.loc, self.scale)

    fit = quietly(jx.mle, ThresholdGamma(), hard_data("gamma-threshold-unbounded")["x"])
    assert_hard("gamma-threshold-unbounded", fit, words=["unbounded", "loc = 10.006", "Fix loc"])


class TwoNormals(jx.Model):
    w1: jax.Array = jx.param(jx.unit_interval, default=0.5)
    mu1: jax.Array
    mu2: jax.Array
    sigma1: jax.Array = positive()
    sigma2: jax.Array = positive()

    def log_prob(self, x):
        first = jnp.log(self.w1) + stats.norm.logpdf(x, self.mu1, self.sigma1)
        return jnp.logaddexp(
            first, jnp.log1p(-self.w1) + stats.norm.logpdf(x, self.mu2, self.sigma2)
        )


def test_collapse_on_ties():
    fit = quietly(jx.mle, TwoNormals(mu1=0.5, mu2=4), hard_data("mixture-collapse-on-ties")["x"])
    assert_hard("mixture-collapse-on-ties", fit, words=["sigma1 -> 0", "tied"])


def test_float32_with_an_offset():
    x = hard_data("mixture-float32-offset")["x"].astype(np.float32)
    assert_hard("mixture-float32-offset", jx.mle(TwoNormals(mu1=29999, mu2=30009), x))


def test_poisson_limit_with_a_naive_density():
    class Counts(jx.Model):
        mu: jax.Array = positive()
        alpha: jax.Array = positive()

        def log_prob(self, y):
            r = 1 / self.alpha
            odds = y * jnp.log(self.mu / (r + self.mu)) - r * jnp.log1p(self.mu / r)
            return gammaln(y + r) - gammaln(r) - gammaln(y + 1) + odds

    fit = quietly(jx.mle, Counts(), hard_data("negbin-underdispersed")["y"])
    assert_hard("negbin-underdispersed", fit, words=["alpha = 0"])
    assert np.isnan(fit.se["alpha"])


def test_normal_limit_with_a_naive_density():
    class Student(jx.Model):
        mu: jax.Array = 0.0
        sigma: jax.Array = positive()
        nu: jax.Array = positive()

        def log_prob(self, x):
            return stats.t.logpdf(x, self.nu, self.mu, self.sigma)

    fit = quietly(jx.mle, Student(), hard_data("student-t-light-tails")["x"])
    assert_hard("student-t-light-tails", fit, words=["nu -> inf"])


def test_fitted_probability_of_one():
    class LogBinomial(jx.Model):
        b0: jax.Array = 0.0
        b1: jax.Array = 0.0

        def log_prob(self, row):
            n, y, eta = row["trials"], row["successes"], self.b0 + self.b1 * row["x"]
            ways = gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1)
            return jnp.where(eta <= 0, ways + y * eta + xlog1py(n - y, -jnp.exp(eta)), -jnp.inf)

    fit = quietly(jx.mle, LogBinomial(), hard_data("log-binomial-probability-one"))
    assert_hard("log-binomial-probability-one", fit, words=["edge", "'x' is 4", "do not apply"])
    assert np.isnan([fit.se["b0"], fit.se["b1"]]).all()


@pytest.mark.parametrize("unit", [1, 1e9, 1e-9])
def test_variance_component_of_zero(unit):
    name = "random-intercept-variance-zero"
    fit = quietly(jx.mle, RandomIntercept(), hard_data(name)["y"].reshape(6, 4) * unit)
    assert fit.status == jx.Status.BOUNDARY
    assert fit.params["tau2"] == 0
    assert "tau2 = 0" in fit.message
    expect = HARD[name]["expect"]
    found = [fit.params["mu"] / unit, fit.params["sigma2"] / unit**2, fit.se["mu"] / unit]
    wanted = [expect["params"]["mu"], expect["params"]["sigma2"], expect["se"]["mu"]]
    np.testing.assert_allclose(found, wanted, expect["rtol"])
    np.testing.assert_allclose(fit.loglik + 24 * np.log(unit), expect["loglik"], expect["rtol"])


class RandomIntercept(jx.Model):
    mu: jax.Array = 0.0
    sigma2: jax.Array = positive()
    tau2: jax.Array = positive()

    def log_prob(self, y):
        between = self.sigma2 + len(y) * self.tau2
        squares = (
            jnp.sum((y - y.mean()) ** 2) / self.sigma2
            + len(y) * (y.mean() - self.mu) ** 2 / between
        )
        logs = (len(y) - 1) * jnp.log(self.sigma2) + jnp.log(between) + len(y) * jnp.log(2 * jnp.pi)
        return -(squares + logs) / 2


class ShiftedExponential(jx.Model):
    theta: jax.Array
    sigma: jax.Array = positive()

    def log_prob(self, x):
        return stats.expon.logpdf(x, self.theta, self.sigma)


@pytest.mark.parametrize("start", [0, 49, 70])
def test_support_that_depends_on_a_parameter(start):
    x = hard_data("shifted-exponential-support")["x"]
    fit = quietly(jx.mle, ShiftedExponential(theta=start), x)
    assert_hard("shifted-exponential-support", fit, words=["theta = 50.09", "edge of the support"])
    assert np.isnan(fit.se["theta"])


def test_transition_that_is_never_seen():
    class Chain(jx.Model):
        lambda1: jax.Array = positive()
        lambda2: jax.Array = positive()
        p12: jax.Array = jx.param(jx.unit_interval)
        p21: jax.Array = jx.param(jx.unit_interval)

        def log_likelihood(self, y):
            move = jnp.log(jnp.array([[1 - self.p12, self.p12], [self.p21, 1 - self.p21]]))
            emit = stats.poisson.logpmf(y[:, None], jnp.array([self.lambda1, self.lambda2]))
            step = lambda log_p, e: (jax.nn.logsumexp(log_p[:, None] + move, 0) + e, None)
            return jax.nn.logsumexp(jax.lax.scan(step, emit[0] + jnp.log(0.5), emit[1:])[0])

    fit = quietly(jx.mle, Chain(lambda2=100), hard_data("hmm-state-seen-only-last")["y"])
    assert_hard("hmm-state-seen-only-last", fit, words=["p21 is not identified"])


class Bivariate(jx.Model):
    mu_x: jax.Array = 0.0
    mu_y: jax.Array = 0.0
    sigma_x: jax.Array = positive()
    sigma_y: jax.Array = positive()
    rho: jax.Array = jx.param(jx.interval(-1, 1))
    accepts_missing = True

    def log_prob(self, row):
        # The discarded branches hold NaN, which would poison plain automatic derivatives.
        x, y, norm = row["x"], row["y"], stats.norm.logpdf
        centre = self.mu_y + self.rho * self.sigma_y * (x - self.mu_x) / self.sigma_x
        given_x = norm(y, centre, self.sigma_y * jnp.sqrt(1 - self.rho**2))
        of_x = norm(x, self.mu_x, self.sigma_x) + jnp.where(jnp.isnan(y), 0, given_x)
        return jnp.where(jnp.isnan(x), norm(y, self.mu_y, self.sigma_y), of_x)


@pytest.mark.parametrize(
    ("name", "words"),
    [("bivariate-never-observed-together", ["rho is not"]), ("bivariate-missing-at-random", [])],
)
def test_missing_values(name, words):
    fit = quietly(jx.mle, Bivariate(), hard_data(name))
    assert_hard(name, fit, words=words)
    assert "missing values" in fit.summary()


@pytest.mark.parametrize("start", [0, 1])
def test_timestamp_covariate(start):
    data = hard_data("poisson-timestamp-covariate")
    fit = jx.mle(PoissonRegression(b0=start, b1=start), {"x": data["t"], "y": data["y"]})
    assert_hard("poisson-timestamp-covariate", fit)


def test_frequency_weights():
    name = "poisson-frequency-weights-sandwich"
    assert_hard(name, jx.mle(PoissonRegression(b0=0, b1=0), hard_data(name), weights="weight"))


def test_nan_response():
    with pytest.raises(jx.DataError, match=r"'y', at row 3 .*missing=\"drop\""):
        jx.mle(PoissonRegression(b0=0, b1=0), hard_data("regression-nan-response"))


def test_values_near_1e9():
    class Gamma(jx.Model):
        shape: jax.Array = positive()
        scale: jax.Array = positive()

        def log_prob(self, x):
            return stats.gamma.logpdf(x, self.shape, scale=self.scale)

    assert_hard("gamma-values-near-1e9", jx.mle(Gamma(), hard_data("gamma-values-near-1e9")["x"]))


def test_start_at_a_stationary_minimum():
    class Cauchy(jx.Model):
        theta: jax.Array = 0.0

        def log_prob(self, x):
            return stats.cauchy.logpdf(x, self.theta)

    name = "cauchy-start-at-stationary-minimum"
    assert_hard(name, jx.mle(Cauchy(), hard_data(name)["x"]))


def test_zero_exposure():
    class Exposed(jx.Model):
        rate: jax.Array = positive()

        def log_prob(self, row):
            mean = self.rate * row["exposure"]
            return xlogy(row["y"], mean) - mean - gammaln(row["y"] + 1)

    assert_hard("poisson-zero-exposure", jx.mle(Exposed(), hard_data("poisson-zero-exposure")))


def test_zero_dose():
    class Hill(jx.Model):
        top: jax.Array = 1.0
        ec50: jax.Array = positive()
        h: jax.Array = positive()
        sigma: jax.Array = positive()

        def log_prob(self, row):
            mean = self.top / (1 + (self.ec50 / row["dose"]) ** self.h)
            return stats.norm.logpdf(row["y"], mean, self.sigma)

    fit = jx.mle(Hill(), hard_data("hill-curve-zero-dose"))
    assert_hard("hill-curve-zero-dose", fit)
    assert np.isfinite(fit.checks.hessian).all()
