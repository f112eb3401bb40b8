"""The `plot` verb, and what every figure shares."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxest.core.errors import DataError, listing
from jaxest.core.layout import Layout
from jaxest.core.tables import require

_PANEL = (4.6, 3.4)  # inches
_LETTERS, _MARK = 14, 6  # to an inch of a legend; and as many as a mark is wide
MOST_PANELS = 12
_MOST_LETTERS = 24  # of the label of a group
ZERO = {"color": "0.4", "linewidth": 1, "linestyle": "--"}  # the style of a line at zero

# For each class of result, its pictures by kind. The default is under None too.
_PICTURES: dict[type, dict[str | None, Callable[..., Canvas]]] = {}


def plot(result: Any, kind: str | None = None, *, ax: Any = None, **options: Any) -> Any:
    """Draw a result.

    Args:
        result: A fit, or the result of an inference verb, a posterior or a study.
        kind: For a fit, "intervals" (the default), "fit", "qq", "residuals" or "predictive". For
            a posterior, "density" (the default) or "predictive".
        ax: Matplotlib axes to draw in, or a list with one for each panel. A single subplot is
            divided if the picture has several panels.
        **options: `level` for most pictures with intervals; `x` and `by`, names of columns, for a
            prediction or a fit over its data; `key`, `replicates` and `design` for what is
            simulated; `points` for a profile; `method` for a bootstrap; `names` for a fit or a
            posterior; `measures` and `parameters` for a study.

    Returns:
        The matplotlib figure.

    Raises:
        TypeError: If that kind of result has no picture.
        ValueError: If it has none of this `kind`.
    """
    name = type(result).__name__
    pictures = next((_PICTURES[cls] for cls in type(result).__mro__ if cls in _PICTURES), None)
    if pictures is None:
        known = sorted(cls.__name__ for cls in _PICTURES)
        raise TypeError(f"There is no plot of a {name}. jx.plot takes: {listing(known, 20)}.")
    if kind not in list(pictures):
        known = sorted(repr(word) for word in pictures if word)
        raise ValueError(f"A {name} has the plots {listing(known)}, not {kind!r}.")
    return pictures[kind](result, ax, **options).figure


def picture[F: Callable[..., Canvas]](
    cls: type, kind: str, default: bool = False
) -> Callable[[F], F]:
    """Register `draw(result, ax, **options)` for this class. A lone picture is the default."""

    def register(draw: F) -> F:
        pictures = _PICTURES.setdefault(cls, {})
        pictures |= dict.fromkeys([kind, None] if default or not pictures else [kind], draw)
        return draw

    return register


@dataclasses.dataclass
class Canvas:
    """The panels of one picture. In a figure that is the caller's, it keeps to its own axes."""

    axes: list[Any]
    owns_figure: bool

    @property
    def figure(self) -> Any:
        return self.axes[0].get_figure(root=True)

    def title(self, text: str) -> None:
        (self.figure.suptitle if self.owns_figure else self.axes[0].set_title)(plain(text))

    def legend(self, entries: Mapping[str, Any] | None = None, inside: str = "best") -> None:
        """By default the first panel's. It goes under the figure, or `inside` a caller's axes."""
        if entries is None:
            handles, labels = self.axes[0].get_legend_handles_labels()
            entries = dict(zip(labels, handles, strict=True))
        given = list(entries.values()), list(map(plain, entries))
        if not self.owns_figure:
            self.axes[0].legend(
                *given, loc=inside, fontsize="small", framealpha=0.85, edgecolor="0.85"
            )
            return
        letters = np.array([len(label) + _MARK for label in entries])
        room = _LETTERS * self.figure.get_figwidth()
        columns = len(letters) if letters.sum() <= room else max(int(room / letters.max()), 1)
        self.figure.legend(
            *given, loc="outside lower center", ncols=columns,
            frameon=False, fontsize="small", columnspacing=1,
        )  # fmt: skip


def canvas(
    ax: Any, panels: int = 1, columns: int = 3, size: Any = None, height: float = 0
) -> Canvas:
    """So many panels, at most `columns` to a row: in `ax`, or else in a new figure.

    That has a `size` in inches, or else panels of at least this `height`.
    """
    rows = -(-panels // columns)
    columns = -(-panels // rows)
    if ax is not None:
        return Canvas(_within(list(np.ravel(ax)), panels, (rows, columns)), False)
    size = size or (_PANEL[0] * columns, max(_PANEL[1], height) * rows)
    figure = require("matplotlib.pyplot", "plots").figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    axes = [figure.add_subplot(grid[k]) for k in range(panels)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return Canvas(axes, True)


def _within(axes: list[Any], panels: int, shape: tuple[int, int]) -> list[Any]:
    if not all(isinstance(x, require("matplotlib.axes", "plots").Axes) for x in axes):
        raise TypeError("ax takes matplotlib axes, as in figure, ax = plt.subplots().")
    if len(axes) == panels:
        return axes
    if len(axes) != 1 or axes[0].get_subplotspec() is None:
        raise DataError(f"This picture has {panels} panels, and ax has {len(axes)}.")
    grid = axes[0].get_subplotspec().subgridspec(*shape)
    axes[0].set_subplotspec(grid[0])
    return axes + [axes[0].get_figure(root=False).add_subplot(grid[k]) for k in range(1, panels)]


def require_single(batched: bool, kind: str) -> None:
    """Refuse a batch."""
    if batched:
        raise DataError(f"A plot shows the {kind} of one dataset. Compute it for fits[0], say.")


def elements(layout: Layout, names: str | Sequence[str]) -> np.ndarray:
    """The flat positions of these parameters, or of elements of them."""
    names = [names] if isinstance(names, str) else names
    return np.concatenate([layout.locate(name).ravel() for name in names])


def label_text(label: Any) -> str:
    """The label of a group, which may be a tuple, short enough for an axis."""
    text = ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return text if len(text) <= _MOST_LETTERS else text[: _MOST_LETTERS - 1] + "…"


def plain(text: object) -> str:
    """`text`, escaped so that matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")
