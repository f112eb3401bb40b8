"""The forward, backward and Viterbi recursions, on sequences laid end to end.

The fast ones fold the steps into lanes that advance together, on the last axis. Where a lane
begins inside a sequence, the product of the earlier lanes' matrices says how it is entered.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._types import Data, Stats

_FEW_STATES = 8  # beyond this, a lane's matrix costs more than the lanes save
_MOST_LANES = 120
_BLOCK = 4000  # numbers; XLA would split more over threads, which costs more than it saves


class Lanes(NamedTuple):
    """`runs` runs of `size` steps, each padded and folded into `cuts` lanes of `length` steps.

    A run is one sequence, or several laid end to end. The backward pass takes `span` steps of
    every lane at a time, so that its intermediates stay in the cache.
    """

    runs: int
    size: int
    cuts: int
    length: int
    span: int

    @staticmethod
    def of(shape: tuple[int, ...], states: int) -> Lanes:
        """`shape` is (steps,), or (sequences, steps)."""
        runs, size = math.prod(shape[:-1]), shape[-1]
        cuts = min(size // 256, _MOST_LANES // runs) if states <= _FEW_STATES else 1
        cuts = cuts if cuts >= 8 else 1
        runs, size, cuts = (1, runs * size, runs * cuts) if cuts > 1 else (runs, size, 1)
        length = -(-size // cuts)
        blocks = -(-length // max(_BLOCK // (states * runs * cuts), 4))
        span = -(-length // blocks)
        return Lanes(runs, size, cuts, span * blocks, span)

    @staticmethod
    def single(size: int) -> Lanes:
        """One lane with no padding."""
        return Lanes(1, size, 1, size, size)

    def fold(self, x: Array, pad: float | None = None) -> Array:
        """(steps, ...) as (length, lanes, ...), padded by default with copies of a step."""
        x = x.reshape(self.runs, self.size, *x.shape[1:])
        extra = (self.runs, self.length * self.cuts - self.size, *x.shape[2:])
        x = jnp.concatenate([x, jnp.broadcast_to(x[:, -1:] if pad is None else pad, extra)], 1)
        return x.reshape(-1, self.length, *x.shape[2:]).swapaxes(0, 1)

    def unfold(self, x: Array) -> Array:
        return x.T.reshape(self.runs, -1)[:, : self.size].ravel()


class Counts(NamedTuple):
    """The log-likelihood, the expected first states and moves, and what is summed by state."""

    loglik: Array
    starts: Array
    moves: Array
    sums: Stats


def _times(matrix: Array, x: Array) -> Array:
    """`matrix @ x`. For a few states, a sum that fuses beats a library call."""
    return matrix @ x if len(matrix) > _FEW_STATES else jnp.sum(matrix[..., None] * x[None], 1)


def _afresh(onward: Array, fresh: Array, first: Array) -> Array:
    """`fresh` in the lanes where a sequence begins. Products vectorise better than a choice."""
    first = first.reshape((1,) * (onward.ndim - 1) + first.shape)
    return onward * (1 - first) + fresh * first


def _lane_matrices(initial: Array, transition: Array, emitted: Array, first: Array) -> Array:
    """For each lane, P(its steps, its last state | the state before it), up to a factor."""
    k, count = emitted.shape[1:]

    def advance(matrix: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        moves = _afresh(transition[..., None], initial[None, :, None], step[1])
        emitted = step[0] / jnp.sum(matrix, (0, 1))[None]
        return jnp.sum(matrix[:, :, None] * moves[None], 1) * emitted[None], None

    eye = jnp.broadcast_to(jnp.eye(k)[..., None], (k, k, count))
    return jnp.moveaxis(lax.scan(advance, eye, (emitted, first))[0], -1, 0)


def _crossings(matrices: Array, reverse: bool) -> Array:
    """The vector with which each lane is entered, up to a factor."""

    def cross(vector: Array, matrix: Array) -> tuple[Array, Array]:
        moved = jnp.sum(matrix * vector[None], 1)
        return moved / jnp.sum(moved), vector

    k = matrices.shape[-1]
    return lax.scan(cross, jnp.full(k, 1 / k), matrices, reverse=reverse)[1].T


class _Forward(NamedTuple):
    top: Array  # each step's largest log density
    emitted: Array  # each state's density, over the largest
    before: Array  # P(state, step | earlier steps) over the largest density, at the step before
    final: Array  # the same at the last step
    matrices: Array | None


def _forward(initial: Array, transition: Array, logs: Array, first: Array, cut: bool) -> _Forward:
    top = lax.stop_gradient(jnp.max(logs, 0))
    emitted = jnp.exp(logs - jnp.maximum(top, jnp.finfo(top.dtype).min)[None]).swapaxes(0, 1)
    matrices = _lane_matrices(initial, transition, emitted, first) if cut else None
    entry = jnp.ones_like(emitted[0]) if matrices is None else _crossings(matrices.mT, False)

    def advance(joint: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        predicted = _times(transition.T, joint) / jnp.sum(joint, 0, keepdims=True)
        return _afresh(predicted, initial[:, None], step[1]) * step[0], joint

    final, before = lax.scan(advance, entry, (emitted, first), unroll=2)
    return _Forward(top, emitted, before, final, matrices)


def scaled_terms(
    initial: Array, transition: Array, logs: Array, first: Array, lanes: Lanes
) -> Array:
    """log P(step | the steps before), for each step in order.

    `logs` holds the folded log densities, (k, length, lanes). `first` marks where sequences begin.
    """
    first = lanes.fold(first.astype(float), 1.0)
    top, _, before, final, _ = _forward(initial, transition, logs, first, lanes.cuts > 1)
    return lanes.unfold(jnp.log(jnp.concatenate([before[1:], final[None]]).sum(1)) + top)


def scaled_counts(
    initial: Array,
    transition: Array,
    logs: Array,
    first: Array,
    lanes: Lanes,
    rows: Data,
    summed: Callable[[Data, Array], Stats] | None,
) -> Counts:
    """Baum and Welch's E-step.

    `summed(rows, shares)` gets a span of the folded `rows` and the probabilities of their states,
    (k, span, lanes). Without it, `sums` holds those probabilities for every step.
    """
    live, first = lanes.fold(jnp.ones(len(first)), 0.0), lanes.fold(first.astype(float), 1.0)
    top, emitted, before, final, matrices = _forward(
        initial, transition, logs, first, lanes.cuts > 1
    )

    def retreat(future: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        return _times(transition, future * step[0]) + step[1][None], future

    def block(carry: tuple[Array, Array], span: tuple) -> tuple[tuple[Array, Array], Any]:
        (future, last), (emitted, before, first, live, rows) = carry, span
        joint = jnp.concatenate([before, last[None]])
        evidence = joint.sum(1, keepdims=True)
        scale = 1 / evidence
        onward = emitted * (scale[1:] * (1 - first[:, None]))
        future, futures = lax.scan(retreat, future, (onward, first), reverse=True, unroll=2)
        states = joint[1:] * futures * (scale[1:] * live[:, None])
        counts = Counts(
            _log_product(jnp.where(live > 0, evidence[1:, 0], 1)),
            states[0] if lanes.runs > 1 else jnp.sum(states * first[:, None], 0),
            _pairs(joint[:-1], lax.optimization_barrier(onward * futures * scale[:-1])),
            summed(rows, states.swapaxes(0, 1)) if summed else states,
        )
        return (future, joint[0]), counts

    future = jnp.ones_like(final) if matrices is None else _crossings(matrices, True)
    future *= (final.sum(0) / jnp.sum(future * final, 0))[None]
    spans = jax.tree.map(
        lambda x: x.reshape(-1, lanes.span, *x.shape[1:]), (emitted, before, first, live, rows)
    )
    parts = lax.scan(block, (future, final), spans, reverse=True)[1]
    total = jax.tree.map(lambda x: x.sum(0), parts)
    return Counts(
        total.loglik.sum() + jnp.vdot(top, live),
        (parts.starts[0] if lanes.runs > 1 else total.starts).sum(1),
        transition * total.moves.sum(2),
        total.sums if summed else parts.sums.reshape(emitted.shape).swapaxes(0, 1),
    )


def _log_product(x: Array) -> Array:
    """Over the first axis. Each factor exceeds a transition probability, so ten stay in range."""
    return jnp.log(jnp.prod(x, 0)) if len(x) <= 10 else jnp.log(x).sum(0)


def _pairs(a: Array, b: Array) -> Array:
    """The sums over steps of a[i] * b[j], with a last axis that is still to be summed."""
    if a.shape[1] > _FEW_STATES:
        return jnp.einsum("tic,tjc->ij", a, b)[..., None]
    return jnp.sum(a[:, :, None] * b[:, None], 0)


def safe_log(p: Array) -> Array:
    """The logarithm, with a finite derivative at an exact zero."""
    return jnp.where(p > 0, jnp.log(jnp.where(p > 0, p, 1)), -np.inf)


def log_sum(logs: Array) -> Array:
    """logsumexp over the first axis, with finite derivatives where every term is impossible."""
    top = lax.stop_gradient(jnp.max(logs, 0))
    top = jnp.where(jnp.isfinite(top), top, 0)
    return top + safe_log(jnp.sum(jnp.exp(logs - top[None]), 0))


def log_terms(log_initial: Array, log_transition: Array, logs: Array, first: Array) -> Array:
    """As `scaled_terms`, from `logs` of shape (size, k). It is slower, but safe with zeros."""

    def advance(filtered: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        predicted = log_sum(filtered[:, None] + log_transition)
        joint = jnp.where(step[1], log_initial, predicted) + step[0]
        term = log_sum(joint)
        return joint - jnp.maximum(term, jnp.finfo(term.dtype).min), term

    return lax.scan(advance, jnp.zeros(len(log_initial)), (logs, first))[1]


def log_counts(initial: Array, transition: Array, logs: Array, first: Array) -> Counts:
    """As `scaled_counts`, in one lane: the expected counts are the log-likelihood's slopes."""
    total = lambda initial, transition, logs: log_terms(initial, transition, logs, first).sum()
    loglik, (starts, moves, states) = jax.value_and_grad(total, (0, 1, 2))(
        safe_log(initial), safe_log(transition), logs
    )
    return Counts(loglik, starts, moves, states.T[..., None])


def best_path(initial: Array, transition: Array, logs: Array, first: Array) -> Array:
    """Viterbi's most probable sequence of states, from `logs` of shape (size, k)."""
    log_initial, log_transition = safe_log(initial), safe_log(transition)

    def advance(best: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        paths = (best - best.max())[:, None] + jnp.where(step[1], log_initial[None], log_transition)
        return paths.max(0) + step[0], paths.argmax(0)

    best, sources = lax.scan(advance, jnp.zeros(len(initial)), (logs, first))
    back = lambda state, source: (source[state], state)
    return lax.scan(back, best.argmax(), sources, reverse=True)[1]
