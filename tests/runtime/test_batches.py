"""Batches, and the verbs under JAX's transformations."""

import gc
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimate.test_em import CensoredExponential
from user_models import Gaussian, Lifetime, Logistic, assert_same_fit, lifetimes

import jaxest as jx
from jaxest._runtime import lanes

START, DATA = Lifetime(shape=1, scale=1), lifetimes((70, 40))


def member(index, rows=None):
    return {name: column[index, :rows] for name, column in DATA.items()}


def test_a_batch_equals_its_members_whatever_the_chunks(monkeypatch):
    fits = jx.mle(START, DATA, batched=True)
    assert fits.cov.shape == fits.checks.hessian.shape == (70, 2, 2)
    assert fits.conf_int()["shape"].shape == (70, 2)
    assert len(fits.to_frame()) == 140
    for index in (0, 33, -1):
        assert_same_fit(fits[index], jx.mle(START, member(index)))
    monkeypatch.setattr(lanes, "_MAX_CHUNK", 1)
    np.testing.assert_allclose(
        jx.mle(START, DATA, batched=True).model.shape, fits.model.shape, 1e-12
    )


@pytest.mark.quick
def test_ragged_weighted_and_bad_datasets():
    datasets = [member(0), member(1, 13), member(2, 0), member(3) | {"time": np.full(40, np.nan)}]
    weights = [np.arange(len(dataset["time"])) % 3 for dataset in datasets]
    with pytest.warns(jx.EstimationWarning, match="2 MAXIMUM, 2 NOT_FINITE") as caught:
        fits = jx.mle(START, datasets, weights=weights, batched=True)
    assert len(caught) == 1
    for index in (0, 1):
        assert_same_fit(fits[index], jx.mle(START, datasets[index], weights=weights[index]))
    assert "no rows" in fits.message[2]
    assert "NaN" in fits.message[3]
    assert np.isnan(fits.params["shape"][2:]).all()


def test_a_batch_of_models_on_one_dataset():
    models = [Lifetime(shape=shape, scale=1) for shape in (0.5, 1, 2)]
    fits = jx.mle(models, member(0), fixed=["shape"], batched=("model",))
    time, event, shape = member(0)["time"], member(0)["event"], np.array([0.5, 1, 2])
    scale = ((time ** shape[:, None]).sum(1) / event.sum()) ** (1 / shape)
    np.testing.assert_allclose(fits.params["scale"], scale)


def test_progress_and_interruption(capsys, monkeypatch, request):
    gc.disable()  # an interrupt that lands in JAX's callback for garbage collection is lost
    request.addfinalizer(gc.enable)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    jx.mle(START, DATA, batched=True, progress=True)
    assert "/70" in capsys.readouterr().err
    take, calls = lanes._take, []

    def interrupting(x, rows, room):
        calls.append(rows[0])
        if len(calls) == 12:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return take(x, rows, room)

    monkeypatch.setattr(lanes, "_MAX_CHUNK", 1)
    monkeypatch.setattr(lanes, "_take", interrupting)
    with pytest.raises(KeyboardInterrupt):
        jx.mle(START, lifetimes((64_000, 40)), batched=True)
    assert max(calls) < 32_000


def test_every_status_under_jit_and_vmap():
    x = np.stack([np.ones(6), np.arange(6.0)], 1)
    xs = np.stack([x, x, np.ones((6, 2)), x * np.nan])
    ys = np.array([[0, 1, 0, 1, 0, 1], [0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 1, 1], [0, 1] * 3]) * 1.0
    fit = lambda x, y: jx.mle(Logistic(beta=np.zeros(2)), {"x": x, "y": y})
    fits = jax.jit(jax.vmap(fit))(xs, ys)
    names = [jx.Status(code).name for code in fits.status]
    assert names == ["MAXIMUM", "NO_FINITE_MAXIMUM", "NOT_IDENTIFIED", "NOT_FINITE"]
    assert_same_fit(fits[0], fit(xs[0], ys[0]))
    assert "separation" in fits[1].message


def test_gradients_of_the_estimate_its_error_and_the_likelihood():
    def results(x):
        fit = jx.mle(Gaussian(mean=0, variance=1), x)
        return jnp.stack([fit.model.mean, fit.params["variance"], fit.se["mean"], fit.loglik])

    def exact(x):
        return jnp.stack([x.mean(), x.var(), x.std() / 7**0.5, -3.5 * jnp.log(x.var())])

    x = np.random.default_rng(0).normal(size=7)
    np.testing.assert_allclose(jax.jit(jax.jacrev(results))(x), jax.jacrev(exact)(x), atol=1e-7)


def test_batched_em_under_jit_and_grad():
    def total_rate(time):
        data = {"time": time, "seen": DATA["event"][:3]}
        return jx.em(CensoredExponential(rate=1), data, batched=True).params["rate"].sum()

    time = DATA["time"][:3]
    value, gradient = jax.jit(jax.value_and_grad(total_rate))(time)
    rates = DATA["event"][:3].sum(1) / time.sum(1)
    np.testing.assert_allclose(value, rates.sum())
    np.testing.assert_allclose(gradient[:, 0], -rates / time.sum(1))


def test_every_thread_follows_the_callers_precision():
    x = 1000 + np.random.default_rng(0).normal(size=(50, 40))
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            fits = jx.mle(jx.Normal(), x, batched=True)
    finally:
        jax.config.update("jax_enable_x64", True)
    np.testing.assert_allclose(fits.params["loc"], x.mean(1), 1e-12)
