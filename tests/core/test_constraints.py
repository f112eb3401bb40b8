"""Constraints, alone and in fits with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import quietly
from jax.scipy import stats
from user_models import Gaussian

import jaxest as jx

CASES = [
    (jx.positive, (3,), lambda v: (v > 0).all()),
    (jx.interval(-2, 5), (3,), lambda v: ((v > -2) & (v < 5)).all()),
    (jx.interval(-np.inf, 1), (), lambda v: v < 1),
    (jx.simplex, (2, 4), lambda v: (v > 0).all() and np.allclose(v.sum(-1), 1)),
    (jx.ordered, (2, 3), lambda v: (np.diff(v) > 0).all()),
    (jx.positive_definite, (2, 3, 3), lambda v: (np.linalg.eigvalsh(v) > 0).all()),
    (jx.correlation, (4, 4), lambda v: np.linalg.eigvalsh(v)[0] > 0 and (v.diagonal() == 1).all()),
]


@pytest.mark.parametrize(("constraint", "shape", "valid"), CASES)
def test_round_trip(constraint, shape, valid):
    free = np.random.default_rng(0).normal(size=(20, constraint.independent(shape).sum()))
    values = jax.jit(jax.vmap(lambda u: constraint.constrain(u, shape)))(free)
    assert all(valid(value) for value in np.asarray(values))
    np.testing.assert_allclose(jax.jit(jax.vmap(constraint.unconstrain))(values), free, atol=1e-9)


class Die(jx.Model):
    probs: jax.Array = jx.param(jx.simplex, shape=4)

    def log_prob(self, face):
        return jnp.log(self.probs[face])


def test_simplex_errors_and_checks_count_free_coordinates():
    counts = np.array([10, 20, 30, 40])
    fit, p = jx.mle(Die(), np.arange(4), weights=counts), counts / 100
    np.testing.assert_allclose(fit.params["probs"], p)
    np.testing.assert_allclose(fit.se["probs"], np.sqrt(p * (1 - p) / 100), 1e-6)
    np.testing.assert_allclose(np.linalg.inv(-fit.checks.hessian), fit.cov, 1e-6)
    np.testing.assert_allclose(fit.aic, 6 - 2 * fit.loglik)


@pytest.mark.parametrize("empty", [0, 3])
def test_an_empty_category_is_a_boundary(empty):
    counts = np.insert([20, 30, 50], empty, 0)
    fit, p = quietly(jx.mle, Die(), np.arange(4), weights=counts), counts / 100
    assert fit.status == jx.Status.BOUNDARY
    np.testing.assert_allclose(fit.params["probs"], p, 1e-6)
    np.testing.assert_allclose(
        fit.se["probs"], np.where(p, np.sqrt(p * (1 - p) / 100), np.nan), 1e-5
    )


def test_part_of_a_simplex_fixed():
    fit = jx.mle(
        Die(probs=[0.2, 0.5, 0.2, 0.1]), np.arange(4), weights=[1, 9, 3, 6], fixed=[("probs", 1)]
    )
    np.testing.assert_allclose(fit.params["probs"], [0.05, 0.5, 0.15, 0.3])


def test_an_index_out_of_range_is_not_clamped():
    with pytest.raises(jx.DataError, match=r"index is out of range at row 3"):
        jx.mle(Die(), np.arange(1, 5), weights=np.ones(4))


class Cloud(jx.Model):
    cov: jax.Array = jx.param(jx.positive_definite, shape=(2, 2))

    def log_prob(self, x):
        return stats.multivariate_normal.logpdf(x, jnp.zeros(2), self.cov)


def test_covariance_matrix_free_and_partly_fixed():
    x = np.random.default_rng(0).normal(size=(60, 2)) @ [[1e4, 0.5], [0, 1]]
    fit, s = jx.mle(Cloud(), x), x.T @ x / 60
    np.testing.assert_allclose(fit.params["cov"], s)
    np.testing.assert_allclose(
        fit.se["cov"] ** 2, (s**2 + np.outer(s.diagonal(), s.diagonal())) / 60, 1e-5
    )
    fit = jx.mle(Cloud(cov=np.eye(2)), x, fixed=["cov[0, 1]"])
    np.testing.assert_allclose(fit.params["cov"], np.diag(s.diagonal()))


def test_a_users_constraint_and_an_inherited_one():
    class AboveTen(jx.Constraint):
        lower = 10

        def constrain(self, free, shape):
            return 10 + jax.nn.softplus(free).reshape(shape)

        def unconstrain(self, value):
            return jnp.log(jnp.expm1(value - 10)).ravel()

    class Shifted(Gaussian):
        mean: jax.Array = jx.param(AboveTen())
        variance: float = 2.0

    x = np.array([11.0, 12, 16])
    np.testing.assert_allclose(jx.mle(Shifted(), x).params["mean"], 13)
    with pytest.raises(jx.DataError, match=r"variance = -1.*must be positive"):
        jx.mle(Shifted(variance=-1), x)
