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


@np.errstate(all="ignore")
def climb_from_pilot(run: Run, search: Multistart | None, starts: Solution) -> Solution:
    """The climbs from `starts`, by a short cut where the maximum is evidently unique.

    The evidence is a sample's. So a dataset keeps the short cut only if it soon reaches a regular
    maximum with a place and a height like the sample's, and the others get their own climbs.
    """
    sound, size = starts.reason == Reason.UNFINISHED, sample_size(run.problem.rows)
    if sound.sum() < th.PILOT_SHARE * size:
        return run.drive(optimise, starts)
    rows = sample_of(np.flatnonzero(sound), size)
    pilot = run.part(rows).drive(optimise, take(starts, rows))
    centre, errors = np.median(pilot.free, 0), np.median(np.linalg.norm(pilot.basis, axis=2), 0)
    height = np.median(pilot.objective / pilot.nobs)
    distance = lambda x: np.max(abs(x.free - centre) / errors, 1)
    misfit = lambda x: abs(x.objective / x.nobs - height)
    is_like = lambda measure, x: measure(x) <= th.PILOT_REACH * measure(pilot).max()
    helps = all_regular(pilot) and not is_like(distance, take(starts, rows)).any()
    if not (helps and _is_unique(run, search, rows, pilot)):
        return run.drive(optimise, starts)

    # With a step counted already, a climb that fails is not tried again.
    free: Any = np.where(sound[:, None], centre, starts.free)
    near = starts._replace(free=free, iterations=starts.iterations + sound)
    steps = min(run.settings.max_iter, th.STEPS_FROM_PILOT)
    brief = dataclasses.replace(run, settings=dataclasses.replace(run.settings, max_iter=steps))
    ends = brief.drive(optimise, near)
    kept = (ends.reason == Reason.PEAK) & is_like(distance, ends) & is_like(misfit, ends)
    ends, strays = ends._replace(iterations=ends.iterations - sound), np.flatnonzero(sound & ~kept)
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
