"""The short cuts that large work takes give the answers of plain JAX and of small work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
from jax.scipy import special

import jaxest as jx
from jaxest._runtime import batch
from jaxest._runtime.kernels import call
from jaxest.core.data.intake import take_in
from jaxest.core.data.sampling import tabulated
from jaxest.core.gram import expand_loglik
from jaxest.estimate import evaluate, pilot

# Each has a, b and a vector. The last are NaN, or have no slope, in a part that does not count.
DENSITIES = [
    lambda m, r: m.a * jnp.log(r["t"]) - m.b * r["t"] - special.gammaln(m.a),
    lambda m, r: m.b * jnp.cos(r["t"] - m.a) - jnp.logaddexp(m.a, r["x"] @ m.beta),
    lambda m, r: -jnp.log1p(((r["t"] - jnp.sum(m.beta * r["x"])) / m.b) ** 2) * m.a,
    lambda m, r: (r["x"][:2] @ m.beta[:2]) * jnp.tanh(r["x"] @ m.beta**2) - (r["t"] / m.b) ** m.a,
    lambda m, r: jnp.where(m.a > m.b, m.a, m.b**2) * r["t"] ** m.a + (m.beta[0] * r["x"]).max(),
    lambda m, r: jnp.sqrt(jnp.floor(m.a / 99) * r["t"]) - (r["t"] * m.a - m.b) ** 4,
    lambda m, r: jnp.where(r["t"] > 1, jnp.sqrt((r["t"] - 1) * m.a), -m.b * r["t"]),
    lambda m, r: jnp.where(m.a > 0, m.b * r["t"] ** m.a, jnp.sqrt(-m.a) * r["t"]),
]


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(batch, "_QUICK_WORK", 0)
    monkeypatch.setattr(evaluate, "_LONG_PASS", 0)


@pytest.mark.parametrize(
    "seed", [pytest.param(2, marks=pytest.mark.quick), 0, 1, *range(3, len(DENSITIES))]
)
def test_derivatives_in_predictors_are_those_of_jax(seed):
    rng, density = np.random.default_rng(seed), DENSITIES[seed]
    width = 9 if seed in (2, 3) else 3 if seed < 5 else 1

    class Model(jx.Model):
        a: jax.Array = jx.param(jx.positive)
        b: jax.Array = jx.param(jx.positive)
        beta: jax.Array = jx.param(shape=width)
        log_prob = density

    rows = 20_000 if seed == 2 else 37
    data = {"t": rng.gamma(2, size=rows), "x": rng.normal(size=(rows, width))}
    weights, model = rng.integers(1, 4, rows), Model(a=1.0, b=1.0, beta=np.zeros(width))
    problem = take_in(model, data, weights=weights).batch.groups[0]
    point, basis = rng.normal(size=width + 2) / 2, rng.normal(size=(width + 2, width + 2))

    def plain(z):
        u = point + basis @ z
        at = Model(a=jnp.exp(u[0]), b=jnp.exp(u[1]), beta=u[2:])
        return weights @ jax.vmap(at.log_prob)(data)

    both = lambda z: (plain(z), jax.jacfwd(plain)(z), -jax.jacfwd(jax.jacfwd(plain))(z))
    found = call(expand_loglik, problem, point, basis, None)
    for ours, theirs in zip(found, jax.jit(both)(np.zeros(width + 2)), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, 0, 1e-12 * abs(theirs).max())


class Line(jx.Model):
    beta: jax.Array

    def log_prob(self, row):
        return -((row["y"] - row["x"] @ self.beta) ** 2) / 2


@pytest.mark.parametrize(("offset", "scale"), [(1e3, 1), (1e8, 1), (0, 1e-120), (0, 1e120)])
def test_offsets_and_scales_keep_their_digits(offset, scale, large):
    rng = np.random.default_rng(0)
    x, y = rng.integers(-9, 10, 64) * 1.0, rng.normal(size=64)
    data = {"x": np.column_stack([np.ones(64), (x + offset) * scale]), "y": y}
    fit = jx.mle(Line(beta=np.zeros(2)), data, restarts=1)
    np.testing.assert_allclose(fit.params["beta"][1] * scale, np.polyfit(x, y, 1)[0], 1e-6)
    np.testing.assert_allclose(fit.se["beta"][1] * scale, 1 / (8 * x.std()), 1e-8)


@pytest.mark.parametrize("rare", [False, True])
def test_many_rows_and_columns(rare, monkeypatch, large):
    """A column that the pilot's rows hardly show must not spoil the steps with its curvature."""
    monkeypatch.setattr("jaxest.core.problem._BLOCK_WORK", 1 << 12)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 16))
    x[:, 0] *= np.where(rare & (np.arange(len(x)) // 124 % 16 == 0), 0.05, 1)
    y = x.sum(1) + rng.normal(size=len(x))
    fit = jx.mle(Line(beta=np.zeros(16)), {"x": x, "y": y}, restarts=1)
    expected = sm.OLS(y, x).fit()
    np.testing.assert_allclose(fit.params["beta"], expected.params, 1e-9)
    np.testing.assert_allclose(fit.se["beta"], expected.bse / expected.scale**0.5, 1e-9)


def test_a_long_column_of_counts_is_tabulated():
    rng = np.random.default_rng(0)
    x, weights = rng.poisson(9, 40_000) + 3.0, rng.integers(0, 3, 40_000)
    fit = jx.mle(jx.Poisson(), x, weights=weights)
    assert tabulated(fit.problems.groups[0]).rows == 32
    rate = np.average(x, weights=weights)
    expected = rate, np.sqrt(rate / weights.sum()), weights @ scipy.stats.poisson.logpmf(x, rate)
    np.testing.assert_allclose([fit.params["rate"], fit.se["rate"], fit.loglik], expected, 1e-6)
    for odd in (0.5, np.nan, np.inf, 1e9):
        x[-1] = odd
        assert tabulated(take_in(jx.Poisson(), x).batch.groups[0]) is None


class Location(jx.Model):
    loc: jax.Array = jx.param()

    def log_prob(self, x):
        return -2 * jnp.log1p((x - self.loc) ** 2 / 3)


def test_a_pilot_changes_no_dataset_s_maximum(compile_whole, monkeypatch):
    compile_whole()
    x = 4 + np.random.default_rng(0).standard_t(3, (300, 256))
    x[1, :100] -= 12  # its start leads to the lower of two maxima, away from the others'
    x[2] += 30
    x[3, 0] = np.nan
    calls, is_unique = [], pilot._is_unique
    monkeypatch.setattr(pilot, "_is_unique", lambda *a: calls.append(is_unique(*a)) or calls[-1])
    with pytest.warns(jx.EstimationWarning, match="1 NOT_FINITE"):
        quick, own = (jx.mle(Location(loc=-8.0), x, batched=True, restarts=n) for n in (None, 1))
    assert calls == [True, False] and own.params["loc"][1] < 0
    np.testing.assert_array_equal(quick.status, own.status)
    np.testing.assert_allclose(quick.params["loc"], own.params["loc"], 0, 1e-7)
    np.testing.assert_allclose(quick.se["loc"], own.se["loc"], 1e-4)
