"""Marginal effects, z and p columns, and tables of models."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import jaxest as jx
from jaxest.inference.variation import _tangents

FORMULA = "y ~ x + z + g"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, z, g = rng.normal(size=120), rng.gamma(2, size=120), rng.choice(["a", "b", "c"], 120)
    y = (rng.logistic(size=120) < x - 0.3 * z + (g == "b")) * 1
    others = {
        "firm": np.arange(120) % 12,
        "half": np.arange(120) < 50,
        "w": rng.integers(3, size=120),
    }
    return pd.DataFrame(
        {"y": y, "x": x, "z": z, "g": g, "v": x**2 + rng.normal(size=120), **others}
    )


@pytest.fixture(scope="module")
def logit(data):
    return jx.mle(jx.Regression(jx.Bernoulli(), FORMULA), data)


def contrast(peer, data, high, low):
    """A statsmodels logit's average difference between two settings, with its error."""
    design = lambda own: smf.logit(FORMULA, pd.concat([data.assign(**own), data])).exog[: len(data)]
    (p1, x1), (p0, x0) = (
        (stats.logistic.cdf(x @ peer.params), x) for x in map(design, (high, low))
    )
    gradient = (p1 * (1 - p1) @ x1 - p0 * (1 - p0) @ x0) / len(data)
    return np.mean(p1 - p0), np.sqrt(gradient @ peer.cov_params() @ gradient)


@pytest.mark.quick
@pytest.mark.parametrize("robust", [False, True])
def test_effects_agree_with_statsmodels(data, logit, robust):
    peer = smf.logit(FORMULA, data).fit(disp=0, cov_type="HC0" if robust else "nonrobust")
    found = jx.marginal_effects(jx.robust(logit) if robust else logit, ["x", "z", "g"])
    theirs = peer.get_margeff().summary_frame().loc[["x", "z"]].iloc[:, :4]
    assert_allclose(found.to_frame()[["estimate", "se", "z", "p"]][:2], theirs, 1e-5)
    assert found.names[2:] == ["g[b vs a]", "g[c vs a]"]
    assert_allclose(
        [found.value["g"][1], found.se["g"][1]], contrast(peer, data, {"g": "c"}, {"g": "a"}), 1e-5
    )


def test_a_slope_is_in_the_raw_column_through_every_term(data):
    formula = "v ~ x + I(x**2) + x:z + bs(z, df=4) + C(firm > 5)"
    gaps = data.assign(z=data["z"].where(data.index != 3))
    fit = jx.mle(
        jx.Regression(jx.Normal(), formula), pl.from_pandas(gaps), weights="w", missing="drop"
    )
    live = gaps.dropna()
    mean = lambda x: np.average(x, weights=live["w"])
    b = dict(zip(fit.layout.names, fit.flat_params, strict=True))
    slope = lambda x, z: b["loc[x]"] + 2 * b["loc[I(x ** 2)]"] * x + b["loc[x:z]"] * z
    found = jx.marginal_effects(fit, ["x", "z"])
    assert_allclose(found.value["x"], slope(mean(live["x"]), mean(live["z"])), 1e-5)
    ends = [np.clip(live["z"] + h, live["z"].min(), live["z"].max()) for h in (-1e-6, 1e-6)]
    low, high = (jx.predict(fit, live.assign(z=z)).value for z in ends)
    assert_allclose(found.value["z"], mean((high - low) / (ends[1] - ends[0])), 1e-4)
    at = jx.marginal_effects(fit, "x", data={"x": 9.0, "z": 1.0, "firm": 0})
    assert_allclose(at.value, slope(9, 1), 1e-5)
    with pytest.raises(jx.DataError, match="no slope in 'firm'"):
        jx.marginal_effects(fit, "firm")


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(5))
def test_slopes_of_terms_hold_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    x = rng.gamma(0.1, size=200) * 10.0 ** rng.integers(-6, 7)
    centre = x.mean()
    found = _tangents(lambda x: [np.log(x), x - centre, x**2], x, x.min(), x.max(), x.std())
    assert_allclose(found[0], 1 / x, 1e-4)
    assert_allclose(found[1], 1, 1e-4)
    assert_allclose(found[2].mean(), 2 * centre, 1e-4)


class Parabola(jx.Model):
    a: jax.Array = jx.param()

    def log_prob(self, row):
        return -((row["v"] - self.a * row["x"] ** 2) ** 2) / 2


def test_each_group_of_a_users_model_has_the_effect_in_its_own_rows(data):
    fits = jx.mle(Parabola(), data, by="half")
    with pytest.raises(jx.ModelError, match="Define expected_value"):
        jx.marginal_effects(fits, "x")
    found = jx.marginal_effects(fits, "x", fn=lambda m, row: m.a * jnp.square(row["x"]))
    twice = 2 * data.groupby("half")["x"].mean()
    assert_allclose(found.value, twice * fits.params["a"])
    assert_allclose(found.se, abs(twice) * fits.se["a"])
    assert found.to_frame()["half"].tolist() == [False, True]
    assert list(jx.table(fits).to_frame()) == ["False", "True"]


def test_each_group_has_its_own_spline_and_one_that_fails_spoils_no_other(data):
    gaps = data.assign(s=np.arange(120) // 40, z=data["z"].where(data.index // 40 != 1))
    with pytest.warns(jx.EstimationWarning, match="NOT_FINITE"):
        fits = jx.mle(jx.Regression(jx.Normal(), "v ~ bs(z, df=3)"), gaps, by="s", missing="drop")
    cubic = lambda own: np.polynomial.Polynomial.fit(own["z"], own["v"], 3).deriv()(own["z"]).mean()
    found = jx.marginal_effects(fits, "z").value
    assert_allclose(found, [cubic(data[:40]), np.nan, cubic(data[80:])], 1e-4)


class Slopes(jx.Model):
    b: jax.Array = jx.param(shape=3)

    def expected_value(self, row):
        return self.b[row["w"]] * row["firm"]

    def log_prob(self, row):
        return -((row["v"] - self.expected_value(row)) ** 2) / 2


def test_whole_numbers_have_a_slope_unless_they_are_an_index(data):
    fit = jx.mle(Slopes(), data)
    found, b = jx.marginal_effects(fit, ["firm", "w"]), fit.params["b"]
    assert_allclose(found.value["firm"], b[data["w"]].mean())
    assert_allclose(found.value["w"], (b[1:] - b[0]) * data["firm"].mean())


def test_a_column_that_no_term_reads_is_refused(logit):
    with pytest.raises(jx.DataError, match="does not change with 'v'"):
        jx.marginal_effects(logit, "v")


def test_p_values_are_those_of_the_wald_test(logit):
    clustered = jx.robust(logit, "firm")
    assert_allclose(clustered.to_frame()["p"][1], jx.wald_test(clustered, "p[x]").p_value)
    odds = jx.derive(logit, lambda m: jnp.exp(m.coef["p"][1]), constraint=jx.positive)
    assert odds.to_frame()[["z", "p"]].isna().all(axis=None)


def test_a_table_holds_each_fits_numbers(data, logit, tmp_path):
    peer = smf.logit(FORMULA, data).fit(disp=0)
    small = jx.mle(jx.Regression(jx.Bernoulli(), "y ~ x"), data[:100])
    jx.save(jx.table({"small": small, "full": logit}, stars=True), tmp_path / "table")
    frame = (found := jx.load(tmp_path / "table")).to_frame()
    assert_allclose(frame["full"]["p[z]"], [peer.params["z"], peer.bse["z"]], 1e-6)
    assert_allclose(frame["full"][-5:], [120, 5, peer.llf, peer.aic, peer.bic])
    assert frame["small"]["p[z]"].isna().all()
    for text in found.summary(), found.to_markdown(), found.to_latex():
        assert f"{peer.params['x']:.3f}" in text
        assert f"({peer.bse['x']:.3f})" in text
        assert "cannot be compared" in text


def test_names_stay_text(logit):
    found = jx.table({"<b>a|b</b>\n*_$5%&\\x~": logit})
    header = found.to_markdown().splitlines()[0]
    assert r"&lt;b&gt;a\|b&lt;/b&gt; \*\_\$5%&amp;\\x\~" in header
    assert r"{*}\_\$5\%\&\textbackslash{}x\textasciitilde{} \\" in found.to_latex()
    assert r"[a]\(b)" in jx.table({"[a](b)": logit}).to_markdown()
    assert "p{[}x{]} &" in found.to_latex()
    assert "<b>" not in found._repr_html_()
