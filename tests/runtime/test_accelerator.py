"""What an accelerator needs, on a CPU that stands in for one."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._runtime import kernels, lanes


def _gram(x):
    """Its memory is the square of its data, as a Gaussian process's is."""
    return jnp.sort(jnp.outer(x, x).ravel())[::1000]


def test_lanes_fit_in_the_devices_memory(monkeypatch):
    needs, budget, needed = [], 4 << 20, lanes.memory_needed
    monkeypatch.setattr(lanes, "is_accelerator", lambda device: True)
    monkeypatch.setattr(lanes, "memory_of", lambda device: budget)
    monkeypatch.setattr(lanes, "memory_needed", lambda x: needs.append(needed(x)) or needs[-1])
    x = np.random.default_rng(0).normal(size=(200, 100))
    found = lanes.run_items(_gram, (x,), [np.arange(200)], lanes.Load(100, 1), None)
    np.testing.assert_array_equal(found, [np.sort(np.outer(v, v), None)[::1000] for v in x])
    assert needs[0] > budget
    assert budget / 8 < needs[-1] < budget / 2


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
