"""Profile intervals and the bootstrap, against loops of iminuit over a numba likelihood.

Both sides start from the raw data, so each time includes the first fit.
"""

import jax
import jax.numpy as jnp
import numba
import numpy as np
from harness import Contender, Workload
from iminuit import Minuit

import jaxest as jx

ROWS = 200


class Lifetime(jx.Model):
    shape: jax.Array = jx.param(jx.positive)
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        z = row["log_time"] - jnp.log(self.scale)
        hazard = jnp.log(self.shape / self.scale) + (self.shape - 1) * z
        return row["event"] * hazard - jnp.exp(self.shape * z)


@numba.njit(fastmath=True)
def cost(shape, scale, log_time, event):
    total, log_scale, log_ratio = 0.0, np.log(scale), np.log(shape / scale)
    for i in range(len(event)):
        z = log_time[i] - log_scale
        total -= event[i] * (log_ratio + (shape - 1) * z) - np.exp(shape * z)
    return total


def lifetimes(shape):
    rng = np.random.default_rng(0)
    time, limit = 2 * rng.weibull(1.5, shape), rng.exponential(5, shape)
    return {"log_time": np.log(np.minimum(time, limit)), "event": 1.0 * (time < limit)}


def migrad(log_time, event, start=(1.0, 1.0), strategy=1):
    minuit = Minuit(lambda shape, scale: cost(shape, scale, log_time, event), *start)
    minuit.errordef, minuit.limits, minuit.strategy = Minuit.LIKELIHOOD, (1e-9, None), strategy
    return minuit.migrad()


def profiles(datasets=1000):
    data = lifetimes((datasets, ROWS))

    def ours():
        fits = jx.mle(Lifetime(shape=1.0, scale=1.0), data, batched=True)
        limits = jx.profile(fits).conf_int()
        return np.stack([limits["shape"], limits["scale"]], 1)

    def minos():
        limits = []
        for log_time, event in zip(data["log_time"], data["event"], strict=True):
            minuit = migrad(log_time, event).minos(cl=0.95)
            errors = [(error.lower, error.upper) for error in minuit.merrors.values()]
            limits.append(np.array(minuit.values)[:, None] + errors)
        return np.array(limits)

    return Workload(
        f"Profile intervals for both parameters of {datasets:,} censored Weibull fits, n = {ROWS}",
        {"jaxest": Contender(ours), "iminuit (MINOS) + numba": Contender(minos)},
        rtol=2e-3,  # MINOS stops within about a hundredth of a standard error
    )


def bootstrap(replicates=2000):
    data = lifetimes(ROWS)

    def ours():
        fit = jx.mle(Lifetime(shape=1.0, scale=1.0), data)
        return np.array(list(jx.bootstrap(fit, 0, replicates).conf_int().values()))

    def loop():
        # Warm starts and strategy 0, which skips the Hessian, are iminuit's fastest.
        rng, start = np.random.default_rng(0), tuple(migrad(*data.values()).values)
        estimates = [
            np.array(migrad(data["log_time"][rows], data["event"][rows], start, 0).values)
            for rows in rng.integers(ROWS, size=(replicates, ROWS))
        ]
        return np.quantile(estimates, [0.025, 0.975], axis=0).T

    return Workload(
        f"{replicates:,} bootstrap refits of a censored Weibull, n = {ROWS}",
        {"jaxest": Contender(ours), "iminuit + numba": Contender(loop)},
        rtol=2e-2,  # the resamples need not be the same
    )


WORKLOADS = {"profiles": profiles, "bootstrap": bootstrap}
