"""Risk curves, coverage and the other measures of a study."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxest.core.errors import DataError, listing
from jaxest.plots.figure import MOST_PANELS, Canvas, canvas, picture, plain
from jaxest.studies.result import Study

_TITLES = {
    "rmse": "RMSE",
    "mse": "risk (mean squared error)",
    "empirical_se": "empirical standard error",
    "model_se": "model standard error",
    "coverage_all": "coverage, over all replicates",
}
_MARKERS = "osD^vPX"
_DASHES = ("-", "--", "-.", ":")


@picture(Study, "measures")
def plot_study(
    study: Study,
    ax: Any,
    measures: str | Sequence[str] | None = None,
    parameters: str | Sequence[str] | None = None,
) -> Canvas:
    """A row for each parameter and a column for each measure. Bars span two Monte Carlo errors."""
    table = study.table
    if measures is None:
        gaps = (table["coverage_all"] < table["coverage"]).any()
        coverage = "coverage_all" if gaps else "coverage"
        measures = ["rmse", coverage if np.isfinite(table["coverage"]).any() else "bias"]
    measures = _chosen(measures, [name for name in table if f"{name}_mcse" in table], "measure")
    known = list(dict.fromkeys(table["parameter"].tolist()))
    parameters = known[: MOST_PANELS // len(measures)] if parameters is None else parameters
    parameters = _chosen(parameters, known, "parameter")
    found = canvas(ax, len(parameters) * len(measures), len(measures))
    lines: dict[str, Any] = {}
    for k, panel in enumerate(found.axes):
        parameter, measure = parameters[k // len(measures)], measures[k % len(measures)]
        lines |= _draw(panel, study, parameter, measure)
        panel.set(title=plain(parameter), ylabel=_TITLES.get(measure, measure))
        if measure == "bias" or measure.startswith("coverage"):
            panel.axhline(0 if measure == "bias" else study.level, c="0.5", lw=1, zorder=0)
    if len(lines) > 1:
        found.legend(lines)
    return found


def _chosen(asked: str | Sequence[str], known: list[str], kind: str) -> list[str]:
    chosen = [asked] if isinstance(asked, str) else list(asked)
    if not chosen or not set(chosen) <= set(known):
        raise DataError(f"Choose each {kind} from {listing(known, 12)}, not {asked!r}.")
    return chosen


def _abscissa(table: dict[str, np.ndarray], parameter: str) -> tuple[str, np.ndarray, bool]:
    """What varies along the x axis, its value in each row, and whether n needs its own lines."""
    scenarios, sized = table["scenario"].tolist(), len(set(table["n"])) > 1
    if len(set(scenarios)) == 1:
        return ("n", table["n"], False) if sized else ("", table["estimator"], False)
    for name in dict.fromkeys([parameter, *table["parameter"]]):
        rows = (table["parameter"] == name) & np.isfinite(table["truth"])
        truths = dict(zip(table["scenario"][rows], table["truth"][rows], strict=True))
        if len(set(truths.values())) == len(set(scenarios)):
            return f"true {name}", np.array([truths[s] for s in scenarios]), sized
    return "", table["scenario"], sized


def _draw(panel: Any, study: Study, parameter: str, measure: str) -> dict[str, Any]:
    table, lines = study.table, {}
    label, x, by_size = _abscissa(table, parameter)
    named = x.dtype.kind == "U"
    if named:
        names = list(dict.fromkeys(x.tolist()))
        slant = {"rotation": 20, "ha": "right"} if sum(map(len, names)) > 45 else {}
        panel.set_xticks(range(len(names)), list(map(plain, names)), **slant)
        panel.set_xlim(-0.5, len(names) - 0.5)
        x = np.array([names.index(name) for name in x])
    elif label == "n":
        panel.set_xscale("log")
        panel.set_xticks(np.unique(x), [f"{n:,}" for n in np.unique(x)])
        panel.minorticks_off()
    dodge = 0.4 / len(study.estimators) * (named and len(set(table["scenario"])) > 1)
    for k, estimator in enumerate(study.estimators):
        own = (table["estimator"] == estimator) & (table["parameter"] == parameter)
        for j, n in enumerate(dict.fromkeys(table["n"].tolist()) if by_size else [None]):
            rows = np.flatnonzero(own & (table["n"] == n) if by_size else own)
            rows = rows[np.argsort(x[rows])]
            if np.isfinite(table[measure][rows]).any():
                lines[f"{estimator}, n = {n:,}" if by_size else estimator] = panel.errorbar(
                    x[rows] + dodge * (k - (len(study.estimators) - 1) / 2),
                    table[measure][rows],
                    2 * table[f"{measure}_mcse"][rows],
                    color=f"C{k}",
                    marker=_MARKERS[(j if by_size else k) % len(_MARKERS)],
                    markersize=4,
                    linestyle="none" if named else _DASHES[j % len(_DASHES)],
                )
    panel.set_xlabel(plain(label))
    return lines
