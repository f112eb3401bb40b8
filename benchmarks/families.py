"""Standard distributions fitted with no start given, beside SciPy's `fit`.

jaxest's time includes the standard errors and the verdict, and SciPy's does not.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from harness import Contender, Workload
from scipy import stats

import jaxest as jx


def _negative_binomial(x):
    from statsmodels.discrete.discrete_model import NegativeBinomial

    log_mean, dispersion = NegativeBinomial(x, np.ones(len(x))).fit(disp=False).params
    return np.exp(log_mean), dispersion


def _gamma(x):
    shape, _, scale = stats.gamma.fit(x, floc=0)
    return shape, 1 / scale


def _gev(x):
    c, loc, scale = stats.genextreme.fit(x)
    return loc, scale, -c


# The family, the truth, and the peer's estimates in the family's order.
CASES = {
    "normal": (jx.Normal, stats.norm(3, 2), stats.norm.fit),
    "gamma": (jx.Gamma, stats.gamma(3, 0, 2), _gamma),
    "beta": (jx.Beta, stats.beta(2, 5), lambda x: stats.beta.fit(x, floc=0, fscale=1)[:2]),
    "weibull": (
        jx.Weibull, stats.weibull_min(1.5, 0, 2), lambda x: stats.weibull_min.fit(x, floc=0)[::2],
    ),
    "t": (jx.StudentT, stats.t(3, 1, 2), stats.t.fit),
    "gev": (jx.GEV, stats.genextreme(-0.2, 3, 2), _gev),
    "negbin": (jx.NegativeBinomial, stats.nbinom(2, 0.2), _negative_binomial),
}  # fmt: skip
SLOW_PEERS = "t", "gev", "negbin"
HUGE = "gamma", "own_gamma", "beta"
NOTES = {"normal": "closed form", "gamma": "SciPy needs two sums", "beta": "SciPy needs two sums"}


def _workload(name, rows, sets=None):
    family, truth, peer = CASES[name]
    shape = (sets, rows) if sets else rows
    x = truth.rvs(shape, random_state=np.random.default_rng(0)).astype(float)
    tool = "statsmodels" if name == "negbin" else "SciPy"
    title = f"{family.__name__}, {f'{sets:,} datasets of ' if sets else ''}{rows:,} rows"
    title += f" ({NOTES[name]})" if name in NOTES else ""
    ours = Contender(lambda: jx.mle(family(), x, batched=bool(sets)).flat_params)
    if sets:
        theirs = Contender(lambda: [peer(one) for one in x[:20]], share=20 / sets)
    elif rows > 100_000 and name in SLOW_PEERS:
        part = x[: rows // 10]

        def compare(_, theirs):
            np.testing.assert_allclose(jx.mle(family(), part).flat_params, theirs, 1e-3)
            return "within 1e-03 on the peer's tenth of the rows"

        theirs = Contender(lambda: peer(part), share=0.1)
        return Workload(title, {"jaxest": ours, tool: theirs}, compare=compare)
    else:
        theirs = Contender(lambda: peer(x))
    return Workload(title, {"jaxest": ours, tool: theirs}, rtol=5e-3)


class OwnGamma(jx.Model):
    shape: jax.Array = jx.param(jx.positive)
    rate: jax.Array = jx.param(jx.positive)

    def log_prob(self, x):
        constant = self.shape * jnp.log(self.rate) - jax.scipy.special.gammaln(self.shape)
        return constant + (self.shape - 1) * jnp.log(x) - self.rate * x


CASES["own_gamma"] = OwnGamma, *CASES["gamma"][1:]
WORKLOADS = {
    **{f"{name}_huge": functools.partial(_workload, name, 10**7) for name in HUGE},
    **{f"{name}_small": functools.partial(_workload, name, 200) for name in CASES},
    **{f"{name}_large": functools.partial(_workload, name, 1_000_000) for name in CASES},
    **{f"{name}_batch": functools.partial(_workload, name, 200, 2000) for name in CASES},
}
