"""Singular sandwiches, and the corrections for few clusters against least squares in matrices."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from cases import quietly
from inference_models import AutoregressionByStep, counts, fit_counts, series
from numpy.testing import assert_allclose
from scipy import stats

import jaxest as jx

rng = np.random.default_rng(3)
D = pd.DataFrame(
    {"x": rng.normal(size=60), "site": np.repeat(list("abcdef"), [5, 7, 8, 10, 12, 18])}
)
D["y"] = (
    1 + 0.3 * D.x + rng.normal(size=60) + D.site.map(dict(zip("abcdef", range(6), strict=True))) / 4
)
CODES = pd.factorize(D.site)[0]


def linear(formula, data=D, **options):
    return jx.mle(jx.Regression(jx.Normal(), formula), data, **options)


def bell_mccaffrey(x, y, codes, power):
    """Each coefficient's error and degrees of freedom, from the n x n residual projection."""
    weights = np.linalg.pinv(x).T
    rest = np.eye(len(x)) - x @ weights.T
    columns = []
    for rows in (codes == code for code in np.unique(codes)):
        sizes, axes = np.linalg.eigh(rest[rows][:, rows])
        gains = np.where(sizes > 1e-9, abs(sizes) ** -power, 0)
        columns.append(rest[:, rows] @ (axes * gains) @ axes.T @ weights[rows])
    g = np.stack(columns, -1).transpose(1, 0, 2)
    sizes = np.linalg.eigvalsh(g.swapaxes(1, 2) @ g)
    return np.linalg.norm(y @ g, axis=1), sizes.sum(1) ** 2 / (sizes**2).sum(1)


def test_clustered_errors_that_cancel_to_zero_are_withheld():
    with pytest.warns(jx.EstimationWarning, match="singular"):
        robust = jx.robust(linear("y ~ site"), clusters="site")
    assert np.isnan(robust.se["loc"]).all()
    assert np.isnan(robust.conf_int()["loc"]).all()
    assert robust.se["scale"] > 0.01
    assert "singular" in robust.summary()
    with pytest.raises(jx.DataError, match="singular"):
        jx.wald_test(robust, "loc[site[T.b]]")
    with pytest.warns(jx.EstimationWarning, match="singular"):
        prediction = jx.predict(robust, D[:2])
    assert np.isnan([prediction.conf_int(), prediction.prediction_interval(draws=100)]).all()


def test_a_slope_keeps_its_error_beside_a_dummy_for_each_cluster():
    fit = linear("y ~ x + site")
    theirs = smf.ols("y ~ x + site", D).fit(
        cov_type="cluster", cov_kwds={"groups": CODES, "use_correction": False}
    )
    expected = np.where(np.arange(7) == 1, theirs.bse["x"], np.nan)
    robust = quietly(jx.robust, fit, "site")
    assert_allclose(robust.se["loc"], expected, 1e-6)
    assert_allclose(quietly(jx.derive, robust, lambda m: 2 * m.coef["loc"]).se, 2 * expected, 1e-6)
    assert_allclose(jax.jit(lambda fit: jx.robust(fit, CODES).se["loc"])(fit), expected, 1e-6)
    x = np.c_[D.x, np.eye(6)[CODES]]
    se = bell_mccaffrey(x, D.y.to_numpy(), CODES, 0.5)[0][0]
    assert_allclose(quietly(jx.robust, fit, "site", adjust="CR2").se["loc"][1], se, 1e-6)


def test_a_row_with_its_own_dummy_and_a_group_without_spread():
    data = D.assign(odd=np.arange(60) == 4)
    se = quietly(jx.robust, linear("y ~ x + odd", data)).se["loc"]
    assert_allclose(se, [*smf.ols("y ~ x", D.drop(4)).fit(cov_type="HC0").bse, np.nan], 1e-6)
    data = D.assign(y=D.y.where(D.site != "a", 2.0))
    se = quietly(jx.robust, linear("y ~ 0 + site", data)).se["loc"]
    assert np.isnan(se).tolist() == [True] + [False] * 5


def test_each_dataset_of_a_batch_is_judged_alone():
    treated = [D.assign(t=1.0 * (k > CODES)) for k in (1, 3)]
    fits = quietly(jx.robust, linear("y ~ t", treated, batched=True), "site", adjust="CR2")
    assert np.isnan(fits.se["loc"]).tolist() == [[False, True], [False, False]]
    alone = jx.robust(linear("y ~ t", treated[1]), "site", adjust="CR2")
    assert_allclose(fits.conf_int()["loc"][1], alone.conf_int()["loc"], 1e-5)
    assert_allclose(fits[1].conf_int()["loc"], alone.conf_int()["loc"], 1e-5)


@pytest.mark.parametrize(("name", "power"), [("CR2", 0.5), ("CR3", 1)])
def test_corrections_for_few_clusters_are_those_of_least_squares(name, power, tmp_path):
    fit = jx.robust(linear("y ~ x"), "site", adjust=name)
    se, df = bell_mccaffrey(np.c_[np.ones(60), D.x], D.y.to_numpy(), CODES, power)
    assert_allclose(fit.se["loc"], se, 1e-6)
    limits = np.transpose(stats.t.interval(0.95, df, fit.params["loc"], se))
    assert_allclose(fit.conf_int()["loc"], limits, 1e-5)
    assert_allclose(jax.jit(lambda fit: fit.conf_int()["loc"])(fit), limits, 1e-5)
    assert_allclose(jx.derive(fit, lambda m: m.coef["loc"]).conf_int(), limits, 1e-5)
    assert_allclose(jx.predict(fit, {"x": [0.0]}).conf_int(), limits[:1], 1e-5)
    p_value = 2 * stats.t.sf(abs(fit.params["loc"][1]) / se[1], df[1])
    assert_allclose(jx.wald_test(fit, "loc[x]").p_value, p_value, 1e-5)
    jx.save(fit, tmp_path / "fit.jaxest")
    assert_allclose(jx.load(tmp_path / "fit.jaxest").conf_int()["loc"], limits, 1e-5)


@pytest.mark.parametrize("name", ["HC2", "HC3"])
def test_corrections_by_row_match_statsmodels(name):
    expected = smf.ols("y ~ x", D).fit(cov_type=name).bse
    assert_allclose(jx.robust(linear("y ~ x"), adjust=name).se["loc"], expected, 1e-6)
    x = series()
    theirs = smf.ols("y ~ 0 + x", pd.DataFrame({"y": x[1:], "x": x[:-1]})).fit(cov_type=name)
    fit = jx.robust(jx.mle(AutoregressionByStep(phi=0.0), x), adjust=name)
    assert_allclose(fit.se["phi"], theirs.bse["x"], 1e-6)


def test_a_correction_takes_frequencies_as_repeated_rows():
    data, times = counts(), np.arange(30) % 3
    expanded = fit_counts({name: x.repeat(times) for name, x in data.items()})
    weighted = fit_counts(data, weights=times)
    limits = [jx.robust(fit, adjust="HC2").flat_conf_int(0.9) for fit in (weighted, expanded)]
    assert_allclose(*limits, 1e-5)
    with pytest.raises(ValueError, match="CR2"):
        jx.robust(weighted, adjust="CR4")


def test_clustered_limits_are_students():
    theirs = smf.ols("y ~ x", D).fit(
        cov_type="cluster", cov_kwds={"groups": CODES, "use_correction": False}, use_t=True
    )
    assert_allclose(jx.robust(linear("y ~ x"), "site").conf_int()["loc"], theirs.conf_int(), 1e-5)
