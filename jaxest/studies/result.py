"""The result of a study, and views of it."""

import dataclasses
import functools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxest._runtime.settings import using
from jaxest._types import Data
from jaxest.core.errors import DataError, listing
from jaxest.core.tables import Page, Result, tidy
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Status
from jaxest.studies.checkpoint import Chunk
from jaxest.studies.identity import require_unchanged
from jaxest.studies.measures import Outcome, differences, joined, performance
from jaxest.studies.plan import Plan
from jaxest.studies.reading import prepared

_ALWAYS_SHOWN = ("parameter", "truth", "bias", "empirical_se", "rmse", "failed")


class Cell(NamedTuple):
    """One condition: the numbers of its replicates, and each estimator's outcome on them."""

    scenario: str
    n: int | None
    replicates: np.ndarray
    outcomes: dict[str, Outcome]


def cells_of(
    conditions: Sequence[tuple[str, int | None]], chunks: list[Chunk], most: float = np.inf
) -> dict[int, Cell]:
    """Each condition that has chunks, with its replicates below `most`, once and in order."""
    cells = {}
    for number, (scenario, n) in enumerate(conditions):
        own = sorted((c for c in chunks if c.condition == number), key=lambda c: c.first)
        parts, reached = [], 0
        for _, first, stop, outcomes in own:
            begin, end = max(first, reached), int(min(stop, most))
            if begin < end:
                rows, reached = slice(begin - first, end - first), end
                parts.append(
                    (np.arange(begin, end), {k: x.take(rows) for k, x in outcomes.items()})
                )
        if parts:
            outcomes = {name: joined([part[name] for _, part in parts]) for name in parts[0][1]}
            cells[number] = Cell(scenario, n, np.concatenate([r for r, _ in parts]), outcomes)
    return cells


def _table(rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {name: np.array([row[name] for row in rows]) for name in (rows[0] if rows else ())}


def _readable(table: Mapping[str, np.ndarray], names: Sequence[str]) -> dict[str, Any]:
    """These columns, each measure with its error in brackets, after the labels that vary."""
    labels = [name for name in ("scenario", "n", "estimator") if len(set(table[name])) > 1]
    shown: dict[str, Any] = {name: table[name] for name in labels}
    for name in names:
        values, errors = table[name], table.get(f"{name}_mcse")
        if name in _ALWAYS_SHOWN or not np.isnan(values).all():
            shown[name] = (
                values if errors is None else list(map(with_error, values, errors, strict=True))
            )
    return shown


def with_error(value: float, error: float) -> str:
    """'0.948 (0.007)': no more digits than the Monte Carlo error allows."""
    if not (np.isfinite(value) and 0 < error < np.inf):
        return "-" if np.isnan(value) else f"{value:.4g}"
    places = 1 - int(np.floor(np.log10(error)))
    if not 0 <= places <= 6:
        return f"{value:.3e} ({error:.0e})"
    return f"{value:.{places}f} ({error:.{places}f})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study(Result):
    """The result of `jx.study`: how each estimator did in each condition.

    `summary()` and `to_frame()` give the measures, and `replicates()` gives every estimate.
    """

    cells: dict[int, Cell]
    level: float
    null: Any = 0.0
    notes: tuple[str, ...] = ()
    plan: Plan | None = None

    @property
    def estimators(self) -> list[str]:
        """The names of the estimators."""
        return list(next(iter(self.cells.values())).outcomes)

    def _null(self, name: str) -> float:
        if not isinstance(self.null, Mapping):
            return self.null
        return self.null.get(name, self.null.get(name.partition("[")[0], 0.0))

    def _labels(self, condition: int, estimator: str) -> dict[str, Any]:
        scenario, n = self.cells[condition][:2]
        return {"condition": condition, "scenario": scenario, "n": n, "estimator": estimator}

    @functools.cached_property
    def table(self) -> dict[str, np.ndarray]:
        """The columns of `to_frame()` as arrays, which need no pandas."""
        return _table([
            self._labels(k, estimator) | {"parameter": name}
            | performance(outcome, name, self._null(name))
            for k, cell in self.cells.items()
            for estimator, outcome in cell.outcomes.items()
            for name in outcome.names
        ])  # fmt: skip

    def _columns(self) -> Mapping[str, Any]:
        return self.table

    def replicates(self) -> Table:
        """A row for each condition, estimator, replicate and parameter."""
        words, parts = np.array([status.name for status in Status], object), []
        for k, cell in self.cells.items():
            for estimator, outcome in cell.outcomes.items():
                fields = outcome._asdict() | {"status": words[outcome.status][:, None]}
                part = tidy(fields.pop("names"), replicate=cell.replicates[:, None], **fields)
                size, labels = len(part.pop("dataset")), self._labels(k, estimator)
                kind = lambda x: object if isinstance(x, str) else None
                parts.append({name: np.full(size, x, kind(x)) for name, x in labels.items()} | part)
        table: dict[str, Any] = {
            name: np.concatenate([part[name] for part in parts]) for name in parts[0]
        }
        return Table(table, Page("Replicates", table))

    def compare(self, baseline: str | None = None) -> Table:
        """Each estimator's measures less those of another, paired by replicate.

        Args:
            baseline: The name of that other; by default the first.

        Returns:
            A row for each condition, estimator and parameter.

        Raises:
            DataError: If `baseline` is unknown, or no two estimators share a quantity.
        """
        baseline = self._estimator(baseline)
        table = _table([
            self._labels(k, estimator) | {"baseline": baseline, "parameter": name}
            | differences(outcome, cell.outcomes[baseline], name)
            for k, cell in self.cells.items()
            for estimator, outcome in cell.outcomes.items()
            for name in outcome.names
            if estimator != baseline and name in cell.outcomes[baseline].names
        ])  # fmt: skip
        if not table:
            raise DataError("A comparison needs two estimators of the same quantity.")
        others = listing(list(dict.fromkeys(table["estimator"])))
        shown = _readable(table, ["parameter", "bias", "mse", "coverage", "width", "used"])
        note = "Paired on the replicates where both succeeded, with Monte Carlo errors in brackets."
        return Table(table, Page(f"Differences: {others} less {baseline}", shown, [note]))

    def _estimator(self, name: str | None) -> str:
        if name is not None and name not in self.estimators:
            raise DataError(f"There is no estimator {name!r}, only {listing(self.estimators, 12)}.")
        return self.estimators[0] if name is None else name

    def dataset(self, replicate: int, condition: int = 0) -> Data:
        """Draw one replicate's data again.

        Args:
            replicate: Its number, from 0.
            condition: The number of its condition, from 0.

        Raises:
            DataError: If the study was read from disk without its code.
            IndexError: If there is no such condition or replicate.
        """
        if self.plan is None:
            raise DataError(
                "This study was read from disk without its code. Call jx.study again, with its "
                "checkpoint or with few replicates: any replicate can then be drawn."
            )
        if condition not in range(len(self.plan.conditions)) or not 0 <= replicate < 2**32:
            raise IndexError(f"The study has no replicate {replicate} of condition {condition}.")
        with using(self.plan.settings):
            require_unchanged(self.plan, condition, only_data=True)
            return self.plan.dataset(condition, int(replicate))

    def replay(self, replicate: int, condition: int = 0, estimator: str | None = None) -> Any:
        """One replicate's `Fit`, or whatever the estimator returns, with its message.

        Args:
            replicate, condition: As for `dataset`, which also gives the errors.
            estimator: The estimator's name; by default the first.
        """
        name, data = self._estimator(estimator), self.dataset(replicate, condition)
        assert self.plan is not None
        with using(self.plan.settings):
            require_unchanged(self.plan, condition)
            result = self.plan.call(condition, name, self.plan.start(condition, name)[0], data)
            if isinstance(result, Fit) and result.converged:
                return prepared(result, self.plan.request(condition, name))
        return result

    def status_counts(self) -> dict[str, int]:
        """How many fits have each status, over all conditions and estimators."""
        statuses = [x.status for cell in self.cells.values() for x in cell.outcomes.values()]
        counts = np.bincount(np.concatenate(statuses), minlength=len(Status))
        return {status.name: int(counts[status]) for status in reversed(Status) if counts[status]}

    def irregularity(self) -> str | None:
        """A sentence on the fits that are not regular maxima, if there are any."""
        counts = self.status_counts()
        if set(counts) == {Status.MAXIMUM.name}:
            return None
        _, k, row, name = min(
            (x.succeeded[row], k, cell.replicates[row], name)
            for k, cell in self.cells.items()
            for name, x in cell.outcomes.items()
            if x.status[row := x.status.argmin()] != Status.MAXIMUM
        )
        return (
            f"Not every fit is regular: {', '.join(f'{c:,} {s}' for s, c in counts.items())}. "
            "Boundary estimates count in every measure, though they have no Wald interval; "
            "failed fits count only in coverage_all, as misses. "
            f"replay({row}, condition={k}, estimator={name!r}) shows one."
        )

    def _title(self) -> str:
        counts = sorted({len(cell.replicates) for cell in self.cells.values()})
        span = " to ".join(f"{count:,}" for count in dict.fromkeys([counts[0], counts[-1]]))
        sizes = {cell.n for cell in self.cells.values()}
        size = f" at n = {sizes.pop():,}" if len(sizes) == 1 and None not in sizes else ""
        return f"{listing(self.estimators)}{size}, {span} replicates"

    def _page(self) -> Page:
        table = self.table
        names = ["parameter", "truth", "bias", "empirical_se", "model_se", "rmse", "coverage"]
        partial = table["used_interval"][np.isfinite(table["coverage"])]
        names += ["coverage_all"] * bool((partial < table["replicates"].max()).any())
        notes = [
            f"Monte Carlo errors are in brackets. Coverage is of {100 * self.level:g}% intervals. "
            "to_frame() adds width, power and the replicates that each measure used.",
            *self.notes,
        ]
        if unknown := list(dict.fromkeys(table["parameter"][np.isnan(table["truth"])])):
            notes.append(f"The truth gives no value for {listing(unknown)}.")
        notes += filter(None, [self.irregularity()])
        return Page(f"Study of {self._title()}", _readable(table, [*names, "failed"]), notes)

    def __repr__(self) -> str:
        return self.summary()

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        try:
            pickle.dumps(self.plan)
        except pickle.PicklingError, AttributeError, TypeError:  # a lambda; the results suffice
            state["plan"] = None
        return state


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table(Result):
    """A view of a study. `table[name]` is a column, and `to_frame()` has them all."""

    table: dict[str, np.ndarray]
    page: Page

    def __getitem__(self, column: str) -> np.ndarray:
        return self.table[column]

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Any]:
        return self.table

    def _page(self) -> Page:
        return self.page
