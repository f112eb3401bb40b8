"""Responses that are in the data only because they fell between limits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import log_expit

from jaxest._types import Key, Numeric, Row, Table
from jaxest.core.constraints import Constraint
from jaxest.core.errors import ModelError
from jaxest.core.model import Model, const
from jaxest.extend import Between
from jaxest.models.censoring.summation import summation_rule
from jaxest.models.censoring.tails import just_below, log_between, quantile
from jaxest.models.wrapper import Response, Wrapper, applies_last, as_limit, per_row, require_tails


class Truncated(Wrapper):
    """Any family with a distribution function, given that `lower <= X <= upper`.

    Both limits are possible values, so a Poisson count without its zeros has `lower=1`.

    Args:
        family: The distribution before truncation.
        lower: A number, or the name of a column if it differs by row.
        upper: Likewise.
        response: The response's column, "y" by default.

    Raises:
        ModelError: If the family has no distribution function, or there is no valid limit.
    """

    lower: Numeric = const()
    upper: Numeric = const()

    def __init__(
        self,
        family: Model,
        lower: float | str | None = None,
        upper: float | str | None = None,
        *,
        response: str | None = None,
    ) -> None:
        require_tails(family, "Truncated")
        if lower is None and upper is None:
            raise ModelError("Truncated needs lower=, upper= or both.")
        lower, upper = as_limit(lower, "lower"), as_limit(upper, "upper")
        if isinstance(lower, float) and isinstance(upper, float) and not lower < upper:
            raise ModelError(f"Truncated needs lower < upper, not {lower:g} and {upper:g}.")
        if family.discrete and isinstance(lower, float) and (lower, upper) == (0, None):
            raise ModelError(
                "lower=0 keeps the zeros, since a limit is a possible value. Write lower=1 to "
                "leave them out, or lower=-0.5 to leave out only negative values."
            )
        self.family, self.lower, self.upper, self.response = family, lower, upper, response

    @property
    def support_bounds(self) -> tuple[float, float]:  # type: ignore[override]
        return self.family.support_bounds

    def support_constraint(self) -> Constraint:
        low, high = (None if np.isinf(x) else x for x in self.support_bounds)
        inside = lambda limit, other: other if limit is None else jnp.clip(limit, low, high)
        return Between(inside(self.lower, low), inside(self.upper, high))

    def roles(self, table: Table, name: Response = None) -> set[Any]:
        limits = {limit for limit in (self.lower, self.upper) if isinstance(limit, str)}
        return limits | super().roles(table, name)

    def given(self, row: Row) -> Model:
        own = self.replace(lower=per_row(self.lower, row), upper=per_row(self.upper, row))
        return Wrapper.given(own, row)

    def _floor(self) -> Array | None:
        """The lower limit as an open bound."""
        return None if self.lower is None else just_below(self.family, self.lower)

    def _log_share(self, lower: Array | None, upper: Array | None) -> Array:
        mass = log_between(self.family, self._floor(), self.upper)
        return log_between(self.family, lower, upper) - mass

    def _inside(self, x: Array) -> Array:
        return jnp.clip(x, self.lower, self.upper) == x

    def response_log_prob(self, response: Array) -> Array:
        density = self.family.log_prob(response) - log_between(
            self.family, self._floor(), self.upper
        )
        return jnp.where(self._inside(response) | jnp.isnan(response), density, -jnp.inf)

    def response_in_support(self, response: Array) -> Array:
        return self.family.in_support(response) & self._inside(response)

    def describe_support(self) -> str:
        needs = self.family.describe_support() or "in the family's support"
        return f"{needs}, and within the limits of truncation"

    def log_cdf(self, x: Array) -> Array:
        return self._log_share(self._floor(), jnp.clip(x, self._floor(), self.upper))

    def log_sf(self, x: Array) -> Array:
        return self._log_share(jnp.clip(x, self._floor(), self.upper), self.upper)

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        family, floor = self.family, self._floor()
        mass = log_between(family, floor, self.upper)
        before = -jnp.inf if floor is None else _log_beyond(family, floor, upper=False)
        after = -jnp.inf if self.upper is None else _log_beyond(family, self.upper, upper=True)
        x = quantile(
            family, jnp.logaddexp(before, log_below + mass), jnp.logaddexp(after, log_above + mass)
        )
        lower = floor + 1 if self.discrete and floor is not None else floor
        return jnp.clip(x, lower, self.upper)

    def defines(self, method: str) -> bool:
        return method == "sample" or super().defines(method)

    def response_sample(self, key: Key) -> Array:
        """By inversion, so that limits far in a tail cost nothing more."""
        log_above = -jax.random.exponential(key, jnp.shape(self._log_share(None, None)))
        x = self._quantile(jnp.log(-jnp.expm1(log_above)), log_above)
        return x.astype(int) if self.discrete else x

    def expected_value(self, row: Row = None) -> Array:
        """The mean within the limits, by a sum over counts or by quadrature over quantiles."""
        model = self.given(row)
        model = model.family if applies_last(model) else model
        numbers = jax.tree.map(lambda x: x if isinstance(x, str) else lax.stop_gradient(x), model)
        if self.discrete:
            first, last = numbers._quantile(np.array([-36.0, 0]), np.array([0, -36.0]))
            x, weights = summation_rule(first, last)
            log_weights = jnp.log(weights) + jax.vmap(model.family.log_prob)(x)
        else:
            t = np.arange(-32, 33) / 8  # the tanh-sinh rule
            below, above = log_expit(np.pi * np.sinh(t)), log_expit(-np.pi * np.sinh(t))
            x = numbers._quantile(below, above)
            # This is zero, but gives the mean its derivative in the parameters.
            usable = jnp.isfinite(jax.vmap(numbers.family.log_prob)(x))
            density = jax.vmap(model.family.log_prob)(jnp.where(usable, x, x[len(t) // 2]))
            log_weights = np.log(np.cosh(t)) + below + above + density - lax.stop_gradient(density)
        mean = jax.nn.softmax(log_weights) @ x
        if model.lower is not None and model.upper is not None:
            return mean
        whole = model.family.expected_value()  # a tail too heavy for a mean stays so
        return mean if model.upper is not None else jnp.where(jnp.isfinite(whole), mean, whole)


def _log_beyond(family: Model, limit: Array, upper: bool) -> Array:
    """The log probability that a limit cuts off."""
    part = log_between(family, limit, None) if upper else log_between(family, None, limit)
    return jnp.where(jnp.isinf(limit), -jnp.inf, part)
