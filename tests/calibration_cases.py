"""Simulate from a model, and count how often an interval misses or a true hypothesis is rejected.

To add a case, write a function of a NumPy generator and a number of datasets under `@case`. It
yields a name and, for each dataset, whether the procedure erred. `test_calibration.py` runs the
cases briefly, and `benchmarks/calibration.py` at length.
"""

import warnings
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.path import Path
from scipy import stats

import jaxest as jx

SIZE = 0.05
FALSE_ALARM = 1e-3  # the chance that an exact procedure fails one check
CASES = {}


class Check(NamedTuple):
    name: str
    erred: np.ndarray
    rate: float = SIZE
    conservative: bool = False  # whether erring less often is expected, as with counts

    @property
    def allowed(self):
        """The range of the error rate that Monte Carlo error explains."""
        low, high = stats.binom.interval(1 - FALSE_ALARM, len(self.erred), self.rate)
        return low / len(self.erred) * (not self.conservative), high / len(self.erred)

    @property
    def holds(self):
        return self.allowed[0] <= np.mean(self.erred) <= self.allowed[1]


def case(quick, long):
    """Register a case, with its number of datasets in the tests and in the benchmark."""

    def register(fn):
        CASES[fn.__name__] = fn, {"quick": quick, "long": long}
        return fn

    return register


def run(name, length):
    """The checks of one case. Irregular fits are part of what is measured, so they do not warn."""
    fn, datasets = CASES[name]
    with warnings.catch_warnings(action="ignore", category=jx.EstimationWarning):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        return [Check(*check) for check in fn(rng, datasets[length])]


def misses(limits, truth):
    """A limit that is NaN counts as a miss."""
    return ~((limits[..., 0] <= truth) & (truth <= limits[..., 1]))


def rejects(test):
    return ~(test.p_value > SIZE)


def fit_line(family, x, y, coef=None, **options):
    model = jx.Regression(family, **{"loc" if isinstance(family, jx.Normal) else "rate": "x"})
    data = {"x": np.broadcast_to(x, y.shape), "y": y}
    return jx.mle(model.replace(coef=coef or model.coef), data, batched=True, **options)


def bisected_median(m):
    def halve(_, ends):
        below = m.log_sf(ends.mean()) > np.log(0.5)
        return jnp.where(below, ends.at[0].set(ends.mean()), ends.at[1].set(ends.mean()))

    return jax.lax.fori_loop(0, 30, halve, jnp.array([0.0, 50.0])).mean()


@case(quick=250, long=4000)
def censored_weibull(rng, count):
    life = 2 * rng.weibull(1.5, (count, 200))
    data = {"time": np.minimum(life, 3), "event": life < 3}
    fits = jx.mle(jx.Censored(jx.Weibull()), data, batched=True)
    median = lambda m: m.family.scale * np.log(2) ** (1 / m.family.shape)
    truth = 2 * np.log(2) ** (1 / 1.5)
    yield "Wald interval", misses(fits.conf_int()["shape"], 1.5)
    yield "delta method", misses(jx.derive(fits, median).conf_int(), truth)
    yield "delta method, by bisection", misses(jx.derive(fits, bisected_median).conf_int(), truth)
    yield "profile of a parameter", misses(jx.profile(fits, "shape").conf_int(), 1.5)
    yield "profile of a function", misses(jx.profile(fits, median).conf_int(), truth)


@case(quick=100, long=2000)
def joint_region(rng, count):
    fits = jx.mle(jx.Normal(), rng.normal(1, 2, (count, 100)), batched=True)
    edges = jx.contour(fits, "loc", "scale").points
    yield "contour", np.array([not Path(edge).contains_point((1, 2)) for edge in edges])


@case(quick=300, long=4000)
def poisson_regression(rng, count):
    x = np.linspace(-1, 1, 200)
    y = rng.poisson(np.exp(1 + 0.5 * x), (count, 200))
    large = fit_line(jx.Poisson(), x, y)
    small = fit_line(jx.Poisson(), x, y, {"rate": jnp.array([0, 0.5])}, fixed=["rate[x]"])
    yield "likelihood-ratio test", rejects(jx.lr_test(small, large))
    yield "Wald test", rejects(jx.wald_test(large, "rate", [1, 0.5]))
    yield "score test", rejects(jx.score_test(small))
    prediction, mean = jx.predict(large, {"x": [1.5]}), np.exp(1.75)
    yield "confidence band", misses(prediction.conf_int()[:, 0], mean)
    limits = prediction.prediction_interval(draws=1000)[:, 0]
    yield "prediction of a count", misses(limits, rng.poisson(mean, count)), SIZE, True
    wide = fit_line(
        jx.Poisson(), x, rng.poisson(np.exp(1 + 0.5 * x) * rng.gamma(4, 1 / 4, y.shape))
    )
    yield "sandwich, overdispersed", misses(jx.robust(wide).conf_int()["rate"][:, 1], 0.5)


@case(quick=600, long=4000)
def clustered_regression(rng, count):
    for groups, adjust in [(300, False), (8, "CR2"), (8, "CR3")]:
        codes = np.arange(600) % groups
        x = rng.normal(size=(count, groups))[:, codes] + rng.normal(size=(count, 600))
        y = x + rng.normal(size=(count, groups))[:, codes] / 2 + rng.normal(size=(count, 600))
        fits = jx.robust(fit_line(jx.Normal(), x, y), codes, adjust=adjust)
        name, conservative = f"{groups} clusters, {adjust or 'CR0'}", adjust == "CR3"
        yield name, misses(fits.conf_int()["loc"][:, 1], 1), SIZE, conservative
        yield f"{name}, joint test", rejects(jx.wald_test(fits, "loc", [0, 1])), SIZE, bool(adjust)


@case(quick=600, long=4000)
def sampling_weights(rng, count):
    y, weights = rng.normal(size=(count, 400)), rng.uniform(10, 100, (count, 400))
    fit = lambda model, **options: jx.mle(model, y, weights=weights, batched=True, **options)
    small, large = fit(jx.Normal(loc=0.0), fixed=["loc"]), fit(jx.Normal())
    yield "sandwich", misses(jx.robust(large, sampling_weights=True).conf_int()["loc"], 0)
    yield "likelihood-ratio test", rejects(jx.lr_test(small, large))


@case(quick=250, long=4000)
def small_sample_prediction(rng, count):
    x = np.linspace(-1, 1, 8)
    fits = fit_line(jx.Normal(), x, x + rng.normal(size=(count, 8)))
    limits = jx.predict(fits, {"x": [2.0]}).prediction_interval(draws=1000)[:, 0]
    yield "line, 8 rows", misses(limits, rng.normal(2, 1, count))
    fits = jx.mle(jx.Weibull(), rng.weibull(1.5, (count, 8)), batched=True)
    limits = jx.predict(fits, np.ones(1)).prediction_interval(draws=1000)[:, 0]
    yield "Weibull, 8 rows", misses(limits, rng.weibull(1.5, count))
    fits = jx.mle(jx.Uniform(), rng.random((count, 12)), batched=True)
    limits = jx.predict(fits, np.ones(1)).prediction_interval(draws=1000)[:, 0]
    yield "uniform, 12 rows", misses(limits, rng.random(count))


@case(quick=80, long=1000)
def bootstrap(rng, count):
    fits = jx.mle(jx.Exponential(), rng.exponential(0.5, (count, 200)), batched=True)
    rows = jx.bootstrap(fits, 0, 399)
    yield "percentile", misses(rows.conf_int()["rate"], 2)
    yield "BCa", misses(rows.conf_int(method="bca")["rate"], 2)
    yield "parametric", misses(jx.bootstrap(fits, 0, 399, parametric=True).conf_int()["rate"], 2)
    codes = np.arange(200) // 2
    fits = jx.mle(jx.Exponential(), rng.exponential(0.5, (count, 100))[:, codes], batched=True)
    yield "clusters", misses(jx.bootstrap(fits, 0, 399, clusters=codes).conf_int()["rate"], 2)
    table = rng.multinomial(100, [0.7, 0.3], count)
    fits = jx.mle(jx.Bernoulli(), np.tile([0, 1], (count, 1)), weights=table, batched=True)
    limits = jx.bootstrap(fits, 0, 399).conf_int(method="bca")["p"]
    yield "BCa with frequencies and ties", misses(limits + np.array([-1e-4, 1e-4]), 0.3), SIZE, True


@case(quick=250, long=4000)
def boundary(rng, count):
    y = rng.poisson(4, (count, 500))
    fit = lambda model, **options: jx.mle(model, y, batched=True, **options)
    large = fit(jx.NegativeBinomial())
    held = fit(jx.NegativeBinomial(dispersion=0.0), fixed=["dispersion"])
    yield "dispersion held at zero", rejects(jx.lr_test(held, large))
    yield "Poisson in negative binomial", rejects(jx.lr_test(fit(jx.Poisson()), large))


@case(quick=20, long=200)
def components(rng, count):
    y = rng.poisson(4, (count, 100))
    one = jx.mle(jx.Poisson(), y, batched=True)
    two = jx.mle(jx.Mixture(jx.Poisson(), k=2), y, batched=True, restarts=2)
    yield "bootstrap test of one against two", rejects(jx.lr_test(one, two, bootstrap=19, key=0))
