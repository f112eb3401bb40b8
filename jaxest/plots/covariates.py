"""The raw columns behind a result: which to plot against, and which divide the rows into groups."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxest.core.data.columns import as_column, column_keys
from jaxest.core.data.frames import Unreadable, as_table, categories_of, is_series, values_of
from jaxest.core.data.selection import factorised
from jaxest.core.effects.labels import columns_of
from jaxest.core.errors import DataError, listing
from jaxest.estimate.fit import Fit
from jaxest.models.mixture.model import Mixture
from jaxest.models.regression.formula import mentions
from jaxest.models.wrapper import Wrapper
from jaxest.plots.figure import plain

MOST_GROUPS = 10  # matplotlib's colours repeat after so many
_MOST_TICKS = 20  # levels that are named on an axis
_MOST_TURNS = 3  # of a column that is taken for a function of x, such as its square


class Variable(NamedTuple):
    """A column as numbers, with NaN for what is missing. A category's number its `levels`."""

    name: str
    values: np.ndarray
    levels: list[Any] | None = None

    @property
    def distinct(self) -> np.ndarray:
        return np.unique(self.values[self.values == self.values])

    def at(self, rows: Any) -> Variable:
        return self._replace(values=self.values[rows])

    def as_category(self) -> Variable:
        """With each distinct number as a level."""
        if self.levels is not None or self.values.dtype.kind == "M":
            return self
        codes = np.where(np.isnan(self.values), np.nan, self.distinct.searchsorted(self.values))
        return Variable(self.name, codes, [f"{x:.15g}" for x in self.distinct])

    def label(self, value: Any) -> str:
        return f"{value:g}" if self.levels is None else str(self.levels[int(value)])


def variable(name: str, column: Any) -> Variable:
    """Any column of one value a row. Dates stay dates."""
    cells, declared = values_of(column), categories_of(column)
    cells = cells[:, 0] if cells.shape[1:] == (1,) else cells
    if cells.dtype.kind == "M":
        return Variable(name, cells)
    if not (declared or cells.dtype == bool or isinstance(numbers := as_column(cells), Unreadable)):
        return Variable(name, np.asarray(numbers, float))
    codes, levels = factorised(column if is_series(column) else cells)
    return Variable(name, np.where(codes < 0, np.nan, codes), levels)


def own_table(fit: Fit) -> dict[Any, Any]:
    """The columns that a single fit was given; none if its data have no names."""
    data, member = (None, None) if fit.source is None else (fit.source.data, fit.source.member)
    if member is not None and isinstance(data, list):
        data, member = data[member], None
    if not isinstance(table := as_table(data), Mapping):
        return {}
    return {k: x if member is None or np.ndim(x) < 2 else x[member] for k, x in table.items()}


def response_name(fit: Fit) -> str:
    """What to call data that are one column."""
    return str(getattr(fit.source and fit.source.data, "name", None) or "response")


def _formula_terms(fit: Fit) -> list[str]:
    form = fit.problems.groups[0].form
    keys = column_keys(form.structure)
    terms = [keys[k] for k in form.used if keys[k].startswith("~")]
    return terms + jax.tree.leaves(list(fit.layout.labels.values())) if terms else []


def mere_labels(fit: Fit) -> list[str]:
    """The columns that name the groups of random effects, and that are not covariates too."""
    terms, read = _formula_terms(fit), fit.problems.groups[0].form.labels_read
    names = columns_of(fit.model)[0]
    return [x for x in names if x not in read and not any(mentions(term, x) for term in terms)]


def columns_read(fit: Fit, table: Mapping[Any, Any]) -> list[Any]:
    """The table's columns that the likelihood reads, directly or through a formula."""
    form = fit.problems.groups[0].form
    keys = [key for k, key in enumerate(column_keys(form.structure)) if k in form.used]
    terms = _formula_terms(fit)
    read = lambda name: name in keys or any(mentions(term, name) for term in terms)
    place = lambda name: next(
        (m.start() for t in terms if (m := re.search(re.escape(str(name)), t))), 0
    )
    names = [x for x in table if not str(x).startswith("~") and read(str(x))]
    return sorted(names, key=place)


def roles(model: Any, table: Mapping[Any, Any]) -> set[Any]:
    """The columns that a wrapper takes for its response, limits, offsets and constants."""
    if isinstance(model, Mixture):
        return {name for part in model.components for name in roles(part, table)}
    return model.roles(table) if isinstance(model, Wrapper) else set()


def variables(table: Mapping[Any, Any], names: Sequence[Any]) -> list[Variable]:
    """Those of these columns that vary. A matrix gives each of its own."""
    found = []
    for name in names:
        shape = () if isinstance(table[name], (Mapping, Unreadable)) else np.shape(table[name])
        if len(shape) == 1 or shape[1:] == (1,):
            found.append(variable(str(name), table[name]))
        elif shape:
            matrix = np.asarray(table[name], float).reshape(shape[0], -1)
            found += [Variable(f"{name}[{k}]", x) for k, x in enumerate(matrix.T)]
    return [x for x in found if len(x.distinct) > 1]


def chosen(option: str, asked: Any, table: Mapping[Any, Any], rows: int) -> Variable:
    """The column that `x=` or `by=` names, or the values that it gives."""
    if isinstance(asked, str):
        if asked not in table or isinstance(table[asked], (Mapping, Unreadable)):
            known = [repr(name) for name in table if not str(name).startswith("~")]
            hint = f"They have {listing(known, 12)}." if known else "Pass its values instead."
            raise DataError(f"{option} names {asked!r}, which is not a column of the data. {hint}")
        name, asked = asked, table[asked]
    else:
        name = getattr(asked, "name", None) or option
    if np.shape(asked) not in ((rows,), (rows, 1)):
        raise DataError(
            f"{option} needs a value for each of the {rows} rows, not {np.shape(asked)}."
        )
    return variable(str(name), asked)


def chosen_groups(asked: Any, table: Mapping[Any, Any], rows: int) -> list[Variable]:
    """What `by=` gives: one column, or a list of names."""
    names = isinstance(asked, (list, tuple)) and all(
        isinstance(x, str) and x in table for x in asked
    )
    return [chosen("by", x, table, rows) for x in (asked if names else [asked])]


def follows(other: Variable, x: Variable) -> bool:
    """Whether a column is a smooth function of x, so that it need not be held or grouped by."""
    if other.levels is not None or x.levels is not None or other.values.dtype.kind == "M":
        return False
    known = np.flatnonzero((x.values == x.values) & (other.values == other.values))
    order = known[np.argsort(x.values[known])]
    steps, tied = np.diff(other.values[order]), x.values[order][1:] == x.values[order][:-1]
    turns = np.count_nonzero(np.diff(np.sign(steps[steps != 0])))
    rich = len(other.distinct) > max(len(x.distinct) / 2 - 1, 2)
    return bool(rich and turns <= min(_MOST_TURNS, len(order) // 4) and not steps[tied].any())


def grouping(candidates: Sequence[Variable], most: int = MOST_GROUPS) -> list[Variable]:
    """The first columns of few values that together give no more than `most` groups."""
    found: list[Variable] = []
    for x in candidates:
        if len(x.distinct) <= min(most, len(x.values) / 2) and len(groups([*found, x])) <= most:
            found.append(x)
    return found


def groups(by: Sequence[Variable]) -> dict[str, Any]:
    """The rows of each combination that occurs, by its label; or one group of them all."""
    if not by:
        return {"": slice(None)}
    dated = lambda x: x.values.dtype.kind == "M"
    by = [variable(x.name, x.values.astype(str)) if dated(x) else x for x in by]
    values = np.stack([x.values for x in by], 1)
    label = lambda key: ", ".join(f"{x.name} = {x.label(k)}" for x, k in zip(by, key, strict=True))
    keys = np.unique(values[~np.isnan(values).any(1)], axis=0)
    return {label(key): np.flatnonzero((values == key).all(1)) for key in keys}


def mark_axis(panel: Any, x: Variable) -> None:
    """Label the horizontal axis, with the levels of a category."""
    panel.set_xlabel(plain(x.name))
    if x.levels is not None:
        ticks = range(0, len(x.levels), -(-len(x.levels) // _MOST_TICKS))
        names = [plain(x.levels[k]) for k in ticks]
        slant = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 40 else {}
        panel.set_xticks(ticks, names, **slant)
        panel.set_xlim(-0.5, len(x.levels) - 0.5)
    elif x.values.dtype.kind == "M":
        panel.tick_params("x", labelrotation=30)
