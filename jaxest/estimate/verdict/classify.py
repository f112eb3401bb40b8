"""Read the verdict off a table: the last three stops of a path of fading penalties.

Nothing here evaluates a model.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.tracing import namespace
from jaxest.core.layout import Layout
from jaxest.core.links import link, link_slope
from jaxest.estimate.solution import Mark, Reason
from jaxest.optimize import thresholds as th
from jaxest.optimize.control import choose, first_of, per_problem


class Stop(NamedTuple):
    """The optimum at one strength of the penalty, with each element's value and variance."""

    strength: Any
    free: Any
    values: Any
    variance: Any
    peak: Any = np.True_  # whether it is a regular maximum
    objective: Any = None  # without the penalty
    basis: Any = None
    gaps: Any = None  # to the edges of the support


Stops = tuple[Stop, Stop, Stop]


class Table(NamedTuple):
    """`scale` is the penalty's, for each free coordinate."""

    stops: Stops
    scale: Any
    on_edge: Any  # the elements that an active edge of the support involves
    enclosed: Any = np.False_  # by lower ground, so that it heads for no limit, however it moves


def _persistent(positions: list[Any], scale: Any, stops: Stops, logarithmic: np.ndarray) -> Any:
    """A convergent coordinate's moves are in proportion to the penalty, and shrink with it.

    Short moves in inverse proportion to a faint one show only a tilt, and not where it leads.
    """
    earlier, later = abs(positions[1] - positions[0]), abs(positions[2] - positions[1])
    tilted = (later > th.TILTED * earlier) & (later < scale) & (stops[2].strength < th.FAINT)
    margin = np.where(logarithmic, th.LOG_MOVE_MARGIN, th.MOVE_MARGIN)
    long = later > namespace().maximum(th.LEAST_MOVE, margin * stops[1].strength) * scale
    return (later >= th.PERSISTENT * earlier) & long & ~tilted


def travelling(layout: Layout, stops: Stops, scale: Any) -> Any:
    """The free coordinates that keep moving as the penalty fades."""
    logarithmic = per_problem(layout.logarithmic, scale)
    return _persistent([stop.free for stop in stops], scale, stops, logarithmic)


def _by_parameter(layout: Layout, flags: Any, owners: np.ndarray) -> Any:
    """For each element, whether any flag of its parameter is set."""
    each = [flags[owners == number].any(0) for number in range(len(layout.slots))]
    return namespace().stack(each)[layout.owners[0]]


def classify(layout: Layout, table: Table) -> tuple[Any, Any]:
    """The reason for a fit's status, and the mark of each element."""
    xp, stops, (_, before, last) = namespace(), table.stops, table.stops
    lower, upper, free, logarithmic = (
        per_problem(x, table.scale) for x in (*layout.bounds, ~layout.fixed, layout.logarithmic)
    )
    bounded, (elements, coordinates) = np.isfinite(lower) | np.isfinite(upper), layout.owners
    unstable = ~(abs(last.variance - before.variance) <= th.UNSTABLE * last.variance) & free
    surging = last.variance > before.variance * (before.strength / last.strength) ** th.SURGING

    moving = travelling(layout, stops, table.scale) & ~table.enclosed
    running = _by_parameter(layout, moving & ~logarithmic, coordinates)
    limited = _by_parameter(layout, moving & logarithmic, coordinates)
    linked = [link(stop.values, lower, upper) for stop in stops]
    reach = xp.sqrt(last.variance * last.strength) * link_slope(last.values, lower, upper)
    at_limit = ~xp.isfinite(linked[2])  # rounding has closed the gap
    drifting = (surging | bounded) & (running | limited) & free
    drifting &= _persistent(linked, reach, stops, bounded) | at_limit
    up = xp.where(at_limit, linked[2] > 0, linked[2] > linked[1])
    # A matrix can turn singular, or two ordered values meet, with no element at a limit.
    unexplained = limited & ~_by_parameter(layout, drifting, elements)

    reasons = [
        ((running & surging).any(0), Reason.RUNS_OFF),
        ((limited | table.on_edge).any(0), Reason.LIMIT),
        (unstable.any(0), Reason.RIDGE),
        (last.peak, Reason.PEAK),
    ]
    reason = first_of(reasons, Reason.LEVEL)
    marks = [
        ((reason == int(Reason.LEVEL)) & free, Mark.UNKNOWN),
        (drifting & running & ~bounded, choose(up, Mark.RISES, Mark.FALLS)),
        (drifting, choose(up, Mark.AT_UPPER, Mark.AT_LOWER)),
        ((table.on_edge | unexplained) & free, Mark.EDGE),
        (unstable & ~surging & limited.any(0), Mark.UNKNOWN),  # it follows another to its limit
        (unstable, Mark.FLAT),
    ]
    return reason, first_of(marks, Mark.REGULAR).astype(np.int8)


def classify_valley(layout: Layout, stops: Stops, axis: Any) -> tuple[Any, Any]:
    """The same for the first and the last two points of a valley that levels off.

    `axis` marks the coordinate that was held. It ends on the boundary if a parameter reaches a
    finite limit, whatever runs off with it, or if nothing runs off.
    """
    xp, (first, before, last) = namespace(), stops
    lower, upper, free, logarithmic = (
        per_problem(x, axis) for x in (*layout.bounds, ~layout.fixed, layout.logarithmic)
    )
    bounded, (elements, coordinates) = np.isfinite(lower) | np.isfinite(upper), layout.owners
    logs = logarithmic & (abs(last.free - first.free) > th.DRIFTED)
    shares = abs((last.free - before.free) / (last.free - first.free))
    least = th.PERSISTENT * xp.where(logs | axis, shares, np.inf).min(0)

    linked = [link(stop.values, lower, upper) for stop in stops]
    whole, late = linked[2] - linked[0], linked[2] - linked[1]
    error = xp.sqrt(last.variance) * link_slope(last.values, lower, upper)
    drifting = (
        ~(abs(late / whole) < least) & (abs(whole) > xp.where(bounded, th.DRIFTED, error)) & free
    )
    up, running = whole > 0, drifting & ~bounded
    limited = _by_parameter(layout, logs, coordinates)
    unexplained = limited & ~_by_parameter(layout, drifting, elements) & free
    finite = drifting & xp.where(up, np.isfinite(upper), np.isfinite(lower))
    reasons = [
        (running.any(0) & ~finite.any(0), Reason.RUNS_OFF),
        ((drifting | unexplained).any(0), Reason.LIMIT),
    ]
    marks = [
        (running, choose(up, Mark.RISES, Mark.FALLS)),
        (drifting, choose(up, Mark.AT_UPPER, Mark.AT_LOWER)),
        (unexplained, Mark.EDGE),
        (~(last.peak & (abs(late) < th.ARRIVED * error)) & free, Mark.UNKNOWN),
    ]
    return first_of(reasons, Reason.LEVEL), first_of(marks, Mark.REGULAR).astype(np.int8)
