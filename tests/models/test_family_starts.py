"""Every family fits 1,000 of its own datasets, over a wide range, from its default start."""

import jax
import numpy as np
import pytest
from cases import quietly

import jaxest as jx
from jaxest.core.layout import params_of

SETS, ROWS = 1000, 60
SHAPE = SETS, ROWS


def wide(rng, low, high, shape=(SETS, 1)):
    return np.exp(rng.uniform(np.log(low), np.log(high), shape))


def placed(rng):
    """A location and a scale, in any units."""
    scale = wide(rng, 1e-6, 1e6)
    return scale * wide(rng, 0.1, 1e3) * rng.normal(size=(SETS, 1)), scale


def covariances(rng):
    root = rng.normal(size=(SETS, 1, 3, 5)) * wide(rng, 1e-3, 1e3, (SETS, 1, 3, 1))
    return 10 * root[..., 0], root @ root.mT


TRUTHS = {
    jx.Normal: placed,
    jx.LogNormal: lambda rng: (rng.uniform(-20, 20, (SETS, 1)), wide(rng, 1e-3, 5)),
    jx.Exponential: lambda rng: (wide(rng, 1e-9, 1e9),),
    jx.Gamma: lambda rng: (wide(rng, 0.03, 1e8), wide(rng, 1e-9, 1e9)),
    jx.InverseGamma: lambda rng: (wide(rng, 0.03, 1e8), wide(rng, 1e-9, 1e9)),
    jx.Weibull: lambda rng: (wide(rng, 0.1, 1e3), wide(rng, 1e-9, 1e9)),
    jx.Beta: lambda rng: (wide(rng, 0.05, 1e5), wide(rng, 0.5, 1e5)),
    jx.StudentT: lambda rng: (wide(rng, 0.6, 200), *placed(rng)),
    jx.Cauchy: placed,
    jx.Logistic: placed,
    jx.Gumbel: placed,
    jx.GEV: lambda rng: (*placed(rng), rng.uniform(-0.4, 1.2, (SETS, 1))),
    jx.Uniform: lambda rng: np.cumsum(placed(rng), 0),
    jx.Bernoulli: lambda rng: (rng.beta(0.7, 0.7, (SETS, 1)),),
    jx.Binomial: lambda rng: (np.round(wide(rng, 1, 1e9, SHAPE)), wide(rng, 1e-6, 1)),
    jx.Poisson: lambda rng: (wide(rng, 0.2, 1e12),),
    jx.NegativeBinomial: lambda rng: (wide(rng, 1, 1e6), wide(rng, 1e-6, 5)),
    jx.BetaBinomial: lambda rng: (rng.integers(5, 200, SHAPE), *wide(rng, 0.3, 30, (2, SETS, 1))),
    jx.Categorical: lambda rng: (rng.dirichlet([3, 3, 3, 3], (SETS, 1)),),
    jx.Dirichlet: lambda rng: (wide(rng, 0.3, 1e4, (SETS, 1, 3)),),
    jx.MultivariateNormal: covariances,
}


def at_a_limit(family, x):
    """Which datasets have their maximum on a boundary; None where there is no simple rule."""
    if family is jx.Uniform:
        return np.ones(SETS, bool)
    if family is jx.Bernoulli:
        return np.ptp(x, axis=1) == 0
    if family is jx.NegativeBinomial:
        return x.var(1) <= x.mean(1)
    if family is jx.Categorical:
        return ~(x[..., None] == np.arange(4)).any(1).all(1)
    return None if family in (jx.StudentT, jx.BetaBinomial) else np.zeros(SETS, bool)


@pytest.mark.parametrize("family", TRUTHS, ids=lambda family: family.__name__)
def test_default_start(family):
    parameters = TRUTHS[family](np.random.default_rng(1))
    truth = family(*(np.broadcast_to(p, SHAPE + p.shape[2:]) for p in parameters))

    @jax.jit
    def simulated(truth):
        x = truth.sample(jax.random.key(2))
        return x, truth.log_prob(x).sum(1)

    x, true_loglik = map(np.asarray, simulated(truth))
    data = (x, parameters[0]) if family in (jx.Binomial, jx.BetaBinomial) else x
    fits = quietly(jx.mle, family(), data, batched=True)
    assert fits.converged.all(), [fits[k] for k in np.flatnonzero(~fits.converged)[:2]]
    if (expected := at_a_limit(family, x)) is not None:
        np.testing.assert_array_equal(fits.status == jx.Status.BOUNDARY, expected)
    if family is jx.Uniform:
        gaps = fits.flat_params - np.stack([x.min(1), x.max(1)], 1)
        assert (np.abs(gaps).max(1) < 1e-8 * np.ptp(x, axis=1)).all()

    # No fit is worse than the truth, and twice the gain is about chi-squared.
    gain = 2 * (fits.loglik - true_loglik) / len(fits.names)
    assert gain.min() > -1e-6
    assert 0.75 < gain.mean() / (2 if family is jx.Uniform else 1) < 1.25


@pytest.mark.parametrize(
    "model",
    [
        jx.Normal(loc=0), jx.LogNormal(scale=0.1), jx.Gamma(rate=1e3), jx.Gamma(shape=9),
        jx.InverseGamma(scale=1e-3), jx.Weibull(shape=300), jx.Beta(b=90), jx.Beta(a=0.1),
        jx.StudentT(df=1, loc=7), jx.Cauchy(loc=-9), jx.Gumbel(scale=1e-4), jx.Uniform(low=0),
        jx.GEV(shape=-0.9), jx.GEV(shape=3), jx.GEV(loc=2, scale=0.01), jx.GEV(scale=1e-3, shape=1),
    ],
    ids=lambda model: type(model).__name__,
)  # fmt: skip
def test_a_start_keeps_what_is_set_and_is_possible(model):
    x = np.random.default_rng(0).beta(2, 3, 40)
    begin = jax.jit(lambda model: (begun := model.start(x, None), begun.log_prob(x).sum()))
    begun, loglik = begin(model)
    assert np.isfinite(loglik)
    for name, value in params_of(model).items():
        assert value is None or value == params_of(begun)[name]
