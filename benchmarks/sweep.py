"""Time every public verb, first call and warm: `python benchmarks/sweep.py [verb ...]`.

A verb's name, or its beginning, runs only that. The fits that a verb starts from are not timed,
and kernels that an earlier row compiled stay compiled, as they would in a session.
"""

import argparse
import functools
import io
import tempfile
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import psutil

import jaxest as jx

# The number of datasets, of rows in each, and of replicates for a verb that refits.
SIZES = {"small": (None, 700, 1000), "large": (None, 200_000, 20), "batch": (300, 90, 20)}
SINGLE = ("small", "large")
SMALL = ("small",)  # for a verb that makes thousands of passes
FORMULA = "count ~ x + arm"
PRIOR = {"shape": jx.Gamma(2.0, 1.0), "base": jx.Normal(0.0, 3.0), "slope": jx.Normal(0.0, 3.0)}
VERBS = {}
compilations = []


class Lifetime(jx.Model):
    """A user's own Weibull regression."""

    shape: jax.Array = jx.param(jx.positive)
    base: jax.Array = jx.param()
    slope: jax.Array = jx.param()

    def scale(self, row):
        return jnp.exp(self.base + self.slope * row["x"])

    def log_prob(self, row):
        z = jnp.log(row["time"] / self.scale(row))
        return jnp.log(self.shape / row["time"]) + self.shape * z - jnp.exp(self.shape * z)

    def expected_value(self, row):
        return jx.Weibull(self.shape, self.scale(row)).expected_value()

    def sample(self, key, row):
        return {"time": jx.Weibull(self.shape, self.scale(row)).sample(key)}


class Contaminated(jx.Model):
    """A user's own latent class, whose EM steps jaxest derives."""

    share: jax.Array = jx.param(jx.unit_interval)
    shift: jax.Array = jx.param()

    def latent(self, row):
        return jx.Finite(2)

    def complete_log_prob(self, row, z):
        return jx.Bernoulli(self.share).log_prob(z) + jx.Normal(z * self.shift, 1.0).log_prob(row)


class Case:
    """The data of one size, and the fits that verbs start from, each made when first needed."""

    def __init__(self, count, rows, replicates):
        rng, shape = np.random.default_rng(0), (count, rows) if count else (rows,)
        x, arm = rng.normal(size=shape), rng.integers(3, size=shape)
        site = np.broadcast_to(np.arange(rows) // 10, shape)
        effect = 0.5 * rng.normal(size=shape)[..., np.arange(rows) // 10]
        linear = 1 + 0.3 * x + 0.2 * arm
        self.batched, self.replicates = bool(count), replicates
        self.times = {"x": x, "time": np.exp(0.5 + 0.3 * x) * rng.weibull(1.5, shape)}
        self.mixed = rng.normal(size=shape) + 4 * (arm == 0)
        self.counts = rng.poisson(np.exp(linear))
        self.table = {
            "x": x, "arm": np.array(["a", "b", "c"])[arm], "site": site, "count": self.counts,
            "y": linear + effect + rng.normal(size=shape),
            "visits": rng.poisson(np.exp(linear + effect)),
        }  # fmt: skip
        self.table = self.table if count else pd.DataFrame(self.table)
        parts = np.arange(x.size) // rows if count else np.arange(rows) % 10
        self.long = pd.DataFrame({k: v.ravel() for k, v in self.times.items()}).assign(part=parts)
        self.new = pd.DataFrame({"x": [0.0, 1.0], "arm": ["a", "c"], "site": [0, -1]})
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name) / "fit.jaxest"

    def run(self, verb, model, data, **options):
        return verb(model, data, batched=self.batched, **options)

    def mle(self, model, data, **options):
        return self.run(jx.mle, model, data, progress=False, **options)

    def regress(self, family, formula, **options):
        return self.mle(jx.Regression(family, formula), self.table, **options)

    def posterior(self, prior=PRIOR, **options):
        return self.run(jx.posterior, Lifetime(), self.times, prior=prior, **options)

    def em(self, model):
        return self.run(jx.em, model, self.mixed, progress=False)


def _made(name, make):
    made = functools.cached_property(make)
    made.__set_name__(Case, name)
    setattr(Case, name, made)


def verb(name, call, *needs, sizes=tuple(SIZES), keep=None):
    """Add a row. `needs` names what `call` starts from, and `keep` names its result for others."""
    VERBS[name] = call, needs, sizes
    if keep:
        _made(keep, call)


def drawn(result, kind=None):
    figure = jx.plot(result, kind)
    figure.savefig(io.BytesIO())
    plt.close(figure)


def studied(case):
    truth, design = Lifetime(shape=1.5, base=0.5, slope=0.3), {"x": case.times["x"]}
    return jx.study(truth, design=design, replicates=case.replicates, key=0, progress=False).table


def saved(case):
    jx.save(case.fit, case.path)
    return case.path


TIE = {"base": lambda m: 2 * m.slope}
WIDE = PRIOR | {"slope": jx.Normal(0.0, 9.0)}
verb("mle", lambda c: c.mle(Lifetime(), c.times), keep="fit")
verb("mle, by=", lambda c: jx.mle(Lifetime(), c.long, by="part", progress=False))
verb("mle, fixed=", lambda c: c.mle(Lifetime(), c.times, fixed={"slope": 0.3}), keep="null")
verb("mle, tied=", lambda c: c.mle(Lifetime(), c.times, tied=TIE))
verb("mle, formula", lambda c: c.regress(jx.Poisson(), FORMULA), keep="glm")
verb("mle, linear mixed", lambda c: c.regress(jx.Normal(), "y ~ x + arm + (1 | site)"), keep="lmm")
verb(
    "mle, Poisson mixed", lambda c: c.regress(jx.Poisson(), "visits ~ x + (1 | site)"), keep="glmm"
)
verb("em, two normals", lambda c: c.em(jx.Mixture(jx.Normal(), k=2)))
verb("em, latent variable", lambda c: c.em(Contaminated(share=0.5, shift=1.0)), keep="latent")
verb("em_rate", lambda c: jx.em_rate(c.latent), "latent")
verb("latent_mean", lambda c: jx.latent_mean(c.latent), "latent")
verb("choose_k", lambda c: jx.choose_k(jx.Normal(), c.mixed, k=[1, 2]), sizes=SINGLE)
verb("check", lambda c: c.run(jx.check, Lifetime(shape=1.0, base=0.0, slope=0.0), c.times).hessian)
verb("audit", lambda c: jx.audit(c.fit, key=0), "fit", sizes=SINGLE)
verb("summary", lambda c: c.fit.summary(), "fit")
verb("derive", lambda c: jx.derive(c.fit, lambda m: m.slope * m.shape).se, "fit")
verb("robust", lambda c: jx.robust(c.fit).se, "fit")
verb("robust, clusters", lambda c: jx.robust(c.glm, "site").se, "glm")
verb("predict", lambda c: jx.predict(c.fit, {"x": [0.0, 1.0]}).se, "fit")
verb("predict, own rows", lambda c: jx.predict(c.glm).se, "glm", sizes=SINGLE)
verb("predict, with effects", lambda c: jx.predict(c.lmm, c.new).se, "lmm", sizes=SINGLE)
verb("effects", lambda c: jx.effects(c.glmm).se, "glmm", sizes=SINGLE)
verb("marginal_effects", lambda c: jx.marginal_effects(c.glm, ["x", "arm"]).se, "glm")
verb("simulate", lambda c: jx.simulate(c.glm, 0, design=c.table), "glm", sizes=SINGLE)
verb("profile", lambda c: jx.profile(c.fit, "shape").conf_int(), "fit")
verb("contour", lambda c: jx.contour(c.fit, "shape", "slope"), "fit", sizes=SINGLE)
verb("bootstrap", lambda c: jx.bootstrap(c.fit, 0, c.replicates, progress=False), "fit")
verb(
    "bootstrap, parametric",
    lambda c: jx.bootstrap(c.fit, 0, c.replicates, parametric=True, progress=False),
    "fit",
    sizes=SINGLE,
)
verb("stability", lambda c: jx.stability(c.fit).stable, "fit")
verb("wald_test", lambda c: jx.wald_test(c.fit, "shape", 1.0).p_value, "fit")
verb("score_test", lambda c: jx.score_test(c.null).p_value, "null")
verb("lr_test", lambda c: jx.lr_test(c.null, c.fit).p_value, "null", "fit")
verb("compare", lambda c: jx.compare(c.null, c.fit), "null", "fit")
verb("table", lambda c: jx.table(c.null, c.fit).to_markdown(), "null", "fit")
verb("residuals", lambda c: jx.residuals(c.glm, key=0), "glm")
verb("residuals, simulated", lambda c: jx.residuals(c.fit, key=0), "fit", sizes=("small", "batch"))
verb("goodness_of_fit", lambda c: jx.goodness_of_fit(c.glm, 0, c.replicates), "glm", sizes=SINGLE)
verb("loo", lambda c: jx.loo(c.fit), "fit")
verb("posterior", lambda c: c.posterior(), keep="bayes")
verb(
    "posterior, conjugate",
    lambda c: c.run(jx.posterior, jx.Poisson(), c.counts, prior={"rate": jx.Gamma(2.0, 1.0)}).mean,
)
verb("posterior, NUTS", lambda c: c.posterior(method="nuts", key=0).mean, sizes=SMALL)
verb("loo, posterior", lambda c: jx.loo(c.bayes), "bayes", sizes=SMALL)
_made("wide", lambda c: c.posterior(WIDE))
verb("bayes_factor", lambda c: jx.bayes_factor(c.bayes, c.wide), "bayes", "wide", sizes=SINGLE)
verb(
    "empirical_bayes",
    lambda c: jx.empirical_bayes(jx.Poisson(), c.table["visits"], {"rate": jx.Gamma(2.0, 1.0)}),
    sizes=("batch",),
)
verb("study", studied, sizes=SINGLE)
verb(
    "calibrate",
    lambda c: jx.calibrate(c.fit, 0, replicates=c.replicates, progress=False),
    "fit",
    sizes=SINGLE,
)
verb("plot", lambda c: drawn(c.fit), "fit")
verb("plot, fit", lambda c: drawn(c.glm, "fit"), "glm", sizes=SINGLE)
verb("plot, qq", lambda c: drawn(c.glm, "qq"), "glm", sizes=SMALL)
verb("save", saved, "fit", keep="file")
verb("load", lambda c: jx.load(c.file, Lifetime()).se, "file")


def timed(call, clock):
    """The first call's time, and the least of those after it. A star marks one that compiled."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < 0.2 and len(times) < 10):
        began, compiled = clock(), len(compilations)
        call()
        times.append(clock() - began)
    star = "*" * (len(compilations) > compiled)
    return f"{times[0]:.2f} s", f"{1e3 * min(times[1:]):,.1f} ms{star}"


def growth():
    """The memory, in MB, that the last 2,000 of 3,000 small fits add."""
    times, sizes = Case(None, 1000, 0).times, []
    for count in range(3000):
        jx.mle(Lifetime(), {name: x[: 600 + count % 400] for name, x in times.items()}).summary()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes[-1] - sizes[999]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verbs", nargs="*", default=[""])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--cpu", action="store_true", help="count processor time, of all threads")
    parser.add_argument("--memory", action="store_true", help="only look for a leak in many fits")
    options = parser.parse_args()
    if unknown := [x for x in options.verbs if not any(name.startswith(x) for name in VERBS)]:
        parser.error(f"no verb begins with {unknown[0]!r}. They are: {'; '.join(VERBS)}")
    warnings.simplefilter("ignore", jx.EstimationWarning)
    if options.memory:
        print(f"The last 2,000 of 3,000 fits in a loop added {growth():.1f} MB.")
        return
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: "backend_compile" in event and compilations.append(event)
    )
    clock = time.process_time if options.cpu else time.perf_counter
    cases = {size: Case(*SIZES[size]) for size in options.sizes}
    print("| Verb |", *(f"{size.title()}: first call | warm |" for size in cases))
    print("|---" * (1 + 2 * len(cases)) + "|")
    for name, (call, needs, sizes) in VERBS.items():
        if not name.startswith(tuple(options.verbs)):
            continue
        cells = []
        for size, case in cases.items():
            for need in needs * (size in sizes):
                getattr(case, need)
            cells += timed(functools.partial(call, case), clock) if size in sizes else ("", "")
        print("| " + " | ".join([name, *cells]) + " |", flush=True)
    print(
        "\nSmall is 700 rows, large is 200,000, and the batch is 300 datasets of 90. A verb that "
        "refits takes 1,000 replicates of the small dataset and 20 of the others, but a plot takes "
        "its default. A star marks a warm call that compiled."
    )


if __name__ == "__main__":
    main()
