"""Mixtures of any models: arguments, starts, labels, diagnoses and the choice of k."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import quietly
from scipy import optimize, stats

import jaxest as jx
from jaxest.estimate import pipeline

NORMALS = jx.Mixture(jx.Normal(), k=2)
TRUTH = jx.Mixture(jx.Normal([0.0, 5.0], [1.0, 0.7]), weights=[0.3, 0.7])


def draw(n=60, seed=0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(n) < 0.3, rng.normal(0, 1, n), rng.normal(5, 0.7, n))


def assert_scipy_stays(fit, density, point):
    """The likelihood is the one written here, and Nelder-Mead finds nothing higher nearby."""
    loss = lambda p: -np.log(density(*p)).sum()
    np.testing.assert_allclose(fit.loglik, -loss(point), 1e-10)
    assert loss(point) - optimize.minimize(loss, point, method="Nelder-Mead").fun < 1e-8


class Logistic(jx.Model):
    """A density with no start and no M-step, and one field that cannot be unset."""

    centre: jax.Array
    width: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        z = (x - self.centre) / self.width
        return -jnp.logaddexp(0, z) - jnp.logaddexp(0, -z) - jnp.log(self.width)


def test_ways_to_give_the_components():
    listed = jx.Mixture([jx.Normal(0.0, 1.0), jx.Normal(5.0, 0.7)], weights=[0.3, 0.7])
    assert jax.tree.structure(listed) == jax.tree.structure(TRUTH)
    np.testing.assert_array_equal(listed.loc, TRUTH.loc)
    assert TRUTH.components[1].scale == 0.7
    np.testing.assert_array_equal(jx.Mixture(jx.Normal([0, 1, 2], 2.0)).scale, [2, 2, 2])
    assert jx.Mixture(jx.MultivariateNormal(np.zeros(2), np.eye(2)), k=2).loc.shape == (2, 2)


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ((jx.Normal(),), {}, "number of components"),
        ((jx.Normal, 2), {}, r"Create one: Normal\(\)"),
        ((jx.Normal(), 0), {}, "k must be"),
        ((jx.Normal(), 2, [0.2, 0.3, 0.5]), {}, "k gives 2 and weights gives 3"),
        ((jx.Normal([0, 1, 2]), 2), {}, "loc has values for 3"),
        ((jx.Gamma(), 2), {"covariance": "tied"}, "shared="),
        ((jx.Normal(), 2), {"covariance": "round"}, "must be one of"),
        ((jx.Normal(), 2), {"shared": "sd"}, "parameters are loc and scale"),
        ((jx.HMM(jx.Normal(), 2), 2), {}, "needs log_prob"),
    ],
)
def test_bad_arguments_name_the_cause(args, options, words):
    with pytest.raises(ValueError, match=words):
        jx.Mixture(*args, **options)


@pytest.mark.quick
def test_density_tails_mean_and_draws():
    x = np.linspace(-2, 7, 7)
    parts = stats.norm(TRUTH.loc[:, None], TRUTH.scale[:, None])
    weights = np.asarray(TRUTH.weights)
    found = jax.jit(lambda m: (m.log_prob(x), m.log_cdf(x), m.log_sf(x), m.expected_value()))(TRUTH)
    for ours, theirs in zip(found, (parts.pdf, parts.cdf, parts.sf), strict=False):
        np.testing.assert_allclose(np.exp(ours), weights @ theirs(x), 1e-12)
    assert found[3] == pytest.approx(3.5)
    drawn = jx.simulate(TRUTH, 0, 4000)
    assert stats.kstest(drawn, lambda t: weights @ parts.cdf(t)).pvalue > 0.01


def test_new_data_are_checked():
    np.testing.assert_array_equal(TRUTH.labels([-1.0, 6.0, 4.0]), [0, 1, 1])
    with pytest.raises(jx.DataError, match="missing value"):
        TRUTH.labels([0.0, np.nan])
    with pytest.raises(jx.DataError, match=r"fit\.model"):
        NORMALS.responsibilities([0.0])


@pytest.mark.parametrize("k", [3, 7])
def test_canonical_sorts_and_aligns(k):
    rng = np.random.default_rng(k)
    loc, order = 1e-6 * np.arange(k), rng.permutation(k)
    make = lambda loc: jx.Mixture(jx.Normal(loc, 3e-7 * rng.uniform(1, 1.2, k)))
    both = jax.jit(lambda model, like: (model.canonical().loc, model.canonical(like).loc))
    shuffled = loc[rng.permutation(k)]
    ordered, aligned = both(make(shuffled), make(loc[order] + 1e-7))
    np.testing.assert_array_equal(ordered, loc)
    np.testing.assert_array_equal(aligned, loc[order])


def test_weights_count_rows_and_fits_pickle():
    x, counts = draw(40), np.tile([1, 2], 20)
    weighted, repeated = jx.em(NORMALS, x, weights=counts), jx.em(NORMALS, np.repeat(x, counts))
    np.testing.assert_allclose(weighted.flat_params, repeated.flat_params, 1e-6)
    np.testing.assert_allclose(weighted.flat_se, repeated.flat_se, 1e-5)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(repeated)).model.loc, repeated.model.loc
    )


def test_a_ragged_batch_matches_single_fits():
    datasets = [draw(n, seed=n) for n in (45, 52, 60)]
    fits = jx.em(NORMALS, datasets, batched=True)
    for fit, x in zip(fits, datasets, strict=True):
        np.testing.assert_allclose(fit.flat_params, jx.em(NORMALS, x).flat_params, 1e-5)


def test_bootstrap_replicates_keep_their_labels():
    fit = jx.em(NORMALS, draw())
    se = jx.bootstrap(fit, 0, replicates=100).se
    np.testing.assert_allclose(se["loc"], fit.se["loc"], 0.3)


def test_a_shared_scale_and_a_fixed_one():
    x = draw()
    density = lambda a, b, s, w: w * stats.norm.pdf(x, a, s) + (1 - w) * stats.norm.pdf(x, b, s)
    tied = jx.em(jx.Mixture(jx.Normal(), k=2, covariance="tied"), x)
    loc, scale, weights = tied.params.values()
    assert_scipy_stays(tied, density, [*loc, scale, weights[0]])
    held = jx.mle(jx.Mixture(jx.Normal(0.0, scale), k=2), x, fixed=["scale"])
    np.testing.assert_allclose(held.params["loc"], loc, 1e-6)
    np.testing.assert_array_equal(held.params["scale"], [scale, scale])


def test_a_user_model_needs_only_its_density():
    x = 300 + 40 * draw()
    fit = jx.em(jx.Mixture(Logistic(centre=0.0, width=1.0), k=2), x)
    pdf = lambda centre, width: stats.logistic.pdf(x, centre, width)
    density = lambda a, b, s, t, w: w * pdf(a, s) + (1 - w) * pdf(b, t)
    assert_scipy_stays(fit, density, fit.flat_params[:5])
    np.testing.assert_allclose(fit.params["centre"], [300, 500], atol=25)


def test_different_families_with_different_supports():
    rng = np.random.default_rng(0)
    x = np.append(rng.exponential(1, 60), rng.normal(-4, 1, 40))
    fit = jx.em(jx.Mixture([jx.Exponential(), jx.Normal()]), x)
    assert list(fit.params)[:2] == ["components.0.rate", "components.1.loc"]
    density = lambda r, m, s, w: (
        w * stats.expon.pdf(x, 0, 1 / r) + (1 - w) * stats.norm.pdf(x, m, s)
    )
    assert_scipy_stays(fit, density, fit.flat_params[:4])
    np.testing.assert_allclose(fit.params["weights"], [0.6, 0.4], atol=0.01)


def test_censored_components():
    rng = np.random.default_rng(0)
    life = rng.exponential(np.where(rng.random(250) < 0.5, 0.1, 3))
    time, seen = np.minimum(life, 4), life < 4
    model = jx.Mixture(jx.Censored(jx.Exponential()), k=2)
    fit = jx.em(model, jx.right_censored(time, observed=seen))
    part = lambda rate: rate**seen * np.exp(-rate * time)
    assert_scipy_stays(fit, lambda a, b, w: w * part(a) + (1 - w) * part(b), fit.flat_params[:3])
    np.testing.assert_allclose(np.sort(fit.params["rate"]), [1 / 3, 10], 0.3)


def test_an_empty_component():
    fit = quietly(
        jx.mle, jx.Mixture(jx.Normal([3.0, 1e4], 1.0)), draw(), fixed=["loc[1]", "scale[1]"]
    )
    assert fit.status == jx.Status.BOUNDARY
    assert "weights[1] = 0" in fit.message


@pytest.mark.quick
def test_choose_k_by_bic_and_by_bootstrap():
    choice = jx.choose_k(jx.Normal(), draw(), 2)
    assert choice.k == 2 and choice.bic[2] == choice.fit.bic < choice.bic[1]
    np.testing.assert_allclose(choice.fits[1].params["scale"], [draw().std()], 1e-7)
    assert "a larger one may be better" in choice.summary()
    assert quietly(jx.choose_k, NORMALS, draw(), [1, 2], bootstrap=19).tests[1].p_value <= 0.1
    single = np.random.default_rng(3).normal(size=60)
    tested = quietly(jx.choose_k, NORMALS, single, [1, 2], bootstrap=19)
    assert tested.k == 1 and tested.to_frame()["p_value"][0] > 0.1
    with pytest.raises(ValueError, match="no test can reject"):
        jx.choose_k(NORMALS, single, bootstrap=9)


class TestLargeFits:
    """Beyond a few hundred parameters, the EM map itself certifies a maximum."""

    rng = np.random.default_rng(0)
    centres = 1.5 * rng.normal(size=(2, 13))
    x = centres[np.arange(1000) % 2] + rng.normal(size=(1000, 13))

    @pytest.fixture(autouse=True)
    def _without_newton(self, monkeypatch):
        def refuse(*args, **options):
            raise LookupError("not certified")

        monkeypatch.setattr(pipeline.Run, "solve", refuse)

    def fit(self, loc):
        return jx.em(jx.Mixture(jx.MultivariateNormal(loc, np.eye(13)), k=2), self.x)

    def test_a_maximum_is_certified(self):
        fit = self.fit(self.centres)
        assert fit.status == jx.Status.MAXIMUM and fit.solution.factor is None
        parts = [self.x[j::2] for j in np.argsort(self.centres[:, 0])]
        np.testing.assert_allclose(fit.params["loc"], [p.mean(0) for p in parts], atol=0.01)
        np.testing.assert_allclose(fit.se["loc"], [p.std(0) / 500**0.5 for p in parts], 0.02)

    def test_a_saddle_is_not(self):
        with pytest.raises(LookupError, match="not certified"):
            self.fit(np.stack([self.x.mean(0), self.x.mean(0) + 1e-14]))

    def test_only_the_best_restarts_are_finished(self):
        fit = jx.em(jx.Mixture(jx.MultivariateNormal(), k=2), self.x)
        np.testing.assert_allclose(fit.loglik, self.fit(self.centres).loglik, 1e-11)
        assert fit.restarts.reached_best > 1
