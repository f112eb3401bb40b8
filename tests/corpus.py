"""Seeded datasets on which fits are often irregular, and a record of how each ended.

Running this file records the fits of the jaxest that it imports.
"""

import sys
import warnings
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from support import model

import jaxest as jx

RECORD = Path(__file__).parent / "cases" / "corpus.npz"
DATASETS = 250
real, positive, unit = jx.real, jx.positive, jx.unit_interval


def logit(m, r):
    eta = m.a + m.b * r["x"] + m.c * r["z"]
    return r["y"] * eta - jnp.log(1 + jnp.exp(eta))


def covariates(random, shape):
    return {"x": random.normal(size=shape), "z": (random.random(shape) < 0.25) * 1.0}


def binary(random, shape):
    rows = covariates(random, shape)
    return rows | {"y": (random.logistic(size=shape) < 1.5 * rows["x"] + rows["z"]) * 1.0}


def counts(random, shape):
    rows = covariates(random, shape)
    return rows | {"y": random.poisson(np.exp(rows["x"] / 2 - 2 * rows["z"])) * 1.0}


def poisson(m, r):
    eta = m.a + m.b * r["x"] + m.c * r["z"]
    return r["y"] * eta - jnp.exp(eta)


def negative_binomial(m, y):
    ways = gammaln(y + m.size) - gammaln(m.size) - gammaln(y + 1)
    return ways + m.size * jnp.log(m.size / (m.size + m.mu)) + y * jnp.log(m.mu / (m.size + m.mu))


def inflated(m, y):
    count = jnp.exp(y * jnp.log(m.rate) - m.rate - gammaln(y + 1))
    return jnp.log(m.zero * (y == 0) + (1 - m.zero) * count)


def doses(random, shape):
    dose = np.broadcast_to(np.resize([0.0, 1, 2, 4, 8], shape[1]), shape)
    return {"dose": dose, "y": dose / (4 + dose) + 0.3 * random.normal(size=shape)}


def studies(random, shape):
    v = random.uniform(0.2, 1, shape)
    return {"v": v, "y": random.normal(0, np.sqrt(v + 0.1))}


def shifted_lognormal(m, x):
    return norm.logpdf(jnp.log(x - m.shift), m.mu, m.sigma) - jnp.log(x - m.shift)


def burr(m, x):
    z = m.c * jnp.log(x / m.scale)
    return jnp.log(m.c * m.k / x) + z - (m.k + 1) * jnp.logaddexp(0, z)


def gev(m, x):
    t = 1 + m.xi * (x - m.mu) / m.sigma
    return -jnp.log(m.sigma) - (1 + 1 / m.xi) * jnp.log(t) - t ** (-1 / m.xi)


def two_normals(m, x):
    first, second = norm.pdf(x, m.low, m.s1), norm.pdf(x, m.high, m.s2)
    return jnp.log(m.w * first + (1 - m.w) * second)


def emax(m, r):
    return norm.logpdf(r["y"], m.e0 + m.top * r["dose"] / (m.half + r["dose"]), m.sd)


# For each case: the model, the number of rows, and how to draw datasets.
CASES = {
    "logit": (model(logit, a=real, b=real, c=real)(), 12, binary),
    "poisson": (model(poisson, a=real, b=real, c=real)(), 10, counts),
    "negative binomial": (jx.NegativeBinomial(), 15, lambda r, s: r.poisson(3, s)),
    "own negative binomial": (
        model(negative_binomial, mu=positive, size=positive)(),
        15,
        lambda r, s: r.poisson(3, s),
    ),
    "student": (jx.StudentT(), 20, lambda r, s: r.standard_t(8, s)),
    "zero inflation": (
        model(inflated, zero=unit, rate=positive)(),
        20,
        lambda r, s: r.poisson(1, s),
    ),
    "meta-analysis": (
        model(
            lambda m, r: norm.logpdf(r["y"], m.mu, jnp.sqrt(r["v"] + m.tau2)),
            mu=real,
            tau2=positive,
        )(),
        8,
        studies,
    ),
    "emax": (model(emax, e0=real, top=real, half=positive, sd=positive)(), 15, doses),
    "shifted lognormal": (
        model(shifted_lognormal, shift=real, mu=real, sigma=positive)(shift=-5.0),
        30,
        lambda r, s: r.lognormal(1, 0.15, s),
    ),
    "burr": (
        model(burr, c=positive, k=positive, scale=positive)(),
        40,
        lambda r, s: r.weibull(2, s),
    ),
    "gev": (
        model(gev, mu=real, sigma=positive, xi=real)(xi=0.1),
        12,
        lambda r, s: r.gumbel(size=s),
    ),
    "two normals": (
        model(two_normals, w=unit, low=real, high=real, s1=positive, s2=positive)(
            low=-1.0, high=1.0
        ),
        20,
        lambda r, s: r.normal(size=s),
    ),
    "product": (
        model(lambda m, x: norm.logpdf(x, m.a * m.b, m.sd), a=real, b=real, sd=positive)(),
        10,
        lambda r, s: r.normal(1, 1, s),
    ),
    "uniform": (
        model(lambda m, x: jnp.where(x < m.top, -jnp.log(m.top), -jnp.inf), top=positive)(),
        10,
        lambda r, s: r.uniform(0, 3, s),
    ),
}


def case(name):
    """The model and its datasets."""
    fitted, rows, draw = CASES[name]
    data = draw(np.random.default_rng(zlib.crc32(name.encode())), (DATASETS, rows))
    return fitted, jax.tree.map(lambda x: np.asarray(x, float), data)


def ends(fitted, data, **options):
    """Each fit's status, log-likelihood, estimates and errors, side by side."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jx.EstimationWarning)
        fits = jx.mle(fitted, data, batched=True, progress=False, **options)
    return np.column_stack([fits.status, fits.loglik, fits.flat_params, fits.flat_se])


if __name__ == "__main__":
    np.savez_compressed(sys.argv[1], **{name: ends(*case(name), restarts=1) for name in CASES})
