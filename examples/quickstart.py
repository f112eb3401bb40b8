"""Quickstart.

This fits a censored survival model by maximum likelihood and a mixture by EM, and then makes
10,000 fits in one call. It needs no extra packages, and draws its picture if matplotlib is there.
"""

import time
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np

import jaxest as jx


class Lifetime(jx.Model):
    """Weibull lifetimes, some of them right-censored."""

    shape: jax.Array = jx.param(jx.positive)
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        z = jnp.log(row["time"] / self.scale)
        hazard = jnp.log(self.shape / self.scale) + (self.shape - 1) * z
        return row["event"] * hazard - jnp.exp(self.shape * z)


# Weeks of remission for 21 leukaemia patients on 6-MP (Freireich et al. 1963; Gehan 1965).
remission = {
    "time": [6, 6, 6, 6, 7, 9, 10, 10, 11, 13, 16, 17, 19, 20, 22, 23, 25, 32, 32, 34, 35],
    "event": [1, 1, 1, 0, 1, 0, 1, 0, 0, 1, 1, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0],
}
fit = jx.mle(Lifetime(), remission)
print(fit.summary())
median = lambda model: model.scale * jnp.log(2) ** (1 / model.shape)
lower, upper = jx.profile(fit, median).conf_int()
print(f"\nMedian remission: {median(fit.model):.1f} weeks", end=", ")
print(f"with a 95% profile interval of {lower:.1f} to {upper:.1f}.\n")

# Days with 0 to 9 death notices of women over 80 in The Times, 1910-1912 (Hasselblad 1969).
days = [162, 267, 271, 185, 111, 61, 27, 8, 3, 1]
print(jx.em(jx.Mixture(jx.Poisson(), k=2), np.arange(10), weights=days).summary(), end="\n\n")

# How would the first fit vary over 10,000 trials of 200 patients, followed for up to 60 weeks?
rng = np.random.default_rng(0)
relapse = fit.params["scale"] * rng.weibull(fit.params["shape"], (10_000, 200))
followed = rng.uniform(10, 60, relapse.shape)
trials = {"time": np.minimum(relapse, followed), "event": relapse < followed}
began = time.perf_counter()
fits = jx.mle(fit.model, trials, batched=True)
print(fits.summary())
print(f"That took {time.perf_counter() - began:.1f} s, nearly all of it to compile once.")

if find_spec("matplotlib"):
    jx.plot(fits).savefig("quickstart.png")
