"""Censored observations, and helpers that build columns of them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._types import Column, Data
from jaxest.core.errors import DataError
from jaxest.core.model import Model
from jaxest.extend import Unreadable, as_column, check_indexes, is_tracer, namespace, rows_named
from jaxest.models.censoring.tails import just_below, log_between, log_cdf, log_sf


class Flagged(NamedTuple):
    """A value, and whether it is only a limit. A flag is None if no row has it."""

    value: Array
    left: Array | None
    right: Array | None

    def point(self) -> Array:
        return self.value

    def is_exact(self) -> Any:
        return sum(flag for flag in self[1:] if flag is not None) == 0

    def bounds(self, family: Model, inclusive: bool) -> tuple[Array, Array]:
        """The interval (lower, upper] of a censored row."""
        left, right = (False if flag is None else flag == 1 for flag in self[1:])
        lower = just_below(family, self.value) if inclusive else self.value
        return jnp.where(left, -jnp.inf, lower), jnp.where(right, jnp.inf, self.value)

    def log_prob(self, family: Model, inclusive: bool) -> Array:
        density = family.log_prob(self.value)
        if self.left is not None:
            density = jnp.where(self.left == 1, log_cdf(family, self.value), density)
        if self.right is not None:
            limit = just_below(family, self.value) if inclusive else self.value
            density = jnp.where(self.right == 1, log_sf(family, limit), density)
        return density

    def in_support(self, family: Model) -> Array:
        flags = [flag for flag in self[1:] if flag is not None]
        limit = jnp.floor(self.value) if family.discrete else self.value
        valid = jnp.where(
            self.is_exact(), family.in_support(self.value), family.in_support(limit) | (limit == 0)
        )
        for flag in (*flags, sum(flags)):
            valid &= (flag == 0) | (flag == 1)
        return valid


class Between(NamedTuple):
    """A value in (lower, upper], or exactly known where the two are equal."""

    lower: Array
    upper: Array

    def point(self) -> Array:
        """The middle, or the one finite bound."""
        lower = jnp.where(jnp.isinf(self.lower), self.upper, self.lower)
        upper = jnp.where(jnp.isinf(self.upper), lower, self.upper)
        return jnp.where(jnp.isinf(lower), 0.5, lower + (upper - lower) / 2)

    def is_exact(self) -> Array:
        return self.lower == self.upper

    def bounds(self, family: Model, inclusive: bool) -> tuple[Array, Array]:
        return just_below(family, self.lower) if inclusive else self.lower, self.upper

    def log_prob(self, family: Model, inclusive: bool) -> Array:
        exact, middle, width = self.is_exact(), self.point(), self.upper - self.lower
        density, mass = (
            family.log_prob(middle),
            log_between(family, *self.bounds(family, inclusive)),
        )
        if not family.discrete:
            # Two tails that all but agree cancel, and then the density is as good as constant.
            log_width = jnp.log(jnp.where(exact, 1, width))
            small = jnp.finfo(mass.dtype).eps ** 0.4
            narrow = (width < small * jnp.abs(middle)) & (density + log_width < np.log(small))
            narrow &= (
                jnp.abs(family.log_prob(jnp.where(narrow, self.upper, middle)) - density) < small
            )
            mass = jnp.where(narrow, density + log_width, mass)
        return jnp.where(exact, density, mass)

    def in_support(self, family: Model) -> Array:
        return jnp.where(self.is_exact(), family.in_support(self.lower), self.lower < self.upper)


def points_of(responses: Data) -> Data:
    """A value for each response, censored or not."""
    return responses.point() if isinstance(responses, (Flagged, Between)) else responses


def right_censored(
    value: Column, *, observed: Column = None, censored: Column = None
) -> dict[str, Column]:
    """Columns for `Censored`, in which a censored row is known only to exceed its value.

    Args:
        value: The times or limits, (rows,).
        observed: True where the event was seen, (rows,).
        censored: True where it was not. Give this or `observed`.

    Returns:
        The columns "value" and "right_censored".

    Raises:
        DataError: Unless there is exactly one column of flags, and each is 0 or 1.
    """
    check_indexes(value=value, flags=observed if censored is None else censored)
    return {"value": _numbers(value, "value"), "right_censored": _flags(observed, censored)}


def left_censored(
    value: Column, *, observed: Column = None, censored: Column = None
) -> dict[str, Column]:
    """Columns for `Censored`, in which a censored row is known only to be at most its value.

    Args:
        value: The measurements or limits, (rows,).
        observed: True where the value was measured, (rows,).
        censored: True where it was not. Give this or `observed`.

    Returns:
        The columns "value" and "left_censored".

    Raises:
        DataError: Unless there is exactly one column of flags, and each is 0 or 1.
    """
    check_indexes(value=value, flags=observed if censored is None else censored)
    return {"value": _numbers(value, "value"), "left_censored": _flags(observed, censored)}


def interval_censored(lower: Column, upper: Column) -> dict[str, Column]:
    """Columns for `Censored`, in which each row lies in (lower, upper].

    Equal bounds give an exact value. A bound that is infinite or NaN leaves that side open, and a
    row with two NaN bounds is missing.

    Args:
        lower: The lower bounds, (rows,).
        upper: The upper bounds, (rows,).

    Returns:
        The columns "lower" and "upper".

    Raises:
        DataError: If a bound is not numeric.
    """
    check_indexes(lower=lower, upper=upper)
    xp, lower, upper = namespace(), _numbers(lower, "lower"), _numbers(upper, "upper")
    no_lower, no_upper = xp.isnan(lower), xp.isnan(upper)
    return {
        "lower": xp.where(no_lower & ~no_upper, -np.inf, lower),
        "upper": xp.where(no_upper & ~no_lower, np.inf, upper),
    }


def _numbers(values: Column, name: str) -> Column:
    column = as_column(values)
    if isinstance(column, Unreadable):
        raise DataError(f"{name} {column.reason}.")
    return column.astype(float, copy=False)


def _flags(observed: Column, censored: Column) -> Column:
    if (observed is None) == (censored is None):
        raise DataError(
            "Give exactly one of observed= (true where the value is exact) and censored= (true "
            "where it is only a limit)."
        )
    name = "observed" if censored is None else "censored"
    flags = _numbers(observed if censored is None else censored, name)
    if not is_tracer(flags) and (bad := (flags != 0) & (flags != 1) & (flags == flags)).any():
        where = rows_named(np.nonzero(np.atleast_1d(bad))[-1].tolist())
        raise DataError(
            f"{name} must be true or false, or 1 or 0, but has {flags[bad][0]:g}, at {where}. "
            f"Turn a status code into a comparison: {name}=(status == 2)."
        )
    return 1 - flags if censored is None else flags
