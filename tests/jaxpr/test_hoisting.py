"""A kernel's loops are rearranged, and its results stay those of plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import check_jaxpr, jaxpr_as_fun

from jaxest._jaxpr.hoisting import hoisted
from jaxest._jaxpr.jaxprs import equations

X = np.linspace(0.5, 2, 6)


def program(rng, depth):
    """A random function of two vectors, with loops, branches, calls and constants."""
    if depth == 0:
        constant = rng.normal(size=6)
        return [lambda a, b: a, lambda a, b: jnp.tanh(b) * 2, lambda a, b: b + constant][
            rng.integers(3)
        ]
    f, g, trips = program(rng, depth - 1), program(rng, depth - 1), rng.integers(3)

    def loop(a, b):
        step = lambda s: (s[0] + 1, jnp.sin(f(s[1], b) + g(b, b)), jnp.zeros(6))
        return sum(lax.while_loop(lambda s: s[0] < trips * g(a, b)[0] ** 0, step, (0, a, b))[1:])

    return rng.choice([
        loop,
        lambda a, b: jax.vmap(loop, (0, None))(jnp.stack([a, b]), b).sum(0),
        lambda a, b: lax.scan(lambda c, _: (jnp.cos(f(c, b)), None), g(a, b), length=2)[0],
        lambda a, b: lax.cond(a[0] > b[1], f, g, a, b),
        lambda a, b: jax.jit(f)(a, b) * jax.jit(f)(b, a) + jnp.arange(6) * 0.1,
        lambda a, b: (e := jax.nn.softplus(f(a, b))).sum() + (e * g(a, b)).max() * jnp.ones(6),
    ])  # fmt: skip


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), *range(1, 10)])
def test_random_programs(seed):
    closed = jax.make_jaxpr(program(np.random.default_rng(seed), 3))(X, -X)
    check_jaxpr((new := hoisted(closed)).jaxpr)
    found, expected = (jax.jit(jaxpr_as_fun(x))(X, -X) for x in (new, closed))
    np.testing.assert_allclose(found, expected, 1e-12, 1e-13)


def test_a_loop_is_left_only_what_changes():
    def climb(x):
        slope = jax.grad(lambda a: jnp.sum(a * jnp.log(x) - jnp.exp(a)))
        return lax.while_loop(lambda a: abs(slope(a)) > 1e-9, lambda a: a + slope(a) / 6, 0.0)

    new = hoisted(jax.make_jaxpr(climb)(X))
    (loop,) = [x for x in new.jaxpr.eqns if x.primitive.name == "while"]
    assert "log" not in {x.primitive.name for x in equations(loop.params["body_jaxpr"].jaxpr)}
    np.testing.assert_allclose(jaxpr_as_fun(new)(X), np.log(np.log(X).mean()), atol=1e-7)


def test_effects_stay_in_their_loop():
    seen = []

    def noisy(x):
        step = lambda k: (jax.debug.callback(seen.append, x), k + 1)[1]
        return lax.while_loop(lambda k: k < 3, step, 0)

    jax.block_until_ready(jax.jit(jaxpr_as_fun(hoisted(jax.make_jaxpr(noisy)(1.0))))(1.0))
    jax.effects_barrier()
    assert len(seen) == 3
