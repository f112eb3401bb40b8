"""A first sitting with a new model, beside one cold optimistix fit with its Hessian.

Each timing has a new process, which has imported its library and started JAX.
"""

import json
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import norm

ROWS, LONGER, PROCESSES = 300, 700, 3


def burr(a, b, c, row):
    z = a * jnp.log(row["y"] / c)
    return jnp.log(a * b / row["y"]) + z - (b + 1) * jnp.logaddexp(0, z)


def growth(a, b, c, row):
    return norm.logpdf(row["y"], a * (1 - jnp.exp(-b * row["x"])), c)


def counts(a, b, c, row):
    mean, y = a * row["x"] ** b, row["y"]
    ways = gammaln(y + c) - gammaln(c) - gammaln(y + 1)
    return ways + c * jnp.log(c / (c + mean)) + y * jnp.log(mean / (c + mean))


def makeham(a, b, c, row):
    hazard = a + b * jnp.exp(c * row["y"])
    return jnp.log(hazard) - a * row["y"] - b / c * jnp.expm1(c * row["y"])


# Each model has three positive parameters. Beside it is how to draw a response, given x.
MODELS = {
    "Burr": (burr, lambda r, x: 2 * r.pareto(2, len(x)) ** (1 / 3)),
    "Growth curve": (growth, lambda r, x: r.normal(3 * -np.expm1(-x / 2), 0.3)),
    "Negative binomial regression": (counts, lambda r, x: r.poisson(r.gamma(2, x**0.7))),
    "Gompertz-Makeham": (
        makeham,
        lambda r, x: np.minimum(r.exponential(3, len(x)), np.log1p(r.exponential(50, len(x))) / 2),
    ),
}


def dataset(name, rows):
    random = np.random.default_rng(rows)
    x = random.uniform(0.2, 8, rows)
    return {"x": x, "y": MODELS[name][1](random, x) * 1.0}


def stopwatch(steps):
    """The time of each step, and what the first one returns."""
    jax.block_until_ready(jax.jit(jnp.sin)(1.0))
    times, results = {}, []
    for label, step in steps.items():
        began = time.perf_counter()
        results.append(step(*results[:1]))
        times[label] = time.perf_counter() - began
    return times, results[0]


def by_jaxest(name):
    import jaxest as jx

    class Model(jx.Model):
        a: jax.Array = jx.param(jx.positive)
        b: jax.Array = jx.param(jx.positive)
        c: jax.Array = jx.param(jx.positive)

        def log_prob(self, row):
            return MODELS[name][0](self.a, self.b, self.c, row)

    data, longer = dataset(name, ROWS), dataset(name, LONGER)
    times, fit = stopwatch({
        "fit": lambda: jx.mle(Model(), data),
        "profile": lambda fit: jx.profile(fit, "a").conf_int(),
        "another length": lambda fit: jx.mle(Model(), longer),
        "fixed": lambda fit: jx.mle(fit.model, data, fixed=["b"]),
        "bootstrap": lambda fit: jx.bootstrap(fit, 0, 500).conf_int(),
    })  # fmt: skip
    return times, [*fit.flat_params, *fit.flat_se]


def by_optimistix(name):
    import optimistix

    jax.config.update("jax_enable_x64", True)
    loss = lambda logs, data: -jnp.sum(MODELS[name][0](*jnp.exp(logs), data))

    @jax.jit
    def fit(data):
        solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
        logs = optimistix.minimise(loss, solver, jnp.zeros(3), data, throw=False).value
        errors = jnp.sqrt(jnp.diag(jnp.linalg.inv(jax.hessian(loss)(logs, data))))
        return jnp.concatenate([jnp.exp(logs), jnp.exp(logs) * errors])

    data = dataset(name, ROWS)
    return stopwatch({"fit": lambda: np.asarray(fit(data)).tolist()})


def measured(tool, name):
    """The median time of each step over new processes, and the estimates with their errors."""
    command = [sys.executable, "-W", "ignore", __file__, tool, name]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(PROCESSES)]
    return {step: np.median([run[0][step] for run in runs]) for step in runs[0][0]}, runs[0][1]


def main():
    print(
        "| Model | optimistix | First fit | Ratio | Profile | Another length | `fixed` "
        "| 500 bootstraps | Sitting | Ratio |\n" + "|---" * 10 + "|"
    )
    for name in MODELS:
        (ours, answer), (theirs, peer) = measured("jaxest", name), measured("optimistix", name)
        np.testing.assert_allclose(answer, peer, 1e-3)
        (first, *rest), whole, unit = ours.values(), sum(ours.values()), theirs["fit"]
        seconds = lambda *times: [f"{x:.2f} s" for x in times]
        cells = [name, *seconds(unit, first), f"{first / unit:.2f}", *seconds(*rest, whole)]
        print("| " + " | ".join(cells) + f" | {whole / unit:.1f} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(globals()[f"by_{sys.argv[1]}"](sys.argv[2])))
    else:
        main()
