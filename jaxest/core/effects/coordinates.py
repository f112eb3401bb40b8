"""The unconstrained coordinates in which effects are integrated, and their density there.

An effect that is a function of standard normals is integrated in those, so that a variance of zero
or a correlation of one is an ordinary point of the integrand.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.constraints import Constraint
from jaxest.core.effects.fields import Found, effects_of, with_effects
from jaxest.core.errors import ModelError
from jaxest.core.model import Model, has_shortcut
from jaxest.core.slot import Slot


class Block(NamedTuple):
    """What tracing shows of one effect: its columns, and how many coordinates a value has."""

    name: str
    by: tuple[str, ...]
    over: str | None
    serial: bool
    standard: bool  # whether the coordinates are standard normal
    size: int
    shape: tuple[int, ...]
    terms: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of its labels: those of its groups, and that of its steps."""
        return (*self.by, self.over) if self.over else self.by


def label_names(blocks: Sequence[Block]) -> list[str]:
    """The columns of labels that any of these effects reads."""
    return list(dict.fromkeys(name for block in blocks for name in block.columns))


def distribution(found: Found, previous: Array | None = None) -> Any:
    """The effect's distribution; for a process, that of its first state or of the next."""
    effect, owner = found.effect, found.owner
    if previous is None:
        family = (effect.first or effect.follows)(owner)
    else:
        family = effect.follows(owner, previous)
    if not (isinstance(family, Model) and family.defines("log_prob")):
        raise ModelError(
            f"The effect {found.field} must follow a model with a log_prob, such as "
            f"jx.Normal(0, m.sd), and not a {type(family).__name__}."
        )
    if family.discrete:
        raise ModelError(
            f"The effect {found.field} follows {type(family).__name__}, which is discrete. Effects "
            "are continuous; for latent classes, use jx.Mixture or jx.HMM."
        )
    return family


def _is_standard(found: Found) -> bool:
    return not found.effect.first and has_shortcut(distribution(found), "from_normal")


def range_of(found: Found) -> Constraint:
    """The values that the effect may take."""
    return found.effect.constraint or distribution(found).support_constraint()


def blocks_of(model: Model) -> tuple[Block, ...]:
    """The model's effects. Its parameters must have values, which may be traced."""
    blocks: list[Block] = []
    for name in effects_of(model):
        found = effects_of(model)[name]
        effect, standard = found.effect, _is_standard(found)
        size = (
            math.prod(effect.shape) if standard else range_of(found).independent(effect.shape).sum()
        )
        serial, shape = effect.first is not None, effect.shape
        blocks.append(
            Block(name, effect.by, effect.over, serial, standard, int(size), shape, effect.terms)
        )
        model = with_effects(model, {name: value_at(found, blocks[-1], jnp.zeros(size))})
    return tuple(blocks)


def value_at(found: Found, block: Block, free: Array) -> Array:
    """The effect's value at its coordinates."""
    if not block.standard:
        return range_of(found).constrain(free, block.shape)
    try:
        value = distribution(found).from_normal(free.reshape(block.shape))
    except ModelError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise _misshapen(block, "another") from error
    if jnp.shape(value) != block.shape:
        raise _misshapen(block, str(jnp.shape(value)))
    return value


def _misshapen(block: Block, shape: str) -> ModelError:
    return ModelError(
        f"The effect {block.name} is declared with shape {block.shape}, but its distribution has "
        f"{shape}. Declare the shape of one value with shape=."
    )


def at_coordinates(model: Any, blocks: Sequence[Block], free: Array) -> Any:
    """The model with each effect at its part of `free`. One may follow those before it."""
    start = 0
    for block in blocks:
        own = free[start : (start := start + block.size)]
        model = with_effects(
            model, {block.name: value_at(effects_of(model)[block.name], block, own)}
        )
    return model


def log_prior(model: Model, block: Block, free: Array) -> Array:
    """The log density of one value's coordinates. Those of a previous state come before them."""
    found, (earlier, own) = effects_of(model)[block.name], jnp.split(free, [-block.size])
    value, previous = value_at(found, block, own), None
    if earlier.size:
        previous = value_at(found, block, earlier)
    density = distribution(found, previous).log_prob(value)
    if jnp.size(density) > value.size:
        raise _misshapen(block, str(jnp.shape(density)))
    return jnp.sum(density) + Slot(block.name, block.shape, range_of(found)).log_jacobian(
        own, value
    )


def centre(model: Model, block: Block) -> Array:
    """The coordinates of a typical value of the effect."""
    zero = jnp.zeros(block.size)
    if block.standard:
        return zero
    found = effects_of(model)[block.name]
    family = distribution(found)
    if not (family.defines("typical") or family.defines("expected_value")):
        return zero
    free = range_of(found).unconstrain(
        jnp.broadcast_to(family.typical(), block.shape).astype(float)
    )
    return jnp.where(jnp.isfinite(free), free, 0)


def centred(model: Any, blocks: Sequence[Block]) -> Any:
    """The model with each effect at a typical value, which pools the groups."""
    if not blocks:
        return model
    return at_coordinates(model, blocks, jnp.concatenate([centre(model, x) for x in blocks]))


def draw_value(key: Array, family: Model, shape: tuple[int, ...]) -> Array:
    """One value from the family. Elements that it has no parameters for are independent."""
    if has_shortcut(family, "from_normal"):
        return family.from_normal(jax.random.normal(key, shape))
    own = jax.eval_shape(family.sample, key).shape
    lead = shape[: len(shape) - len(own)]
    draws = lax.map(family.sample, jax.random.split(key, int(np.prod(lead))))
    return draws.reshape(shape).astype(float)
