"""Prior, likelihood and posterior, one panel for each element."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr
lazy from scipy.ndimage import gaussian_filter1d

from jaxest._runtime.kernels import call, call_current
from jaxest.bayes.conjugate.rules import live_terms
from jaxest.bayes.result import Posterior
from jaxest.core.model import Model
from jaxest.core.problem import Problem
from jaxest.plots.figure import MOST_PANELS, new_figure, plain, plot

_SCORES = np.linspace(-3.3, 3.3, 221)
_BLUR = {"conjugate": 0.1, "quadrature": 2.0}  # in steps of the scores; draws need more
_POINTS = 300


def _density(quantiles: np.ndarray, blur: float) -> tuple[np.ndarray, np.ndarray]:
    """A density from its quantiles. Unlike a kernel estimate, it keeps within the support."""
    gaps = gaussian_filter1d(np.diff(quantiles), blur, mode="nearest")
    return (quantiles[1:] + quantiles[:-1]) / 2, np.diff(ndtr(_SCORES)) / gaps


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
    return jax.vmap(prior.sample)(jax.random.split(key, 1 << 15))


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
    return np.interp(line, *_density(quantiles, 6), left=0, right=0)


@plot.register
def _plot_posterior(result: Posterior, *, names: Sequence[str] | None = None) -> Any:
    """With several parameters, the likelihood is averaged over the prior of the others."""
    answer, rows = result._source("A plot")
    layout, problem = result.layout, answer.problems.member(answer.members[rows[0]]).groups[0]
    chosen = np.flatnonzero(~layout.held)[:MOST_PANELS]
    if names is not None:
        names = [names] if isinstance(names, str) else names
        chosen = np.concatenate([layout.locate(name).ravel() for name in names])
    if not len(chosen) or layout.held[chosen].any():
        raise ValueError("A fixed parameter has no posterior to plot.")
    quantiles = result.marginals.quantiles([*ndtr(_SCORES), 0.025, 0.5, 0.975])[0]
    figure, axes = new_figure(len(chosen))
    for panel, k in zip(axes, chosen, strict=True):
        with np.errstate(all="ignore"):
            x, density = _density(quantiles[:-3, k], _BLUR.get(answer.method, 8.0))
            low, _, high = quantiles[-3:, k]
            lower, upper = (limit[k] for limit in layout.bounds)
            ends = max(low - 0.6 * (high - low), lower), min(high + 0.6 * (high - low), upper)
            line = np.linspace(*ends, _POINTS + 2)[1:-1]
            sliced, loglik = call(_along, problem, quantiles[-2], k, line)
            prior, height = (
                _prior_of(problem, int(k), line, sliced),
                np.interp(line, x, density, 0, 0),
            )
            if layout.free_size > 1 and prior is not None:
                loglik = np.where(height * prior > 0, np.log(height / prior), np.nan)
        if prior is not None:
            panel.plot(line, prior, "--", color="0.45", label="prior")
            likelihood = np.exp(loglik - np.nanmax(loglik)) * height.max()
            panel.plot(line, likelihood, ":", color="C1", zorder=3, label="likelihood (scaled)")
        panel.plot(line, height, color="C0", label="posterior")
        inside = (low <= line) & (line <= high)
        panel.fill_between(line, height, where=inside, color="C0", alpha=0.15, label="95% interval")
        panel.set(xlabel=plain(layout.names[k]), xlim=ends, ylim=(0, 1.25 * height.max()))
    axes[0].set_ylabel("density")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4,
                  frameon=False, fontsize="small", columnspacing=1)  # fmt: skip
    status = "" if result.converged else f" ({result.status.name})"
    figure.suptitle(plain(f"Posterior of {layout.title}{status}"))
    return figure
