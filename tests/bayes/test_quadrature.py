"""Quadrature on users' own models, against closed forms and SciPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import quietly
from scipy import integrate, optimize, special, stats

import jaxest as jx

THREE = np.array([1.2, 0.3, 4.1])


class Gaussian(jx.Model):
    loc: jax.Array = jx.param()
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        return jax.scipy.stats.norm.logpdf(x, self.loc, self.scale)


class Power(jx.Model):
    """The improper density x ** power."""

    power: jax.Array

    def log_prob(self, x):
        return self.power * jnp.log(x)


def reference(power=-1.0):
    return {"loc": jx.Flat(), "scale": Power(power=power)}


def student(x, power=-1.0):
    """The exact posteriors of the mean and the variance, and the evidence."""
    n, squares = len(x), np.sum((x - x.mean()) ** 2)
    df = n - 2 - power
    log_evidence = special.gammaln(df / 2) - df / 2 * np.log(squares / 2) - np.log(4 * n) / 2
    return (
        stats.t(df, x.mean(), np.sqrt(squares / n / df)),
        stats.invgamma(df / 2, scale=squares / 2),
        log_evidence - (n - 1) / 2 * np.log(2 * np.pi),
    )


def assert_matches(result, name, mean, sd, log_evidence):
    assert (result.method, result.status) == ("quadrature", jx.Status.MAXIMUM)
    np.testing.assert_allclose(result.mean[name], mean, 0, 5e-4 * sd)
    np.testing.assert_allclose(result.sd[name], sd, 5e-4)
    np.testing.assert_allclose(result.log_evidence, log_evidence, 0, 5e-4)


def on_line(log_density, *edges):
    """The mean, the standard deviation and the log of the integral."""
    area = lambda f: sum(
        integrate.quad(lambda t: f(t) * np.exp(log_density(t)), a, b, epsabs=0)[0]
        for a, b in itertools.pairwise(edges)
    )
    total = area(lambda t: 1)
    mean = area(lambda t: t) / total
    return mean, np.sqrt(area(lambda t: (t - mean) ** 2) / total), np.log(total)


@pytest.mark.parametrize("unit", [1.0, 1e-9, 1e9])
@pytest.mark.quick
def test_heavy_tails_from_three_observations(unit):
    x = (THREE + 100) * unit
    result = jx.posterior(Gaussian(), x, reference(-2.0))
    loc, variance, log_evidence = student(x, -2.0)
    assert_matches(result, "loc", loc.mean(), loc.std(), log_evidence)
    limits = result.credible_interval(level=0.9)
    np.testing.assert_allclose(limits["loc"], loc.interval(0.9), 0, 2e-3 * loc.std())
    np.testing.assert_allclose(limits["scale"] ** 2, variance.interval(0.9), 2e-3)


def test_moments_that_do_not_exist_are_not_invented():
    result = jx.posterior(Gaussian(), THREE, reference())
    loc, _, log_evidence = student(THREE)
    assert result.converged and "too heavy" in result.message
    assert result.sd["loc"] == result.sd["scale"] == np.inf
    np.testing.assert_allclose(
        [result.mean["loc"], result.log_evidence], [loc.mean(), log_evidence], 1e-3
    )
    np.testing.assert_allclose(result.credible_interval()["loc"], loc.interval(0.95), 5e-3)
    variance = jx.posterior(Gaussian(), THREE, reference(-2.0)).derive(lambda m: m.scale**2)
    np.testing.assert_allclose([variance.mean, variance.sd], [3 * THREE.var(), np.inf], 1e-3)
    assert np.isnan(jx.posterior(Gaussian(), THREE[:2], reference()).mean["loc"])


def test_batches_ragged_and_weighted_with_bad_members():
    rng = np.random.default_rng(0)
    sets = [rng.normal(size=n) for n in (5, 9, 30, 6)]
    broken = [np.array([1.0, np.nan, 2]), np.array([3.0])]
    with pytest.warns(jx.EstimationWarning, match="2 of 6") as caught:
        result = jx.posterior(Gaussian(), sets + broken, reference(), batched=True)
    assert len(caught) == 1
    assert list(result.status[-3:]) == [
        jx.Status.MAXIMUM,
        jx.Status.NOT_FINITE,
        jx.Status.NO_FINITE_MAXIMUM,
    ]
    limits = result.credible_interval()["loc"]
    assert np.isnan(limits[4:]).all() and np.isnan(result.mean["loc"][4:]).all()
    for k, x in enumerate(sets):
        loc, _, log_evidence = student(x)
        assert_matches(result[k], "loc", loc.mean(), loc.std(), log_evidence)
        np.testing.assert_allclose(limits[k], loc.interval(0.95), 0, 3e-3 * loc.std())
    assert len(result.to_frame()) == 12 and "4 MAXIMUM" in result.summary()
    loc, _, log_evidence = student(np.repeat(THREE, [2, 0, 5]))
    weighted = jx.posterior(Gaussian(), THREE, reference(), weights=[2, 0, 5])
    assert_matches(weighted, "loc", loc.mean(), loc.std(), log_evidence)


@pytest.mark.quick
def test_estimators_by_loss():
    x = np.array([1.2, 0.3, 4.1, 2.2, 1.9, 3.0, 0.8, 2.5, 2.4, 1.1])
    result = jx.posterior(Gaussian(), x, reference())
    loc, variance, _ = student(x)
    square = lambda m: m.scale**2
    close = lambda found, true, rtol=1e-3: np.testing.assert_allclose(found, true, rtol)
    close(result.estimate("mean", square), variance.mean())
    close(result.derive(square).sd, variance.std())
    close(result.estimate("median", square), variance.median())
    close(result.estimate("quantile", q=0.9)["loc"], loc.ppf(0.9))
    close(result.estimate("mode")["scale"] ** 2, np.sum((x - x.mean()) ** 2) / 11, 1e-6)
    stein = lambda value, estimate: estimate / value - np.log(estimate / value)
    close(result.estimate(stein, square), 1 / variance.expect(lambda v: 1 / v))
    pinball = lambda estimate, value: (value - estimate) * (0.8 - (value < estimate))
    close(result.estimate(pinball, "loc"), loc.ppf(0.8))
    width = lambda p: variance.ppf(p + 0.9) - variance.ppf(p)
    low = optimize.minimize_scalar(width, bounds=(0, 0.1), options={"xatol": 1e-9}).x
    close(
        result.credible_interval(square, level=0.9, kind="hpd"),
        variance.ppf([low, low + 0.9]),
        3e-3,
    )
    both = result.derive(lambda m: {"pair": jnp.stack([m.loc, -m.loc])})
    close(both.credible_interval()["pair"][1], -np.array(loc.interval(0.95))[::-1], 2e-3)
    close(result.sample(1, 20000)["loc"].std(), loc.std(), 0.03)
    new = stats.t(9, x.mean(), x.std(ddof=1) * np.sqrt(1.1))
    close(result.predictive.log_prob(np.array([0.0, 2, 6])), new.logpdf([0, 2, 6]))
    with pytest.raises(ValueError, match="loss must be"):
        result.estimate("best")


def test_a_posterior_is_the_next_prior_whatever_its_family():
    first = jx.posterior(Gaussian(), THREE, reference(-2.0))
    second = jx.posterior(Gaussian(), THREE**2, first.as_prior())
    loc, _, log_evidence = student(np.append(THREE, THREE**2), -2.0)
    assert_matches(second, "loc", loc.mean(), loc.std(), log_evidence - first.log_evidence)


def test_bounded_priors():
    model = Gaussian(loc=0.0, scale=1.0)
    for low, high in ((0.0, 1.0), (2.5, 2.6), (-50.0, 2.0)):
        result = jx.posterior(model, THREE, {"loc": jx.Uniform(low, high)}, fixed=["scale"])
        density = lambda t, width=high - low: stats.norm.logpdf(THREE, t).sum() - np.log(width)
        assert_matches(result, "loc", *on_line(density, low, high))
    with pytest.warns(jx.EstimationWarning, match="wrong support"):
        jx.posterior(model, THREE + 9, {"loc": jx.Uniform(0.0, 1.0)}, fixed=["scale"])


def test_a_support_that_depends_on_the_parameters():
    class Window(jx.Model):
        low: jax.Array
        high: jax.Array

        def log_prob(self, x):
            inside = (self.low <= x) & (x <= self.high)
            return jnp.where(inside, -jnp.log(self.high - self.low), -jnp.inf)

    x = np.array([1.2, 0.3, 4.1, 2.0, 2.2, 3.0, 1.0])
    result = jx.posterior(Window(low=0.0, high=1.0), x, {"low": jx.Flat(), "high": jx.Flat()})
    high = stats.lomax(5, x.max(), np.ptp(x))
    assert_matches(result, "high", high.mean(), high.std(), -5 * np.log(np.ptp(x)) - np.log(30))
    limits = result.credible_interval(kind="hpd")["high"]
    np.testing.assert_allclose(limits, [x.max(), high.ppf(0.95)], 2e-3)


class Location(jx.Model):
    loc: jax.Array = jx.param()
    kind: str

    def log_prob(self, x):
        if self.kind == "squared":
            return jax.scipy.stats.norm.logpdf(x, self.loc**2)
        return getattr(jax.scipy.stats, self.kind).logpdf(x, self.loc)


@pytest.mark.parametrize(
    ("kind", "x"),
    [("laplace", THREE), ("cauchy", np.array([-40.0, 3, 60])), ("squared", THREE + 50)],
)
def test_kinks_and_distant_modes(kind, x):
    def density(t):
        rows = (
            stats.norm.logpdf(x, t**2) if kind == "squared" else getattr(stats, kind).logpdf(x, t)
        )
        return rows.sum() + stats.norm.logpdf(t, 5, 30)

    result = jx.posterior(Location(loc=1.0, kind=kind), x, {"loc": jx.Normal(5.0, 30.0)})
    assert_matches(result, "loc", *on_line(density, *sorted([-300, -8, -7, 7, 8, 300, *x])))


def test_a_curved_ridge():
    prior = {"shape": jx.LogNormal(0.0, 2.0), "rate": jx.Gamma(0.5, 0.1)}
    result = jx.posterior(jx.Gamma(), THREE, prior)

    def density(a):  # with the rate integrated out
        rate = special.gammaln(3 * a + 0.5) - (3 * a + 0.5) * np.log(THREE.sum() + 0.1)
        rest = (a - 1) * np.log(THREE).sum() - 3 * special.gammaln(a) + stats.lognorm.logpdf(a, 2)
        return rate + rest + np.log(0.1 / np.pi) / 2

    assert_matches(result, "shape", *on_line(density, 0, 1, 10, 200))


def test_posteriors_that_do_not_integrate():
    class Sum(jx.Model):
        a: jax.Array = jx.param()
        b: jax.Array = jx.param()

        def log_prob(self, x):
            return -((x - self.a - 2 * self.b) ** 2)

    class Logit(jx.Model):
        a: jax.Array = jx.param()

        def log_prob(self, y):
            return y * self.a - jnp.log(1 + jnp.exp(self.a))

    for model, x, prior in (
        (Gaussian(), THREE, reference(1.0)),
        (Gaussian(), np.ones(3), reference()),
        (Sum(), THREE, {"a": jx.Flat(), "b": jx.Flat()}),
        (Logit(), np.ones(3), {"a": jx.Flat()}),
    ):
        with pytest.warns(jx.EstimationWarning, match="does not integrate"):
            result = jx.posterior(model, x, prior)
        assert result.status == jx.Status.NO_FINITE_MAXIMUM and np.isnan(result.log_evidence)


def test_a_failed_error_check_is_reported():
    class Ripple(jx.Model):
        loc: jax.Array = jx.param()

        def log_prob(self, x):
            return -((x - self.loc) ** 2) + 9 * (jnp.sin(1e6 * self.loc**2) > 0.999)

    result = quietly(jx.posterior, Ripple(), THREE, {"loc": jx.Flat()}, method="quadrature")
    assert result.status == jx.Status.NOT_CONVERGED and "above its tolerance" in result.message


def test_auto_moves_on_from_a_grid_that_fails(monkeypatch):
    monkeypatch.setattr("jaxest.bayes.methods.quadrature._MOST_WORK", 0)
    monkeypatch.setattr("jaxest.bayes.methods.quadrature.TOLERANCE", 0)
    x = np.linspace(0, 2, 20)
    result = jx.posterior(Gaussian(), x, reference())
    assert (result.method, result.status) == ("nuts", jx.Status.MAXIMUM)
    np.testing.assert_allclose(result.mean["loc"], 1, 0.02)


@pytest.mark.usefixtures("long_running")
def test_simulation_based_calibration():
    rng = np.random.default_rng(1)
    loc, scale = 2 * rng.standard_t(4, 500), rng.lognormal(0, 1, 500)
    x = rng.normal(loc[:, None], scale[:, None], (500, 3))
    prior = {"loc": jx.StudentT(4.0, 0.0, 2.0), "scale": jx.LogNormal(0.0, 1.0)}
    result = jx.posterior(Gaussian(), x, prior, batched=True)
    assert result.method == "quadrature"
    deciles = result.quantile(np.arange(1, 10) / 10)
    for name, truth in (("loc", loc), ("scale", scale)):
        ranks = np.sum(deciles[name] < truth[:, None], 1)
        assert stats.chisquare(np.bincount(ranks, minlength=10)).pvalue > 0.01
