"""The vectorised logarithms equal NumPy's, and so do their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxest.numerics import vector_math

RNG = np.random.default_rng(0)
SIZES = np.concatenate([10 ** RNG.uniform(-300, 300, 5000), RNG.uniform(0, 4, 5000)])
EDGES = [0.0, -0.0, 1, -1, -2, np.inf, -np.inf, np.nan, 1 + 2**-52, 1 - 2**-53, 1.7e308]


@pytest.mark.parametrize("name", ["log", "log1p"])
def test_values(name):
    x = np.concatenate([SIZES, -SIZES, EDGES])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x)
    np.testing.assert_allclose(jax.jit(getattr(vector_math, name))(x), expected, 1e-15)


def test_a_rewritten_function_has_the_same_value_and_derivatives():
    fn = lambda x: jnp.logaddexp(x[0], jnp.log(x[1])) * jnp.log1p(x[1]) + jax.nn.softplus(-x[0])
    x = np.column_stack([RNG.normal(0, 30, 50), 10 ** RNG.uniform(-9, 9, 50)])
    assert " log " not in str(jax.make_jaxpr(vector_math.vectorised(fn))(x[0]))
    for derive in (lambda f: f, jax.grad, jax.hessian):
        found, expected = (
            jax.jit(jax.vmap(derive(f)))(x) for f in (vector_math.vectorised(fn), fn)
        )
        np.testing.assert_allclose(found, expected, 1e-10, 1e-12)
