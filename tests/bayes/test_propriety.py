"""A posterior is called improper if it is, and not for a funnel or a vague prior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import quietly
from scipy import special, stats

import jaxest as jx

close = np.testing.assert_allclose
logpdf = jax.scipy.stats.norm.logpdf
# Rubin (1981), eight schools.
Y, SE = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
HALF_CAUCHY = jx.Truncated(jx.Cauchy(0.0, 5.0), lower=0.0)


class Schools(jx.Model):
    mu: jax.Array = jx.param()
    tau: jax.Array = jx.param(jx.positive)
    theta: jax.Array = jx.param(shape=8)

    def log_likelihood(self, d):
        return (logpdf(d["y"], self.theta, d["se"]) + logpdf(self.theta, self.mu, self.tau)).sum()


class Reciprocal(jx.Model):
    def log_prob(self, x):
        return -jnp.log(x)


def schools(tau, unit=1.0, **options):
    prior = {"mu": jx.Normal(0.0, 5.0 * unit), "tau": tau, "theta": jx.Flat()}
    return jx.posterior(Schools(), {"y": unit * Y, "se": unit * SE}, prior, **options)


@pytest.mark.parametrize(
    ("prior", "same", "unit"),
    [
        (HALF_CAUCHY, stats.halfcauchy(0, 5), 1.0),
        (jx.Truncated(jx.Cauchy(0.0, 5e-4), lower=0.0), stats.halfcauchy(0, 5), 1e-4),
        (jx.Uniform(0.0, 30.0), stats.uniform(0, 30), 1.0),
    ],
)
def test_eight_schools_centred(prior, same, unit):
    # The reference integrates the effects out, and the rest on a grid.
    mu, tau = np.meshgrid(np.linspace(-25, 30, 111), np.arange(0.025, 100, 0.05))
    rows = stats.norm.logpdf(Y, mu[..., None], np.hypot(tau[..., None], SE))
    density = np.exp(rows.sum(-1)) * stats.norm.pdf(mu, 0, 5) * same.pdf(tau)
    result = schools(prior, unit)
    assert result.status == jx.Status.MAXIMUM
    for name, grid in (("mu", mu), ("tau", tau)):
        close(result.mean[name] / unit, np.average(grid, weights=density), 0.08)
    close(result.derive(lambda m: m.tau < unit).mean, density[tau < 1].sum() / density.sum(), 0.2)
    close(result.log_evidence + 8 * np.log(unit), np.log(density.sum() * 0.5 * 0.05), 0, 0.1)


def test_the_same_funnel_with_an_improper_prior():
    with pytest.warns(jx.EstimationWarning, match="does not integrate.*along tau"):
        assert schools(Reciprocal()).status == jx.Status.NO_FINITE_MAXIMUM


def test_a_funnel_whose_mass_runs_beyond_the_floats():
    with pytest.warns(jx.EstimationWarning, match="is proper, but"):
        assert schools(jx.Gamma(1e-3, 1e-3), draws=100).status == jx.Status.NOT_CONVERGED


def test_neals_funnel():
    class Funnel(jx.Model):
        v: jax.Array = jx.param()
        x: jax.Array = jx.param(shape=9)

        def log_likelihood(self, y):
            return logpdf(self.x, 0, jnp.exp(self.v / 2)).sum() + 0 * y.sum()

    result = jx.posterior(Funnel(), np.zeros(1), {"v": jx.Normal(0.0, 3.0), "x": jx.Flat()})
    close([result.mean["v"], result.sd["v"], result.log_evidence], [0, 3, 0], 0, 0.2)
    close(result.credible_interval()["v"], [-5.88, 5.88], 0.1)


class Counts(jx.Model):
    rate: jax.Array = jx.param(jx.positive)

    def log_prob(self, y):
        return jax.scipy.stats.poisson.logpmf(y, self.rate)


@pytest.mark.parametrize("shape", [1e-2, 1e-3, 1e-6])
def test_a_vague_gamma_prior_and_no_events(shape):
    counts = np.array([[0, 0, 0, 0, 0], [0, 2, 1, 0, 0]])
    result = jx.posterior(Counts(), counts, {"rate": jx.Gamma(shape, shape)}, batched=True)
    exact = stats.gamma(shape + counts.sum(1), scale=1 / (shape + 5))
    close([result.mean["rate"], result.sd["rate"]], [exact.mean(), exact.std()], 2e-3)
    close(result.log_evidence[0], shape * np.log(shape / (shape + 5)), 0, 5e-4)
    above = result.derive(lambda m: m.rate > 1e-100).mean
    close(above, exact.sf(1e-100), 0.02)


def test_a_vague_prior_at_a_limit_other_than_zero():
    prior = {"p": jx.Beta(1e-3, 1e-3)}
    result = jx.posterior(jx.Bernoulli(), np.ones(6), prior, method="quadrature")
    exact = stats.beta(6.001, 1e-3)
    close([1 - result.mean["p"], result.sd["p"]], [1 - exact.mean(), exact.std()], 3e-3)
    close(result.log_evidence, special.betaln(6.001, 1e-3) - special.betaln(1e-3, 1e-3), 0, 1e-3)


def test_a_vague_lognormal_prior():
    result = jx.posterior(Counts(), np.zeros(5), {"rate": jx.LogNormal(0.0, 1000.0)})
    u = np.linspace(-7000, 10, 200001)
    density = stats.norm.pdf(u, 0, 1000) * np.exp(-5 * np.exp(u))
    close(result.mean["rate"], np.average(np.exp(u), weights=density), 2e-3)
    close(result.log_evidence, np.log(np.trapezoid(density, u)), 0, 5e-4)


def test_a_vague_prior_beside_another_parameter():
    class Arms(jx.Model):
        rate: jax.Array = jx.param(jx.positive, shape=2)

        def log_prob(self, y):
            return jax.scipy.stats.poisson.logpmf(y, self.rate).sum()

    result = jx.posterior(Arms(), np.array([[0, 3], [0, 5]]), {"rate": jx.Gamma(1e-3, 1e-3)})
    exact = stats.gamma([1e-3, 8.001], scale=1 / 2.001)
    close([result.mean["rate"], result.sd["rate"]], [exact.mean(), exact.std()], 5e-3)


def test_the_limit_of_vague_priors_is_improper():
    result = quietly(jx.posterior, Counts(), np.zeros(5), {"rate": Reciprocal()})
    assert result.status == jx.Status.NO_FINITE_MAXIMUM


def test_a_variance_that_only_a_vague_prior_bounds():
    prior = {"loc": jx.Flat(), "scale": jx.OnVariance(jx.InverseGamma(1e-3, 1e-3))}
    with pytest.warns(jx.EstimationWarning, match="is proper, but"):
        assert jx.posterior(jx.Normal(), np.ones(1), prior).status == jx.Status.NOT_CONVERGED
