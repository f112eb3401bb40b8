"""Time contenders side by side on one workload, and check that their answers agree."""

import dataclasses
import threading
import time
from collections.abc import Callable

import numpy as np
import psutil


@dataclasses.dataclass
class Contender:
    """`run` returns its answer as an array. A slow peer may do a `share` of the work only:
    its time is then scaled up, and its answer is compared with the first rows of jaxest's."""

    run: Callable[[], np.ndarray]
    share: float = 1.0


@dataclasses.dataclass
class Workload:
    """The first contender is jaxest. `compare(ours, theirs)` replaces the default comparison:
    it returns a few words on the agreement, and raises if there is none."""

    title: str
    contenders: dict[str, Contender]
    rtol: float = 1e-4
    compare: Callable[[np.ndarray, np.ndarray], str] | None = None


def _timed(run):
    start = time.perf_counter()
    answer = np.asarray(run())
    return time.perf_counter() - start, answer


def _cold(run):
    """The first call's time, its answer and the most memory that it added, in MB."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    seconds, answer = _timed(run)
    done.set()
    watcher.join()
    return seconds, answer, (max(*sizes, process.memory_info().rss) - sizes[0]) / 1e6


def _warm(run):
    """The median of calls that fill a second, at least three; or one if it takes over three."""
    times = [_timed(run)[0]]
    while times[0] < 3 and (len(times) < 3 or sum(times) < 1):
        times.append(_timed(run)[0])
    return float(np.median(times))


def _agreement(workload, ours, theirs):
    ours = ours[: len(theirs)] if np.ndim(theirs) else ours
    if workload.compare:
        return workload.compare(ours, theirs)
    gap = np.max(np.abs(ours - theirs) / np.maximum(np.abs(ours), 1e-2 * np.abs(ours).max()))
    assert gap <= workload.rtol, f"{workload.title}: the answers differ by {gap:.1e}"
    return f"within {gap:.0e}"


def measure(workload):
    """Print a Markdown row for each contender."""
    ours = None
    for name, contender in workload.contenders.items():
        cold, answer, memory = _cold(contender.run)
        warm = _warm(contender.run) / contender.share
        title, ratio, agreement = workload.title, "", ""
        if ours is None:
            ours = warm, answer
        else:
            title, ratio = "", f"{warm / ours[0]:.1f}x"
            agreement = _agreement(workload, ours[1], answer)
        first = f"{cold:.2f} s" if contender.share == 1 else ""
        shown = f"{warm:.3g} s" if warm >= 0.1 else f"{1e3 * warm:.3g} ms"
        cells = [title, name, shown, ratio, first, f"{memory:.0f} MB", agreement]
        print("| " + " | ".join(cells) + " |", flush=True)
