"""The special functions against mpmath, in both tails and under every transformation."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.special
from precise import assert_precise, beta_tails, gamma_tails, jets, log_of_share

import jaxest as jx

special = jx.special
SIGNED = [-700, -40, -12.1, -11.9, -3, -0.126, -0.124, -1e-9, 0.3, 2.1, 6, 30]
RATIOS = [-0.999999, -0.5, -0.126, -0.124, -1e-5, 1e-12, 0.124, 0.126, 3, 1e12]

UNIVARIATE = {
    "sigmoid": (lambda x: 1 / (1 + mp.exp(-x)), SIGNED[1:7] + SIGNED[8:]),
    "log_sigmoid": (lambda x: -mp.log1p(mp.exp(-x)), SIGNED),
    "log_ndtr": (lambda z: log_of_share(mp.ncdf(z), mp.ncdf(-z)), [-1e8, -1e4, 0, *SIGNED]),
    "log1mexp": (lambda x: mp.log1p(-mp.exp(x)), [-300, -30, -0.7, -0.69, -0.4, -1e-3, -1e-20]),
    "log1mexp_of_log": (
        lambda z: mp.log(-mp.expm1(-mp.exp(z))),
        [-900, -40, -2.01, -1.99, 0, 1, 4],
    ),
    "log1p_ratio": (lambda x: mp.log1p(x) / x, RATIOS),
    "log1p_excess": (lambda x: mp.log1p(x) / x - 1, RATIOS),
    "expm1_ratio": (lambda x: mp.expm1(x) / x, SIGNED),
    "stirling_error": (
        lambda x: mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2,
        [1e-30, 1e-4, 0.5, 0.999, 1, 1.001, 2, 3.7, 15, 200, 1e6, 1e15],
    ),
}


@pytest.mark.parametrize("name", UNIVARIATE)
def test_functions_of_one_variable(name):
    exact, points = UNIVARIATE[name]
    assert_precise(getattr(special, name), exact, [(x,) for x in points])


def test_betaln():
    points = [(8, 9), (2, 2), (0.5, 0.5), (1e-8, 3), (1e-5, 1e-5), (3, 1e12), (1e12, 3e12)]
    assert_precise(special.betaln, lambda a, b: mp.log(mp.beta(a, b)), points, rtol=1e-12)


def test_half_deviance():
    points = [(3, 5), (1, 1e-30), (1e-3, 1e9), (1e4, 1.001e4), (4e9, 4.0001e9)]
    assert_precise(special.half_deviance, lambda x, m: x * mp.log(x / m) - x + m, points)


GAMMA_POINTS = [
    (2, 800), (2, 1e-12), (0.01, 1e-30), (0.05, 0.9), (0.01, 1.1), (0.5, 1.6), (1, 2.1), (1, 0.3),
    (3, 3.99), (3, 4.01), (5, 40), (2.5, 1e7), (100, 3), (100, 100), (100, 102), (1e4, 9900),
    (1e4, 10001.5), (1e4, 2e4),
]  # fmt: skip
BETA_POINTS = [
    (2.2, 6.6, 0.12), (2, 2, 0.5), (1, 1, 0.3), (3, 1, 0.4), (0.02, 0.03, 0.6), (0.5, 4, 1e-20),
    (3, 7, 1 - 2**-30), (500, 300, 0.1), (500, 300, 0.63), (2, 1e9, 4e-9), (2, 1e9, 6e-8),
    (1e6, 3, 0.01),
]  # fmt: skip


def _either(lower, upper):
    return lambda *args: jnp.where(args[-1] == 1, upper(*args[:-1]), lower(*args[:-1]))


def _exact(tails):
    return lambda *args: log_of_share(*tails(*args[:-1])[:: -1 if args[-1] else 1])


def test_incomplete_gamma():
    points = [(*point, upper) for point in GAMMA_POINTS for upper in (0, 1)]
    fn = _either(special.log_gammainc, special.log_gammaincc)
    assert_precise(fn, _exact(gamma_tails), points, moving=2)


def test_incomplete_beta():
    points = [(*point, upper) for point in BETA_POINTS for upper in (0, 1)]
    fn = _either(special.log_betainc, special.log_betaincc)
    assert_precise(fn, _exact(beta_tails), points, moving=3)


def test_tails_agree_with_scipy_at_random_points():
    rng = np.random.default_rng(0)
    a, b = 10 ** rng.uniform(-1.5, 9, (2, 4000))
    level = scipy.special.ndtr(rng.uniform(-4.5, 4.5, 4000))
    x = scipy.special.betaincinv(a, b, level)
    found = np.exp(jax.jit(special.log_betainc)(a, b, x))
    np.testing.assert_allclose(found, scipy.special.betainc(a, b, x), 1e-9)
    x = scipy.special.gammainccinv(a, level)
    found = np.exp(jax.jit(special.log_gammaincc)(a, x))
    np.testing.assert_allclose(found, scipy.special.gammaincc(a, x), 1e-9)


def test_huge_shapes_join_the_fraction_and_reach_the_normal_limit():
    a = 1e6
    points = [(a * (1 + side), a + z * a**0.5) for z in (-1.9, 0, 1.3) for side in (-1e-15, 1e-15)]
    points += [(2.0**60, 2.0**60 + z * 2.0**30) for z in (-5, -1, 0, 1.5, 3)]
    found = jets(special.log_gammainc, points, 2)
    for values, rtol in zip(found, (1e-10, 1e-9, 1e-8), strict=True):
        np.testing.assert_allclose(values[0:6:2], values[1:6:2], rtol)
    limit = scipy.special.log_ndtr([-5, -1, 0, 1.5, 3])
    np.testing.assert_allclose(found[0][6:], limit, 1e-7)


def test_ends_are_exact_and_flat():
    value, gradient, hessian = jets(special.log_gammaincc, [(2, 0), (2, np.inf), (2, -1)], 2)
    np.testing.assert_array_equal(value, [0, -np.inf, np.nan])
    assert not gradient[:2].any() and not hessian[:2].any()
    value, gradient, hessian = jets(special.log_ndtr, [(-np.inf,), (np.inf,), (np.nan,)], 1)
    np.testing.assert_array_equal(value, [-np.inf, 0, np.nan])
    assert not gradient[:2].any() and not hessian[:2].any()


def test_every_mode_and_a_third_derivative():
    fn = lambda a: jnp.sum(special.log_gammaincc(a, jnp.array([1.0, 7.0])))
    with mp.workdps(40):
        exact = lambda a: mp.log(gamma_tails(a, 1)[1] * gamma_tails(a, 7)[1])
        second, third = (float(mp.diff(exact, 2.5, order)) for order in (2, 3))
    np.testing.assert_allclose(jax.jit(jax.grad(jax.grad(fn)))(2.5), second, 1e-12)
    forward = jax.jacfwd(jax.jacfwd(jax.jacfwd(fn)))
    np.testing.assert_allclose(jax.jit(forward)(2.5), third, 1e-11)
