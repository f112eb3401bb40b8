"""Start a large batch of like datasets from the estimates of a few, which saves half the passes."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxest._runtime.batch import put, take
from jaxest.estimate.optimiser import optimise
from jaxest.estimate.search.multistart import Multistart
from jaxest.estimate.search.rule import sample_of, sample_size
from jaxest.estimate.solution import Reason, Solution, all_regular
from jaxest.optimize import thresholds as th

if TYPE_CHECKING:
    from jaxest.estimate.pipeline import Run


def climb_from_pilot(run: Run, search: Multistart | None, starts: Solution) -> Solution:
    """The climbs from `starts`, by a short cut where the maximum is evidently unique.

    A dataset that does not soon reach a regular maximum beside the pilot's gets its own climb.
    """
    sound, size = starts.reason == Reason.UNFINISHED, sample_size(run.problem.rows)
    if sound.sum() < th.PILOT_SHARE * size:
        return run.drive(optimise, starts)
    rows = sample_of(np.flatnonzero(sound), size)
    pilot = run.part(rows).drive(optimise, take(starts, rows))
    if not all_regular(pilot):
        return run.drive(optimise, starts)
    centre, errors = np.median(pilot.free, 0), np.median(np.linalg.norm(pilot.basis, axis=2), 0)
    distance = lambda free: np.max(abs(free - centre) / errors, 1)
    reach = th.PILOT_REACH * distance(pilot.free).max()
    if distance(starts.free[rows]).min() <= reach or not _is_unique(run, search, rows, pilot):
        return run.drive(optimise, starts)

    # With a step counted already, a climb that fails is not tried again.
    near = starts._replace(
        free=np.where(sound[:, None], centre, starts.free), iterations=starts.iterations + sound
    )
    settings = dataclasses.replace(
        run.settings, max_iter=min(run.settings.max_iter, th.STEPS_FROM_PILOT)
    )
    ends = dataclasses.replace(run, settings=settings).drive(optimise, near)
    ends = ends._replace(iterations=ends.iterations - sound)
    with np.errstate(all="ignore"):
        strays = np.flatnonzero(
            sound & ~((ends.reason == Reason.PEAK) & (distance(ends.free) < reach))
        )
    if len(strays):
        ends = put(ends, strays, run.part(strays).drive(optimise, take(starts, strays)))
    return ends


def _is_unique(run: Run, search: Multistart | None, rows: Any, pilot: Solution) -> bool:
    """Whether the model says so, or no start finds a second optimum in the pilot's datasets."""
    if search is None:
        return run.problem.form.unimodal and not run.problem.penalties
    doubtful = np.flatnonzero(~search.concave(run.datasets[rows], pilot))
    given = run.datasets[rows[doubtful]], take(pilot, doubtful)
    if len(doubtful) and search.brief.finalists(*given).second.any():
        return False
    run.rule.everyone = False
    return True
