"""The derived log density and its derivatives, against closed forms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats as st
from jax.scipy.special import gammaln
from latent_models import log_choose, poisson
from scipy import stats

import jaxest as jx


class Written(jx.Model):
    theta: jax.Array
    domain: Any
    joint: Any

    def latent(self, row):
        return self.domain(self.theta, row)

    def complete_log_prob(self, row, z):
        return self.joint(self.theta, row, z)


def derivatives(fn, thetas, rows):
    """The value, and the first derivative in reverse mode and the second in forward mode."""

    def one(theta, row):
        (value, slope), (_, bend) = jax.jvp(
            jax.value_and_grad(lambda t: fn(t, row)), (theta,), (jnp.ones(()),)
        )
        return value, slope * theta, bend * theta**2

    return np.array(jax.jit(jax.vmap(one))(thetas, rows))


RNG = np.random.default_rng(0)
SCALES, ORDINARY = 10.0 ** RNG.uniform(-9, 9, 40), RNG.uniform(0.5, 4, 40)
NORMAL, COUNTS = RNG.normal(size=40), RNG.poisson(3, 40).astype(float)
CASES = {
    "normal at any scale, far from zero": (
        lambda t, x: jx.Continuous(),
        lambda t, x, z: st.norm.logpdf(z, 100 * t, t) + st.norm.logpdf(x, z, t),
        lambda t, x: st.norm.logpdf(x, 100 * t, 2**0.5 * t),
        SCALES, SCALES * (100 + NORMAL),
    ),
    "gamma mixing of a Poisson count": (
        lambda t, y: jx.Continuous(lower=0),
        lambda t, y, z: poisson(y, z) + (t - 1) * jnp.log(z) - z - gammaln(t),
        lambda t, y: log_choose(y + t - 1, y) - (y + t) * jnp.log(2),
        ORDINARY, COUNTS,
    ),
    "two bounds that depend on the parameter": (
        lambda t, x: jx.Continuous(-t, t),
        lambda t, x, z: st.norm.logpdf(x, z) - jnp.log(2 * t),
        lambda t, x: jnp.log((st.norm.cdf(x + t) - st.norm.cdf(x - t)) / (2 * t)),
        ORDINARY, NORMAL,
    ),
    "an upper bound far in the tail": (
        lambda t, x: jx.Continuous(upper=x),
        lambda t, x, z: st.norm.logpdf(z, t),
        lambda t, x: st.norm.logcdf(x, t),
        ORDINARY, 3 * NORMAL,
    ),
    "heavy tails": (
        lambda t, x: jx.Continuous(nodes=256),
        lambda t, x, z: st.cauchy.logpdf(z, 0, t) + st.cauchy.logpdf(x, z),
        lambda t, x: st.cauchy.logpdf(x, 0, t + 1),
        ORDINARY, NORMAL,
    ),
    "two correlated effects": (
        lambda t, x: jx.Continuous(shape=2),
        lambda t, x, z: st.norm.logpdf(z, 0, t).sum() + st.norm.logpdf(x, z[0] + 2 * z[1], t),
        lambda t, x: st.norm.logpdf(x, 0, 6**0.5 * t),
        SCALES, SCALES * NORMAL,
    ),
    "one of two elements observed": (
        lambda t, x: jx.Continuous(observed=jnp.array([x, jnp.nan])),
        lambda t, x, z: st.norm.logpdf(z[1], t) + st.norm.logpdf(z[0], z[1]),
        lambda t, x: st.norm.logpdf(x, t, 2**0.5),
        ORDINARY, NORMAL,
    ),
    "a thinned count of any size": (
        lambda t, y: jx.Count(lower=y),
        lambda t, y, n: poisson(n, t) + log_choose(n, y) + n * jnp.log(0.5),
        lambda t, y: poisson(y, t / 2),
        np.geomspace(0.01, 1000, 40), RNG.poisson(np.geomspace(0.01, 1000, 40) / 2).astype(float),
    ),
    "values that depend on the parameter": (
        lambda t, x: jnp.array([-t, t]),
        lambda t, x, z: st.norm.logpdf(x, z) - jnp.log(2),
        lambda t, x: st.norm.logpdf(x) - t**2 / 2 + jnp.log(jnp.cosh(t * x)),
        ORDINARY, NORMAL,
    ),
    "an impossible value that is not masked": (
        lambda t, y: [0, 1],
        lambda t, y, z: jnp.log(z * t) + poisson(y, t),
        lambda t, y: jnp.log(t) + poisson(y, t),
        ORDINARY, COUNTS,
    ),
    "a masked value that would give NaN": (
        lambda t, y: jx.Finite([-1.0, 2.0, 3.0], observed=2.0),
        lambda t, y, z: poisson(y, z * t),
        lambda t, y: poisson(y, 2 * t),
        ORDINARY, COUNTS,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_the_density_and_two_derivatives(name):
    domain, joint, marginal, thetas, rows = CASES[name]
    derived = lambda theta, row: Written(theta=theta, domain=domain, joint=joint).log_prob(row)
    found, expected = derivatives(derived, thetas, rows), derivatives(marginal, thetas, rows)
    np.testing.assert_allclose(found[0], expected[0], 1e-8, 1e-8)
    np.testing.assert_allclose(found[1:], expected[1:], 1e-6, 1e-6)


def test_a_model_keeps_its_own_log_prob():
    class Own(Written):
        def log_prob(self, row):
            return st.norm.logpdf(row, self.theta)

    model = Own(theta=1, domain=lambda t, x: 2, joint=lambda t, x, z: -t * x * z)
    assert model.log_prob(0.3) == pytest.approx(stats.norm.logpdf(0.3, 1))


@pytest.mark.parametrize(
    ("domain", "joint", "words"),
    [
        (lambda t, x: "a", None, "must return jx.Finite"),
        (lambda t, x: jx.Finite(x), None, "jx.Count"),
        (lambda t, x: jx.Finite(3, allowed=[True]), None, "each of the 3"),
        (lambda t, x: jx.Count(jnp.ones(3)), None, "single number"),
        (lambda t, x: jx.Continuous(shape=9), None, "has 9"),
        (lambda t, x: 2, lambda t, x, z: jnp.ones(2), "must return a scalar"),
    ],
)
def test_bad_declarations_are_named(domain, joint, words):
    with pytest.raises(jx.ModelError, match=words):
        jx.mle(Written(theta=1, domain=domain, joint=joint), np.ones(5))


def test_half_a_declaration_names_the_other_half():
    class Half(jx.Model):
        theta: jax.Array

        def complete_log_prob(self, row, z):
            return -self.theta * row * z

    with pytest.raises(jx.ModelError, match=r"latent\(row\)"):
        jx.em(Half(theta=1), np.ones(5))
