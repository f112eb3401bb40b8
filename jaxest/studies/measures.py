"""How well an estimator did, and the Monte Carlo error of each such measure."""

from typing import NamedTuple

import numpy as np

from jaxest.core.errors import ModelError, listing
from jaxest.estimate.solution import Status, among

FAILURES = tuple(s for s in Status if s not in (Status.MAXIMUM, Status.BOUNDARY))


class Outcome(NamedTuple):
    """What one estimator made of some replicates: a row for each, and a column for each name."""

    names: tuple[str, ...]
    truth: np.ndarray
    status: np.ndarray
    estimate: np.ndarray
    se: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @property
    def succeeded(self) -> np.ndarray:
        return among(self.status, Status.MAXIMUM, Status.BOUNDARY)

    def take(self, rows: np.ndarray | slice) -> Outcome:
        return Outcome(self.names, self.truth, *(x[rows] for x in self[2:]))


def joined(parts: list[Outcome]) -> Outcome:
    """The replicates of all parts, in order."""
    if other := next((part.names for part in parts if part.names != parts[0].names), None):
        raise ModelError(
            f"An estimator gave {listing(parts[0].names)} for one replicate, and {listing(other)} "
            "for another. Return the same names every time, with NaN for a failure."
        )
    rows = map(np.concatenate, zip(*(part[2:] for part in parts), strict=True))
    return Outcome(parts[0].names, parts[0].truth, *rows)


def mean_of(values: np.ndarray) -> tuple[float, float]:
    """The mean and its standard error."""
    count = len(values)
    error = values.std(ddof=1) / np.sqrt(count) if count > 1 else np.nan
    return values.mean() if count else np.nan, error


def _root(square: float, error: float) -> tuple[float, float]:
    """A square root, with its error by the delta method."""
    return np.sqrt(square), error / (2 * np.sqrt(square)) if square else error


def _share(hits: np.ndarray) -> tuple[float, float]:
    share = hits.mean() if len(hits) else np.nan
    return share, np.sqrt(share * (1 - share) / max(len(hits), 1))


class _Column:
    """One quantity over the replicates, and which of them have an estimate or an interval."""

    def __init__(self, outcome: Outcome, name: str) -> None:
        k = outcome.names.index(name)
        self.truth = outcome.truth[k]
        self.estimate, self.se, self.lower, self.upper = (x[:, k] for x in outcome[3:])
        self.used = outcome.succeeded & ~np.isnan(self.estimate)
        self.bounded = self.used & ~np.isnan(self.lower) & ~np.isnan(self.upper)
        self.covers = self.bounded & (self.lower <= self.truth) & (self.truth <= self.upper)

    def error(self, rows: np.ndarray) -> np.ndarray:
        estimate = self.estimate[rows]
        return np.where(estimate == self.truth, 0, estimate - self.truth)  # both may be infinite

    def width(self, rows: np.ndarray) -> np.ndarray:
        return self.upper[rows] - self.lower[rows]


def _with_errors(**pairs: tuple[float, float]) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, (value, error) in pairs.items():
        found |= {name: float(value), f"{name}_mcse": float(error)}
    return found


@np.errstate(all="ignore")
def performance(outcome: Outcome, name: str, null: float) -> dict[str, float]:
    """Every measure for one quantity, and how many replicates each used."""
    column, unknown = _Column(outcome, name), (np.nan, np.nan)
    estimate, error = column.estimate[column.used], column.error(column.used)
    se = column.se[column.used & ~np.isnan(column.se)]
    count, mean, mse = len(estimate), mean_of(estimate)[0], mean_of(error**2)
    # The usual formula for the error of a standard deviation holds only for normal estimates.
    variance = mean_of((estimate - mean) ** 2 * count / (count - 1)) if count > 1 else unknown
    judged = column.bounded.any() and not np.isnan(column.truth)
    rejects = (null < column.lower) | (column.upper < null)
    measures = _with_errors(
        bias=mean_of(error),
        empirical_se=_root(*variance),
        model_se=_root(*mean_of(se**2)),
        mse=mse,
        rmse=_root(*mse),
        coverage=_share(column.covers[column.bounded]) if judged else unknown,
        coverage_all=_share(column.covers) if judged else unknown,
        width=mean_of(column.width(column.bounded)),
        power=_share(rejects[column.bounded]),
    )
    counts = np.bincount(outcome.status, minlength=len(Status)).tolist()
    return {
        "truth": float(column.truth),
        "mean": float(mean),
        **measures,
        "replicates": len(outcome.status),
        "used": count,
        "used_se": len(se),
        "used_interval": int(column.bounded.sum()),
        "failed": sum(counts[status] for status in FAILURES),
        **{status.name.lower(): counts[status] for status in (Status.BOUNDARY, *FAILURES)},
    }


@np.errstate(all="ignore")
def differences(outcome: Outcome, baseline: Outcome, name: str) -> dict[str, float]:
    """One estimator's measures less another's, paired on the replicates where both have them."""
    ours, theirs = _Column(outcome, name), _Column(baseline, name)
    used, bounded = ours.used & theirs.used, ours.bounded & theirs.bounded
    covers = ours.covers[bounded].astype(float) - theirs.covers[bounded]
    measures = _with_errors(
        bias=mean_of(ours.error(used) - theirs.error(used)),
        mse=mean_of(ours.error(used) ** 2 - theirs.error(used) ** 2),
        coverage=mean_of(covers * np.nan if np.isnan([ours.truth, theirs.truth]).any() else covers),
        width=mean_of(ours.width(bounded) - theirs.width(bounded)),
    )
    return measures | {"used": int(used.sum()), "used_interval": int(bounded.sum())}
