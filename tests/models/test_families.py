"""The families as distributions: densities, tails, means and draws against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxest as jx

KEY, DRAWS = jax.random.key(0), 20_000

# A family, SciPy's version, and some sets of parameters, which are broadcast in one call.
UNIVARIATE = [
    (jx.Normal, stats.norm, [(0, 1), (-3e6, 1e-3)]),
    (jx.LogNormal, lambda m, s: stats.lognorm(s, 0, np.exp(m)), [(0, 1), (-9, 3)]),
    (jx.Exponential, lambda rate: stats.expon(0, 1 / rate), [(1,), (1e-7,)]),
    (jx.Gamma, lambda a, rate: stats.gamma(a, 0, 1 / rate), [(1, 2), (0.1, 1e-5), (3e4, 7)]),
    (jx.InverseGamma, lambda a, s: stats.invgamma(a, 0, s), [(3, 2), (0.4, 1e5)]),
    (jx.Weibull, lambda k, s: stats.weibull_min(k, 0, s), [(1, 2), (0.3, 1e4), (20, 1)]),
    (jx.Beta, stats.beta, [(1, 1), (0.2, 0.7), (2, 5e4)]),
    (jx.StudentT, stats.t, [(4, 1, 2), (1.2, 0, 1e-4), (np.inf, 3, 1)]),
    (jx.Cauchy, stats.cauchy, [(0, 1), (5e3, 40)]),
    (jx.Logistic, stats.logistic, [(0, 1), (5e3, 40)]),
    (jx.Gumbel, stats.gumbel_r, [(0, 1), (5e3, 40)]),
    (
        jx.GEV, lambda m, s, xi: stats.genextreme(-xi, m, s),
        [(1, 2, 0), (1, 2, 0.005), (0, 1, 0.4), (9, 3, -0.3)],
    ),
    (jx.Uniform, lambda low, high: stats.uniform(low, high - low), [(0, 1), (-4, 9e3)]),
    (jx.Bernoulli, stats.bernoulli, [(0.5,), (0.02,)]),
    (jx.Binomial, stats.binom, [(7, 0.3), (40, 0.26), (900, 0.995), (300, 0.8), (4e9, 0.3)]),
    (jx.Poisson, stats.poisson, [(0.1,), (9.9,), (10,), (300,), (1e5,)]),
    (
        jx.NegativeBinomial, lambda m, d: stats.nbinom(1 / d, 1 / (1 + m * d)),
        [(3, 0.5), (200, 4), (20, 1e-3)],
    ),
    (jx.BetaBinomial, stats.betabinom, [(10, 2, 3), (60, 0.3, 0.2), (200, 40, 900)]),
]  # fmt: skip


def uniform_scores(peer, draws, discrete):
    """The draws' probability transform, which is spread over each step of a discrete family."""
    if not discrete:
        return peer.cdf(draws)
    shares = np.random.default_rng(0).random(len(draws))
    values, places = np.unique(draws, return_inverse=True)
    return peer.cdf(values)[places] - shares * peer.pmf(values)[places]


@pytest.mark.parametrize(
    ("family", "peer", "settings"), UNIVARIATE, ids=[case[0].__name__ for case in UNIVARIATE]
)
def test_agrees_with_scipy(family, peer, settings):
    parameters, peers = np.array(settings, float).T, [peer(*setting) for setting in settings]
    levels = [1e-3, 0.1, 0.5, 0.8, 0.999]
    x = np.array(
        [[*p.ppf(levels), *(np.array(p.support()) + np.array([-1.0, 1])), np.nan] for p in peers]
    ).T
    if family.discrete:
        x = np.vstack([x, x[2] + 0.5])

    @jax.jit
    def evaluate(parameters, x):
        model = family(*parameters)
        wide = family(*jnp.broadcast_to(parameters[:, None], (len(parameters), DRAWS, len(peers))))
        found = model.log_prob(x), model.log_cdf(x), model.log_sf(x), model.in_support(x)
        return *found, model.expected_value(), wide.sample(KEY)

    density, cdf, sf, supported, means, draws = map(np.asarray, evaluate(parameters, x))
    assert supported[:5].all() and not supported[7:].any()
    assert draws.shape == (DRAWS, len(peers)) and (draws.dtype.kind == "i") == family.discrete
    for k, p in enumerate(peers):
        with np.errstate(all="ignore"):
            true = np.log(p.pmf(x[:, k])) if family.discrete else p.logpdf(x[:, k])
            tails = np.log([p.cdf(x[:, k]), p.sf(x[:, k])])
        true[np.isinf(x[:, k])] = -np.inf
        np.testing.assert_allclose(density[:, k], true, 1e-9, 1e-9)
        np.testing.assert_allclose([cdf[:, k], sf[:, k]], tails, 1e-8, 1e-10)
        np.testing.assert_allclose(means[k], p.mean(), 1e-10)
        assert (
            stats.kstest(uniform_scores(p, draws[:, k], family.discrete), "uniform").pvalue > 1e-3
        )


def test_huge_poisson_counts_are_not_rounded():
    draws = np.asarray(jx.Poisson(np.full(DRAWS, 1e12)).sample(KEY))
    assert stats.kstest((draws - 1e12) / 1e6, "norm").pvalue > 1e-3
    assert 0.48 < np.mean(draws % 2) < 0.52


def test_densities_at_the_edge_of_the_support():
    shapes = np.array([0.5, 1, 2])
    edges = jax.jit(
        lambda: [
            jx.Gamma(shapes, 3).log_prob(0),
            jx.Weibull(shapes, 1 / 3).log_prob(0),
            jx.Beta(shapes, 3).log_prob(0),
            jx.Beta(3, shapes).log_prob(1),
            jx.Dirichlet(np.stack([shapes, [3, 3, 3]], 1)).log_prob([0, 1]),
        ]
    )()
    np.testing.assert_allclose(edges, np.tile([np.inf, np.log(3), -np.inf], (5, 1)))


def test_impossible_parameters_never_give_a_density():
    models = [
        jx.Bernoulli(1.1), jx.Bernoulli(-0.1), jx.Binomial(1, 1.1), jx.Poisson(-1),
        jx.NegativeBinomial(1, -0.01), jx.StudentT(-50, 0, 1), jx.Gamma(-2, 1), jx.Weibull(-1, 1),
        jx.Normal(0, -1), jx.Beta(-2, -3), jx.Uniform(2, 0), jx.BetaBinomial(1, -50, -60),
    ]  # fmt: skip
    found = jax.jit(lambda: [m.log_prob(np.array([0, 0.5, 1])) for m in models])()
    for model, values in zip(models, found, strict=True):
        assert not (np.asarray(values) > -np.inf).any(), model


def test_categorical():
    probs = np.array([[0.2, 0.5, 0.3], [0.0, 0.9, 0.1]])
    model, x = jx.Categorical(probs), np.array([-1, 0, 1, 1.5, 2, 3])[:, None]
    found = jax.jit(lambda: (model.log_prob(x), model.log_cdf(x), model.log_sf(x)))()
    draws = np.asarray(jx.Categorical(np.broadcast_to(probs, (DRAWS, 2, 3))).sample(KEY))
    for k, row in enumerate(probs):
        peer = stats.rv_discrete(values=(range(3), row))
        true = peer.pmf(x[:, 0]), peer.cdf(x[:, 0]), peer.sf(x[:, 0])
        np.testing.assert_allclose(np.exp(found)[..., k], true, atol=1e-15)
        np.testing.assert_allclose(model.expected_value()[k], peer.mean())
        assert stats.kstest(uniform_scores(peer, draws[:, k], True), "uniform").pvalue > 1e-3


def test_dirichlet():
    concentration = np.array([0.3, 2, 40])
    draws = np.asarray(jx.Dirichlet(np.tile(concentration, (DRAWS, 1))).sample(KEY))
    for k, part in enumerate(concentration):
        assert stats.kstest(draws[:, k], stats.beta(part, 42.3 - part).cdf).pvalue > 1e-3
    x = np.vstack([draws[:5], [0.2, 0.2, 0.2], [-0.1, 0.5, 0.6]])
    found = jax.jit(lambda: jx.Dirichlet(concentration).log_prob(x))()
    true = [*stats.dirichlet(concentration).logpdf(draws[:5].T), -np.inf, -np.inf]
    np.testing.assert_allclose(found, true)


def test_multivariate_normal_and_its_marginals():
    root = np.random.default_rng(0).normal(size=(5, 5))
    loc, cov = np.arange(5.0), root @ root.T
    draws = np.array(jx.MultivariateNormal(np.tile(loc, (DRAWS, 1)), cov).sample(KEY))
    distances = np.sum((draws - loc) * np.linalg.solve(cov, (draws - loc).T).T, 1)
    assert stats.kstest(distances, stats.chi2(5).cdf).pvalue > 1e-3
    model, x = jx.MultivariateNormal(loc, cov), draws[:3]
    np.testing.assert_allclose(model.log_prob(x), stats.multivariate_normal(loc, cov).logpdf(x))
    x[0, [1, 3]], x[1] = np.nan, np.nan
    marginal = stats.multivariate_normal(loc[::2], cov[::2, ::2]).logpdf(x[0, ::2])
    np.testing.assert_allclose(model.log_prob(x)[:2], [marginal, 0])


def test_rows_bring_their_own_trials():
    model, trials = jx.Binomial(p=0.4), np.array([3, 50])
    drawn = model.sample(KEY, {"trials": trials})
    true = stats.binom(trials, 0.4).logpmf(drawn["successes"])
    pair = drawn["successes"], trials
    for row in (drawn, pair, np.stack(pair, 1)):
        np.testing.assert_allclose(jax.jit(model.log_prob)(row), true)
        assert jax.tree.structure(model.sample(KEY, row)) == jax.tree.structure(row)
    np.testing.assert_allclose(model.expected_value({"trials": trials}), 0.4 * trials)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jx.Gamma(shape=2).log_prob(1.0), "needs a value for rate"),
        (lambda: jx.Normal().sample(KEY), "needs a value for loc and scale"),
        (lambda: jx.Binomial(p=0.5).sample(KEY), "number of trials"),
        (lambda: jx.mle(jx.Binomial(), [1, 2, 3]), "number of trials"),
        (lambda: jx.mle(jx.Binomial(5), ([1, 2], [3, 4])), "must not give trials"),
        (lambda: jx.mle(jx.Normal(), {"a": [1.0, 2], "b": [3.0, 4]}), "takes one column"),
        (lambda: jx.mle(jx.Normal(), ([1.0, 2], [3.0, 4])), "takes one column"),
        (lambda: jx.mle(jx.MultivariateNormal(), [1.0, 2, 3]), r"\(rows, variables\)"),
        (lambda: jx.Dirichlet([1, 2]).log_prob([0.2, 0.3, 0.5]), "a row has shape"),
        (lambda: jx.mle(jx.Categorical(), [1999, 2004]), "count from 0"),
    ],
)
def test_a_bad_request_names_its_cause(call, words):
    with pytest.raises((jx.DataError, jx.ModelError), match=words):
        call()
