"""What the families share: reading a row, the edges of the support, and filling a start."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxest.core.columns import as_column
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.frames import Unreadable, as_table, check_indexes, collected
from jaxest.core.model import Model
from jaxest.numerics.special.incomplete import with_ends
from jaxest.runtime.tracing import is_array, is_tracer, namespace


class Family(Model):
    """A distribution whose parameters broadcast against each other and against the data."""

    discrete: ClassVar[bool] = False
    support: ClassVar[str] = "a finite number"

    def describe_support(self) -> str:
        return self.support

    def _value(self, row: Any) -> Array:
        """The row as an array of floats. A table with one column stands for that column."""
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

    def _shape(self) -> tuple[int, ...]:
        """The shape of a draw, if each parameter is a number for each element."""
        return jnp.broadcast_shapes(*map(jnp.shape, self._set_parameters()))

    def _set_parameters(self) -> list[Array]:
        parameters = self._parameters()
        if unset := [name for name, value in parameters.items() if value is None]:
            raise ModelError(f"{type(self).__name__} needs a value for {listing(unset)}.")
        return list(parameters.values())

    def _fill(self, **proposals: Any) -> Self:
        """The model with these values for the parameters that are unset."""
        return self.replace(**{k: v for k, v in proposals.items() if getattr(self, k) is None})


class Multivariate(Family):
    """A family whose rows are vectors."""

    # The columns that the entries came from. Empty if any table is to be read by position.
    variables: tuple[Any, ...] | None = eqx.field(
        static=True, default=None, repr=False, kw_only=True
    )
    reserved: frozenset[str] = eqx.field(static=True, default=frozenset(), repr=False, kw_only=True)

    def reserve_columns(self, names: frozenset[str]) -> Self:
        """The family, told that these columns are not entries of its vector."""
        return self if self.variables else self.replace(reserved=self.reserved | names)

    def pool_structure(self, versions: Sequence[Self]) -> Self:
        """The family for a batch, whose datasets are matched by name if they have the same."""
        named = len({frozenset(version.variables or ()) for version in versions}) == 1
        return self.replace(variables=versions[0].variables if named else ())

    def prepare_data(self, data: Any) -> tuple[Self, Any]:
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

    def _vector(self, row: Any, like: Array) -> Array:
        """The row as an array whose last axis is as long as that of `like`."""
        x = self._value(row)
        if x.shape[-1:] != jnp.shape(like)[-1:] or not x.ndim:
            raise DataError(
                f"The parameters of {type(self).__name__} describe vectors of shape "
                f"{jnp.shape(like)[-1:]}, but a row has shape {x.shape}."
            )
        return x

    def _vectors(self, data: Any) -> Array:
        """The data as an array with a vector in each row."""
        x = self._value(data)
        if x.ndim < 2:
            raise DataError(f"{type(self).__name__} needs data of shape (rows, variables).")
        return x


class Continuous(Family):
    """A family on an interval that does not depend on its parameters."""

    def in_support(self, row: Any) -> Array:
        x = self._value(row)
        return (self.support_bounds[0] < x) & (x < self.support_bounds[1])

    def log_cdf(self, x: Any) -> Array:
        return self._bounded_tail(x, upper=False)

    def log_sf(self, x: Any) -> Array:
        return self._bounded_tail(x, upper=True)

    def _bounded_tail(self, row: Any, upper: bool) -> Array:
        self._set_parameters()
        x = self._value(row)
        below, above = x <= self.support_bounds[0], x >= self.support_bounds[1]
        inside = self._log_tail(jnp.where(below | above, self._inner_point(), x), upper)
        return with_ends(inside, below, above, upper)

    def _inner_point(self) -> Any:
        """A harmless point that stands in for one beyond the edges."""
        return 0.5

    def _log_tail(self, x: Array, upper: bool) -> Array:
        """The log of either tail's probability, at a point between the edges."""
        raise NotImplementedError


def given(value: Any, otherwise: Any) -> Any:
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
