"""Leave-one-out cross-validation of a posterior or a fit."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxest._runtime.tracing import tracing
from jaxest.bayes.export import log_terms
from jaxest.bayes.result import Posterior
from jaxest.checking import loo_fit, loo_posterior
from jaxest.checking.residuals import side_by_side
from jaxest.checking.units import TooFewUnits, require_units, units_of
from jaxest.core.effects.by_row import first_rows
from jaxest.core.errors import listing, rows_named
from jaxest.core.labels import Labels, member_name
from jaxest.core.tables import Page, Result
from jaxest.estimate.fit import Fit
from jaxest.inference.effects.conditional import own_labels
from jaxest.inference.guards import caution, has_estimate, require_estimate, require_unclustered
from jaxest.inference.refits import members

_FILLS = np.nan, np.nan, np.nan, False, False, 0.0, -1  # of the arrays of a `Loo`


def loo(result: Posterior | Fit) -> Loo:
    """How well the model predicts each row from all the others.

    A posterior's draws are reweighted, and a fit of many rows takes one Newton step for each.
    The rows for which that cannot be trusted, and all those of a small fit, are fitted again.
    With random effects, each independent group is left out whole.

    Args:
        result: A posterior or a fit, single or batched.

    Returns:
        The log predictive density of each row, with their total `elpd` and its error `se`.
        A row that the others cannot predict is NaN, with an `EstimationWarning`.

    Raises:
        DataError: If a single fit reached no maximum, if a fit has clustered errors, or if there
            is no posterior.
        ModelError: If the model has no `log_prob` for independent rows, if its random effects
            tie all the rows together, or if the fit is by REML.
    """
    if not isinstance(result, (Fit, Posterior)) or tracing():
        raise TypeError(
            f"jx.loo takes a posterior or a fit, outside jit, vmap and grad; "
            f"not a {type(result).__name__}."
        )
    if isinstance(result, Fit):
        require_estimate(result, "loo")
        require_unclustered(result, "jx.loo", "It leaves out whole groups of a random effect.")
    elif not result.batched:
        result._source("jx.loo")
    problems = result.problems if isinstance(result, Fit) else result.marginals.problems
    require_units(max(problems.groups, key=lambda x: getattr(x, "group_count", 0)))
    found = _of_members(result)
    arrays = [
        side_by_side(x, fill) for x, fill in zip(zip(*found, strict=True), _FILLS, strict=True)
    ]
    *arrays, of_rows = arrays if result.batched else [x[0] for x in arrays]
    answer = Loo(result, *arrays, of_rows if problems.groups[0].form.effects else None)  # type: ignore[call-arg,arg-type]
    for text in answer._troubles():
        caution(text)
    return answer


def _of_members(result: Any) -> list[tuple[np.ndarray, ...]]:
    """For each dataset, the arrays of a `Loo`.

    One that has no estimate, or too few units, spoils no other in its batch.
    """
    singles, units = members(result), {}
    for k, single in enumerate(singles):
        with contextlib.suppress(*[TooFewUnits] * result.batched):
            if isinstance(single, Fit) and has_estimate(single):
                units[k] = units_of(single.problems.groups[0], single.has_sampling_weights)
            elif isinstance(single, Posterior) and single._ledger.answer[0] >= 0:
                units[k] = units_of(single._problem("jx.loo"))
    refits = loo_fit.held_out(result, units) if isinstance(result, Fit) else {}
    arrays = [tuple(np.full(1, fill) for fill in _FILLS)] * len(singles)
    for k, own in units.items():
        if isinstance(single := singles[k], Fit):
            within = log_terms(single.problems.groups[0], single.solution.values)[own.index]
            found: Any = refits[k][0], within, np.nan, refits[k][1], False
        else:
            found = loo_posterior.held_out(single, own)
        of_rows = np.full(1, -1) if own.of_rows is None else own.of_rows
        arrays[k] = *map(own.spread, (*found, own.counts), _FILLS[:-1], strict=True), of_rows
    return arrays


def _group_labels(fit: Fit, of_rows: np.ndarray) -> list[Any]:
    """Each group's label in the columns that vary within no group; a tuple if they are several."""
    first, rows = first_rows(of_rows), np.flatnonzero(of_rows >= 0)
    columns = own_labels(fit)[0].values()
    own = [x[first] for x in columns if (x[rows] == x[first][of_rows[rows]]).all()]
    return [
        x[0] if len(own) == 1 else x for x in (tuple(y[k] for y in own) for k in range(len(first)))
    ]


def total(pointwise: np.ndarray, counts: np.ndarray) -> tuple[Any, Any]:
    """The sum over observations on the last axis, and its standard error."""
    with np.errstate(all="ignore"):
        size, live = counts.sum(-1), np.where(counts > 0, pointwise, 0)
        mean = (counts * live).sum(-1) / size
        variance = (counts * (live - mean[..., None]) ** 2).sum(-1) / (size - 1)
        return size * mean, np.sqrt(size * variance)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loo(Result):
    """Each array is by row, after a batch's axis. With random effects it is by independent group.

    Attributes:
        pointwise: The log density of one observation of the row, given all the others.
        within: The same given all the data.
        pareto_k: The shape of the tail of a posterior's importance ratios; NaN for a fit.
        refitted: Whether the model was fitted again without the row.
        unsure: Whether that posterior failed its checks.
        counts: How many observations the row is worth. One that the fit left out has none.
        group: With random effects, the number of each row's group, or -1 if it was left out. The
            groups are numbered in the order of their first rows.
    """

    result: Any
    pointwise: np.ndarray
    within: np.ndarray
    pareto_k: np.ndarray
    refitted: np.ndarray
    unsure: np.ndarray
    counts: np.ndarray
    group: np.ndarray | None = None

    @property
    def labels(self) -> Labels | None:  # type: ignore[override]
        return self.result.labels

    @property
    def _unit(self) -> str:
        return "row" if self.group is None else "group"

    def _group_names(self) -> dict[str, np.ndarray]:
        """Each group's first row. A fit adds its label, which a posterior has not kept."""
        groups: Any = np.atleast_2d(self.group)  # type: ignore[arg-type]
        table = {"first_row": np.concatenate(list(map(first_rows, groups)))}
        if isinstance(self.result, Fit) and self.result.source is not None:
            found = map(_group_labels, members(self.result), groups, strict=True)
            table = {"label": np.fromiter(itertools.chain(*found), object)} | table
        return table

    @property
    def elpd(self) -> Any:
        """The expected log predictive density of as many new observations. Higher is better."""
        return total(self.pointwise, self.counts)[0]

    @property
    def se(self) -> Any:
        """The standard error of `elpd`, from the spread between the rows or groups."""
        return total(self.pointwise, self.counts)[1]

    @property
    def p_loo(self) -> Any:
        """The effective number of parameters: how much better the model fits what it has seen."""
        return total(self.within, self.counts)[0] - self.elpd

    def _troubles(self) -> list[str]:
        def where(mask: np.ndarray) -> str:
            if mask.ndim > 1:
                names = [member_name(self.labels, int(k)) for k in np.flatnonzero(mask.any(1))]
                return f"some {self._unit}s of the batch's {listing(names)}"
            if self.group is None:
                return rows_named(np.flatnonzero(mask).tolist())
            return f"the group of {rows_named(first_rows(self.group)[mask].tolist())}"

        texts = []
        if (lost := np.isnan(self.pointwise) & (self.counts > 0)).any():
            texts.append(
                f"Without {where(lost)} the other rows do not determine the parameters, as when a "
                "category has one row. So elpd is NaN. A proper prior, or a simpler model, helps."
            )
        if (never := self.pointwise == -np.inf).any():
            texts.append(f"The fit to the other rows makes {where(never)} impossible.")
        if (unsure := self.unsure & ~lost).any():
            texts.append(f"The posterior without {where(unsure)} did not pass its checks.")
        used = self.counts.any(-1)
        if isinstance(self.result, Posterior) and (used & ~np.asarray(self.result.converged)).any():
            texts.append("These figures rest on a posterior that did not pass its checks.")
        return texts

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        live = np.nonzero(self.counts)
        table = dict(zip(("dataset", self._unit)[-len(live) :], live, strict=True))
        table |= {} if self.group is None else self._group_names()
        table["elpd"] = self.pointwise[live]
        if isinstance(self.result, Posterior):
            table["pareto_k"] = self.pareto_k[live]
        return table | {"refitted": self.refitted[live]}  # type: ignore[return-value]

    def _page(self) -> Page:
        table: dict[str, Any] = {"dataset": range(len(self.counts))} if self.counts.ndim > 1 else {}
        table |= {name: np.atleast_1d(getattr(self, name)) for name in ("elpd", "se", "p_loo")}
        refits, rows = int(self.refitted.sum()), np.count_nonzero(self.counts)
        how = "one Newton step" if isinstance(self.result, Fit) else "importance sampling"
        note = f"{refits:,} of {rows:,} {self._unit}s were left out by refitting"
        note += f", and the others by {how}." if refits < rows else "."
        note = note if refits else f"All {rows:,} {self._unit}s were left out by {how}."
        return Page(
            f"Leave-one-out for {self.result.layout.title}", table, [note, *self._troubles()]
        )
