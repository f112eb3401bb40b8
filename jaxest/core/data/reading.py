"""Find the way of reading a dataset under which the model's code runs."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxest._runtime.tracing import is_array, is_tracer, namespace
from jaxest.core.data.columns import Columns, Unreadable, column_names
from jaxest.core.errors import DataError, ModelError
from jaxest.core.form import Column, Form, Recipe, analyse
from jaxest.core.layout import Skeleton

_ONE_LEAF = jax.tree.structure(0)


class Reader(NamedTuple):
    """Reads datasets for one model. `lead` counts their batch axes."""

    skeleton: Skeleton
    fixed: tuple
    rowwise: bool
    lead: int
    analysed: dict[Recipe, tuple[Form, int] | Exception]  # so that a call traces each shape once
    rows: int = 32  # how many rows to trace a row model's whole-data methods with

    def __call__(self, data: Columns) -> tuple[Form, list[Any]]:
        """The form, and the columns that it uses, not yet cast."""
        if not any(is_array(x) or isinstance(x, Unreadable) for x in data.leaves):
            data = data._replace(leaves=[_as_number(x) for x in data.leaves])
        failures: list[Exception] = []
        for table, dtypes in self._readings(data):
            found = [self._analyse(table, dtypes, flat) for flat in self._flattenings(table)]
            forms = [result for result in found if not isinstance(result, Exception)]
            if forms:
                # A column of shape (n, 1) that broadcasts against (n,) shows as a large array.
                form = min(forms, key=lambda result: result[1])[0]
                return form, self._used(form, table)
            failures.append(found[0])  # type: ignore[arg-type]
        if "indexer" in str(failures[0]).lower() and len(failures) < 3:
            failures[0].add_note("A column that is used as an index must hold whole numbers.")
        raise failures[0]

    def _readings(self, data: Columns) -> Iterator[tuple[Columns, list[type]]]:
        """Floats come first, because integer arithmetic overflows and truncates."""
        floats: list[type] = [float] * len(data.leaves)
        yield data, floats
        kinds = [x.dtype.kind if is_array(x) else "f" for x in data.leaves]
        native = [{"b": bool, "i": int, "u": int}.get(kind, float) for kind in kinds]
        if native != floats:
            yield data, native
        whole = [int if t is float and _is_whole(x) else t for x, t in zip(data.leaves, native)]  # noqa: B905
        if whole != native:
            yield data, whole
        if data.order is not None:
            table = jax.tree.unflatten(data.structure, data.leaves)
            for name in data.order:
                if isinstance(table[name], Unreadable):
                    return
            matrix = np.column_stack([table[name] for name in data.order])
            yield Columns([matrix], _ONE_LEAF, None), [float]

    def _flattenings(self, data: Columns) -> list[tuple[int, ...]]:
        """The sets of (n, 1) columns to try as (n,), the preferred one first."""
        thin = [
            k for k, x in enumerate(data.leaves)
            if is_array(x) and x.ndim == self.lead + 2 and x.shape[-1] == 1
        ]  # fmt: skip
        sizes = range(len(thin) + 1) if len(thin) <= 4 else (0, len(thin))
        subsets = [subset for size in sizes for subset in itertools.combinations(thin, size)]
        return subsets[::-1] if self.rowwise else subsets

    def _analyse(
        self, data: Columns, dtypes: list[type], flat: tuple[int, ...]
    ) -> tuple[Form, int] | Exception:
        leaves = []
        for k, (leaf, dtype) in enumerate(zip(data.leaves, dtypes, strict=True)):
            if is_array(leaf) or isinstance(leaf, Unreadable):
                shape = leaf.shape[self.lead + self.rowwise :]
                leaf = Column(shape[:-1] if k in flat else shape, dtype)
            elif self.rowwise and not isinstance(leaf, str):
                leaf = Column((), dtype)
            leaves.append(leaf)
        recipe = Recipe(self.skeleton, data.structure, tuple(leaves), self.fixed, self.rows)
        if recipe not in self.analysed:
            self.analysed[recipe] = analyse(recipe)
        return self.analysed[recipe]

    def _used(self, form: Form, data: Columns) -> list[Any]:
        if not form.used:
            raise ModelError("The model's likelihood does not depend on the data.")
        columns = [data.leaves[k] for k in form.used]
        for k, column in zip(form.used, columns, strict=True):
            if isinstance(column, Unreadable):
                name = column_names(form.structure)[k]
                raise DataError(f"The model reads {name}, which {column.reason}.")
        if self.rowwise:
            columns = self._equal_lengths(form, columns)
        axes = self.lead + self.rowwise
        return [
            x.reshape(x.shape[:axes] + form.leaves[k].shape)
            for k, x in zip(form.used, columns, strict=True)
        ]

    def _equal_lengths(self, form: Form, columns: list[Any]) -> list[Any]:
        """The columns, with each scalar repeated for every row."""
        axes = self.lead + 1
        shapes = {k: x.shape[:axes] for k, x in zip(form.used, columns, strict=True) if np.ndim(x)}
        if any(len(shape) < axes for shape in shapes.values()):
            raise DataError(
                "With batched=True, each column needs an axis of datasets, then of rows."
            )
        if len(set(shapes.values())) > 1:
            names = column_names(form.structure)
            sizes = ", ".join(
                f"{names[k]} has {' x '.join(map(str, s))}" for k, s in shapes.items()
            )
            raise DataError(
                f"The columns have unequal lengths: {sizes} rows. "
                "Constant data that are not rows belong in a jx.const() field of the model."
            )
        shape = next(iter(shapes.values()), (1,) * axes)
        return [x if np.ndim(x) else namespace().broadcast_to(x, shape) for x in columns]


def _as_number(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, int) else leaf


def _is_whole(column: Any) -> bool:
    if not is_array(column) or is_tracer(column):
        return False
    return bool(
        (np.isnan(column) | ((np.abs(column) < 2**31) & (column == np.round(column)))).all()
    )
