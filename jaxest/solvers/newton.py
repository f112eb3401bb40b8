"""A scaled trust-region Newton ascent that certifies the peaks it finds.

Derivatives are taken along a basis that the last step's curvature has whitened. At a regular
peak the next curvature is therefore the identity. On a ridge, a plateau or the way to a limit
it never settles, whatever the units. That is the whole test, and it costs no extra pass.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxest.solvers.control import choose
from jaxest.solvers.derivatives import Local
from jaxest.solvers.linalg import dot, norm, scatter
from jaxest.solvers.trust import gain_of, trust_step

LOOSE = 400.0  # the variance of a logarithm that the objective hardly feels
_STEADY = 0.1  # the largest relative change in curvature over a step that ends at a peak
_QUIET = 0.03  # in standard errors; rounding noise can outweigh the gain of a shorter step
_CUBIC_RATE = 2**-1.5  # how each step, in standard errors, compares with the last on a cubic
_FAR = 40.0  # a logarithm this large that is still steep has no end in sight
_UNRESOLVED = 0.1  # in standard errors; the spacing of floats is no longer negligible


class Outcome(IntEnum):
    """Why an ascent ended."""

    RUNNING = 0
    PEAK = 1  # no gradient, and curvature that is definite and settled
    LEVEL = 2  # nothing left to gain, but not a regular peak
    KINKED = 3  # the gradient jumps over the shortest step
    STALLED = 4
    BLOCKED = 5  # the shortest step uphill is not finite
    RUNAWAY = 6  # still rising where floats give out
    EXHAUSTED = 7
    NO_VALUE = 8  # at the start
    NO_SLOPE = 9  # at the start


class Pace(NamedTuple):
    """How readily the trust region grows."""

    first_radius: Any  # as a share of the root of the objective
    fading: Any  # the most that a coordinate's scale may fall in a step
    growth: Any
    log_step: Any  # a longer step in a logarithm is apt to land on a plateau


BOLD = Pace(1.0, 1.25, 4.0, 3.0)
CAUTIOUS = Pace(0.02, 1.0, 2.0, 0.5)


class Ascent(NamedTuple):
    """Where an ascent ended. At a peak, `basis @ basis.T` is the inverse curvature."""

    point: Array
    value: Array
    basis: Array
    inverse_basis: Array
    outcome: Array
    iterations: Array
    measured: Array  # where the curvature was taken, which at a peak is one tiny step back
    refused: Array  # the last point tried and not accepted
    sharpness: Array  # the root of each coordinate's curvature
    sharpest: Array  # its largest value on the way
    decrement: Array  # the last step's length in standard errors; infinite unless it was pure
    streak: Array  # how many steps in a row were accepted at the end

    @staticmethod
    def before(start: Array) -> "Ascent":
        """An ascent that has not begun."""
        zeros, eye = jnp.zeros_like(start), jnp.eye(len(start), dtype=start.dtype)
        zero, count = jnp.zeros((), start.dtype), jnp.zeros((), int)
        return Ascent(
            start, zero, eye, eye, count, count - 1, start, start, zeros, zeros, zero, count
        )


class _Site(NamedTuple):
    """A point, and the quadratic model there along `basis`."""

    point: Array
    local: Local
    basis: Array
    inverse: Array

    def gradient(self) -> Array:
        return dot(self.inverse.T, self.local.gradient)

    def sharpness(self) -> Array:
        return jnp.sqrt(jnp.abs(jnp.sum(self.inverse * dot(self.local.curvature, self.inverse), 0)))

    def rounding(self, tol: Array) -> Array:
        """The least gain that is worth a step."""
        return 8 * jnp.finfo(self.point.dtype).eps * jnp.abs(self.local.value) + tol**2 / 2


class _State(NamedTuple):
    ascent: Ascent
    site: _Site
    scale: Array
    radius: Array
    trial: Array
    gain: Array  # expected of the trial
    pure: Array
    was_steady: Array
    obstacle: Array
    ceiling: Array  # a little above the last height at which a logarithm was loose
    surplus: Array  # the recent gains, less what is negligible for the distance in the logarithms
    last_widths: Array  # the basis's diagonal, when there was last a gain worth the name


class _Trial(NamedTuple):
    """What became of a trial point."""

    accepted: Array
    finite: Array
    ratio: Array  # of the actual to the expected gain
    drift: Array
    steady: Array
    quiet: Array


def _judge(old: _State, new: Local, tol: Array) -> _Trial:
    site, eps = old.site, jnp.finfo(old.trial.dtype).eps
    finite = jnp.isfinite(new.value + jnp.sum(new.gradient) + jnp.sum(new.curvature))
    drift = norm(new.curvature - jnp.eye(len(old.trial), dtype=old.trial.dtype))
    steady = old.pure & (drift < _STEADY)
    actual = new.value - site.local.value
    noise = old.pure * site.rounding(tol) + eps * jnp.sum(
        old.ascent.sharpness * jnp.abs(site.point)
    )
    hush = jnp.maximum(_QUIET, 10 * noise)
    quiet = steady & (old.ascent.decrement < hush) & (actual > -hush)
    ratio = jnp.where(finite, jnp.where(quiet, 1, (actual + noise) / (old.gain + noise)), -1)
    accepted = finite & ((old.ascent.iterations < 0) | (ratio > 1e-4))
    return _Trial(accepted, finite, ratio, drift, steady, quiet)


def _region(
    old: _State, site: _Site, trial: _Trial, logarithmic: Array, pace: Pace, tol: Array
) -> tuple[Array, Array]:
    """Each coordinate's scale, and the radius in standard errors: roots of the objective."""
    first, height = old.ascent.iterations < 0, jnp.sqrt(1 + jnp.abs(site.local.value))
    scale = jnp.maximum(site.sharpness(), jnp.abs(site.gradient()) / height)
    remembered = old.scale / jnp.where(trial.accepted, pace.fading, 1)
    scale = jnp.maximum(scale, jnp.where(first, 0, remembered))
    scale = jnp.where(logarithmic, jnp.maximum(scale, 0.1), scale)
    scale = jnp.where(scale > 0, scale, 1 / jnp.maximum(jnp.abs(site.point), 1))
    length = norm(scale * (old.trial - old.site.point))
    growth = jnp.where(jnp.abs(trial.ratio - 1) < 0.05, pace.growth, 2.0 * (trial.ratio > 0.75))
    earned = jnp.where(old.gain > 10 * old.site.rounding(tol), growth * length, 0)
    radius = jnp.minimum(jnp.maximum(old.radius, earned), 10 * (height + length))
    radius = jnp.where(trial.ratio > 0.25, radius, length / 3)
    return scale, jnp.where(first, pace.first_radius * height, radius)


def looseness(basis: Array, logarithmic: Array) -> Array:
    """The largest variance of a logarithm."""
    return jnp.max(jnp.where(logarithmic, jnp.sum(basis**2, 1), 0))


def ascend(
    evaluate: Callable[[Array, Array], Local],
    start: Array,
    logarithmic: Array,
    max_iter: Array,
    tol: Array,
    pace: Pace = BOLD,
    wary: Array | bool = False,
) -> Ascent:
    """Climb from `start` until a step is shorter than `tol` standard errors.

    `evaluate(point, basis)` expands the objective. `logarithmic` marks the coordinates that
    have an absolute scale, as a logarithm does; the others are scaled by their curvature.
    A `wary` ascent expects rounding noise where a logarithm is loose, as on the way to a limit.
    There it ends level at the first surprise, before it can climb on the noise.
    """
    eps, dither = jnp.finfo(start.dtype).eps, tol / 30
    crowd = jnp.sqrt(jnp.maximum(jnp.sum(logarithmic) / 4, 1))

    def iterate(old: _State) -> _State:
        before, first = old.ascent, old.ascent.iterations < 0
        tried = _Site(
            old.trial, evaluate(old.trial, before.basis), before.basis, before.inverse_basis
        )
        trial = _judge(old, tried.local, tol)
        site = choose(trial.accepted | first, tried, old.site)
        point, local, basis, inverse = site
        gradient, sharpness, rounding = site.gradient(), site.sharpness(), site.rounding(tol)
        jump = norm((tried.gradient() - gradient) / old.scale)
        obstacle = jnp.where(jump > _QUIET, Outcome.KINKED, Outcome.STALLED)
        obstacle = jnp.where(trial.finite, obstacle, Outcome.BLOCKED)
        obstacle = jnp.where(trial.accepted, old.obstacle, obstacle).astype(int)

        scale, radius = _region(old, site, trial, logarithmic, pace, tol)
        exposed = wary & (old.site.local.value < old.ceiling)
        log_step = crowd * jnp.minimum(pace.log_step, jnp.where(exposed, 1.2, jnp.inf))
        reach = jnp.minimum(radius / scale, jnp.where(logarithmic, log_step, jnp.inf))[:, None]
        step = trust_step(local, basis / reach, inverse * reach.T, rounding / 2)
        next_basis, next_inverse = dot(basis, step.inverse_root), dot(step.root, inverse)
        decrement = norm(dot(step.root, step.z))
        # A tiny push in every direction makes the next curvature speak for all of them.
        push = dither * dot(step.inverse_root, scatter(len(start), before.iterations))
        push = push / jnp.maximum(norm(dot(basis / reach, push)), 1)
        # A point of inflection draws Newton's method in at a telltale rate. Step over it.
        vault = jnp.abs(decrement / before.decrement - _CUBIC_RATE) < 0.03
        vault &= step.pure & trial.accepted & ~trial.steady & (decrement < 1e-2)
        z = jnp.where(vault, 3, 1) * step.z + jnp.where(step.pure, push, 0)
        next_trial = point + dot(basis, z)

        spacing = dot(jnp.abs(next_inverse), jnp.abs(point))
        resolution = eps * norm(jnp.where(step.pure, spacing, sharpness * point))
        long_enough = before.decrement > 10 * dither
        yet_to_drift = decrement * trial.drift / jnp.maximum(before.decrement, dither)
        # A step that leaves most of its slope behind shows a wrong curvature, and not noise.
        short = dot(gradient, point - old.site.point) > before.decrement**2 / 2
        close = (decrement <= jnp.maximum(tol / 10, resolution)) | ~short & (
            ((yet_to_drift <= tol / 3) & (decrement**2 <= tol))
            | (trial.quiet & long_enough & (decrement > before.decrement / 2))  # only noise is left
        )
        steady = trial.accepted & trial.steady
        peak = step.pure & close & steady & (long_enough | old.was_steady)
        # Far out on a plateau, the slope rounds to zero while the curvature rounds to a constant.
        widths = next_basis.diagonal()
        last_widths = jnp.where(first | (step.gain > _QUIET**2 / 2), widths, old.last_widths)
        melted = (widths > 12 * last_widths) & (widths * before.sharpest > eps**-0.22)
        tiny = jnp.maximum(decrement, before.decrement) <= jnp.maximum(tol, resolution)
        cramped = (step.gain <= rounding) | (next_trial == point).all()
        spent = jnp.where(step.pure, old.pure & ~trial.steady & tiny, cramped)

        slope = norm(gradient / scale)
        stuck = ~step.pure & (slope > 1e3 * tol) & (radius < _QUIET)
        outward = logarithmic & (gradient * jnp.sign(point) > 0.1)
        far = jnp.max(jnp.where(outward, jnp.abs(point), 0))
        huge = (far > _FAR) | (jnp.max(sharpness) > 1e30) | (local.value > 1e30)
        # Many rows resolve a location far finer than their own spread. A log scale's error tells
        # how many there are, and only a spread of a few floats is a collapse.
        loosest = looseness(next_basis, logarithmic)
        blocked = (obstacle == Outcome.BLOCKED) & ~step.pure
        leeway = jnp.where(spent | blocked | (loosest == 0), 1, jnp.maximum(lax.rsqrt(loosest), 1))
        # Across a narrow valley the gradient is steep, however little is gained along it.
        travel = jnp.max(jnp.where(logarithmic, jnp.abs(point - old.site.point), 0))
        rise = jnp.where(first, 0, jnp.minimum(local.value - old.site.local.value, 1))
        surplus = 0.9 * old.surplus + rise - 0.03 * travel
        funnel = (far > 5 * _FAR) & ~first | (far > _FAR) & (before.iterations > 200)
        runaway = (
            ((resolution > _UNRESOLVED * leeway) & (peak | spent | (slope < 30)))
            | (spent & stuck & (obstacle == Outcome.BLOCKED) & huge)
            | ((local.value > 1e100) & ~first)
            | ((jnp.max(sharpness) > 1e100) & (local.value > 0))
            | (funnel & (surplus >= 0))
        )
        adrift = exposed & trial.finite & (jnp.abs(trial.ratio - 1.25) > 1)
        loose = (loosest > LOOSE) & (step.gain < 1 / LOOSE)
        ceiling = jnp.where(loose, local.value + 4 / LOOSE, old.ceiling)
        iterations = before.iterations + 1
        exhausted = (iterations >= max_iter) | (far > 5 * _FAR) & ~first
        outcome = jnp.where(exhausted, Outcome.EXHAUSTED, Outcome.RUNNING)
        for applies, ending in (  # the last that applies wins
            (spent, jnp.where(stuck, obstacle, Outcome.LEVEL)),
            (adrift, Outcome.LEVEL),
            (peak, jnp.where(wary & melted.any(), Outcome.LEVEL, Outcome.PEAK)),
            (runaway, Outcome.RUNAWAY),
            (first & ~trial.finite, Outcome.NO_SLOPE),
            (first & ~jnp.isfinite(local.value), Outcome.NO_VALUE),
        ):
            outcome = jnp.where(applies, ending, outcome)
        ascent = Ascent(
            jnp.where(peak, point + dot(basis, step.z), point),
            jnp.where(peak, local.value + step.gain, local.value),
            next_basis,
            next_inverse,
            outcome.astype(int),
            iterations,
            point,
            jnp.where(trial.accepted, before.refused, old.trial),
            sharpness,
            jnp.maximum(sharpness, before.sharpest),
            jnp.where(step.pure, decrement, jnp.inf),
            jnp.where(trial.accepted, before.streak + 1, 0),
        )
        gain = jnp.where(vault, step.gain, gain_of(local, z))
        return _State(
            ascent, site, scale, radius, next_trial, gain, step.pure, steady, obstacle, ceiling,
            surplus, last_widths,
        )  # fmt: skip

    ascent, no = Ascent.before(start), jnp.zeros((), bool)
    zero, eye = ascent.value, ascent.basis
    site = _Site(start, Local(zero, ascent.sharpness, eye), eye, eye)
    obstacle = ascent.outcome + Outcome.STALLED
    scale = jnp.ones_like(start)
    state = _State(
        ascent, site, scale, zero, start, zero, no, no, obstacle, zero - jnp.inf, zero, scale
    )
    return lax.while_loop(lambda s: s.ascent.outcome == Outcome.RUNNING, iterate, state).ascent
