"""Comparisons are of the same observations, and count what is identified."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from cases import quietly
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats
from support import model

import jaxest as jx

rng = np.random.default_rng(3)
D = pd.DataFrame({"x": rng.normal(size=120), "z": rng.normal(size=120)})
D["y"] = np.exp(1 + 0.3 * D.x + 0.3 * rng.normal(size=120))
D = D.assign(logged=np.log(D.y), twice=2 * D.x, seen=D.y < 4, site=np.repeat(list("abcd"), 30))


def linear(formula, data=D, family=None, **options):
    return quietly(jx.mle, jx.Regression(family or jx.Normal(), formula), data, **options)


def own(response, covariate):
    density = lambda m, row: norm.logpdf(row[response], m.a + m.b * row[covariate], m.sd)
    return jx.mle(model(density, a=jx.real, b=jx.real, sd=jx.positive)(a=0.0, b=0.0, sd=1.0), D)


@pytest.mark.parametrize("response", ["np.log(y)", "I(y / 1000)", "logged", "z"])
def test_a_response_is_not_compared_with_another_or_with_its_logarithm(response):
    raw, other = linear("y ~ x"), linear(f"{response} ~ x")
    with pytest.raises(jx.DataError, match="responses differ"):
        jx.compare({"raw": raw, "other": other})
    with pytest.raises(jx.DataError, match="responses differ"):
        jx.lr_test(linear("y ~ x", fixed=["scale"], family=jx.Normal(scale=1.0)), other)


def test_responses_are_found_in_any_model():
    censored = linear("y ~ x", family=jx.Censored(jx.Normal(), observed="seen"))
    for pair in [
        (own("y", "x"), own("logged", "x")),
        (own("logged", "x"), linear("y ~ x")),
        (jx.mle(jx.Normal(), D.x), linear("y ~ x")),
        (linear("y ~ x"), censored),
    ]:
        with pytest.raises(jx.DataError, match="responses differ"):
            jx.compare(pair)
    alike = [own("y", "x"), own("y", "z"), linear("y ~ z"), jx.mle(jx.Gamma(), D.y)]
    alike.append(linear("y ~ x", family=jx.LogNormal()))
    assert_allclose(jx.compare(alike).aic, [fit.aic for fit in alike])
    assert_allclose(alike[-1].aic, linear("logged ~ x").aic + 2 * D.logged.sum())


def test_a_bayes_factor_needs_the_same_observations():
    prior = {"loc": jx.Normal(0.0, 3.0)}
    posterior = lambda x: jx.posterior(jx.Normal(scale=1.0), x, prior, fixed=["scale"])
    assert_allclose(jx.bayes_factor(posterior(D.y), posterior(D.y.to_numpy())).value, 1)
    with pytest.raises(jx.DataError, match="different data"):
        jx.bayes_factor(posterior(D.y), posterior(D.logged))
    line = lambda formula: jx.Regression(jx.Normal(scale=1.0), formula)
    both = [jx.posterior(line(f), D, prior, fixed=["scale"]) for f in ("y ~ x", "np.log(y) ~ x")]
    with pytest.raises(jx.DataError, match="responses differ"):
        jx.bayes_factor(*both)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + twice",
        "y ~ x + twice + I(1e6 * x) + z + I(z - x)",
        "y ~ site + I(1.0 * (site == 'a'))",
        "y ~ x + I(0 * z)",
    ],
)
@pytest.mark.filterwarnings("ignore:The design matrix")
def test_a_redundant_term_costs_no_degree_of_freedom(formula):
    fit, theirs = linear(formula), smf.ols(formula, D).fit()
    rank = np.linalg.matrix_rank(theirs.model.exog)
    assert fit.degrees_of_freedom == rank + 1
    assert_allclose(fit.aic, 2 * (rank + 1) - 2 * theirs.llf)
    assert_allclose(fit.bic, np.log(120) * (rank + 1) - 2 * theirs.llf)
    test = jx.lr_test(linear("y ~ 1"), fit)
    assert test.df == rank - 1
    assert_allclose(test.p_value, stats.chi2.sf(test.statistic, rank - 1))


def test_a_curved_ridge_a_tie_and_a_batch():
    density = lambda m, row: norm.logpdf(row["y"], m.a * m.b, m.sd)
    product = model(density, a=jx.positive, b=jx.real, sd=jx.positive)(a=1.0, b=1.0, sd=1.0)
    assert quietly(jx.mle, product, D).degrees_of_freedom == 2
    plain, redundant = linear("y ~ x"), linear("y ~ x + twice")
    assert jx.compare({"redundant": redundant, "plain": plain}).best() == "plain"
    with pytest.raises(jx.DataError, match="identified number 3 and 3"):
        jx.lr_test(plain, redundant)
    data = [D, D.assign(z=D.twice)]
    test = jx.lr_test(linear("y ~ 1", data, batched=True), linear("y ~ x + z", data, batched=True))
    assert test.to_frame()["df"].tolist() == [2, 1]


def test_criteria_do_not_depend_on_the_unit_of_sampling_weights():
    whole = np.random.default_rng(0).integers(1, 6, 120)
    pair = lambda weights: [linear(f, weights=weights) for f in ("y ~ x", "y ~ x + z")]
    first, second = pair(whole / 7), pair(whole * 1000.5)
    marked = [jx.robust(fit, sampling_weights=True) for fit in pair(whole)]
    for fits in (second, marked):
        assert_allclose([(f.aic, f.bic) for f in fits], [(f.aic, f.bic) for f in first])
        assert_allclose(jx.compare(fits).bic, [f.bic for f in first])
        assert_allclose(quietly(jx.lr_test, *fits).p_value, jx.lr_test(*first).p_value, 1e-6)
    assert_allclose(linear("y ~ x", weights=np.full(120, 0.3)).bic, linear("y ~ x").bic)
    assert_allclose(pair(whole)[0].bic, linear("y ~ x", D.loc[D.index.repeat(whole)]).bic)


def test_a_limit_written_as_another_model_halves_the_p_value():
    data = D.assign(n=np.random.default_rng(1).negative_binomial(12, 0.8, 120))
    poisson = linear("n ~ x", data, jx.Poisson())
    for small, large, name in [
        (poisson, linear("n ~ x", data, jx.NegativeBinomial()), "dispersion"),
        (linear("y ~ x"), linear("y ~ x", family=jx.StudentT()), "df"),
    ]:
        test = jx.lr_test(small, large)
        assert_allclose(test.p_value, stats.chi2.sf(test.statistic, 1) / 2)
        assert f"{name} is held on its limit" in test.null
    interior = jx.lr_test(jx.mle(jx.Exponential(), D.y), jx.mle(jx.Gamma(), jnp.asarray(D.y)))
    assert interior.null == "chi-square(1)"
