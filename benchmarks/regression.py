"""GLMs, censored fits and survival regressions, each with its standard errors."""

import functools
import warnings

import numpy as np
import pandas as pd
from harness import Contender, Workload
from scipy import stats

import jaxest as jx

COLUMNS = 5  # with the intercept
SLOPES = np.array([0.5, 0.4, -0.3, 0.2, 0.1])
SIZES = {"200": (None, 200), "1m": (None, 1_000_000), "batch": (2_000, 200)}


def _design(rng, shape):
    x = rng.normal(size=(*shape, COLUMNS))
    x[..., 0] = 1
    return x, x @ SLOPES


def _logit(rng, shape):
    import statsmodels.api as sm

    x, linear = _design(rng, shape)
    data = {"x": x, "y": (rng.logistic(size=shape) < linear) * 1.0}
    model = jx.Regression(jx.Bernoulli(), p="x")
    return model, data, {"statsmodels": lambda d: _table(sm.Logit(d["y"], d["x"]).fit(disp=0))}


def _poisson(rng, shape):
    import statsmodels.api as sm

    x, linear = _design(rng, shape)
    data = {"x": x, "y": rng.poisson(np.exp(linear)) * 1.0}
    model = jx.Regression(jx.Poisson(), rate="x")
    return model, data, {"statsmodels": lambda d: _table(sm.Poisson(d["y"], d["x"]).fit(disp=0))}


def _negative_binomial(rng, shape):
    import statsmodels.api as sm

    x, linear = _design(rng, shape)
    data = {"x": x, "y": rng.poisson(np.exp(linear) * rng.gamma(1.0, 1.0, shape)) * 1.0}

    def peer(d):
        found = _table(sm.NegativeBinomial(d["y"], d["x"]).fit(disp=0, maxiter=200))
        return np.roll(found, 1, -1)

    return jx.Regression(jx.NegativeBinomial(), mean="x"), data, {"statsmodels": peer}


def _lifetimes(rng, shape, scale):
    time, limit = scale * rng.weibull(1.5, shape), rng.uniform(0.5, 5, shape)
    return {"time": np.minimum(time, limit), "event": (time <= limit) * 1.0}


def _censored(rng, shape):
    from lifelines import WeibullFitter

    def with_scipy(d):
        censored = stats.CensoredData.right_censored(d["time"], d["event"] == 0)
        shape, _, scale = stats.weibull_min.fit(censored, floc=0)
        return np.array([[shape, scale], [np.nan, np.nan]])  # it gives no errors

    def with_lifelines(d):
        fit = WeibullFitter().fit(d["time"], d["event"], timeline=[1.0])
        return np.array([[fit.rho_, fit.lambda_], np.sqrt(np.diag(fit.variance_matrix_))[::-1]])

    peers = {"SciPy (no errors)": with_scipy, "lifelines": with_lifelines}
    return jx.Censored(jx.Weibull()), _lifetimes(rng, shape, 2.0), peers


def _aft(rng, shape):
    from lifelines import WeibullAFTFitter

    x, linear = _design(rng, shape)
    data = {"x": x, **_lifetimes(rng, shape, np.exp(linear))}

    def peer(d):
        frame = pd.DataFrame(d["x"][:, 1:], columns=list("abcd"))
        frame = frame.assign(time=d["time"], event=d["event"])
        fit = WeibullAFTFitter().fit(frame, "time", "event")
        found = np.array([fit.params_, fit.standard_errors_])[:, [5, 4, 0, 1, 2, 3]]
        found[:, 0] = np.exp(found[0, 0]) * np.array([1, found[1, 0]])
        return found

    return jx.Regression(jx.Censored(jx.Weibull()), scale="x"), data, {"lifelines": peer}


def _table(fit):
    return np.array([fit.params, fit.bse])


def _agreement(ours, theirs):
    """Estimates in standard errors, and errors relative to each other."""
    gap = np.nanmax(np.abs(ours - theirs) / ours[..., 1:, :])
    assert gap < 0.25, f"the answers differ by {gap:.2g} standard errors"
    return f"within {gap:.0e} standard errors"


def _sampling_agreement(ours, theirs):
    """A fit to a tenth of the rows has a standard error three times ours about our estimate."""
    gap = np.max(np.abs(ours[0] - theirs[0]) / (3 * ours[1]))
    assert gap < 4, f"the answers differ by {gap:.2g} times the sampling error"
    return "within sampling error"


def _workload(title, build, datasets, rows):
    warnings.simplefilter("ignore")
    shape = (rows,) if datasets is None else (datasets, rows)
    model, data, peers = build(np.random.default_rng(0), shape)

    def ours():
        fit = jx.mle(model, data, batched=datasets is not None, progress=False)
        return np.stack([fit.flat_params, fit.flat_se], -2)

    sampled = rows > 100_000 and "lifelines" in peers  # which would take minutes
    contenders = {"jaxest": Contender(ours)}
    for name, peer in peers.items():
        if datasets is not None:
            count = 50 if name == "statsmodels" else 5
            few = [{key: x[k] for key, x in data.items()} for k in range(count)]
            loop = lambda peer=peer, few=few: np.array([peer(dataset) for dataset in few])
            contenders[f"{name}, in a loop"] = Contender(loop, count / datasets)
        elif sampled:
            part = {key: x[: rows // 10] for key, x in data.items()}
            contenders[f"{name}, from a tenth"] = Contender(functools.partial(peer, part), 0.1)
        else:
            contenders[name] = Contender(functools.partial(peer, data))
    size = f"{rows:,} rows" if datasets is None else f"{datasets:,} datasets of {rows} rows"
    compare = _sampling_agreement if sampled else _agreement
    return Workload(f"{title}, {size}", contenders, compare=compare)


_MODELS = {
    "logit": ("Logistic regression, 5 coefficients", _logit),
    "poisson": ("Poisson regression, 5 coefficients", _poisson),
    "negbin": ("Negative binomial regression, 5 coefficients", _negative_binomial),
    "censored": ("Right-censored Weibull", _censored),
    "aft": ("Weibull AFT regression, 5 coefficients", _aft),
}
WORKLOADS = {
    f"{name}_{size}": functools.partial(_workload, *model, *shape)
    for name, model in _MODELS.items()
    for size, shape in SIZES.items()
    if size != "batch" or name in ("logit", "aft")
}
