"""Stability: the verdict on known cases, and derivatives against closed forms."""

import pickle

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import statsmodels.api as sm
from cases import quietly
from inference_models import (
    Autoregression,
    UnknownTrials,
    counts,
    fit_counts,
    fit_normal,
    sample,
    series,
)
from numpy.testing import assert_allclose
from user_models import design

import jaxest as jx

X = sample()


@pytest.mark.parametrize(
    ("last", "k", "p"), [(27, 98.79183, 0.21864156), (28, 190.73259, 0.11429615)]
)
def test_a_binomial_with_unknown_trials_is_unstable(last, k, p):
    fit = jx.mle(UnknownTrials(k=60.0, p=0.3), np.array([16, 18, 22, 25, last]))
    assert fit.params == pytest.approx({"k": k, "p": p}, 1e-6)
    result = jx.stability(fit)
    assert result.stable is False
    assert "move k" in result.message


@pytest.mark.parametrize(
    "x", [X, X[:5], X[:3], X - X.mean(), 1e6 + X, np.array([16, 18, 22, 25, 27])]
)
@pytest.mark.quick
def test_a_normal_sample_is_stable(x):
    assert jx.stability(fit_normal(x)).stable is True


def test_derivatives_have_their_closed_forms():
    weights = np.arange(30) % 3
    result = pickle.loads(pickle.dumps(jx.stability(fit_normal(X, weights=weights))))
    error = X - np.average(X, weights=weights)
    variance, live = np.average(error**2, weights=weights), weights > 0
    assert_allclose(result.influence["mean"], live * error / 30, 1e-4, 1e-7)
    assert_allclose(result.influence["variance"], live * (error**2 - variance) / 30, 1e-4, 1e-7)
    assert_allclose(result.data_sensitivity["mean"], weights / 30, 1e-4, 1e-7)
    assert_allclose(result.data_sensitivity["variance"], 2 * weights * error / 30, 1e-4, 1e-7)
    assert_allclose(result.shift["mean"], 0.25, 0.02)


def test_influence_finds_an_outlier_and_predicts_its_removal():
    data = counts(200)
    data["y"][17] = 60
    result = jx.stability(fit_counts(data))
    assert result.influential_rows[0] == 17 == result.cooks_distance.argmax()
    without = sm.GLM(
        np.delete(data["y"], 17), design(np.delete(data["x"], 17)), sm.families.Poisson()
    )
    change = without.fit().params[0] - result.fit.params["b0"]
    assert_allclose(-result.influence["b0"][17], change, 0.1)
    assert result.data_sensitivity["b1"]["x"].shape == (200,)


def test_a_close_fit_is_nudged_by_its_noise_and_not_by_its_range():
    class Line(jx.Model):
        slope: jax.Array
        sd: jax.Array = jx.param(jx.positive)

        def log_prob(self, row):
            return jax.scipy.stats.norm.logpdf(row["y"], self.slope * row["x"], self.sd)

    x = np.arange(30.0)
    assert jx.stability(jx.mle(Line(slope=1.0, sd=1.0), {"x": x, "y": 1e3 * x + X})).stable


def test_counts_that_cannot_be_nudged_are_reweighted():
    result = jx.stability(jx.mle(jx.Poisson(), counts()["y"]))
    assert result.stable
    assert_allclose(
        result.shift["rate"], 0.25 * jx.robust(result.fit).se["rate"] / result.fit.se["rate"], 0.02
    )


def test_a_fit_with_no_finite_maximum_is_unstable():
    result = jx.stability(quietly(fit_normal, np.ones(5)))
    assert not result.stable
    assert "NO_FINITE_MAXIMUM" in result.summary()
    with pytest.raises(jx.DataError, match="derivative of a regular maximum"):
        _ = result.influence
    with pytest.raises(jx.DataError, match="NOT_CONVERGED"):
        jx.stability(quietly(fit_normal, X, max_iter=1))


def test_a_whole_data_model_has_sensitivities_but_no_influential_rows():
    x = series()
    result = jx.stability(jx.mle(Autoregression(phi=0.0), x))
    assert result.stable
    exact = jax.jit(jax.grad(lambda x: jnp.dot(x[1:], x[:-1]) / jnp.dot(x[:-1], x[:-1])))(x)
    assert_allclose(result.data_sensitivity["phi"], exact, 1e-5, 1e-9)
    with pytest.raises(jx.ModelError, match="independent rows"):
        _ = result.influential_rows


def test_a_ragged_batch_with_a_fixed_parameter():
    data = [X[:3], X, np.array([np.nan, 1.0])]
    result = jx.stability(quietly(fit_normal, data, fixed=["variance"], batched=True))
    assert result.stable.tolist() == [True, True, False]
    assert result.influential_rows[:, 0].tolist() == [
        *(abs(x - x.mean()).argmax() for x in data[:2]),
        -1,
    ]
    assert_allclose(result.influence[0]["mean"], (X[:3] - X[:3].mean()) / 3, 1e-5)
    assert len(result.to_frame()) == 6


def test_every_result_has_a_summary_a_frame_and_a_plot_that_keep_names_as_text():
    fit, name = fit_normal(X), r"$\<b>$"
    small = fit_normal(X, fixed=["mean"])
    named = {name: lambda m: m.mean**2}
    results = [
        jx.derive(fit, named),
        jx.profile(fit, {name: "mean"}),
        jx.contour(fit, {name: "mean", "variance": "variance"}),
        jx.bootstrap(fit, 0, 50, fn=named),
        jx.compare({name: small, "free": fit}),
        jx.stability(fit),
        jx.lr_test(small, fit, bootstrap=19),
        jx.predict(fit),
        fit,
    ]
    for number, result in enumerate(results):
        assert len(result.to_frame())
        assert (name in result.summary()) == (number < 5)
        assert "<b>" not in result._repr_html_()
        figure = jx.plot(result)
        figure.canvas.draw()
        plt.close(figure)
    with pytest.raises(TypeError, match="no plot of a Normal"):
        jx.plot(fit.model)
