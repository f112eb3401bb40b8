"""What the search for the highest maximum finds, and what it costs where there is only one."""

import time
import warnings

import engine
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxest as jx

warnings.simplefilter("ignore", jx.EstimationWarning)
DATASETS = 20
UNITS = (1, 1), (1e-4, 1e3), (1e3, 1e-3)  # of x and y


def bump(x, at, width):
    return jnp.exp(-(((x - at) / width) ** 2) / 2)


def step(x, at, width):
    return jnp.tanh((x - at) / width)


# Each curve has real and then positive parameters, their true values, a design and a noise.
CURVES = {
    "Broken stick": (
        lambda r, p, x: r[0] + r[1] * x + r[2] * jnp.maximum(x - r[3], 0),
        [1, 0.2, 1.5, 6], [], (0, 10, 80), 0.7,
    ),
    "Peak on a slope": (
        lambda r, p, x: r[0] + r[1] * x + p[0] * bump(x, r[2], p[1]),
        [5, 0.02, 563], [3, 1.5], (500, 600, 200), 0.7,
    ),
    "Sine wave": (
        lambda r, p, x: r[0] + p[0] * jnp.sin(p[1] * x + r[1]), [2, 1], [1, 4.3], (0, 10, 60), 0.5,
    ),
    "Logistic curve in calendar years": (
        lambda r, p, x: r[0] + r[1] * jax.nn.sigmoid((x - r[2]) / p[0]),
        [10, -6, 1990], [3], (1950, 2020, 40), 0.5,
    ),
    # The search was not tuned on those below.
    "Lorentzian dip": (
        lambda r, p, x: r[0] - p[0] / (1 + ((x - r[1]) / p[1]) ** 2),
        [1, 2.87], [0.2, 0.004], (2.7, 3, 150), 0.03,
    ),
    "Two change points": (
        lambda r, p, x: r[0] + r[1] * step(x, r[2], p[0]) + r[3] * step(x, r[4], p[0]),
        [0, 1, 30, -0.7, 55], [2], (0, 100, 120), 0.4,
    ),
    "Diffraction pattern": (
        lambda r, p, x: p[0] * jnp.sinc((x - r[0]) / p[1]) ** 2 + r[1],
        [3, 1], [10, 1.2], (-20, 20, 150), 0.3,
    ),
}  # fmt: skip


def model_of(curve, reals, positives):
    class Curve(jx.Model):
        r: jax.Array = jx.param(shape=reals)
        p: jax.Array = jx.param(jx.positive, shape=positives + 1)

        def log_prob(self, row):
            return norm.logpdf(row["y"], curve(self.r, self.p, row["x"]), self.p[-1])

    return Curve


def fastest(*calls, repeats=7):
    """The least warm time of each call. They alternate, so that a slow spell hits all."""
    times = np.empty((repeats, len(calls)))
    for k in np.ndindex(times.shape):
        began = time.perf_counter()
        calls[k[1]]()
        times[k] = time.perf_counter() - began
    return times[1:].min(0)


def successes():
    print("| Model | One climb | The search | For each dataset |\n|---|---|---|---|")
    for name, (curve, reals, positives, (low, high, rows), noise) in CURVES.items():
        random, model = np.random.default_rng(7), model_of(curve, len(reals), len(positives))
        x = random.uniform(low, high, (DATASETS, rows))
        y = np.asarray(curve(reals, positives, x)) + noise * random.normal(size=x.shape)
        across, up = np.repeat(UNITS, DATASETS, 0).T[..., None]
        data = {"x": np.tile(x, (3, 1)) * across, "y": np.tile(y, (3, 1)) * up}
        fit = lambda model, data, **more: jx.mle(model, data, batched=True, progress=False, **more)
        told = fit(model(r=reals, p=[*positives, noise]), {"x": x, "y": y}, restarts=1)
        least = np.tile(told.loglik, 3) - rows * np.log(up[:, 0]) - 0.05
        found = [np.sum(fit(model(), data, restarts=k).loglik > least) for k in (1, None)]
        began = time.perf_counter()
        fit(model(), data)
        each = (time.perf_counter() - began) / len(least)
        print(f"| {name} | {found[0]} | {found[1]} | {1e3 * each:.0f} ms |", flush=True)


def costs():
    random = np.random.default_rng(0)
    x = random.normal(size=(500_000, 40))
    logit = {"x": x, "y": 1.0 * (random.logistic(size=len(x)) < x @ random.normal(0, 0.3, 40))}
    shape = 1000, 1000
    mixed = np.where(random.random(shape) < 0.5, random.beta(1, 5, shape), random.beta(3, 1, shape))
    start = engine.BetaMixture(pi=0.4, a=2.5, b=3.5)
    lifetime, logistic = engine.Lifetime(), engine.Logistic(beta=np.zeros(40))
    cases = {
        "10,000 censored Weibull fits": (jx.mle, lifetime, engine.lifetimes(10_000, 200), True),
        "300 of them, of 7,000 rows": (jx.mle, lifetime, engine.lifetimes(300, 7000), True),
        "One of ten million rows": (jx.mle, lifetime, engine.lifetimes(10**7), False),
        "Logistic regression, 500,000 x 40": (jx.mle, logistic, logit, False),
        "1,000 Beta mixtures by EM": (jx.em, start, mixed, True),
        "Student's t, a million rows": (jx.mle, jx.StudentT(), random.standard_t(4, 10**6), False),
        "2,000 GEV fits of 200 rows": (jx.mle, jx.GEV(), random.gumbel(size=(2000, 200)), True),
        "One censored Weibull fit of 200 rows": (jx.mle, lifetime, engine.lifetimes(200), False),
        "One GEV fit of 200 rows": (jx.mle, jx.GEV(), random.gumbel(size=200), False),
    }  # fmt: skip
    print("| Work | `restarts=1` | Default | Cost |\n|---|---|---|---|")
    for name, (verb, model, data, batched) in cases.items():
        call = lambda k: lambda: verb(model, data, batched=batched, restarts=k, progress=False)  # noqa: B023
        plain, searched = fastest(call(1), call(None))
        cells = f"{1e3 * plain:.0f} ms | {1e3 * searched:.0f} ms | {searched / plain - 1:.0%}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    costs()
    print()
    successes()
