"""Simulation-based calibration of `jx.posterior`, for the tests and for the benchmarks.

Parameters are drawn from the prior and data from the model, both by NumPy. The truth's rank in a
right posterior is then uniform, also among the posteriors that pass their checks, as those checks
see only the data.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import stats

import jaxest as jx

LEVEL = 0.9
logpdf = jax.scipy.stats.norm.logpdf


class Case(NamedTuple):
    model: jx.Model
    prior: dict
    simulate: Callable  # from a generator and a count, the truths by name and the datasets
    methods: tuple[str, ...]
    predicts: bool = True  # whether the last row of each dataset is held out


class Groups(jx.Model):
    """Centred normal effects, whose density has no finite mode."""

    mu: jax.Array = jx.param()
    tau: jax.Array = jx.param(jx.positive)
    theta: jax.Array = jx.param(shape=5)

    def log_likelihood(self, y):
        return (logpdf(y, self.theta, 1.0) + logpdf(self.theta, self.mu, self.tau)).sum()


class Squared(jx.Model):
    """The data do not tell the root's sign, and the prior favours one."""

    root: jax.Array = jx.param()

    def log_prob(self, x):
        return logpdf(x, self.root**2, 1.0)

    def sample(self, key, row=None):
        return self.root**2 + jax.random.normal(key)


def _normal(rng, count):
    scale = np.sqrt(2 / rng.gamma(3, 1, count))
    loc = rng.normal(0, scale / np.sqrt(0.5))
    return {"loc": loc, "scale": scale}, rng.normal(loc, scale, (9, count)).T


def _plentiful(rng, count):
    loc, scale = rng.normal(0, 2, count), rng.lognormal(0, 0.5, count)
    return {"loc": loc, "scale": scale}, rng.normal(loc, scale, (401, count)).T


def _skewed(rng, count):
    rate = rng.gamma(0.7, 2, count)
    return {"rate": rate}, rng.exponential(1 / rate, (3, count)).T


def _bounded(rng, count):
    loc, scale = rng.uniform(-1, 1, count), rng.uniform(0.5, 2, count)
    return {"loc": loc, "scale": scale}, rng.normal(loc, scale, (5, count)).T


def _hierarchical(rng, count):
    mu, tau = rng.normal(0, 2, count), np.abs(rng.normal(0, 1.5, count))
    theta = rng.normal(mu, tau, (5, count)).T
    return {"mu": mu, "tau": tau, "theta": theta}, rng.normal(theta)


def _multimodal(rng, count):
    root = rng.normal(0.5, 1.5, count)
    return {"root": root}, rng.normal(root**2, 1, (4, count)).T


_GENERAL = ("quadrature", "nuts", "laplace")
CASES = {
    "unimodal": Case(
        jx.Normal(),
        {("loc", "scale"): jx.OnVariance(jx.NormalInverseGamma(0.0, 0.5, 3.0, 2.0))},
        _normal,
        ("conjugate", *_GENERAL),
    ),
    "nearly normal": Case(
        jx.Normal(),
        {"loc": jx.Normal(0.0, 2.0), "scale": jx.LogNormal(0.0, 0.5)},
        _plentiful,
        _GENERAL,
    ),
    "skewed": Case(
        jx.Exponential(), {"rate": jx.Gamma(0.7, 0.5)}, _skewed, ("conjugate", *_GENERAL)
    ),
    "bounded": Case(
        jx.Normal(),
        {"loc": jx.Uniform(-1.0, 1.0), "scale": jx.Uniform(0.5, 2.0)},
        _bounded,
        _GENERAL,
    ),
    "hierarchical": Case(
        Groups(),
        {
            "mu": jx.Normal(0.0, 2.0),
            "tau": jx.Truncated(jx.Normal(0.0, 1.5), lower=0.0),
            "theta": jx.Flat(),
        },
        _hierarchical,
        ("nuts", "laplace"),
        predicts=False,
    ),
    "multimodal": Case(Squared(), {"root": jx.Normal(0.5, 1.5)}, _multimodal, _GENERAL),
}


class Calibration(NamedTuple):
    """Over the posteriors that passed. Coverages are NaN where there are none."""

    passed: int
    ranks: float  # the p-value of uniform deciles, for the worst element, times their number
    central: float  # the coverage that is furthest from `LEVEL`, over the elements
    shortest: float
    predictive: float
    predicted: int  # how many held-out rows were tried


@jax.jit
def _new_rows(predictive, key):
    return jax.vmap(predictive.sample)(jax.random.split(key, 999))


def _predicted(posterior, row, seed):
    """Whether the row is among the central share of itself and 999 predictive draws."""
    predictive = posterior.predictive
    # One length for all, so that the sampler is compiled once.
    picks = np.random.default_rng(seed).choice(len(predictive.weights), 4096, p=predictive.weights)
    even = predictive.replace(
        values=np.asarray(predictive.values)[picks], weights=np.ones(4096) / 4096
    )
    rank = np.sum(np.asarray(_new_rows(even, jax.random.key(seed))) < row)
    return abs((rank + 0.5) / 1000 - 0.5) < LEVEL / 2


def calibrate(case, method, count, predicted, seed=0):
    """Calibrate on `count` datasets, and the predictive interval on up to `predicted` of them."""
    truths, data = case.simulate(np.random.default_rng(seed), count)
    seen = data[:, :-1] if case.predicts else data
    with warnings.catch_warnings(action="ignore", category=jx.EstimationWarning):
        result = jx.posterior(case.model, seen, case.prior, method=method, batched=True, key=seed)
    if not len(passed := np.flatnonzero(result.converged)):
        return Calibration(0, *[np.nan] * 4, 0)

    def flat(by_name):
        parts = [np.reshape(by_name[n], (count, x[0].size, -1)) for n, x in truths.items()]
        return np.concatenate(parts, 1)[passed]

    def coverage(kind):
        limits = flat(result.credible_interval(level=LEVEL, kind=kind))
        shares = ((limits[..., :1] <= truth) & (truth <= limits[..., 1:])).mean(0).ravel()
        return shares[np.abs(shares - LEVEL).argmax()]

    truth = flat(truths)
    ranks = np.sum(flat(result.quantile(np.arange(1, 10) / 10)) < truth, -1)
    uniform = stats.chisquare((ranks[..., None] == np.arange(10)).sum(0), axis=1).pvalue
    hits = [_predicted(result[k], data[k, -1], k) for k in passed[: predicted * case.predicts]]
    return Calibration(
        len(passed),
        min(uniform.min() * len(uniform), 1),
        coverage("equal-tailed"),
        coverage("hpd"),
        np.mean(hits) if hits else np.nan,
        len(hits),
    )


def holds(found, size=1e-3):
    """Whether nothing is further off than Monte Carlo error makes it with that probability."""
    tried = [(found.central, found.passed), (found.shortest, found.passed), found[4:]]
    coverages = [stats.binomtest(round(x * n), n, LEVEL).pvalue for x, n in tried if n]
    return not found.ranks < size and all(p > size for p in coverages)
