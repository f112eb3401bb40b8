"""The k models among which a mixture or a hidden Markov model chooses."""

import abc
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._types import Data, Key, PyTree, Row, Stats
from jaxest.core.errors import DataError, ModelError
from jaxest.core.model import Model, inner
from jaxest.extend import fields_of, link, params_of, with_params

_EXACT_MATCHING = 5  # up to this many components, every permutation is tried


class Components(Model):
    """Methods take one row, or a block of rows whose `lead` first axes count them."""

    k: eqx.AbstractVar[int]

    @abc.abstractmethod
    def members(self) -> list[Model]:
        """Each component, as a model of its own."""

    @abc.abstractmethod
    def kinds(self) -> list[Model]:
        """One model of each family, to ask what it defines."""

    @abc.abstractmethod
    def map(self, fn: Callable[..., PyTree], *each: PyTree) -> PyTree:
        """`fn(component, each[j], ...)`, stacked on a first axis."""

    @abc.abstractmethod
    def statistics(self, rows: Data, shares: Array) -> Stats:
        """Each component's `expected_stats`, summed over rows with `shares` (k, *lead)."""

    @abc.abstractmethod
    def stepped(self, stats: Stats, counts: Array) -> Self:
        """Each component after its M-step. One that has no rows stays as it is."""

    @abc.abstractmethod
    def owner(self, name: str, index: tuple[int, ...]) -> int | None:
        """The component to which an element of a parameter belongs, if only to one."""

    def all_define(self, *methods: str) -> bool:
        return all(kind.defines(method) for kind in self.kinds() for method in methods)

    @property
    def closed(self) -> bool:
        """Whether the components' own M-steps maximise Q."""
        steps = lambda model: model.defines("expected_stats") and model.defines("m_step")
        return all(steps(kind) or not params_of(kind) for kind in self.kinds())

    @property
    def exchangeable(self) -> bool:
        """Whether labels can be swapped."""
        return False

    @property
    def needs_start(self) -> bool:
        """Whether the given values leave open where the components are."""
        return any(value is None for value in params_of(self).values())

    @property
    def unplaced(self) -> bool:
        """Whether no given value tells the components apart, so that a start may sort them."""
        return False

    def log_probs(self, row: Row) -> Array:
        """Each component's log density at one row."""
        return self.map(lambda model: row_density(model, row))

    def block_log_probs(self, rows: Data, lead: int = 1) -> Array:
        """(k, *lead). Rows come last, where a processor's vector units can take them."""
        return self.map(lambda model: over_rows(functools.partial(row_density, model), lead)(rows))

    def evaluate(self, rows: Data, lead: int = 1) -> tuple[Array, Callable[[Array], Stats]]:
        """`block_log_probs`, and `statistics` as a function of the shares. They may share work."""
        return self.block_log_probs(rows, lead), functools.partial(self.statistics, rows)

    def in_support(self, row: Row) -> Array:
        return self.map(lambda model: jnp.all(model.in_support(row))).any()

    def describe_support(self) -> str | None:
        needs = dict.fromkeys(kind.describe_support() for kind in self.kinds())
        return None if None in needs else ", or ".join(needs)  # type: ignore[arg-type]

    def draw(self, key: Key, label: Array, row: Row) -> Row:
        """A row from the component with this label."""
        return jax.tree.map(lambda x: x[label], self.map(lambda model: model.sample(key, row)))


class Assortment(Components):
    """Components of different families, named by their positions: `components.0.rate`."""

    components: tuple[Model, ...]
    k: int

    def members(self) -> list[Model]:
        return list(self.components)

    def kinds(self) -> list[Model]:
        return list(self.components)

    def map(self, fn: Callable[..., PyTree], *each: PyTree) -> PyTree:
        parts = [fn(model, *(x[j] for x in each)) for j, model in enumerate(self.components)]
        return jax.tree.map(lambda *x: jnp.stack(x), *parts)

    def statistics(self, rows: Data, shares: Array) -> Stats:
        # A row outside one component's support may have statistics that are not finite.
        return [
            _summed(model, rows, share, guard=True) if params_of(model) else None
            for model, share in zip(self.components, shares, strict=True)
        ]

    def stepped(self, stats: Stats, counts: Array) -> Self:
        return self.replace(
            components=tuple(
                with_params(model, _step(model, own, count)) if params_of(model) else model
                for model, own, count in zip(self.components, stats, counts, strict=True)
            )
        )

    def owner(self, name: str, index: tuple[int, ...]) -> int | None:
        return int(name.split(".")[1]) if name.startswith("components.") else None

    def element_labels(self) -> Mapping[str, Sequence[str]]:
        return {
            f"components.{j}.{name}": labels
            for j, model in enumerate(self.components)
            for name, labels in model.element_labels().items()
        }

    def prepare_data(self, data: Data) -> tuple[Self, Data]:
        prepared = []
        encoded: dict[str, Any] = {}  # components find a formula's matrix by its text
        for model in self.components:
            before = data if isinstance(data, Mapping) else {}
            model, data = model.prepare_data(data)
            for name, matrix in data.items() if isinstance(data, Mapping) else ():
                if not str(name).startswith("~") or matrix is before.get(name):
                    continue
                if not np.array_equal(encoded.setdefault(name, matrix), matrix, equal_nan=True):
                    raise DataError(
                        f"The components have learned different levels or centres for {name!r}. "
                        "Build the mixture from models that have not been fitted, with coef=."
                    )
            prepared.append(model)
        return self.replace(components=tuple(prepared)), data


class Stack(Components):
    """Components of one family. Each parameter that is not `shared` has a first axis of k.

    `alike` records that one model was given for them all, so that its values are only a hint.
    """

    family: Model = eqx.field(metadata={"stacked": True, **inner().metadata})
    k: int
    shared: tuple[str, ...] = eqx.field(static=True, default=())
    alike: bool = False

    def own(self) -> dict[str, Array]:
        """The parameters that differ between components, and are set."""
        params = params_of(self.family)
        return {n: v for n, v in params.items() if v is not None and n not in self.shared}

    def members(self) -> list[Model]:
        own = self.own()
        return [with_params(self.family, {n: v[j] for n, v in own.items()}) for j in range(self.k)]

    def kinds(self) -> list[Model]:
        return [self.family]

    def map(self, fn: Callable[..., PyTree], *each: PyTree) -> PyTree:
        one = lambda own, *rest: fn(with_params(self.family, own), *rest)
        return jax.vmap(one, axis_size=self.k)(self.own(), *each)

    @property
    def closed(self) -> bool:
        return super().closed and not self.shared

    @property
    def exchangeable(self) -> bool:
        return True

    @property
    def needs_start(self) -> bool:
        return self.alike or super().needs_start

    @property
    def unplaced(self) -> bool:
        return self.alike or not self.own()

    def statistics(self, rows: Data, shares: Array) -> Stats:
        return self.map(lambda model, share: _summed(model, rows, share), shares)

    def stepped(self, stats: Stats, counts: Array) -> Self:
        return self.gathered(self.map(_step, stats, counts), counts)

    def gathered(self, params: Mapping[str, Array], counts: Array) -> Self:
        """The components with these stacked values. A shared parameter gets their average."""
        pooled = {name: self.pooled(params[name], counts / counts.sum()) for name in self.shared}
        return self.replace(family=with_params(self.family, {**params, **pooled}))

    def pooled(self, values: Array, shares: Array) -> Array:
        return jnp.tensordot(shares, values, 1)

    def owner(self, name: str, index: tuple[int, ...]) -> int | None:
        return index[0] if name in self.own() and index else None

    def element_labels(self) -> Mapping[str, Sequence[str]]:
        return self.family.element_labels()

    def prepare_data(self, data: Data) -> tuple[Self, Data]:
        family, data = self.family.prepare_data(data)
        return self.replace(family=family), data

    def resized(self, k: int) -> Self:
        """k components of the same family, which a fit must place afresh."""
        first = self.members()[0]
        blank = with_params(first, dict.fromkeys(params_of(first)))
        if params_of(blank).keys() == params_of(first).keys():
            return self.replace(family=blank, k=k, alike=False)
        # A field declared without jx.param cannot be unset, so its value stays as a hint.
        hints = {name: jnp.stack([x[0]] * k) for name, x in self.own().items()}
        return self.replace(family=with_params(self.family, hints), k=k, alike=True)

    def permuted(self, order: Array) -> Self:
        return self.replace(
            family=with_params(self.family, {n: v[order] for n, v in self.own().items()})
        )

    def order(self, like: Self | None = None) -> Array:
        """The permutation into standard order, or into the order that is nearest to `like`."""
        if like is not None:
            return _matching(self._distances(like))
        own = self.own()
        keys = [own["loc"]] if "loc" in own else self._means()
        keys = [x.reshape(self.k, -1)[:, :2] for x in (*keys, *own.values())]
        return jnp.lexsort(jnp.concatenate(keys, 1).T[::-1])

    def _means(self) -> list[Array]:
        try:
            return [self.map(lambda model: model.expected_value())]
        except TypeError, KeyError, DataError:  # there is none, or it needs covariates
            return []

    def _distances(self, like: Self) -> Array:
        """Squared distances (like's, ours), in which no parameter's units play a part."""
        ours, theirs, total = self.own(), like.own(), jnp.zeros((self.k, self.k))
        widths = like.widths()
        for field, _ in fields_of(self.family):
            if field.role != "parameter" or field.name not in ours:
                continue
            lower, upper = field.constraint.bounds(ours[field.name].shape)
            a, b = (link(x[field.name], lower, upper).reshape(self.k, -1) for x in (theirs, ours))
            bounded = (np.isfinite(lower) | np.isfinite(upper)).reshape(self.k, -1)
            a, b = (jnp.where(bounded, jnp.clip(x, -700, 700), x) for x in (a, b))
            scale = jnp.where(bounded, 1, jnp.concatenate([a, b]).std(0, keepdims=True))
            if field.name == "loc" and widths is not None and widths.shape == a.shape:
                scale = widths
            gaps = (a[:, None] - b[None]) / jnp.where(scale > 0, scale, 1)[:, None]
            # Covariances have no scale of their own, and the variances speak for the matrix.
            total += jnp.sum(gaps**2 * (bounded | ~bounded.any())[:, None], -1)
        return total

    def widths(self) -> Array | None:
        """Each component's spread about its `loc`, (k, columns), if the family says."""
        if not {"loc", "scale"} <= params_of(self.family).keys():
            return None
        return self.map(lambda model: jnp.ravel(params_of(model)["scale"]))


def row_density(model: Model, row: Row) -> Array:
    """One component's log density at one row."""
    density = model.log_prob(row)
    if jnp.size(density) != 1:
        raise ModelError(
            f"A component's log_prob must return a scalar, but {type(model).__name__} returned "
            f"shape {jnp.shape(density)}. For rows that are vectors use jx.MultivariateNormal(), "
            "or a model that sums over the elements."
        )
    return jnp.reshape(density, ())


def over_rows(fn: Callable[[Row], PyTree], lead: int) -> Callable[[Data], PyTree]:
    """`fn`, mapped over the `lead` first axes."""
    return over_rows(jax.vmap(fn), lead - 1) if lead else fn


def total_over(x: Array, lead: int) -> Array:
    """The sum over the `lead` first axes. XLA vectorises it only if they go one at a time."""
    return x.sum(tuple(range(lead))) if lead < 2 else lax.optimization_barrier(x.sum(0)).sum(0)


def _summed(model: Model, rows: Data, shares: Array, guard: bool = False) -> Stats:
    def total(stat: Array) -> Array:
        weights = shares.reshape(shares.shape + (1,) * (stat.ndim - shares.ndim))
        terms = weights * (jnp.where(weights > 0, stat, 0) if guard else stat)
        return total_over(terms, shares.ndim)

    return jax.tree.map(total, over_rows(model.expected_stats, shares.ndim)(rows))


def _step(model: Model, stats: Stats, count: Array) -> dict[str, Array]:
    old, new = params_of(model), params_of(model.m_step(stats))
    shaped = lambda name: jnp.reshape(new[name], jnp.shape(old[name]))
    return {name: jnp.where(count > 0, shaped(name), old[name]) for name in old}


def _matching(cost: Array) -> Array:
    """A column for each row, at the least total cost; for many rows, the cheapest pairs first."""
    k, cost = len(cost), jnp.nan_to_num(cost, nan=1e30, posinf=1e30)
    if k <= _EXACT_MATCHING:
        orders = np.array(list(itertools.permutations(range(k))))
        return jnp.asarray(orders)[jnp.argmin(cost[np.arange(k), orders].sum(1))]

    def pair(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        cost, order = state
        row, column = jnp.divmod(jnp.argmin(cost), k)
        return cost.at[row].set(jnp.inf).at[:, column].set(jnp.inf), order.at[row].set(column)

    return lax.fori_loop(0, k, pair, (cost, jnp.arange(k)))[1]
