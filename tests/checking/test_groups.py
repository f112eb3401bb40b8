"""Checks and plots of fits with random effects, and of fits by group."""

import dataclasses

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose as close
from scipy import stats
from scipy.special import logsumexp

import jaxest as jx
from checking.models import Line, doses, fitted
from jaxest.checking import loo_fit, loo_posterior


class Herds(jx.Model):
    """Its likelihood is that of a multivariate normal."""

    mean: jax.Array = jx.param(default=0.0)
    sd: jax.Array = jx.param(jx.positive, default=1.0)
    noise: jax.Array = jx.const(default=1.0)
    u: jax.Array = jx.effect(by="herd", follows=lambda m: jx.Normal(0, m.sd))

    def expected_value(self, row):
        return self.mean + row["x"] + self.u

    def log_prob(self, row):
        return jx.Normal(self.expected_value(row), self.noise).log_prob(row["y"])

    def log_cdf(self, row):
        return jx.Normal(self.expected_value(row), self.noise).log_cdf(row["y"])

    def sample(self, key, row):
        return {"y": jx.Normal(self.expected_value(row), self.noise).sample(key)}


def herds():
    """Unequal groups in no order, with one response missing."""
    rng = np.random.default_rng(0)
    herd, x = rng.integers(20, size=90), rng.normal(size=90)
    y = 3 + x + 2 * rng.normal(size=20)[herd] + rng.normal(size=90)
    y[4] = np.nan
    return pd.DataFrame({"herd": [f"${k}$" for k in herd], "x": x, "y": y})


TABLE = herds()
PARTS = [(part.y - part.x).to_numpy() for _, part in TABLE.dropna().groupby("herd", sort=False)]


def terms(mean, sd):
    """Each herd's log-likelihood in closed form, on a last axis."""
    gaps = [np.subtract.outer(mean, part) for part in PARTS]
    n, total, squares = (np.stack([(x**k).sum(-1) for x in gaps], -1) for k in range(3))
    spread = 1 + n * np.square(sd)[..., None]
    shrunk = squares - np.square(sd)[..., None] * total**2 / spread
    return -(n * np.log(2 * np.pi) + np.log(spread) + shrunk) / 2


@pytest.fixture(scope="module")
def fit():
    return fitted(Herds(), TABLE, missing="drop")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_quantile_residuals_are_marginal(fit):
    mean, sd = fit.params["mean"], fit.params["sd"]
    exact = stats.norm.cdf((TABLE.y - TABLE.x - mean) / np.hypot(1, sd))
    close(stats.norm.cdf(jx.residuals(fit)), exact, atol=0.04)


def test_pearson_residuals_use_the_fitted_effects(fit):
    gap = TABLE.y - TABLE.x - fit.params["mean"]
    by_herd = gap.groupby(TABLE.herd)
    effect = by_herd.transform("sum") / (by_herd.transform("count") + fit.params["sd"] ** -2)
    close(jx.residuals(fit, "pearson"), gap - effect, atol=1e-5)


def test_the_test_of_fit_has_the_null_of_grouped_data(fit):
    test = jx.goodness_of_fit(fit, 0, 99)
    assert test.p_value > 0.05
    # Independent rows have a mean of 0.39 with two parameters estimated, and of 1 with none.
    assert 0.4 < np.nanmean(test.null_statistics) < 1


def test_loo_leaves_out_whole_groups(fit, monkeypatch):
    grid = np.meshgrid(np.linspace(1.5, 4.5, 301), np.linspace(1, 3, 201))
    each = terms(*grid).reshape(-1, len(PARTS))
    best = (each.sum(1, keepdims=True) - each).argmax(0)
    exact = jx.loo(fit)
    close(exact.pointwise, each[best, np.arange(len(PARTS))], atol=0.03)
    frame = exact.to_frame()
    assert frame["label"].tolist() == TABLE.dropna().herd.unique().tolist()
    assert TABLE.herd[frame["first_row"]].tolist() == frame["label"].tolist()
    assert exact.group[4] == -1

    monkeypatch.setattr(loo_fit, "MOST_EXACT_GROUPS", 0)
    stepped = jx.loo(fit)
    assert not stepped.refitted.all()
    close(stepped.pointwise, exact.pointwise, atol=0.01)
    with pytest.raises(jx.DataError, match="different groups of rows"):
        jx.compare(exact, dataclasses.replace(exact, group=np.roll(exact.group, 1)))


def test_loo_refuses_likelihoods_without_group_terms(fit):
    problem = fit.problems.groups[0]
    crossed = {"grouping": problem.grouping._replace(group=np.sign(problem.grouping.group))}
    restricted = {"integration": problem.integration._replace(coefficients="mean")}
    for change, words in ((crossed, "crossed"), (restricted, "reml=False")):
        problems = dataclasses.replace(fit.problems, groups=(problem.replace(**change),))
        with pytest.raises(jx.ModelError, match=words):
            jx.loo(dataclasses.replace(fit, problems=problems))


def test_a_posterior_leaves_out_and_exports_groups(monkeypatch):
    prior = {"mean": jx.Normal(0, 10)}
    posterior = jx.posterior(Herds(), TABLE, prior, fixed={"sd": 2.0}, missing="drop", restarts=0)
    means = np.linspace(-2, 8, 2001)
    each = terms(means, np.full_like(means, 2))
    joint = (each.sum(1) + stats.norm.logpdf(means, 0, 10))[:, None]
    exact = logsumexp(joint) - logsumexp(joint - each, 0)
    close(jx.loo(posterior).pointwise, exact, atol=0.03)
    monkeypatch.setattr(loo_posterior, "MOST_K", -np.inf)
    close(jx.loo(posterior).pointwise, exact, atol=1e-4)

    tree = posterior.to_arviz()
    draws, found = tree["posterior"]["mean"].values, tree["log_likelihood"]["y"]
    assert found.dims == ("chain", "draw", "group")
    close(found, terms(draws, np.full_like(draws, 2)))
    close(tree["observed_data"]["y"], TABLE.y.dropna())
    close(tree["constant_data"]["group_of_observation"], TABLE.dropna().herd.factorize()[0])


def test_the_caterpillar_is_sorted_with_its_labels(fit):
    effects = jx.effects(fit)
    (panel,) = jx.plot(effects).axes
    order = np.argsort(effects.value["u"])
    close(panel.lines[0].get_xdata(), effects.value["u"][order])
    ends = np.array(panel.collections[0].get_segments())[..., 0]
    close(ends, effects.conf_int()["u"][order])
    shown = [tick.get_text().replace("\\", "") for tick in panel.get_yticklabels()]
    assert shown == effects.labels["u"][order].tolist()
    close(panel.lines[1].get_xdata(), 0)


def test_the_fit_is_drawn_averaged_over_groups(fit):
    x, y = jx.plot(fit, "fit").axes[0].lines[0].get_data()
    close(y, fit.params["mean"] + x)


@pytest.mark.quick
def test_residuals_by_group_lie_beside_the_long_table():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"site": rng.choice(["b", "a"], 32), "y": rng.normal(size=32)})
    table.loc[3, "site"], table.loc[7, "y"] = None, np.nan
    fits = fitted(jx.Normal(), table, by="site", missing="drop")
    by_site = table.y.groupby(table.site)
    close(jx.residuals(fits), (table.y - by_site.transform("mean")) / by_site.transform("std", 0))
    panel = jx.plot(fits).axes[0]
    assert [tick.get_text() for tick in panel.get_yticklabels()] == ["a", "b"]
    close(panel.lines[0].get_xdata(), by_site.mean())
    score = jx.loo(fits)
    assert score.groups == jx.compare(score, score).groups == ["a", "b"]
    assert score.to_frame()["site"].value_counts().to_dict() == by_site.count().to_dict()


def test_simulated_residuals_of_more_rows_than_a_block():
    residuals = jx.residuals(fitted(Line(), doses(2100)))
    close([residuals.mean(), residuals.std()], [0, 1], atol=0.03)
