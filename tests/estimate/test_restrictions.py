"""Parameters that are fixed at values, or tied to others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxest as jx
from jaxest.core.data.intake import take_in

X = np.random.default_rng(0).normal(4, 2, 30)
HALF = {"scale": lambda m: m.loc / 2}


@pytest.fixture(scope="module")
def tied():
    return jx.mle(jx.Normal(), X, tied=HALF)


def known_variation(x):
    """The mean of a normal whose scale is half of it, and its observed information."""
    loc = -2 * x.mean() + 2 * np.sqrt(x.mean() ** 2 + np.mean(x**2))
    return loc, len(x) * (-1 / loc**2 + 12 * np.mean(x**2) / loc**4 - 8 * x.mean() / loc**3)


@pytest.mark.quick
def test_a_tied_parameter_follows_the_others_and_costs_nothing(tied):
    loc, information = known_variation(X)
    assert_allclose(tied.flat_params, [loc, loc / 2], 1e-7)
    assert_allclose(tied.flat_se, np.array([1, 0.5]) / np.sqrt(information), 1e-6)
    assert (tied.degrees_of_freedom, tied.names) == (1, ("loc",))
    assert_allclose(jx.derive(tied, lambda m: m.loc + m.scale).se, 1.5 * tied.se["loc"])
    assert "fixed" not in tied.summary()


def test_a_tie_holds_in_a_posterior():
    found = jx.posterior(jx.Normal(), X, {"loc": jx.Flat()}, tied=HALF)
    grid = np.linspace(2, 12, 4001)
    density = np.exp(stats.norm.logpdf(X[:, None], grid, grid / 2).sum(0))
    assert_allclose(found.mean["scale"], np.average(grid / 2, weights=density), 1e-5)


def test_a_tied_fit_is_saved_and_needs_its_function_to_go_on(tied, tmp_path):
    jx.save(tied, tmp_path / "fit")
    assert jx.load(tmp_path / "fit").summary() == tied.summary()
    with pytest.raises(jx.ModelError, match="needs the code"):
        jx.profile(jx.load(tmp_path / "fit"), "scale")
    again = jx.load(tmp_path / "fit", [jx.Normal(), HALF["scale"]])
    assert_allclose(jx.derive(again, lambda m: m.scale).se, tied.se["scale"])


def test_reml_takes_no_ties():
    model = jx.Regression(jx.Normal(), "y ~ 1 + (1 | g)")
    with pytest.raises(jx.ModelError, match="Leave reml out"):
        jx.mle(model, {"y": X, "g": np.arange(len(X)) % 5}, tied=HALF, reml=True)


def test_a_tie_is_traced_as_it_stands():
    share = 2.0
    form = lambda: (
        take_in(jx.Normal(), X, tied={"scale": lambda m: m.loc / share}).batch.groups[0].form
    )
    first = form()
    assert form() is first
    share = 3.0
    assert form() is not first
    with pytest.raises(jx.ModelError, match="has changed"):
        first.checked_fingerprints()


class Pair(jx.Model):
    """Two exponential times. Its M-step knows nothing of ties."""

    rates: jax.Array = jx.param(jx.positive, shape=2)
    ratio: jax.Array = jx.const()

    def log_prob(self, row):
        return jnp.sum(jnp.log(self.rates) - self.rates * row)

    def expected_stats(self, row):
        return 1.0, row

    def m_step(self, stats):
        return self.replace(rates=stats[0] / stats[1])


def test_em_ties_an_element_in_a_batch_of_a_users_model():
    times = np.random.default_rng(1).exponential(size=(2, 20, 2))
    tie = {"rates[1]": lambda m: m.ratio * m.rates[0]}
    fits = jx.em(Pair(ratio=3.0), times, tied=tie, batched=True)
    rates = np.outer(2 / (times @ [1, 3]).mean(1), [1, 3])
    assert_allclose(fits.params["rates"], rates, 1e-6)
    assert_allclose(fits.se["rates"], rates / np.sqrt(40), 1e-5)


def test_a_value_is_fixed_in_coefficients_that_are_unset():
    z = np.linspace(0, 1, len(X))
    model = jx.Regression(jx.Normal(), "y ~ z")
    fit = jx.mle(model, {"y": X, "z": z}, fixed={"loc[z]": 2, "scale": 1.5})
    assert_allclose(fit.params["loc"], [np.mean(X - 2 * z), 2])
    assert_allclose(fit.se["loc"], [1.5 / np.sqrt(len(X)), 0])
    assert fit.to_frame()["p"].isna().tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("model", "data", "fixed", "values"),
    [
        (jx.Gamma(shape=5.0, rate=1.0), X**2, {"shape": 2}, [2, 1]),
        (jx.Categorical([0.2, 0.2, 0.6]), np.arange(3), {"probs[0]": 0.6}, [0.6, 0.1, 0.3]),
        (jx.MultivariateNormal([0, 0], np.eye(2)), X.reshape(-1, 2), {"cov[0, 1]": 0.5},
         [0, 0, 1, 0.5, 0.5, 1]),
    ],
)  # fmt: skip
def test_other_elements_make_room_for_a_fixed_value(model, data, fixed, values):
    assert_allclose(take_in(model, data, fixed=fixed).batch.groups[0].values, values, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fixed": {"scale": None}}, "needs a number for scale"),
        ({"fixed": {"scale": [1, 2]}}, r"shape \(2,\)"),
        ({"fixed": HALF}, "write tied="),
        ({"fixed": ["scale"]}, "needs a value"),
        ({"tied": {"scale": 2.0}}, "go in fixed="),
        ({"tied": {"sd": abs}}, "no parameter 'sd'"),
        ({"tied": HALF, "fixed": {"scale": 1}}, "cannot also be fixed"),
        ({"tied": HALF, "prior": {"scale": jx.Gamma(2, 1)}}, "takes no prior"),
        ({"tied": {"scale": lambda m: jnp.ones(2)}}, r"must return numbers of shape \(\)"),
    ],
)
def test_a_restriction_that_cannot_hold_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        jx.mle(jx.Normal(), X, **options)
