"""jaxest beside the rest of JAX: its libraries, keys, meshes and settings."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, model

import jaxest as jx
from jaxest._runtime import kernels

X = np.random.default_rng(1).normal(3.0, 1.0, 60)
RATE = 0.0


class Decay(jx.Model):
    k: jax.Array = jx.param(jx.positive)

    def log_likelihood(self, d):
        term, save = diffrax.ODETerm(decay), diffrax.SaveAt(ts=d["t"])
        path = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 3, 0.05, 2.0, self.k, saveat=save)
        return -((d["y"] - path.ys) ** 2).sum() / 0.005


def decay(t, y, k):
    return -(k + RATE) * y


def test_an_ode_as_diffrax_writes_it(monkeypatch):
    t = np.linspace(0.2, 3, 12)
    data = {"t": t, "y": 2 * np.exp(-0.7 * t) + 0.05 * (X[:12] - 3)}
    error = lambda m, r: r["y"] - 2 * jnp.exp(-m.k * r["t"])
    want = jx.mle(model(lambda m, r: -(error(m, r) ** 2) / 0.005, k=jx.positive)(), data)
    for rate in (0.0, 0.2):
        monkeypatch.setitem(globals(), "RATE", rate)
        got = jx.mle(Decay(), data)
        close([got.params["k"] + rate, got.se["k"]], [want.params["k"], want.se["k"]], 1e-4)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg", "threefry2x32"])
def test_a_key_of_another_kind(impl):
    key = jax.random.key(0, impl=impl)
    fit = jx.mle(jx.Normal(), X, restarts=3, key=key)
    close(fit.params["loc"], X.mean())
    close(jx.simulate(fit, key, 4000).mean(), X.mean(), 0.03)
    close(jx.bootstrap(fit, key, 200).se["loc"], fit.se["loc"], 0.2)
    assert abs(jx.study(fit.model, n=60, replicates=200, key=key).table["bias"][0]) < 0.04


SETTINGS = {
    "mesh": lambda: jax.set_mesh(jax.make_mesh((1,), ("rows",))),
    "rank": lambda: jax.numpy_rank_promotion("raise"),
    "dtype": lambda: jax.numpy_dtype_promotion("strict"),
    "nans": lambda: jax.debug_nans(True),
    "no jit": jax.disable_jit,
    "rbg": lambda: jax.default_prng_impl("rbg"),
    "device": lambda: jax.default_device(jax.devices("cpu")[0]),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_every_verb_under_a_setting(setting):
    se = X.std() / np.sqrt(len(X))
    with SETTINGS[setting]():
        fit = jx.mle(jx.Normal(), X)
        fits = jx.mle(jx.Normal(), np.stack([X, X + 1]), batched=True)
        close(fits.params["loc"], X.mean() + np.arange(2))
        close([fit.se["loc"], jx.robust(fit).se["loc"]], se, 0.02)
        close(jx.derive(fit, lambda m: 2 * m.loc).se, 2 * se)
        close(jx.profile(fit, "loc").conf_int().mean(), X.mean())
        close(jx.bootstrap(fit, 0, 200).se["loc"], se, 0.2)
        close(jx.em(jx.Mixture(jx.Normal(), k=2), np.r_[X, X + 50]).params["loc"][0], X.mean())
        close(jx.posterior(jx.Exponential(), X, {"rate": jx.Gamma(2.0, 1.0)}).mean["rate"],
              62 / (1 + X.sum()))  # fmt: skip
        assert abs(jx.study(fit.model, n=60, replicates=200).table["bias"][0]) < 0.04
        assert "MAXIMUM" in fit.summary()


def test_single_precision_reaches_the_worker_threads():
    with jax.enable_x64(False):
        fits = jx.mle(jx.Normal(), X + np.arange(3000)[:, None] / 1000, batched=True)
    assert fits.loglik.dtype == np.float32
    close(fits.params["loc"], X.mean() + np.arange(3000) / 1000, 1e-3)
    close(jx.mle(jx.Normal(), X).params["loc"], X.mean(), 1e-12)


@pytest.mark.parametrize("method", ["quadrature", "nuts"])
def test_a_custom_vjp_in_a_prior(method):
    square = jax.custom_vjp(lambda x: x**2)
    square.defvjp(lambda x: (x**2, x), lambda x, g: (2 * x * g,))

    class Centred:
        def log_prob(self, mu):
            return -60 * square(mu) / 2

    mean, prior = model(lambda m, x: -((x - m.mu) ** 2) / 2, mu=jx.real)(), {"mu": Centred()}
    fit = jx.mle(mean, X, prior=prior)
    close([fit.params["mu"], fit.se["mu"]], [X.mean() / 2, 120**-0.5])
    close(jx.posterior(mean, X, prior, method=method, key=0).mean["mu"], X.mean() / 2, 0.01)


def test_an_unknown_compiler_option_stops_no_fit(monkeypatch):
    options = kernels._COMPILER_OPTIONS | {"xla_cpu_of_another_version": True}
    monkeypatch.setattr(kernels, "_COMPILER_OPTIONS", options)
    close(
        jx.mle(model(lambda m, x: -((x - m.mu) ** 2) * 1.25, mu=jx.real)(), X).params["mu"],
        X.mean(),
    )
