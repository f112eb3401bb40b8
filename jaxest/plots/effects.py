"""Random effects with their intervals: a caterpillar for groups, and a line for each chain."""

from typing import Any

import numpy as np

from jaxest.inference.effects.result import Effects
from jaxest.plots import covariates as cv
from jaxest.plots.figure import (
    MOST_PANELS,
    ZERO,
    Canvas,
    canvas,
    label_text,
    picture,
    plain,
    require_single,
)
from jaxest.plots.predictions import draw_curve
from jaxest.plots.residuals import MANY_POINTS

_MOST_NAMED = 40  # levels that each have their label on the axis


@picture(Effects, "effects")
def _effects(effects: Effects, ax: Any, *, level: float = 0.95) -> Canvas:
    require_single(
        any(x.ndim > 1 + np.ndim(effects.bounds[k][0]) for k, x in effects.value.items()), "effects"
    )
    limits = effects.conf_int(level=level)
    every = [(name, k) for name, terms in effects.terms.items() for k in range(len(terms))]
    shown = every[:MOST_PANELS]
    named = [
        len(x)
        for k, x in effects.labels.items()
        if k not in effects.steps and len(x) <= _MOST_NAMED
    ]
    found = canvas(ax, len(shown), height=1.1 + 0.16 * max(named, default=0))
    entries: dict[str, Any] = {}
    for panel, (name, k) in zip(found.axes, shown, strict=True):
        labels, term = effects.labels[name], effects.terms[name][k]
        value = effects.value[name].reshape(len(labels), -1)[:, k]
        ends = limits[name].reshape(len(labels), -1, 2)[:, k]
        lower, upper = (np.ravel(x)[k] for x in effects.bounds[name])
        measure = f"effect and {100 * level:g}% interval"
        if name in effects.steps:
            entries |= _chains(panel, effects.steps[name], labels, value, ends)
            panel.set_ylabel(measure)
        else:
            _caterpillar(panel, labels, value, ends)
            panel.set_xlabel(measure)
        if lower < 0 < upper:
            (panel.axhline if name in effects.steps else panel.axvline)(0, **ZERO)
        panel.set_title(plain(f"{name}: {term}" if term else name), fontsize="medium")
    if len(shown) < len(every):
        found.title(f"The first {len(shown)} of {len(every)}")
    if 1 < len(entries) <= cv.MOST_GROUPS:
        found.legend(entries)
    return found


def _caterpillar(panel: Any, labels: np.ndarray, value: np.ndarray, ends: np.ndarray) -> None:
    """The levels in the order of their values. Very many intervals merge into a band."""
    order, count = np.argsort(value, kind="stable"), len(value)
    ranks, few, many = np.arange(1, count + 1), count <= _MOST_NAMED, count > MANY_POINTS
    width = float(np.clip(120 / count, 0.15, 1.5))
    panel.hlines(
        ranks, *ends[order].T, color="C0", linewidth=width, alpha=1 if few else 0.5, rasterized=many
    )
    panel.plot(
        value[order],
        ranks,
        "o",
        color="C0" if few else "0.1",
        ms=4 if few else 1.5,
        mew=0,
        rasterized=many,
    )
    if few:
        panel.set_yticks(ranks, [plain(label_text(x)) for x in labels[order]], fontsize="small")
        panel.set_ylim(0.4, count + 0.6)
    else:
        panel.set_ylabel(f"rank among {count:,} levels")


def _chains(
    panel: Any, over: str, labels: np.ndarray, value: np.ndarray, ends: np.ndarray
) -> dict[str, Any]:
    """The label of a state is its step, after those of its chain if there are several."""
    chains: dict[tuple, list[int]] = {(): list(range(len(labels)))}
    steps = labels
    if isinstance(labels[0], tuple):
        chains, steps = {}, np.array([label[-1] for label in labels])
        steps = steps.astype("datetime64[us]") if hasattr(steps[0], "isoformat") else steps
        for k, label in enumerate(labels):
            chains.setdefault(label[:-1], []).append(k)
    cv.mark_axis(panel, cv.Variable(over, steps))
    opacity = min(0.2, 1 / len(chains))
    return {
        label_text(chain): draw_curve(
            panel, steps[own], value[own], ends[own], f"C{k}", len(own) > 1, opacity
        )
        for k, (chain, own) in enumerate(chains.items())
    }
