"""What Newton's method is given, carries from step to step, and returns."""

from enum import IntEnum
from typing import Any, NamedTuple

from jaxest._runtime.tracing import namespace
from jaxest.optimize.derivatives import Local
from jaxest.optimize.linalg import identity
from jaxest.optimize.newton.trust import Step


class Outcome(IntEnum):
    """Why the iteration ended."""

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


class Options(NamedTuple):
    """`logarithmic` marks the coordinates that have an absolute scale, as a logarithm does.

    The others are scaled by their curvature. `tol` is in standard errors. A `wary` iteration
    expects rounding noise where a logarithm is loose, as on the way to a limit. There it ends
    level at the first surprise, before it can gain from the noise.
    """

    logarithmic: Any
    max_iter: Any
    tol: Any
    pace: Pace = BOLD
    wary: Any = False


class Iterate(NamedTuple):
    """Where the iteration stands. At a peak, `basis @ basis.T` is the inverse curvature."""

    point: Any
    value: Any
    basis: Any
    inverse_basis: Any
    outcome: Any
    iterations: Any
    measured: Any  # where the curvature was taken, which at a peak is one tiny step back
    refused: Any  # the last point tried and not accepted
    sharpness: Any  # the root of each coordinate's curvature
    sharpest: Any  # its largest value on the way
    decrement: Any  # the last step's length in standard errors; infinite unless it was pure
    streak: Any  # how many steps in a row were accepted at the end

    @staticmethod
    def before(start: Any) -> Iterate:
        """An iteration that has not begun."""
        zeros, eye = namespace().zeros_like(start), identity(start)
        zero, count = zeros[0], zeros[0].astype(int)
        return Iterate(
            start, zero, eye, eye, count, count - 1, start, start, zeros, zeros, zero, count
        )


class Site(NamedTuple):
    """A point, and the quadratic model there along `basis`."""

    point: Any
    local: Local
    basis: Any
    inverse: Any
    gradient: Any  # in the coordinates themselves
    sharpness: Any
    least_gain: Any  # that is worth a step


class Trial(NamedTuple):
    """What became of a trial point."""

    accepted: Any
    finite: Any
    ratio: Any  # of the actual to the expected gain
    drift: Any  # how far the whitened curvature is from the identity
    steady: Any
    quiet: Any  # whether the step was too short for its gain to be seen


class Proposal(NamedTuple):
    """The next point to try, and the axes that whiten the curvature of the step to it."""

    point: Any
    gain: Any
    step: Step
    basis: Any
    inverse_basis: Any
    decrement: Any
    scale: Any  # of each coordinate, and the trust region's radius in those scales
    radius: Any


class State(NamedTuple):
    """All that the next step needs."""

    iterate: Iterate
    site: Site
    trial: Any
    gain: Any  # expected of the trial
    pure: Any
    scale: Any
    radius: Any
    was_steady: Any
    idle: Any  # how many Newton steps too short to see were no shorter than the last
    obstacle: Any  # the outcome that the last refused step suggests
    ceiling: Any  # a little above the last value at which a logarithm was loose
    surplus: Any  # the recent gains, less what is negligible for the distance in the logarithms
