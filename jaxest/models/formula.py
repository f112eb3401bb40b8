"""Formulas, through formulaic: learn an encoding once, and apply it to any data."""

import dataclasses
import pickle
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals as nw
import numpy as np

from jaxest.core.columns import Unreadable, as_column, odd_one, reads_as_number
from jaxest.core.errors import DataError, listing
from jaxest.core.tables import require
from jaxest.runtime.tracing import is_tracer, tracing


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a formula turns columns into a matrix. Equal encodings share compiled code."""

    labels: tuple[str, ...]
    state: bytes = dataclasses.field(repr=False)  # the levels, centres and knots that it learned
    spec: Any = dataclasses.field(repr=False, compare=False)

    def can_read(self, table: Mapping[str, Any]) -> bool:
        """Whether the table has concrete values of every column that the formula needs."""
        columns = [table.get(name) for name in _variables(self.spec, table)]
        return bool(columns) and not (tracing() or any(x is None for x in columns))


def encode(
    formula: str, table: Mapping[str, Any], known: Encoding | None = None
) -> tuple[Encoding, np.ndarray]:
    """The encoding, learned unless it is `known`, and the matrix, with NaN in incomplete rows."""
    frame, shape = _frame(formula, table)
    if known is None:
        if not len(frame):
            raise DataError("The data have no rows.")
        matrix = _matrix(formula, formula, frame, table)
        _refuse_numbers_as_text(matrix.model_spec, frame)
        complete = _complete(matrix.model_spec, frame)
        categories = frame.select_dtypes("category").columns
        if len(complete) < len(frame) or len(categories):
            # Neither incomplete rows nor unused levels may shape the encoding.
            for name in categories:
                complete[name] = complete[name].cat.remove_unused_categories()
            matrix = _matrix(formula, formula, complete, table)
        spec = matrix.model_spec
        levels = {key: state.get("categories") for key, (_, state) in spec.encoder_state.items()}
        state = pickle.dumps((sorted(spec.transform_state.items()), repr(sorted(levels.items()))))
        known = Encoding(tuple(map(str, spec.column_names)), state, spec)
    else:
        matrix = _matrix(formula, known.spec, _complete(known.spec, frame), table)
    values = np.full((len(frame), len(known.labels)), np.nan)
    values[matrix.index] = matrix.to_numpy(float)
    # Only the terms of a missing variable stay NaN, so that a message can name them.
    absent = np.zeros(values.shape, bool)
    for name, places in known.spec.variable_indices.items():
        if name in frame:
            absent[:, places] |= frame[name].isna().to_numpy()[:, None]
    values[absent.any(1, keepdims=True) & ~absent] = 0
    return known, values.reshape(*shape, len(known.labels))


def _refuse_numbers_as_text(spec: Any, frame: Any) -> None:
    """One stray word turns a column of numbers into text, and each number into a level."""
    for name in spec.encoder_state:
        if name in frame and frame[name].dtype.kind == "O" and frame[name].dtype != "category":
            cells = frame[name].dropna().tolist()
            if 2 * sum(map(reads_as_number, cells)) > len(cells):
                raise DataError(
                    f"Column {name!r} holds numbers as text, such as {odd_one(cells)!r}. "
                    f"Convert it to numbers, or write C({name}) if they are categories."
                )


def _frame(formula: str, table: Mapping[str, Any]) -> tuple[Any, tuple[int, ...]]:
    """The columns that the formula may read, with any batch axis folded into the rows."""
    pandas = require("pandas", "frames")
    everything = re.search(r"(^|[\s+(])\.($|[\s+\-)])", formula)
    table = {name: x for name, x in table.items() if not isinstance(x, Mapping)}
    named = lambda name: re.search(rf"(?<!\w){re.escape(str(name))}(?!\w)", formula)
    columns = {name: x for name, x in table.items() if everything or named(name)}
    if any(map(is_tracer, columns.values())):
        raise DataError(
            "A formula cannot encode traced data. Call model, data = model.prepare_data(data) "
            "outside the trace, and pass the numeric columns in."
        )
    shapes = {
        np.shape(x) or (len(x),) for x in (columns or table).values() if hasattr(x, "__len__")
    }
    if columns and len(shapes) > 1:
        raise DataError(f"The columns in {formula!r} have unequal shapes: {listing([*shapes])}.")
    shape = min(shapes, key=len, default=(1,))
    flat = {name: _flat(pandas, x) for name, x in columns.items()}
    return pandas.DataFrame(flat, index=pandas.RangeIndex(np.prod(shape))), shape


def _flat(pandas: Any, column: Any) -> Any:
    if isinstance(getattr(column, "dtype", None), pandas.CategoricalDtype):
        return pandas.Categorical(column)
    if nw.dependencies.is_into_series(column):
        series = nw.from_native(column, series_only=True)
        column = series.to_numpy()
        if series.dtype == nw.Enum:
            return pandas.Categorical(column, series.dtype.categories)
    if np.ma.is_masked(column):
        column = column.astype(float).filled(np.nan)
    column = np.ravel(column)
    if column.dtype == object and not isinstance(numbers := as_column(column), Unreadable):
        return numbers
    return column.astype(np.int64) if column.dtype.kind in "iu" else column  # x**2 may overflow


def _variables(spec: Any, table: Any) -> set[str]:
    return {str(v) if v in table else v.root for v in spec.variables_by_source.get("data", ())}


def _complete(spec: Any, frame: Any) -> Any:
    names = _variables(spec, frame)
    return frame[frame[[name for name in frame if name in names]].notna().all(axis=1)].copy()


def _matrix(formula: str, spec: Any, frame: Any, names: Iterable[str]) -> Any:
    formulaic = require("formulaic", "frames")
    errors = formulaic.errors
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", errors.DataMismatchWarning)
        try:
            return formulaic.model_matrix(spec, frame, context={})
        except errors.DataMismatchWarning as warning:
            levels = re.search(r"\{.*\}", str(warning))
            raise DataError(
                f"The formula {formula!r} meets levels that the data it first encoded did not "
                f"have: {levels[0] if levels else warning}."
            ) from None
        except errors.FormulaicError as error:
            raise DataError(
                f"The formula {formula!r} does not fit the data, which have "
                f"{listing([repr(name) for name in names], 12)}. {error}"
            ) from error
