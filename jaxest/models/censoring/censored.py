"""Responses that are known only to lie beyond a limit, or in an interval."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._types import Data, Key, Limit, Numeric, Row, Stats, Table
from jaxest.core.errors import DataError, ModelError
from jaxest.core.latent.domains import Continuous, Count
from jaxest.core.model import Model, const
from jaxest.extend import listing
from jaxest.models.censoring.data import Between, Flagged, points_of
from jaxest.models.censoring.em import conditional_stats, possible_values
from jaxest.models.censoring.tails import log_cdf, log_sf
from jaxest.models.regression.model import Regression
from jaxest.models.wrapper import (
    Response,
    Wrapper,
    as_limit,
    innermost,
    only,
    per_row,
    require_tails,
    start,
)

_VALUES = ("value", "time", "y")
_NEEDS_LIMITS = (
    "Censored data cannot be drawn without {what}: the data do not say when an observed row "
    "would have been censored. Give Censored {how}, or put a column {column} in the design."
)


class Censored(Wrapper):
    """Any family with a distribution function, observed with censoring.

    The data come from `right_censored`, `left_censored` or `interval_censored`, or are a table
    with columns "time" and "event", or one whose columns the arguments name.

    Args:
        family: The distribution of the true value.
        response: The column of values, or the two columns of lower and upper bounds.
        observed: A column that is true where the value is exact.
        censored: A column that is true where it is only a limit.
        side: Whether those two describe "right" or "left" censoring.
        left: A limit, or a column of them. Values at or below it are censored there.
        right: Likewise for values at or above it.
        inclusive: For counts: a lower bound c means "c or more", and not "more than c".

    Raises:
        ModelError: If the family has no distribution function, or an option is invalid.

    Examples:
        >>> data = jx.right_censored([1.0, 2.0, 5.0], observed=[1, 1, 0])
        >>> print(round(jx.mle(jx.Censored(jx.Exponential()), data).params["rate"], 3))
        0.25
    """

    left: Numeric = const()
    right: Numeric = const()
    observed: str | None = None
    censored: str | None = None
    side: str = "right"
    inclusive: bool = False

    applies_last: ClassVar[bool] = True

    def __init__(
        self,
        family: Model,
        response: str | Sequence[str] | None = None,
        *,
        observed: str | None = None,
        censored: str | None = None,
        side: str = "right",
        left: float | str | None = None,
        right: float | str | None = None,
        inclusive: bool = False,
    ) -> None:
        require_tails(family, "Censored")
        if side not in ("left", "right"):
            raise ModelError(f"side must be 'left' or 'right', and is {side!r}.")
        flags = [flag for flag in (observed, censored) if flag is not None]
        if len(flags) > 1 or not all(isinstance(flag, str) for flag in flags):
            raise ModelError(
                "Censored takes the name of one column, as observed= or as censored=. For arrays, "
                "build the data with jx.right_censored(time, observed=event)."
            )
        self.family = family
        self.response = tuple(response) if isinstance(response, list) else response
        self.observed, self.censored, self.side = observed, censored, side
        self.left, self.right = as_limit(left, "left"), as_limit(right, "right")
        self.inclusive = inclusive or right is not None

    def defines(self, method: str) -> bool:
        if method in ("expected_stats", "m_step"):
            return all(map(self.family.defines, ("expected_stats", "m_step", "sample")))
        if method in ("complete_log_prob", "latent"):  # EM with a numerical M-step
            return not self.defines("m_step")
        return super().defines(method)

    def given(self, row: Row) -> Model:
        limits = {side: self._limit(row, side) for side in ("left", "right")}
        return super().given(row).replace(**limits)

    def _limit(self, row: Row, side: str) -> Limit:
        limit = getattr(self, side)
        if isinstance(limit, str) and isinstance(row, Mapping) and limit not in row:
            return None  # new data to predict from need no limits, and `read` insists on them
        if limit is None and isinstance(row, Mapping):
            return row.get(f"{side}_limit")
        return per_row(limit, row)

    def _has_limits(self) -> bool:
        return self.left is not None or self.right is not None

    def _name(self, name: Response) -> Response:
        model: Any = self
        while not name and isinstance(model, Wrapper):
            name, model = model.response, model.family
        return name

    def _flag_column(self, row: Table, side: str) -> tuple[str, bool] | None:
        """The column that marks censoring on this side, and whether true means observed."""
        if side == self.side and (named := self.observed or self.censored):
            return named, self.observed is not None
        usual = {f"{side}_censored": False}
        if side == self.side and not self._has_limits():
            usual |= {"censored": False, "observed": True, "event": True}
        return next(((key, observed) for key, observed in usual.items() if key in row), None)

    def _columns(self, row: Table, name: Response) -> Response:
        """The column of values, or the pair of bounds; None if the row has neither."""
        if name:
            return name
        found = [key for key in _VALUES if key in row]
        flagged = found and (self._flag_column(row, self.side) or self._has_limits())
        if "lower" in row and "upper" in row and not flagged:
            return "lower", "upper"
        if "value" in row or len(found) == 1:
            return found[0]
        return None

    def roles(self, table: Table, name: Response = None) -> set[Any]:
        flags = filter(None, (self._flag_column(table, side) for side in ("left", "right")))
        limits = [limit for limit in (self.left, self.right) if isinstance(limit, str)]
        own = {*(flag for flag, _ in flags), *limits, "left_limit", "right_limit", "inspections"}
        return own | super().roles(table, self._columns(table, self._name(name)))

    def read(self, row: Row, name: Response = None) -> Flagged | Between:
        if isinstance(row, (Flagged, Between)):
            return row
        name, source = self._name(name), row
        if isinstance(row, Mapping) and isinstance(row.get(name or "y"), Mapping):
            source, name = row[name or "y"], None
        flags: dict[str, Any] = {"left": None, "right": None}
        value = source
        if isinstance(source, Mapping):
            name = self._columns(source, name) or (len(source) == 1 and next(iter(source)))
            if not name:
                raise DataError(
                    "Say which column is censored: Censored(family, response=name). "
                    f"The data have {listing([repr(key) for key in source], 12)}."
                )
            if isinstance(name, tuple):
                return Between(*(jnp.asarray(source[key], float) for key in name))
            value = source[name]
            for side in flags:
                if column := self._flag_column(source, side):
                    flags[side] = 1 - source[column[0]] if column[1] else source[column[0]] * 1
        flagged = any(flag is not None for flag in flags.values())
        if isinstance(value, tuple) or not (self._has_limits() or flagged):
            raise DataError(
                "Censored cannot tell which rows are censored. Build the data with "
                "jx.right_censored(time, observed=event), jx.left_censored or "
                "jx.interval_censored; or give it observed=, censored=, left= or right=."
            )
        value = jnp.asarray(value, float)
        if flags["left"] is None and (limit := per_row(self.left, row)) is not None:
            flags["left"], value = (value <= limit) * 1, jnp.maximum(value, limit)
        if flags["right"] is None and (limit := per_row(self.right, row)) is not None:
            flags["right"], value = (value >= limit) * 1, jnp.minimum(value, limit)
        return Flagged(value, **flags)

    def response_log_prob(self, response: Flagged | Between) -> Array:
        return response.log_prob(self.family, self.inclusive)

    def response_in_support(self, response: Flagged | Between) -> Array:
        return response.in_support(self.family)

    def describe_support(self) -> str:
        needs = self.family.describe_support() or "in the family's support"
        return f"{needs}, with censoring flags of 0 or 1, and no lower bound above its upper one"

    def log_cdf(self, x: Array) -> Array:
        return log_cdf(self.family, x)

    def log_sf(self, x: Array) -> Array:
        return log_sf(self.family, x)

    def expected_value(self, row: Row = None) -> Array:
        """The mean of the true value, as if nothing were censored."""
        return self.family.expected_value(row)

    def response_sample(self, key: Key) -> Flagged:
        true = jnp.asarray(self.family.sample(key), float)
        left = None if self.left is None else true <= self.left
        right = None
        if self.right is not None:
            right = true >= self.right if self.inclusive else true > self.right
        return Flagged(jnp.clip(true, self.left, self.right), left, right)

    def write(self, draw: Flagged, row: Row, name: Response = None) -> Row:
        name, source = self._name(name), row if isinstance(row, Mapping) else {}
        for limit in (self.left, self.right):
            if isinstance(limit, str) and limit not in source:
                raise DataError(f"The design needs the censoring limits, in column {limit!r}.")
        nested = (name or "y") if isinstance(source.get(name or "y"), Mapping) else None
        if nested:
            source, name = source[nested], None
        columns = self._columns(source, name)
        if isinstance(columns, tuple) or "inspections" in source:
            bounds = _inspected(draw, row, self.family, self.inclusive)
            names = columns if isinstance(columns, tuple) else Between._fields
            part = dict(zip(names, bounds, strict=True))
        else:
            part = {columns or "value": draw.value} | self._written_flags(draw, source)
        if nested:
            return {nested: part}
        return part if isinstance(row, Mapping) or name or len(part) > 1 else draw.value

    def _written_flags(self, draw: Flagged, source: Table) -> dict[str, Array]:
        written = {}
        for side, flag in (("left", draw.left), ("right", draw.right)):
            column = self._flag_column(source, side)
            if flag is None and (
                column or (side == self.side and draw.left is None and draw.right is None)
            ):
                words = {"how": f"{side}=", "column": f"'{side}_limit'"}
                raise DataError(_NEEDS_LIMITS.format(what="censoring limits", **words))
            if flag is not None and (column or getattr(self, side) is None):
                key, observed = column or (f"{side}_censored", False)
                written[key] = ~flag if observed else flag
        return written

    def response_start(self, responses: Data, data: Data, key: Key) -> Self:
        points = points_of(responses)
        if self.discrete:
            points = jnp.floor(points)
        else:  # a limit, such as a time of zero, may be a value that the family cannot take
            points, data = only(jax.vmap(innermost(self).in_support)(points), (points, data))
        return self.replace(family=start(self.family, points, data, key))

    def expected_stats(self, row: Row) -> Stats:
        observation = self.read(row)
        density = lambda family: observation.log_prob(family, self.inclusive)
        if isinstance(self.family, Regression):
            return self.family.normal_stats(row, density)
        return conditional_stats(self.family, density, observation.point(), observation.is_exact())

    def complete_log_prob(self, row: Row, z: Array) -> Array:
        return self.given(row).family.log_prob(z)

    def latent(self, row: Row) -> Continuous | Count:
        return possible_values(self.given(row).family, self.read(row), self.inclusive)

    def m_step(self, stats: Stats) -> Self:
        return self.replace(family=self.family.m_step(stats))


def _inspected(draw: Flagged, row: Row, family: Model, inclusive: bool) -> tuple[Array, Array]:
    """A draw as bounds: those of the inspections on either side of it, if there are any."""
    lower, upper = draw.value, draw.value
    if isinstance(row, Mapping) and "inspections" in row:
        times, value = jnp.ravel(row["inspections"]), draw.value
        before = jnp.where(draw.right is not None and draw.right, times <= value, times < value)
        lower = jnp.max(jnp.where(before, times, -np.inf))
        upper = jnp.min(jnp.where(times >= value, times, np.inf))
        lower += 1 if inclusive and family.discrete else 0
    elif draw.left is None and draw.right is None:
        words = {"how": "left= or right=", "column": "'inspections', 'left_limit' or 'right_limit'"}
        raise DataError(_NEEDS_LIMITS.format(what="inspection times or limits", **words))
    return (
        lower if draw.left is None else jnp.where(draw.left, -np.inf, lower),
        upper if draw.right is None else jnp.where(draw.right, np.inf, upper),
    )
