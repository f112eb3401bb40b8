"""What the families share: reading a row, the edges of the support, and filling a start."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxest._types import Data, Numeric, Row
from jaxest.core.errors import DataError, ModelError
from jaxest.core.model import Model
from jaxest.extend import (
    Unreadable,
    as_column,
    as_table,
    check_indexes,
    collected,
    is_array,
    is_tracer,
    listing,
    namespace,
)
from jaxest.extend.special import with_ends


class Family(Model):
    """The base of a distribution whose parameters broadcast against each other and the data.

    Define `log_prob`, and whichever other hooks of `Model` apply. A family is continuous unless
    it sets `discrete = True`.

    Attributes:
        support: What `in_support` requires, in words for error messages.
    """

    discrete: ClassVar[bool] = False
    support: ClassVar[str] = "a finite number"

    def describe_support(self) -> str:
        return self.support

    def as_value(self, row: Row) -> Array:
        """`row` as an array of floats. A table with one column stands for that column.

        Raises:
            DataError: If the row has several columns.
        """
        if isinstance(row, Mapping):
            if len(row) != 1:
                raise DataError(
                    f"{type(self).__name__} takes one column, but the data have "
                    f"{listing([repr(name) for name in row], 12)}. Pass the one that you mean."
                )
            (row,) = row.values()
        if isinstance(row, tuple) and is_array(row[0]) and not isinstance(self, Multivariate):
            raise DataError(
                f"{type(self).__name__} takes one column, but the data are a tuple of {len(row)}."
            )
        return jnp.asarray(row, float)

    def _parameters(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)
        return {f.name: getattr(self, f.name) for f in fields if "constraint" in f.metadata}

    def batch_shape(self) -> tuple[int, ...]:
        """The shape of a draw, if each parameter is a number for each element."""
        return jnp.broadcast_shapes(*map(jnp.shape, self.require_parameters()))

    def require_parameters(self) -> list[Array]:
        """The parameters, in the order of their fields.

        Raises:
            ModelError: If one is unset.
        """
        parameters = self._parameters()
        if unset := [name for name, value in parameters.items() if value is None]:
            raise ModelError(f"{type(self).__name__} needs a value for {listing(unset)}.")
        return list(parameters.values())

    def fill_unset(self, **proposals: Any) -> Self:
        """The model with `proposals` for the parameters that are unset, as `start` needs."""
        return self.replace(**{k: v for k, v in proposals.items() if getattr(self, k) is None})


class Multivariate(Family):
    """The base of a family whose rows are vectors.

    A table is read as a matrix, and an `HMM` takes the last axis for variables and not for steps.

    Attributes:
        variables: The columns that the entries came from, which a fit records. It is empty if any
            table is to be read by position.
        reserved: The columns that have another role, such as weights.
    """

    variables: tuple[Any, ...] | None = eqx.field(
        static=True, default=None, repr=False, kw_only=True
    )
    reserved: frozenset[str] = eqx.field(static=True, default=frozenset(), repr=False, kw_only=True)

    def reserve_columns(self, names: frozenset[str]) -> Self:
        return self if self.variables else self.replace(reserved=self.reserved | names)

    def pool_structure(self, versions: Sequence[Self]) -> Self:
        # The datasets are matched by name if they have the same columns.
        named = len({frozenset(version.variables or ()) for version in versions}) == 1
        return self.replace(variables=versions[0].variables if named else ())

    def prepare_data(self, data: Data) -> tuple[Self, Data]:
        """A table becomes a matrix: in its own order at first, and from then on by name."""
        table = as_table(data := collected(data))
        model = self.replace(reserved=frozenset()) if self.reserved else self
        if not isinstance(table, Mapping):
            return model, data
        names = self.variables or tuple(name for name in table if name not in self.reserved)
        if lacking := [repr(name) for name in names if name not in table]:
            raise DataError(
                f"{type(self).__name__} describes the columns {listing([*map(repr, names)], 12)}, "
                f"and the data lack {listing(lacking)}. To match by position, pass an array."
            )
        check_indexes(data=table)
        columns = [as_column(table[name]) for name in names]
        for name, column in zip(names, columns, strict=True):
            if isinstance(column, Unreadable):
                raise DataError(
                    f"{type(self).__name__} reads column {name!r}, which {column.reason}."
                )
        # A trace forgets the order of a dict.
        ordered = self.variables or not any(map(is_tracer, columns))
        if len(names) < 2 or not ordered or len({column.shape for column in columns}) > 1:
            return model, data
        model = model.replace(variables=names) if self.variables is None else model
        return model, namespace().stack(columns, -1)

    def as_vector(self, row: Row, like: Array) -> Array:
        """`row` as an array whose last axis is as long as that of the parameter `like`.

        Raises:
            DataError: If the lengths differ.
        """
        x = self.as_value(row)
        if x.shape[-1:] != jnp.shape(like)[-1:] or not x.ndim:
            raise DataError(
                f"The parameters of {type(self).__name__} describe vectors of shape "
                f"{jnp.shape(like)[-1:]}, but a row has shape {x.shape}."
            )
        return x

    def as_vectors(self, data: Data) -> Array:
        """`data` as an array of shape (rows, variables).

        Raises:
            DataError: If it has fewer axes.
        """
        x = self.as_value(data)
        if x.ndim < 2:
            raise DataError(f"{type(self).__name__} needs data of shape (rows, variables).")
        return x


class Continuous(Family):
    """A family on an interval that does not depend on its parameters."""

    def in_support(self, row: Row) -> Array:
        x = self.as_value(row)
        return (self.support_bounds[0] < x) & (x < self.support_bounds[1])

    def log_cdf(self, x: Row) -> Array:
        return self._bounded_tail(x, upper=False)

    def log_sf(self, x: Row) -> Array:
        return self._bounded_tail(x, upper=True)

    def _bounded_tail(self, row: Row, upper: bool) -> Array:
        self.require_parameters()
        x = self.as_value(row)
        below, above = x <= self.support_bounds[0], x >= self.support_bounds[1]
        inside = self._log_tail(jnp.where(below | above, self._inner_point(), x), upper)
        return with_ends(inside, below, above, upper)

    def _inner_point(self) -> ArrayLike:
        """A harmless point that stands in for one beyond the edges."""
        return 0.5

    def _log_tail(self, x: Array, upper: bool) -> Array:
        """The log of either tail's probability, at a point between the edges."""
        raise NotImplementedError


def given(value: Numeric, otherwise: Numeric) -> Numeric:
    """A parameter's value, unless it is unset."""
    return otherwise if value is None else value


def mean(x: Array) -> Array:
    """The mean over rows."""
    return jnp.mean(x, 0)


def spread(deviations: Array) -> Array:
    """The root mean square over rows, in any units without overflow."""
    largest = jnp.max(jnp.abs(deviations), 0)
    return largest * jnp.sqrt(mean((deviations / jnp.where(largest > 0, largest, 1)) ** 2))


def quantiles(x: Array, levels: list[float]) -> Array:
    """The order statistics nearest to these levels, over rows."""
    ordered = jnp.sort(x, 0, stable=False)
    return jnp.stack([ordered[round(level * (len(x) - 1))] for level in levels])
