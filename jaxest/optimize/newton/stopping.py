"""Whether Newton's method has ended, and why. `old` and `new` are its states around a step."""

from typing import Any

import numpy as np

from jaxest._runtime.tracing import namespace
from jaxest.optimize import thresholds as th
from jaxest.optimize.control import choose, first_of
from jaxest.optimize.linalg import inner, matvec, norm
from jaxest.optimize.newton.state import Options, Outcome, Proposal, State, Trial


def outcome_of(
    old: State,
    new: State,
    trial: Trial,
    proposal: Proposal,
    exposed: Any,
    loosest: Any,
    options: Options,
) -> tuple[Any, Any]:
    """The outcome, and whether the last step ends at a peak, which floats may not resolve."""
    xp, site, tol, first = namespace(), new.site, options.tol, old.iterate.iterations < 0
    spacing = matvec(abs(proposal.inverse_basis), abs(site.point))
    spacing = choose(new.pure, spacing, site.sharpness * site.point)
    resolution = np.finfo(site.point.dtype).eps * norm(spacing)
    peak = _at_peak(old, new, trial, proposal.decrement, resolution, tol)

    tiny = xp.maximum(proposal.decrement, old.iterate.decrement) <= xp.maximum(tol, resolution)
    cramped = (proposal.step.gain <= site.least_gain) | (new.trial == site.point).all(0)
    spent = choose(new.pure, old.pure & ~trial.steady & tiny | (new.idle > th.IDLE_STEPS), cramped)
    slope = norm(site.gradient / new.scale)
    stuck = spent & ~new.pure & (slope > th.STEEP * tol) & (new.radius < th.QUIET)
    surprised = (trial.ratio < th.SURPRISE[0]) | (trial.ratio > th.SURPRISE[1])

    # Many rows resolve a location far finer than their own spread. A log scale's error tells
    # how many there are, and only a spread of a few floats is a collapse.
    blocked = (new.obstacle == int(Outcome.BLOCKED)) & ~new.pure
    leeway = choose(spent | blocked | (loosest == 0), 1.0, xp.maximum(loosest**-0.5, 1))
    unresolved = (resolution > th.UNRESOLVED * leeway) & (peak | spent | (slope < th.GENTLE))
    outward = options.logarithmic & (site.gradient * xp.sign(site.point) > th.OUTWARD)
    far = xp.where(outward, abs(site.point), 0).max(0)
    farthest = (far > th.FARTHEST) & (new.iterate.iterations >= th.FARTHEST_STEPS)
    endings = [
        (first & ~xp.isfinite(site.local.value), Outcome.NO_VALUE),
        (first & ~trial.finite, Outcome.NO_SLOPE),
        (unresolved | _overflowing(old, new, far, farthest, stuck & blocked), Outcome.RUNAWAY),
        (peak, Outcome.PEAK),
        (exposed & trial.finite & surprised, Outcome.LEVEL),
        (stuck, new.obstacle),
        (spent, Outcome.LEVEL),
        ((new.iterate.iterations >= options.max_iter) | farthest, Outcome.EXHAUSTED),
    ]
    return first_of(endings, old.iterate.outcome), peak


def _at_peak(old: State, new: State, trial: Trial, length: Any, resolution: Any, tol: Any) -> Any:
    """Whether the curvature held over the last step, and the next leaves nothing to gain."""
    xp, last, dither = namespace(), old.iterate.decrement, th.DITHER * tol
    telling = last > th.CLEAR * dither  # else two steps must show that the curvature holds
    left = length * trial.drift / xp.maximum(last, dither)
    converged = (left <= tol / 3) & (length**2 <= tol)
    only_noise = trial.quiet & telling & (length > last / 2)
    # A step that leaves most of its slope behind shows a wrong curvature, and not noise.
    short = inner(new.site.gradient, new.site.point - old.site.point) > last**2 / 2
    close = (length <= xp.maximum(tol / th.CLEAR, resolution)) | ~short & (converged | only_noise)
    return new.pure & close & new.was_steady & (telling | old.was_steady)


def _overflowing(old: State, new: State, far: Any, farthest: Any, blocked: Any) -> Any:
    """Whether the objective still rises where floats give out. `far` is the largest logarithm."""
    value, sharpness = new.site.local.value, new.site.sharpness.max(0)
    huge = (far > th.FAR) | (sharpness > th.HUGE) | (value > th.HUGE)
    funnel = farthest | (far > th.FAR) & (old.iterate.iterations > th.FUNNEL_STEPS)
    return (
        (blocked & huge)
        | ((value > th.OVERFLOWING) & (old.iterate.iterations >= 0))
        | ((sharpness > th.OVERFLOWING) & (value > 0))
        | (funnel & (new.surplus >= 0))
    )
