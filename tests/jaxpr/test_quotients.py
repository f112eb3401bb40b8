"""Textbook densities, whose intermediates are huge or tiny, fit as their stable forms do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from cases import quietly
from jax.scipy import stats
from user_models import assert_same_fit

import jaxest as jx
from jaxest._jaxpr.jaxprs import rewrite
from jaxest._jaxpr.quotients import quotient_rule
from jaxest._jaxpr.safe_derivatives import with_finite_derivatives
from jaxest._jaxpr.vector_math import vectorised


class Softplus(jx.Model):
    beta: jax.Array

    def log_prob(self, row):
        eta = row["x"] @ self.beta
        return row["y"] * eta - jnp.log(1 + jnp.exp(eta))


class Odds(Softplus):
    def log_prob(self, row):
        odds = jnp.exp(row["x"] @ self.beta)
        return jnp.log(jnp.where(row["y"] == 1, odds, 1) / (1 + odds))


class Power(Softplus):
    def log_prob(self, row):
        odds = jnp.exp(row["x"] @ self.beta)
        return jnp.log(odds ** row["y"] * (1 + odds) ** -1.0)


def with_an_outlier(value):
    rng = np.random.default_rng(0)
    x = np.append(value, rng.normal(size=199))
    return {"x": sm.add_constant(x), "y": 1.0 * (rng.logistic(size=200) < x)}


@pytest.mark.parametrize("kind", [Softplus, Odds, Power])
def test_a_row_of_high_leverage(kind):
    for value in (300, 500):
        data = with_an_outlier(value)
        fit, peer = jx.mle(kind(beta=np.zeros(2)), data), sm.Logit(data["y"], data["x"]).fit(disp=0)
        np.testing.assert_allclose([fit.params["beta"], fit.se["beta"]], [peer.params, peer.bse])
    beyond = quietly(jx.mle, kind(beta=np.zeros(2)), with_an_outlier(9999))
    assert beyond.status == jx.Status.NOT_FINITE and "overflows" in beyond.message


def test_a_curvature_that_is_wrong_inside_a_loop_certifies_no_peak():
    class Looped(Softplus):
        def log_prob(self, row):
            add = lambda total, _: (total + Softplus.log_prob(self, row), None)
            return jax.lax.scan(add, 0.0, length=1)[0]

    datasets = [with_an_outlier(value) for value in np.geomspace(1e4, 1e7, 12)]
    assert not quietly(jx.mle, Looped(beta=np.zeros(2)), datasets, batched=True).converged.any()


def test_a_row_of_tiny_density_keeps_its_pull():
    class InLogs(jx.Model):
        a: jax.Array = 0.0
        b: jax.Array = 3.0

        def log_prob(self, x):
            return jnp.logaddexp(stats.norm.logpdf(x, self.a), stats.norm.logpdf(x, self.b))

    class Plain(InLogs):
        def log_prob(self, x):
            return jnp.log(stats.norm.pdf(x, self.a) + stats.norm.pdf(x, self.b))

    x = np.append(np.random.default_rng(0).normal([0, 4], size=(3000, 2)), 33)
    assert_same_fit(jx.mle(Plain(), x), jx.mle(InLogs(), x))


@pytest.mark.parametrize(
    "mend", [vectorised, with_finite_derivatives, lambda fn: rewrite(fn, quotient_rule)]
)
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_in_every_mode(mend, inner, outer):
    fn = lambda t: jnp.log(jnp.exp(t) / (1 + jnp.exp(t))) - jnp.log1p(jnp.exp(t))
    t = np.linspace(-680, 680, 137)
    found = jax.jit(jax.vmap(outer(inner(mend(fn)))))(t)
    np.testing.assert_allclose(found, -0.5 / np.cosh(t / 2) ** 2, atol=1e-14)
