"""Starts drawn from the data's own values and scales, so that the units play no part."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.batch import Batch
from jaxest._runtime.tracing import namespace
from jaxest.core.data.sampling import spread_rows
from jaxest.core.form import is_missing
from jaxest.core.layout import Layout
from jaxest.core.problem import Problem
from jaxest.estimate.search.units import MOST_COLUMNS, Units
from jaxest.optimize.control import while_loop

_VALUES = 64  # of each column, that the draws see
_FACTOR = 1.3  # the standard deviation of the logarithm of a scale's random multiple
_FRACTION = 0.7  # a width is mostly a fraction of a spread, and a rate a multiple of its inverse
_MAGNITUDE = 0.2  # how often a column's scale is its magnitude, and not its spread
_DRAWS = 16  # for each start, in each generation
_MUTATED = 2.0  # about how many coordinates a later draw changes
_OF_DATA = (0.45, 0.75)  # how often a draw is a value of the data: a later one, and the first
_NEAR = (0.4, 0.15)  # and near an earlier end: where its unit is unknown, and where it is known
_NUDGES = 0.0, 0.3, 1.5  # how far from that end, in logarithms
_OF_PRIOR = 0.5
_GUESSED = 0.6  # how often an unknown unit is guessed, and not taken to be one
_POWERS = np.array([(1, 0)] * 4 + [(-1, 0)] * 3 + [(1, -1)] * 3 + [(2, 0), (1, 1)])  # such guesses


def data_values(batch: Batch[Problem], members: np.ndarray) -> Any:
    """Some values of each column that is read: (members, columns, values); NaN if missing."""
    if batch.is_one and batch.groups[0].shards == 1:  # then nothing need be compiled
        values = _values(batch.groups[0])
        return namespace().broadcast_to(values, (len(members), *values.shape))
    with batch.compiling_for(0):
        return batch.map(_values, members, members)


def _values(problem: Problem, *_: Any) -> Any:
    xp = namespace()
    if problem.form.rowwise:
        rows = spread_rows(problem, _VALUES)
        parts = [xp.asarray(column)[rows].reshape(_VALUES, -1).T for column in problem.columns]
    else:
        spread = lambda x: x.ravel()[np.linspace(0, x.size - 1, _VALUES).astype(int)]
        parts = [spread(xp.asarray(column))[None] for column in problem.columns if column.size]
    parts = [xp.where(is_missing(x), np.nan, x.astype(float)) for x in parts]
    return xp.concatenate(parts or [np.ones((1, _VALUES))])[:MOST_COLUMNS]


class Scales(NamedTuple):
    """What the draws know of each dataset."""

    values: Any  # (datasets, columns, values)
    spreads: Any  # the logarithms of each column's, and of its magnitude
    magnitudes: Any
    optima: Any  # (datasets, any, coordinates), where earlier climbs ended
    units: Units
    prior: Any = None  # draws of the coordinates, shaped like `optima`

    @staticmethod
    def of(values: Any, optima: Any, units: Units | None) -> Scales:
        xp, size, width = namespace(), optima.shape[-1], values.shape[1]
        seen = xp.isfinite(values)
        mean = lambda x: xp.where(seen, x, 0).sum(-1) / xp.maximum(seen.sum(-1), 1)
        centre, magnitude = mean(values)[..., None], mean(abs(values))
        magnitude = xp.where(magnitude > 0, magnitude, 1)
        spread = mean(abs(values - centre))
        logs = xp.log(xp.where(spread > 0, spread, magnitude)), xp.log(magnitude)
        none = np.zeros((size, width))
        units = units or Units(none, none, np.zeros((width, width)), np.zeros(size, bool))
        return Scales(xp.where(seen, values, centre), *logs, optima, units)


def _draws(layout: Layout, scales: Scales, shape: tuple[int, ...], random: Any) -> Any:
    """Free coordinates, (datasets, *shape, coordinates). Every dataset gets the same chances."""
    xp, units, shape = namespace(), scales.units, (*shape, layout.free_size)
    chance, each = lambda p: random.random(shape) < p, np.arange(shape[-1])
    logs = xp.stack([scales.spreads, scales.magnitudes], 1)
    kind = chance(_MAGNITUDE) * 1
    # A start may hold its very first draw, which should then lead somewhere new.
    generation, _, draw, _ = np.indices(shape, sparse=True)
    opening = (generation == 0) & (draw == 0)
    lower, upper = (x[layout.independent] for x in layout.bounds)
    side, limit = np.where(np.isfinite(upper), -1, 1), np.where(np.isfinite(upper), upper, lower)

    # A multiple of the coordinate's unit. Where that is unknown, it is a guess from two columns.
    powers = xp.where(layout.logarithmic[:, None], units.shift * side[:, None], units.factor)
    guessed = (chance(_GUESSED) | opening) & ~units.known
    first, second = random.integers(logs.shape[-1], size=(2, *shape))
    a, b = np.moveaxis(random.choice(_POWERS, shape), -1, 0)
    guess = a * logs[:, kind, first] + b * logs[:, kind, second]
    unit = xp.where(guessed, guess, (logs @ powers.T)[:, kind, each])
    tilt = _FRACTION * xp.sign(xp.where(guessed, a + b, xp.round(powers.sum(1), 1)))
    noise, sign = random.normal(size=shape), random.choice([-1.0, 1.0], shape)
    multiple = unit + _FACTOR * noise - tilt
    real = sign * xp.exp(multiple) + (logs @ units.shift.T)[:, kind, each]

    # A value of a column that has the coordinate's unit.
    alike = (abs(powers[:, None] - units.columns).sum(-1) < 0.1) & units.columns.any(1)
    column = (random.random((*shape, len(alike.T))) * (alike | ~units.known[:, None])).argmax(-1)
    value = scales.values[:, column, random.integers(_VALUES, size=shape)]
    value = value + xp.exp(scales.spreads[:, column]) * 0.03 * random.standard_cauchy(shape)
    of_data = chance(np.where(opening, *_OF_DATA[::-1])) & (alike.any(1) | guessed)

    positive = xp.where(of_data & np.isfinite(limit), xp.log(abs(value - limit)), multiple)
    limited = xp.where(np.isfinite(lower + upper), random.logistic(size=shape), side * positive)
    new = xp.where(layout.logarithmic, limited, xp.where(of_data, value, real))

    if scales.prior is not None:
        drawn = scales.prior[:, random.integers(scales.prior.shape[1], size=shape), each]
        new = xp.where(chance(_OF_PRIOR) & xp.isfinite(drawn), drawn, new)
    last = scales.optima[:, random.integers(scales.optima.shape[1], size=shape), each]
    # Several ends are worth crossing. Starts that copy a lone one would agree with it for nothing.
    nudge = noise * random.choice(_NUDGES if scales.optima.shape[1] > 1 else _NUDGES[-1:], shape)
    return xp.where(
        chance(xp.where(units.known, *_NEAR[::-1])) & ~opening,
        xp.where(layout.logarithmic, last + nudge, last * np.exp(nudge)),
        new,
    )


@np.errstate(all="ignore")
def best_draws(
    layout: Layout,
    scales: Scales,
    score: Callable[[Any], Any],
    origin: Any,
    varied: np.ndarray,
    generations: int,
    random: np.random.Generator,
) -> Any:
    """A start for each row of `varied`: the best of its own draws, which keeps the starts diverse.

    Args:
        score: The objective at points of shape (datasets, any, coordinates).
        origin: Each dataset's own start, which the coordinates that are not `varied` keep.
        generations: How often each draws. After the first, a draw changes part of the best so far.
    """
    xp, (count, size) = namespace(), varied.shape
    shape = generations, count, _DRAWS
    draws = _draws(layout, scales, shape, random).astype(origin.dtype)
    lots = random.random((*shape, size)) + ~varied[:, None]
    changed = (lots < _MUTATED / varied.sum(1)[:, None, None]) | (lots == lots.min(-1)[..., None])
    changed[0] = varied[:, None]
    # Scores lead towards the highest maximum only. To find its rivals, some starts hold one
    # coordinate at its first draw.
    held = (lots[0, :, 0] == lots[0, :, 0].min(-1)[:, None]) & (np.arange(count) % 4 > 1)[:, None]
    draws = xp.where(held[:, None], draws[:, :1, :, :1], draws)

    def evolve(state: tuple[Any, Any, Any], _: None) -> tuple[Any, Any, Any]:
        number, best, height = state
        points = xp.where(xp.asarray(changed)[number], draws[:, number], best[:, :, None])
        heights = score(points.reshape(len(origin), -1, size)).reshape(points.shape[:-1])
        heights = xp.where(xp.isfinite(heights), heights, -np.inf).astype(height.dtype)
        winner = xp.take_along_axis(points, heights.argmax(2)[..., None, None], 2)[:, :, 0]
        best = xp.where((heights.max(2) > height)[..., None], winner, best)
        return number + 1, best, xp.maximum(height, heights.max(2))

    best = xp.broadcast_to(origin[:, None], (len(origin), count, size))
    state = xp.zeros((), int), best, xp.full(best.shape[:2], -np.inf, best.dtype)
    return while_loop(lambda state: state[0] < generations, evolve, state, None)[1]
