"""A polynomial stands in for the passes over many rows only where it is as good."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxest as jx
from jaxest.bayes.methods import quadrature
from jaxest.bayes.methods.interpolation import interpolated
from jaxest.bayes.target import Evaluation

RANDOM = np.random.default_rng(0)


def evaluation(height):
    return lambda x: Evaluation(height(x), height(x) - x[:, 0], np.exp(x / 100) + 1e6)


@pytest.mark.quick
@pytest.mark.parametrize("size", [1, 2])
def test_only_a_smooth_density_is_interpolated(size):
    nodes = RANDOM.uniform(-7, 8, (5000, size))
    smooth = lambda x: 1e4 * (x / 100 - np.exp(x / 100)).sum(1)
    for found, exact in zip(
        interpolated(evaluation(smooth), nodes), evaluation(smooth)(nodes), strict=True
    ):
        assert_allclose(found, exact, 0, 1e-6)
    for flaw in (
        lambda x: 1e-4 * abs(x.sum(1) - 1),
        lambda x: 1e-5 * (x[:, -1] > 6),
        lambda x: np.where(x[:, 0] < -6, -np.inf, 0),
    ):
        assert interpolated(evaluation(lambda x, flaw=flaw: smooth(x) + flaw(x)), nodes) is None


def test_a_posterior_of_many_rows_takes_few_passes_and_is_the_conjugate_one(monkeypatch):
    counts, evaluate = [], quadrature.evaluate
    counted = lambda *args: counts.append(args[2].shape[1]) or evaluate(*args)
    monkeypatch.setattr(quadrature, "evaluate", counted)
    y, prior = RANDOM.exponential(size=(2, 9000)), {"rate": jx.Gamma(2.0, 1.0)}
    found = jx.posterior(jx.Exponential(), y, prior, method="quadrature", batched=True)
    exact = stats.gamma(9002, scale=1 / (1 + y.sum(1)))
    assert_allclose(found.mean["rate"], exact.mean(), 1e-9)
    assert_allclose(found.sd["rate"], exact.std(), 1e-6)
    assert_allclose(found.quantile(0.025)["rate"], exact.ppf(0.025), 1e-5)
    assert max(counts) == 64
