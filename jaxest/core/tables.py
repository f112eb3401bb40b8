"""Results as text, as HTML and as data frames."""

import abc
import html
import importlib
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxest.core.labels import Labels, require_labels

_MOST_ROWS = 60


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.split(".")[0].replace("_", "-")
        raise ImportError(
            f"This needs {package}, which jaxest's extra [{extra}] brings: pip install {package}"
        ) from error


def _cell(value: Any) -> str:
    if isinstance(value, (float, np.floating)):
        return "-" if np.isnan(value) else f"{value:.6g}"
    return str(value)


class Page(NamedTuple):
    """A title, a table by columns, and notes."""

    title: str
    table: Mapping[str, Sequence[Any]]
    notes: Sequence[str] = ()
    most_rows: int = _MOST_ROWS

    def cells(self) -> list[list[str]]:
        columns = [
            [str(name), *map(_cell, values[: self.most_rows])]
            for name, values in self.table.items()
        ]
        return [list(row) for row in zip(*columns, strict=True)]

    def all_notes(self) -> list[str]:
        hidden = max((len(values) for values in self.table.values()), default=0) - self.most_rows
        return [f"... and {hidden} more rows; to_frame() has them all."] * (hidden > 0) + [
            *self.notes
        ]

    def text(self) -> str:
        rows = self.cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
            for row in rows
        ]
        notes = [textwrap.fill(note, 96, break_on_hyphens=False) for note in self.all_notes()]
        return "\n\n".join("\n".join(part) for part in ([self.title], lines, notes) if part)

    def html(self) -> str:
        tag = lambda name, text: f"<{name}>{html.escape(text)}</{name}>"
        rows = [
            "<tr>" + "".join(tag("td" if k else "th", cell) for cell in row) + "</tr>"
            for k, row in enumerate(self.cells())
        ]
        notes = "".join(tag("p", note) for note in self.all_notes())
        # The classes keep a notebook from reading dollar signs in names as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{tag("strong", self.title)}'
            f"<table>{''.join(rows)}</table>{notes}</div>"
        )


class Result(abc.ABC):
    """Gives a result its summary, its notebook view and its data frame.

    Attributes:
        labels: Those of a batch's datasets, if they have any. They replace a table's numbers.
    """

    labels: Labels | None = None

    @property
    def _dataset_labels(self) -> Labels | None:
        return self.labels

    @property
    def groups(self) -> list[Any]:
        """The label of each dataset, in the order of the leading axis."""
        return list(require_labels(self._dataset_labels).values)

    def _labelled(self, table: Mapping[str, Sequence[Any]]) -> Mapping[str, Sequence[Any]]:
        return table if (labels := self._dataset_labels) is None else labels.applied(table)

    def _labelled_page(self) -> Page:
        page = self._page()
        return page._replace(table=self._labelled(page.table))

    @abc.abstractmethod
    def _page(self) -> Page: ...

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        return self._page().table

    def summary(self) -> str:
        """The result as text for reading."""
        return self._labelled_page().text()

    def to_frame(self) -> Any:
        """The result as a tidy pandas data frame."""
        return require("pandas", "frames").DataFrame(dict(self._labelled(self._columns())))

    def __str__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self._labelled_page().html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.summary())


class FitResult(Result):
    """A result that keeps the `fit` that it was made from."""

    @property
    def labels(self) -> Labels | None:  # type: ignore[override]
        return self.fit.labels  # type: ignore[attr-defined]


def tidy(names: Sequence[str], label: str = "parameter", **columns: Any) -> dict[str, Any]:
    """Columns of shape (..., len(names)) as one long table, with a dataset column in a batch."""
    arrays = np.broadcast_arrays(*map(np.asarray, columns.values()))
    count = arrays[0].size // max(len(names), 1)
    table: dict[str, Any] = (
        {"dataset": np.repeat(np.arange(count), len(names))} if arrays[0].ndim > 1 else {}
    )
    table[label] = np.tile(np.array(names, object), count)
    return table | {name: array.ravel() for name, array in zip(columns, arrays, strict=True)}
