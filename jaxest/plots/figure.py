"""The `plot` verb, and what every figure shares."""

import functools
from typing import Any

from jaxest.core.errors import listing
from jaxest.core.tables import require

_PANEL = (4.6, 3.4)  # inches
MOST_PANELS = 12


@functools.singledispatch
def plot(result: Any, **options: Any) -> Any:
    """Draw a result.

    Args:
        result: A fit, or the result of an inference verb, a posterior or a study.
        **options: `level` for anything with intervals; `points` for a profile; `method` for a
            bootstrap; `x`, a covariate, for a prediction; `names` for a posterior; `measures`
            and `parameters` for a study.

    Returns:
        A matplotlib figure.

    Raises:
        TypeError: If that kind of result has no picture.
    """
    kinds = sorted(kind.__name__ for kind in plot.registry if kind is not object)
    raise TypeError(
        f"There is no plot of a {type(result).__name__}. jx.plot takes: {listing(kinds, 20)}."
    )


def new_figure(panels: int = 1, columns: int = 3, **options: Any) -> tuple[Any, list[Any]]:
    """A figure and a list of `panels` axes, at most `columns` to a row.

    `options` go to `pyplot.subplots`.
    """
    pyplot = require("matplotlib.pyplot", "plots")
    rows = -(-panels // columns)
    columns = -(-panels // rows)
    options = {
        "figsize": (_PANEL[0] * columns, _PANEL[1] * rows),
        "layout": "constrained",
    } | options
    figure, grid = pyplot.subplots(rows, columns, squeeze=False, **options)
    axes = list(grid.ravel())
    for spare in axes[panels:]:
        spare.remove()
    for panel in axes[:panels]:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes[:panels]


def plain(text: object) -> str:
    """`text`, escaped so that matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")
