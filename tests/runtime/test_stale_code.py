"""The code that runs is the code as it stands now, and a result never mixes two versions."""

import concurrent.futures
import importlib
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import close, model

import jaxest as jx

X = np.random.default_rng(1).normal(3.0, 1.0, 60)
HERE = sys.modules[__name__]
SHIFT, COLUMN = 0.0, "first"


def mean_curve(b, x):
    return b * x


@jax.jit
def jitted_shift(x):
    return x + SHIFT


def add_shift(total, _):
    return total + SHIFT / 2, None


@pytest.fixture
def edit(monkeypatch):
    return lambda name, value: monkeypatch.setattr(HERE, name, value)


class Shifted(jx.Model):
    mu: jax.Array = jx.param()

    def log_prob(self, x):
        return -((x + SHIFT - self.mu) ** 2) / 2

    def sample(self, key):
        return self.mu + jax.random.normal(key)


@pytest.mark.quick
def test_an_edited_helper_is_seen(edit):
    data = {"x": np.abs(X), "y": X**2}
    curve = model(lambda m, r: -((r["y"] - mean_curve(m.b, r["x"])) ** 2), b=jx.real)
    jx.mle(curve(), data)
    edit("mean_curve", lambda b, x: b * x**2)
    close(jx.mle(curve(), data).params["b"], 1.0)


@pytest.mark.quick
def test_a_changed_global_is_seen(edit):
    mean = model(lambda m, r: -((r[COLUMN] - m.mu) ** 2), mu=jx.real)
    jx.mle(mean(), {"first": X, "second": X + 10})
    edit("COLUMN", "second")
    for data in (X, np.tile(X, 20)):
        close(jx.mle(mean(), {"first": data, "second": data + 10}).params["mu"], X.mean() + 10)


@pytest.mark.parametrize(
    "shifted",
    [jitted_shift, lambda x: jax.lax.scan(add_shift, x, length=2)[0]],
    ids=["jit", "scan"],
)
def test_a_global_behind_a_cache_of_jax_is_seen(edit, shifted):
    mean = model(lambda m, x: -((shifted(x) - m.mu) ** 2), mu=jx.real)
    for shift in (0.0, 2.0):
        edit("SHIFT", shift)
        close(jx.mle(mean(), X).params["mu"], X.mean() + shift)
        close(jx.mle(mean(), np.stack([X, X]), batched=True).params["mu"], X.mean() + shift)


def test_an_array_changed_in_place_is_seen():
    offsets = np.zeros(2)
    mean = model(lambda m, x: -jnp.sum((x + offsets - m.mu) ** 2), mu=jx.real)
    jx.mle(mean(), X)
    offsets[0] = 4
    close(jx.mle(mean(), X).params["mu"], X.mean() + 2)


def test_a_method_replaced_as_autoreload_does(tmp_path, monkeypatch):
    source = (
        "import jax, jaxest as jx\n"
        "class Mean(jx.Model):\n"
        "    mu: jax.Array = jx.param()\n"
        "    def log_prob(self, x):\n"
        "        return -(x * {} - self.mu) ** 2\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name, factor in (("before", 1), ("after", 2)):
        (tmp_path / f"edited_{name}.py").write_text(source.format(factor))
    old, new = (importlib.import_module(f"edited_{name}").Mean for name in ("before", "after"))
    close(jx.mle(old(), X).params["mu"], X.mean())
    old.log_prob.__code__ = new.log_prob.__code__
    close(jx.mle(old(), X).params["mu"], 2 * X.mean())


def test_an_edited_derivative_rule_is_seen(edit):
    square = jax.custom_jvp(lambda x: x**2)
    square.defjvp(lambda x, t: (x[0] ** 2, 2 * x[0] * t[0] * (1 + SHIFT)))
    mean = model(lambda m, x: -square(x - m.mu) / 2, mu=jx.real)(mu=0.0)
    close(jx.check(mean, X).gradient, X.sum())
    edit("SHIFT", 1.0)
    close(jx.check(mean, X).gradient, 2 * X.sum())


def test_edited_starts_m_steps_and_samplers_are_seen(edit):
    class Hooked(Shifted):
        def log_prob(self, x):
            return -((x - self.mu) ** 2) / 2

        def start(self, data, key):
            return self.replace(mu=SHIFT + 0.5)

        def expected_stats(self, x):
            return {"x": x, "n": 1.0}

        def m_step(self, stats):
            return self.replace(mu=(SHIFT * self.mu + stats["x"] / stats["n"]) / (1 + SHIFT))

        def sample(self, key):
            return self.mu + SHIFT

    for shift in (0.0, 1.0):
        edit("SHIFT", shift)
        trace = jx.em(Hooked(), X).trace
        second = (shift * (shift + 0.5) + X.mean()) / (1 + shift)
        close(trace[:2], [-((X - mu) ** 2).sum() / 2 for mu in (shift + 0.5, second)])
        close(jx.simulate(Hooked(mu=1.0), 0, 3), 1 + shift)


def test_an_edited_prior_is_seen(edit):
    class Centred:
        def log_prob(self, mu):
            return -60 * (mu - SHIFT) ** 2 / 2

    prior, mean = {"mu": Centred()}, model(lambda m, x: -((x - m.mu) ** 2) / 2, mu=jx.real)
    for shift in (0.0, 2.0):
        edit("SHIFT", shift)
        close(jx.mle(mean(), X, prior=prior).params["mu"], (X.mean() + shift) / 2)
        close(jx.posterior(mean(), X, prior).mean["mu"], (X.mean() + shift) / 2, 1e-4)


def test_edited_quantities_are_seen(edit):
    fit, quantity = jx.mle(jx.Normal(), X), lambda m: m.loc + SHIFT
    for shift in (0.0, 2.0):
        edit("SHIFT", shift)
        close(jx.derive(fit, quantity).value, X.mean() + shift)
        close(
            jx.predict(fit, X[:2], lambda m, x: x + SHIFT * m.loc).value, X[:2] + shift * X.mean()
        )


def test_a_function_of_the_posterior_in_a_loop():
    posterior = jx.posterior(jx.Exponential(), np.abs(X), {"rate": jx.Gamma(2.0, 1.0)})
    a, b, t = 2 + len(X), 1 + np.abs(X).sum(), 0.0

    def survival(m):
        return jnp.exp(-m.rate * t)

    for t in (1.0, 2.0, 4.0):
        close(posterior.derive(survival).mean, (b / (b + t)) ** a, 2e-3)


def test_an_edited_loss_is_seen(edit):
    posterior = jx.posterior(jx.Exponential(), np.abs(X), {"rate": jx.Gamma(2.0, 1.0)})
    loss = lambda truth, estimate: (truth + SHIFT - estimate) ** 2
    for shift in (0.0, 0.01):
        edit("SHIFT", shift)
        close(posterior.estimate(loss, "rate"), 62 / (1 + np.abs(X).sum()) + shift, 1e-3)


def test_a_loss_is_called_in_the_documented_order():
    posterior = jx.posterior(jx.Exponential(), np.abs(X[:5]), {"rate": jx.Gamma(2.0, 1.0)})
    got = posterior.estimate(lambda a, b: jnp.maximum(0.9 * (a - b), 0.1 * (b - a)), "rate")
    close(got, stats.gamma.ppf(0.9, 7, scale=1 / (1 + np.abs(X[:5]).sum())), 5e-3)


def test_two_estimators_that_call_out_of_jax_stay_two():
    def outside(statistic):
        @jax.custom_jvp
        def call(x):
            result = jax.ShapeDtypeStruct((), x.dtype)
            return jax.pure_callback(statistic, result, x, vmap_method="sequential")

        call.defjvps(lambda tangent, result, x: tangent.mean())
        return lambda x: {"loc": call(x)}

    estimators = {"low": outside(np.min), "high": outside(np.max)}
    table = jx.study(jx.Normal(0.0, 1.0), n=20, replicates=50, estimators=estimators).to_frame()
    means = table[table.parameter == "loc"].set_index("estimator")["mean"]
    assert means["low"] < -1 < 1 < means["high"]


@pytest.mark.parametrize(
    "verb",
    [
        lambda fit: jx.profile(fit, "mu"),
        lambda fit: jx.bootstrap(fit, 0, 20),
        lambda fit: jx.robust(fit),
        lambda fit: jx.robust(pickle.loads(pickle.dumps(fit))),
    ],
    ids=["profile", "bootstrap", "robust", "pickled"],
)
def test_a_fit_refuses_to_go_on_with_other_code(edit, verb):
    fit = jx.mle(Shifted(), X)
    verb(fit)
    edit("SHIFT", 1.0)
    with pytest.raises(jx.ModelError, match="has changed"):
        verb(fit)
    close(fit.params["mu"], X.mean())


def test_a_study_refuses_to_replay_with_other_code(edit):
    study = jx.study(Shifted(mu=1.0), n=10, replicates=4)
    before = study.replay(2).params["mu"]
    edit("SHIFT", 1.0)
    close(study.dataset(2).mean(), before)
    with pytest.raises(jx.ModelError, match="the estimator mle"):
        study.replay(2)


def test_a_study_refuses_to_replay_an_edited_helper_that_jax_cannot_trace(edit):
    estimator = lambda x: {"loc": mean_curve(1.0, float(x.mean()))}
    study = jx.study(jx.Normal(0.0, 1.0), n=10, replicates=4, estimators=estimator)
    study.replay(0)
    edit("mean_curve", lambda b, x: b + x)
    with pytest.raises(jx.ModelError, match="has changed"):
        study.replay(0)


def test_workers_follow_the_settings_of_the_caller():
    run = lambda **more: jx.study(jx.Normal(0.0, 1.0), n=10, replicates=4, key=1, **more)
    with jax.threefry_partitionable(False), concurrent.futures.ThreadPoolExecutor(2) as pool:
        here, there = run(), run(executor=pool)
    close(there.table["mean"], here.table["mean"])
    close(there.replay(0).params["loc"], here.replicates()["estimate"][0])
    assert not np.allclose(run().table["mean"], here.table["mean"])


def test_a_random_draw_in_the_likelihood_is_refused():
    noisy = model(lambda m, x: -((x + np.random.normal() - m.mu) ** 2), mu=jx.real)
    with pytest.raises(jx.ModelError, match="random draws"):
        jx.mle(noisy(), X)
