"""Limits at the far end of a curved valley, and maxima part of the way along one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from cases import quietly
from corpus import case, shifted_lognormal
from jax.scipy.stats import gamma
from support import close, model

import jaxest as jx

LOGNORMAL = case("shifted lognormal")[0]


def normal_loglik(x):
    return scipy.stats.norm.logpdf(x.T, x.mean(-1), x.std(-1)).sum(0)


@pytest.mark.parametrize(("rows", "loc", "scale"), [(30, 3, 0.5), (500, 100, 15)])
def test_a_lognormal_goes_to_the_normal(rows, loc, scale):
    x = np.random.default_rng(0).normal(loc, scale, (30, rows))
    x = x[scipy.stats.skew(x, 1) < 0]
    fits = quietly(jx.mle, LOGNORMAL, x, batched=True)
    np.testing.assert_array_equal(fits.status, jx.Status.BOUNDARY)
    np.testing.assert_array_equal(fits.flat_params, [[-np.inf, np.inf, 0]] * len(x))
    close(fits.loglik, normal_loglik(x), 0, 1e-4)
    assert "shift -> -inf, mu -> inf and sigma = 0" in fits.message[0]


def test_resamples_can_leave_the_end_of_a_valley():
    x = np.random.default_rng(3).normal(3, 0.5, 40)
    x = x if scipy.stats.skew(x) < 0 else 6 - x
    result = quietly(jx.bootstrap, quietly(jx.mle, LOGNORMAL, x), 0, 30)
    assert set(result.status.tolist()) == {jx.Status.BOUNDARY, jx.Status.MAXIMUM}


def test_a_maximum_far_along_the_valley_is_found():
    x = np.random.default_rng(0).normal(10, 1, (400, 100))
    x = x[(scipy.stats.skew(x, 1) > 0.005) & (scipy.stats.skew(x, 1) < 0.03)]
    fits = jx.mle(LOGNORMAL, x, batched=True)

    def profile(log_distance, row):
        logs = np.log(row + np.exp(log_distance))
        return logs.sum() - normal_loglik(logs)

    best = [scipy.optimize.minimize_scalar(profile, bounds=(1, 9), args=(row,)) for row in x]
    assert len(x) >= 10
    close(fits.loglik, [-found.fun for found in best], 0, 1e-7)


def test_a_parameter_outside_the_valley_keeps_its_error():
    both = lambda m, r: shifted_lognormal(m, r["x"]) - (r["y"] - m.mean) ** 2 / 2
    kinds = {"shift": jx.real, "mu": jx.real, "sigma": jx.positive, "mean": jx.real}
    x, y = 10 - np.random.default_rng(0).gamma(9, 0.3, 50), np.linspace(0, 1, 50)
    fit = quietly(jx.mle, model(both, **kinds)(), {"x": x, "y": y})
    assert fit.status == jx.Status.BOUNDARY
    close([fit.params["mean"], fit.se["mean"]], [0.5, 50**-0.5], 1e-4)
    close(fit.loglik, normal_loglik(x) - 25 * y.var(), 0, 1e-4)


def test_a_noisy_gamma_goes_to_the_normal():
    shifted = lambda m, x: gamma.logpdf(x, m.shape, m.loc, m.scale)
    x = 10 - np.random.default_rng(0).gamma(9, 0.3, 50)
    fit = quietly(jx.mle, model(shifted, loc=jx.real, shape=jx.positive, scale=jx.positive)(), x)
    np.testing.assert_array_equal(fit.flat_params, [-np.inf, np.inf, 0])
    close(fit.loglik, normal_loglik(x), 0, 1e-2)


def test_a_separation_among_a_million_rows_is_no_maximum():
    """Weights stand for the rows, whose slope rounds to zero while their curvature does not."""

    def logit(m, r):
        eta = m.a + m.b * r["x"] + m.c * r["z"]
        return r["y"] * eta - jnp.logaddexp(0, eta)

    x, z = np.random.default_rng(1).normal(size=(1500, 16)), np.arange(16) < 3
    data = {"x": x, "z": z, "y": np.array([1.0, 1, 1, *[0, 1] * 6, 0])}
    data = jax.tree.map(lambda column: np.broadcast_to(column, x.shape), data)
    weights = 10 ** np.random.default_rng(2).uniform(3, 6, (len(x), 1)) * np.ones(16)
    logistic = model(logit, a=jx.real, b=jx.real, c=jx.real)()
    fits = quietly(jx.mle, logistic, data, weights=weights, batched=True)
    assert not fits.converged.any()
