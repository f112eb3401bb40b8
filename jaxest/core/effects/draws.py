"""Draw new effects for the rows of a design, whose labels may be traced."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.effects.coordinates import distribution, draw_value
from jaxest.core.effects.fields import Found, effects_of, with_effects
from jaxest.core.errors import DataError
from jaxest.core.model import Model

Chains = dict[str, tuple[Any, Any]]  # for each process, the chain and the step of each row


def draw_effects(
    model: Model, key: Array, design: Any, rows: int, chains: Chains | None = None
) -> dict[str, Array]:
    """The value at each row of each effect that has none.

    `chains` are those of a fit's own rows, of which the labels alone do not tell which count.
    """
    values: dict[str, Array] = {}
    for number, (name, found) in enumerate(effects_of(model).items()):
        if getattr(found.owner, found.field) is not None:
            continue
        effect, own = found.effect, jax.random.fold_in(key, number)
        if chains and name in chains:
            values[name] = _chains(found, own, *chains[name])
            continue
        column = lambda label, name=name: _column(design, label, name, rows)
        groups = _ranks(list(map(column, effect.by)), rows)
        if effect.first:
            steps = _steps(column(effect.over)) if effect.over else None
            values[name] = _chains(found, own, groups, steps)
            continue

        def one(group: Array, earlier: Any, name: str = name, own: Array = own) -> Array:
            found = effects_of(with_effects(model, earlier))[name]
            return draw_value(
                jax.random.fold_in(own, group), distribution(found), found.effect.shape
            )

        values[name] = jax.vmap(one)(groups, dict(values))
    return values


def _column(design: Any, label: str, name: str, rows: int) -> Array:
    if not isinstance(design, Mapping) or design.get(label) is None:
        raise DataError(f"To draw the effect {name}, design= needs the column {label!r}.")
    return jnp.broadcast_to(design[label], (rows,))


def _ranks(columns: list[Array], rows: int) -> Array:
    """A whole number for each distinct combination of labels."""
    if not columns:
        return jnp.zeros(rows, int)
    order = jnp.lexsort(columns[::-1])
    changes = jnp.stack([x[order] != jnp.roll(x[order], 1) for x in columns]).any(0)
    return jnp.zeros(rows, int).at[order].set(jnp.cumsum(changes.at[0].set(False)))


def _steps(values: Array) -> Array:
    """Whole numbers count steps, and other values are evenly spaced."""
    values = values.astype(float)
    spacing = jnp.max(jnp.diff(jnp.sort(values)), initial=0)
    unit = jnp.where((values % 1 == 0).all() | (spacing == 0), 1, spacing)
    return jnp.round((values - values.min()) / unit).astype(int)


def _chains(found: Found, key: Array, groups: Array, steps: Array | None) -> Array:
    shape, rows = found.effect.shape, jnp.arange(len(groups))
    order = jnp.lexsort([rows if steps is None else steps, groups])
    begins = jnp.diff(groups[order], prepend=-1) != 0
    gaps = jnp.ones_like(rows) if steps is None else jnp.diff(steps[order], prepend=0)

    def to_row(state: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        own, first, gap = row
        advance = lambda k, x: draw_value(jax.random.fold_in(own, k), distribution(found, x), shape)
        state = lax.fori_loop(0, jnp.where(first, 0, gap), advance, state)
        state = jnp.where(first, draw_value(own, distribution(found), shape), state)
        return state, state

    states = lax.scan(to_row, jnp.zeros(shape), (jax.random.split(key, len(rows)), begins, gaps))[1]
    return states[jnp.argsort(order)]
