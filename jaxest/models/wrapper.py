"""What the models that wrap one family share: finding the response, and delegating the rest."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._types import Data, Key, Limit, Numeric, Row, Table
from jaxest.core.errors import DataError, ModelError
from jaxest.core.model import Model, inner
from jaxest.extend import as_table, collected, fields_of, is_array, is_tracer, listing, reserving

# The response's column, or a tuple of them; None for the usual names.
type Response = Any


class Wrapper(Model):
    """The base of a model that changes one family, which may itself be a wrapper.

    Define `response_log_prob`, and whichever other `response_` methods apply. They see a bare
    response, and a `self.family` that is already at the row's covariates and limits. So do
    `log_cdf` and `log_sf`. Whether the response is `discrete` is the family's answer by default.

    Args:
        family: The model to change. Its parameters keep their names.
        response: The response's column, if the data are a table; "y" by default.

    Attributes:
        applies_last: Whether other wrappers move inside this one, as they do with `Censored`.

    Raises:
        ModelError: If `family` is not a model with `log_prob`.
    """

    family: Model = inner(kw_only=False)
    response: Response = eqx.field(static=True, default=None)

    applies_last: ClassVar[bool] = False

    def __check_init__(self) -> None:
        check_family(self.family, type(self).__name__)

    @property
    def discrete(self) -> bool | None:  # type: ignore[override]
        """Whether the response is a whole number; None if the family does not say."""
        return self.family.discrete

    @property
    def default_restarts(self) -> int:  # type: ignore[override]
        return self.family.default_restarts

    def defines(self, method: str) -> bool:
        if method in ("log_cdf", "log_sf"):
            return super().defines(method) and has_tails(self.family)
        if method == "sample":
            kind = type(self)
            own = (kind.sample, kind.response_sample) != (Wrapper.sample, Wrapper.response_sample)
            return own and self.family.defines(method)
        needs_family = method in ("expected_value", "canonical")
        return super().defines(method) and (not needs_family or self.family.defines(method))

    def given(self, row: Row) -> Model:
        """The distribution of the response at the covariates and limits in `row`."""
        family = given(self.family, row)
        if applies_last(family):
            return family.replace(family=self.replace(family=family.family).given(row))
        return self.replace(family=family, response=None)

    def read(self, row: Row, name: Response = None) -> Row:
        """The response in `row`. `name` is what an outer wrapper calls it."""
        name = name or self.response
        if isinstance(self.family, Wrapper):
            return self.family.read(row, name)
        if not isinstance(row, Mapping):
            return row
        if name := name or _default_response(row):
            return tuple(map(row.__getitem__, name)) if isinstance(name, tuple) else row[name]
        if self.family.defines("log_cdf") and "successes" not in row:
            raise DataError(
                f"Say which column is the response: {type(self).__name__}(..., response=name). "
                f"The data have {listing([repr(key) for key in row], 12)}."
            )
        return row

    def write(self, draw: Row, row: Row, name: Response = None) -> Row:
        """The inverse of `read`: the part of `row` that holds a `draw`, in the column `name`."""
        name = name or self.response
        if isinstance(self.family, Wrapper):
            return self.family.write(draw, row, name)
        if isinstance(name, tuple):
            return dict(zip(name, draw, strict=True))
        if isinstance(row, Mapping) and not name and not isinstance(draw, Mapping):
            name = "value" if "value" in row else "y"
        return {name: draw} if name else draw

    def response_values(self, data: Data) -> Data:
        found = self.read(data)
        if hasattr(found, "is_exact"):
            return np.where(found.is_exact(), found.point(), np.nan)
        return None if isinstance(found, Mapping) else found

    def log_prob(self, row: Row) -> Array:
        return self.given(row).response_log_prob(self.read(row))

    def in_support(self, row: Row) -> Array:
        return self.given(row).response_in_support(self.read(row))

    def sample(self, key: Key, row: Row = None) -> Row:
        return self.write(self.given(row).response_sample(key), row)

    def start(self, data: Data, key: Key) -> Self:
        return self.response_start(self.read(data), data, key)

    def response_log_prob(self, response: Row) -> Array:
        """The log density of one `response`, a scalar."""
        raise self._lacks("response_log_prob(response)")

    def response_in_support(self, response: Row) -> Array:
        """Whether one `response` is possible under some parameters. By default any is."""
        return jnp.array(True)

    def response_sample(self, key: Key) -> Row:
        """One response, drawn with the JAX `key`."""
        raise self._lacks("response_sample(key)")

    def response_start(self, responses: Data, data: Data, key: Key) -> Self:
        """The model with starting values. By default the family starts from `responses`.

        Args:
            responses: The response of each row. If a `Censored` is inside, their `point()` gives
                a value for each.
            data: The rows themselves, for a family that has covariates.
            key: The JAX key of this restart.
        """
        return self.replace(family=start(self.family, responses, data, key))

    def roles(self, table: Table, name: Response = None) -> set[Any]:
        """The columns of `table` that are not covariates: the response `name` and its limits."""
        name = name or self.response
        if isinstance(self.family, Wrapper):
            return self.family.roles(table, name)
        name = name or _default_response(table) or ("successes", "trials")
        return set(name) if isinstance(name, tuple) else {name}

    def prepare_data(self, data: Data, name: Response = None) -> tuple[Self, Data]:
        """As `Model.prepare_data` for `data`, whose response an outer wrapper may call `name`."""
        name, family = name or self.response, self.family
        if isinstance(family, Wrapper):
            if isinstance(table := as_table(data := collected(data)), Mapping):
                family = reserving(family, self.roles(table, name))
            family, data = family.prepare_data(data, name)
        elif family.defines("prepare_data"):
            table = as_table(data := collected(data))
            if not isinstance(table, Mapping):
                family, data = family.prepare_data(data)
            elif (name := name or _default_response(table)) in table:
                family, column = family.prepare_data(table[name])
                data = {**table, name: column}
        return self.replace(family=family), data

    def canonical(self, like: Self | None = None) -> Self:
        return self.replace(family=self.family.canonical(like and like.family))

    def element_labels(self) -> Mapping[str, Sequence[str]]:
        return self.family.element_labels()


def check_family(family: Model, wrapper: str) -> None:
    """Refuse what is not a model of independent rows."""
    if not isinstance(family, Model):
        hint = f" Create one: {family.__name__}()." if isinstance(family, type) else ""
        raise ModelError(f"{wrapper} wraps a jx.Model, not {family!r}.{hint}")
    if not family.defines("log_prob"):
        raise ModelError(f"{wrapper} needs log_prob(row) from {type(family).__name__}.")


def require_tails(family: Model, wrapper: str) -> None:
    """Refuse a family that has no distribution function."""
    check_family(family, wrapper)
    if not has_tails(family):
        while isinstance(family, Wrapper) and not has_tails(family.family):
            family = family.family
        name = type(family).__name__
        raise ModelError(f"{wrapper} needs log_cdf(x) or log_sf(x) from {name}, and best both.")


def as_limit(limit: Limit, name: str) -> Limit:
    """A limit as a float or a column's name; None if there is none."""
    if limit is None or isinstance(limit, str) or is_tracer(limit):
        return limit
    if np.ndim(limit):
        raise ModelError(
            f"{name}= takes a number, or the name of a column. Put limits that differ by row in "
            f"the data: {name}='limit' with {{'y': y, 'limit': limits}}."
        )
    if np.isnan(limit):
        raise ModelError(f"{name} is NaN. Leave it out if there is no limit.")
    return None if np.isinf(limit) else float(limit)


def innermost(model: Model) -> Model:
    """The family inside all the wrappers."""
    return innermost(model.family) if isinstance(model, Wrapper) else model


def applies_last(family: Model) -> bool:
    """Whether the family is a wrapper that others move inside."""
    return isinstance(family, Wrapper) and family.applies_last


def has_tails(family: Model) -> bool:
    """Whether the family has a distribution function. Either tail gives the other."""
    return family.defines("log_cdf") or family.defines("log_sf")


def given(family: Model, row: Row) -> Model:
    """`Wrapper.given`, for any family."""
    return family.given(row) if isinstance(family, Wrapper) else family


def start(family: Model, responses: Data, data: Data, key: Key) -> Model:
    """The family's start, from responses that an outer wrapper has already read."""
    if isinstance(family, Wrapper):
        return family.response_start(responses, data, key)
    return family.start(responses, key)


def with_fields(model: Model, values: Mapping[str, Any]) -> Model:
    """The model with these leaves replaced, whether or not they are parameters now."""
    leaves = [values.get(field.name, leaf) for field, leaf in fields_of(model)]
    return jax.tree.unflatten(jax.tree.structure(model, is_leaf=lambda x: x is None), leaves)


def only(keep: Array, rows: Data) -> Data:
    """As many rows as before, but only those to `keep`, repeated in turn."""
    count = jnp.maximum(jnp.sum(keep), 1)
    index = jnp.nonzero(keep, size=len(keep))[0][np.arange(len(keep)) % count]
    return jax.tree.map(lambda x: x[index] if is_array(x) and x.ndim else x, rows)


def per_row(value: Limit, row: Row) -> Numeric:
    """A constant, or the row's entry in the column that it names."""
    if not isinstance(value, str):
        return value
    if not isinstance(row, Mapping):
        raise DataError(
            f"The model reads the column {value!r}, so it needs a dict or a data frame that has "
            "one. To simulate, pass that as design=."
        )
    return row[value]


def _default_response(row: Table) -> str | None:
    if len(row) == 1:
        return next(iter(row))
    if "successes" in row and "trials" in row:
        return None
    return next((name for name in ("y", "value") if name in row), None)
