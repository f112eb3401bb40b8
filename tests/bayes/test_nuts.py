"""NUTS and Laplace's method, their checks, and the views of a posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, stats

import jaxest as jx
from jaxest.bayes.methods.diagnostics import mixing

close = np.testing.assert_allclose
X = np.array([1.2, 0.3, 4.1])


class Linear(jx.Model):
    beta: jax.Array = jx.param(shape=5)
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        return jax.scipy.stats.norm.logpdf(row["y"], row["x"] @ self.beta, self.scale)


def regression():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(30, 1)) + 0.1 * rng.normal(size=(30, 5))) * np.geomspace(1e-3, 1e3, 5)
    return {"x": x, "y": x[:, 2] + rng.normal(size=30)}


def test_nuts_agrees_with_the_conjugate_regression():
    data, prior = regression(), jx.OnVariance(jx.NormalInverseGamma(0.0, 1e-6, 2.0, 1.0))
    exact = jx.posterior(jx.Regression(jx.Normal(), "y", loc="x"), data, {("loc", "scale"): prior})
    result = jx.posterior(Linear(), data, {("beta", "scale"): prior})
    assert (exact.method, result.method) == ("conjugate", "nuts")
    for ours, theirs in (("beta", "loc"), ("scale", "scale")):
        close((result.mean[ours] - exact.mean[theirs]) / exact.sd[theirs], 0, atol=0.07)
        close(result.sd[ours], exact.sd[theirs], 0.06)
    checks = result.diagnostics
    assert abs(result.log_evidence - exact.log_evidence) < 4 * checks["log_evidence_error"] < 0.05
    assert checks["rhat"]["beta"].max() < 1.01 and checks["ess"]["scale"] > 2000
    assert checks["divergences"] == 0 and "rhat" in result.to_frame()
    again = jx.posterior(Linear(), data, {("beta", "scale"): prior})
    other = jx.posterior(Linear(), data, {("beta", "scale"): prior}, key=jax.random.key(1))
    assert again.mean["scale"] == result.mean["scale"] != other.mean["scale"]
    tree = result.to_arviz()
    assert tree["posterior"]["beta"].shape == (4, 1000, 5)
    assert not tree["sample_stats"]["diverging"].any()
    assert len(jx.plot(result).axes) == 6
    # BlackJAX has its own version of these figures, which is independent of ArviZ's.
    from blackjax import diagnostics

    for name, theirs in (("rhat", "rhat"), ("ess", "ess_bulk"), ("ess_tail", "ess_tail")):
        expected = jax.jit(getattr(diagnostics, theirs))(tree["posterior"]["beta"].values)
        close(checks[name]["beta"], expected, 1e-6 if name == "rhat" else 0.01)


@pytest.mark.quick
def test_laplace_is_exact_for_a_normal_posterior_and_says_when_it_is_not():
    data, model = regression(), Linear(beta=np.zeros(5), scale=1.0)
    result = jx.posterior(
        model, data, {"beta": jx.Normal(0, 2)}, fixed=["scale", "beta[0]"], method="laplace"
    )
    x, y = data["x"][:, 1:], data["y"]
    cov = np.linalg.inv(x.T @ x + np.eye(4) / 4)
    close(result.mean["beta"], [0, *cov @ x.T @ y], 1e-6)
    close(result.sd["beta"], [0, *np.sqrt(cov.diagonal())], 1e-6)
    close(
        result.log_evidence,
        stats.multivariate_normal.logpdf(y, None, 4 * x @ x.T + np.eye(30)),
        1e-6,
    )
    with pytest.warns(jx.EstimationWarning, match="not normal"):
        skewed = jx.posterior(jx.Poisson(), np.zeros(3), {"rate": jx.Gamma(1, 1)}, method="laplace")
    assert skewed.status == jx.Status.NOT_CONVERGED


@pytest.mark.usefixtures("long_running")
def test_simulation_based_calibration():
    rng = np.random.default_rng(2)
    loc, scale = rng.uniform(-2, 2, 200), rng.lognormal(0, 0.5, 200)
    x = rng.normal(loc[:, None], scale[:, None], (200, 4))
    prior = {"loc": jx.Uniform(-2, 2), "scale": jx.LogNormal(0, 0.5)}
    result = jx.posterior(jx.Normal(), x, prior, batched=True, method="nuts", chains=2, draws=1500)
    deciles = result.quantile(np.arange(1, 10) / 10)
    for name, truth in (("loc", loc), ("scale", scale)):
        ranks = np.sum(deciles[name] < truth[:, None], 1)
        assert stats.chisquare(np.bincount(ranks, minlength=10)).pvalue > 0.01


def test_a_second_mode_is_not_passed_over():
    class Squared(jx.Model):
        root: jax.Array

        def log_prob(self, x):
            return -((x - self.root**2) ** 2)

    for method in ("nuts", "laplace"):
        with pytest.warns(jx.EstimationWarning, match="at least 2 modes"):
            jx.posterior(Squared(root=5.0), X + 30, {"root": jx.Normal(1, 9)}, method=method)


def test_a_funnel_that_cannot_be_straightened_is_reported():
    class Ring(jx.Model):
        effect: jax.Array = jx.param(shape=2)
        spread: jax.Array = jx.param(jx.positive)

        def log_likelihood(self, y):
            normal = jax.scipy.stats.norm.logpdf
            radius = jnp.linalg.norm(self.effect)
            return jnp.sum(normal(y, self.effect, 1)) + normal(radius, 1, self.spread)

    prior = {"effect": jx.Flat(), "spread": jx.LogNormal(-1, 1.2)}
    with pytest.warns(jx.EstimationWarning, match="not mixed|funnel"):
        result = jx.posterior(Ring(), np.array([-1.0, 1]), prior, method="nuts", draws=60)
    assert result.status == jx.Status.NOT_CONVERGED


def test_a_mode_at_which_no_chain_starts_is_not_passed_over():
    class Squared(jx.Model):
        root: jax.Array

        def log_prob(self, x):
            return -((x - self.root**2) ** 2)

    with pytest.warns(jx.EstimationWarning, match="at least 2 modes"):
        jx.posterior(Squared(root=5.0), X + 30, {"root": jx.Normal(1, 9)}, method="nuts", chains=1)


def test_mixing_figures_match_an_autoregression():
    noise = np.random.default_rng(0).normal(size=(4, 200000))
    chains = signal.lfilter([1], [1, -0.8], noise)
    rhat, ess, _ = mixing(chains)
    close([rhat, ess / chains.size], [1, 0.2 / 1.8], 0.06)
    assert mixing(chains + np.arange(4)[:, None])[0] > 1.1
    assert mixing(noise * np.array([[1], [1], [1], [4]]))[0] > 1.1


def test_the_plot_draws_the_three_densities():
    result = jx.posterior(jx.Poisson(), np.array([0.0, 2, 1]), {"rate": jx.Gamma(2, 1)})
    prior, likelihood, posterior = (line.get_xydata().T for line in jx.plot(result).axes[0].lines)
    close(prior[1], stats.gamma.pdf(prior[0], 2))
    close(likelihood[0][likelihood[1].argmax()], 1, 0.02)
    close(posterior[1], stats.gamma.pdf(posterior[0], 5, scale=1 / 4), atol=0.015)
    assert result.to_arviz()["posterior"]["rate"].shape == (4, 1000)
