"""Each family's density and tails, and two derivatives of each, against mpmath."""

import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from precise import assert_precise, beta_tails, gamma_tails, jets, log_of_share

import jaxest as jx

# Each oracle takes the parameters and then x. It gives the density, and a function for the tails.


def normal(loc, scale, x):
    z = (x - loc) / scale
    return mp.npdf(z) / scale, lambda: (mp.ncdf(z), mp.ncdf(-z))


def log_normal(loc, scale, x):
    density, tails = normal(loc, scale, mp.log(x))
    return density / x, tails


def gamma(shape, rate, x):
    log_density = shape * mp.log(rate * x) - rate * x - mp.loggamma(shape)
    return mp.exp(log_density) / x, lambda: gamma_tails(shape, rate * x)


def inverse_gamma(shape, scale, x):
    density, tails = gamma(shape, scale, 1 / x)
    return density / x**2, lambda: tails()[::-1]


def weibull(shape, scale, x):
    hazard = (x / scale) ** shape
    return shape / x * hazard * mp.exp(-hazard), lambda: (-mp.expm1(-hazard), mp.exp(-hazard))


def beta(a, b, x):
    return x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b), lambda: beta_tails(a, b, x)


def student_t(df, loc, scale, x):
    z = (x - loc) / scale

    def tails():
        within, beyond = beta_tails(mp.mpf(0.5), df / 2, z * z / (df + z * z))
        return (within + beyond / 2, beyond / 2)[:: 1 if z > 0 else -1]

    return (1 + z * z / df) ** (-(df + 1) / 2) / (mp.sqrt(df) * mp.beta(0.5, df / 2) * scale), tails


def logistic(loc, scale, x):
    lower, upper = (1 / (1 + mp.exp(sign * (loc - x) / scale)) for sign in (1, -1))
    return lower * upper / scale, lambda: (lower, upper)


def gev(loc, scale, shape, x):
    z = (x - loc) / scale
    t = mp.exp(-mp.log1p(shape * z) / shape if shape else -z)
    return t ** (1 + shape) * mp.exp(-t) / scale, lambda: (mp.exp(-t), -mp.expm1(-t))


def poisson(rate, x):
    return rate**x * mp.exp(-rate) / mp.factorial(x), lambda: gamma_tails(x + 1, rate)[::-1]


def negative_binomial(mean, dispersion, x):
    size, p = 1 / dispersion, mean * dispersion / (1 + mean * dispersion)
    mass = mp.binomial(x + size - 1, x) * p**x * (1 - p) ** size
    return mass, lambda: beta_tails(x + 1, size, p)[::-1]


def binomial(p, n, x):
    return mp.binomial(n, x) * p**x * (1 - p) ** (n - x), lambda: beta_tails(x + 1, n - x, p)[::-1]


def beta_binomial(a, b, n, x):
    mass = lambda k: mp.binomial(n, k) * mp.beta(a + k, b + n - k) / mp.beta(a, b)
    parts = range(int(x) + 1), range(int(x) + 1, int(n) + 1)
    return mass(x), lambda: [mp.fsum(map(mass, part)) for part in parts]


SHIFTED = [(1, 2, 0.5), (1, 2, 1), (1, 2, -90), (1, 2, 40), (1e9, 1e-3, 1e9 + 0.002)]

# The family, its oracle, how many parameters it has, points, and points for the density alone.
CASES = {
    "Normal": (jx.Normal, normal, 2, [*SHIFTED, (0, 1, 1e5)], []),
    "LogNormal": (jx.LogNormal, log_normal, 2, [(1, 2, 3), (1, 0.5, 1e-30), (1, 2, 1e9)], []),
    "Exponential": (
        jx.Exponential, lambda rate, x: gamma(mp.mpf(1), rate, x), 1,
        [(2, 0.3), (2, 1e-30), (2, 15), (1e-9, 1e13)], [],
    ),
    "Gamma": (jx.Gamma, gamma, 2, [(2, 3, 1), (2, 1, 800), (0.1, 1e-9, 1e-40), (50, 2, 27)], []),
    "InverseGamma": (jx.InverseGamma, inverse_gamma, 2, [(2, 3, 1), (2, 3, 1e-3), (2, 3, 1e9)], []),
    "Weibull": (
        jx.Weibull, weibull, 2, [(1.5, 2, 1), (3, 2, 1e-200), (0.5, 2, 1e7), (80, 2, 2.1)], [],
    ),
    "Beta": (
        jx.Beta, beta, 2, [(2, 2, 0.3), (0.1, 3, 1e-40), (40, 9, 0.99999), (2, 1e9, 3e-9)], [],
    ),
    "StudentT": (
        jx.StudentT, student_t, 3,
        [(3, 1, 2, 1.5), (3, 1, 2, 1.001), (0.5, 1, 2, -1e12), (7, 1, 2, 9), (1e4, 1, 1, -20),
         (1e12, 1, 2, 2), (1e12, 1, 2, 11)], [],
    ),
    "Cauchy": (
        jx.Cauchy, lambda *point: student_t(mp.mpf(1), *point), 2,
        [*SHIFTED[2:], (1, 2, 0.5), (1, 2, 1e20)], [(1, 2, 1)],
    ),
    "Logistic": (jx.Logistic, logistic, 2, [*SHIFTED, (1, 2, 3000)], []),
    "Gumbel": (
        jx.Gumbel, lambda loc, scale, x: gev(loc, scale, 0, x), 2,
        [(1, 2, 0.5), (1, 2, -6), (1, 2, 40), (1, 2, 3000)], [],
    ),
    "GEV": (
        jx.GEV, gev, 3,
        [(1, 2, 0, 4), (1, 2, 1e-9, -2), (1, 2, 0.06, 5.1), (1, 2, 0.5, 1e20),
         (1, 2, -0.4, 5.99)], [],
    ),
    "Uniform": (
        jx.Uniform, lambda low, high, x: (1 / (high - low), lambda: (x - low, high - x)), 2,
        [(1, 4, 2), (1, 4, 4 - 1e-9)], [],
    ),
    "Bernoulli": (
        jx.Bernoulli, lambda p, x: binomial(p, 1, x), 1, [(0.3, 0), (1e-30, 0)], [(1e-30, 1)],
    ),
    "Poisson": (
        jx.Poisson, poisson, 1, [(3, 0), (3, 4), (3, 200), (900, 2), (1e-20, 1)],
        [(1e12, 1e12 + 2e6)],
    ),
    "NegativeBinomial": (
        jx.NegativeBinomial, negative_binomial, 2,
        [(3, 0.5, 0), (3, 0.5, 4), (3, 30, 1), (3, 0.5, 900), (3, 1e-12, 7), (1e-9, 2, 1)],
        [(1e4, 8e-8, 10142), (1e9, 0.7, 2e9), (1e9, 0.7, 0)],
    ),
    "Binomial": (
        lambda p, n: jx.Binomial(n, p), binomial, 1,
        [(0.3, 10, 0), (0.3, 10, 4), (0.3, 2000, 1900), (1e-9, 4e9, 7)], [(0.3, 10, 10)],
    ),
    "BetaBinomial": (
        lambda a, b, n: jx.BetaBinomial(n, a, b), beta_binomial, 2,
        [(2, 3, 10, 4), (2, 2, 10, 0), (0.01, 0.02, 10, 9), (50, 300, 40, 38), (2e3, 3e3, 10, 3)],
        [(2, 3, 10, 10), (2, 3, 4e9, 1e9)],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_density_and_both_tails(name):
    family, oracle, moving, points, density_only = CASES[name]

    def ours(*args):
        *parameters, x, part = args
        model = family(*parameters)
        tail = jnp.where(part == 1, model.log_cdf(x), model.log_sf(x))
        return jnp.where(part == 0, model.log_prob(jnp.where(part == 0, x, points[0][-1])), tail)

    def exact(*args):
        density, tails = oracle(*args[:-1])
        return (
            log_of_share(*tails()[:: 1 if args[-1] == 1 else -1]) if args[-1] else mp.log(density)
        )

    if name == "BetaBinomial":  # whose tails cost a term for each trial
        alone = lambda *args: family(*args[:-2]).log_prob(args[-2])
        assert_precise(alone, exact, [(*point, 0) for point in density_only], moving, 1e-10)
        density_only = []
    asked = [(*point, part) for point in points for part in range(3)]
    assert_precise(ours, exact, asked + [(*point, 0) for point in density_only], moving, 1e-10)

    # An infinite limit is exact, and adds nothing to any derivative.
    ends = [(*points[0][:-1], x, part) for x in (-np.inf, np.inf) for part in (1, 2)]
    filler = asked[:1] * (len(asked) + len(density_only) - 4)  # to reuse the compiled code
    value, gradient, hessian = jets(ours, ends + filler, moving)
    np.testing.assert_array_equal(value[:4], [-np.inf, 0, 0, -np.inf])
    assert not gradient[:4].any() and not hessian[:4].any()


def test_huge_parameters_lose_no_more_digits_than_the_data_have():
    # Rounding x moves each of these by about 1e-16 times the root of its parameter.
    ours = lambda family: lambda *args: family(*args[:-1]).log_prob(args[-1])
    exact = lambda oracle: lambda *args: mp.log(oracle(*args)[0])
    assert_precise(ours(jx.Gamma), exact(gamma), [(1e15, 1e9, 1e6 + 0.03)], 2, 1e-7)
    assert_precise(ours(jx.Beta), exact(beta), [(3e12, 7e12, 0.3000002)], 2, 1e-8)
    trials = ours(lambda p, n: jx.Binomial(n, p))
    assert_precise(trials, exact(binomial), [(0.3, 4e9, 1.20004e9)], 1, 1e-10)


def test_linked_densities():
    share = lambda z: 1 / (1 + mp.exp(-z))
    exact = lambda z, n, x: (
        mp.log(mp.binomial(n, x)) - x * mp.log1p(mp.exp(-z)) + (n - x) * mp.log(share(-z))
    )
    logits = [-900, -40, 0, 0.7, 40, 900]
    ours = lambda z, n, x: jx.Binomial().log_prob_at_logit(z, (x, n))
    points = [(z, 7, x) for z in logits for x in (0, 3, 7)]
    assert_precise(ours, exact, [*points, (-0.8473, 4e9, 1.2e9)], 1, 1e-9)
    ours = lambda z, n, x: jx.Bernoulli().log_prob_at_logit(z, x)
    assert_precise(ours, exact, [(z, 1, x) for z in logits for x in (0, 1)], 1)
    exact = lambda z, x: x * z - mp.exp(z) - mp.loggamma(x + 1)
    points = [(-900, 2), (-40, 0), (1, 3), (20.7233, 1e9)]
    assert_precise(lambda z, x: jx.Poisson().log_prob_at_log(z, x), exact, points, 1, 1e-9)


def test_limits_are_smooth_points():
    # The slopes at the limit are the classical score statistics.
    fn = lambda dispersion, x: jx.NegativeBinomial(3.0, dispersion).log_prob(x)
    value, gradient, hessian = jets(fn, [(0, 7), (1e-13, 7)], 1)
    np.testing.assert_allclose(value, float(mp.log(poisson(3, 7)[0])))
    np.testing.assert_allclose(gradient, ((7 - 3) ** 2 - 7) / 2)
    np.testing.assert_allclose(hessian[0], hessian[1])
    fn = lambda loc, df: jx.StudentT(df, loc, 1.0).log_sf(2.0)
    found = jets(fn, [(1.9, np.inf), (2, np.inf), (-9, np.inf)], 1)
    limit = jets(lambda loc: jx.Normal(loc, 1.0).log_sf(2.0), [(1.9,), (2,), (-9,)], 1)
    for ours, normal_one in zip(found, limit, strict=True):
        np.testing.assert_allclose(ours, normal_one, 1e-11)


def test_a_certain_outcome_adds_exactly_nothing():
    def fn(rate, exposure):
        zero = rate * exposure
        counts = jx.Poisson(zero), jx.NegativeBinomial(zero, rate), jx.Binomial(3, zero)
        return sum(model.log_prob(0) for model in (*counts, jx.Bernoulli(zero)))

    assert not any(found.any() for found in jets(fn, [(2, 0)], 1))


def test_vector_families():
    shares = 0.25, 0.75 - 2.0**-40, 2.0**-40
    exact = lambda *a: (
        mp.loggamma(sum(a))
        + sum((k - 1) * mp.log(x) - mp.loggamma(k) for k, x in zip(a, shares, strict=True))
    )
    ours = lambda *a: jx.Dirichlet(list(a)).log_prob(shares)
    assert_precise(ours, exact, [(2, 2, 2), (1e-3, 5, 0.1), (1e6, 3e6, 0.5)], rtol=1e-9)

    ours = lambda p, q: jx.Categorical([p, q, 1 - p - q]).log_prob(2)
    assert_precise(ours, lambda p, q: mp.log(1 - p - q), [(0.2, 0.3)])

    def conditional(loc, variance, covariance, x, y):
        second = normal(covariance / variance * (x - loc), mp.sqrt(2 - covariance**2 / variance), y)
        return mp.log(normal(loc, mp.sqrt(variance), x)[0] * (1 if mp.isnan(y) else second[0]))

    def joint(loc, variance, covariance, *row):
        cov = [[variance, covariance], [covariance, 2.0]]
        return jx.MultivariateNormal([loc, 0.0], cov, incomplete=True).log_prob(row)

    assert_precise(
        joint, conditional, [(1, 3, 2, 0.5, 1), (1, 3, 2, 90, -70), (1, 3, 2, 4, np.nan)], 3
    )
