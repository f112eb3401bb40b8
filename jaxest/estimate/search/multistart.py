"""Climb briefly from many starts, and pick the few distinct ends that are worth finishing."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxest._runtime.batch import Batch, put, take
from jaxest._runtime.tracing import namespace, tracing
from jaxest.core.data.padding import bucket
from jaxest.core.data.sampling import row_sample
from jaxest.core.problem import Problem
from jaxest.estimate.driver import Problems, drive
from jaxest.estimate.evaluate import expansion, objectives
from jaxest.estimate.optimiser import optimise
from jaxest.estimate.search.candidates import Scales, best_draws, data_values
from jaxest.estimate.search.concavity import along_axes, off_axes
from jaxest.estimate.search.units import Units, units_of
from jaxest.estimate.solution import Reason, Settings, Solution, among
from jaxest.optimize import thresholds as th


class Round(NamedTuple):
    starts: int  # new ones, beside the ends of the last round
    generations: int  # of draws for each start
    rows: int  # the size of the sample that stands for a large dataset
    cheap_pass: int  # where the user set every start, a round with longer passes is left out


ROUNDS = Round(8, 8, 512, 1 << 22), Round(40, 12, 4096, 1 << 19)
# A batch's sample need only show a second optimum, and less polished starts are more diverse.
BRIEF = (ROUNDS[0]._replace(generations=2),)
_SAMPLED = 4  # a dataset with so many times a round's rows is sampled
_ROWS_PER_PARAMETER = 32
_BLOCK = 1 << 10  # datasets times parameters that are searched together, which bounds the memory


class Finalists(NamedTuple):
    """For each dataset, the ends to finish. The first stands for its own climb."""

    ends: Solution
    reached: Any  # by how many starts; zero for an empty place
    chosen: Any  # whether one of those kept the values that the user set
    starts: Any
    second: Any  # whether any start found another optimum
    higher: Any


def _curvature(problem: Problems, each: tuple[Any, Any], _: None) -> Any:
    return expansion(problem, None, *each).curvature


@dataclasses.dataclass(frozen=True)
class Multistart:
    """`unset` marks the free coordinates that the user left to the search.

    `scale` is the number of items whose driver, and so whose compiled code, to share.
    """

    batch: Batch[Problem]
    settings: Settings
    unset: np.ndarray
    key: Any
    scale: int
    rounds: tuple[Round, ...] = ROUNDS

    @functools.cached_property
    def _units(self) -> Units | None:
        """A start that is set shows the parameters' scales already."""
        return units_of(self.batch) if self.unset.any() else None

    @property
    def brief(self) -> Multistart:
        """The search for a batch's sample."""
        return dataclasses.replace(self, rounds=BRIEF)

    def _random(self, use: int) -> np.random.Generator:
        return np.random.default_rng([*self.key.tolist(), use])

    def _sample(self, datasets: np.ndarray, rows: int) -> tuple[Batch[Problem], np.ndarray, int]:
        """The problems to climb, the datasets' places among them, and the scale for the driver."""
        problem = self.batch.groups[0]
        if not problem.form.rowwise or max(x.rows for x in self.batch.groups) <= _SAMPLED * rows:
            return self.batch, datasets, self.scale
        return row_sample(self.batch, datasets, rows), np.arange(len(datasets)), self.scale

    def concave(self, datasets: np.ndarray, own: Solution) -> Any:
        """Which of the datasets have a regular maximum that is evidently the only one."""
        batch, members, scale = self._sample(datasets, ROUNDS[0].rows)
        score = lambda points: drive(objectives, batch, members, points, None, scale=scale)
        concave = (own.reason == Reason.PEAK) & along_axes(own, score)
        if not (self.unset.any() and (tracing() or concave.any())):
            return concave

        def curvatures(points: Any) -> Any:
            each = points.reshape(-1, points.shape[2]), own.basis.repeat(points.shape[1], 0)
            found = drive(_curvature, batch, members.repeat(points.shape[1]), each, None)
            return found.reshape(*points.shape, -1)

        return concave & off_axes(own, curvatures)

    def affordable(self, number: int) -> bool:
        """Whether round `number` is to be run where it is needed."""
        return bool(self.unset.any()) or self._is_cheap(number)

    def _is_cheap(self, number: int) -> bool:
        problem, plan = self.batch.groups[0], ROUNDS[number]
        sampled = problem.form.rowwise and problem.rows > _SAMPLED * plan.rows
        return (plan.rows / problem.rows if sampled else 1) * problem.pass_cost <= plan.cheap_pass

    def finalists(self, datasets: np.ndarray, own: Solution, wanted: Any = True) -> Finalists:
        """Search datasets whose own climbs ended at `own`. A trace skips those not `wanted`."""
        blocks = 1 if tracing() else -(-own.free.size // _BLOCK)
        scale = max(self.scale, len(datasets) * ROUNDS[0].starts)
        search = dataclasses.replace(self, scale=scale)
        parts = [
            search._block(datasets[rows], take(own, rows), wanted)
            for rows in np.array_split(np.arange(len(datasets)), blocks)
        ]
        return jax.tree.map(lambda *x: namespace().concatenate(x), *parts)

    @np.errstate(all="ignore")
    def _block(self, datasets: np.ndarray, own: Solution, wanted: Any) -> Finalists:
        rows = np.arange(len(datasets))
        values = data_values(self.batch, datasets)
        ends = take(own._replace(basis=None, factor=None), rows[:, None])
        kept, found = np.ones(1, bool), None
        for number in filter(self.affordable, range(len(self.rounds))):
            varied = self._varied(self.rounds[number].starts)
            kept = np.append(kept, (varied == self.unset).all(1))
            ends, noise = self._round(number, datasets[rows], ends, values[rows], varied, wanted)
            new, settled = _distinct(ends, kept & self._stayed(ends), noise, self._is_cheap(-1))
            ends = ends._replace(basis=None, factor=None)
            if tracing():
                old, wanted, keep = new if found is None else found, wanted & ~settled, ~wanted
                found = jax.tree.map(functools.partial(_where_rows, keep), old, new)
                continue
            found = new if found is None else put(found, rows, new)
            rows, ends = take((rows, ends), np.flatnonzero(~settled))
            if not len(rows):
                break
        assert found is not None
        return found

    def _stayed(self, ends: Solution) -> Any:
        """Which ends are near the values that the user set. A long step can leap far from them."""
        start, logarithmic = ends.origin[:, :1], self.batch.groups[0].layout.logarithmic
        moves = abs(ends.free - start)
        leeway = th.LEEWAY * (moves[:, :1] + namespace().where(logarithmic, 1, abs(start)) / 4)
        return (self.unset | (moves <= leeway)).all(2) | (ends.reason[:, :1] != Reason.PEAK)

    def _varied(self, starts: int) -> np.ndarray:
        """Where some parameters are set, every other start keeps them and the rest look further."""
        keeps = self.unset.any() & (np.arange(starts) % 2 == 0)
        return self.unset | ~keeps[:, None]

    def _round(
        self,
        number: int,
        datasets: np.ndarray,
        last: Solution,
        values: Any,
        varied: np.ndarray,
        wanted: Any,
    ) -> tuple[Solution, Any]:
        """The ends of the `last` climbs and of new ones, and how much a sample inflates a gain."""
        xp, plan, layout = namespace(), self.rounds[number], self.batch.groups[0].layout
        rows = max(plan.rows, bucket(_ROWS_PER_PARAMETER * layout.free_size))
        batch, members, scale = self._sample(datasets, rows)
        peak = (last.reason == Reason.PEAK)[..., None]
        fresh = best_draws(
            layout,
            Scales.of(values, xp.where(peak, last.free, last.origin), self._units),
            lambda points: drive(objectives, batch, members, points, None, scale=scale),
            last.origin[:, 0], varied, plan.generations, self._random(1 + number),
        )  # fmt: skip
        width = last.reason.shape[1] + plan.starts
        starts = jax.tree.map(lambda x: xp.repeat(x[:, :1], width, 1), last)
        idle = xp.broadcast_to(~xp.asarray(wanted).reshape(-1, 1), starts.reason.shape)
        starts = starts._replace(
            origin=xp.concatenate([last.origin, fresh], 1),
            free=xp.concatenate([last.free, fresh], 1),
            reason=xp.where(idle, Reason.BAD_START, Reason.UNFINISHED).astype(np.int32),
            iterations=xp.ones_like(starts.iterations),  # so that no climb is tried twice
        )
        tol = max(th.SEARCH_TOLERANCE, self.settings.tol)
        settings = dataclasses.replace(self.settings, max_iter=th.SEARCH_STEPS, tol=tol)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), starts)
        ends = drive(optimise, batch, np.repeat(members, width), flat, settings, scale=scale)
        noise = 1 if batch is self.batch else max(x.rows for x in self.batch.groups) / rows
        return jax.tree.map(lambda x: x.reshape(len(members), width, *x.shape[1:]), ends), noise


def _where_rows(condition: Any, yes: Any, no: Any) -> Any:
    return namespace().where(condition.reshape(-1, *[1] * (yes.ndim - 1)), yes, no)


def _distinct(ends: Solution, kept: Any, noise: float, cheap: bool) -> tuple[Finalists, Any]:
    """The finalists among the `ends`, and whether so many agree that the search can stop."""
    xp, peak = namespace(), ends.reason == Reason.PEAK
    usable = xp.isfinite(ends.objective) & ~among(
        ends.reason, Reason.UNBOUNDED, Reason.NO_VALUE, Reason.NO_SLOPE, Reason.BAD_START
    )
    height = xp.where(usable, ends.objective, -np.inf)
    own, top = height[:, :1], xp.where(peak, height, -np.inf).max(1, keepdims=True)
    margin = th.SAME_OPTIMUM * noise + th.CLEAR * th.ROUNDING * np.finfo(height.dtype).eps * abs(
        xp.nan_to_num(height.max(1, keepdims=True), neginf=0)
    )
    same = abs(height[:, :, None] - height[:, None]) <= margin[..., None]
    agreed, chosen = same.sum(2), (same & kept[:, None]).any(2)
    # Of copies, such as the aliases of a period, the broadest is expected, and then the smallest.
    size = xp.nan_to_num(abs(ends.values), posinf=0)
    breadth = xp.log((ends.basis**2).sum(3)).sum(2) / 2
    broader = (
        xp.nan_to_num(breadth[:, None] - breadth[:, :, None]) * peak[:, None] * peak[..., None]
    )
    larger = (size[:, :, None] > 2 * size[:, None]).sum(3)
    worse = xp.where(abs(broader) > th.BROADER, broader > 0, larger > larger.mT)
    rank = height - margin * (same & worse).sum(2) / (2 * xp.maximum(agreed, 1))

    ended = among(ends.reason, Reason.PEAK, Reason.LEVEL, Reason.KINKED)
    good, other = peak & (height > own - th.CONTENDING * noise), ~peak & (height > top + margin)
    wishes = [
        (good & chosen, rank), (other & ended & chosen, rank), (good, rank), (other, rank),
        (good, rank), (good, agreed),
    ]  # fmt: skip
    rows, places = np.arange(len(height)), [xp.zeros(len(height), int)]
    taken, reached = same[:, 0] | (np.arange(height.shape[1]) == 0), [xp.maximum(agreed[:, 0], 1)]
    for allowed, merit in wishes:
        places.append(xp.where(allowed & ~taken, merit, -np.inf).argmax(1))
        group = same[rows, places[-1]] & ~taken & (allowed & ~taken).any(1)[:, None]
        taken, reached = taken | group, [*reached, group.sum(1)]
    picked = rows[:, None], xp.stack(places, 1)

    higher = (height > own + margin).any(1)
    optimum = among(ends.reason, Reason.PEAK, Reason.KINKED)
    highest = height.argmax(1)
    best = same[rows, highest]
    enough = xp.maximum(th.AGREEING, th.AGREEING_SHARE * usable.sum(1))
    settled = (best.sum(1) >= enough) & ~(optimum & ~best).any(1)
    # Where a term has died out, its parameters are loose and any start that loses it "agrees".
    spread = abs(ends.values - ends.values[rows, highest][:, None])
    loose = best[..., None] & (spread > th.SAME_VALUE * abs(ends.values))
    doubtful = (loose.any(1).sum(1) > 1) & ~(peak & best).any(1)
    settled &= ~doubtful | (not cheap and best.all(1))
    found = Finalists(
        take(ends._replace(basis=None, factor=None), picked), xp.stack(reached, 1),
        chosen[picked] | (np.arange(len(places)) == 0),
        xp.full(len(rows), height.shape[1]), higher | (optimum & ~same[:, 0]).any(1), higher,
    )  # fmt: skip
    return found, settled
