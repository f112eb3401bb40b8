"""Compare values and two derivatives with the same formula in 120-digit arithmetic."""

import functools
import itertools

import jax
import mpmath as mp
import numpy as np

DIGITS = 120


def _exact_jet(fn, point, moving):
    """Central differences, whose error at this precision is far below that of a double."""
    point = [mp.mpf(x) for x in point]
    steps = [(abs(point[k]) or 1) * mp.mpf(10) ** -30 for k in range(moving)]
    values = {}

    def at(*moves):
        key = tuple(sum(sign for i, sign in moves if i == k) for k in range(moving))
        if key not in values:
            shifted = [x + m * h for x, m, h in zip(point, key, steps, strict=False)]
            values[key] = fn(*shifted, *point[moving:])
        return values[key]

    gradient = [(at((k, 1)) - at((k, -1))) / (2 * steps[k]) for k in range(moving)]
    hessian = np.zeros((moving, moving))
    for i, j in itertools.product(range(moving), repeat=2):
        if i == j:
            bend = at((i, 1)) - 2 * at() + at((i, -1))
        else:
            bend = at((i, 1), (j, 1)) - at((i, 1)) - at((j, 1)) + at()
        hessian[i, j] = bend / (steps[i] * steps[j])
    return float(at()), np.array(gradient, float), hessian


@functools.lru_cache(maxsize=1)
def _compiled(fn, moving):
    def jet(point):
        def first(head):
            value, gradient = jax.value_and_grad(lambda head: fn(*head, *point[moving:]))(head)
            return gradient, (value, gradient)

        hessian, (value, gradient) = jax.jacfwd(first, has_aux=True)(point[:moving])
        return value, gradient, hessian

    return jax.jit(jax.vmap(jet))


def jets(fn, points, moving):
    """The value, gradient and Hessian in the first `moving` arguments, at each point."""
    return [np.asarray(x) for x in _compiled(fn, moving)(np.array(points, float))]


def assert_precise(fn, exact, points, moving=None, rtol=1e-11):
    """Each number must be right to `rtol`.

    A derivative near a zero of its own is judged against the other derivatives. They are
    compared for relative changes of the arguments.
    """
    moving = moving or len(points[0])
    found = jets(fn, points, moving)
    failures = []
    for k, point in enumerate(points):
        with mp.workdps(DIGITS):
            truth = _exact_jet(exact, point, moving)
        units = np.array([abs(x) or 1 for x in point[:moving]], float)
        for order, scale in enumerate((1, units, np.outer(units, units))):
            ours, true = found[order][k] * scale, truth[order] * scale
            others = max(np.abs(true).max(), np.abs(truth[1] * units).max() if order else 0)
            size = np.maximum(np.abs(true), max(1e-3 * others, 1e-50))
            error = np.max(np.abs(ours - true) / size)
            if not error <= rtol:
                failures.append(f"{point}, derivative {order}: error {error:.1e}")
    assert not failures, "\n".join(failures)


def log_of_share(part, rest):
    """log(part / (part + rest)), without loss if either is tiny."""
    return -mp.log1p(rest / part)


def gamma_tails(a, x):
    """P(a, x) and Q(a, x)."""
    if x > a + 1:
        upper = mp.gammainc(a, x, regularized=True)
        return 1 - upper, upper
    series = mp.hyp1f1(1, a + 1, x, maxterms=10**6)
    lower = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * series
    return lower, 1 - lower


def beta_tails(a, b, x):
    """I_x(a, b) and its complement, from the hypergeometric series in x or in 1 - x."""
    if x > (a + 1) / (a + b + 2) and x > 1e-3:
        return beta_tails(b, a, 1 - x)[::-1]
    series = mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**6)
    lower = x**a * (1 - x) ** b / (a * mp.beta(a, b)) * series
    return lower, 1 - lower
