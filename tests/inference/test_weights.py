"""Every verb takes fractional weights as sampling weights, whose scale is immaterial."""

import jax
import numpy as np
import pytest
from inference_models import CUT, counts, fit_counts
from numpy.testing import assert_allclose
from scipy import stats

import jaxest as jx

rng = np.random.default_rng(0)
X, WHOLE = rng.exponential(2, 30), rng.integers(1, 6, 30)
SIZE = WHOLE.sum() ** 2 / (WHOLE**2).sum()  # Kish's
RATE = 1 / np.average(X, weights=WHOLE)
SE = RATE / np.sqrt(SIZE)
SANDWICH = RATE**2 * np.linalg.norm(WHOLE * (X - 1 / RATE)) / WHOLE.sum()
fall = lambda rate: SIZE * (np.log(RATE / rate) + rate / RATE - 1)


def exponential(weights, **options):
    return jx.mle(jx.Exponential(), X, weights=weights, **options)


@pytest.mark.quick
@pytest.mark.parametrize("scale", [1.3e-4, 1.3, 1000.3])
def test_errors_and_tests_are_those_of_the_effective_sample(scale):
    fit, null = exponential(scale * WHOLE), exponential(scale * WHOLE, fixed={"rate": 0.6})
    assert_allclose([fit.se["rate"], fit.cov.item() ** 0.5], SE, 1e-5)
    assert_allclose(jx.derive(fit, lambda m: 2 * m.rate).se, 2 * SE, 1e-5)
    assert_allclose(fall(jx.profile(fit, "rate").conf_int()), CUT, 1e-3)
    assert_allclose(jx.lr_test(null, fit).statistic, 2 * fall(0.6), 1e-5)
    assert_allclose(jx.wald_test(fit, "rate", 0.6).statistic, ((RATE - 0.6) / SE) ** 2, 1e-4)
    assert_allclose(jx.score_test(null).statistic, SIZE * (1 - 0.6 / RATE) ** 2, 1e-5)
    assert_allclose(jx.robust(fit).se["rate"], SANDWICH, 1e-5)
    assert_allclose(jx.derive(jx.robust(fit), lambda m: 2 * m.rate).se, 2 * SANDWICH, 1e-5)
    assert f"worth {SIZE:.6g} observations" in fit.summary()


def test_marked_weights_are_rescaled_by_the_verbs_that_use_the_likelihood():
    fit = jx.robust(exponential(20 * WHOLE), sampling_weights=True)
    with pytest.warns(jx.EstimationWarning, match="ignores this fit's robust errors"):
        assert_allclose(fall(jx.profile(fit, "rate").conf_int()), CUT, 1e-3)
    corrected = jx.robust(fit, sampling_weights=True, adjust="HC3")
    assert_allclose(jx.robust(exponential(WHOLE / 7), adjust="HC3").cov, corrected.cov, 1e-5)


def test_each_dataset_of_a_batch_has_its_own_unit():
    weights = np.stack([WHOLE, WHOLE / 7, WHOLE * 70.1])
    fits = exponential(weights, batched=("weights",))
    expected = [RATE / np.sqrt(WHOLE.sum()), SE, SE]
    assert_allclose(fits.se["rate"], expected, 1e-5)
    assert_allclose(jax.jit(lambda fits: fits.se["rate"])(fits), expected, 1e-5)
    assert_allclose(jx.robust(fits).se["rate"][1:], SANDWICH, 1e-5)
    assert_allclose(fall(jx.profile(fits, "rate").conf_int()[1:]), CUT, 1e-3)


def test_equal_weights_predict_as_no_weights_do():
    data, rows = counts(), {"x": np.array([0.0, 1.0])}
    plain, weighted = (fit_counts(data, weights=np.full(30, w)) for w in (1.0, 0.01))
    expected, found = jx.predict(plain, rows), jx.predict(weighted, rows)
    assert_allclose(found.conf_int(), expected.conf_int(), 1e-4)


def test_weights_keep_their_scale_against_a_prior():
    fit = exponential(WHOLE / 7, prior={"rate": jx.Gamma(3.0, 1.0)})
    shape, rate = 3 + WHOLE.sum() / 7, 1 + WHOLE @ X / 7
    assert_allclose(fit.se["rate"], np.sqrt(shape - 1) / rate, 1e-5)
    loglik = WHOLE @ stats.expon.logpdf(X, scale=rate / (shape - 1)) / 7
    assert_allclose(fit.aic, 2 - 2 * loglik, 1e-6)
