"""Where a smaller model lies in a larger one: on which limits of its parameters, if any."""

from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxest.core.errors import ModelError
from jaxest.core.links import link, unlink
from jaxest.core.problem import Problem
from jaxest.core.slot import Slot
from jaxest.estimate.effects.start import hidden_parameters
from jaxest.estimate.fit import Fit
from jaxest.inference.guards import has_estimate
from jaxest.inference.refits import stacked, unstacked

_NEAR = 18  # in logarithms: as good as the limit, yet short of where a density loses its digits
_SAME = 1e-3  # in units of log-likelihood


class Nesting(NamedTuple):
    """How the null hypothesis lies in the larger model.

    Attributes:
        limits: The larger model's free elements that are then on a limit.
        lost: Whether an effect vanishes that has parameters beside its variances and correlations.
    """

    limits: list[str]
    lost: bool


def nesting(small: Fit, large: Fit) -> Nesting:
    """Of the null hypothesis `small` in `large`."""
    layout, (lower, upper) = small.layout, small.layout.bounds
    values = stacked(small, small.solution.values)
    on_limit = np.flatnonzero(layout.fixed & ((values == lower) | (values == upper)).all(0))
    freed = [layout.names[k] for k in on_limit if layout.names[k] in large.names]
    variances, others = _added(small, large)
    return Nesting(freed + variances or _limiting_family(small, large), bool(variances and others))


def _is_variance(slot: Slot) -> np.ndarray:
    lower, upper = slot.constraint.bounds(slot.shape)
    return (lower == 0) & np.isinf(upper)


def _of_effects(fit: Fit) -> tuple[list[str], list[str]]:
    """The variances of the effects, and their other elements apart from correlations."""
    layout, variances, others = fit.layout, [], []
    if fit.problems.groups[0].form.effects:
        fit.require_unchanged()
        for name in hidden_parameters(fit.problems)[0]:
            slot, places = layout.slots[name], layout.locate(name)
            is_variance = _is_variance(slot)
            variances += [layout.names[k] for k in places[is_variance]]
            others += [layout.names[k] for k in places[slot.constraint.elementwise & ~is_variance]]
    return variances, others


def _added(small: Fit, large: Fit) -> list[list[str]]:
    """The elements of each of those two kinds that `large` has more of."""
    if not large.problems.groups[0].form.effects:
        return [[], []]

    def more(own: list[str], wide: list[str]) -> list[str]:
        # They are counted, since a name may change when another term joins it.
        new = [name for name in wide if name not in own and name in large.names]
        return new[len([name for name in own if name not in wide]) :]

    return list(map(more, _of_effects(small), _of_effects(large), strict=True))


def _limiting_family(small: Fit, large: Fit) -> list[str]:
    """The element whose limit turns `large` into `small`, as a dispersion's gives a Poisson."""
    own, wide, (lower, upper) = small.layout, large.layout, large.layout.bounds
    new = [k for k, name in enumerate(wide.names) if name not in own.names]
    bounded = [k for k in new if np.isfinite([lower[k], upper[k]]).any() and not wide.held[k]]
    if wide.size != own.size + 1 or not bounded or large.problems.groups[0].form.has_labels:
        return []
    try:
        large.require_unchanged()
    except ModelError:  # the test itself needs no code
        return []
    null, estimate = (stacked(fit, fit.solution.values) for fit in (small, large))
    points = []
    for k in bounded:
        # The other elements are matched by name, or else in order.
        spare = (j for j, name in enumerate(own.names) if name not in wide.names)
        others = [name for j, name in enumerate(wide.names) if j != k]
        places = [own.names.index(n) if n in own.names else next(spare, 0) for n in others]
        for side in (-1, 1):
            with np.errstate(all="ignore"):
                start = np.clip(side * link(estimate[:, k], lower[k], upper[k]), 0, _NEAR / 2)
                near = unlink(side * (start + _NEAR), lower[k], upper[k])
            points.append(np.insert(null[:, places], k, near, 1))
    heights = stacked(large, large.map(_heights, None, unstacked(large, np.stack(points, 1))))
    same = abs(heights - stacked(small, small.loglik)[:, None]) < _SAME
    usable = stacked(small, has_estimate(small))
    return [
        wide.names[bounded[k // 2]]
        for k in np.flatnonzero(2 * same[usable].sum(0) > usable.sum())[:1]
    ]


def _heights(problem: Problem, points: Array, _: None) -> Array:
    return lax.map(lambda values: problem.loglik(problem.layout.unravel(values)), points)
