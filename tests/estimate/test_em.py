"""Classical EM results, with the models written as a user would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import quietly
from jax.scipy.special import gammaln, xlogy

import jaxest as jx


class BetaMixture(jx.Model):
    pi: jax.Array = jx.param(jx.unit_interval)
    a: jax.Array = jx.param(jx.positive)
    b: jax.Array = jx.param(jx.positive)

    def parts(self, x):
        first = jnp.log((1 - self.pi) * self.a) + (self.a - 1) * jnp.log(x)
        return first, jnp.log(self.pi * self.b) + (self.b - 1) * jnp.log1p(-x)

    def log_prob(self, x):
        return jnp.logaddexp(*self.parts(x))

    def expected_stats(self, x):
        w = jnp.exp(self.parts(x)[1] - self.log_prob(x))
        return w, 1 - w, (1 - w) * jnp.log(x), w * jnp.log1p(-x)

    def m_step(self, stats):
        second, first, log_x, log_rest = stats
        return BetaMixture(pi=second / (first + second), a=-first / log_x, b=-second / log_rest)


class CensoredExponential(jx.Model):
    rate: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        return row["seen"] * jnp.log(self.rate) - self.rate * row["time"]

    def expected_stats(self, row):
        return 1.0, row["time"] + (1 - row["seen"]) / self.rate

    def m_step(self, stats):
        return self.replace(rate=stats[0] / stats[1])


class PoissonRates(jx.Model):
    beta: jax.Array = jx.param(jx.positive)
    tau: jax.Array = jx.param(jx.positive)
    accepts_missing = True

    def log_likelihood(self, data):
        poisson = lambda k, mean: xlogy(k, mean) - mean - gammaln(k + 1)
        seen = ~jnp.isnan(data["x"])
        of_x = jnp.where(seen, poisson(jnp.where(seen, data["x"], 0), self.tau), 0)
        return jnp.sum(of_x + poisson(data["y"], self.beta * self.tau))

    def e_step(self, data):
        return jnp.where(jnp.isnan(data["x"]), self.tau, data["x"]), data["y"]

    def m_step(self, stats):
        x, y = stats
        beta = y.sum() / x.sum()
        return PoissonRates(beta=beta, tau=(x + y) / (beta + 1))


START = BetaMixture(pi=0.4, a=2.5, b=3.5)


def beta_sample(a, b, shape, seed=0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < 0.5, rng.beta(1, b, shape), rng.beta(a, 1, shape))


def lifetimes():
    time = np.random.default_rng(1).exponential(2.0, 60)
    return {"time": np.minimum(time, 2.5), "seen": time < 2.5}


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.quick
def test_no_step_lowers_the_likelihood(accelerate):
    x = beta_sample(3, 5, 1000)
    fit = jx.em(START, x, accelerate=accelerate)
    assert len(fit.trace) > 3
    assert np.diff(fit.trace).min() > -1e-10
    np.testing.assert_allclose(fit.trace[[0, -1]], [START.log_likelihood(x), fit.loglik])
    direct = jx.mle(START, x)
    for name, truth in {"pi": 0.5, "a": 3, "b": 5}.items():
        np.testing.assert_allclose(fit.params[name], direct.params[name], 1e-6)
        np.testing.assert_allclose(fit.se[name], direct.se[name], 1e-5)
        assert abs(fit.params[name] - truth) < 3 * fit.se[name]


@pytest.mark.quick
def test_plain_em_is_the_textbook_sequence():
    x, (pi, a, b) = beta_sample(3, 5, 1000), (0.4, 2.5, 3.5)
    for _ in range(3):
        first, second = (1 - pi) * a * x ** (a - 1), pi * b * (1 - x) ** (b - 1)
        w = second / (first + second)
        pi, a, b = w.mean(), -(1 - w).sum() / ((1 - w) @ np.log(x)), -w.sum() / (w @ np.log1p(-x))
    with pytest.warns(jx.EstimationWarning, match="stopped after 3 iterations"):
        fit = jx.em(START, x, accelerate=False, max_iter=3)
    np.testing.assert_allclose([fit.params[name] for name in ("pi", "a", "b")], [pi, a, b], 1e-12)
    assert fit.status == jx.Status.NOT_CONVERGED
    assert len(fit.trace) == 4


def test_restarts_report_the_optima_of_the_uniform_case():
    fit = quietly(jx.em, START, beta_sample(2, 2, 1000, seed=3), restarts=24)
    assert len(fit.restarts.optima) > 1
    np.testing.assert_allclose(fit.loglik, fit.restarts.loglik.max(), atol=1e-6)
    assert "A rival within the 95% cut-off" in fit.summary()


@pytest.mark.parametrize("accelerate", [True, False])
def test_multiple_poisson_rates(accelerate):
    x, y = np.array([np.nan, 4, 9, np.nan, 3, 7]), np.array([5.0, 9, 14, 11, 8, 12])
    fit = jx.em(PoissonRates(beta=1, tau=np.ones(6)), {"x": x, "y": y}, accelerate=accelerate)
    seen = ~np.isnan(x)
    beta = y[seen].sum() / x[seen].sum()
    np.testing.assert_allclose(fit.params["beta"], beta, 1e-6)
    tau = np.where(seen, (x + y) / (beta + 1), y / beta)
    np.testing.assert_allclose(fit.params["tau"], tau, 1e-6)


def test_censored_exponential():
    data = lifetimes()
    fit = jx.em(CensoredExponential(rate=1), data)
    rate = data["seen"].sum() / data["time"].sum()
    np.testing.assert_allclose(fit.params["rate"], rate, 1e-9)
    np.testing.assert_allclose(fit.se["rate"], rate / np.sqrt(data["seen"].sum()), 1e-6)


@pytest.mark.parametrize("start", [0.01, 0.45])
@pytest.mark.quick
def test_a_wrong_m_step_is_reported_even_if_it_climbs_at_first(start):
    class Wrong(CensoredExponential):
        def m_step(self, stats):
            return self.replace(rate=0.97 * stats[0] / stats[1])

    with pytest.warns(jx.EstimationWarning, match="M-step lowered"):
        fit = jx.em(Wrong(rate=start), lifetimes())
    assert not fit.converged


def test_with_a_fixed_parameter_em_equals_mle():
    x = beta_sample(3, 5, 1000)
    by_em, direct = (verb(START, x, fixed=["a"]) for verb in (jx.em, jx.mle))
    assert by_em.params["a"] == 2.5
    np.testing.assert_allclose(by_em.params["b"], direct.params["b"], 1e-8)
