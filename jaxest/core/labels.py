"""The labels of a batch's datasets."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxest.core.errors import DataError, listing


@dataclasses.dataclass(frozen=True)
class Labels:
    """`values` has a label for each dataset: a tuple, if there are several `columns`."""

    columns: tuple[Any, ...]
    values: tuple[Any, ...]

    @functools.cached_property
    def _places(self) -> dict[Any, int]:
        return {label: k for k, label in enumerate(self.values)}

    def index(self, label: Any) -> int:
        """The number of the dataset with this label."""
        label = tuple(label) if isinstance(label, list) else label
        if label not in self._places:
            known = listing([repr(x) for x in self.values])
            raise DataError(f"There is no group {label!r}. There are {known}.")
        return self._places[label]

    def applied(self, table: Mapping[str, Sequence[Any]]) -> Mapping[Any, Sequence[Any]]:
        """The table with the labels in place of its column of datasets' numbers, if it has one."""
        if "dataset" not in table:
            return table
        rest = {name: x for name, x in table.items() if name != "dataset"}
        parts = zip(*self.values, strict=True) if len(self.columns) > 1 else [self.values]
        numbers = np.asarray(table["dataset"])
        own = {
            f"group_{name}" if name in rest else name: np.fromiter(x, object)[numbers].tolist()
            for name, x in zip(self.columns, parts, strict=True)
        }
        return own | rest


def labels_field() -> Any:
    """The field in which a result that is a pytree keeps its labels."""
    return dataclasses.field(default=None, metadata={"static": True})


def member_name(labels: Labels | None, index: int) -> str:
    """How a message refers to one dataset of a batch."""
    return f"number {index}" if labels is None else f"group {labels.values[index]!r}"


def require_labels(labels: Labels | None) -> Labels:
    """The labels, or an error for a result that has none."""
    if labels is None:
        raise AttributeError(
            "Only the results of by=, or of a dict of tables with batched=True, have groups."
        )
    return labels


def common_labels(first: Labels | None, second: Labels | None) -> Labels | None:
    """The labels of two batches whose datasets are matched in order."""
    if first and second and first.values != second.values:
        raise DataError("The results have different groups, or have them in another order.")
    return first or second
