"""A rewrite changes the last digits of a value, or repairs a derivative, and nothing else."""

import os

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import xlogy

import jaxest as jx
from jaxest._jaxpr.jaxprs import run
from jaxest._jaxpr.quotients import HEADROOM
from jaxest._jaxpr.safe_derivatives import with_finite_derivatives
from jaxest._jaxpr.threefry import unrolled
from jaxest._jaxpr.vector_math import vectorised

SEEDS = range(*map(int, os.environ.get("JAXEST_REWRITE_SEEDS", "0:15").split(":")))
MENDS = [vectorised, with_finite_derivatives]
EPS, LARGEST = np.finfo(float).eps, np.finfo(float).max
ULPS = 1000  # what counts as the last digits
WHOLE = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 8, 10, 1000]
NUMBERS = [*WHOLE, 0.5, -0.3, 1.7, 1e-9, 1e-140, -1e-300, 1e17, -1e120, 1e300, np.inf, np.nan]


def test_a_float_power_of_a_negative_number():
    class Squares(jx.Model):
        mu: jax.Array = 0.0

        def log_prob(self, x):
            return -((x - self.mu) ** 2.0) / 2

    x = np.random.default_rng(1).normal(3.0, 1.0, 60)
    fit = jx.mle(Squares(), x)
    assert fit.status == jx.Status.MAXIMUM
    np.testing.assert_allclose([fit.params["mu"], fit.se["mu"]], [x.mean(), 60**-0.5])


def test_an_exact_power_stays_exact():
    class Doubling(jx.Model):
        p: jax.Array = jx.param(jx.unit_interval)

        def log_prob(self, row):
            return jx.Binomial(2 ** row["step"], self.p).log_prob(row["y"])

    data = {"step": np.arange(1.0, 7.0), "y": np.array([1.0, 3, 8, 9, 20, 41])}
    np.testing.assert_allclose(jx.mle(Doubling(), data).params["p"], data["y"].sum() / 126)


def test_an_exact_logarithm_stays_exact():
    class Decades(jx.Model):
        b: jax.Array = jx.param()

        def log_prob(self, row):
            return -((row["y"] - self.b * jnp.floor(jnp.log10(row["dose"]))) ** 2)

    data = {"dose": np.array([1.0, 10, 100, 1000] * 3), "y": np.array([0.0, 5, 10, 15] * 3)}
    plain = np.asarray(jnp.floor(jnp.log10(data["dose"])))
    np.testing.assert_allclose(
        jx.mle(Decades(), data).params["b"], plain @ data["y"] / sum(plain**2)
    )


@jax.custom_jvp
def straight_through(x):
    return jnp.floor(x)


straight_through.defjvps(lambda dx, *_: dx)


@jax.custom_vjp
def reverse_only(x):
    return jnp.ceil(x)


reverse_only.defvjp(lambda x: (reverse_only(x), None), lambda _, g: (g,))

# Each tells a value from its neighbour, given the `target` that JAX computes.
CONSUMERS = {
    "equal": lambda v, target: v == target,
    "select": lambda v, target: jnp.where(v < target, 1, jnp.where(v > target, 2, 3)),
    "floor": lambda v, target: jnp.floor(v - target) + jnp.ceil(v - target),
    "round": lambda v, target: jnp.round(1e20 * (v - target)),
    "sign": lambda v, target: jnp.sign(v - target),
    "rem": lambda v, target: lax.rem(v, target),
    "cast": lambda v, target: (1e18 * (v - target)).astype(int),
    "bits": lambda v, _: lax.bitcast_convert_type(v, jnp.int64),
    "index": lambda v, target: jnp.arange(3)[1 + jnp.sign(v - target).astype(int)],
    "argmax": lambda v, target: jnp.argmax(jnp.stack([target, v])),
    "sort": lambda v, target: jnp.argsort(jnp.stack([target, v, target])),
    "jit": lambda v, target: jax.jit(lambda v: jnp.floor(jax.jit(jnp.subtract)(v, target)))(v),
    "cond": lambda v, target: lax.cond(target < 9e9, jnp.floor, jnp.abs, v - target),
    "while": lambda v, target: lax.while_loop(lambda t: t < 0, lambda t: t + 1, v - target),
    "scan": lambda v, t: lax.scan(lambda c, _: ((0.0, c[0]), c[1] == t), (v, 0.0), length=2)[1],
    "checkpoint": lambda v, target: jax.checkpoint(jnp.floor)(v - target),
    "custom_jvp": lambda v, target: straight_through(v - target),
    "custom_vjp": lambda v, target: reverse_only(v - target),
    "behind a seamless call": lambda v, target: jnp.sign(jax.nn.relu(v - target)),
    "callback": lambda v, _: jax.pure_callback(np.asarray, v, v, vmap_method="expand_dims"),
}


def sources(x):
    inside = jax.custom_jvp(jnp.log)
    inside.defjvps(lambda dx, _, x: dx / x)
    return [jnp.log(x), jnp.log1p(x), x**1.7, x**-3, lax.lgamma(x), lax.erf(x / 9), inside(x)]


@pytest.mark.parametrize("name", CONSUMERS)
def test_what_jumps_gets_the_values_of_jax(name):
    x = np.random.default_rng(0).uniform(0.1, 20, 100)
    fn = lambda x, a, targets: list(map(CONSUMERS[name], sources(x * a), targets, strict=True))
    args = x, np.ones_like(x), jax.jit(sources)(x)
    found, expected = (jax.jit(jax.vmap(f))(*args) for f in (vectorised(fn), fn))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "edge", [lambda d, a: jnp.sqrt(d), lambda d, a: (d / a) ** a, lambda d, a: a / d]
)
def test_data_on_the_edge_of_a_domain_stay_there(edge):
    x = np.random.default_rng(0).uniform(0.1, 20, 100)
    fn = lambda row, a: edge(jnp.log(row[0]) - row[1], a)
    found = jax.jit(jax.vmap(vectorised(fn), (0, None)))((x, jnp.log(x)), 0.5)
    np.testing.assert_array_equal(found, edge(jnp.zeros_like(x), 0.5))


@pytest.mark.parametrize(
    "guarded",
    [
        lambda x, a: jnp.where(x > 0, a * lax.lgamma(x), -jnp.inf),
        lambda x, a: jnp.maximum(a * lax.lgamma(x), -700),
        lambda x, a: jnp.logaddexp(a * lax.lgamma(x), a * lax.erf(-x)),
        lambda x, a: jax.nn.logsumexp(a * lax.lgamma(jnp.stack([x, 1 - x]))),
        lambda x, a: jnp.where(jnp.exp(a * lax.lgamma(x)) + jnp.exp(a) > 0, a, 0),
        lambda x, a: jnp.nan_to_num(a * lax.lgamma(x)),
        lambda x, a: jax.nn.softmax(a * lax.lgamma(jnp.stack([x, 1 - x])))[0],
        lambda x, a: jax.scipy.special.ndtr(a * lax.lgamma(x)),
        lambda x, a: jnp.log1p((x / a) ** a) - lax.lgamma(x + 1),
        lambda x, a: jx.special.log_ndtr(lax.lgamma(x) - a),
        lambda x, a: lax.scan(lambda c, v: (c * a + v, None), 0.0, lax.lgamma(x * jnp.ones(3)))[0],
    ],
)
def test_a_guard_keeps_the_fast_forms(guarded):
    code = str(jax.make_jaxpr(jax.hessian(vectorised(guarded), 1))(0.3, 2.0))
    assert not any(f"= {name} " in code for name in ("pow", "lgamma", "erf"))


def test_rounded_draws_are_those_of_jax():
    def draw(key, step):
        k = jax.random.randint(key, (500,), 0, 300)
        return [jnp.floor(jnp.log(step**k) / jnp.log(step)), jnp.log(step + jnp.arange(500))]

    args = jax.random.key(0), jnp.asarray(10.0)
    found = jax.jit(lambda *args: run(jax.make_jaxpr(draw)(*args), args, [True] * 2, unrolled))
    np.testing.assert_array_equal(found(*args), jax.jit(draw)(*args))


@pytest.mark.parametrize("mend", MENDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_types_and_whole_exponents(mend, dtype):
    def fn(x):
        powers = [x**2.0, x**-3.0, x**-2, x ** jnp.array(3), x ** jnp.array(-1, np.int8), 2.0**x]
        return jnp.stack([*powers, 1 / x, jnp.log(x * x), jnp.log1p(x * x)])

    x = np.array([-3, -1, -0.5, 2, 10], dtype)
    for derive in (lambda f: f, jax.jacrev, jax.hessian):
        found, expected = (jax.jit(jax.vmap(derive(f)))(x) for f in (mend(fn), fn))
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, 20 * np.finfo(dtype).eps, np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: x**1.0, 0.0),
        (jnp.sqrt, 1e-300),
        (lambda x: xlogy(x, 3.0), 0.0),
        (lambda x: jx.special.half_deviance(1.0, x), 1e-200),
    ],
)
def test_a_finite_slope_is_not_repaired_away(fn, x):
    np.testing.assert_allclose(jax.grad(with_finite_derivatives(fn))(x), jax.grad(fn)(x))


def _power(x, y):
    """The value, and the first two derivatives in the base."""
    if x < 0 and y > 2**53:
        raise ArithmeticError  # y - 1 rounds to an even number
    factors = 1, y, y * (y - 1)
    return [
        factor and factor * (x**y / x**k if x else x ** (y - k)) for k, factor in enumerate(factors)
    ]


def _both_move(x, y):
    (value, slope, bend), log = _power(x, y), mp.log(x) if x > 0 else 0  # or else y cannot move
    mixed = value / x * (1 + y * log) if x > 0 else mp.nan
    return value, [slope, value * log], [[bend, mixed], [mixed, value * log**2]]


def _logaddexp(a, b):
    value = max(a, b) + mp.log1p(mp.exp(-abs(a - b)))
    p, q = 1 / (1 + mp.exp(b - a)), 1 / (1 + mp.exp(a - b))
    return value, [p, q], [[p * q, -p * q], [-p * q, p * q]]


def _erf(x):
    slope = 2 / mp.sqrt(mp.pi) * mp.exp(-x * x)
    return mp.erf(x), slope, -2 * x * slope


def _lgamma(x):
    shifted = mp.psi(1, x) if x > 0 else (mp.pi / mp.sinpi(x)) ** 2 - mp.psi(1, 1 - x)
    return 0.3 + mp.re(mp.loggamma(x)), mp.psi(0, x), shifted


# Each operation for JAX, and for mpmath with its first two derivatives.
UNARY = {
    "log": (jnp.log, lambda x: (mp.log(x), 1 / x, -1 / x**2)),
    "log10": (jnp.log10, lambda x: (mp.log10(x), 1 / x / mp.ln10, -1 / x**2 / mp.ln10)),
    "log1p": (jnp.log1p, lambda x: (mp.log1p(x), 1 / (1 + x), -1 / (1 + x) ** 2)),
    "lgamma": (lambda x: 0.3 + lax.lgamma(x), _lgamma),  # at its zeros JAX has no digit right
    "erf": (lax.erf, _erf),
    "sin": (jnp.sin, lambda x: (mp.sin(x), mp.cos(x), -mp.sin(x))),
    "cos": (jnp.cos, lambda x: (mp.cos(x), -mp.sin(x), -mp.cos(x))),
    "sqrt": (jnp.sqrt, lambda x: _power(x, 0.5)),
    "exp": (jnp.exp, lambda x: [mp.exp(x)] * 3),
    "2**": (lambda x: 2**x, lambda x: [2**x * mp.ln2**k for k in range(3)]),
    **{
        f"**{y}": (lambda x, y=y: x**y, lambda x, y=y: _power(x, y))
        for y in (-2, -1, -3.0, 0.0, 1.0, 2.0, 3.0, 0.5)
    },
}
BINARY = {
    "**": (jnp.power, _both_move),
    "/": (
        jnp.divide,
        lambda a, b: (a / b, [1 / b, -a / b**2], [[0, -(b**-2)], [-(b**-2), 2 * a / b**3]]),
    ),
    "*": (jnp.multiply, lambda a, b: (a * b, [b, a], [[0, 1], [1, 0]])),
    "-": (jnp.subtract, lambda a, b: (a - b, [1, -1], [[0, 0], [0, 0]])),
    "logaddexp": (jnp.logaddexp, _logaddexp),
}
JUMPS = {
    "floor": (jnp.floor, None),
    "round": (jnp.round, None),
    "sign": (jnp.sign, None),
    "cast": (lambda x: jnp.clip(jnp.nan_to_num(x), -99, 99).astype(int).astype(float), None),
    "whole": (lambda x: jnp.where(x == jnp.round(x), 1.0, 2.0), None),
    "argmax": (lambda x: jnp.argmax(jnp.stack([x, 3.0])).astype(float), None),
}
OPERATIONS = UNARY | BINARY | JUMPS
MODES = [(jax.jacfwd, jax.jacfwd), (jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacrev)]


def expression(rng, depth):
    """A tree of names. Its leaves are the parameters 0 and 1, and the datum 2."""
    if depth == 0:
        return (int(rng.integers(3)),)
    kind = [UNARY, BINARY, JUMPS][
        rng.choice(3, p=[0.45, 0.45, 0.1] if depth > 1 else [0.5, 0.5, 0])
    ]
    depths = rng.permutation([depth - 1, rng.integers(depth)]) if kind is BINARY else [depth - 1]
    return (str(rng.choice(list(kind))), *(expression(rng, d) for d in depths))


def by_jax(tree, x, seen):
    """The value, which joins those of the branches in `seen`."""
    name, *branches = tree
    seen[tree] = (
        OPERATIONS[name][0](*(by_jax(b, x, seen) for b in branches)) if branches else x[name]
    )
    return seen[tree]


def by_mpmath(tree, seen, blur, met):
    """The value, gradient and Hessian, with every result blurred and listed in `met`."""
    name, *branches = tree
    gradient, hessian = np.zeros(2, object), np.zeros((2, 2), object)
    if not np.isfinite(seen[tree]):
        raise ArithmeticError
    if not branches or name in JUMPS:
        return mp.mpf(seen[tree]), gradient + np.array([name == 0, name == 1]), hessian
    values, gradients, hessians = zip(
        *(by_mpmath(b, seen, blur, met) for b in branches), strict=True
    )
    value, slopes, bends = OPERATIONS[name][1](*values)
    if name in UNARY:
        slopes, bends = [slopes], [[bends]]
    if name == "logaddexp":  # JAX forms its derivatives from differences
        slopes, bends = (
            np.array(slopes) * (1 + blur(value) - value),
            np.array(bends) + (blur(1) - 1),
        )
    moving = [k for k, branch in enumerate(branches) if moves(branch)]
    for i in moving:
        gradient += gradients[i] * blur(slopes[i])
        hessian += hessians[i] * blur(slopes[i])
        met += [slopes[i], *gradient, *hessian.flat]
        for j in moving:
            hessian += np.outer(gradients[i], gradients[j]) * blur(bends[i][j])
    met += [value, *hessian.flat]
    if not all(isinstance(x, (int, mp.mpf)) for x in met):
        raise ArithmeticError
    exact = value == seen[tree] and abs(value) < 2**44 and seen[tree] == round(seen[tree])
    return value if exact else blur(value), gradient, hessian


def moves(tree):
    return tree[0] in (0, 1) or (tree[0] not in JUMPS and any(map(moves, tree[1:])))


def judge(tree, seen):
    """The true results, how far rounding can move each, and whether all steps are within range."""
    rng, met = np.random.default_rng(0), []
    flat = lambda value, gradient, hessian: np.array([value, *gradient, *hessian.flat])
    with mp.workprec(120):
        truth = flat(*by_mpmath(tree, seen, lambda x: x, met))
        blur = lambda x: x * (1 + mp.mpf(rng.normal() * EPS))
        errors = [abs(flat(*by_mpmath(tree, seen, blur, [])) - truth) for _ in range(4)]
    in_range = not any(0 < abs(x) < HEADROOM / LARGEST or abs(x) > LARGEST / HEADROOM for x in met)
    return truth, ULPS * np.max(errors, 0), in_range


def results(fn, mode, points):
    """The value, gradient and Hessian at each point, in a row."""
    outer, inner = mode

    def row(point):
        at = lambda parameters: fn(point[2], parameters)
        slope = lambda parameters: (inner(at)(parameters),) * 2
        hessian, gradient = outer(slope, has_aux=True)(point[:2])
        return jnp.concatenate([at(point[:2])[None], gradient, hessian.ravel()])

    return np.asarray(as_written(jax.vmap(row))(points))


def as_written(fn):
    """Compiled without XLA's own rewrites, such as that of log(exp(x)) to x."""
    return jax.jit(fn, compiler_options={"xla_disable_hlo_passes": "algsimp"})


def same(found, expected):
    signs = (np.signbit(found) == np.signbit(expected)) | np.isnan(expected)
    signs[..., 1:] = True  # of the zeros, only a value's has a sign that matters
    return np.isclose(found, expected, ULPS * EPS, 0, equal_nan=True) & signs


def is_acceptable(found, expected, tree, seen):
    """For each of the results at one point."""
    settled = same(found, expected)
    lost = ~np.isfinite(expected) & (np.arange(7) > 0)
    if not np.isfinite(expected[0]):
        return settled | (np.arange(7) > 0)
    if any(abs(x) > LARGEST / HEADROOM for node, x in seen.items() if node[1:]):
        settled[1:] |= np.isnan(found[1:])  # this is how an overflow at hand is reported
    try:
        truth, slack, in_range = judge(tree, seen)
    except ArithmeticError, ValueError, TypeError:  # mpmath has no answer
        return settled | lost
    ours, theirs = (abs(x - truth).astype(float) for x in (found, expected))
    right = ours <= np.fmax(slack.astype(float), np.where(np.isfinite(theirs), 4 * theirs, 0))
    lost[1:] |= (theirs > slack.astype(float))[1:]
    return (
        settled
        | right
        | (lost & (~np.isfinite(found) | np.isnan(truth.astype(float)) | (not in_range)))
    )


@np.errstate(all="ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_expressions(seed):
    rng = np.random.default_rng(seed)
    tree, mode = expression(rng, rng.integers(1, 4)), MODES[seed % 3]
    while not moves(tree):
        tree = ("*", tree, expression(rng, 1))
    points = np.concatenate([rng.choice(WHOLE, (60, 3)), rng.choice(NUMBERS, (140, 3))])
    fn = lambda datum, parameters: by_jax(tree, [*parameters, datum], {})
    variants = {
        "row": lambda d, p: vectorised(lambda x: fn(x[2], x[:2]))((*p, d)),
        "row and parameters": vectorised(fn),
        "finite": lambda d, p: with_finite_derivatives(lambda p, d: fn(d, p))(p, d),
    }
    trace = lambda x: (by_jax(tree, x, seen := {}), list(seen.values()))[1]
    by_jax(tree, points[0], nodes := {})
    steps, expected = np.transpose(as_written(jax.vmap(trace))(points)), results(fn, mode, points)
    faults = []
    for name, variant in variants.items():
        found = results(variant, mode, points)
        for k in np.flatnonzero(~same(found, expected).all(1)):
            seen = dict(zip(nodes, steps[k].tolist(), strict=True))
            if not (fine := is_acceptable(found[k], expected[k], tree, seen)).all():
                faults.append(f"{name} at {points[k]}: {found[k][~fine]}, not {expected[k][~fine]}")
    assert not faults, f"{tree}: {len(faults)} faults, such as {faults[:: len(faults) // 3 + 1]}"
