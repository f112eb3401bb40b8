"""A GPU's results against the CPU's."""

import jax
import numpy as np
import pytest
import scale_jobs as jobs

import jaxest as jx

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no GPU"),
]


def on_both(run):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = run()
    return run(), expected


def test_a_study():
    found, expected = on_both(lambda: jobs.study(100_000))
    np.testing.assert_allclose(found.dataset(99_999)["time"], expected.dataset(99_999)["time"])
    np.testing.assert_allclose(jobs.estimates(found), jobs.estimates(expected), 1e-6)


def test_a_batch_of_em_fits():
    random = np.random.default_rng(0)
    data = random.normal(size=(300, 400)) + 6 * (random.random((300, 400)) < 0.4)
    found, expected = on_both(lambda: jx.em(jx.Mixture(jx.Normal(), k=2), data, batched=True))
    np.testing.assert_allclose(found.loglik, expected.loglik, 1e-9)
    np.testing.assert_allclose(found.flat_params, expected.flat_params, atol=1e-5)


def test_a_ragged_batch_with_a_bad_member():
    data = [np.arange(1.0, n) for n in range(5, 80)] + [np.array([1.0, np.nan])]
    with pytest.warns(jx.EstimationWarning):
        found, expected = on_both(lambda: jx.mle(jx.Gamma(), data, batched=True))
    np.testing.assert_array_equal(found.status, expected.status)
    np.testing.assert_allclose(found.flat_params, expected.flat_params, 1e-6)


def test_rows_sharded_over_the_gpus():
    found = jobs.fits(jobs.rows(), jx.shard)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jobs.fits(jobs.rows(), lambda data: data)
    for name, numbers in expected.items():
        np.testing.assert_allclose(found[name], numbers, 1e-6)
