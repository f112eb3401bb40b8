"""A verb that goes on from a robust fit keeps what `jx.robust` was told, or says that it cannot."""

import dataclasses

import numpy as np
import pytest
from cases import quietly
from numpy.testing import assert_allclose, assert_array_equal

import jaxest as jx

rng = np.random.default_rng(0)
SITES = np.arange(120) // 3
X = rng.gamma(8, size=40)[SITES]  # each site's rows are copies, so it holds one observation
WEIGHTS = 20 * rng.integers(1, 6, 120)


@pytest.fixture(scope="module")
def fit():
    return jx.mle(jx.Exponential(), X)


@pytest.fixture(scope="module")
def clustered(fit):
    return jx.robust(fit, SITES)


@pytest.mark.quick
def test_the_bootstrap_resamples_the_clusters_of_the_errors(clustered, tmp_path):
    result = jx.bootstrap(clustered, 0, 500)
    assert_allclose(result.se["rate"], X.std() / X.mean() ** 2 / np.sqrt(40), 0.1)
    assert "resampled clusters" in result.summary()
    jx.save(clustered, tmp_path / "fit")
    assert_array_equal(jx.bootstrap(jx.load(tmp_path / "fit"), 0, 500).values, result.values)


def test_clusters_that_are_given_prevail_and_lost_ones_are_asked_for(fit, clustered):
    given = [jx.bootstrap(x, 0, 500, clusters=SITES // 2).values for x in (fit, clustered)]
    assert_array_equal(*given)
    with pytest.raises(jx.DataError, match="Pass them again"):  # as release 0.1 stored it
        jx.bootstrap(dataclasses.replace(clustered, sandwich=None))


def test_the_bootstrap_keeps_sampling_weights():
    marked = jx.robust(jx.mle(jx.Exponential(), X, weights=WEIGHTS), sampling_weights=True)
    mean = np.average(X, weights=WEIGHTS)
    expected = np.linalg.norm(WEIGHTS * (X - mean)) / WEIGHTS.sum() / mean**2
    assert_allclose(jx.bootstrap(marked, 0, 500).se["rate"], expected, 0.1)


def test_what_takes_rows_to_be_independent_refuses_clusters(clustered):
    null = jx.mle(jx.Exponential(), X, fixed={"rate": 0.2})
    for verb in (
        lambda fit: jx.bootstrap(fit, parametric=True),
        lambda fit: quietly(jx.lr_test, null, fit, bootstrap=True),
        jx.goodness_of_fit,
        jx.loo,
    ):
        with pytest.raises(jx.DataError, match="dependence within clusters"):
            verb(clustered)


def test_what_rests_on_the_likelihood_warns(fit):
    for verb in (jx.stability, lambda fit: jx.bootstrap(fit, parametric=True)):
        # The suite turns the warning into an error, which spares the refits.
        with pytest.raises(jx.EstimationWarning, match="ignores this fit's robust errors"):
            verb(jx.robust(fit))


def test_calibration_keeps_the_correction(tmp_path):
    small = jx.mle(jx.Poisson(), X[:24:3].round())
    plain = jx.calibrate(jx.robust(small), 0, replicates=50).table["model_se"]
    # Each of n rows has leverage 1 / n.
    for adjust, factor in (("HC3", 8 / 7), (True, np.sqrt(8 / 7))):
        found = jx.calibrate(jx.robust(small, adjust=adjust), 0, replicates=50)
        assert_allclose(found.table["model_se"], factor * plain, 1e-6)
    jx.save(found, tmp_path / "check")
    assert jx.load(tmp_path / "check").message == found.message
