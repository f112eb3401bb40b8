"""The verdict on seeded random problems, and on each way that a fit can fail."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
from cases import quietly
from jax.scipy import stats
from user_models import Gaussian, Lifetime, Logistic, assert_same_fit, lifetimes

import jaxest as jx

START = Lifetime(shape=1, scale=1)


def separated(x, y):
    """Exactly: can some direction move a row's margin up and none down? One program for all."""
    count, rows, _ = x.shape
    margins = scipy.sparse.block_diag([*map(scipy.sparse.coo_array, (2 * y - 1)[..., None] * x)])
    cost = -np.asarray(margins.sum(0)).ravel()
    found = scipy.optimize.linprog(cost, -margins, np.zeros(count * rows), bounds=(-1, 1))
    return (margins @ found.x).reshape(count, rows).sum(1) > 1e-7


def with_a_pure_group(count):
    """Datasets whose first three rows, marked by the last column, are all successes."""
    columns = 1.0, np.random.default_rng(0).normal(size=(count, 16)), np.arange(16) < 3
    y = np.tile([1.0, 1, 1, *[0, 1] * 6, 0], (count, 1))
    return {"x": np.stack(np.broadcast_arrays(*columns), -1), "y": y}


def test_separation_agrees_with_linear_programming():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 10, 3))
    x[::2] = np.round(x[::2])  # ties give quasi-separation, and now and then a singular design
    x[..., 0] = 1
    y = 1.0 * (rng.random(x.shape[:2]) < 1 / (1 + np.exp(-x @ [0.3, 1, -1])))
    fits = quietly(jx.mle, Logistic(beta=np.zeros(3)), {"x": x, "y": y}, batched=True)
    split = np.concatenate(
        [separated(*pair) for pair in zip(np.split(x, 50), np.split(y, 50), strict=True)]
    )
    regular = np.where(np.linalg.matrix_rank(x) < 3, jx.Status.NOT_IDENTIFIED, jx.Status.MAXIMUM)
    assert 0.2 < split.mean() < 0.8
    np.testing.assert_array_equal(
        fits.status, np.where(split, jx.Status.NO_FINITE_MAXIMUM, regular)
    )


@pytest.mark.parametrize("count", [100, 1000])
def test_a_slope_that_rounds_to_zero_is_no_peak(count):
    data = with_a_pure_group(400)
    weights = np.where(data["x"][..., 2] > 0, count, 1)
    fits = quietly(jx.mle, Logistic(beta=np.zeros(3)), data, weights=weights, batched=True)
    np.testing.assert_array_equal(fits.status, jx.Status.NO_FINITE_MAXIMUM)


def test_separation_in_float32_is_named():
    with jax.enable_x64(False):
        fits = quietly(jx.mle, Logistic(beta=np.zeros(3)), with_a_pure_group(400), batched=True)
    assert set(fits.status_counts()) <= {"NO_FINITE_MAXIMUM", "NOT_CONVERGED"}
    assert np.mean(fits.status == jx.Status.NO_FINITE_MAXIMUM) > 0.95


@pytest.mark.parametrize("seed", range(5))
def test_units_order_and_weights_do_not_matter(seed):
    rng, data = np.random.default_rng(seed), lifetimes(20, seed)
    fit = jx.mle(START, data)
    for unit in (1e-9, 1e9, 10 ** rng.uniform(-12, 12)):
        scaled = jx.mle(START, data | {"time": data["time"] * unit})
        for found, wanted in ((scaled.params, fit.params), (scaled.se, fit.se)):
            np.testing.assert_allclose(
                [found["shape"], found["scale"] / unit], list(wanted.values()), 2e-6
            )
    rows = lambda index: {name: column[index] for name, column in data.items()}
    assert_same_fit(jx.mle(START, rows(rng.permutation(20))), fit)
    counts = rng.integers(0, 4, 20)
    weighted, repeated = (
        jx.mle(START, data, weights=counts),
        jx.mle(START, rows(np.repeat(range(20), counts))),
    )
    assert_same_fit(weighted, repeated)
    np.testing.assert_allclose(weighted.bic, repeated.bic)


@pytest.mark.parametrize(
    ("offset", "unit"), [(1e9, 1), (1e9, 1e9), (0, 1e-9), (1, 1e-9), (-1e12, 1e3)]
)
def test_offsets_do_not_matter(offset, unit):
    x = offset + unit * np.random.default_rng(0).normal(size=30)
    fit = jx.mle(Gaussian(mean=1, variance=1), x)
    assert abs(fit.params["mean"] - x.mean()) < 1e-5 * unit
    np.testing.assert_allclose([fit.params["variance"], 30 * fit.se["mean"] ** 2], x.var(), 1e-5)


@pytest.mark.parametrize("value", [0, 3.7, 1e9])
@pytest.mark.quick
def test_constant_data_are_unbounded(value):
    with pytest.warns(jx.EstimationWarning, match="unbounded.*variance -> 0"):
        fit = jx.mle(Gaussian(mean=1, variance=1), np.full(30, value))
    assert fit.status == jx.Status.NO_FINITE_MAXIMUM


def test_an_error_near_the_spacing_of_floats_is_no_collapse():
    x = 1e9 + 2e-5 * np.random.default_rng(0).normal(size=2000)
    fit = jx.mle(Gaussian(mean=1, variance=1), x)
    np.testing.assert_allclose(fit.params["variance"], (x - 1e9).var(), 1e-4)


@pytest.mark.quick
def test_a_standard_deviation_of_zero_is_a_limit():
    class Excess(jx.Model):
        sd: jax.Array = jx.param(jx.positive)

        def log_prob(self, x):
            return stats.norm.logpdf(x, 0, jnp.sqrt(1 + self.sd**2))

    assert quietly(jx.mle, Excess(), [0.5, -0.7]).params["sd"] == 0


@pytest.mark.quick
def test_a_curved_ridge_is_never_a_maximum():
    class Product(jx.Model):
        a: jax.Array
        b: jax.Array
        sigma: jax.Array = jx.param(jx.positive)

        def log_prob(self, x):
            return stats.norm.logpdf(x, self.a * self.b, self.sigma)

    rng = np.random.default_rng(0)
    x, (a, b) = rng.normal(2, 1, (300, 30)), rng.normal(0, 2, (2, 300))
    a[:100], b[:100] = 0, 0  # a saddle with no gradient
    b[100:200] = x[100:200].mean(1) / a[100:200]  # on the ridge already
    fits = quietly(jx.mle, Product(a=a, b=b, sigma=x.std(1)), x, batched=("data", "model"))
    assert (fits.status == jx.Status.NOT_IDENTIFIED).all(), fits.status_counts()
    np.testing.assert_allclose(fits.params["a"] * fits.params["b"], x.mean(1), 1e-6)
    np.testing.assert_allclose(fits.se["sigma"], x.std(1) / np.sqrt(60), 1e-5)
    assert "a and b are not identified" in fits.message[0]


def test_both_edges_of_a_support():
    class Box(jx.Model):
        low: jax.Array = 0.0
        high: jax.Array = 1.0

        def log_prob(self, x):
            inside = (self.low <= x) & (x <= self.high)
            return jnp.where(inside, -jnp.log(self.high - self.low), -jnp.inf)

    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 3, (200, 25)) * 10 ** rng.uniform(-6, 6, (200, 1))
    fits = quietly(jx.mle, Box(), x, batched=True)
    assert (fits.status == jx.Status.BOUNDARY).all(), fits.status_counts()
    np.testing.assert_allclose(
        [fits.params["low"], fits.params["high"]], [x.min(1), x.max(1)], 1e-6
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_a_saddle_with_no_curvature_is_left(sign):
    fit = jx.mle(Cubic(), sign * np.array([7.0, 9]))
    np.testing.assert_allclose(fit.params["root"], 2 * sign)


class Cubic(jx.Model):
    root: jax.Array = 0.0

    def log_prob(self, x):
        return stats.norm.logpdf(x, self.root**3)


def test_a_scale_on_the_users_own_log_scale_collapses():
    class Unconstrained(jx.Model):
        mean: jax.Array = 0.0
        log_sd: jax.Array = 0.0

        def log_prob(self, x):
            return -self.log_sd - (x - self.mean) ** 2 * jnp.exp(-2 * self.log_sd) / 2

    with pytest.warns(jx.EstimationWarning, match="unbounded.*log_sd"):
        jx.mle(Unconstrained(), np.zeros(3))


@pytest.mark.quick
def test_a_kink_is_named():
    class Laplace(jx.Model):
        loc: jax.Array = 0.0

        def log_prob(self, x):
            return -jnp.abs(x - self.loc)

    with pytest.warns(jx.EstimationWarning, match="kink"):
        fit = jx.mle(Laplace(), [1.0, 2.5, 3.3, 7, 9])
    assert fit.status == jx.Status.NOT_CONVERGED
    np.testing.assert_allclose(fit.params["loc"], 3.3)
    assert "kink" in quietly(jx.mle, Laplace(), [1.0, 2.5, 3.3, 7]).message


def test_running_out_of_iterations():
    with pytest.warns(jx.EstimationWarning, match="Raise max_iter"):
        fit = jx.mle(START, lifetimes(20), max_iter=1)
    assert (fit.status, fit.converged, fit.iterations) == (jx.Status.NOT_CONVERGED, False, 1)
    assert np.isnan(fit.se["shape"])


@pytest.mark.quick
def test_nan_values_name_their_rows():
    with pytest.warns(jx.EstimationWarning, match=r"row 1 .*'time' is -2"):
        fit = jx.mle(START, {"time": [1, -2, 3], "event": [1, 1, 0]})
    assert fit.status == jx.Status.NOT_FINITE


def test_nan_derivatives_name_their_rows_and_parameters():
    class Looped(Gaussian):
        def log_prob(self, x):
            root = jax.lax.map(lambda s: jnp.sqrt(s * x), self.variance[None])[0]
            return -((root - 2) ** 2) - self.mean**2

    with pytest.warns(jx.EstimationWarning, match=r"derivatives in variance .* rows 0 and 2"):
        fit = jx.mle(Looped(mean=1, variance=1), [0, 1, 0, 2])
    assert fit.status == jx.Status.NOT_FINITE


def test_rounding_noise_near_a_limit_is_not_a_maximum():
    class Overdispersed(jx.Model):
        mean: jax.Array = jx.param(jx.positive)
        size: jax.Array = jx.param(jx.positive)

        def log_prob(self, y):
            r, m, gammaln = self.size, self.mean, jax.scipy.special.gammaln
            ways = gammaln(y + r) - gammaln(r) - gammaln(y + 1)  # cancels as r grows
            return ways + r * jnp.log(r / (r + m)) + y * jnp.log(m / (r + m))

    counts = np.random.default_rng(0).poisson(5, (300, 60))
    fits = quietly(jx.mle, Overdispersed(), counts, batched=True)
    # The maximum is finite exactly where the variance exceeds the mean.
    finite = counts.var(1) > counts.mean(1) + 1e-9
    expected = np.where(finite, jx.Status.MAXIMUM, jx.Status.BOUNDARY)
    np.testing.assert_array_equal(fits.status, expected)
    np.testing.assert_allclose(fits.params["mean"], counts.mean(1), 1e-5)


class SkewNormal(jx.Model):  # every dataset's likelihood is stationary at a slant of zero
    loc: jax.Array = 0.0
    scale: jax.Array = jx.param(jx.positive)
    slant: jax.Array = 0.5

    def log_prob(self, x):
        z = (x - self.loc) / self.scale
        return jnp.log(2 / self.scale) + stats.norm.logpdf(z) + stats.norm.logcdf(self.slant * z)


def test_a_point_of_inflection_is_passed():
    x = scipy.stats.skewnorm.rvs(-3, size=(20, 200), random_state=0)
    fits = jx.mle(SkewNormal(), x, batched=True)
    found = [scipy.stats.skewnorm.fit(one, -3)[0] for one in x]
    np.testing.assert_allclose(fits.params["slant"], found, 1e-3)


def test_a_low_peak_beside_a_point_of_inflection_is_found():
    x = np.random.default_rng(0).normal(size=(4000, 200))
    skew = np.abs(scipy.stats.skew(x, 1))
    x = x[(skew > 2e-3) & (skew < 1e-2)]
    fits = jx.mle(SkewNormal(slant=0.0), x, batched=True)
    normal = scipy.stats.norm.logpdf(x.T, x.mean(1), x.std(1)).sum(0)
    assert len(x) > 100 and (fits.status == jx.Status.MAXIMUM).all()
    assert (np.abs(fits.loglik - normal) > 1e-8).all()


@pytest.mark.parametrize("constraint", [jx.real, jx.positive])
def test_a_very_flat_peak_is_no_limit(constraint):
    class Flat(jx.Model):
        a: jax.Array = jx.param(constraint)
        b: jax.Array = 0.0

        def log_likelihood(self, data):
            order, centre, height = data
            return -height * ((self.a - centre) ** 2) ** (order / 2) - (self.b - 1) ** 2 / 2

    cases = np.array(list(itertools.product((4, 6, 8), (0.5, 3, 40), (1e-3, 1, 1e3))))
    fits = quietly(jx.mle, Flat(a=1.7), cases, batched=True)
    np.testing.assert_array_equal(fits.status, jx.Status.NOT_IDENTIFIED)
    np.testing.assert_allclose(fits.params["a"], cases[:, 1], atol=0.2)
    np.testing.assert_allclose(fits.se["b"], 1, 1e-6)


def test_a_slow_rise_to_a_limit_is_not_unbounded():
    class GeneralisedGamma(jx.Model):  # its scale goes to zero on the way to the lognormal
        scale: jax.Array = jx.param(jx.positive)
        shape: jax.Array = jx.param(jx.positive)
        power: jax.Array = jx.param(jx.positive)

        def log_prob(self, y):
            z = jnp.log(y / self.scale)
            height = jnp.log(self.power / y) - jax.scipy.special.gammaln(self.shape / self.power)
            return height + self.shape * z - jnp.exp(self.power * z)

    logs = np.random.default_rng(0).normal(size=(40, 100))
    logs = logs[scipy.stats.skew(logs, 1) > 0.1]
    fits = quietly(jx.mle, GeneralisedGamma(), np.exp(logs), batched=True)
    supremum = (scipy.stats.norm.logpdf(logs.T, logs.mean(1), logs.std(1)) - logs.T).sum(0)
    np.testing.assert_array_equal(fits.status, jx.Status.BOUNDARY)
    np.testing.assert_allclose(fits.loglik, supremum - 0.5, atol=0.5)


def test_a_frontier_with_the_wrong_skew_is_on_the_boundary():
    """Waldman (1982): the fit is then the normal one. The intercept gets there only slowly."""

    class Frontier(jx.Model):
        intercept: jax.Array = 0.0
        inefficiency: jax.Array = jx.param(jx.positive)
        noise: jax.Array = jx.param(jx.positive)

        def log_prob(self, y):
            scale, slant = jnp.hypot(self.inefficiency, self.noise), self.inefficiency / self.noise
            z = (y - self.intercept) / scale
            return jnp.log(2 / scale) + stats.norm.logpdf(z) + stats.norm.logcdf(-slant * z)

    y = np.random.default_rng(0).normal(size=(100, 300))
    y = y[scipy.stats.skew(y, 1) > 0.03]
    fits = quietly(jx.mle, Frontier(), y, batched=True)
    np.testing.assert_array_equal(fits.status, jx.Status.BOUNDARY)
    np.testing.assert_array_equal(fits.params["inefficiency"], 0)
    np.testing.assert_allclose(fits.params["intercept"], y.mean(1), atol=0.05)
    assert "Nor is there one for intercept" in fits.message[0]
