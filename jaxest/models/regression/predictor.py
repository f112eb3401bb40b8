"""One parameter's linear predictor: its columns, its offset and its link."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._types import Row, Table
from jaxest.core.constraints import Constraint
from jaxest.core.errors import DataError, ModelError
from jaxest.extend import cholesky_pair, dot, listing, shape_of
from jaxest.models.regression.formula import Encoding, encode
from jaxest.models.regression.syntax import has_dot
from jaxest.models.wrapper import per_row


@dataclasses.dataclass(frozen=True)
class Predictor:
    """`columns` is one column's name, a tuple of names, or a formula that starts with '~'."""

    name: str
    constraint: Constraint
    shape: tuple[int, ...]  # of the parameter, if the family's `start` does not tell
    link: Any
    columns: str | tuple[str, ...]
    intercept: bool | None
    offset: str | None
    exposure: str | None
    encoding: Encoding | None = None
    reserved: frozenset[str] = frozenset()  # what a formula's '.' leaves out, until it is encoded

    @property
    def is_formula(self) -> bool:
        return isinstance(self.columns, str) and self.columns.startswith("~")

    @property
    def formula(self) -> str:
        return str(self.columns)[1:].strip()

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each coefficient, or none for a matrix."""
        if isinstance(self.columns, tuple):
            return ("Intercept",) * (self.intercept is not False) + self.columns
        return self.encoding.labels if self.encoding else ()

    @property
    def takes_all(self) -> bool:
        """Whether the formula has a '.' that has yet to meet data."""
        return self.is_formula and not self.encoding and has_dot(self.formula)

    def reserving(self, names: frozenset[str]) -> Predictor:
        """The predictor, with these columns left out of a formula's '.'."""
        return dataclasses.replace(self, reserved=self.reserved | names) if self.takes_all else self

    def encode(self, table: Table, learned: Any) -> tuple[Predictor, Any, Any]:
        """The predictor, the table with the formula's matrix, and the centres and knots."""
        # A matrix from an earlier call is stale if the columns have changed, so it serves
        # only where they are out of reach, as under a trace.
        if self.labels and self.columns in table and not self.encoding.can_read(table):  # type: ignore[union-attr]
            return self, table, learned
        found = encode(self.formula, table, self.encoding, learned, self.reserved)
        encoded = dataclasses.replace(self, encoding=found.encoding, reserved=frozenset())
        return encoded, {**table, self.columns: found.matrix}, found.learned

    def shaped(self, table: Table, rows: tuple[int, ...] | None) -> Predictor:
        """Learn if a column is a matrix. `rows` is the shape of a column of numbers, if known."""
        columns, change = self.columns, dataclasses.replace
        if isinstance(columns, tuple):
            return self
        if columns not in table:
            raise DataError(
                f"{self.name} is linked to {columns!r}, which is not a column of the data. They "
                f"have {listing([repr(key) for key in table], 12)}. A formula starts with '~'."
            )
        shape = shape_of(table[columns])
        if self.intercept is None and (len(shape) == 1 or shape == rows):
            return change(self, columns=(columns,))
        if self.intercept is None and shape[-1:] == (1,):  # a matrix, though it is read as flat
            return change(self, intercept=False)
        return self

    def covariates(self, row: Row) -> Array:
        """The row of the design matrix."""
        if isinstance(self.columns, tuple):
            values = [per_row(name, row) for name in self.columns]
            for name, value in zip(self.columns, values, strict=True):
                if jnp.ndim(value):
                    raise DataError(
                        f"Each column in a list holds one number a row, but {name!r} holds "
                        f"{jnp.size(value)}. Name a matrix alone: {self.name}={name!r}."
                    )
            return jnp.array([1.0] * (self.intercept is not False) + values, float)
        if self.is_formula and not (isinstance(row, Mapping) and self.columns in row):
            raise DataError(
                f"The formula {self.columns!r} needs its data encoded: "
                "model, data = model.prepare_data(data). Fits and jx.predict do this themselves."
            )
        x = jnp.asarray(per_row(self.columns, row), float)
        add = self.intercept if self.intercept is not None else x.ndim == 0
        return jnp.append(1.0, x) if add and not self.is_formula else jnp.ravel(x)

    def shift(self, row: Row) -> Any:
        """The part of the predictor that has no coefficient."""
        shift = 0.0 if self.offset is None else per_row(self.offset, row)
        return shift if self.exposure is None else shift + jnp.log(per_row(self.exposure, row))

    def linear(self, coef: Array | None, row: Row) -> Array:
        if coef is None:
            raise ModelError(f"The coefficients of {self.name} are unset. Fit, or pass coef=.")
        x = self.covariates(row)
        if coef.shape[-1:] != x.shape:
            names = f" ({listing(self.labels)})" if self.labels else ""
            raise DataError(
                f"{self.name} has {len(x)} covariates{names}, but its coefficients have shape "
                f"{coef.shape}. Plain columns get an intercept first, and a matrix gets none."
            )
        return coef @ x + self.shift(row) if self.offset or self.exposure else coef @ x

    def admits(self, value: Array) -> Any:
        """Whether a value meets the constraint, which some links do not ensure."""
        inside: Any = True
        if self.link.lower < self.constraint.lower:
            inside = jnp.all(value >= self.constraint.lower)
        if self.link.upper > self.constraint.upper:
            inside = inside & jnp.all(value <= self.constraint.upper)
        return inside


def solve_normal_equations(gram: Array, moments: Array) -> Array:
    """Least squares coefficients, whatever the units. A tiny ridge settles collinear columns."""
    size = jnp.sqrt(gram.diagonal())
    size = jnp.where(size > 0, size, 1)
    ridge = 1e3 * jnp.finfo(gram.dtype).eps * np.eye(len(gram))
    root = cholesky_pair(gram / jnp.outer(size, size) + ridge)[1] / size[:, None]
    return dot(root, dot(root.T, moments))
