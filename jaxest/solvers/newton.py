"""A scaled trust-region Newton ascent that certifies the peaks it finds.

Derivatives are taken along a basis that the last step's curvature has whitened. At a regular
peak the next curvature is therefore the identity. On a ridge, a plateau or the way to a limit
it never settles, whatever the units. That is the whole test, and it costs no extra pass.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxest.solvers.control import choose
from jaxest.solvers.derivatives import Local
from jaxest.solvers.linalg import dot, norm, scatter
from jaxest.solvers.trust import gain_of, trust_step

_STEADY = 0.1  # the largest relative change in curvature over a step that ends at a peak
_QUIET = 0.03  # in standard errors; rounding noise can outweigh the gain of a shorter step
_LOG_STEP = 3.0  # a longer step in a logarithm is apt to land on a plateau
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


class Ascent(NamedTuple):
    """Where an ascent ended. At a peak, `basis @ basis.T` is the inverse curvature."""

    point: Array
    value: Array
    basis: Array
    inverse_basis: Array
    outcome: Array
    iterations: Array
    refused: Array  # the last point tried and not accepted
    sharpness: Array  # the root of each coordinate's curvature
    sharpest: Array  # its largest value on the way
    decrement: Array  # the length of the last step, in standard errors


class _State(NamedTuple):
    ascent: Ascent
    point: Array
    local: Local
    basis: Array
    inverse_basis: Array
    scale: Array
    radius: Array
    trial: Array
    gain: Array
    pure: Array
    was_steady: Array
    obstacle: Array
    noise: Array  # how far rounding may move the value


def ascend(
    evaluate: Callable[[Array, Array], Local],
    start: Array,
    logarithmic: Array,
    max_iter: Array,
    tol: Array,
) -> Ascent:
    """Climb from `start` until a step is shorter than `tol` standard errors.

    `evaluate(point, basis)` expands the objective. `logarithmic` marks the coordinates that
    have an absolute scale, as a logarithm does; the others are scaled by their curvature.
    """
    size, dtype = len(start), start.dtype
    eye, eps = jnp.eye(size, dtype=dtype), jnp.finfo(dtype).eps
    log_step = _LOG_STEP * jnp.sqrt(jnp.maximum(jnp.sum(logarithmic) / 4, 1))
    dither = tol / 30

    def iterate(old: _State) -> _State:
        new = evaluate(old.trial, old.ascent.basis)
        first = old.ascent.iterations < 0
        finite = jnp.isfinite(new.value + jnp.sum(new.gradient) + jnp.sum(new.curvature))

        # Judge the trial point.
        drift = norm(new.curvature - eye)
        steady = old.pure & (drift < _STEADY)
        actual = new.value - old.local.value
        noise = old.noise
        hush = jnp.maximum(_QUIET, 10 * noise)
        quiet = steady & (old.ascent.decrement < hush) & (actual > -hush)
        ratio = jnp.where(finite, (actual + noise) / (old.gain + noise), -1)
        accept = finite & (first | quiet | (ratio > 1e-4))
        point, local, basis, inverse = choose(
            accept | first,
            (old.trial, new, old.ascent.basis, old.ascent.inverse_basis),
            (old.point, old.local, old.basis, old.inverse_basis),
        )
        gradient = dot(inverse.T, local.gradient)
        jump = norm((dot(old.ascent.inverse_basis.T, new.gradient) - gradient) / old.scale)
        obstacle = jnp.where(jump > _QUIET, Outcome.KINKED, Outcome.STALLED)
        obstacle = jnp.where(accept, old.obstacle, jnp.where(finite, obstacle, Outcome.BLOCKED))

        # Shape the trust region. A radius is in standard errors, so in roots of the objective.
        height = jnp.sqrt(1 + jnp.abs(local.value))
        sharpness = jnp.sqrt(jnp.abs(jnp.sum(inverse * dot(local.curvature, inverse), 0)))
        scale = jnp.maximum(sharpness, jnp.abs(gradient) / height)
        scale = jnp.where(first, scale, jnp.maximum(scale, old.scale / jnp.where(accept, 2, 1)))
        scale = jnp.where(logarithmic, jnp.maximum(scale, 0.1), scale)
        scale = jnp.where(scale > 0, scale, 1 / jnp.maximum(jnp.abs(point), 1))
        length = norm(scale * (old.trial - old.point))
        growth = jnp.where(jnp.abs(ratio - 1) < 0.05, 10, jnp.where(ratio > 0.75, 2.5, 0))
        radius = jnp.maximum(old.radius, jnp.where(old.gain > 10 * (8 * eps * jnp.abs(old.local.value) + tol**2), growth * length, 0))
        radius = jnp.minimum(radius, 10 * (height + length))
        radius = jnp.where(accept & (quiet | (ratio > 0.25)), radius, length / 4)
        radius = jnp.where(first, 3 * height, radius)
        reach = jnp.minimum(radius / scale, jnp.where(logarithmic, log_step, jnp.inf))[:, None]

        noise = 8 * eps * jnp.abs(local.value) + tol**2 / 2
        step = trust_step(local, basis / reach, inverse * reach.T, noise / 2)
        move = dot(basis, step.z)
        next_basis, next_inverse = dot(basis, step.inverse_root), dot(step.root, inverse)
        decrement = norm(dot(step.root, step.z))
        # A tiny push in every direction makes the next curvature speak for all of them.
        push = dither * dot(step.inverse_root, scatter(size, old.ascent.iterations))
        push = push / jnp.maximum(norm(dot(basis / reach, push)), 1)
        z = step.z + jnp.where(step.pure, push, 0)
        trial = point + dot(basis, z)

        # Decide whether this is the end.
        resolution = eps * norm(dot(jnp.abs(next_inverse), jnp.abs(point)))
        long_enough = old.ascent.decrement > 10 * dither
        stale = decrement * drift / jnp.maximum(old.ascent.decrement, dither)  # curvature yet to change
        close = (
            (decrement <= jnp.maximum(tol / 10, resolution))
            | ((stale <= tol / 3) & (decrement**2 <= tol))
            | (quiet & long_enough & (decrement > old.ascent.decrement / 2))
        )
        settled = accept & steady & (long_enough | old.was_steady)
        tiny = jnp.maximum(decrement, old.ascent.decrement) <= jnp.maximum(tol, resolution)
        unsettled = old.pure & ~steady & tiny
        spent = jnp.where(step.pure, unsettled, (step.gain <= noise) | (trial == point).all())
        slope = norm(gradient / scale)
        steep = (slope > 1e3 * tol) & (radius < _QUIET)
        outward = logarithmic & (gradient * jnp.sign(point) > 0.1)
        far = jnp.max(jnp.where(outward, jnp.abs(point), 0))
        overflow = (far > _FAR) | (jnp.max(sharpness) > 1e30) | (local.value > 1e30)
        ending = jnp.where(steep & ~step.pure, obstacle, Outcome.LEVEL)
        ending = jnp.where((ending == Outcome.BLOCKED) & overflow, Outcome.RUNAWAY, ending)
        peak = step.pure & close & settled
        iterations = old.ascent.iterations + 1
        outcome = jnp.select(
            [
                first & ~jnp.isfinite(new.value),
                first & ~finite,
                (peak | spent | (slope < 30)) & (resolution > _UNRESOLVED) | (far > 5 * _FAR) & ~first,
                peak,
                spent,
                iterations >= max_iter,
            ],
            [
                Outcome.NO_VALUE,
                Outcome.NO_SLOPE,
                Outcome.RUNAWAY,
                Outcome.PEAK,
                ending,
                Outcome.EXHAUSTED,
            ],
            Outcome.RUNNING,
        )
        finish = outcome == Outcome.PEAK
        ascent = Ascent(
            jnp.where(finish, point + move, point),
            jnp.where(finish, local.value + step.gain, local.value),
            next_basis,
            next_inverse,
            outcome.astype(int),
            iterations,
            jnp.where(accept, old.ascent.refused, old.trial),
            sharpness,
            jnp.maximum(sharpness, old.ascent.sharpest),
            decrement,
        )
        return _State(
            ascent, point, local, basis, inverse, scale, radius, trial, gain_of(local, z),
            step.pure, accept & steady, obstacle.astype(int), noise + eps * jnp.sum(sharpness * jnp.abs(point)),
        )  # fmt: skip

    zero, zeros, no = jnp.zeros((), dtype), jnp.zeros_like(start), jnp.zeros((), bool)
    count = jnp.zeros((), int)
    ascent = Ascent(start, zero, eye, eye, count, count - 1, start, zeros, zeros, zero)
    state = _State(
        ascent, start, Local(zero, zeros, eye), eye, eye, zeros + 1, zero, start, zero,
        no, no, count + Outcome.STALLED, zero,
    )  # fmt: skip
    return lax.while_loop(lambda s: s.ascent.outcome == Outcome.RUNNING, iterate, state).ascent
