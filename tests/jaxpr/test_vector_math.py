"""The vectorised functions equal NumPy's and SciPy's, and so do their derivatives."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxest as jx
from jaxest._jaxpr import vector_math

RNG = np.random.default_rng(0)
SIZES = np.concatenate([10 ** RNG.uniform(-300, 300, 5000), RNG.uniform(0, 4, 5000)])
EDGES = [0.0, -0.0, 1, -1, -2, np.inf, -np.inf, np.nan, 1 + 2**-52, 1 - 2**-53, 1.7e308]


def test_erf():
    x = np.concatenate([SIZES, -SIZES, EDGES])
    np.testing.assert_allclose(jax.jit(vector_math.erf)(x), scipy.special.erf(x), 1e-15)


@pytest.mark.parametrize("reference", [np.sin, np.cos])
def test_sines_and_cosines(reference):
    fn = jax.jit(getattr(vector_math, reference.__name__))
    x = np.concatenate([SIZES, -SIZES, EDGES[:-1], np.arange(-400, 400) * np.pi / 4])
    near = ~(abs(x) > 1e15) | np.isinf(x)  # beyond it, neighbouring floats are far apart in angle
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(fn(x[near]), reference(x[near]), 1e-15, 2e-16)
    assert (abs(fn(x[~near])) <= 1).all()


def test_powers():
    special = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2.5, np.inf, -np.inf, np.nan]
    pairs = [*itertools.product(special, special), *RNG.uniform(-9, 9, (5000, 2))]
    x, y = np.transpose(pairs)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(jax.jit(vector_math.power)(x, y), x**y, 2e-14)


def test_exact_powers_are_exact():
    pairs = [
        (b / s, k)
        for b in range(-99, 99)
        for s in (1, 16)
        for k in range(44)
        if abs(b) ** k < 2**44
    ]
    pairs += [(2, k) for k in range(-1021, 1024)] + [(b * b, 0.5) for b in range(999)]
    x, y = np.transpose(pairs)
    np.testing.assert_array_equal(jax.jit(vector_math.power)(x, y), x**y)


def test_huge_and_tiny_powers_keep_their_digits():
    x = np.concatenate([SIZES, 1 + 10 ** RNG.uniform(-15, 0, 5000)])
    y = RNG.uniform(-700, 700, x.size) / np.log(x)
    np.testing.assert_allclose(jax.jit(vector_math.power)(x, y), x**y, 1e-14)


def test_zeros_are_exact():
    assert not jax.jit(vector_math.lgamma)(np.array([1.0, 2.0])).any()
    assert np.signbit(jax.jit(vector_math.sin)(np.array([0.0, -0.0]))).tolist() == [False, True]
    assert jax.jit(vector_math.cos)(0.0) == 1


def test_log_gamma_and_two_derivatives():
    x = np.concatenate([SIZES[SIZES > 1e-70], RNG.uniform(-30, 0, 1000), [1, 2]])
    fn = vector_math.lgamma
    for order, expected in enumerate(
        [scipy.special.gammaln(x), scipy.special.psi(x), scipy.special.polygamma(1, x)]
    ):
        found = jax.jit(jax.vmap(fn))(x)
        np.testing.assert_allclose(found, expected, 1e-12, 0 if order == 2 else 1e-13)
        fn = jax.grad(fn)
    poles = jax.jit(vector_math.lgamma)(np.array([0.0, -1, -2, -1e300, -1.7e308, np.inf]))
    assert (poles == np.inf).all()


def test_log_beta_and_its_slopes():
    whole = [*range(-4, 4), 0.5, -2.5]
    pairs = [*itertools.product(whole, whole), (2, np.inf), (np.nan, 1)]
    x = np.concatenate([10 ** RNG.uniform(-9, 12, (500, 2)), RNG.uniform(-30, 30, (500, 2))])
    a, b = np.concatenate([x, pairs]).T
    fn = vector_math.vectorised(jax.scipy.special.betaln, False)
    assert "_betaln" not in str(jax.make_jaxpr(fn)(1.0, 2.0))
    expected = jax.jit(jax.scipy.special.betaln)(a, b)
    np.testing.assert_allclose(jax.jit(jax.vmap(fn))(a, b), expected, 1e-13, 1e-12)
    (a, b), psi = x.T, scipy.special.psi
    slopes = jax.jit(jax.vmap(jax.grad(fn, (0, 1))))(a, b)
    np.testing.assert_allclose(slopes, [psi(a) - psi(a + b), psi(b) - psi(a + b)], 1e-9, 1e-13)


def test_a_user_s_function_of_the_same_name_is_left_alone():
    @jax.custom_jvp
    def logaddexp(a, b):
        return a * b

    logaddexp.defjvps(lambda da, _, a, b: da * b, lambda db, _, a, b: db * a)

    @jax.jit
    def _betaln(a, b):
        return a - b

    assert vector_math.vectorised(lambda x, a: logaddexp(x, a) + _betaln(x, a))(3.0, 2.0) == 7


def test_a_rewritten_function_has_the_same_value_and_derivatives():
    def fn(x):
        a, b = x
        own = jx.special.log_sigmoid(a) + jx.special.half_deviance(b, 2.0)
        powers = (1 + b) ** (a / 99) + jax.scipy.special.xlogy(a, b) + jax.lax.erf(a / 9)
        return jnp.logaddexp(a, jnp.log(b)) * jnp.log1p(b) + jax.nn.softplus(-a) + own + powers

    x = np.column_stack([RNG.normal(0, 30, 50), 10 ** RNG.uniform(-9, 9, 50)])
    for derive in (lambda f: f, jax.grad, jax.hessian):
        code = str(jax.make_jaxpr(derive(vector_math.vectorised(fn)))(x[0]))
        assert not any(f" {name} " in code for name in ("pow", "erf", "logistic"))
        found, expected = (
            jax.jit(jax.vmap(derive(f)))(x) for f in (vector_math.vectorised(fn), fn)
        )
        np.testing.assert_allclose(found, expected, 1e-10, 1e-12)
