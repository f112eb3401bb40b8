"""The members of a large batch share runs, and each keeps its own refits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxest as jx
from jaxest.inference import refits

DATA = [np.random.default_rng(n).exponential(n, n) for n in (9, 14, 11)]


@pytest.fixture(scope="module")
def fits():
    return jx.mle(jx.Exponential(), DATA, batched=True)


@pytest.fixture(params=[100, 1 << 24], ids=["several runs", "one run"])
def pool(request, monkeypatch):
    limits = {"_MANY_MEMBERS": 3, "_MOST_POOLED": request.param}
    return lambda: [monkeypatch.setattr(refits, *item) for item in limits.items()]


def test_a_bootstrap_is_the_same(fits, pool):
    apart = jx.bootstrap(fits, 0, 5).estimates["rate"]
    pool()
    assert_allclose(jx.bootstrap(fits, 0, 5).estimates["rate"], apart, 1e-9)


def test_each_row_is_predicted_by_the_others_of_its_dataset(fits, pool):
    pool()
    for found, x in zip(jx.loo(fits).pointwise, DATA, strict=True):
        exact = stats.expon.logpdf(x, scale=(x.sum() - x) / (len(x) - 1))
        assert_allclose(found[: len(x)], exact, 1e-6)
