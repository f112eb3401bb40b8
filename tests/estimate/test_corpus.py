"""Irregular fits end as release 0.1's did, unless an independent answer shows better."""

import jax
import numpy as np
import pytest
import scipy.stats
from cases import quietly
from corpus import CASES, RECORD, case, ends

import jaxest as jx
from jaxest import Status


def assert_alike(found, wanted):
    """The same statuses, and where those have an estimate, the same numbers."""
    np.testing.assert_array_equal(found[:, 0], wanted[:, 0])
    size, rows = (found.shape[1] - 2) // 2, wanted[:, 0] >= Status.BOUNDARY
    np.testing.assert_allclose(found[rows, 1], wanted[rows, 1], atol=1e-4)
    estimates, errors = (x[rows] for x in np.split(wanted[:, 2:], [size], 1))
    known = np.isfinite(errors)
    assert (
        np.max(np.abs(found[rows, 2 : 2 + size] - estimates)[known] / errors[known], initial=0)
        < 1e-2
    )
    np.testing.assert_allclose(found[rows, 2 + size :], errors, 2e-2)


@pytest.mark.parametrize("name", CASES)
def test_the_record_holds(name):
    model, data = case(name)
    with np.errstate(invalid="ignore"):
        found, recorded = ends(model, data, restarts=1), np.load(RECORD)[name]
        same = found[:, 0] == recorded[:, 0]
        assert_alike(found[same], recorded[same])
    if name == "shifted lognormal":  # its profile has a closed form, which ends at the normal fit
        logs = np.log(data[~same] + np.geomspace(5, 1e7, 2000)[:, None, None])
        profile = (-logs.mean(2) - np.log(logs.std(2)) - scipy.stats.norm.entropy()) * logs.shape[2]
        peaked = found[~same, 0] == Status.MAXIMUM
        assert (found[~same, 0] >= Status.BOUNDARY).all()
        assert (scipy.stats.skew(data[~same], 1)[peaked] > 0).all()
        np.testing.assert_allclose(found[~same, 1], profile.max(0), atol=2e-4)
    else:  # rounding decides how a fit that meets an overflow, or a spike, is said to have failed
        assert (found[~same, 0] < Status.BOUNDARY).all() and (
            recorded[~same, 0] < Status.BOUNDARY
        ).all()
        assert np.sum(~same) <= 4 * (name in ("gev", "logit"))


@pytest.mark.parametrize(
    "name", ["poisson", "meta-analysis", "product", "uniform", "shifted lognormal"]
)
def test_the_drivers_agree(name, compile_whole):
    model, data = case(name)
    data = jax.tree.map(lambda x: x[:40], data)
    together = ends(model, data)
    irregular = np.argsort(together[:, 0])[[0, -1]]
    alone = [quietly(jx.mle, model, jax.tree.map(lambda x, k=k: x[k], data)) for k in irregular]
    alone = [[fit.status, fit.loglik, *fit.flat_params, *fit.flat_se] for fit in alone]
    compile_whole()
    with np.errstate(invalid="ignore"):
        assert_alike(np.array(alone), together[irregular])
        assert_alike(ends(model, data), together)


def test_the_drivers_of_em_agree(monkeypatch):
    x = np.random.default_rng(0).normal(size=(3, 200)) + 3 * (np.arange(200) % 2)
    model = jx.Mixture(jx.Normal(loc=np.array([-1.0, 1.0]), scale=np.ones(2)), k=2)
    em = lambda data, **options: jx.em(model, data, restarts=1, **options)
    fits = lambda: [em(x[0]), em(x, batched=True, trace=True)]
    compiled = fits()
    monkeypatch.setattr("jaxest.estimate.em.algorithm._LONG_STEP", 0)
    for found, wanted in zip(fits(), compiled, strict=True):
        np.testing.assert_allclose(found.trace, wanted.trace, 1e-9)
        np.testing.assert_allclose(found.flat_params, wanted.flat_params, 1e-6)
