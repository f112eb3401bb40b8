"""Time each public verb, first call and warm, single and batched: `python benchmarks/sweep.py`."""

import time
import warnings

import pandas as pd
import psutil
from engine import Lifetime, lifetimes

import jaxest as jx


class Drawn(Lifetime):
    def expected_value(self, row=None):
        return self.scale

    def sample(self, key, row=None):
        return {"time": jx.Weibull(self.shape, self.scale).sample(key), "event": 1.0}


def times(call):
    found = []
    while len(found) < 3 or sum(found[1:]) < 0.1:
        began = time.perf_counter()
        call()
        found.append(time.perf_counter() - began)
    return f"{found[0]:.1f} s", f"{1e3 * min(found[1:]):,.1f} ms"


def verbs(data, batched):
    model, made = Drawn(shape=1.0, scale=1.0), {}
    options = {"batched": batched}
    prior = {"shape": jx.Gamma(2.0, 1.0), "scale": jx.Gamma(2.0, 1.0)}
    mixture = jx.Mixture(jx.Normal(), k=2)
    mixed = data["time"] + 6 * data["event"]
    yield "mle", lambda: made.update(fit=jx.mle(model, data, progress=False, **options))
    fit = made["fit"]
    if not batched:
        frame = pd.DataFrame(data).assign(site="a")
        yield "mle, from a data frame", lambda: jx.mle(model, frame).se
    yield "summary", fit.summary
    yield "check", lambda: jx.check(model, data, **options).hessian
    yield "derive", lambda: jx.derive(fit, lambda m: m.scale / m.shape).se
    yield "robust", lambda: jx.robust(fit).se
    yield "profile", lambda: jx.profile(fit, "shape").conf_int()
    yield "wald_test", lambda: jx.wald_test(fit, "shape", 1.0).p_value
    yield "predict", lambda: jx.predict(fit, {"time": [1.0], "event": [1.0]}).se
    yield "stability", lambda: jx.stability(fit).stable
    yield "posterior", lambda: jx.posterior(model, data, prior, **options).mean
    yield (
        "em, two normals, default restarts",
        lambda: jx.em(mixture, mixed, progress=False, **options).se,
    )
    if not batched:
        yield "simulate", lambda: jx.simulate(fit.model, 0, len(mixed))
        yield "bootstrap, 1,000 replicates", lambda: jx.bootstrap(fit, 0, 1000).conf_int()
        yield "calibrate, 1,000 replicates", lambda: jx.calibrate(fit, 0, replicates=1000)


def main():
    warnings.simplefilter("ignore", jx.EstimationWarning)
    single = {name: times(call) for name, call in verbs(lifetimes(737), False)}
    batch = {name: times(call) for name, call in verbs(lifetimes(300, 91), True)}
    print("| Verb | One dataset: first call | warm | Batch: first call | warm |")
    print("|---|---|---|---|---|")
    for name, cells in single.items():
        print("| " + " | ".join([name, *cells, *batch.get(name, ("", ""))]) + " |")
    sizes = []
    for count in range(3000):
        jx.mle(Drawn(shape=1.0, scale=1.0), lifetimes(600 + count % 400)).summary()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    print(f"\nThe last 2,000 of 3,000 fits in a loop added {sizes[-1] - sizes[999]:.1f} MB.")


if __name__ == "__main__":
    main()
