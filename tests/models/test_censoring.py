"""Censored, Truncated and ZeroInflated against SciPy, mpmath and closed forms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from cases import quietly
from numpy.testing import assert_allclose
from scipy import stats

import jaxest as jx

INF = np.inf


class Wait(jx.Model):
    """A user's exponential, with one tail and no care for its edges."""

    rate: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        return jnp.log(self.rate) - self.rate * x

    def log_sf(self, x):
        return -self.rate * x


@eqx.filter_jit
def terms(model, data):
    return jax.vmap(model.log_prob)(data)


def lifetimes(seed, shape=40):
    rng = np.random.default_rng(seed)
    time, limit = rng.exponential(2, shape), rng.uniform(1, 4, shape)
    return np.minimum(time, limit), time <= limit


def test_helpers_make_the_meaning_plain():
    time, seen = lifetimes(0)
    one, other = jx.right_censored(time, observed=seen), jx.right_censored(time, censored=~seen)
    assert_allclose(one["right_censored"], other["right_censored"])
    with pytest.raises(TypeError):
        jx.right_censored(time, seen)
    with pytest.raises(jx.DataError, match="exactly one"):
        jx.left_censored(time)
    with pytest.raises(jx.DataError, match="has 2, at row 1"):
        jx.right_censored([3, 4], observed=[1, 2])
    bounds = jx.interval_censored([np.nan, 1, np.nan], [2, None, np.nan])
    assert_allclose([bounds["lower"], bounds["upper"]], [[-INF, 1, np.nan], [2, INF, np.nan]])


def test_users_family_single_weighted_and_batched():
    model, (time, seen) = jx.Censored(Wait()), lifetimes(1, (3, 40))
    weights = np.random.default_rng(0).integers(0, 4, 40)
    fit = jx.mle(model, {"time": time[0], "event": seen[0]}, weights=weights)
    assert_allclose(fit.params["rate"], (weights @ seen[0]) / (weights @ time[0]), 1e-7)
    assert_allclose(fit.se["rate"], fit.params["rate"] / np.sqrt(weights @ seen[0]), 1e-6)
    fits = jx.mle(model, jx.right_censored(time, observed=seen), batched=True)
    assert_allclose(fits.params["rate"], seen.sum(1) / time.sum(1), 1e-7)
    parts = [(time[k, :n], seen[k, :n]) for k, n in enumerate([9, 40, 25])]
    fits = jx.mle(model, [jx.right_censored(t, observed=e) for t, e in parts], batched=True)
    assert_allclose(fits.params["rate"], [e.sum() / t.sum() for t, e in parts], 1e-7)


def test_bad_data_are_named():
    model = jx.Censored(jx.Exponential())
    with pytest.raises(jx.DataError, match=r"'event' is 2.*flags of 0 or 1"):
        jx.mle(model, {"time": [1.0, 2.0], "event": [1, 2]})
    with pytest.raises(jx.DataError, match="'time' is -2"):
        jx.mle(model, {"time": [1.0, -2.0], "event": [1, 0]})
    with pytest.raises(jx.DataError, match="cannot tell which rows"):
        jx.mle(model, np.ones(3))
    with pytest.raises(jx.ModelError, match="log_cdf"):
        jx.Censored(jx.Dirichlet())
    with pytest.raises(jx.ModelError, match="lower=1"):
        jx.Truncated(jx.Poisson(), lower=0)


def test_intervals_in_far_tails_and_narrow_ones():
    lower = np.array([-INF, -1, 60, -61, 40, -INF, 0.3, 1.0, 30.0, -INF])
    upper = np.array([-50, 2, 61, -60, INF, INF, 0.3, 1 + 1e-12, 30 + 1e-9, 9.0])
    data = jx.interval_censored(lower, upper)
    at = lambda t: terms(jx.Censored(jx.Normal(t[0], t[1])), data)
    with mpmath.workdps(900):
        exact = [
            float(mpmath.log(mpmath.npdf(a) if a == b else mpmath.ncdf(b) - mpmath.ncdf(a)))
            for a, b in zip(lower, upper, strict=True)
        ]
    assert_allclose(at(np.array([0.0, 1.0])), exact, 1e-10)
    assert np.isfinite(jax.jit(jax.hessian(lambda t: at(t).sum()))(np.array([0.0, 1.0]))).all()


def test_counts_include_the_limit_only_when_told():
    family, exact = jx.Poisson(3.0), stats.poisson(3.0)
    flagged = jx.right_censored([4, 4], censored=[True, False])
    assert_allclose(terms(jx.Censored(family), flagged), [exact.logsf(4), exact.logpmf(4)])
    assert_allclose(terms(jx.Censored(family, inclusive=True), flagged)[0], exact.logsf(3))
    found = terms(jx.Censored(family, left=1, right=5), np.array([0.0, 1, 3, 5, 8]))
    assert_allclose(np.exp(found), [*exact.cdf([1, 1]), exact.pmf(3), *exact.sf([4, 4])])
    found = terms(jx.Censored(family), jx.interval_censored([1, 2, 0], [3, 2, INF]))
    assert_allclose(np.exp(found), [exact.pmf([2, 3]).sum(), exact.pmf(2), exact.sf(0)])


def test_sampling_needs_limits():
    model = jx.Censored(jx.Exponential(0.5))
    with pytest.raises(jx.DataError, match="without censoring limits"):
        jx.simulate(model, 0, 5)
    with pytest.raises(jx.DataError, match="without inspection times"):
        jx.simulate(model, 0, design=jx.interval_censored([1.0], [2.0]))
    with pytest.raises(jx.DataError, match="column 'cap'"):
        jx.simulate(jx.Censored(jx.Normal(0, 1), left=0, right="cap"), 0, design={"x": [1.0]})
    limit = np.repeat([1.0, 3.0], 2000)
    drawn = jx.simulate(model, 0, design={"right_limit": limit})
    assert ((drawn["value"] == limit) == drawn["right_censored"]).all()
    assert_allclose(drawn["right_censored"].reshape(2, -1).mean(1), np.exp([-0.5, -1.5]), atol=0.03)
    drawn = jx.simulate(model, 1, design={"inspections": np.tile([1.0, 3.0], (4000, 1))})
    pairs, counts = np.unique(np.c_[drawn["lower"], drawn["upper"]], axis=0, return_counts=True)
    assert_allclose(pairs, [[-INF, 1], [1, 3], [3, INF]])
    assert stats.chisquare(counts, -4000 * np.diff(np.exp([0, -0.5, -1.5, -INF]))).pvalue > 1e-3
    assert_allclose(np.max(jx.simulate(jx.Censored(jx.Exponential(0.5), right=2), 0, 50)), 2)


@pytest.mark.quick
def test_em_takes_the_textbook_step_for_a_normal():
    lower, upper = np.array([-INF, 0.5, 1, 2, 12, 0]), np.array([0, 0.5, 1, INF, 13, 3])
    model, data = jx.Censored(jx.Normal(1.0, 2.0)), jx.interval_censored(lower, upper)
    summed = lambda: jax.tree.map(lambda s: s.sum(0), jax.vmap(model.expected_stats)(data))
    stepped = jax.jit(lambda: model.m_step(summed()))().family
    moments = np.array([
        (a, 0) if a == b else stats.truncnorm.stats((a - 1) / 2, (b - 1) / 2, 1, 2)
        for a, b in zip(lower, upper, strict=True)
    ])  # fmt: skip
    assert_allclose(stepped.loc, moments[:, 0].mean(), 1e-10)
    assert_allclose(stepped.scale**2, moments[:, 0].var() + moments[:, 1].mean(), 1e-10)


def test_em_for_a_censored_count_and_for_a_family_with_no_m_step():
    counts = np.minimum(np.random.default_rng(2).poisson(3, 40), 4)
    fit = jx.em(jx.Censored(jx.Poisson(), right=4), counts, accelerate=False)
    rate, top = fit.params["rate"], stats.poisson(fit.params["rate"])
    assert_allclose(rate, np.where(counts == 4, rate * top.sf(2) / top.sf(3), counts).mean(), 1e-5)
    assert (np.diff(fit.trace) > -1e-10).all()
    time, seen = lifetimes(3)
    fit = jx.em(jx.Censored(Wait()), jx.right_censored(time, observed=seen), accelerate=False)
    assert_allclose(fit.params["rate"], seen.sum() / time.sum(), 1e-5)


@pytest.mark.parametrize(("lower", "upper"), [(-1, 2), (40, None)])
def test_truncated_normal(lower, upper):
    model, exact = jx.Truncated(jx.Normal(0, 1), lower, upper), stats.truncnorm(lower, upper or INF)
    x = np.append(exact.ppf([0.01, 0.5, 0.99]), lower - 1)
    found = eqx.filter_jit(lambda m: (m.log_prob(x), m.log_cdf(x), m.log_sf(x)))(model)
    assert_allclose(found, [exact.logpdf(x), exact.logcdf(x), exact.logsf(x)], 1e-8, 1e-12)
    assert stats.kstest(jx.simulate(model, 0, 2000), exact.cdf).pvalue > 1e-3
    mean = lambda loc: jx.Truncated(jx.Normal(loc, 1), lower, upper).expected_value()
    assert_allclose(jax.jit(jax.value_and_grad(mean))(0.0), exact.stats(), 1e-6)


def test_poisson_without_its_zeros():
    truth = jx.Truncated(jx.Poisson(1.5), lower=1)
    counts = jx.simulate(truth, 0, 2000)
    assert counts.min() == 1
    assert_allclose(np.mean(counts == 1), 1.5 / np.expm1(1.5), atol=0.04)
    fit = jx.mle(jx.Truncated(jx.Poisson(), lower=1), counts)
    assert_allclose(fit.params["rate"] / -np.expm1(-fit.params["rate"]), counts.mean(), 1e-7)
    assert_allclose(eqx.filter_jit(jx.Truncated.expected_value)(fit.model), counts.mean(), 1e-7)
    with pytest.raises(jx.DataError, match="limits of truncation"):
        jx.mle(jx.Truncated(jx.Poisson(), lower=1), counts - 1)


@pytest.mark.quick
def test_zero_inflated_poisson():
    counts = jx.simulate(jx.ZeroInflated(jx.Poisson(2.0), 0.3), 0, 1000)
    fit = jx.em(jx.ZeroInflated(jx.Poisson()), counts)
    rate, zero = fit.params["rate"], fit.params["zero"]
    assert_allclose(zero + (1 - zero) * np.exp(-rate), np.mean(counts == 0), 1e-7)
    assert_allclose(fit.model.expected_value(), counts.mean(), 1e-7)
    assert abs(zero - 0.3) < 4 * fit.se["zero"]
    few = quietly(jx.mle, jx.ZeroInflated(jx.Poisson()), np.resize([0, 1, 1, 2, 2, 1], 1000))
    assert few.status == jx.Status.BOUNDARY and few.params["zero"] == 0


def test_zero_inflated_amounts_have_two_parts():
    amounts = np.array([0, 0, 1.5, 0.2, 0, 3.3, 0.5, 2.5])
    fit = jx.mle(jx.ZeroInflated(jx.Exponential()), amounts)
    assert_allclose([fit.params["zero"], fit.params["rate"]], [3 / 8, 5 / 8], 1e-7)
    with pytest.raises(jx.DataError, match="discrete = False"):
        jx.mle(jx.ZeroInflated(Wait()), amounts)


def test_three_wrappers_give_probabilities_that_sum_to_one():
    inflated = jx.ZeroInflated(jx.Poisson(2.5), 0.2)
    model = jx.Truncated(jx.Censored(inflated, right=4), upper=6)
    masses = 0.8 * stats.poisson.pmf(np.arange(7), 2.5) + 0.2 * np.eye(7)[0]
    expected = np.append(masses[:4], masses[4:].sum()) / masses.sum()
    assert_allclose(np.exp(terms(model, np.arange(5.0))), expected)


@pytest.mark.parametrize(
    ("mean", "size", "lower"), [(500.0, 0.4, 5), (2000.0, 0.3, 1), (1e9, 0.05, 2), (1e7, 1e4, 1)]
)
def test_the_mean_of_a_wide_truncated_count(mean, size, lower):
    family, below = stats.nbinom(size, size / (size + mean)), np.arange(lower)
    expected = (mean - below @ family.pmf(below)) / family.sf(lower - 1)
    found = jx.Truncated(jx.NegativeBinomial(mean, 1 / size), lower=lower).expected_value()
    np.testing.assert_allclose(found, expected, 1e-7)


@pytest.mark.parametrize("upper", [40, 2050, 2090, 5003, 99_999])
def test_the_mean_of_a_wide_count_between_two_limits_and_its_slope(upper):
    k = np.arange(3, upper + 1)
    p = stats.nbinom(0.5, 0.5 / 3000.5).pmf(k)
    expected = k @ p / p.sum()
    slope = (k - expected) ** 2 @ p / p.sum() / (3000 + 2 * 3000**2)
    mean = lambda m: jx.Truncated(jx.NegativeBinomial(m, 2.0), 3, upper).expected_value()
    np.testing.assert_allclose(jax.value_and_grad(mean)(3000.0), [expected, slope], 1e-8)
