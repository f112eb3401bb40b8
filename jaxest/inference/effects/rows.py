"""Rows to predict at, each with what is known of its random effects."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import ndtri
from scipy.stats import qmc

from jaxest.core.data.frames import as_table, collected, values_of
from jaxest.core.effects.coordinates import (
    Block,
    at_coordinates,
    blocks_of,
    centre,
    distribution,
    draw_value,
    log_prior,
)
from jaxest.core.effects.fields import effects_of, with_effects
from jaxest.core.effects.intake import label_columns, levels_in
from jaxest.core.effects.labels import columns_of, with_numeric_labels
from jaxest.core.effects.rules import rule
from jaxest.core.errors import DataError, ModelError
from jaxest.core.layout import params_of
from jaxest.estimate.fit import Fit
from jaxest.inference.effects.conditional import conditional, own_labels

_NODES, _HEAVY_NODES = {1: 61, 2: 25, 3: 13}, {1: 161, 2: 41, 3: 17}
_SOBOL_POINTS = 4096  # where there are more dimensions than that
_NODES_AT_ONCE = 64
_NEGLIGIBLE = 1e-30  # of a node's weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Known:
    """A row's effects, in their coordinates.

    Attributes:
        mode, slopes: They are about `mode + slopes @ parameters`.
        root: A root of their covariance, where a prediction is of their realised values.
        spread: A root of the covariance to integrate over.
        new: Marks those of a group that the fit has not seen.
        integrated: The coordinates that any row integrates over.
    """

    mode: Any
    slopes: Any
    root: Any
    spread: Any
    new: Any
    integrated: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def moved(self, step: Array) -> Known:
        """With the mode moved by so many of its errors."""
        return dataclasses.replace(self, mode=self.mode + self.root @ step)


def known_at(fit: Fit, data: Any, count: int, marginal: bool) -> Known | None:
    """For `count` rows of `data`, or else the fit's own. None where the prior says it all."""
    blocks = fit.problems.groups[0].form.effects
    if not blocks or (marginal and not any(block.serial for block in blocks)):
        return None
    if fit.batched:
        raise DataError(
            "Each fit of a batch has its own effects. Pick one, as in fits[0], or pass "
            "marginal=True to integrate them out."
        )
    (own, rows, length), names = own_labels(fit), columns_of(fit.model)
    ordered = [block.name for block in blocks if block.serial and not block.over]
    if ordered and data is not None:
        raise DataError(
            f"The steps of {ordered[0]} are the fit's own rows, so other rows have no place among "
            "them. Leave the data out, or declare the column of steps with over=."
        )
    given = own if data is None else _new_labels(data, own, count, names[0] * marginal)
    joined = {name: _joined(name, own[name], given[name], name in names[0]) for name in own}
    columns = label_columns(blocks, with_numeric_labels(fit.model, joined))
    for name in names[0]:  # a row with no label is of a new group
        lacking = np.isnan(columns[name]) & (np.arange(length + count) >= length)
        columns[name] = np.where(lacking, np.nanmax(columns[name]) + 1, columns[name])
    asked = np.concatenate([rows, length + np.arange(count)])
    levels = levels_in(
        blocks, columns, asked, length + count, apart=length * marginal, period=length
    )
    mode, slopes, cov = conditional(fit, levels, rows)

    new, unobserved = [], []
    for block, (codes, _, _, begins) in zip(blocks, levels, strict=True):
        observed, chain = np.isin(np.arange(len(begins)), codes[: len(rows)]), np.cumsum(begins)
        seen = np.isin(chain, chain[observed])
        if (begins & seen & ~observed)[codes].any() and data is not None:
            raise DataError(f"Some rows lie before the first step of {block.name} that was fitted.")
        new += [~seen[codes[len(rows) :]]] * block.size
        unobserved += [~observed[codes[len(rows) :]]] * block.size
    unseen, integrated = np.transpose(new), np.transpose(unobserved)
    mode = mode - slopes @ fit.solution.values
    axes = tuple(np.flatnonzero(integrated.any(0)).tolist())
    return Known(mode, slopes, _root(cov, ~unseen), _root(cov, integrated), unseen, axes)


def _new_labels(data: Any, own: Mapping[str, Any], count: int, optional: Sequence[str]) -> dict:
    table = as_table(collected(data))
    for name in own:
        if name not in table and name not in optional:
            raise DataError(
                f"The rows lack the column {name!r}, so their effects are not known. Add it, or "
                "pass marginal=True to integrate the effects out."
            )
    column = lambda name: values_of(table[name]) if name in table else np.array(None)
    return {name: np.broadcast_to(column(name), count) for name in own}


def _joined(name: str, old: np.ndarray, new: np.ndarray, is_group: bool) -> np.ndarray:
    is_text = lambda x: {
        isinstance(y, str) for y in x.tolist() if y is not None and str(y) not in ("nan", "<NA>")
    }
    if is_group and len(is_text(old) | is_text(new)) > len(is_text(old)):
        raise DataError(
            f"The labels in {name!r} are text in one table and numbers in the other, so no group "
            "would be known. Give them the type that they had in the fit."
        )
    alike = old.dtype.kind == new.dtype.kind or {old.dtype.kind, new.dtype.kind} <= set("iuf")
    return np.concatenate([old, new], dtype=None if alike else object)


def _root(cov: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The symmetric root of the covariance of the `kept` coordinates, and zero for the rest."""
    sizes, axes = np.linalg.eigh(cov * kept[:, None] * kept[..., None])
    return axes * np.sqrt(np.maximum(sizes, 0))[:, None] @ axes.mT * kept[..., None]


@functools.cache
def _points(dimensions: int, heavy: bool) -> tuple[np.ndarray, np.ndarray]:
    """Points, and log weights with which a density on them sums to its integral."""
    if dimensions in _NODES:
        points, weights = rule((_HEAVY_NODES if heavy else _NODES)[dimensions], heavy, dimensions)
        return points, weights[:, -1]
    points = ndtri(qmc.Sobol(dimensions, rng=0).random(_SOBOL_POINTS))
    return points, np.sum(points**2, 1) / 2


def _from_prior(model: Any, blocks: Sequence[Block]) -> Known:
    """What is known of a row whose groups are all new."""
    if serial := [block.name for block in blocks if block.serial]:
        raise ModelError(f"This needs the step of the process {serial[0]}. Use jx.predict.")
    centres = [lax.stop_gradient(centre(model, block)) for block in blocks]
    widths = [
        jnp.ones(x.size) if x.standard
        else jnp.abs(jax.hessian(functools.partial(log_prior, model, x))(at).diagonal()) ** -0.5
        for x, at in zip(blocks, centres, strict=True)
    ]  # fmt: skip
    spread = jnp.diag(lax.stop_gradient(jnp.nan_to_num(jnp.concatenate(widths), posinf=1)))
    size = len(spread)
    return Known(
        jnp.concatenate(centres), None, 0 * spread, spread, np.ones(size, bool), tuple(range(size))
    )


def _mode(model: Any, known: Known) -> Array:
    if known.slopes is None:
        return known.mode
    return known.mode + known.slopes @ jnp.concatenate(
        list(map(jnp.ravel, params_of(model).values()))
    )


def _parts(blocks: Sequence[Block]) -> list[slice]:
    ends = np.cumsum([block.size for block in blocks]).tolist()
    return [slice(end - block.size, end) for block, end in zip(blocks, ends, strict=True)]


def averaged(fn: Callable[[Any], Array], model: Any, known: Known | None) -> Array:
    """`fn(model)` at the effects that are known, and on average over the others."""
    if not (blocks := blocks_of(model)):
        return fn(model)
    known = known or _from_prior(model, blocks)
    mode, axes = _mode(model, known), np.array(known.integrated, int)
    if not len(axes):
        return fn(at_coordinates(model, blocks, mode))
    reweighted = [
        (x, own)
        for x, own in zip(blocks, _parts(blocks), strict=True)
        if not (x.standard or x.serial)
    ]

    def term(node: tuple[Array, ...]) -> tuple[Array, Array]:
        z = jnp.zeros(len(mode)).at[axes].set(node[0])
        free, weight = mode + known.spread @ z, node[1] - z @ z / 2
        for block, own in reweighted:  # from the normal approximation to the effect's own density
            exact = log_prior(model, block, free[own]) + z[own] @ z[own] / 2
            weight += jnp.where(known.new[own][0], jnp.nan_to_num(exact, nan=-jnp.inf), 0)
        return free, weight

    nodes = tuple(map(jnp.asarray, _points(len(axes), bool(reweighted))))
    # Far nodes may overflow, so they are moved in before anything is differentiated.
    counts = jax.nn.softmax(lax.stop_gradient(jax.vmap(term)(nodes)[1])) > _NEGLIGIBLE
    points, weights = jax.vmap(term)((jnp.where(counts[:, None], nodes[0], 0), nodes[1]))
    at = lambda free: fn(at_coordinates(model, blocks, free))
    values = lax.map(at, points, batch_size=_NODES_AT_ONCE)
    return jnp.tensordot(jax.nn.softmax(jnp.where(counts, weights, -jnp.inf)), values, 1)


def with_drawn_effects(model: Any, known: Known | None, key: Array) -> Any:
    """The model with one draw of a row's effects. Without `known`, of a new group."""
    if known is None:
        for number, name in enumerate(effects_of(model)):
            found, each = effects_of(model)[name], jax.random.fold_in(key, number)
            value = draw_value(each, distribution(found), found.effect.shape)
            model = with_effects(model, {name: value})
        return model
    blocks, keys = blocks_of(model), jax.random.split(key, 1 + len(known.mode))
    z = jax.random.normal(keys[0], known.mode.shape)
    free = _mode(model, known) + jnp.where(known.new, known.spread @ z, known.root @ z)
    drawn = at_coordinates(model, blocks, free)
    for block, own in zip(blocks, _parts(blocks), strict=True):
        if not (block.standard or block.serial):
            found = effects_of(drawn)[block.name]
            fresh = draw_value(keys[1 + own.start], distribution(found), block.shape)
            value = jnp.where(known.new[own][0], fresh, getattr(found.owner, found.field))
            drawn = with_effects(drawn, {block.name: value})
    return drawn
