"""Posteriors beside NumPyro's NUTS, which gets one jit over its vectorised chains."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from harness import Contender, Workload
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import jaxest as jx


class Linear(jx.Model):
    beta: jax.Array = jx.param(shape=24)
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        return jax.scipy.stats.norm.logpdf(row["y"], row["x"] @ self.beta, self.scale)


class Lifetime(jx.Model):
    shape: jax.Array = jx.param(jx.positive)
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, time):
        z = self.shape * (jnp.log(time) - jnp.log(self.scale))
        return jnp.log(self.shape) - jnp.log(time) + z - jnp.exp(z)


def _sampler(model, warmup, draws, chains, **options):
    def run(key, data):
        mcmc = MCMC(NUTS(model, **options), num_warmup=warmup, num_samples=draws,
                    num_chains=chains, chain_method="vectorized", progress_bar=False)  # fmt: skip
        mcmc.run(key, data)
        return mcmc.get_samples(group_by_chain=True)

    return run


def regression():
    """Each tool keeps 4 chains of 1,000 draws. The agreement column has the effective samples."""
    rng = np.random.default_rng(0)
    correlation = 0.9 ** np.abs(np.subtract.outer(np.arange(24), np.arange(24)))
    x = rng.multivariate_normal(np.zeros(24), correlation, 500)
    data = {"x": x, "y": x @ rng.normal(size=24) + rng.normal(size=500)}
    prior = {"beta": jx.Normal(0.0, 5.0), "scale": jx.LogNormal(0.0, 1.0)}
    joined = lambda draws: np.dstack([draws["beta"], draws["scale"]])

    def ours():
        return jx.posterior(Linear(), data, prior).marginals.answers[0].draws[0]

    def model(data):
        beta = numpyro.sample("beta", dist.Normal(0, 5).expand([24]))
        scale = numpyro.sample("scale", dist.LogNormal(0, 1))
        numpyro.sample("y", dist.Normal(data["x"] @ beta, scale), obs=data["y"])

    def peer(**options):
        run = jax.jit(_sampler(model, 1000, 1000, 4, **options))
        return Contender(lambda: joined(run(jax.random.key(0), data)))

    def compare(ours, theirs):
        gap = np.max(np.abs(ours.mean((0, 1)) - theirs.mean((0, 1))) / ours.std((0, 1)))
        assert gap < 0.15, f"the means differ by {gap:.2f} standard deviations"
        sizes = [effective_sample_size(draws).min() for draws in (ours, theirs)]
        return f"within {gap:.2f} sd; least ESS {sizes[1]:.0f}, jaxest's {sizes[0]:.0f}"

    return Workload(
        "Posterior of a regression, 25 parameters, 500 rows, correlation 0.9",
        {
            "jaxest": Contender(ours),
            "NumPyro NUTS": peer(),
            "NumPyro NUTS, dense mass": peer(dense_mass=True),
        },
        compare=compare,
    )


def many():
    """NumPyro runs one chain of 1,000 draws for each dataset, vmapped."""
    times = 2 * np.random.default_rng(0).weibull(1.5, (1000, 50))
    prior = {"shape": jx.LogNormal(0.0, 1.0), "scale": jx.LogNormal(0.0, 2.0)}

    def ours():
        mean = jx.posterior(Lifetime(), times, prior, batched=True).mean
        return np.stack([mean["shape"], mean["scale"]], 1)

    def model(time):
        shape = numpyro.sample("shape", dist.LogNormal(0, 1))
        scale = numpyro.sample("scale", dist.LogNormal(0, 2))
        numpyro.factor("time", Lifetime(shape=shape, scale=scale).log_prob(time).sum())

    def means(key, time):
        draws = _sampler(model, 1000, 1000, 1)(key, time)
        return jnp.stack([draws["shape"].mean(), draws["scale"].mean()])

    run, keys = jax.jit(jax.vmap(means)), jax.random.split(jax.random.key(0), 50)

    def compare(ours, theirs):
        # A plain fine grid is the referee.
        shape, scale = np.meshgrid(np.geomspace(0.5, 4, 100), np.geomspace(0.8, 5, 100))
        z = shape * np.log(times[: len(theirs), :, None, None] / scale)
        height = (
            (np.log(shape) + z - np.exp(z)).sum(1) - np.log(shape) ** 2 / 2 - np.log(scale) ** 2 / 8
        )
        weights = np.exp(height - height.max((1, 2), keepdims=True))
        true = np.stack(
            [(weights * x).sum((1, 2)) / weights.sum((1, 2)) for x in (shape, scale)], 1
        )
        errors = [np.abs(found / true - 1).max() for found in (ours, theirs)]
        assert errors[0] <= errors[1] < 0.05, errors
        return f"error {errors[1]:.0e}, jaxest's {errors[0]:.0e}"

    return Workload(
        "Posterior means of 1,000 Weibull samples of 50",
        {
            "jaxest": Contender(ours),
            "NumPyro NUTS, vmapped": Contender(lambda: run(keys, times[:50]), 0.05),
        },
        compare=compare,
    )


WORKLOADS = {"regression": regression, "many": many}
