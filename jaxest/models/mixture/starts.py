"""Starts for any components: split the rows at random, and fit one component to each part.

The split is made on standardised columns or scores, so the data's units play no part.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxest._types import Data, Key
from jaxest.core.model import Model
from jaxest.extend import (
    cholesky_pair,
    fields_of,
    gradient,
    is_interior,
    params_of,
    rough_maximum,
    take,
    unconstrained,
    with_params,
)
from jaxest.models.mixture.components import Components, Stack, row_density

_MOST_ROWS = 2048
_CLUSTER_ROWS = 512
_MOST_SCORES = 40
_CANDIDATES = 4
_LLOYD_STEPS = 8
_BLENDS = np.array([0.0, 0.1])  # the share of other rows in a cluster's first and second try


def started(components: Components, rows: Data, key: Key) -> tuple[Components, Array]:
    """The components with every parameter set, and the share of the rows that each was given."""
    rows = _thinned(rows)
    size, k = _length(rows), components.k
    stack = components if isinstance(components, Stack) else None
    kinds = components.members()[: 1 if stack else k]
    unset = lambda model: with_params(model, dict.fromkeys(params_of(model)))
    blanks = [
        unset(kind) if stack and stack.alike and kind.defines("start") else kind for kind in kinds
    ]
    possible = [jnp.ones(size) if stack else _possible(kind, rows, key) for kind in kinds]
    pooled = [
        with_params(kind, _fitted(blank, kind, rows, weights, key)[0])
        for blank, kind, weights in zip(blanks, kinds, possible, strict=True)
    ]
    labels = _split(_features(pooled, rows), k, key) if k > 1 else jnp.zeros(size, int)
    if stack and not stack.alike and (own := stack.own()):
        # Values that tell the components apart decide which rows go to which.
        likely = lambda own: jax.vmap(lambda row: row_density(with_params(pooled[0], own), row))(
            rows
        )
        differ = jnp.stack([(x != x[:1]).any() for x in own.values()]).any()
        labels = jnp.where(differ, jax.vmap(likely)(own).argmax(0), labels)
    members = (labels[None] == np.arange(k)[:, None]).astype(float)
    shares = (members.sum(1) + 1) / (size + k)

    def on_cluster(
        blank: Model, pooled: Model, member: Array, possible: ArrayLike = 1
    ) -> dict[str, Array]:
        weights = lambda blend: possible * (member + blend * jnp.maximum(member.mean(), 1 / size))
        tries, valid = jax.vmap(lambda b: _fitted(blank, pooled, rows, weights(b), key))(_BLENDS)
        best = take(tries, jnp.argmax(valid))
        return jax.tree.map(lambda a, b: jnp.where(valid.any(), a, b), best, params_of(pooled))

    if not stack:
        found = map(on_cluster, blanks, pooled, members, possible, strict=True)
        return components.replace(
            components=tuple(map(with_params, kinds, found, strict=True))
        ), shares
    if stack.alike:
        params = jax.vmap(lambda member: on_cluster(blanks[0], pooled[0], member))(members)
    else:
        params = stack.map(lambda model, member: on_cluster(model, pooled[0], member), members)
    return stack.gathered(params, shares), shares


def completed(model: Model, rows: Data, key: Key) -> Model:
    """The model after its own `start`, with what is still unset at the centre of its range."""
    model = model.start(rows, key)
    centres = {
        field.name: field.constraint.constrain(
            jnp.zeros(field.constraint.independent(field.shape).sum()), field.shape
        )
        for field, leaf in fields_of(model)
        if field.role == "parameter" and leaf is None
    }
    return with_params(model, centres)


def _possible(model: Model, rows: Data, key: Key) -> Array:
    """One for each row in the model's support. Other components account for the rest."""
    model = completed(model, rows, key)
    return jax.vmap(lambda row: jnp.all(model.in_support(row)))(rows).astype(float)


def _length(rows: Data) -> int:
    return len(jax.tree.leaves(rows)[0])


def _thinned(rows: Data) -> Data:
    size = _length(rows)
    if size <= _MOST_ROWS:
        return rows
    offsets = (np.arange(_MOST_ROWS) * 0.6180339887) % 1  # clear of any pattern in the order
    index = ((np.arange(_MOST_ROWS) + offsets) * size / _MOST_ROWS).astype(int)
    return take(rows, index)


def _fitted(
    blank: Model, hint: Model, rows: Data, weights: Array, key: Key
) -> tuple[dict[str, Array], Array]:
    """One component's parameters for the weighted rows, and whether they are usable."""
    if not params_of(hint):
        return {}, jnp.array(True)
    reached, count = jnp.cumsum(weights), min(len(weights), _CLUSTER_ROWS)
    targets = (np.arange(count) + 0.5) / count * reached[-1]
    index = jnp.minimum(jnp.searchsorted(reached, targets, "right"), len(weights) - 1)
    rows, found = take(rows, index), reached[-1] > 0
    if blank.defines("start"):
        model = completed(blank, rows, key)
        gaps = {n: x for n, x in params_of(hint).items() if n not in params_of(model)}
        model = with_params(hint, gaps | params_of(model))
    else:
        loglik = lambda model: jnp.sum(jax.vmap(lambda row: row_density(model, row))(rows))
        model, peak = rough_maximum(loglik, completed(hint, rows, key))
        found &= peak
    params = {name: jnp.asarray(x, float) for name, x in params_of(model).items()}
    return params, found & is_interior(model)


def _standardised(x: Array) -> Array:
    """Columns of mean zero and variance one, with zero for what is missing or infinite."""
    seen = jnp.isfinite(x)
    count = jnp.maximum(seen.sum(0, keepdims=True), 1)
    gaps = jnp.where(seen, x - jnp.where(seen, x, 0).sum(0, keepdims=True) / count, 0)
    spread = jnp.sqrt(jnp.sum(gaps**2, 0, keepdims=True) / count)
    return gaps / jnp.where(spread > 0, spread, 1)


def _scores(model: Model, rows: Data) -> Array:
    """How each row pulls on each parameter; with very many parameters, how well it fits."""
    free, at = unconstrained(model)
    density = lambda u, row: row_density(at(u), row)
    if not 0 < len(free) <= _MOST_SCORES:
        return jax.vmap(density, (None, 0))(free, rows)[:, None]
    return jax.vmap(lambda row: gradient(lambda u: density(u, row), free))(rows)


def _features(pooled: list[Model], rows: Data) -> list[tuple[Array, bool]]:
    """The ways to see the rows, each with whether to cluster it well or to cut it at random."""
    scores = _standardised(jnp.concatenate([_scores(model, rows) for model in pooled], 1))
    if not isinstance(rows, jax.Array):  # the model may not read every column of a table
        return [(scores, True), (scores, False)]
    plain = _standardised(rows.reshape(len(rows), -1).astype(float))
    correlations = plain.T @ plain / len(plain) + 1e-8 * np.eye(plain.shape[1])
    white = plain @ cholesky_pair(correlations)[1]
    return [(plain, True), (plain, True), (white, True), (plain, False), (scores, False)]


def _split(views: list[tuple[Array, bool]], k: int, key: Key) -> Array:
    """A label for each row: by greedy k-means++ and Lloyd's steps, or by the nearest of k rows."""
    width = max(x.shape[1] for x, _ in views)
    draws = jax.random.uniform(key, (1 + width + k * _CANDIDATES,))
    choice = (draws[0] * len(views)).astype(int)
    padded = [jnp.pad(x.T, ((0, width - x.shape[1]), (0, 0))) for x, _ in views]
    x, careful = (
        lax.select_n(choice.astype(np.int32), *padded),
        jnp.array([c for _, c in views])[choice],
    )
    # Scores do not say which parameters separate the components, so each start stresses others.
    stress = careful & (len(views) > 2)
    x *= jnp.where(stress, 1, draws[1 : 1 + width] ** 2)[:, None]
    draws = draws[1 + width :].reshape(k, _CANDIDATES)
    distances = lambda centres: jnp.sum((centres[..., None] - x[None]) ** 2, 1)

    def seed(nearest: Array, draw: Array) -> tuple[Array, Array]:
        first = jnp.isinf(nearest[0])
        reached = jnp.cumsum(jnp.where(careful & ~first, nearest, nearest > 0))
        candidates = x.T[jnp.sum(reached[None] <= draw[:, None] * reached[-1], 1)]
        left = jnp.minimum(nearest[None], distances(candidates))
        best = jnp.where(careful & ~first, jnp.argmin(left.sum(1)), 0)
        return left[best], candidates[best]

    def lloyd(_: Array, centres: Array) -> Array:
        members = (distances(centres).argmin(0)[None] == np.arange(k)[:, None]).astype(float)
        counts = members.sum(1, keepdims=True)
        return jnp.where(counts > 0, members @ x.T / counts, centres)

    centres = lax.scan(seed, jnp.full(x.shape[1], jnp.inf), draws)[1]
    centres = jnp.where(careful, lax.fori_loop(0, _LLOYD_STEPS, lloyd, centres), centres)
    return distances(centres).argmin(0)
