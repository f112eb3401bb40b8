"""A result of every kind, as users stored them. Neither the models nor the data may change.

Run under release 0.1 (commit 0bdfdf6) and pandas 2.2, whose pickles later versions open, this
script wrote `cases/release_0_1`: a pickle of each result, and in `said.json` what each said.
Under the first release with `jx.save` it wrote `cases/saved_v1`. Neither folder may be made anew.
"""

import gzip
import json
import pickle
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxest as jx

FOLDER = Path(__file__).parent / "cases" / "release_0_1"
FORMULA = "y ~ center(x) + bs(z, df=4) + g"
NEW = {"x": np.array([0.5, 2.0]), "z": np.array([0.3, 0.6]), "g": np.array(["c", "a"])}
SAVED = [
    "fit", "ragged", "own_options", "frame_formula", "frame_normal", "censored", "gaussians", "hmm",
    "profile", "bootstrap", "derived", "prediction", "stability", "comparison", "lr_test",
    "conjugate", "quadrature", "nuts", "study", "calibration",
]  # fmt: skip


class Lomax(jx.Model):
    shape: jax.Array = jx.param(jx.positive)
    scale: jax.Array = jx.param(jx.positive)
    shift: jax.Array = jx.const(default=0.0)
    column: str = "time"

    def log_prob(self, row):
        z = (row[self.column] - self.shift) / self.scale
        return jnp.log(self.shape / self.scale) - (self.shape + 1) * jnp.log1p(z)

    def sample(self, key, row=None):
        z = jnp.expm1(jax.random.exponential(key) / self.shape)
        return {self.column: self.shift + self.scale * z}


def mean_life(model):
    return model.scale * jnp.exp(jax.lax.lgamma(1 + 1 / model.shape))


def inverse_mean(x):
    return 1 / x.mean()


def waits():
    return {"time": 2 * np.random.default_rng(1).pareto(2.0, 40)}


def table():
    rng = np.random.default_rng(2)
    x, z, g = rng.normal(1, 1, 30), rng.uniform(size=30), np.tile(["b", "a", "c"], 10)
    y = x + np.sin(3 * z) + (g == "a") + rng.normal(0, 0.3, 30)
    return {
        "y": y,
        "x": x,
        "z": z,
        "g": g,
        "n": rng.poisson(np.exp(x / 2)),
        "site": np.arange(30) // 3,
    }


def results():
    """Each result by name. Only those with 'frame' in the name hold objects of pandas."""
    import pandas as pd

    rng, rows, found = np.random.default_rng(0), table(), {}
    times, many = 2 * rng.weibull(1.5, 30), 2 * rng.weibull(1.5, (3, 20))
    two = np.r_[rng.normal(0, 1, 25), rng.normal(6, 1, 15)]
    counts, gamma = rng.poisson(3, 20), jx.Gamma(2.0, 1.0)
    both = {"shape": gamma, "scale": gamma}

    fit = found["fit"] = jx.mle(jx.Weibull(), times)
    fits = found["batch"] = jx.mle(jx.Weibull(), many, batched=True)
    found["member"] = fits[1]
    found["ragged"] = jx.mle(jx.Weibull(), [times, times[:9], np.tile(times, 9)], batched=True)
    held = found["fixed"] = jx.mle(jx.Weibull(shape=1.0), times, fixed=["shape"])
    found["weighted"] = jx.mle(jx.Weibull(), times, weights=np.arange(30) % 3)
    found["prior"] = jx.mle(jx.Weibull(), times, prior={"shape": gamma})
    found["restarts"] = jx.mle(jx.Weibull(), times, restarts=3)
    found["boundary"] = jx.mle(jx.Uniform(), times)
    found["categorical"] = jx.mle(
        jx.Categorical(probs=[0.2, 0.3, 0.5]), counts % 3, fixed=["probs[0]"]
    )
    own = found["own"] = jx.mle(Lomax(), waits())
    found["own_batch"] = jx.mle(Lomax(), {"time": waits()["time"].reshape(2, 20)}, batched=True)
    found["own_options"] = jx.mle(
        Lomax(scale=2.0, shift=-0.1), waits(), fixed=["scale"], weights=1 + np.arange(40) % 2,
        prior={"shape": gamma}, restarts=2,
    )  # fmt: skip

    line = found["formula"] = jx.mle(jx.Regression(jx.Normal(), FORMULA), rows)
    found["formula_summary"] = jx.mle(jx.Regression(jx.Normal(), "y ~ I(x - np.mean(x))"), rows)
    found["formula_response"] = jx.mle(jx.Regression(jx.Normal(), "log(z) ~ C(g, contr.sum)"), rows)
    found["columns"] = jx.mle(jx.Regression(jx.Poisson(), rate=["x", "z"], response="n"), rows)
    frame = pd.DataFrame({name: rows[name] for name in "yxz"})
    found["frame_normal"] = jx.mle(jx.MultivariateNormal(), frame)
    frame["g"] = pd.Categorical(rows["g"], ["c", "b", "a", "unused"])
    found["frame_formula"] = jx.mle(jx.Regression(jx.Normal(), FORMULA), frame)
    found["robust"] = jx.robust(line, clusters="site")
    censored = jx.right_censored(np.minimum(times, 2.5), observed=times < 2.5)
    found["censored"] = jx.mle(jx.Censored(jx.Weibull()), censored)
    found["truncated"] = jx.mle(jx.Truncated(jx.Normal(), lower=0.0), times)
    found["zero_inflated"] = jx.mle(jx.ZeroInflated(jx.Poisson()), np.r_[counts, [0] * 9])
    mixture = found["mixture"] = jx.em(jx.Mixture(jx.Normal(), 2), two, restarts=2)
    points = np.c_[two, rng.normal(size=40)]
    found["gaussians"] = jx.em(jx.Mixture(jx.MultivariateNormal(), 2), points, restarts=1)
    found["hmm"] = jx.em(jx.HMM(jx.Normal(), 2), rng.permutation(two), restarts=1)

    found["profile"] = jx.profile(fit)
    found["profile_function"] = jx.profile(fit, mean_life)
    found["profile_lambda"] = jx.profile(fit, lambda m: m.scale * m.shape)
    found["own_profile"] = jx.profile(own, "shape")
    found["contour"] = jx.contour(fit, "shape", "scale", points=8)
    found["bootstrap"] = jx.bootstrap(fit, 0, 20)
    found["derived"] = jx.derive(fit, {"mean": mean_life})
    found["prediction"] = jx.predict(line, NEW)
    found["stability"] = jx.stability(fit)
    found["checks"] = fit.checks
    found["restart_table"] = found["restarts"].restarts
    found["lr_test"] = jx.lr_test(held, fit)
    found["wald_test"] = jx.wald_test(fit, "shape", 1.0)
    found["comparison"] = jx.compare({"free": fit, "held": held})
    found["choice"] = jx.choose_k(jx.Normal(), two, [1, 2], restarts=2)
    found["em_rate"] = jx.em_rate(mixture)
    found["audit"] = jx.audit(Lomax(shape=3.0, scale=2.0), waits())

    exact = found["conjugate"] = jx.posterior(jx.Poisson(), counts, {"rate": gamma})
    found["conjugate_batch"] = jx.posterior(
        jx.Poisson(), counts.reshape(4, 5), {"rate": gamma}, batched=True
    )
    for method in ("quadrature", "laplace", "nuts"):
        options = {"chains": 2, "draws": 100} if method == "nuts" else {}
        found[method] = jx.posterior(jx.Weibull(), times, both, method=method, **options)
    found["own_posterior"] = jx.posterior(
        Lomax(scale=2.0), waits(), {"shape": gamma}, fixed=["scale"]
    )
    found["posterior_function"] = found["nuts"].derive(mean_life)
    found["updated"] = jx.mle(jx.Weibull(), many[0], prior=found["laplace"].as_prior())
    other = jx.posterior(jx.Poisson(), counts, {"rate": jx.Gamma(1.0, 1.0)})
    found["bayes_factor"] = jx.bayes_factor(exact, other)
    found["empirical_bayes"] = jx.empirical_bayes(
        jx.Poisson(), rng.poisson(rng.gamma(2, 2, (8, 1)), (8, 4)), {"rate": gamma}
    )

    estimators = {"mle": jx.mle, "plain": inverse_mean}
    study = found["study"] = jx.study(
        jx.Exponential(2.0), n=8, replicates=10, estimators=estimators
    )
    found["study_table"] = study.compare()
    found["study_lambda"] = jx.study(
        jx.Exponential(2.0), n=8, replicates=10, targets={"mean": lambda m: 1 / m.rate}
    )
    found["calibration"] = jx.calibrate(fit, 0, replicates=10)
    return found


def said(result):
    """What a reader sees of a result, in plain values."""
    columns = result.to_frame().to_dict("list")
    return {"summary": result.summary(), "frame": {str(k): x for k, x in columns.items()}}


def write_saved():
    found = results()
    for name in SAVED:
        jx.save(found[name], FOLDER.with_name("saved_v1") / f"{name}.jaxest")


def write_pickles():
    found, words = results(), {}
    for name, result in found.items():
        (FOLDER / f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(result), mtime=0))
        words[name] = said(result)
        if name.startswith(("formula", "frame_formula")):
            words[name]["at new rows"] = said(jx.predict(result, NEW))
    lines = [f"{json.dumps(name)}: {json.dumps(x)}" for name, x in words.items()]
    (FOLDER / "said.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    import stored_results  # so that the pickles name this module, not __main__

    warnings.simplefilter("ignore", jx.EstimationWarning)
    stored_results.write_saved() if hasattr(jx, "save") else stored_results.write_pickles()
