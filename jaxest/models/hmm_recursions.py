"""The forward, backward and Viterbi recursions, on sequences laid end to end.

The fast ones fold the steps into lanes that advance together, on the last axis. Where a lane
begins inside a sequence, the product of the earlier lanes' matrices says how it is entered.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_FEW_STATES = 8  # beyond this, a lane's matrix costs more than the lanes save
_MOST_LANES = 128


class Lanes(NamedTuple):
    """How `size` steps fold into `count` lanes. If `whole`, no sequence spans two lanes."""

    size: int
    count: int
    whole: bool

    @staticmethod
    def of(shape: tuple[int, ...], states: int) -> "Lanes":
        """`shape` is (steps,), or (sequences, steps)."""
        size = math.prod(shape)
        count = min(size // 256, _MOST_LANES) if states <= _FEW_STATES else 1
        sequences = shape[0] if len(shape) == 2 else 1
        return Lanes(size, sequences, True) if count < 8 * sequences else Lanes(size, count, False)

    def fold(self, x: Array, pad: float | None = None) -> Array:
        """(size, ...) as (length, count, ...), padded by default with copies of the last step."""
        length = -(-self.size // self.count)
        extra = (length * self.count - self.size, *x.shape[1:])
        x = jnp.concatenate([x, jnp.broadcast_to(x[-1:] if pad is None else pad, extra)])
        return x.reshape(self.count, length, *x.shape[1:]).swapaxes(0, 1)

    def unfold(self, x: Array) -> Array:
        return x.T.ravel()[: self.size]


class Posterior(NamedTuple):
    """The log-likelihood, the state probabilities (length, k, lanes), and the expected counts."""

    loglik: Array
    states: Array
    moves: Array
    starts: Array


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
    emitted: Array  # each state's density, over the largest
    joint: Array  # P(state, step | the steps before), over that largest density
    evidence: Array  # its sum over the states
    terms: Array
    entry: Array  # P(the state before each lane | the steps before it)
    matrices: Array | None


def _forward(initial: Array, transition: Array, logs: Array, first: Array, whole: bool) -> _Forward:
    top = lax.stop_gradient(jnp.max(logs, 1, keepdims=True))
    emitted = jnp.exp(logs - jnp.maximum(top, jnp.finfo(top.dtype).min))
    matrices = None if whole else _lane_matrices(initial, transition, emitted, first)
    entry = jnp.ones(logs.shape[1:]) if matrices is None else _crossings(matrices.mT, False)

    def advance(joint: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        predicted = _times(transition.T, joint) / jnp.sum(joint, 0, keepdims=True)
        return (_afresh(predicted, initial[:, None], step[1]) * step[0],) * 2

    joint = lax.scan(advance, entry, (emitted, first))[1]
    evidence = jnp.sum(joint, 1, keepdims=True)
    return _Forward(emitted, joint, evidence, (jnp.log(evidence) + top)[:, 0], entry, matrices)


def scaled_terms(
    initial: Array, transition: Array, logs: Array, first: Array, lanes: Lanes
) -> Array:
    """log P(step | the steps before), for each step in order.

    `logs` holds the folded log densities, (length, k, lanes). `first` marks where sequences begin.
    """
    first = lanes.fold(first.astype(float), 1.0)
    return lanes.unfold(_forward(initial, transition, logs, first, lanes.whole).terms)


def scaled_posterior(
    initial: Array, transition: Array, logs: Array, first: Array, lanes: Lanes
) -> Posterior:
    """Baum and Welch's E-step."""
    first = lanes.fold(first.astype(float), 1.0)
    emitted, joint, evidence, terms, entry, matrices = _forward(
        initial, transition, logs, first, lanes.whole
    )
    scale = 1 / evidence

    def retreat(future: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        earlier = _times(transition, future * step[0]) * step[1]
        return _afresh(earlier, jnp.ones((1, 1)), step[2]), future

    future = jnp.ones_like(entry) if matrices is None else _crossings(matrices, True)
    future *= evidence[-1] / jnp.sum(future * joint[-1], 0, keepdims=True)
    future = lax.scan(retreat, future, (emitted, scale, first), reverse=True)[1]
    live = lanes.fold(jnp.ones(lanes.size), 0.0)
    states = joint * future * (scale * live[:, None])
    onward = scale * (1 - first[:, None])
    arrivals = emitted[1:] * future[1:] * (onward[1:] * scale[:-1])
    moves = jnp.einsum("tic,tjc->ij", joint[:-1], arrivals)
    moves += entry @ (emitted[0] * future[0] * onward[0]).T
    starts = jnp.sum(states * first[:, None], (0, 2))
    return Posterior(jnp.sum(terms * live), states, transition * moves, starts)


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


def log_posterior(initial: Array, transition: Array, logs: Array, first: Array) -> Posterior:
    """As `scaled_posterior`, in one lane: the expected counts are the log-likelihood's slopes."""
    total = lambda *args: jnp.sum(log_terms(*args, first))
    loglik, (starts, moves, states) = jax.value_and_grad(total, (0, 1, 2))(
        safe_log(initial), safe_log(transition), logs
    )
    return Posterior(loglik, states[..., None], moves, starts)


def best_path(initial: Array, transition: Array, logs: Array, first: Array) -> Array:
    """Viterbi's most probable sequence of states, from `logs` of shape (size, k)."""
    log_initial, log_transition = safe_log(initial), safe_log(transition)

    def advance(best: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        paths = (best - best.max())[:, None] + jnp.where(step[1], log_initial[None], log_transition)
        return paths.max(0) + step[0], paths.argmax(0)

    best, sources = lax.scan(advance, jnp.zeros(len(initial)), (logs, first))
    back = lambda state, source: (source[state], state)
    return lax.scan(back, best.argmax(), sources, reverse=True)[1]
