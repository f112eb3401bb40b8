"""A mean or a variance that a pole or a tail keeps from settling is withheld, by every method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxest as jx

close = np.testing.assert_allclose
# The posterior of the mean is normal about each of these, with a standard deviation of one half.
CENTRES = np.array([0.0, 0.3, -1.0, 6.0])


@pytest.fixture(scope="module", params=["conjugate", "quadrature", "nuts", "laplace"])
def means(request):
    x, prior = CENTRES[:, None] + np.array([-1.0, 1, -2, 2]), {"loc": jx.Normal(0.0, 1e4)}
    model = jx.Normal(scale=1.0)
    return jx.posterior(model, x, prior, fixed=["scale"], batched=True, method=request.param)


def test_a_pole_matters_only_where_there_is_mass(means):
    both = means.derive(lambda m: {"inverse": 1 / m.loc, "plain": m.loc})
    assert np.isnan(both.sd["inverse"][:3]).all() and np.isnan(both.mean["inverse"][:2]).all()
    close(both.sd["plain"], 0.5, 0.06)
    far = lambda power: stats.norm(6, 0.5).expect(lambda t: t**-power, lb=1, ub=12)
    close(both.mean["inverse"][3], far(1), 0.01)
    close(both.sd["inverse"][3], np.sqrt(far(2) - far(1) ** 2), 0.06)
    assert "inverse are too heavy" in both.message and "plain" not in both.message
    near, distant = (means[k].derive(lambda m: 1 / m.loc) for k in (1, 3))
    assert not np.isfinite(near.sd) and "too heavy" in near.summary() and not distant.message
    assert np.isfinite(near.credible_interval()).all()


def test_jumps_skew_and_mild_singularities_keep_their_moments(means):
    kinds = lambda m: jnp.stack([m.loc > 1.3, jnp.log(jnp.abs(m.loc)), jnp.exp(1.5 * m.loc)])
    found, rare = means[0].derive(kinds), stats.norm.sf(2.6)
    growth = stats.lognorm(0.75)
    close(found.mean, [rare, -(np.euler_gamma + np.log(8)) / 2, growth.mean()], 0.06, 0.003)
    close(found.sd, [np.sqrt(rare), np.pi / np.sqrt(8), growth.std()], 0.15, 0.02)


def test_a_tail_without_a_variance(means):
    # The square of a standard normal is chi-squared, whose generating function ends at one half.
    assert not np.isfinite(means[0].derive(lambda m: jnp.exp(0.45 * (2 * m.loc) ** 2)).sd)


def test_an_inverse_from_four_rows():
    x, prior = np.random.default_rng(3).normal(size=4), {"loc": jx.Normal(0.0, 3.0)}
    posterior = jx.posterior(jx.Normal(scale=1.0), x, prior, fixed=["scale"])
    assert not np.isfinite(posterior.derive(lambda m: 1 / m.loc).sd)


@pytest.mark.parametrize("columns", [2, 5])  # served by a grid, and by draws
def test_a_ratio_of_coefficients(columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, columns))
    model, prior = jx.Regression(jx.Normal(), "y", loc="x"), (0.0, 1e-3, 2.0, 1.0)
    prior = {("loc", "scale"): jx.OnVariance(jx.NormalInverseGamma(*prior))}
    posterior = jx.posterior(model, {"x": x, "y": 4 * x[:, 0] + rng.normal(size=40)}, prior)
    ratios = posterior.derive(lambda m: m.coef["loc"][:2] / m.coef["loc"][1::-1])
    assert not np.isfinite(ratios.sd[0])
    close(ratios.sd[1], posterior.sd["loc"][1] / posterior.mean["loc"][0], 0.03)


def test_nuts_invents_no_moments_for_a_cauchy_posterior():
    class Location(jx.Model):
        loc: jax.Array = jx.param()

        def log_prob(self, x):
            return jax.scipy.stats.cauchy.logpdf(x, jnp.sinh(self.loc)) + jnp.log(
                jnp.cosh(self.loc)
            )

    result = jx.posterior(Location(), np.zeros(1), {"loc": jx.Flat()}, method="nuts")
    cauchy = result.derive(lambda m: jnp.sinh(m.loc))
    assert np.isnan(cauchy.sd) and np.isfinite(result.sd["loc"])
    close(cauchy.quantile([0.25, 0.75]), [-1, 1], 0.15)
