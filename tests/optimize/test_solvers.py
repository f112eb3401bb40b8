"""Each solver alone, on problems with known answers, under each driver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.tree_util import Partial

from jaxest.optimize import krylov
from jaxest.optimize.certificate import falls, probes
from jaxest.optimize.derivatives import Local, expand
from jaxest.optimize.first_order import descend
from jaxest.optimize.fixed_point import Chart, Stopping, iterate
from jaxest.optimize.linalg import cholesky_pair
from jaxest.optimize.newton.state import Options, Outcome
from jaxest.optimize.newton.step import maximise
from jaxest.optimize.newton.trust import trust_step

pytestmark = pytest.mark.quick
OPTIONS = Options(np.zeros(2, bool), 200, 1e-6)
rosenbrock = lambda u: -100 * (u[1] - u[0] ** 2) ** 2 - (1 - u[0]) ** 2


def on_host(fn):
    """The objective for one problem, or for many along a last axis."""
    one = lambda point, basis: expand(fn, point, basis, "forward")
    kernels = {1: jax.jit(one), 2: jax.jit(jax.vmap(one, -1, -1))}

    def objective(point, basis):
        basis = np.broadcast_to(basis, (len(point), *point.shape))
        return jax.tree.map(lambda x: np.asarray(x)[()], kernels[point.ndim](point, basis))

    return Partial(objective)


def test_newton_finds_the_top_and_its_curvature_under_each_driver():
    starts = np.array([[-1.2, 1.0], [1.0, 1.0], [3.0, -2.0]])
    local = lambda point, basis: expand(rosenbrock, point, basis, "forward")
    traced = jax.jit(jax.vmap(lambda start: maximise(local, start, OPTIONS)))(starts)
    together = maximise(on_host(rosenbrock), starts.T.copy(), OPTIONS)
    alone = maximise(on_host(rosenbrock), starts[0], OPTIONS)
    np.testing.assert_array_equal(together.iterations, traced.iterations)
    assert alone.iterations == traced.iterations[0]
    covariance = np.linalg.inv(scipy.optimize.rosen_hess(np.ones(2)))
    for end in (
        alone,
        jax.tree.map(lambda x: x[..., 2], together),
        jax.tree.map(lambda x: x[1], traced),
    ):
        assert end.outcome == Outcome.PEAK
        np.testing.assert_allclose(end.point, 1, 1e-6)
        np.testing.assert_allclose(end.basis @ end.basis.T, covariance, 1e-3)


@pytest.mark.parametrize(
    ("fn", "outcome"),
    [
        (lambda u: -((u[0] + u[1] - 1) ** 2), Outcome.LEVEL),
        (lambda u: -jnp.exp(-u[0]) - u[1] ** 2, Outcome.LEVEL),
        (lambda u: -jnp.abs(u[0] - 0.3) - u[1] ** 2, Outcome.KINKED),
        (lambda u: jnp.where(u[0] < 0.3, u[0], jnp.nan) - u[1] ** 2, Outcome.BLOCKED),
        (lambda u: jnp.exp(u[0]) - u[1] ** 2, Outcome.RUNAWAY),
        (lambda u: jnp.log(u[0] - 1), Outcome.NO_VALUE),
        (lambda u: jnp.sqrt(u[0]), Outcome.NO_SLOPE),
        (lambda u: -((u[0] ** 2 - 1) ** 2) - u[1] ** 2, Outcome.PEAK),  # from a saddle
    ],
)
def test_newton_tells_why_it_ended(fn, outcome):
    assert maximise(on_host(fn), np.zeros(2), OPTIONS._replace(max_iter=1000)).outcome == outcome


@pytest.mark.parametrize("seed", range(20))
def test_a_trust_region_step_gains_nearly_all_that_it_can(seed):
    random = np.random.default_rng(seed)
    root, gradient = random.normal(size=(2, 2)), random.normal(size=2) * (seed % 4 > 0)
    local = Local(np.float64(0), gradient, root + root.T)
    with np.errstate(all="ignore"):
        step = trust_step(local, np.eye(2), np.eye(2), np.float64(1e-12))
    grid = np.outer(np.linspace(0, 1, 200), np.exp(1j * np.linspace(0, 7, 700))).ravel()
    z = np.stack([grid.real, grid.imag])
    most = np.max(gradient @ z - (z * (local.curvature @ z)).sum(0) / 2)
    assert np.linalg.norm(step.z) <= 1 + 1e-9 and step.gain >= 0.8 * most


@pytest.mark.parametrize("size", [1, 3, 13])
def test_factors_agree_in_every_layout(size):
    roots = np.random.default_rng(size).normal(size=(4, size, size + 2))
    matrices = roots @ roots.swapaxes(1, 2)
    matrices[3] *= -1
    together = [x.transpose(2, 0, 1) for x in cholesky_pair(matrices.transpose(1, 2, 0))]
    apart = map(np.stack, zip(*map(cholesky_pair, matrices), strict=True))
    for upper, inverse in (together, apart, jax.vmap(cholesky_pair)(matrices)):
        np.testing.assert_allclose(
            upper[:3], np.linalg.cholesky(matrices[:3], upper=True), atol=1e-12
        )
        np.testing.assert_allclose(upper[:3] @ inverse[:3], [np.eye(size)] * 3, atol=1e-12)
        assert not np.isfinite(inverse[3]).all()


def test_values_bear_out_a_peak_but_not_a_plateau():
    points = probes(np.zeros(2), np.diag([1.0, 1e5]), np.ones(2))
    t = points[:, 1] / 1e5
    assert (points[:, 0] == 0).all() and falls(np.float64(0), -(t**2) / 2)
    assert not falls(np.float64(0), np.minimum(t, 0))
    assert not falls(np.float64(0), np.where(t > 0, -np.inf, t))


def test_extrapolation_reaches_a_slow_fixed_point_sooner():
    rates, same = np.array([0.999, 0.9]), lambda x: x
    mapping = lambda x: (-((x - 1) ** 2).sum(), 1 + rates * (x - 1))
    stopping, chart = Stopping(100_000, 1e-18, 0.0), Chart(same, same, np.zeros(2, bool))
    run = lambda start, chart=None: iterate(mapping, start, stopping, 4, chart)
    with np.errstate(all="ignore"):
        (plain, trace), (fast, _) = run(np.zeros(2)), run(np.zeros(2), chart)
    traced = jax.jit(lambda start: run(start, chart)[0])(np.zeros(2))
    np.testing.assert_allclose(trace, -(rates ** (2 * np.arange(4)[:, None])).sum(1))
    np.testing.assert_allclose([plain.point, fast.point, traced.point], 1, 1e-5)
    assert fast.steps < plain.steps / 50


def test_a_map_that_lowers_the_objective_is_caught():
    orbit, _ = iterate(lambda x: (-x.sum(), x + 1), np.zeros(1), Stopping(9, 0.0, 0.0), 0, None)
    assert (orbit.drop, orbit.steps) == (1, 0)


def test_the_solvers_without_a_hessian():
    solve = lambda fn, start: krylov.finish(
        jax.value_and_grad(fn), descend(jax.value_and_grad(fn), start, None, 500, 1e-9)[0], 1e-6
    )
    point, _, peak = jax.jit(lambda start: solve(rosenbrock, start))(np.array([-1.2, 1]))
    assert peak
    np.testing.assert_allclose(point, 1, 1e-5)
    ridge = jax.value_and_grad(lambda u: -(u.sum() ** 2))
    assert not jax.jit(lambda start: krylov.finish(ridge, start, 1e-6))(np.zeros(2))[2]
