"""Models from textbooks, written as users write them, beside vmapped optimistix.

Both sides run the same `log_prob` from the same start, and give estimates and standard errors.
"""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from harness import Contender, Workload
from jax.scipy import special, stats

import jaxest as jx

warnings.simplefilter("ignore", jx.EstimationWarning)


class Gamma(jx.Model):
    shape: jax.Array = jx.param(jx.positive)
    rate: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        return stats.gamma.logpdf(x, self.shape, scale=1 / self.rate)


def gamma(rng, size):
    return Gamma(shape=1.0, rate=1.0), rng.gamma(3, 0.8, size)


class VonMises(jx.Model):
    direction: jax.Array = jx.param()
    kappa: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        return self.kappa * jnp.cos(x - self.direction) - jnp.log(2 * np.pi * jnp.i0(self.kappa))


def von_mises(rng, size):
    return VonMises(direction=0.0, kappa=1.0), rng.vonmises(0.6, 2.5, size)


class Emax(jx.Model):
    base: jax.Array = jx.param()
    effect: jax.Array = jx.param()
    ed50: jax.Array = jx.param(jx.positive)
    hill: jax.Array = jx.param(jx.positive)
    sigma: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        dose = row["dose"] ** self.hill
        mean = self.base + self.effect * dose / (self.ed50**self.hill + dose)
        return stats.norm.logpdf(row["y"], mean, self.sigma)


def emax(rng, size):
    dose = np.exp(rng.uniform(-2, 4, size))
    y = 1 + 5 * dose**1.4 / (3**1.4 + dose**1.4) + rng.normal(0, 0.5, size)
    return Emax(base=0.0, effect=3.0, ed50=1.0, hill=1.0, sigma=1.0), {"dose": dose, "y": y}


class RobustLine(jx.Model):
    intercept: jax.Array = jx.param()
    slope: jax.Array = jx.param()
    scale: jax.Array = jx.param(jx.positive)
    df: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        return stats.t.logpdf(row["y"], self.df, self.intercept + self.slope * row["x"], self.scale)


def t_regression(rng, size):
    x = rng.normal(size=size)
    data = {"x": x, "y": 1 + 2 * x + 0.7 * rng.standard_t(3, size)}
    return RobustLine(intercept=0.0, slope=0.0, scale=1.0, df=5.0), data


class LogLogistic(jx.Model):
    shape: jax.Array = jx.param(jx.positive)
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        z = self.shape * (jnp.log(row["time"]) - jnp.log(self.scale))
        log_density = jnp.log(self.shape) + z - jnp.log(row["time"])
        return row["event"] * log_density - (1 + row["event"]) * jnp.log1p(jnp.exp(z))


def log_logistic(rng, size):
    time, limit = 2 * np.exp(rng.logistic(size=size) / 2.5), rng.exponential(6, size)
    data = {"time": np.minimum(time, limit), "event": 1.0 * (time < limit)}
    return LogLogistic(shape=1.0, scale=1.0), data


class Counts(jx.Model):
    beta: jax.Array = jx.param(shape=3)
    size: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        mean, y, size = jnp.exp(row["x"] @ self.beta), row["y"], self.size
        choices = special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1)
        return choices + size * jnp.log(size / (size + mean)) + y * jnp.log(mean / (size + mean))


def negative_binomial(rng, size):
    x = np.stack([np.ones(size), *rng.normal(size=(2, *size))], -1)
    y = rng.negative_binomial(2, 2 / (2 + np.exp(x @ [1.2, 0.5, -0.3])))
    return Counts(beta=np.zeros(3), size=1.0), {"x": x, "y": 1.0 * y}


class Probit(jx.Model):
    beta: jax.Array = jx.param(shape=4)

    def log_prob(self, row):
        index = row["x"] @ self.beta
        return stats.norm.logcdf(jnp.where(row["y"] == 1, index, -index))


def probit(rng, size):
    x = np.stack([np.ones(size), *rng.normal(size=(3, *size))], -1)
    y = x @ [0.3, 0.8, -0.5, 0.2] > rng.normal(size=size)
    return Probit(beta=np.zeros(4)), {"x": x, "y": 1.0 * y}


class Gompertz(jx.Model):
    level: jax.Array = jx.param(jx.positive)
    growth: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        hazard = self.level * jnp.exp(self.growth * row["age"])
        return row["died"] * jnp.log(hazard) - (hazard - self.level) / self.growth


def gompertz(rng, size):
    age = np.log1p(rng.exponential(size=size) * 0.8 / 0.05) / 0.8
    return Gompertz(level=0.1, growth=0.5), {"age": np.minimum(age, 4.5), "died": 1.0 * (age < 4.5)}


# The library was not profiled or tuned on the next four.
class Shares(jx.Model):
    beta: jax.Array = jx.param(shape=2)
    precision: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        mean = jax.nn.sigmoid(row["x"] @ self.beta)
        a, b, y = mean * self.precision, (1 - mean) * self.precision, row["y"]
        constant = special.gammaln(self.precision) - special.gammaln(a) - special.gammaln(b)
        return constant + (a - 1) * jnp.log(y) + (b - 1) * jnp.log(1 - y)


def beta_regression(rng, size):
    x = np.stack([np.ones(size), rng.normal(size=size)], -1)
    mean = 1 / (1 + np.exp(-x @ [-0.4, 0.6]))
    data = {"x": x, "y": rng.beta(12 * mean, 12 * (1 - mean))}
    return Shares(beta=np.zeros(2), precision=1.0), data


class ExcessZeros(jx.Model):
    intercept: jax.Array = jx.param()
    slope: jax.Array = jx.param()
    odds: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        rate, zero = jnp.exp(self.intercept + self.slope * row["x"]), self.odds / (1 + self.odds)
        counted = jnp.log(1 - zero) + stats.poisson.logpmf(row["y"], rate)
        return jnp.where(row["y"] == 0, jnp.log(zero + (1 - zero) * jnp.exp(-rate)), counted)


def zero_inflated_poisson(rng, size):
    x = rng.normal(size=size)
    y = rng.poisson(np.exp(1 + 0.4 * x)) * (rng.random(size) > 0.3)
    return ExcessZeros(intercept=0.0, slope=0.0, odds=1.0), {"x": x, "y": 1.0 * y}


class Tobit(jx.Model):
    beta: jax.Array = jx.param(shape=3)
    sigma: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        mean = jnp.dot(row["x"], self.beta)
        seen = stats.norm.logpdf(row["y"], mean, self.sigma)
        return jnp.where(row["y"] > 0, seen, stats.norm.logcdf(-mean / self.sigma))


def tobit(rng, size):
    x = np.stack([np.ones(size), *rng.normal(size=(2, *size))], -1)
    y = np.maximum(x @ [1, 1.5, -1] + rng.normal(0, 2, size), 0)
    return Tobit(beta=np.zeros(3), sigma=1.0), {"x": x, "y": y}


class Growth(jx.Model):
    limit: jax.Array = jx.param(jx.positive)
    rate: jax.Array = jx.param(jx.positive)
    birth: jax.Array = jx.param()
    sigma: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        length = self.limit * (1 - jnp.exp(-self.rate * (row["age"] - self.birth)))
        return -0.5 * ((row["length"] - length) / self.sigma) ** 2 - jnp.log(self.sigma)


def von_bertalanffy(rng, size):
    age = rng.uniform(0.5, 12, size)
    length = 80 * (1 - np.exp(-0.3 * (age + 0.4))) + rng.normal(0, 4, size)
    return Growth(limit=60.0, rate=0.5, birth=0.0, sigma=10.0), {"age": age, "length": length}


def by_optimistix(model):
    import optimistix

    names = list(vars(model))
    positive = [x.metadata["constraint"] is jx.positive for x in dataclasses.fields(model)]
    parts = [np.log(x) if p else x for x, p in zip(vars(model).values(), positive, strict=True)]
    start, unravel = jax.flatten_util.ravel_pytree(parts)
    natural = lambda u: [jnp.exp(x) if p else x for x, p in zip(unravel(u), positive, strict=True)]
    flat = lambda u: jax.flatten_util.ravel_pytree(natural(u))[0]

    def loss(free, data):
        changed = model.replace(**dict(zip(names, natural(free), strict=True)))
        return -jax.vmap(changed.log_prob)(data).sum()

    def fit(data):
        solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
        free = optimistix.minimise(loss, solver, start, data, throw=False).value
        errors = jnp.sqrt(jnp.diag(jnp.linalg.inv(jax.hessian(loss)(free, data))))
        return jnp.stack([flat(free), jax.jacfwd(flat)(free).diagonal() * errors])

    return jax.jit(jax.vmap(fit))


def in_errors(ours, theirs):
    """BFGS has no verdict, so a few of its fits may stop elsewhere."""
    gaps = np.abs(ours - theirs).max(1) / ours[:, 1]
    close = (gaps < 1e-3).all(1)
    assert close.mean() > 0.98, f"only {close.sum()} fits agree"
    return f"{close.sum():,} within 0.001 standard errors"


def batch(make, count=3000, rows=250):
    model, data = make(np.random.default_rng(0), (count, rows))
    peer = by_optimistix(model)

    def ours():
        fit = jx.mle(model, data, batched=True, progress=False)
        return np.stack([fit.flat_params, fit.flat_se], 1)

    contenders = {"jaxest": Contender(ours), "vmapped optimistix": Contender(lambda: peer(data))}
    title = f"{count:,} fits of {make.__name__.replace('_', ' ')}, n = {rows}"
    return Workload(title, contenders, compare=in_errors)


TUNED = gamma, von_mises, emax, t_regression, negative_binomial, probit, gompertz, log_logistic
UNSEEN = beta_regression, zero_inflated_poisson, tobit, von_bertalanffy
WORKLOADS = {make.__name__: functools.partial(batch, make) for make in (*TUNED, *UNSEEN)}
WORKLOADS["log_logistic"] = functools.partial(batch, log_logistic, 9000, 200)
