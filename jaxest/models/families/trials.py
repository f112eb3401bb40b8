"""Families that count the successes in some trials, or pick one of several categories."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxest._types import Data, Key, Row
from jaxest.core.constraints import positive, simplex, unit_interval
from jaxest.core.errors import DataError, ModelError
from jaxest.core.model import const, param
from jaxest.extend import is_array, is_tracer, listing, read
from jaxest.extend.special import log_beta_tail, with_ends
from jaxest.models.families.base import Family, given, mean
from jaxest.models.families.draws import draw_binomial
from jaxest.models.families.masses import (
    beta_binomial,
    beta_binomial_odds,
    binomial,
    binomial_at_logit,
    is_not_count,
)
from jaxest.models.families.proportions import Beta
from jaxest.special import log_sigmoid

_MOST_INFERRED = 1000  # a larger code is more likely a label, such as a year


def _impossible(p: Array) -> Array:
    return (p < 0) | (p > 1)


class Bernoulli(Family):
    """The distribution of one trial, whose result is 0 or 1.

    Args:
        p: The probability of 1.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    discrete: ClassVar[bool] = True
    support: ClassVar[str] = "0 or 1"
    p: Array = param(unit_interval)

    def log_prob(self, row: Row) -> Array:
        (p,), x = self.require_parameters(), self.as_value(row)
        value = jnp.where(x == 1, jnp.log(jnp.where(x == 1, p, 1)), jnp.log1p((x - 1) * p))
        return jnp.where(is_not_count(x) | (x > 1) | _impossible(p), -jnp.inf, value)

    def log_prob_at_logit(self, logit: ArrayLike, row: Row) -> Array:
        """`log_prob` at `p = sigmoid(logit)`, whatever the model's own p is."""
        x = self.as_value(row)
        return jnp.where(is_not_count(x) | (x > 1), -jnp.inf, log_sigmoid((2 * x - 1) * logit))

    def in_support(self, row: Row) -> Array:
        x = self.as_value(row)
        return (x == 0) | (x == 1)

    def log_cdf(self, x: Row) -> Array:
        x = self.as_value(x)
        return with_ends(self.log_prob(jnp.where(jnp.isnan(x), x, 0)), x < 0, x >= 1, upper=False)

    def log_sf(self, x: Row) -> Array:
        x = self.as_value(x)
        return with_ends(self.log_prob(jnp.where(jnp.isnan(x), x, 1)), x < 0, x >= 1, upper=True)

    def sample(self, key: Key, row: Row = None) -> Array:
        return (jax.random.uniform(key, self.batch_shape()) < self.p).astype(int)

    def expected_value(self, row: Row = None) -> Array:
        return self.p

    def start(self, data: Data, key: Key) -> Self:
        return self.fill_unset(p=mean(self.as_value(data)))

    def expected_stats(self, row: Row) -> tuple[Array, Array]:
        x = self.as_value(row)
        return x, 1 - x

    def m_step(self, stats: tuple[Array, Array]) -> Self:
        return self.replace(p=stats[0] / (stats[0] + stats[1]))


class Trials(Family):
    """A number of successes. Without `n`, each row brings its own number of trials."""

    discrete: ClassVar[bool] = True
    support: ClassVar[str] = "a whole number of successes, from 0 to the number of trials"

    def _counts(self, row: Row) -> tuple[Array, Array]:
        """The successes and the trials."""
        if self.n is not None:
            if isinstance(row, tuple) or (isinstance(row, Mapping) and "trials" in row):
                raise DataError(f"{type(self).__name__} has n, so the data must not give trials.")
            return self.as_value(row), jnp.asarray(self.n, float)
        if isinstance(row, Mapping):
            row = row["successes"], row["trials"]
        elif is_array(row) and row.shape[-1:] == (2,):
            row = row[..., 0], row[..., 1]
        if not (isinstance(row, (tuple, list)) and len(row) == 2):
            raise self._lacks_trials()
        return self.as_value(row[0]), self.as_value(row[1])

    def _trials(self, row: Row) -> Array:
        """The trials, from a row that need not have successes."""
        if self.n is not None:
            return jnp.asarray(self.n, float)
        if row is None:
            raise self._lacks_trials()
        return self.as_value(row["trials"]) if isinstance(row, Mapping) else self._counts(row)[1]

    def _lacks_trials(self) -> DataError:
        return DataError(
            f"{type(self).__name__} needs the number of trials. Give it n, or rows that are "
            "(successes, trials) or have columns with those names."
        )

    def log_prob(self, row: Row) -> Array:
        self.require_parameters()
        return self._within(row, self._log_mass)

    def _within(self, row: Row, log_mass: Callable[[Array, Array], Array]) -> Array:
        x, n = self._counts(row)
        outside = is_not_count(x) | is_not_count(n) | (x > n)
        return jnp.where(outside, -jnp.inf, log_mass(jnp.where(outside, 0, x), n))

    def in_support(self, row: Row) -> Array:
        x, n = self._counts(row)
        return ~(is_not_count(x) | is_not_count(n)) & (x <= n)

    def log_cdf(self, x: Row) -> Array:
        return self._bounded_tail(x, upper=False)

    def log_sf(self, x: Row) -> Array:
        return self._bounded_tail(x, upper=True)

    def _bounded_tail(self, row: Row, upper: bool) -> Array:
        self.require_parameters()
        x, n = self._counts(row)
        below, above = x < 0, x >= n
        x, n = jnp.where(below | above, 0, jnp.floor(x)), jnp.where(below | above, 1, n)
        return with_ends(self._log_tail(x, n, upper), below, above, upper)

    def sample(self, key: Key, row: Row = None) -> Row:
        n = self._trials(row)
        shape = jnp.broadcast_shapes(self.batch_shape(), n.shape)
        successes = self._draw(key, jnp.broadcast_to(n, shape)).astype(int)
        if self.n is not None:
            return successes
        if isinstance(row, Mapping):
            return {"successes": successes, "trials": row["trials"]}
        return jnp.stack([successes, n.astype(int)], -1) if is_array(row) else (successes, row[1])

    def _log_mass(self, x: Array, n: Array) -> Array:
        raise NotImplementedError

    def _log_tail(self, x: Array, n: Array, upper: bool) -> Array:
        raise NotImplementedError

    def _draw(self, key: Key, n: Array) -> Array:
        raise NotImplementedError


class Binomial(Trials):
    """The number of successes in independent trials.

    Args:
        n: The number of trials, a constant. Without it, each row is `(successes, trials)`.
        p: The probability that a trial succeeds.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    n: Array | None = const(default=None)
    p: Array = param(unit_interval)

    def _log_mass(self, x: Array, n: Array) -> Array:
        return jnp.where(_impossible(self.p), -jnp.inf, binomial(x, n, self.p, 1 - self.p))

    def log_prob_at_logit(self, logit: ArrayLike, row: Row) -> Array:
        """`log_prob` at `p = sigmoid(logit)`, whatever the model's own p is."""
        return self._within(row, lambda x, n: binomial_at_logit(x, n, logit))

    def _log_tail(self, x: Array, n: Array, upper: bool) -> Array:
        return log_beta_tail(x + 1, n - x, self.p, not upper)

    def _draw(self, key: Key, n: Array) -> Array:
        return draw_binomial(key, n, self.p)

    def expected_value(self, row: Row = None) -> Array:
        return self._trials(row) * self.p

    def start(self, data: Data, key: Key) -> Self:
        x, n = jnp.broadcast_arrays(*self._counts(data))
        return self.fill_unset(p=mean(x) / mean(n))

    def expected_stats(self, row: Row) -> tuple[Array, Array]:
        x, n = self._counts(row)
        return x, n - x

    def m_step(self, stats: tuple[Array, Array]) -> Self:
        return self.replace(p=stats[0] / (stats[0] + stats[1]))


class BetaBinomial(Trials):
    """The successes in trials that share one probability, drawn from `Beta(a, b)`.

    Args:
        n: The number of trials, a constant. Without it, each row is `(successes, trials)`.
        a, b: The positive shapes of that beta distribution.
    """

    positional_fields: ClassVar[bool] = True
    n: Array | None = const(default=None)
    a: Array = param(positive)
    b: Array = param(positive)

    def _log_mass(self, x: Array, n: Array) -> Array:
        return beta_binomial(x, n, self.a, self.b)

    def _log_tail(self, x: Array, n: Array, upper: bool) -> Array:
        odds = beta_binomial_odds(x, n, self.a, self.b)
        return log_sigmoid(-odds if upper else odds)

    def _draw(self, key: Key, n: Array) -> Array:
        first, second = jax.random.split(key)
        return draw_binomial(
            second, n, Beta(jnp.broadcast_to(self.a, n.shape), self.b).sample(first)
        )

    def expected_value(self, row: Row = None) -> Array:
        return self._trials(row) * self.a / (self.a + self.b)

    def start(self, data: Data, key: Key) -> Self:
        x, n = jnp.broadcast_arrays(*self._counts(data))
        p = (jnp.sum(x, 0) + 0.5) / (jnp.sum(n, 0) + 1)
        if self.a is None and self.b is not None:
            return self.fill_unset(a=self.b * p / (1 - p))
        pairs = jnp.maximum(mean(n * (n - 1)), 1)
        correlation = mean((x - n * p) ** 2 / (p * (1 - p)) - n) / pairs
        # A start far nearer to zero than its own error would lie on a plateau.
        correlation = jnp.clip(correlation, 0.5 / jnp.sqrt(len(x) * pairs), 0.9)
        a = given(self.a, p * (1 / correlation - 1))
        return self.fill_unset(a=a, b=a * (1 - p) / p)


class Categorical(Family):
    """The distribution of a category, coded from 0 to k - 1.

    Args:
        probs: The probabilities, (k,), which sum to 1.
        k: The number of categories. Without it or `probs`, the largest code in the data sets it.
    """

    unimodal: ClassVar[bool] = True
    positional_fields: ClassVar[bool] = True
    discrete: ClassVar[bool] = True
    probs: Array = param(simplex)
    k: int | None = None

    def _codes(self) -> np.ndarray:
        if self.probs is not None:
            return np.arange(jnp.shape(self.probs)[-1])
        if self.k is None:
            raise ModelError("Categorical needs probs, or the number of categories as k.")
        return np.arange(self.k)

    def prepare_data(self, data: Data) -> tuple[Self, Data]:
        if self.probs is not None or self.k is not None:
            return self, data
        columns = [x for x in read(data).leaves if is_array(x) and not is_tracer(x)]
        tops = [np.max(x, initial=1, where=np.isfinite(x)) for x in map(np.asarray, columns)]
        if max(tops, default=0) >= _MOST_INFERRED:
            raise DataError(
                f"Categorical takes codes that count from 0, and the largest is {max(tops):g}. "
                "Recode the categories, or give k if there really are that many."
            )
        return (self.replace(k=int(max(tops)) + 1) if tops else self), data

    def pool_structure(self, versions: Sequence[Self]) -> Self:
        """The family with room for the codes of every dataset in a batch."""
        return self.replace(k=max(version.k or 0 for version in versions) or None)

    def _log_total(self, chosen: Array, x: Array) -> Array:
        (probs,) = self.require_parameters()
        some = chosen.any(-1)
        total = jnp.where(some, jnp.sum(jnp.where(chosen, probs, 0), -1), 1)
        return jnp.where(some, jnp.log(total), jnp.where(jnp.isnan(x), x, -jnp.inf))

    def log_prob(self, row: Row) -> Array:
        x = self.as_value(row)
        return self._log_total(self._codes() == x[..., None], x)

    def log_cdf(self, x: Row) -> Array:
        x = self.as_value(x)
        return self._log_total(self._codes() <= x[..., None], x)

    def log_sf(self, x: Row) -> Array:
        x = self.as_value(x)
        return self._log_total(self._codes() > x[..., None], x)

    def in_support(self, row: Row) -> Array:
        x = self.as_value(row)
        return ~is_not_count(x) & (x < len(self._codes()))

    def describe_support(self) -> str:
        return f"a whole number from 0 to {self._codes()[-1]}"

    def sample(self, key: Key, row: Row = None) -> Array:
        return jax.random.categorical(key, jnp.log(*self.require_parameters())).astype(int)

    def expected_value(self, row: Row = None) -> Array:
        return jnp.sum(self.probs * self._codes(), -1)

    def start(self, data: Data, key: Key) -> Self:
        counts = jnp.sum(self.expected_stats(data), 0)
        return self.fill_unset(probs=self.m_step(jnp.maximum(counts, 0.1)).probs)

    def expected_stats(self, row: Row) -> Array:
        return (self._codes() == self.as_value(row)[..., None]).astype(float)

    def m_step(self, stats: Array) -> Self:
        return self.replace(probs=stats / jnp.sum(stats, -1, keepdims=True))


def check_codes(data: Data) -> None:
    """Refuse a gap in the codes. A regression would report the empty category as a separation."""
    for column in (x for part in data for x in read(part).leaves):
        if not is_array(column) or is_tracer(column):
            continue
        used = np.unique(np.asarray(column, float))
        if len(gaps := np.setdiff1d(np.arange(np.nanmax(used, initial=0), dtype=int), used)):
            raise DataError(
                f"Categorical takes codes that count from 0, but no row has "
                f"{listing(gaps.tolist())}. Subtract 1 from codes that count from 1, or renumber "
                "with np.unique(y, return_inverse=True). If a category really is empty, give k."
            )
