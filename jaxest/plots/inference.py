"""Pictures of fits and of what is inferred from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxest.core.errors import DataError
from jaxest.core.links import normal_quantile
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Status
from jaxest.inference.bootstrap.result import Bootstrap
from jaxest.inference.comparison import Comparison
from jaxest.inference.derived import Derived
from jaxest.inference.hypotheses import HypothesisTest
from jaxest.inference.prediction import Prediction
from jaxest.inference.profile.contours import Contour
from jaxest.inference.profile.result import Profile
from jaxest.inference.stability.sensitivity import Stability
from jaxest.plots.figure import MOST_PANELS, new_figure, plain, plot

_MOST_INTERVALS = 40


def _require_single(batched: bool, kind: str) -> None:
    if batched:
        raise DataError(f"A plot shows the {kind} of one dataset. Compute it for fits[0], say.")


def _legend(figure: Any) -> None:
    """The first panel's legend, outside it, where its marks cannot be taken for data."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, frameon=False, loc="outside lower center", ncols=len(labels))


def _panels(names: Sequence[str]) -> tuple[Any, list[Any]]:
    figure, axes = new_figure(min(len(names), MOST_PANELS))
    for panel, name in zip(axes, names, strict=False):
        panel.set_xlabel(plain(name))
        panel.locator_params("x", nbins=6)
    if len(names) > MOST_PANELS:
        figure.suptitle(f"The first {MOST_PANELS} of {len(names)}")
    return figure, axes


def _histograms(names: Sequence[str], draws: np.ndarray, counted: str) -> tuple[Any, list[Any]]:
    figure, axes = _panels(names)
    for panel, column in zip(axes, draws.T, strict=False):
        finite = column[np.isfinite(column)]
        panel.hist(
            finite, 40 if len(finite) and np.ptp(finite) > 1e-12 * abs(finite[0]) else 1, alpha=0.7
        )
        hidden = len(column) - len(finite)
        panel.set_ylabel(counted + f" ({hidden:,} failed or infinite)" * (hidden > 0))
    return figure, axes


def _intervals(names: Sequence[str], value: np.ndarray, limits: np.ndarray, level: float) -> Any:
    if value.ndim > 1:
        return _histograms(names, value, "datasets")[0]
    shown = min(len(names), _MOST_INTERVALS)
    figure, (panel,) = new_figure(figsize=(5.5, 1.1 + 0.3 * shown))
    panel.hlines(range(shown), *limits[:shown].T)
    panel.plot(value[:shown], range(shown), "o")
    panel.set_yticks(range(shown), list(map(plain, names[:shown])))
    more = f" (the first {shown} of {len(names)})" * (shown < len(names))
    panel.set(ylim=(shown - 0.5, -0.5), xlabel=f"estimate and {100 * level:g}% interval{more}")
    return figure


@plot.register
def _(fit: Fit, *, level: float = 0.95) -> Any:
    if fit.batched:
        estimates = np.where(fit.converged[:, None], fit.flat_params, np.nan)
        return _histograms(fit.layout.names, estimates, "datasets")[0]
    figure = _intervals(fit.layout.names, fit.flat_params, fit.flat_conf_int(level), level)
    figure.suptitle(plain(f"{fit.layout.title}: {fit.status.name}"))
    return figure


@plot.register
def _(derived: Derived, *, level: float = 0.95) -> Any:
    return _intervals(derived.names, derived.linear.value, derived.flat_conf_int(level), level)


@plot.register
def _(profile: Profile, *, level: float = 0.95, points: int = 41) -> Any:
    _require_single(profile.fit.batched, "profile")
    (values, heights), limits = profile.flat_curve(points), profile.flat_conf_int(level)[0]
    cutoff = -(normal_quantile(level) ** 2) / 2
    figure, axes = _panels(profile.names)
    for panel, x, y, ends in zip(axes, values[0], heights[0], limits, strict=False):
        panel.plot(x, y - profile.loglik, label="profile")
        panel.axhline(cutoff, color="grey", linestyle=":", label=f"{100 * level:g}% cut-off")
        if not np.isnan(ends).any():
            panel.axvspan(*np.clip(ends, x[0], x[-1]), alpha=0.12, linewidth=0, label="interval")
        top = max(np.fmax.reduce(y - profile.loglik), 0)
        panel.set(
            ylim=(2.2 * cutoff, top - 0.15 * cutoff), ylabel="log-likelihood less its maximum"
        )
    _legend(figure)
    return figure


@plot.register
def _(contour: Contour) -> Any:
    _require_single(contour.points.ndim > 2, "contour")
    figure, (panel,) = new_figure(figsize=(5, 4.2))
    closed = lambda points: np.vstack([points, points[:1]]).T
    panel.plot(*closed(contour.points), label="likelihood ratio")
    panel.plot(*closed(contour.wald), ":", color="grey", label="Wald")
    panel.plot(*contour.value, "k+", label="estimate")
    first, second = map(plain, contour.names)
    panel.set(xlabel=first, ylabel=second, title=f"{100 * contour.level:g}% region")
    _legend(figure)
    return figure


@plot.register
def _(result: Bootstrap, *, level: float = 0.95, method: str = "percentile") -> Any:
    _require_single(result.fit.batched, "bootstrap")
    figure, axes = _histograms(result.shape.names, result.draws, "refits")
    limits = result.flat_conf_int(level, method)
    for panel, value, ends in zip(axes, result.linear.value, limits, strict=False):
        panel.axvline(value, color="black", label="estimate")
        for end, label in zip(ends, [f"{100 * level:g}% limits", None], strict=True):
            panel.axvline(end, color="black", linestyle=":", label=label)
    _legend(figure)
    return figure


@plot.register
def _(result: Stability) -> Any:
    fit = result.fit
    _require_single(fit.batched, "stability")
    if fit.status != Status.MAXIMUM:
        raise DataError(f"There are no refits to plot. {result.message}")
    names, rowwise = fit.layout.names[: MOST_PANELS - 1], fit.problems.groups[0].form.rowwise
    figure, axes = new_figure(len(names) + rowwise)
    for k, (panel, name) in enumerate(zip(axes, names, strict=False)):
        panel.plot(
            result.refits.estimates[:, k], result.refits.se[:, k], "o", alpha=0.6, label="refits"
        )
        panel.plot(fit.flat_params[k], fit.flat_se[k], "k+", markersize=12, label="fit")
        panel.set(xlabel=plain(name), ylabel="standard error")
        panel.set_ylim(0, 1.1 * panel.get_ylim()[1])
    _legend(figure)
    if rowwise:
        distance = result.cooks_distance
        axes[-1].vlines(np.arange(len(distance)), 0, distance, rasterized=len(distance) > 5000)
        axes[-1].set(xlabel="row", ylabel="Cook's distance")
        axes[-1].locator_params("x", integer=True)
        for row in result.influential_rows[:3]:
            axes[-1].annotate(str(row), (row, distance[row]), ha="center", va="bottom")
    figure.suptitle("Stable" if result.stable else "Unstable")
    return figure


@plot.register
def _(test: HypothesisTest) -> Any:
    if np.ndim(test.statistic):
        return _histograms(["p-value"], test.p_value[:, None], "datasets")[0]
    if test.null_statistics is None:
        raise DataError("A single test has a plot only with a bootstrap null: pass bootstrap=999.")
    figure, (panel,) = _histograms(
        ["statistic under the null"], test.null_statistics[:, None], "refits"
    )
    panel.axvline(test.statistic, color="black", label=f"observed, p = {test.p_value:.3g}")
    _legend(figure)
    return figure


@plot.register
def _(comparison: Comparison) -> Any:
    _require_single(comparison.loglik.ndim > 1, "comparison")
    rows = range(len(comparison.names))
    figure, (panel,) = new_figure(figsize=(5.5, 1.4 + 0.35 * len(rows)))
    for label, scores, marker in (("AIC", comparison.aic, "o"), ("BIC", comparison.bic, "x")):
        panel.plot(scores - np.fmin.reduce(scores), rows, marker, label=label)
    panel.set_yticks(rows, list(map(plain, comparison.names)))
    panel.set(ylim=(len(rows) - 0.5, -0.5), xlabel="distance from the best")
    _legend(figure)
    return figure


@plot.register
def _(prediction: Prediction, *, x: Any = None, level: float = 0.95) -> Any:
    """`x` is a covariate to plot against, with a value for each row."""
    _require_single(prediction.fit.batched, "prediction")
    value = prediction.value.reshape(len(prediction.value), -1)
    limits = prediction.conf_int(level=level).reshape(*value.shape, 2)
    place = np.arange(len(value)) if x is None else np.asarray(x)
    if place.shape != (len(value),):
        raise DataError(f"x needs a value for each of the {len(value)} rows, not {place.shape}.")
    figure, (panel,) = new_figure()
    order = np.argsort(place)
    for column, ends in zip(value[order].T, limits[order].swapaxes(0, 1), strict=True):
        (line,) = panel.plot(place[order], column, "o" if x is None else "-", markersize=3)
        if x is None:
            panel.vlines(place, *ends.T, color=line.get_color())
        else:
            panel.fill_between(
                place[order], *ends.T, color=line.get_color(), alpha=0.2, linewidth=0
            )
    label = "row" if x is None else getattr(x, "name", None) or "x"
    panel.set(xlabel=plain(label), ylabel=f"prediction and {100 * level:g}% interval")
    return figure
