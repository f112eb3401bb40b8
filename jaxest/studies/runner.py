"""Divide a study into chunks, and run those not yet done: here, or on an executor."""

import concurrent.futures
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxest._runtime.lanes import progress_bar
from jaxest._runtime.settings import using
from jaxest.studies.checkpoint import Checkpoint, Chunk
from jaxest.studies.identity import require_unchanged
from jaxest.studies.plan import Plan

Task = tuple[int, int, int]  # a condition, its first replicate, and the one to stop before

_CHUNK_NUMBERS = 1 << 22  # in the datasets of a chunk
_MOST_REPLICATES = 1 << 15
_PIECES = 32  # how many chunks to aim for where they are saved or shared out
_KEPT_PLANS = 4
_plans: dict[str, Plan] = {}


def run(
    plan: Plan,
    replicates: int,
    size: int | None,
    checkpoint: Checkpoint | None,
    executor: Any,
    progress: bool | None,
) -> list[Chunk]:
    """Chunks that cover every replicate of every condition."""
    chunks = list(checkpoint.chunks()) if checkpoint else []
    divided = checkpoint is not None or executor is not None
    tasks = []
    for condition in range(len(plan.conditions)):
        step = size or _chunk_size(plan, condition, replicates, divided)
        for first, stop in _gaps([c for c in chunks if c.condition == condition], replicates):
            tasks += [(condition, k, min(k + step, stop)) for k in range(first, stop, step)]
    finished = _here(plan, tasks) if executor is None else _elsewhere(plan, tasks, executor)
    total = sum(stop - first for _, first, stop in tasks)
    with progress_bar(total, "study", progress) as bar, contextlib.closing(finished):  # type: ignore[type-var]
        for chunk in finished:
            if checkpoint:
                checkpoint.save(chunk)
            chunks.append(chunk)
            bar.update(chunk.stop - chunk.first)
    return chunks


def _chunk_size(plan: Plan, condition: int, replicates: int, divided: bool) -> int:
    most = min(max(_CHUNK_NUMBERS // plan.source(condition).work, 16), _MOST_REPLICATES)
    if divided:
        most = min(most, max(replicates * len(plan.conditions) // _PIECES, 16))
    return -(-replicates // -(-replicates // most))


def _gaps(chunks: list[Chunk], replicates: int) -> list[list[int]]:
    """The runs of replicates that no chunk holds."""
    missing = np.ones(replicates, bool)
    for chunk in chunks:
        missing[chunk.first : chunk.stop] = False
    return np.flatnonzero(np.diff(missing, prepend=False, append=False)).reshape(-1, 2).tolist()


def _here(plan: Plan, tasks: list[Task]) -> Iterator[Chunk]:
    for task in tasks:
        yield plan.run(*task)


def _elsewhere(plan: Plan, tasks: list[Task], executor: Any) -> Iterator[Chunk]:
    if hasattr(executor, "get_executor"):  # a Dask client
        executor = executor.get_executor(pure=False)
    futures = [executor.submit(run_chunk, plan, *task) for task in tasks]
    try:
        for future in concurrent.futures.as_completed(futures):
            yield future.result()
    finally:
        for future in futures:
            future.cancel()


def run_chunk(plan: Plan, condition: int, first: int, stop: int) -> Chunk:
    """What a worker does."""
    with using(plan.settings):
        if plan.token not in _plans:  # another process imports the code anew
            for number in range(len(plan.conditions)):
                require_unchanged(plan, number)
        # Each unpickling would drop the programs that the plan has traced.
        plan = _plans.setdefault(plan.token, plan)
        for token in list(_plans)[:-_KEPT_PLANS]:
            _plans.pop(token, None)
        return plan.run(condition, first, stop)
