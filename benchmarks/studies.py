"""Studies of censored Weibull fits at n = 200, simulation included, beside the plain batch.

`python benchmarks/studies.py` runs one million replicates and prints the time and peak memory.
"""

import resource
import time

import jax
import jax.numpy as jnp
import numpy as np
from harness import Contender, Workload

import jaxest as jx


class Lifetime(jx.Model):
    shape: jax.Array = jx.param(jx.positive)
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        z = jnp.log(row["time"] / self.scale)
        hazard = jnp.log(self.shape / self.scale) + (self.shape - 1) * z
        return row["event"] * hazard - jnp.exp(self.shape * z)

    def sample(self, key, row=None):
        time = self.scale * jax.random.exponential(key) ** (1 / self.shape)
        return {"time": jnp.minimum(time, 3.0), "event": time < 3.0}


TRUTH, START = Lifetime(shape=1.5, scale=2.0), Lifetime(shape=1.0, scale=1.0)


def study(replicates):
    result = jx.study(TRUTH, n=200, replicates=replicates, model=START, progress=False)
    result.summary()
    return result


def estimates(replicates):
    outcome = study(replicates).cells[0].outcomes["mle"]
    return np.hstack([outcome.estimate, outcome.se])


def plain_batch(replicates):
    """A fit of the study's own datasets, drawn beforehand."""
    data = study(2).plan.datasets(0, 0, replicates)

    def run():
        fits = jx.mle(START, data, batched=True, progress=False)
        return np.hstack([fits.flat_params, fits.flat_se])

    return run


def weibull():
    # A GPU needs many more datasets to be busy.
    replicates = 20_000 if jax.default_backend() == "cpu" else 1_000_000
    return Workload(
        f"Study of {replicates:,} censored Weibull fits, n = 200",
        {
            "jx.study, simulation and measures included": Contender(lambda: estimates(replicates)),
            "jx.mle on datasets already drawn": Contender(plain_batch(replicates)),
        },
    )


WORKLOADS = {"weibull": weibull}


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


if __name__ == "__main__":
    first = seconds(lambda: study(2))
    total = seconds(lambda: study(1_000_000))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    batch = plain_batch(10_000)
    each = np.median([seconds(batch) for _ in range(21)]) / 10_000
    print(
        f"1,000,000 replicates: {total:.1f} s after {first:.1f} s of compiling, in {peak:.2f} GB. "
        f"That is {total / 1e6 / each:.2f} times the plain batch's {1e6 * each:.1f} µs per fit."
    )
