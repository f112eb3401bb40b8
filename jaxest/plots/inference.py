"""Pictures of fits and of what is inferred from them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxest.checking.comparison import LooComparison
from jaxest.checking.loo import Loo
from jaxest.checking.loo_posterior import MOST_K
from jaxest.core.errors import DataError
from jaxest.core.labels import Labels
from jaxest.core.links import normal_quantile
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Status
from jaxest.inference.bootstrap.result import Bootstrap
from jaxest.inference.comparison import Comparison
from jaxest.inference.derived import Derived
from jaxest.inference.hypotheses import HypothesisTest
from jaxest.inference.profile.contours import Contour
from jaxest.inference.profile.result import Profile
from jaxest.inference.stability.sensitivity import Stability
from jaxest.plots.figure import (
    MOST_PANELS,
    ZERO,
    Canvas,
    canvas,
    elements,
    label_text,
    picture,
    plain,
    require_single,
)

_MOST_INTERVALS = 40


def _panels(ax: Any, names: Sequence[str], height: float = 0) -> Canvas:
    found = canvas(ax, min(len(names), MOST_PANELS), height=height)
    for panel, name in zip(found.axes, names, strict=False):
        panel.set_xlabel(plain(name))
        panel.locator_params("x", nbins=6)
    if len(names) > MOST_PANELS:
        found.title(f"The first {MOST_PANELS} of {len(names)}")
    return found


def _histograms(ax: Any, names: Sequence[str], draws: np.ndarray, counted: str) -> Canvas:
    found = _panels(ax, names)
    for panel, column in zip(found.axes, draws.T, strict=False):
        finite = column[np.isfinite(column)]
        varies = len(finite) and np.ptp(finite) > 1e-12 * abs(finite[0])
        panel.hist(finite, min(math.ceil(2 * len(finite) ** 0.5), 40) if varies else 1, alpha=0.7)
        panel.locator_params("y", integer=True)
        hidden = len(column) - len(finite)
        panel.set_ylabel(counted + f" ({hidden:,} failed or infinite)" * (hidden > 0))
    return found


def _by_name(ax: Any, names: Sequence[Any], extra: float = 0) -> Canvas:
    """One panel with a line for each name, from the top."""
    found = canvas(ax, size=(5.5, 1.1 + extra + 0.3 * len(names)))
    found.axes[0].set_yticks(range(len(names)), list(map(plain, names)))
    found.axes[0].set_ylim(len(names) - 0.5, -0.5)
    return found


def _by_group(
    ax: Any, labels: Labels, names: Sequence[str], value: np.ndarray, limits: np.ndarray,
    level: float, signed: np.ndarray,
) -> Canvas:  # fmt: skip
    """A panel for each element, with a line for each dataset of a batch."""
    found, rows = _panels(ax, names, 1.1 + 0.16 * len(value)), range(len(value))
    for k, panel in enumerate(found.axes):
        panel.hlines(rows, *limits[:, k].T)
        panel.plot(value[:, k], rows, "o", markersize=4)
        if signed[k]:
            panel.axvline(0, **ZERO)
        panel.set_yticks(rows, [plain(label_text(x)) for x in labels.values], fontsize="small")
        panel.set(
            xlabel=plain(f"{names[k]} and its {100 * level:g}% interval"),
            ylim=(len(rows) - 0.5, -0.5),
        )
    return found


def _intervals(
    ax: Any, names: Sequence[str], value: np.ndarray, limits: np.ndarray, level: float,
    signed: np.ndarray,
) -> Canvas:  # fmt: skip
    """Zero is marked if any element is `signed`, so that it could lie on either side."""
    shown = min(len(names), _MOST_INTERVALS)
    found = _by_name(ax, names[:shown])
    (panel,) = found.axes
    panel.hlines(range(shown), *limits[:shown].T)
    panel.plot(value[:shown], range(shown), "o")
    if np.any(signed):
        panel.axvline(0, **ZERO)
    more = f" (the first {shown} of {len(names)})" * (shown < len(names))
    panel.set_xlabel(f"estimate and {100 * level:g}% interval{more}")
    return found


@picture(Fit, "intervals", default=True)
def _(fit: Fit, ax: Any, *, level: float = 0.95, names: Sequence[str] | None = None) -> Canvas:
    layout = fit.layout
    chosen = np.arange(layout.size) if names is None else elements(layout, names)
    labels, values = [layout.names[k] for k in chosen], fit.flat_params[..., chosen]
    signed = (layout.bounds[0] < 0) & (layout.bounds[1] > 0)
    if fit.batched:
        values = np.where(fit.converged[:, None], values, np.nan)
        if fit.labels is None or len(fit) > _MOST_INTERVALS:
            return _histograms(ax, labels, values, "datasets")
        limits = np.where(np.isnan(values)[..., None], np.nan, fit.flat_conf_int(level)[:, chosen])
        return _by_group(ax, fit.labels, labels, values, limits, level, signed[chosen])
    found = _intervals(ax, labels, values, fit.flat_conf_int(level)[chosen], level, signed[chosen])
    found.title(layout.title + f": {fit.status.name}" * (fit.status != Status.MAXIMUM))
    return found


@picture(Derived, "intervals")
def _(derived: Derived, ax: Any, *, level: float = 0.95) -> Canvas:
    names, value, shape = derived.names, derived.linear.value, derived.shape
    signed = np.broadcast_to((shape.lower < 0) & (shape.upper > 0), len(names))
    if value.ndim > 1:
        if derived.labels is None or len(value) > _MOST_INTERVALS:
            return _histograms(ax, names, value, "datasets")
        return _by_group(
            ax, derived.labels, names, value, derived.flat_conf_int(level), level, signed
        )
    return _intervals(ax, names, value, derived.flat_conf_int(level), level, signed)


@picture(Profile, "profile")
def _(profile: Profile, ax: Any, *, level: float = 0.95, points: int = 41) -> Canvas:
    require_single(profile.fit.batched, "profile")
    (values, heights), limits = profile.flat_curve(points), profile.flat_conf_int(level)[0]
    cutoff = -(normal_quantile(level) ** 2) / 2
    found = _panels(ax, profile.names)
    for panel, x, y, ends in zip(found.axes, values[0], heights[0], limits, strict=False):
        panel.plot(x, y - profile.loglik, label="profile")
        panel.axhline(cutoff, color="grey", linestyle=":", label=f"{100 * level:g}% cut-off")
        if not np.isnan(ends).any():
            panel.axvspan(*np.clip(ends, x[0], x[-1]), alpha=0.12, linewidth=0, label="interval")
        top = max(np.fmax.reduce(y - profile.loglik), 0)
        panel.set(
            ylim=(2.2 * cutoff, top - 0.15 * cutoff), ylabel="log-likelihood less its maximum"
        )
    found.legend()
    return found


@picture(Contour, "contour")
def _(contour: Contour, ax: Any) -> Canvas:
    require_single(contour.points.ndim > 2, "contour")
    found = canvas(ax, size=(5, 4.2))
    (panel,) = found.axes
    closed = lambda points: np.vstack([points, points[:1]]).T
    panel.plot(*closed(contour.points), label="likelihood ratio")
    panel.plot(*closed(contour.wald), ":", color="grey", label="Wald")
    panel.plot(*contour.value, "k+", label="estimate")
    first, second = map(plain, contour.names)
    panel.set(xlabel=first, ylabel=second, title=f"{100 * contour.level:g}% region")
    found.legend(inside="lower right")
    return found


@picture(Bootstrap, "histogram")
def _(result: Bootstrap, ax: Any, *, level: float = 0.95, method: str = "percentile") -> Canvas:
    require_single(result.fit.batched, "bootstrap")
    found = _histograms(ax, result.shape.names, result.draws, "refits")
    limits = result.flat_conf_int(level, method)
    for panel, value, ends in zip(found.axes, result.linear.value, limits, strict=False):
        panel.axvline(value, color="black", label="estimate")
        for end, label in zip(ends, [f"{100 * level:g}% limits", None], strict=True):
            panel.axvline(end, color="black", linestyle=":", label=label)
    found.legend()
    return found


@picture(Stability, "stability")
def _(result: Stability, ax: Any) -> Canvas:
    fit = result.fit
    require_single(fit.batched, "stability")
    if fit.status != Status.MAXIMUM:
        raise DataError(f"There are no refits to plot. {result.message}")
    names, rowwise = fit.layout.names[: MOST_PANELS - 1], fit.problems.groups[0].form.rowwise
    found = canvas(ax, len(names) + rowwise)
    for k, (panel, name) in enumerate(zip(found.axes, names, strict=False)):
        panel.plot(
            result.refits.estimates[:, k], result.refits.se[:, k], "o", alpha=0.6, label="refits"
        )
        panel.plot(fit.flat_params[k], fit.flat_se[k], "k+", markersize=12, label="fit")
        panel.set(xlabel=plain(name), ylabel="standard error")
        panel.set_ylim(0, 1.1 * panel.get_ylim()[1])
    found.legend()
    if rowwise:
        distance = result.cooks_distance
        found.axes[-1].vlines(
            np.arange(len(distance)), 0, distance, rasterized=len(distance) > 5000
        )
        found.axes[-1].set(xlabel="row", ylabel="Cook's distance")
        found.axes[-1].locator_params("x", integer=True)
        for row in result.influential_rows[:3]:
            found.axes[-1].annotate(str(row), (row, distance[row]), ha="center", va="bottom")
    found.title("Stable" if result.stable else "Unstable")
    return found


@picture(HypothesisTest, "null")
def _(test: HypothesisTest, ax: Any) -> Canvas:
    if np.ndim(test.statistic):
        return _histograms(ax, ["p-value"], test.p_value[:, None], "datasets")
    if test.null_statistics is None:
        raise DataError("A single test has a plot only with a bootstrap null: pass bootstrap=999.")
    found = _histograms(ax, ["statistic under the null"], test.null_statistics[:, None], "refits")
    found.axes[0].axvline(test.statistic, color="black", label=f"observed, p = {test.p_value:.3g}")
    found.legend()
    return found


@picture(Comparison, "comparison")
def _(comparison: Comparison, ax: Any) -> Canvas:
    require_single(comparison.loglik.ndim > 1, "comparison")
    rows = range(len(comparison.names))
    found = _by_name(ax, comparison.names, 0.4)
    (panel,) = found.axes
    for label, scores, marker in (("AIC", comparison.aic, "o"), ("BIC", comparison.bic, "x")):
        panel.plot(scores - np.fmin.reduce(scores), rows, marker, label=label)
    panel.set_xlabel("distance from the best")
    found.legend()
    return found


@picture(LooComparison, "comparison")
def _(comparison: LooComparison, ax: Any) -> Canvas:
    require_single(comparison.counts.ndim > 1, "comparison")
    found, gaps = _by_name(ax, comparison.names), comparison.elpd_diff
    (panel,) = found.axes
    panel.errorbar(gaps, range(len(gaps)), xerr=2 * comparison.se_diff, fmt="o")
    panel.axvline(0, **ZERO)
    panel.set_xlabel("elpd less that of the best, with two standard errors")
    return found


@picture(Loo, "pointwise")
def _(result: Loo, ax: Any) -> Canvas:
    """The rows that sway the model stand out: by their Pareto shapes, or in a fit by their cost."""
    require_single(result.counts.ndim > 1, "leave-one-out")
    found, rows = canvas(ax), np.arange(len(result.counts))
    (panel,), of_fit = found.axes, isinstance(result.result, Fit)
    heights = result.within - result.pointwise if of_fit else result.pareto_k
    panel.plot(rows, heights, "o", markersize=3, rasterized=len(rows) > 5000)
    if not of_fit:
        panel.axhline(MOST_K, color="0.5", linestyle=":")
    panel.set(
        xlabel=result._unit, ylabel="log density lost by leaving out" if of_fit else "Pareto shape"
    )
    panel.locator_params("x", integer=True)
    return found
