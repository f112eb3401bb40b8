"""Prior, likelihood and posterior, one panel for each element."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr, ndtri

from jaxest._runtime.kernels import call, call_current
from jaxest.bayes.conjugate.rules import live_terms
from jaxest.bayes.result import Posterior
from jaxest.core.model import Model
from jaxest.core.problem import Problem
from jaxest.plots.empirical import smooth_density
from jaxest.plots.figure import MOST_PANELS, Canvas, canvas, elements, picture, plain

_SCORES = np.linspace(-4.5, 4.5, 301)
_POINTS = 300
_FAINT = 1e-3  # of its peak; below this a posterior says too little to be divided by its prior
_PRIOR_DRAWS = 1 << 15
# How many draws a method is worth; those of NUTS are counted
_WORTH = {"conjugate": 30_000, "quadrature": 30_000, "laplace": 8000}
_LEAST_DRAWS = 1000
# The width of the outermost 0.2% of the mass over that of 2%: 0.1 at an edge, and more in a tail
_ABRUPT = 0.18


def _density(line: np.ndarray, quantiles: np.ndarray, size: float) -> np.ndarray:
    """A smooth density at even points, from the quantiles of about `size` draws at `_SCORES`."""
    half, density = (line[1] - line[0]) / 2, np.zeros(len(line))
    inside = np.ones(len(line), bool)
    for side in (-1, 1):
        end, outer, inner = np.interp(side * ndtri([1, 0.998, 0.98]), _SCORES, quantiles)
        if abs(end - outer) < _ABRUPT * abs(end - inner):  # an edge must not be rounded off
            inside &= side * (end - line) >= half
    below = lambda x: ndtr(np.interp(x, quantiles, _SCORES))
    shares = (below(line + half) - below(line - half))[inside]
    if np.count_nonzero(shares) > 3:
        density[inside] = smooth_density(line[inside], shares, size)
    return density


def _along(problem: Problem, values: Array, element: Array, line: Array) -> tuple[Array, Array]:
    """The log prior and the log-likelihood as one element moves."""

    def at(x: Array) -> tuple[Array, Array]:
        moves = jnp.asarray(problem.layout.directions)
        move = moves[:, jnp.argmax(jnp.abs(moves[element]))]
        params = problem.layout.unravel(values + move / move[element] * (x - values[element]))
        return problem.penalty(params), problem.loglik(params)

    return jax.vmap(at)(line)


def _densities(prior: Any, grid: Array) -> Array:
    return jax.vmap(prior.log_prob)(grid)


def _draws(prior: Any, key: Array) -> Any:
    return jax.vmap(prior.sample)(jax.random.split(key, _PRIOR_DRAWS))


def _prior_of(problem: Problem, element: int, line: np.ndarray, sliced: np.ndarray) -> Any:
    """The element's own prior density along `line`, or None if that is not known."""
    terms = live_terms(problem)
    places = [
        (t, k) for t in terms for k, where in enumerate(t.positions) if np.any(where == element)
    ]
    if not places:
        return None
    term, part = places[0]
    prior, where = term.distribution, term.positions[part]
    if len(term.positions) == 1:
        apart = jax.eval_shape(prior.log_prob, jax.ShapeDtypeStruct(where.shape, float))
        if apart.shape == where.shape:
            grid = np.multiply.outer(line, np.ones(where.shape))
            return np.exp(call_current(_densities, prior, grid))[:, where == element].ravel()
    if problem.layout.free_size == 1:
        return np.exp(sliced)
    if not (isinstance(prior, Model) and prior.defines("sample")):
        return None
    draws = call_current(_draws, prior, jax.random.key(0))
    draws = (
        draws[part]
        if isinstance(draws, tuple)
        else draws[:, part]
        if len(term.positions) > 1
        else draws
    )
    draws = np.broadcast_to(draws.reshape(len(draws), -1), (len(draws), where.size))
    quantiles = np.quantile(draws[:, np.argmax(where == element)], ndtr(_SCORES))
    return _density(line, quantiles, _PRIOR_DRAWS)


@picture(Posterior, "density", default=True)
def _plot_posterior(result: Posterior, ax: Any, *, names: Sequence[str] | None = None) -> Canvas:
    """With several parameters, the likelihood is averaged over the prior of the others."""
    answer, rows = result._source("A plot")
    layout, problem = result.layout, answer.problems.member(answer.members[rows[0]]).groups[0]
    chosen = np.flatnonzero(~layout.held)[:MOST_PANELS]
    if names is not None:
        chosen = elements(layout, names)
    if not len(chosen) or layout.held[chosen].any():
        raise ValueError("A fixed parameter has no posterior to plot.")
    quantiles = result.marginals.quantiles([*ndtr(_SCORES), 0.025, 0.5, 0.975])[0]
    worth = _WORTH.get(answer.method) or np.fmax(result._flat_diagnostics["ess"][0], _LEAST_DRAWS)
    sizes = np.full(layout.size, worth)
    found = canvas(ax, len(chosen))
    for panel, k in zip(found.axes, chosen, strict=True):
        with np.errstate(all="ignore"):
            low, _, high = quantiles[-3:, k]
            lower, upper = (limit[k] for limit in layout.bounds)
            ends = max(low - 0.6 * (high - low), lower), min(high + 0.6 * (high - low), upper)
            line = np.linspace(*ends, _POINTS + 2)[1:-1]
            sliced, loglik = call(_along, problem, quantiles[-2], k, line)
            prior = _prior_of(problem, int(k), line, sliced)
            height = _density(line, quantiles[:-3, k], sizes[k])
            if layout.free_size > 1 and prior is not None:
                loglik = np.where(
                    (height > _FAINT * height.max()) & (prior > 0), np.log(height / prior), np.nan
                )
        if prior is not None:
            panel.plot(line, prior, "--", color="0.45", label="prior")
            likelihood = np.exp(loglik - np.nanmax(loglik)) * height.max()
            panel.plot(line, likelihood, ":", color="C1", zorder=3, label="likelihood (scaled)")
        panel.plot(line, height, color="C0", label="posterior")
        inside = (low <= line) & (line <= high)
        panel.fill_between(line, height, where=inside, color="C0", alpha=0.15, label="95% interval")
        panel.set(xlabel=plain(layout.names[k]), xlim=ends, ylim=(0, 1.25 * height.max()))
        panel.locator_params("x", nbins=6)
    found.axes[0].set_ylabel("density")
    found.legend()
    status = "" if result.converged else f" ({result.status.name})"
    found.title(f"Posterior of {layout.title}{status}")
    return found
