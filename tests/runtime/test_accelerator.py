"""What an accelerator needs, on a CPU that stands in for one."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxest as jx
from jaxest._runtime import kernels, lanes


def _gram(x):
    """Its memory is the square of its data, as a Gaussian process's is."""
    return jnp.sort(jnp.outer(x, x).ravel())[::1000]


def test_lanes_fit_in_the_devices_memory(monkeypatch, as_accelerator):
    needs, budget, needed = [], 4 << 20, lanes.memory_needed
    as_accelerator(budget)
    monkeypatch.setattr(lanes, "memory_needed", lambda x: needs.append(needed(x)) or needs[-1])
    x = np.random.default_rng(0).normal(size=(200, 100))
    found = lanes.run_items(_gram, (x,), [np.arange(200)], lanes.Load(100, 1), None)
    np.testing.assert_array_equal(found, [np.sort(np.outer(v, v), None)[::1000] for v in x])
    assert needs[0] > budget
    assert budget / 8 < needs[-1] < budget / 2


def test_data_are_uploaded_once_and_read_in_long_blocks(monkeypatch, as_accelerator):
    x, large = np.random.default_rng(0).exponential(size=(3, 20_000)), []
    as_accelerator()

    def watched(kernel, *args):
        program = kernels.compiled(kernel, *args)
        large.extend(type(x) for x in args if np.size(x) >= 20_000)
        return program

    monkeypatch.setattr(lanes, "compiled", watched)
    fit = jx.mle(jx.Exponential(), x, batched=True)
    np.testing.assert_allclose(fit.params["rate"], 1 / x.mean(1))
    assert len(large) > 1 and np.ndarray not in large
    assert fit.problems.groups[0].blocks == 1


def test_products_keep_their_precision_unless_the_user_chooses(monkeypatch):
    seen = []

    def kernel(x):
        seen.append(jax.make_jaxpr(jnp.dot)(x, x).eqns[0].params["precision"][0])
        return x

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    kernels.call(kernel, np.eye(2, dtype=np.float32))
    with jax.default_matmul_precision("default"):
        kernels.call(kernel, np.eye(2, dtype=np.float32))
    assert seen == [jax.lax.Precision.HIGHEST, jax.lax.Precision.DEFAULT]
