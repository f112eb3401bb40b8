"""With no start given, a fit is the highest maximum. With one, it keeps its own and says so."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import quietly
from corpus import RECORD, case, ends
from jax.scipy.stats import norm
from scipy import stats
from support import model

import jaxest as jx
from jaxest import Status, positive, real
from jaxest.estimate.search.units import units_of

CLUMPS = np.array([-1.2, -0.8, 0.1, 19.6, 19.9, 20.2, 20.5, 21.0])
Location = model(lambda m, x: -jnp.log1p((x - m.loc) ** 2), loc=real)
Wave = model(
    lambda m, r: norm.logpdf(r["y"], m.size * jnp.sin(m.frequency * r["t"]), m.sd),
    size=real, frequency=positive, sd=positive,
)  # fmt: skip
Peak = model(
    lambda m, r: norm.logpdf(
        r["y"], m.a + m.b * r["x"] + m.h * jnp.exp(-(((r["x"] - m.at) / m.w) ** 2) / 2), m.sd
    ),
    a=real, b=real, h=positive, at=real, w=positive, sd=positive,
)  # fmt: skip


def waves(shape, noise=0.5):
    random = np.random.default_rng(1)
    t = random.uniform(0, 10, shape)
    return {"t": t, "y": np.sin(4.3 * t) + random.normal(0, noise, shape)}


@pytest.mark.quick
def test_a_location_between_two_clumps():
    fit = jx.mle(Location(), CLUMPS)
    assert 19 < fit.params["loc"] < 21 and fit.better is None
    assert len(fit.restarts.optima) == 2 and fit.restarts.reached_best > 1
    assert f"{fit.restarts.reached_best} of {fit.restarts.starts} starts" in fit.summary()
    assert jx.mle(Location(), CLUMPS, restarts=1).params["loc"] < 1


@pytest.mark.quick
def test_a_start_that_is_set_keeps_its_maximum_and_is_offered_the_higher():
    with pytest.warns(jx.EstimationWarning, match=r"higher at loc = 20\.\d+\. Use fit.better"):
        fit = jx.mle(Location(loc=0.0), CLUMPS)
    assert fit.status == Status.MAXIMUM and fit.params["loc"] < 1 and fit.improvable
    np.testing.assert_allclose(fit.better.flat_se, jx.mle(Location(), CLUMPS).flat_se, 1e-5)
    assert not fit.better.improvable
    assert jx.mle(Location(loc=0.0), CLUMPS, restarts=1).better is None
    assert jx.mle(Location(loc=20.0), CLUMPS).better is None


def test_a_batch_of_set_starts_is_offered_each_higher_maximum():
    data = np.stack([CLUMPS, 20 - CLUMPS] * 200)
    with pytest.warns(jx.EstimationWarning, match="In 200 of the fits"):
        fits = jx.mle(Location(loc=0.0), data, batched=True)
    assert (fits.params["loc"] < 1).all() and fits[0].better.params["loc"] > 19
    np.testing.assert_allclose(fits.better.loglik, fits.loglik[1])


def test_a_rival_is_named_and_a_copy_is_not():
    fit = jx.mle(Location(), np.array([-0.5, 0.0, 0.5, 9.3, 10.0, 10.7]))
    assert abs(fit.params["loc"]) < 1
    assert (
        "rival within the 95% cut-off" in fit.summary() and "at loc = 9." in fit.restarts.sentence()
    )
    squared = model(lambda m, x: norm.logpdf(x, m.root**2), root=real)
    assert "rival" not in jx.mle(squared(), CLUMPS).summary()


def test_a_broken_stick():
    random = np.random.default_rng(4)
    x = random.uniform(0, 10, (60, 80))
    y = 1 + 0.2 * x + 1.5 * np.maximum(x - 6, 0) + random.normal(0, 0.7, x.shape)

    def best(x, y):
        designs = (np.column_stack([x**0, x, np.maximum(x - k, 0)]) for k in np.linspace(1, 9, 400))
        rss = min(np.linalg.lstsq(a, y, rcond=None)[1].sum() or np.inf for a in designs)
        return -len(y) / 2 * (np.log(2 * np.pi * rss / len(y)) + 1)

    mean = lambda m, x: m.a + m.b * x + m.c * jnp.maximum(x - m.knot, 0)
    stick = model(
        lambda m, r: norm.logpdf(r["y"], mean(m, r["x"]), m.sd),
        a=real, b=real, c=real, knot=real, sd=positive,
    )  # fmt: skip
    fits = quietly(jx.mle, stick(), {"x": x, "y": y}, batched=True)
    assert (fits.loglik > np.array(list(map(best, x, y, strict=True))) - 0.05).sum() >= 57


def test_a_run_towards_an_unbounded_likelihood_displaces_no_maximum():
    random = np.random.default_rng(5)
    senescent = np.log1p(10 * random.exponential(size=(200, 200))) / 0.1
    age = np.minimum(senescent, random.exponential(50, senescent.shape))
    cumulative = lambda m, t: m.c * t + m.a / m.b * jnp.expm1(m.b * t)
    makeham = model(
        lambda m, t: jnp.log(m.c + m.a * jnp.exp(m.b * t)) - cumulative(m, t),
        a=positive, b=positive, c=positive,
    )  # fmt: skip
    best = quietly(jx.mle, makeham(a=0.01, b=0.1, c=0.02), age, batched=True)
    fits = quietly(jx.mle, makeham(), age, batched=True)
    assert (fits.loglik > best.loglik - 0.01).all()
    assert fits.converged.sum() >= 196 and fits.params["b"].max() < 1


def test_the_units_of_parameters_follow_from_the_model():
    fit = quietly(jx.mle, Peak(), {"x": CLUMPS, "y": CLUMPS}, max_iter=0)
    units = units_of(fit.problems)
    powers = [[0, 1], [-1, 1], [0, 1], [1, 0], [1, 0], [0, 1]]
    np.testing.assert_array_equal(units.factor + units.shift, powers)
    assert units.known.all()


def test_a_narrow_peak_is_found_in_any_units():
    random = np.random.default_rng(2)
    x = random.uniform(500, 600, (4, 200))
    y = x / 50 + 3 * np.exp(-(((x - 563) / 1.5) ** 2) / 2) + random.normal(0, 0.7, x.shape)
    across, up = np.array([[1, 1e-5, 1e4], [1, 1e3, 1e-6]]).repeat(4, 1)
    data = {"x": np.tile(x, (3, 1)) * across[:, None], "y": np.tile(y, (3, 1)) * up[:, None]}
    fits = jx.mle(Peak(), data, batched=True)
    np.testing.assert_allclose(fits.params["at"] / across, 563, atol=1)
    np.testing.assert_allclose(fits.loglik + 200 * np.log(up), np.tile(fits.loglik[:4], 3))


def test_a_batch_gives_what_its_datasets_would_alone():
    x = np.random.default_rng(0).standard_cauchy((3000, 5))
    grid = (x[..., None] + np.linspace(-1, 1, 41)).reshape(len(x), -1, 1)
    highest = -np.log1p((x[:, None] - grid) ** 2).sum(2).min(1)
    fits = jx.mle(Location(), x, batched=True)
    assert (fits.loglik < highest - 2e-3).sum() <= 3
    for k in np.argsort(-abs(fits.params["loc"]))[:10]:
        assert jx.mle(Location(), x[k]).loglik == pytest.approx(fits.loglik[k])


def test_a_concave_batch_is_not_searched_but_for_its_irregular_fits():
    random = np.random.default_rng(0)
    x = random.normal(size=(100, 300))
    y = 1.0 * (random.logistic(size=x.shape) < x)
    y[50] = x[50] > 0
    logit = model(lambda m, r: -jnp.logaddexp(0, (1 - 2 * r["y"]) * m.b * r["x"]), b=real)
    fits = quietly(jx.mle, logit(), {"x": x, "y": y}, batched=True)
    assert np.flatnonzero(fits.restarts.starts > 1).tolist() == [50]
    assert fits.status[50] == Status.NO_FINITE_MAXIMUM and "concave" in fits[0].summary()
    np.testing.assert_array_equal(fits.restarts.loglik[:, 0], fits.loglik)


@pytest.mark.usefixtures("long_running")
def test_a_large_or_ragged_dataset_is_searched_on_a_sample_of_its_rows():
    data = waves(60_000)
    data = jax.tree.map(lambda x: x[np.argsort(data["t"])], data)
    own = jx.mle(Wave(size=1.0, frequency=4.3, sd=0.5), data, restarts=1)
    assert jx.mle(Wave(), data).loglik == pytest.approx(own.loglik)
    fits = jx.mle(Wave(), [data, waves(50)], batched=True)
    np.testing.assert_allclose(fits.params["frequency"], 4.3, 0.02)


def test_of_a_frequencys_aliases_the_lowest_is_given():
    t = np.arange(60.0)
    y = np.sin(1.1 * t) + np.random.default_rng(0).normal(0, 0.3, 60)
    assert jx.mle(Wave(), {"t": t, "y": y}).params["frequency"] == pytest.approx(1.1, 0.01)


def test_of_a_periods_aliases_the_longest_is_given_and_a_set_one_is_kept():
    t = np.arange(100.0)
    data = {"t": t, "y": np.sin(t / 1.5) + np.random.default_rng(0).normal(0, 0.5, 100)}
    cycle = model(
        lambda m, r: norm.logpdf(r["y"], m.size * jnp.sin(r["t"] / m.period), m.sd),
        size=real, period=positive, sd=positive,
    )  # fmt: skip
    assert jx.mle(cycle(), data).params["period"] == pytest.approx(1.5, 0.01)
    with pytest.warns(jx.EstimationWarning, match="higher"):
        assert jx.mle(cycle(period=8.0), data).params["period"] > 4


def test_more_restarts_are_no_worse_than_the_default():
    fit = jx.mle(Wave(), waves(60), restarts=3)
    assert fit.params["frequency"] == pytest.approx(4.3, 0.02)
    assert len(fit.restarts) == 3 and fit.restarts.reached_best >= 1


def test_a_traced_fit_searches_too():
    found = jax.jit(jax.vmap(lambda x: jx.mle(Location(), x)))(np.stack([CLUMPS, -CLUMPS]))
    alone = jx.mle(Location(), CLUMPS).params["loc"]
    np.testing.assert_allclose(found.params["loc"], [alone, -alone], 1e-6)


def test_em_searches_too():
    class Scaled(Location):
        def expected_stats(self, x):
            weight = 1 / (1 + (x - self.loc) ** 2)
            return weight * x, weight

        def m_step(self, stats):
            return self.replace(loc=stats[0] / stats[1])

    fit = jx.em(Scaled(), CLUMPS)
    assert fit.params["loc"] > 19 and fit.trace[-1] == pytest.approx(fit.loglik)
    assert jx.em(Scaled(), CLUMPS, accelerate=False).params["loc"] < 1


def test_a_model_that_refuses_some_starts_is_still_fitted():
    checked = model(
        lambda m, x: norm.logpdf(x, eqx.error_if(m.loc, abs(m.loc) > 12, "too far")), loc=real
    )
    fit = jx.mle(checked(), CLUMPS - 10)
    assert fit.params["loc"] == pytest.approx(CLUMPS.mean() - 10)
    assert "raised an error at other starts" in fit.summary()


def test_a_subclass_does_not_inherit_that_there_is_one_maximum():
    class Heavy(jx.Normal):
        def log_prob(self, x):
            return -jnp.log1p(((x - self.loc) / self.scale) ** 2)

    assert jx.Normal.unimodal and not Heavy.unimodal
    with pytest.warns(jx.EstimationWarning, match="higher"):
        jx.mle(Heavy(0.0, 1.0), CLUMPS, fixed=["scale"])


@pytest.mark.parametrize("name", ["logit", "student", "own negative binomial", "gev", "emax"])
def test_the_search_makes_no_recorded_fit_worse(name):
    fitted, data = case(name)
    found, recorded = ends(fitted, jax.tree.map(lambda x: x[:60], data)), np.load(RECORD)[name][:60]
    converged = recorded[:, 0] >= Status.BOUNDARY
    assert (found[converged, 1] > recorded[converged, 1] - 1e-4).all()
    same = converged & (found[:, 1] < recorded[:, 1] + 1e-3)
    np.testing.assert_array_equal(found[same, 0], recorded[same, 0])
    assert (found[recorded[:, 0] == Status.NO_FINITE_MAXIMUM, 0] != Status.NOT_CONVERGED).all()


@pytest.mark.parametrize("unit", [1.0, 1e-4])
def test_a_small_mixture_is_seldom_spurious(unit):
    random = np.random.default_rng(7)
    x = random.normal(size=(100, 50)) + 2.5 * (random.random((100, 50)) < 0.5)
    fits = quietly(jx.em, jx.Mixture(jx.Normal(), k=2), unit * x, batched=True)
    regular = fits.status == Status.MAXIMUM
    assert regular.sum() >= 90 and (fits.params["scale"].min(1) < 0.1 * unit)[regular].sum() <= 2
    told = fits[
        np.argmax(
            np.where(fits.restarts.status == 5, fits.restarts.loglik, -np.inf).max(1) - fits.loglik
        )
    ]
    assert "Set aside as spurious" in told.summary()

    narrow = np.concatenate([random.normal(size=160), random.normal(1.5, 0.01, 40)])
    fit = jx.em(jx.Mixture(jx.Normal(), k=2), unit * narrow)
    assert fit.status == Status.MAXIMUM and min(fit.params["scale"]) < 0.02 * unit


def test_your_own_mixture_is_seldom_spurious():
    random = np.random.default_rng(8)
    x = random.normal(size=(40, 50)) + 2.5 * (random.random((40, 50)) < 0.5)
    x[0, :2] = 0.7, 0.7 + 1e-6
    fits = quietly(jx.mle, type(case("two normals")[0])(), x, batched=True)
    narrowest = np.minimum(fits.params["s1"], fits.params["s2"])
    assert fits.converged.all() and narrowest[0] > 0.1 and (narrowest < 0.1).sum() <= 1


def test_a_posterior_mode_far_from_the_prior_mean():
    random = np.random.default_rng(6)
    t = random.uniform(0, 10, (100, 40))
    y = np.sin(random.gamma(4, 1, (100, 1)) * t) + random.normal(0, 0.5, t.shape)
    wave = model(lambda m, r: norm.logpdf(r["y"], jnp.sin(m.f * r["t"]), 0.5), f=positive)
    prior = {"f": jx.Gamma(4.0, 1.0)}
    posterior = quietly(jx.posterior, wave(), {"t": t, "y": y}, prior, batched=True)
    grid, want = np.linspace(0.005, 25, 10_000), []
    for times, values in zip(t, y, strict=True):
        errors = values - np.sin(np.outer(grid, times))
        height = stats.gamma.logpdf(grid, 4) - (errors**2).sum(1) / 0.5
        want.append(np.average(grid, weights=np.exp(height - height.max())))
    passed = posterior.status == Status.MAXIMUM
    assert passed.sum() >= 90 and (abs(posterior.mean["f"] - np.array(want)) < 0.05)[passed].all()


def test_a_posterior_mode_that_only_the_prior_shows():
    prior = jx.Mixture(jx.Normal(np.array([0.0, 2e3]), np.ones(2)), weights=[0.5, 0.5])
    flat = model(lambda m, x: 0 * m.loc * x, loc=real)
    with warnings.catch_warnings():
        warnings.simplefilter("error", jx.EstimationWarning)
        assert jx.posterior(flat(), CLUMPS, {"loc": prior}).mean["loc"] == pytest.approx(1e3, 1e-3)


def test_a_bootstrap_moves_between_rival_maxima():
    x = np.array([-0.5, 0.0, 0.5, 0.2, 9.3, 10.0, 10.7, 10.1])
    replicates = quietly(jx.bootstrap, jx.mle(Location(), x), 0, 200)
    assert replicates.se["loc"] == pytest.approx(5, 0.1)
