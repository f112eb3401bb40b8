"""Check a model's sampler against its likelihood, by Bartlett's first two identities."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from jaxest._runtime.batch import take
from jaxest._runtime.kernels import call_current
from jaxest.core.data.intake import take_in
from jaxest.core.effects.fields import effects_of
from jaxest.core.effects.problem import Mixed
from jaxest.core.hooks import is_rowwise
from jaxest.core.keys import key_for
from jaxest.core.layout import Layout
from jaxest.core.problem import Problem
from jaxest.core.simulate import draw
from jaxest.inference.audit.findings import Finding, owners
from jaxest.inference.rows import scores

CHECKS = ("draws are possible", "score has mean zero", "information equality")

_FALSE_ALARM = 1e-8  # for each check, under a normal approximation that is optimistic
_SHIFT = 0.02  # in one draw's standard errors; a difference, unlike a Hessian, sees kinks
_EFFECTIVE_DRAWS = 50  # a variance that rests on fewer is too skewed to test
_ROUNDED_SHARE = 1e-3  # of draws, which rounding may put on the edge of the support
_MOST_COLUMNS = 40  # of the information

Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def _datasets(model: Any, key: Array, count: int, n: int | None, design: Any) -> Any:
    return jax.vmap(lambda k: draw(model, k, n, design))(jax.random.split(key_for(key, 1), count))


def _free(problem: Problem, *_: Any) -> Array:
    return problem.layout.evaluable(problem.values)


def _slopes(problem: Problem, _: Any, free: Array) -> tuple[Array, Array]:
    """The log density and the score of each row, or of the dataset."""
    problem = problem.replace(careful=True)
    if not problem.form.rowwise:
        return take(problem.value_and_grad(free), None)
    params = problem.params(free)
    outside = problem.row_faults(params, problem.columns).get("support", False)
    values = jnp.where(outside, -jnp.inf, problem.terms(params))
    return values, scores(problem, free, jnp.eye(len(free)), problem.columns)


def check_sampler(
    model: Any, design: Any, n: int | None, draws: int, fixed: Any, key: Any
) -> list[Finding]:
    """Draw that many rows, or datasets of dependent rows, and test the identities on them."""
    rowwise = is_rowwise(model) and not effects_of(model)
    if rowwise and design is None:
        count, n = 1, draws
    elif rowwise:
        count = -(-draws // max(len(x) for x in jax.tree.leaves(design) if np.ndim(x)))
    else:
        count = draws
    data = call_current(_datasets, model, key, count, n, design)
    if rowwise:  # one long dataset, in which a scalar holds for all the rows
        rows = max(x.shape[1] for x in jax.tree.leaves(data) if x.ndim > 1)
        joined = lambda x: x.reshape(-1, *x.shape[2:]) if x.ndim > 1 else np.repeat(x, rows)
        data, count = jax.tree.map(joined, data), count * rows
    intake = take_in(model, data, fixed=fixed, batched=not rowwise)
    batch, members = intake.batch, intake.members
    first = batch.groups[0]
    if isinstance(first, Mixed) and first.integration.nodes == 1 and not first.is_exact:
        return [Finding(CHECKS[1], None, "The identities do not hold for Laplace's approximation.")]

    def evaluate(free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, slopes = batch.map(_slopes, members, members, free)
        return values.ravel()[:count], slopes.reshape(values.size, len(free))[:count]

    sampler = "sample_data" if model.defines("sample_data") else "sample"
    free = batch.map(_free, members[:1], members[:1])[0]
    return _judge(evaluate, free, batch.groups[0].layout, (sampler, likelihood_method(model)))


def likelihood_method(model: Any) -> str:
    """The name of the method that the likelihood is written in."""
    whole = [name for name in ("log_likelihood", "log_likelihood_terms") if model.defines(name)]
    derived = type(model).log_prob.__qualname__ == "Model.log_prob"
    return whole[0] if whole else "complete_log_prob" if derived else "log_prob"


def _judge(
    evaluate: Evaluate, free: np.ndarray, layout: Layout, suspects: tuple[str, str]
) -> list[Finding]:
    sampler, likelihood = suspects
    values, score = evaluate(free)
    possible = np.isfinite(values) & np.isfinite(score).all(1)
    if np.mean(~possible) > _ROUNDED_SHARE:
        detail = (
            f"{np.mean(~possible):.1%} of the draws of {sampler} are outside the support, or "
            f"give {likelihood} a value or a derivative that is not finite."
        )
        return [Finding(CHECKS[0], False, detail, suspects)]
    score = score[possible]
    count, size = score.shape
    with np.errstate(all="ignore"):
        variance, fourth = np.mean(score**2, 0), np.mean(score**4, 0)
        steps = _SHIFT * np.nan_to_num(np.sqrt(variance / fourth))
        steps = np.where(layout.logarithmic, np.minimum(steps, 2 * _SHIFT), steps)
        settled = (count * variance**2 / fourth > _EFFECTIVE_DRAWS) & (
            count * score.mean(0) ** 2 < _limit(size) ** 2 * score.var(0)
        )
        columns = np.unique(np.linspace(0, size - 1, min(size, _MOST_COLUMNS)).astype(int))
        information, edge = variance.copy(), np.zeros(size, bool)
        gaps = np.zeros((size, size))
        for j in columns[steps[columns] > 0]:
            step = steps[j] * (np.arange(size) == j)
            (above, ahead), (below, behind) = evaluate(free + step), evaluate(free - step)
            hessian = ((ahead - behind) / (2 * steps[j]))[possible]
            edge[j] = not np.isfinite((above + below)[possible] + hessian.sum(1)).all()
            information[j] = np.fmax(variance[j], -hessian[:, j].mean())
            gap = score * score[:, j, None] + hessian
            spread = np.maximum(gap.var(0), variance * variance[j])
            gaps[j] = np.abs(gap.mean(0)) * np.sqrt(count / spread)
        # A skewed score of few draws strays further than a normal one, by about one draw's worth.
        excess = np.abs(score.sum(0)) - 3 * np.abs(score).max(0)
        drifts = np.where(edge, 0, np.nan_to_num(excess / np.sqrt(count * information)))
    usable = settled & ~edge
    gaps = np.where(np.outer(usable, usable), np.nan_to_num(gaps), 0)

    found = [Finding(CHECKS[0], True, "")]
    caveat = ""
    if edge.any():
        caveat = (
            f"The support depends on {owners(layout, edge)}, so the identities do not apply there."
        )
    if (drifting := drifts > _limit(size)).any():
        detail = (
            f"Over the draws of {sampler}, the score of {owners(layout, drifting)} is "
            f"{drifts.max():.0f} standard errors from zero. Either the two describe different "
            f"distributions, or {likelihood} lacks a term that depends on the parameters."
        )
        return [*found, Finding(CHECKS[1], False, detail, suspects)]
    found.append(Finding(CHECKS[1], None if edge.all() else True, caveat))
    if (unequal := gaps > _limit(size * len(columns))).any():
        detail = (
            f"Over the draws of {sampler}, the variance of the score of "
            f"{owners(layout, unequal.any(1))} differs from the curvature by {gaps.max():.0f} "
            f"standard errors. The draws have another spread or shape than {likelihood} implies, "
            "as when one random key is used twice."
        )
        return [*found, Finding(CHECKS[2], False, detail, suspects)]
    if (thin := ~settled & ~edge).any():
        caveat = f"Too few draws bear on {owners(layout, thin)} to test the information there."
    return [*found, Finding(CHECKS[2], True if usable.any() else None, caveat)]


def _limit(tests: int) -> float:
    return float(-ndtri(_FALSE_ALARM / (2 * max(tests, 1))))
