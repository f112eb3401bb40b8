"""Gaussian mixtures beside scikit-learn, and hidden Markov models beside hmmlearn."""

import warnings

import numpy as np
from harness import Contender, Workload

import jaxest as jx

PASSES = 20


def _quietly(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jx.EstimationWarning)
        return jx.em(*args, progress=False, **options)


def _clusters(rows, columns, k, spacing):
    """Data, and a start that is off by about a cluster's width."""
    rng = np.random.default_rng(0)
    centres = spacing * rng.normal(size=(k, columns))
    shapes = np.eye(columns) + 0.15 * rng.normal(size=(k, columns, columns))
    labels = rng.integers(k, size=rows)
    x = centres[labels] + np.einsum("nij,nj->ni", shapes[labels], rng.normal(size=(rows, columns)))
    return x, centres + 0.5 * rng.normal(size=(k, columns))


def _mixture(loc):
    k, columns = loc.shape
    return jx.Mixture(jx.MultivariateNormal(loc, np.eye(columns)), k=k)


def _sklearn(x, **options):
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return GaussianMixture(reg_covar=0, random_state=0, **options).fit(x)


def _from(loc):
    """The same start for scikit-learn, with the cheapest of the starts that it makes regardless."""
    k, columns = loc.shape
    return {
        "n_components": k,
        "means_init": loc,
        "weights_init": np.full(k, 1 / k),
        "precisions_init": np.tile(np.eye(columns), (k, 1, 1)),
        "init_params": "k-means++",
    }


def _sklearn_from(x, loc, **options):
    with np.errstate(all="ignore"):
        return _sklearn(x, **_from(loc), **options)


def gaussian_passes():
    x, loc = _clusters(100_000, 8, 8, 1.0)
    model = _mixture(loc)
    ours = lambda: _quietly(model, x, accelerate=False, max_iter=PASSES).params["loc"]
    theirs = lambda: _sklearn_from(x, loc, max_iter=PASSES, tol=0).means_
    return Workload(
        f"Gaussian mixture, 100,000 x 8, k = 8: {PASSES} EM passes",
        {"jaxest": Contender(ours), "scikit-learn": Contender(theirs)},
        rtol=1e-8,
    )


def _to_the_maximum(title, x, loc):
    """scikit-learn stops at a gain of 1e-4 in the total, so a little short of jaxest."""
    model = _mixture(loc)

    def ours():
        fit = jx.em(model, x)
        assert fit.status == jx.Status.MAXIMUM
        return fit.loglik

    theirs = lambda: _sklearn_from(x, loc, max_iter=5000, tol=1e-4 / len(x)).lower_bound_ * len(x)
    return Workload(
        title, {"jaxest": Contender(ours), "scikit-learn": Contender(theirs)}, compare=_as_high
    )


def _as_high(ours, theirs):
    assert -1e-6 < ours - theirs < 1e-2, f"the log-likelihoods are {ours} and {theirs}"
    return f"log-likelihood within {abs(ours - theirs):.0e}"


def gaussian_fit():
    title = "The same mixture, to its maximum with a verdict"
    return _to_the_maximum(title, *_clusters(100_000, 8, 8, 1.0))


def gaussian_separated():
    title = "The same with well separated clusters, which take few passes"
    return _to_the_maximum(title, *_clusters(100_000, 8, 8, 3.0))


def small_mixture():
    title = "Gaussian mixture, 300 x 2, k = 2, from one start, with errors"
    return _to_the_maximum(title, *_clusters(300, 2, 2, 4.0))


def small_restarts():
    x, _ = _clusters(300, 2, 2, 4.0)
    model = jx.Mixture(jx.MultivariateNormal(), k=2)
    options = {"n_components": 2, "n_init": 10, "max_iter": 5000, "tol": 1e-4 / len(x)}
    return Workload(
        "The same from ten starts of each tool's own",
        {
            "jaxest": Contender(lambda: jx.em(model, x).loglik),
            "scikit-learn": Contender(lambda: _sklearn(x, **options).lower_bound_ * len(x)),
        },
        compare=_as_high,
    )


def _hmm_passes(title, sequences, steps):
    from hmmlearn.hmm import GaussianHMM

    sticky = lambda stay: stay * np.eye(4) + (1 - stay) / 4
    truth = jx.HMM(jx.Normal([-3, -1, 1, 3], 1.0), transition=sticky(0.85))
    x = np.asarray(jx.simulate(truth, 0, design=np.zeros((sequences, steps))))
    loc, transition = np.array([-2.0, -0.5, 0.5, 2.0]), sticky(0.3)
    model, data = jx.HMM(jx.Normal(loc, 1.5), transition=transition), x.squeeze()

    def theirs():
        peer = GaussianHMM(
            4, implementation="scaling", init_params="", n_iter=PASSES, tol=-np.inf, covars_prior=0
        )
        peer.startprob_, peer.transmat_ = np.full(4, 0.25), transition
        peer.means_, peer.covars_ = loc[:, None], np.full((4, 1), 1.5**2)
        return peer.fit(x.reshape(-1, 1), [steps] * sequences).transmat_

    ours = lambda: _quietly(model, data, accelerate=False, max_iter=PASSES).params["transition"]
    return Workload(
        f"{title}, 4 states: {PASSES} EM passes",
        {"jaxest": Contender(ours), "hmmlearn (scaling)": Contender(theirs)},
        rtol=1e-8,
    )


WORKLOADS = {
    "gaussian_passes": gaussian_passes,
    "gaussian_fit": gaussian_fit,
    "gaussian_separated": gaussian_separated,
    "small": small_mixture,
    "small_restarts": small_restarts,
    "hmm_passes": lambda: _hmm_passes("Gaussian HMM, 100 x 1,000 steps", 100, 1000),
    "hmm_long": lambda: _hmm_passes("Gaussian HMM, one sequence of 100,000 steps", 1, 100_000),
}
