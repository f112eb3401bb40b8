"""Formulas, through formulaic: learn an encoding once, and apply it to any data."""

import builtins
import dataclasses
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxest._types import Column, Table
from jaxest.core.errors import DataError
from jaxest.extend import (
    Unreadable,
    as_column,
    categories_of,
    is_tracer,
    listing,
    require,
    shape_of,
    tracing,
    values_of,
)
from jaxest.models.regression import levels as formula_levels
from jaxest.models.regression.factors import Category, cells, checksum, evaluate, reads_other_rows
from jaxest.models.regression.syntax import (
    code_names,
    factors,
    formulaic,
    has_dot,
    parsed,
    variables,
)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a formula turns columns into a matrix. Equal encodings share compiled code.

    The centres and knots are not here but among the model's constants, so that datasets which
    differ only in those have equal encodings. An encoding pooled from several has no labels yet.
    """

    labels: tuple[str, ...]
    state: bytes = dataclasses.field(repr=False)  # what must be equal in the fields below
    # The terms, the levels in use, and the shapes of the centres and knots
    spec: Any = dataclasses.field(repr=False, compare=False)
    # The dtype of each column that was categorical, with all the levels that it declared
    declared: Any = dataclasses.field(repr=False, compare=False, default=None)
    whole: tuple[str, ...] = ()  # the factors in which a row depends on the other rows

    @property
    def levels(self) -> dict[str, Sequence[Any]]:
        """The levels of each factor that is a category."""
        states = self.spec.encoder_state.items()
        return {expr: x["categories"] for expr, (_, x) in states if "categories" in x}

    def can_read(self, table: Table) -> bool:
        """Whether the table has concrete values of every column that the formula needs."""
        names = _needed(self.spec.formula, table)
        return bool(names) and not (tracing() or any(table.get(name) is None for name in names))


class Encoded(NamedTuple):
    """A matrix with NaN in incomplete rows, and all that it takes to encode other data alike."""

    matrix: np.ndarray
    encoding: Encoding
    learned: Any  # the centres and knots as bytes, which float32 cannot round; or None


def _encoding(labels: Any, terms: Any, levels: Any, state: Any, declared: Any, whole: Any) -> Any:
    blank = jax.tree.map(np.zeros_like, state)
    spec = formulaic().ModelSpec(
        formula=terms,
        encoder_state={
            expr: ("categorical", {"categories": list(x)}) for expr, x in levels.items()
        },
        transform_state=blank,
    )
    orders = {name: (list(x.categories), x.ordered) for name, x in declared.items()}
    shapes = jax.tree.map(lambda x: f"{x.dtype.str}{x.shape}", blank)
    key = repr((terms, spec.encoder_state, shapes, orders)).encode()
    return Encoding(tuple(labels), key, spec, declared, tuple(whole))


def pooled(encodings: Sequence[Encoding]) -> Encoding:
    """An encoding with the levels of them all, from which each dataset learns the rest."""
    terms, dtypes = encodings[0].spec.formula, [encoding.declared for encoding in encodings]
    declared = {}
    for name in dict.fromkeys(name for each in dtypes for name in each):
        own = [each[name] for each in dtypes if name in each]
        order = formula_levels.union([list(dtype.categories) for dtype in own])
        declared[name] = type(own[0])(order, own[0].ordered)
    levels = {}
    for expr, code in factors(terms).items():
        if used := [encoding.levels[expr] for encoding in encodings if expr in encoding.levels]:
            read = [name for name in (code_names(expr) if code else [expr]) if name in declared]
            levels[expr] = formula_levels.union(used, *(declared[x].categories for x in read[:1]))
    whole = sorted({expr for encoding in encodings for expr in encoding.whole})
    return _encoding((), terms, levels, {}, declared, whole)


def encode(
    formula: str,
    table: Table,
    known: Encoding | None = None,
    learned: Any = None,
    reserved: frozenset[str] = frozenset(),
) -> Encoded:
    """Encode a table, and learn what is not `known`. '.' leaves out the columns `reserved`."""
    if known is not None:
        terms = known.spec.formula
    elif has_dot(formula):
        free = lambda name: isinstance(name, str) and name not in reserved and name[:1] != "~"
        others = [name for name, x in table.items() if free(name) and not isinstance(x, Mapping)]
        terms = parsed(formula, tuple(others), reserved)
    else:
        terms = parsed(formula)
    columns, shape = _columns(formula, terms, table)
    absent = {name: column.isna().to_numpy() for name, column in columns.items()}
    complete = ~np.any([np.zeros(np.prod(shape), bool), *absent.values()], 0)
    if not complete.all():
        columns = {name: x[complete].reset_index(drop=True) for name, x in columns.items()}
    if complete.any():
        found = _Encoder(formula, terms, columns, complete, known, learned).encoded()
    elif known is not None and known.labels:
        found = Encoded(np.empty((0, len(known.labels))), known, learned)
    else:
        raise DataError(f"The data have no rows, or none that is complete for {formula!r}.")
    matrix = found.matrix
    if not complete.all():
        matrix = np.zeros((len(complete), matrix.shape[1]))
        matrix[complete] = found.matrix
        # Only the terms of a missing variable are NaN, so that a message can name them.
        for name, rows in absent.items():
            places = [k for k, label in enumerate(found.encoding.labels) if mentions(label, name)]
            matrix[np.ix_(rows, places or range(matrix.shape[1]))] = np.nan
    return found._replace(matrix=matrix.reshape(*shape, matrix.shape[1]))


def mentions(label: str, name: str) -> bool:
    """Whether a term has this column's name as a word."""
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", label))


class _Encoder:
    """Encodes the complete rows of one table."""

    def __init__(
        self, formula: str, terms: Any, columns: dict[str, Any], complete: np.ndarray,
        known: Encoding | None, learned: Any,
    ) -> None:  # fmt: skip
        self.formula, self.terms, self.known, self.learned = formula, terms, known, learned
        self.rows, self.has_gaps = int(complete.sum()), not complete.all()
        self.learns = known is None or not known.labels
        self.levels = {} if known is None else known.levels
        self.whole = set(() if known is None else known.whole)
        self.state = {} if known is None or self.learns else _unpacked(known, learned)
        self.declared = {name: x.dtype for name, x in columns.items() if x.dtype == "category"}
        if known is not None:
            self.declared = known.declared or {}
            columns = {name: self._as_learned(name, x) for name, x in columns.items()}
        self.columns = columns

    def _as_learned(self, name: str, column: Column) -> Any:
        """The column as a category if and only if it was one when the encoding was learned."""
        pandas = require("pandas", "frames")
        if name in self.declared:
            dtype = self.declared[name]
            codes = formula_levels.coded(name, column, list(dtype.categories)).codes
            return pandas.Series(pandas.Categorical.from_codes(codes, dtype=dtype))
        return _series(name, np.asarray(column)) if column.dtype == "category" else column

    def encoded(self) -> Encoded:
        with np.errstate(all="ignore"):
            values = {expr: self._factor(expr, code) for expr, code in factors(self.terms).items()}
            labels, matrix = self._matrix(values)
        if self.known is not None and not self.learns:
            if labels != self.known.labels:
                raise DataError(
                    f"These data give {self.formula!r} the terms {listing(labels, 12)}, but the "
                    f"model has {listing(self.known.labels, 12)}."
                )
            return Encoded(matrix, self.known, self.learned)
        levels = {expr: self.levels[expr] for expr in values if expr in self.levels}
        state = jax.tree.map(np.asarray, self.state)
        packed = b"".join(x.tobytes() for x in jax.tree.leaves(state))
        encoding = _encoding(labels, self.terms, levels, state, self.declared, sorted(self.whole))
        return Encoded(matrix, encoding, np.frombuffer(packed, np.uint8) if packed else None)

    def _factor(self, expr: str, code: bool) -> Any:
        """A factor's values, as numbers or as a category whose levels are settled."""
        pandas = require("pandas", "frames")
        value = self._evaluated(expr) if code else self.columns[expr]
        if isinstance(value, Category):
            values = pandas.Series(getattr(value.values, "__wrapped__", value.values))
            values = self._category(expr, _whole_as_integers(values), value.levels)
            options = {"levels": self.levels[expr], "spans_intercept": value.spans_intercept}
            return formulaic().transforms.C(values, value.contrasts, **options)
        if hasattr(value, "__formulaic_metadata__"):  # a spline's basis, say
            return value
        if expr in self.levels or getattr(value, "dtype", None) == "category":
            return self._category(expr, pandas.Series(value))
        array = np.asarray(value)
        if array.shape[:1] != (self.rows,):
            raise DataError(f"In {self.formula!r}, {expr} does not give a value for each row.")
        if not isinstance(numbers := as_column(array), Unreadable):
            return numbers.astype(float, copy=False)
        subject = expr if code else f"Column {expr!r}"
        if not self.learns:
            raise DataError(
                f"{subject} held numbers when the model was fitted, but {numbers.reason}."
            )
        if not any(isinstance(x, (str, bytes)) for x in pandas.unique(array)):
            raise DataError(f"{subject} {numbers.reason}.")
        if not code:
            formula_levels.check_text(expr, array)
        spelled = expr if code else formula_levels.quoted(expr)
        formula_levels.check_count(expr, spelled, len(pandas.unique(array)), self.rows)
        return self._category(expr, pandas.Series(array))

    def _category(self, expr: str, values: Any, levels: Any = None) -> Any:
        if expr not in self.levels:
            self.levels[expr] = formula_levels.found_in(values) if levels is None else list(levels)
        return type(values)(formula_levels.coded(expr, values, self.levels[expr]))

    def _evaluated(self, expr: str) -> Any:
        try:
            value = evaluate(expr, self.columns, self.state, self.learns)
        except Exception as error:  # the user's code may raise anything
            text = [
                repr(name) for name in self._read_by(expr) if self.columns[name].dtype == object
            ]
            raise DataError(
                f"The formula {self.formula!r} does not fit the data: {expr} raises "
                f"{type(error).__name__}: {error}."
                + f" There is text in {listing(text)}."
                * bool(text)
            ) from error
        key = f"checksum {expr}"
        if self.learns and cells(value).ndim:
            own = {name: self.columns[name] for name in self._read_by(expr)}
            if expr in self.whole or reads_other_rows(expr, own, self.state, value):
                self.whole.add(expr)
                self.state[key] = checksum(value)
        if expr in self.whole and (self.has_gaps or self.state[key] != checksum(value)):
            raise DataError(
                f"In {expr} each row depends on the others, so it cannot be carried over to "
                f"{'data with incomplete rows' if self.has_gaps else 'new data'}. Compute it as a "
                "column of the table, or use a transform that the model remembers, such as "
                "center, scale or bs."
            )
        return value

    def _read_by(self, expr: str) -> list[str]:
        return [name for name in code_names(expr) if name in self.columns]

    def _matrix(self, values: Mapping[str, Any]) -> tuple[tuple[str, ...], np.ndarray]:
        """Cross the factors, which formulaic has only to look up."""
        library, types = formulaic(), formulaic().parser.types
        lookup = lambda x: types.Factor(x.expr, eval_method="lookup") if x.expr in values else x
        terms = [types.Term(map(lookup, term.factors)) for term in self.terms]
        spec = library.ModelSpec(formula=library.SimpleFormula(terms), output="numpy")
        frame = require("pandas", "frames").DataFrame(index=range(self.rows))
        dropped: set[int] = set()
        try:
            found = spec.get_model_matrix(frame, context=values, drop_rows=dropped)
        except (library.errors.FormulaicError, ValueError) as error:
            raise DataError(
                f"The formula {self.formula!r} does not fit the data. {error}"
            ) from error
        labels, matrix = tuple(map(str, found.model_spec.column_names)), np.asarray(found, float)
        if not dropped:
            return labels, matrix
        padded = np.full((self.rows, len(labels)), np.nan)  # where a transform gave NaN
        padded[np.setdiff1d(np.arange(self.rows), list(dropped))] = matrix
        return labels, padded


def _unpacked(encoding: Encoding, learned: Any) -> dict[str, Any]:
    """The state of the formula's transforms. Without `learned`, the encoding holds it."""
    if learned is None:
        return dict(encoding.spec.transform_state)
    distinct = np.unique(np.atleast_2d(learned), axis=0)
    if len(distinct) > 1:
        raise DataError(
            "The models of this batch each have their own centres or knots, so they cannot share "
            "one dataset. Pick one, as in fits[0], or give a dataset for each."
        )
    read = io.BytesIO(distinct.tobytes()).read
    fill = lambda x: np.frombuffer(read(x.nbytes), x.dtype).reshape(x.shape)[()]
    return jax.tree.map(fill, encoding.spec.transform_state)


def _whole_as_integers(values: Any) -> Any:
    """Whole numbers are the same levels, with the same labels, whatever their dtype."""
    whole = values.dtype.kind == "f" and ((values % 1 == 0) & (values.abs() < 2**53)).all()
    return values.astype(np.int64) if whole else values


def _needed(terms: Any, table: Table) -> list[str]:
    """The columns that the terms read, whether or not the table has them."""
    plain = {expr for expr, code in factors(terms).items() if not code}
    builtin = lambda name: name in formulaic().transforms.TRANSFORMS or hasattr(builtins, name)
    return [
        name for name in variables(terms) if name in table or name in plain or not builtin(name)
    ]


def _columns(formula: str, terms: Any, table: Table) -> tuple[dict, tuple[int, ...]]:
    """The columns that the terms read, as series with any batch axis folded into the rows."""
    table = {name: x for name, x in table.items() if x is not None and not isinstance(x, Mapping)}
    columns = {name: table[name] for name in _needed(terms, table) if name in table}
    if lacking := [repr(x) for x, code in factors(terms).items() if not code and x not in table]:
        raise DataError(
            f"The formula {formula!r} does not fit the data, which lack {listing(lacking)}. They "
            f"have {listing([repr(name) for name in table], 12)}."
        )
    for name, column in columns.items():
        if isinstance(column, Unreadable):
            raise DataError(f"The formula {formula!r} reads {name!r}, which {column.reason}.")
        if is_tracer(column):
            raise DataError(
                "A formula cannot encode traced data. Call model, data = model.prepare_data(data) "
                "outside the trace, and pass the numeric columns in."
            )
    shapes = {shape_of(x) for x in columns.values()} - {()}
    if len(shapes) > 1:
        raise DataError(f"The columns in {formula!r} have unequal shapes: {listing([*shapes])}.")
    shape = min(shapes or {shape_of(x) for x in table.values()} - {()}, key=len, default=(1,))
    return {name: _series(name, x, shape) for name, x in columns.items()}, shape


def _series(name: str, column: Column, shape: tuple[int, ...] | None = None) -> Any:
    """A column as a category, as floats, as dates, or else as Python objects."""
    pandas = require("pandas", "frames")
    if isinstance(
        getattr(column, "dtype", None), (pandas.CategoricalDtype, pandas.DatetimeTZDtype)
    ):
        return pandas.Series(column).reset_index(drop=True)
    values = values_of(column)
    values = np.broadcast_to(values, shape or values.shape).ravel()
    if categories := categories_of(column):
        return pandas.Series(pandas.Categorical(values, *categories))
    if values.dtype == object and not isinstance(numbers := as_column(values), Unreadable):
        values = numbers
    # Integer arithmetic overflows. Beyond 2**53 integers are labels, which a float would merge.
    if values.dtype.kind == "f" or (values.dtype.kind in "iu" and (abs(values) < 2**53).all()):
        values = values.astype(float, copy=False)
    return pandas.Series(values, dtype=object if values.dtype.kind in "OUST" else None)
