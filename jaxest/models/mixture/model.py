"""Finite mixtures of any models."""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._types import Data, Key, Numeric, Row, Stats, Values
from jaxest.core.constraints import simplex
from jaxest.core.latent.domains import Finite
from jaxest.core.model import Model, param
from jaxest.extend import apply, collected, in_order, is_frame, names_of
from jaxest.models.hmm.recursions import log_sum, safe_log
from jaxest.models.mixture import collapse as mixture_collapse
from jaxest.models.mixture.arguments import as_components
from jaxest.models.mixture.base import Labelled
from jaxest.models.mixture.starts import started

_DELEGATED = ("sample", "expected_value", "log_cdf", "log_sf", "in_support")


class Mixture(Labelled):
    """A finite mixture, in which a row comes from component j with probability `weights[j]`.

    Args:
        components: One model, whose parameters gain a first axis of length `k`; or a list of
            models. Those of different families are named `components.0.rate` and so on.
        k: The number of components, unless the list, the weights or the values show it.
        weights: The mixing proportions, to simulate from or to start at.
        covariance: For normal components, "full", "tied", "diagonal" or "spherical".
        shared: Names of parameters that the components of one family have in common.

    Raises:
        ModelError: If a component has no `log_prob`, or their number is unclear.
    """

    weights: Numeric = param(simplex)
    # The columns of the first frame, which the components may have read as a matrix
    column_order: tuple[Any, ...] = eqx.field(static=True, default=(), repr=False)

    def __init__(
        self,
        components: Model | Sequence[Model],
        k: Numeric = None,
        weights: Numeric = None,
        *,
        covariance: str = "full",
        shared: str | Sequence[str] = (),
    ) -> None:
        if weights is None and np.ndim(k) == 1:
            k, weights = None, k
        self.parts = as_components(components, k, covariance, shared, weights=weights)
        self.column_order = ()
        even = weights is None and not self.parts.needs_start
        self.weights = np.full(self.k, 1 / self.k) if even else weights

    @property
    def accepts_missing(self) -> bool:  # type: ignore[override]
        return all(kind.accepts_missing for kind in self.parts.kinds())

    @property
    def discrete(self) -> bool | None:  # type: ignore[override]
        """Whether the response is a whole number; None unless the components agree."""
        answers = {kind.discrete for kind in self.parts.kinds()}
        return answers.pop() if len(answers) == 1 else None

    def defines(self, method: str) -> bool:
        if method in _DELEGATED:
            return self.parts.all_define(method)
        if method in ("expected_stats", "block_stats", "m_step"):
            return self.parts.closed
        return self.parts.exchangeable if method == "canonical" else super().defines(method)

    def with_k(self, k: int) -> Self:
        """The same kind of mixture with `k` components, and its parameters unset.

        Raises:
            ModelError: If the components are of different families.
        """
        return self.replace(parts=self._resized_parts(k), weights=None)

    def _joint(self, row: Row) -> Array:
        return safe_log(self.weights) + self.parts.log_probs(row)

    def log_prob(self, row: Row) -> Array:
        # A family's density broadcasts over an array of points, and so does its mixture's.
        return self._mixed(self.parts.map(lambda model: model.log_prob(row)))

    def complete_log_prob(self, row: Row, z: Array) -> Array:
        return jnp.sum(jnp.where(np.arange(self.k) == z, self._joint(row), 0))

    def latent(self, row: Row) -> Finite:
        return Finite(self.k)

    def expected_stats(self, row: Row) -> Stats:
        shares = jax.nn.softmax(self._joint(row))
        return shares, self.parts.statistics(row, shares)

    def block_stats(self, rows: Data, weights: Array) -> tuple[Array, Stats]:
        logs, statistics = self.parts.evaluate(rows)
        joint = safe_log(self.weights)[:, None] + logs
        top = joint.max(0)
        odds = jnp.exp(joint - top[None])
        total = odds.sum(0)
        shares = odds * (weights / total)[None]
        # Reading `joint` here also keeps the exponential from overwriting it, one number at a time.
        terms = jnp.where(top == -jnp.inf, joint[0], top + jnp.log(total))
        return jnp.sum(weights * terms), (shares.sum(1), statistics(shares))

    def m_step(self, stats: Stats) -> Self:
        counts, own = stats
        return self.replace(parts=self.parts.stepped(own, counts), weights=counts / counts.sum())

    def start(self, data: Data, key: Key) -> Self:
        if not self.parts.needs_start:
            return (
                self
                if self.weights is not None
                else self.replace(weights=jnp.ones(self.k) / self.k)
            )
        parts, shares = started(self.parts, data, key)
        if self.weights is not None:
            return self.replace(parts=parts)
        model = self.replace(parts=parts, weights=shares)
        # Sorted, the start leads to the standard order even where a prior forbids relabelling.
        return model.canonical() if self.parts.unplaced else model

    def canonical(self, like: Self | None = None) -> Self:
        if not self.parts.exchangeable:
            return self
        order = self.parts.order(None if like is None else like.parts)
        return self.replace(parts=self.parts.permuted(order), weights=self.weights[order])

    def describe_collapse(self, name: str, index: tuple[int, ...], data: Data) -> str | None:
        return mixture_collapse.describe(self.parts, name, index, data, "component")

    def prepare_data(self, data: Data) -> tuple[Self, Data]:
        parts, data = self.parts.prepare_data(collected(data))
        if not is_frame(data):
            return self.replace(parts=parts), data
        order = self.column_order or names_of(data)
        return self.replace(parts=parts, column_order=order), in_order(data, order)

    def sample(self, key: Key, row: Row = None) -> Row:
        return self.sample_with_label(key, row)[0]

    def sample_with_label(self, key: Key, row: Row = None) -> tuple[Row, Array]:
        """One row drawn with a JAX `key` at the covariates in `row`, and its component."""
        first, second = jax.random.split(key)
        label = jax.random.categorical(first, safe_log(self.weights))
        return self.parts.draw(second, label, row), label

    def expected_value(self, row: Row = None) -> Array:
        means = self.parts.map(lambda model: model.expected_value(row))
        return jnp.tensordot(self.weights, means, 1)

    def log_cdf(self, x: Array) -> Array:
        return self._mixed(self.parts.map(lambda model: model.log_cdf(x)))

    def log_sf(self, x: Array) -> Array:
        return self._mixed(self.parts.map(lambda model: model.log_sf(x)))

    def _mixed(self, logs: Array) -> Array:
        return log_sum(safe_log(self.weights).reshape(-1, *[1] * (logs.ndim - 1)) + logs)

    def responsibilities(self, data: Data) -> Values:
        """The probability that each row of `data` came from each component: (rows, k).

        Raises:
            DataError: If a parameter is unset, or a fit would refuse the data.
        """
        return apply(_responsibilities, self, data)

    def labels(self, data: Data) -> Values:
        """The most probable component of each row of `data`: (rows,). See `responsibilities`."""
        return self.responsibilities(data).argmax(-1)


def _responsibilities(model: Mixture, data: Data) -> Array:
    return jax.nn.softmax(jax.vmap(model._joint)(data))
