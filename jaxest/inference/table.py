"""Fits side by side, for a paper."""

import dataclasses
import html
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxest._runtime.batch import take
from jaxest.core.errors import DataError, check_count, listing
from jaxest.core.layout import Layout
from jaxest.core.tables import Page, Result, require
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Mark, Status
from jaxest.inference.comparison import model_names, require_same_data
from jaxest.inference.effects.comparable import mixes_rules
from jaxest.inference.guards import has_estimate, require_fit
from jaxest.models.regression.model import Regression, main_parameter

_STARS = (0.05, 0.01, 0.001)
_MOST_DECIMALS, _MOST_FIGURES = 8, 12  # beyond these, a number is written with an exponent
_FORMATS = {"Parameters": ".0f", "Log-likelihood": ".2f", "AIC": ".2f", "BIC": ".2f"}
_LATEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    # After \\, a bracket or a star would be read as an argument. Others form ligatures.
    **{char: f"{{{char}}}" for char in "[]*-'`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
}


def table(fits: Any, *more: Fit, digits: int = 3, stars: bool = False) -> ModelTable:
    """Estimates, errors, counts and criteria, with a column for each fit.

    Args:
        fits: A list of fits or a dict of them by name; or the first of them. A batch gives a
            column for each of its datasets.
        *more: The others, if `fits` is one fit.
        digits: The significant digits of each error. Its estimate gets as many decimals.
        stars: Whether to mark p-values below 0.05, 0.01 and 0.001.

    Returns:
        A table with `to_frame()`, `to_markdown()` and `to_latex()`.

    Raises:
        DataError: If there is no fit, or two columns have one name.
    """
    check_count("digits", digits)
    given: Any = [fits, *more] if isinstance(fits, Result) else fits
    found = list(given.values() if isinstance(given, Mapping) else given)
    if not found:
        raise DataError("jx.table needs at least one fit.")
    for fit in found:
        require_fit(fit, "table")
    columns: list[tuple[str, Fit]] = []
    for name, fit in zip(model_names(given, found), found, strict=True):
        if not fit.batched:
            columns.append((str(name), fit))
            continue
        prefix = f"{name}: " * (len(found) > 1)
        labels = fit.groups if fit.labels else range(len(fit))
        spelled = (", ".join(map(str, x)) if isinstance(x, tuple) else x for x in labels)
        columns += [(f"{prefix}{label}", fit[k]) for k, label in enumerate(spelled)]
    if len(named := dict(columns)) < len(columns):
        raise DataError("Two columns of the table have the same name. Name the fits in a dict.")
    return _tabulated(named, digits, stars)


def _tabulated(fits: Mapping[str, Fit], digits: int, stars: bool) -> ModelTable:
    mains = {name: main for name, fit in fits.items() if (main := _main_coefficients(fit))}
    shared = "/".join(dict.fromkeys(mains.values()))
    elements = [_elements(fit.layout, mains.get(name), shared) for name, fit in fits.items()]
    terms = _terms([fit.layout for fit in fits.values()], elements, shared)
    place = {term: k for k, term in enumerate(terms)}
    estimate, se, p = np.full((3, len(terms), len(fits)), np.nan)
    fixed, criteria = np.zeros(estimate.shape, bool), np.full((4, len(fits)), np.nan)
    for k, fit in enumerate(fits.values()):
        if not has_estimate(fit):  # where a failed fit stopped says nothing of its model
            continue
        shown = np.flatnonzero(~fit.layout.redundant)
        rows, own = [place[elements[k][j][1]] for j in shown], take(dict(fit._columns()), shown)
        flat = fit.solution.marks[shown] == Mark.FLAT
        estimate[rows, k] = np.where(flat, np.nan, own["estimate"])
        se[rows, k], p[rows, k], fixed[rows, k] = own["se"], own["p"], fit.layout.fixed[shown]
        criteria[:, k] = fit.degrees_of_freedom, fit.loglik, fit.aic, fit.bic
    counts = {"Observations": np.array([fit.nobs for fit in fits.values()], float)}
    statistics = counts | dict(zip(_FORMATS, criteria, strict=True))
    marks = (p[..., None] < _STARS).sum(-1) * bool(stars)
    notes = _notes(fits, mains) + ["* p < 0.05, ** p < 0.01, *** p < 0.001."] * bool(stars)
    return ModelTable(list(fits), terms, estimate, se, fixed, marks, statistics, notes, digits)


def _main_coefficients(fit: Fit) -> str | None:
    """The parameter that a formula explains, whose name varies from family to family."""
    slots = fit.layout.slots
    parts = jax.tree.leaves(fit.model, is_leaf=lambda x: isinstance(x, Regression))
    linked = [name for x in parts if isinstance(x, Regression) for name in x.coef]
    main = main_parameter(list(slots))
    return main if main in linked and len(slots[main].shape) == 1 else None


def _elements(layout: Layout, main: str | None, shared: str) -> list[tuple[str, str]]:
    """The parameter and the name of each element, with the parameter `main` called `shared`."""
    owners = np.array(list(layout.slots), object)[layout.owners[0]]
    return [
        (shared, shared + name.removeprefix(owner)) if owner == main else (owner, name)
        for owner, name in zip(owners, layout.names, strict=True)
    ]


def _terms(
    layouts: Sequence[Layout], elements: Sequence[list[tuple[str, str]]], shared: str
) -> list[str]:
    """Every element's name, with those of one parameter together and coefficients first."""
    parameters: dict[str, dict[str, None]] = {}
    for layout, own in zip(layouts, elements, strict=True):
        for parameter, name in itertools.compress(own, ~layout.redundant):
            parameters.setdefault(parameter, {})[name] = None
    coefficients = {shared, *(name for layout in layouts for name in layout.labels)}
    order = sorted(parameters, key=lambda name: name not in coefficients)
    return [term for name in order for term in parameters[name]]


def _notes(fits: Mapping[str, Fit], mains: Mapping[str, str]) -> list[str]:
    errors: dict[str, list[str]] = {}
    for name, fit in fits.items():
        errors.setdefault(fit.errors, []).append(name)
    whose = lambda names: f" of {listing(names, len(names))}" * (len(errors) > 1)
    notes = [f"Standard errors{whose(x)} in parentheses, from {how}." for how, x in errors.items()]
    owners = {main: [name for name in mains if mains[name] == main] for main in mains.values()}
    if len(owners) > 1:
        each = [f"{main} in {listing(names, len(names))}" for main, names in owners.items()]
        notes.append(f"The coefficients are those of {'; of '.join(each)}.")
    for name, fit in fits.items():
        if fit.status != Status.MAXIMUM:
            notes.append(f"{name} is not a regular maximum: {fit.status.name}.")
        if fit.problems.groups[0].penalties:
            notes.append(f"{name} is a posterior mode.")
    if restricted := [name for name, fit in fits.items() if fit.method == "REML"]:
        notes.append(
            f"By REML: {listing(restricted, len(restricted))}. Such criteria compare only with "
            "those of REML fits that have the same coefficients."
        )
    if any(mixes_rules(list(fits.values()))):
        notes.append(
            "The effects are integrated by different rules, so the criteria differ by that too."
        )
    first, *others = fits.values()
    try:
        for other in others:
            require_same_data(first, other)
    except DataError:
        notes.append("The fits are to different data, so their criteria cannot be compared.")
    return notes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ModelTable(Result):
    """`estimate` and `se` have shape (terms, models), with NaN where a model has none."""

    names: list[str]
    terms: list[str]
    estimate: np.ndarray
    se: np.ndarray
    fixed: np.ndarray
    stars: np.ndarray
    statistics: dict[str, np.ndarray]
    notes: list[str]
    digits: int

    def to_frame(self) -> Any:
        """The numbers unrounded: a column for each model, and an index of term and statistic."""
        pandas = require("pandas", "frames")
        index = [(term, kind) for term in self.terms for kind in ("estimate", "se")]
        index += [(name, "value") for name in self.statistics]
        pairs = np.stack([self.estimate, self.se], 1).reshape(-1, len(self.names))
        rows = pandas.MultiIndex.from_tuples(index, names=["term", "statistic"])
        return pandas.DataFrame(np.vstack([pairs, *self.statistics.values()]), rows, self.names)

    def _rows(self) -> list[list[str]]:
        """The body as text, with each row's name first."""
        rows = []
        for term, *own in zip(
            self.terms, self.estimate, self.se, self.fixed, self.stars, strict=True
        ):
            cells = [_cells(self.digits, *each) for each in zip(*own, strict=True)]
            rows += [[term, *(cell[0] for cell in cells)], ["", *(cell[1] for cell in cells)]]
        for name, values in self.statistics.items():
            style = _FORMATS.get(name, ",.10g")
            rows.append([name, *("" if np.isnan(x) else format(x, style) for x in values)])
        return rows

    def to_markdown(self) -> str:
        """A pipe table, followed by the notes."""
        header = ["", *map(_markdown, self.names)]
        body = [[_markdown(cell) for cell in row] for row in self._rows()]
        widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
        rule = [":".ljust(widths[0], "-"), *(":".rjust(width, "-") for width in widths[1:])]
        padded = lambda row: [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]  # noqa: B912
        lines = [f"| {' | '.join(padded(row))} |" for row in (header, rule, *body)]
        return "\n".join([*lines, "", " ".join(map(_markdown, self.notes)), ""])

    def to_latex(self) -> str:
        """A `tabular` environment, which needs no package."""
        line = lambda cells: " & ".join(cells) + r" \\"
        body = [line([_latex(name), *map(_latex_number, rest)]) for name, *rest in self._rows()]
        count, rule = len(self.names), r"\hline"
        span = rf"\multicolumn{{{count + 1}}}{{l}}"
        return "\n".join([
            rf"\begin{{tabular}}{{l{'r' * count}}}", rule, line(["", *map(_latex, self.names)]),
            rule, *body[: 2 * len(self.terms)], rule, *body[2 * len(self.terms) :], rule,
            *(line([rf"{span}{{\footnotesize {_latex(note)}}}"]) for note in self.notes),
            r"\end{tabular}", "",
        ])  # fmt: skip

    def __repr__(self) -> str:
        return self.summary()

    def _page(self) -> Page:
        rows = self._rows()
        first = " " * (1 + max(map(len, self.names)))  # a heading that no model has
        columns = dict(zip([first, *self.names], zip(*rows, strict=True), strict=True))
        return Page("Models side by side", columns, self.notes, len(rows))


def _cells(digits: int, estimate: float, se: float, fixed: bool, stars: int) -> tuple[str, str]:
    """An estimate and its error, with the decimals that give the error its `digits`."""
    if np.isnan(estimate):
        return "", ""
    if not 0 < se < np.inf:
        return f"{estimate:.{digits + 1}g}", "(fixed)" * bool(fixed)
    power = lambda x: math.floor(math.log10(abs(x)))
    decimals = digits - 1 - power(float(f"{se:.{digits}g}"))
    largest = power(max(abs(estimate), se))
    if decimals <= _MOST_DECIMALS and largest < _MOST_FIGURES:
        texts = [f"{x:z.{max(decimals, 0)}f}" for x in (estimate, se)]
    else:
        texts = [f"{estimate:.{min(largest + decimals, _MOST_FIGURES)}e}", f"{se:.{digits - 1}e}"]
    return texts[0] + "*" * stars, f"({texts[1]})"


def _markdown(text: str) -> str:
    # Brackets alone are text, and a name is easier to read with them as they are.
    escaped = re.sub(r"[\\`*_|$~^@#]|(?<=\])[(\[{]", r"\\\g<0>", " ".join(text.split()))
    return html.escape(escaped, quote=False)


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def _latex_number(cell: str) -> str:
    if not re.search(r"\d|inf", cell):
        return cell
    cell = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", cell)
    cell = re.sub(r"\*+", r"{}^{\g<0>}", cell)
    return "$" + cell.replace(",", "{,}").replace("inf", r"\infty") + "$"
