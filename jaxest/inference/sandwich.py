"""Standard errors that stay valid when the model is wrong."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.tracing import namespace, tracing
from jaxest._types import Column
from jaxest.core.data.padding import bucket
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError, ModelError
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.sandwich import Sandwich
from jaxest.estimate.solution import Solution
from jaxest.inference.effects.groups import group_codes
from jaxest.inference.guards import caution, require_estimate
from jaxest.inference.leverage import corrected, label_moments, lone_directions, unit_parts
from jaxest.inference.quantity import information_factor
from jaxest.inference.rows import (
    cluster_codes,
    has_scores,
    host_weights,
    row_count,
    row_scores,
    scores,
    term_count,
    term_weights,
)

_POWERS = {"CR2": 0.5, "HC2": 0.5, "CR3": 1.0, "HC3": 1.0}  # of one less the leverage
_NEARLY_SINGULAR = 1e-4  # of the scores' variance under the model, or of their largest
_MOST_NUMBERS = 1 << 27  # in the information matrices of all the units


def robust(
    fit: Fit,
    clusters: Column | str | None = None,
    *,
    sampling_weights: bool = False,
    adjust: bool | str = False,
) -> Fit:
    """The same fit with the sandwich covariance.

    Args:
        fit: A fit, single or batched. A model of dependent rows needs `log_likelihood_terms`.
        clusters: A label for each row, or the name of a column of them. Rows with the same label
            may be dependent. With m clusters, limits are from t with m - 1 degrees of freedom.
            With random effects, the default is their independent groups.
        sampling_weights: Whether the fit's weights are inverse sampling probabilities, which
            enter the scores' variance squared. By default they are frequencies.
        adjust: A correction for few clusters or rows. "CR2" is Bell and McCaffrey's and "CR3" the
            one-step jackknife, both with Satterthwaite's t limits; "HC2" and "HC3" are the same.
            True multiplies the covariance by m / (m - 1).

    Returns:
        A fit with the same estimates, whose errors carry over to what is derived from it. An error
        that the sandwich cannot estimate is NaN, with an `EstimationWarning`.

    Raises:
        ModelError: If the likelihood has no term for each row or step.
        DataError: If a single fit reached no maximum, or has no weights for `sampling_weights`.
        ValueError: If `adjust` names no correction.

    Examples:
        >>> fit = jx.mle(jx.Exponential(), [1.0, 2.0, 3.0, 2.0])
        >>> print(round(fit.se["rate"], 3), round(jx.robust(fit).se["rate"], 3))
        0.25 0.088
    """
    require_estimate(fit, "robust", traceable=True)
    if isinstance(problem := fit.problems.groups[0], Mixed):
        problem.require_groups("jx.robust", "Use jx.bootstrap(fit, parametric=True).")
        if sampling_weights:
            raise DataError("With random effects, weights repeat a row within its group.")
    elif not has_scores(fit):
        raise ModelError(
            f"Robust errors need a score for each row, but {fit.layout.title} defines its "
            "likelihood on the whole data. Define log_likelihood_terms(data), with one term for "
            "each step or independent group."
        )
    if sampling_weights and fit.problems.groups[0].weights is None:
        raise DataError("sampling_weights=True marks the fit's weights, but this fit has none.")
    if isinstance(adjust, str) and adjust.upper() not in _POWERS:
        raise ValueError(f"adjust must be True, 'CR2', 'CR3', 'HC2' or 'HC3', and is {adjust!r}.")
    codes = unit_codes(fit, clusters)
    codes = codes if codes is None or fit.batched else codes[0]
    sandwich = _sandwich(fit, codes, np.bool_(sampling_weights), adjust)

    errors = f"the {f'{adjust.upper()} ' if isinstance(adjust, str) else ''}sandwich estimator"
    if codes is not None:
        errors += f" over {'' if fit.batched else f'{codes.max() + 1:,} '}"
        errors += "groups" if clusters is None else "clusters"
    errors += " with sampling weights" * bool(sampling_weights)
    # The basis stays that of the likelihood, which refits and a second call to robust need.
    solution = fit.dense._replace(factor=sandwich.factor @ sandwich.root)
    fit = dataclasses.replace(
        fit, solution=solution, errors=errors, sandwich=sandwich, adjust=adjust
    )
    for text in () if tracing() else fit.withheld_errors():
        caution(text)
    return fit


def _sandwich(fit: Fit, codes: Any, squared: Any, adjust: bool | str) -> Sandwich:
    xp, each, room, df, leverage = namespace(), (fit.dense, codes), None, None, None
    if codes is None:
        factor, spread, units = fit.map(_by_rows, squared, fit.dense)
        noise = xp.diagonal(spread, 0, -1, -2).max(-1, initial=0)
    else:
        units, room = codes.max(-1) + 1, bucket(int(codes.max()) + 1)
        factor, spread, noise = fit.map(_by_clusters(room), None, each)
        df = np.asarray(units - 1.0)
    with np.errstate(all="ignore"):
        sizes, axes = _decomposed(spread, units)
        lone = xp.zeros_like(spread)
        least = _NEARLY_SINGULAR * sizes.max(-1, initial=1, keepdims=True)
        if tracing() or (sizes < least).any():
            lone = lone_directions(fit.map(label_moments, None, each))
        if isinstance(adjust, str):
            room = room or _most_terms(fit)
            if room * spread.size > _MOST_NUMBERS:
                raise DataError(
                    f"adjust={adjust!r} needs a matrix for each of {np.max(units):,.0f} clusters "
                    "or rows, which is too much memory. With so many, use adjust=True."
                )
            parts = fit.map(unit_parts(room), squared, each)
            spread, leverage = corrected(parts, _POWERS[adjust.upper()])
            sizes, axes = _decomposed(spread, units)
        elif adjust:
            sizes = sizes * (units / (units - 1))[..., None]
        root = axes * xp.sqrt(sizes)[..., None, :] @ xp.swapaxes(axes, -1, -2)
    return Sandwich(factor, root, lone, xp.sqrt(noise), df, leverage, codes)


def _most_terms(fit: Fit) -> int:
    places = fit.problems.places
    firsts = [0] if places is None else np.unique(places.group, return_index=True)[1]
    return max(term_count(fit.problems.member(int(k)).groups[0]) for k in firsts)


def _decomposed(spread: Any, units: Any) -> tuple[Any, Any]:
    """Eigenvalues and axes of the scores' covariance; NaN for a dataset that has none."""
    xp = namespace()
    usable = xp.isfinite(spread).all((-1, -2)) & (units > 1)
    sizes, axes = xp.linalg.eigh(xp.where(usable[..., None, None], spread, 0))
    return xp.where(usable[..., None], xp.maximum(sizes, 0), np.nan), axes


def _by_rows(problem: Problem, solution: Solution, squared: Array) -> tuple[Array, Array, Array]:
    def sums(columns: tuple[Array, ...], weights: Array | None) -> tuple[Array, Array]:
        found = scores(problem, solution.free, solution.basis, columns)
        if weights is None:
            return found.T @ found, jnp.asarray(len(found), float)
        counts = jnp.where(squared, weights > 0, weights)
        return found.T * jnp.where(squared, weights**2, weights) @ found, counts.sum()

    spread, units = problem.total(sums)
    return information_factor(problem, solution), spread, units


@functools.cache
def _by_clusters(room: int) -> Any:
    def by_clusters(problem: Problem, each: tuple[Solution, Array], _: None) -> tuple[Array, ...]:
        solution, codes = each
        found = row_scores(problem, solution) * term_weights(problem)[:, None]
        totals = jax.ops.segment_sum(found, codes[: len(found)], room)
        noise = (found**2).sum(0).max(initial=0)
        return information_factor(problem, solution), totals.T @ totals, noise

    return by_clusters


def unit_codes(fit: Fit, clusters: Any) -> np.ndarray | None:
    """The cluster of each stored row, or term, of each dataset; None if they are independent."""
    if isinstance(fit.problems.groups[0], Mixed):
        return group_codes(fit, clusters)
    if clusters is None:
        return None
    members = [fit.problems.member(k).groups[0] for k in range(len(fit) if fit.batched else 1)]
    first = members[0]
    if not first.form.rowwise:
        ragged = fit.problems.places is not None
        lengths = list(map(term_count, members)) if ragged else [term_count(first)] * len(members)
        return cluster_codes(fit, clusters, lengths)
    if tracing():  # lengths and weights may be unknown, so the labels are taken as they come
        codes = cluster_codes(fit, clusters, [np.shape(clusters)[-1]] * len(members))
    else:
        live = lambda k: host_weights(members[k]) > 0
        codes = cluster_codes(fit, clusters, list(map(row_count, members)), live)
    return np.pad(codes, [(0, 0), (0, max(p.rows for p in fit.problems.groups) - codes.shape[1])])
