"""Residuals, the test of fit, leave-one-out and their plots. One file, as they share their fits."""

import arviz_stats
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose as close
from scipy import stats
from user_models import Gaussian

import jaxest as jx
from checking.models import Geometric, Line, doses, fitted, lifetimes, visits
from jaxest.checking import loo_fit
from jaxest.checking.goodness import anderson_darling
from jaxest.checking.response import Place, response_of
from jaxest.core.data.intake import take_in
from jaxest.plots.empirical import kaplan_meier, smooth_density, turnbull

COUNTS = np.array([2.0, 0, 3, 1, 4, 2, 2, 5, 1, 3, 0, 2, 40])
SAMPLES = np.random.default_rng(0).normal(size=(41, 32))


@pytest.fixture(scope="module")
def poisson():
    return fitted(jx.Regression(jx.Poisson(), "y ~ age + arm"), visits())


@pytest.fixture(scope="module")
def line():
    return fitted(Line(), doses())


@pytest.fixture(scope="module")
def survival():
    return fitted(jx.Censored(jx.Exponential()), lifetimes()[0])


@pytest.fixture(scope="module")
def posterior():
    return jx.posterior(jx.Poisson(), COUNTS, {"rate": jx.Gamma(2, 1)})


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def assert_within_steps(residuals, law, y):
    u = stats.norm.cdf(residuals)
    share = (u - law.cdf(y - 1)) / law.pmf(y)
    assert ((share > 0) & (share < 1)).all() and stats.kstest(share, "uniform").pvalue > 0.01


def test_residuals_of_a_glm_are_statsmodels(poisson):
    other = smf.glm("y ~ age + arm", visits(), family=sm.families.Poisson()).fit()
    close(jx.residuals(poisson, "pearson"), other.resid_pearson, atol=1e-6)
    close(jx.residuals(poisson, "response"), other.resid_response, atol=1e-6)
    assert_within_steps(jx.residuals(poisson), stats.poisson(other.mu), visits()["y"])
    assert (jx.residuals(poisson, key=1) != jx.residuals(poisson, key=2)).all()
    with pytest.raises(ValueError, match="'pearson'"):
        jx.residuals(poisson, "deviance")


def test_a_users_tail_is_seen_to_be_discrete_in_a_ragged_batch_with_a_bad_member():
    rng = np.random.default_rng(4)
    data = [rng.geometric(0.3, 30) - 1.0, rng.geometric(0.6, 20) - 1.0, np.full(5, np.nan)]
    with pytest.warns(jx.EstimationWarning):
        fits = fitted(Geometric(), data, batched=True)
    found = jx.residuals(fits)
    for k in range(2):
        law = stats.geom(1 / (1 + data[k].mean()), loc=-1)
        assert_within_steps(found[k, : len(data[k])], law, data[k])
    assert np.isnan(found[1, 20:]).all() and np.isnan(found[2]).all()
    with pytest.raises(jx.ModelError, match="Define sample"):
        jx.goodness_of_fit(fits[0], 0)


def test_a_sampler_alone_gives_residuals(line):
    other = sm.OLS(doses()["effect"], sm.add_constant(doses()["dose"])).fit()
    scaled = other.resid / other.resid.std()
    close(stats.norm.cdf(jx.residuals(line)), stats.norm.cdf(scaled), atol=0.04)
    close(jx.residuals(line, "response"), other.resid, atol=1e-6)


def test_a_censored_row_gets_a_residual_beyond_its_limit(survival):
    data = lifetimes()[0]
    seen, tail = data["event"], np.exp(-survival.params["rate"] * data["time"])
    share = stats.norm.sf(jx.residuals(survival)) / tail
    close(share[seen], 1)
    assert share[~seen].max() < 1 and stats.kstest(share[~seen], "uniform").pvalue > 0.01
    with pytest.raises(jx.DataError, match="right_limit"):
        jx.goodness_of_fit(survival, 0)


def test_tails_and_moments_pass_through_mixtures_and_wrappers():
    parts = [jx.Regression(jx.Normal(scale=s), "y", loc="x", coef=[0.0, s]) for s in (1.0, 2.0)]
    mixture, row = jx.Mixture(parts, weights=[0.25, 0.75]), {"x": 1.0, "y": 30.0}
    mixture = mixture.prepare_data({name: np.array([x, 0]) for name, x in row.items()})[0]

    def figures(model, row):
        response = response_of(model, row, Place(None, False))
        return jax.vmap(response.both_tails)(response.bounds()), response.moments()

    tails, moments = jax.jit(lambda: figures(mixture, row))()
    close(tails[:, 1], np.log(0.75) + stats.norm.logsf(14))  # far beyond what 1 - u can hold
    close(moments, [1.75, 0.25 + 3 + 0.1875], 1e-8)
    tails, moments = jax.jit(lambda: figures(jx.ZeroInflated(jx.Exponential(0.5), 0.2), 0.0))()
    close(np.exp(tails[:, 0]), [0, 0.2], atol=1e-12)
    close(moments, [1.6, 0.8 * 8 - 1.6**2], 1e-8)


@pytest.mark.quick
def test_a_weight_in_the_statistic_is_a_repeat():
    rng = np.random.default_rng(5)
    for _ in range(20):
        u, weights = rng.uniform(size=9), rng.integers(1, 4, 9)
        every = np.sort(np.repeat(u, weights))
        n, odd = len(every), 2 * np.arange(len(every)) + 1
        plain = -n - np.mean(odd * (np.log(every) + np.log1p(-every[::-1])))
        close(anderson_darling(np.log(np.stack([u, 1 - u], -1))[None], weights) / 9, plain / n)


def test_the_p_value_is_uniform_although_the_parameters_are_estimated():
    data = np.vstack([SAMPLES[:-1], np.exp(2 * SAMPLES[-1:])])
    test = jx.goodness_of_fit(fitted(jx.Normal(), data, batched=True), 0, 99)
    known = {"loc": data[0].mean(), "scale": data[0].std()}
    other = stats.goodness_of_fit(stats.norm, data[0], known_params=known, n_mc_samples=9)
    close(test.statistic[0], other.statistic, 1e-6)
    # Stephens's 5% point with both estimated is 0.75; with both known it is 2.49.
    close(np.quantile(test.null_statistics, 0.95), 0.75, 0.07)
    assert stats.kstest(test.p_value[:-1], "uniform").pvalue > 0.05 and test.p_value[-1] == 0.01
    assert "df" not in test.to_frame()


def left_out_of_a_line(data):
    x, y = sm.add_constant(data["dose"]), data["effect"]
    other = sm.OLS(y, x).fit().get_influence()
    variance = other.sigma2_not_obsi * (len(y) - 3) / (len(y) - 1)
    return stats.norm.logpdf(other.resid_press, 0, np.sqrt(variance))


def test_a_fit_is_left_out_by_refits_or_by_a_newton_step(line, monkeypatch, tmp_path):
    exact, expected = jx.loo(line), left_out_of_a_line(doses())
    close(exact.pointwise, expected, 1e-5)
    close([exact.elpd, exact.se], [expected.sum(), np.sqrt(30) * expected.std(ddof=1)], 1e-5)
    monkeypatch.setattr(loo_fit, "MOST_EXACT", 10)
    quick = jx.loo(line)
    assert exact.refitted.all() and 0 < quick.refitted.sum() < 15
    close(quick.pointwise, expected, atol=0.005)
    jx.save(exact, tmp_path / "loo")
    assert jx.load(tmp_path / "loo").summary() == exact.summary()


def test_a_frequency_loses_one_observation_and_a_missing_row_none():
    x, weights = np.array([0.3, 1.2, np.nan, -0.7, 2.5]), np.array([2, 1, 1, 3, 1])
    fit = fitted(Gaussian(), x, weights=weights, missing="drop")
    every = np.repeat(x, weights)[~np.isnan(np.repeat(x, weights))]
    rest = [np.delete(every, k) for k in range(len(every))]
    expected = stats.norm.logpdf(every, np.mean(rest, 1), np.std(rest, 1))
    found = jx.loo(fit)
    close(found.pointwise, np.insert(expected[[0, 2, 3, 6]], 2, np.nan), 1e-5)
    close(found.elpd, expected.sum(), 1e-5)
    with pytest.raises(jx.ModelError, match=r"log_cdf\(x\) or sample\(key, row\) from Gaussian"):
        jx.residuals(fit)


def left_out_of_counts(shape):
    return stats.nbinom.logpmf(COUNTS, shape + COUNTS.sum() - COUNTS, 13 / 14)


def test_a_posterior_is_reweighted_as_arviz_does_and_refitted_where_that_fails(posterior):
    found, tree = jx.loo(posterior), posterior.to_arviz()
    assert np.flatnonzero(found.refitted).tolist() == [12]
    close(found.pointwise, left_out_of_counts(2), atol=0.03)
    close(found.pointwise[12], left_out_of_counts(2)[12], 1e-9)
    with pytest.warns(UserWarning, match="Pareto"):
        other = arviz_stats.loo(tree, pointwise=True, reff=1.0)
    close(found.pointwise[:12], other.elpd_i[:12], 1e-9)
    close(found.pareto_k, other.pareto_k, 1e-9)
    close(tree["observed_data"]["y"], COUNTS)


def test_posteriors_are_compared_row_by_row(posterior, tmp_path):
    firm = jx.posterior(jx.Poisson(), COUNTS, {"rate": jx.Gamma(60, 1)})
    found = jx.compare({"vague": posterior, "firm": jx.loo(firm)})
    gaps = left_out_of_counts(60) - left_out_of_counts(2)
    assert found.best() == "vague"
    close(found.elpd_diff, [0, gaps.sum()], 0.02)
    close(found.se_diff, [0, np.sqrt(13) * gaps.std(ddof=1)], 0.02)
    jx.save(found, tmp_path / "comparison")
    assert jx.load(tmp_path / "comparison").summary() == found.summary()
    with pytest.raises(jx.DataError, match="different data"):
        jx.compare(posterior, jx.posterior(jx.Poisson(), COUNTS + 1, {"rate": jx.Gamma(2, 1)}))


def test_the_rows_of_a_replicate_share_one_draw(posterior):
    means = [jx.simulate(posterior, k, 2000).mean() for k in range(60)]
    assert stats.kstest(means, stats.gamma(2 + COUNTS.sum(), scale=1 / 14).cdf).pvalue > 0.01
    figure = jx.plot(posterior, "predictive")
    x, heights = figure.axes[0].lines[0].get_data()
    close(heights[x == 2], np.mean(COUNTS == 2))
    close(figure.axes[0].patches[1].get_data().values[x == 5], stats.poisson.pmf(5, 4.8), atol=0.04)


def labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_groups_are_separate_lines(poisson):
    ages = np.linspace(0, 2, 30)
    grid = pd.DataFrame({"age": np.tile(ages, 2), "arm": np.repeat(["$a$", "_b"], 30)})
    prediction = jx.predict(poisson, grid)
    for x in ("age", grid["age"].to_numpy()):
        figure = jx.plot(prediction, x=x)
        close([line.get_ydata() for line in figure.axes[0].lines], prediction.value.reshape(2, 30))
    assert labels(figure) == [r"arm = \$a\$", "arm = _b"]
    with pytest.raises(jx.DataError, match="'weight', which is not a column"):
        jx.plot(prediction, x="weight")
    a, b, c = poisson.params["rate"]
    for k, curve in enumerate(jx.plot(poisson, "fit").axes[0].lines):
        close(np.log(curve.get_ydata()), a + b * curve.get_xdata() + c * k)


def test_a_survival_curve_lies_on_kaplan_meiers(survival):
    data = lifetimes()[0]
    other = stats.ecdf(stats.CensoredData.right_censored(data["time"], ~data["event"])).sf
    steps, _, curve = jx.plot(survival, "fit").axes[0].lines
    close(steps.get_ydata(), other.evaluate(steps.get_xdata()))
    close(curve.get_ydata(), np.exp(-survival.params["rate"] * curve.get_xdata()))
    figure = jx.plot(survival, "qq")
    close(figure.axes[0].lines[0].get_ydata(), np.sort(jx.residuals(survival)))
    assert labels(figure) == ["95% envelope, as if the parameters were known"]


@pytest.mark.quick
def test_the_empirical_curves_agree_with_other_estimates():
    rng = np.random.default_rng(6)
    time, event, ones = rng.integers(1, 9, 40) * 1.0, rng.uniform(size=40) < 0.7, np.ones(40)
    times, steps = kaplan_meier(time, event, ones)
    others = turnbull(time - 0.5 * event, np.where(event, time, np.inf), ones)
    close(others[1], steps[np.isin(times, others[0])], atol=1e-4)
    entry = time * rng.uniform(size=40)
    late = sm.SurvfuncRight(time, event, entry=entry)
    close(
        kaplan_meier(time, event, ones, entry)[1][np.isin(times, late.surv_times)], late.surv_prob
    )
    edges = np.linspace(-4, 4, 301)
    line, shares = edges[1:] - 4 / 300, np.histogram(rng.normal(size=4000), edges)[0] / 4000
    density = smooth_density(line, shares, 4000)
    close(density, stats.norm.pdf(line), atol=0.015)
    assert np.count_nonzero(np.diff(np.sign(np.diff(density, 2)))) == 2


def test_the_envelope_of_a_users_model_holds_its_residuals(line):
    panel = jx.plot(line, "qq", replicates=39).axes[0]
    band, points = panel.collections[0].get_paths()[0], panel.lines[0].get_xydata()
    assert band.contains_points(points[1:-1]).mean() > 0.8
    close(jx.plot(line, "residuals", x="dose", replicates=39).axes[0].collections[0]
          .get_offsets()[:, 0], doses()["dose"])  # fmt: skip


def test_a_plot_keeps_to_the_axes_that_it_is_given(line, posterior):
    figure, axes = plt.subplots(2, 3)
    results = [line, jx.derive(line, "b"), posterior, jx.loo(posterior), jx.predict(line)]
    for result, ax in zip(results, axes.ravel(), strict=False):
        assert jx.plot(result, ax=ax) is figure and ax.has_data()
    assert [0, 0] in [list(x.get_xdata()) for x in axes[0, 0].lines]
    assert not (figure.legends or figure.get_suptitle() or axes[1, 2].has_data())
    assert plt.get_fignums() == [figure.number]
    batch = fitted(jx.Normal(), SAMPLES, batched=True)
    assert len(jx.plot(batch, ax=axes[1, 2]).axes) == 7
    with pytest.raises(jx.DataError, match="2 panels, and ax has 3"):
        jx.plot(batch, ax=axes[0])
    with pytest.raises(ValueError, match="'qq'"):
        jx.plot(line, "pp")
    x, density = jx.plot(batch[0], "fit").axes[0].lines[0].get_data()
    close(density, stats.norm.pdf(x, SAMPLES[0].mean(), SAMPLES[0].std()), 1e-6)


def test_a_latent_variable_does_not_make_every_column_count_as_read():
    table = lifetimes()[0] | {"unrelated": np.full(60, np.nan)}
    problem = take_in(jx.Censored(jx.Weibull(), "time"), table, missing="drop").batch.groups[0]
    assert len(problem.columns) == 2 and problem.weights.all()


class Limit(jx.Model):
    top: jax.Array = jx.param(jx.positive, default=20.0)

    def log_prob(self, x):
        return jnp.where(x <= self.top, -jnp.log(self.top), -jnp.inf)


class Pareto(jx.Model):
    def log_prob(self, top):
        return jnp.where(top >= 0.1, -2 * jnp.log(top), -jnp.inf)


def test_a_row_that_bounds_the_support_is_refitted_though_its_weights_look_harmless():
    x = np.append(np.linspace(0.2, 3, 11), 4.0)
    found = jx.loo(jx.posterior(Limit(), x, {"top": Pareto()}, restarts=0))
    log_evidence = lambda n, top: -(n + 1) * np.log(top) - np.log(n + 1)
    assert found.pareto_k[-1] < 0.7 and np.flatnonzero(found.refitted).tolist() == [11]
    close(found.pointwise[-1], log_evidence(12, 4) - log_evidence(11, 3), atol=1e-3)
    close(found.pointwise[0], log_evidence(12, 4) - log_evidence(11, 4), atol=0.01)


def test_a_batch_is_left_out_dataset_by_dataset():
    data, prior = [COUNTS[:12], COUNTS[:7]], {"rate": jx.Gamma(2, 1)}
    found = jx.loo(jx.posterior(jx.Poisson(), data, prior, batched=True))
    for k, x in enumerate(data):
        exact = stats.nbinom.logpmf(x, 2 + x.sum() - x, len(x) / (len(x) + 1))
        close(found.elpd[k], exact.sum(), atol=0.1)
    assert np.isnan(found.pointwise[1, 7:]).all() and len(found.to_frame()) == 19


def test_arviz_gets_the_statistics_of_nuts():
    prior = {"rate": jx.Gamma(2, 1)}
    result = jx.posterior(jx.Poisson(), COUNTS[:12], prior, method="nuts", restarts=0)
    tree = result.to_arviz()
    rate, figures = tree["posterior"]["rate"].values, tree["sample_stats"]
    terms = stats.poisson.logpmf(COUNTS[:12], rate[..., None])
    close(tree["log_likelihood"]["y"], terms)
    close(figures["lp"], terms.sum(-1) + stats.gamma.logpdf(rate, 2) + np.log(rate))
    assert (figures["energy"] >= -figures["lp"]).all()
    assert (figures["n_steps"] < 2 ** figures["tree_depth"].astype(int)).all()
    ours, theirs = jx.loo(result), arviz_stats.loo(tree)
    close([ours.elpd, ours.se, ours.p_loo], [theirs.elpd, theirs.se, theirs.p], 1e-6)


@pytest.mark.parametrize(
    ("family", "law"),
    [
        (jx.Normal(1, 2), stats.norm(1, 2)),
        (jx.Exponential(0.5), stats.expon(scale=2)),
        (jx.Gamma(3, 2), stats.gamma(3, scale=0.5)),
        (jx.Bernoulli(0.3), stats.bernoulli(0.3)),
        (jx.Binomial(7, 0.3), stats.binom(7, 0.3)),
        (jx.NegativeBinomial(4, 0.5), stats.nbinom(2, 1 / 3)),
        (Geometric(p=0.3), stats.geom(0.3, loc=-1)),
        (jx.Cauchy(0, 1), stats.cauchy()),
    ],
    ids=lambda x: type(x).__name__,
)
def test_variances_are_scipys(family, law):
    close(jax.jit(lambda: response_of(family, 1.0, Place(0, True)).moments()[1])(), law.var())
