"""Where a smaller model lies in a larger one: on which limits of its parameters, if any."""

from collections.abc import Callable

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


def null_limits(small: Fit, large: Fit) -> list[str]:
    """The free elements of `large` that are on a limit under the null hypothesis `small`."""
    layout, (lower, upper) = small.layout, small.layout.bounds
    values = stacked(small, small.solution.values)
    on_limit = np.flatnonzero(layout.fixed & ((values == lower) | (values == upper)).all(0))
    freed = [layout.names[k] for k in on_limit if layout.names[k] in large.names]
    if large.problems.groups[0].form.effects:
        freed += _added(small, large, _is_variance)
    return freed or _limiting_family(small, large)


def lost_under_null(small: Fit, large: Fit) -> bool:
    """Whether an effect vanishes that has parameters beside its variances and correlations."""
    other = lambda slot: slot.constraint.elementwise & ~_is_variance(slot)
    return bool(_added(small, large, _is_variance) and _added(small, large, other))


def _is_variance(slot: Slot) -> np.ndarray:
    lower, upper = slot.constraint.bounds(slot.shape)
    return (lower == 0) & np.isinf(upper)


def _added(small: Fit, large: Fit, kind: Callable[[Slot], np.ndarray]) -> list[str]:
    """The elements of this kind, among the parameters of effects, that `large` has more of."""

    def of(fit: Fit) -> list[str]:
        layout = fit.layout
        if not fit.problems.groups[0].form.effects:
            return []
        fit.require_unchanged()
        places = (
            layout.locate(x)[kind(layout.slots[x])] for x in hidden_parameters(fit.problems)[0]
        )
        return [layout.names[k] for own in places for k in own]

    own, wide = of(small), of(large)
    # They are counted, since a name may change when another term joins it.
    new = [name for name in wide if name not in own and name in large.names]
    return new[len([name for name in own if name not in wide]) :]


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
