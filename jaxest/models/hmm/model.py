"""Hidden Markov models with any emissions."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._types import Data, Key, Numeric, Row, Seed, Stats, Values
from jaxest.core.constraints import simplex
from jaxest.core.errors import DataError, ModelError
from jaxest.core.model import Model, param
from jaxest.extend import (
    apply,
    as_arrays,
    as_key,
    as_table,
    collected,
    is_frame,
    is_tracer,
    namespace,
    take,
)
from jaxest.models.families.base import Multivariate
from jaxest.models.hmm import recursions
from jaxest.models.hmm.recursions import Lanes, safe_log
from jaxest.models.hmm.sequences import Sequences, beginnings, joined, lists_sequences
from jaxest.models.mixture import collapse as mixture_collapse
from jaxest.models.mixture.arguments import as_components
from jaxest.models.mixture.base import Labelled
from jaxest.models.mixture.components import Components, total_over
from jaxest.models.mixture.starts import completed, started


class _Steps(NamedTuple):
    """Every step in one flat table, and the shape that they came in."""

    rows: Data
    first: Array
    seen: Array | None  # None if no step can be missing
    shape: tuple[int, ...]


class HMM(Labelled):
    """A Markov chain of hidden states, each of which emits rows from its own component.

    The data are one sequence with its steps on the first axis, a list of sequences of any
    lengths, or an array with an extra first axis of sequences.

    Args:
        emission: One model, whose parameters gain a first axis of length `k`; or a list of models.
        k: The number of states, unless another argument shows it.
        transition: Row i holds the probabilities of the next state, given state i.
        initial: The distribution of a sequence's first state. It is estimated, unless it is
            "stationary" or "uniform".
        covariance: For normal emissions, "full", "tied", "diagonal" or "spherical".
        shared: Names of parameters that the states have in common.
        sequence: The column of a table that says which sequence each row belongs to.
        gaps: Whether a step with NaN is one that was not observed, and not an error.

    Raises:
        ModelError: If an emission has no `log_prob`, the number of states is unclear, or
            `transition` is not of shape (k, k).
    """

    transition: Array = param(simplex)
    initial: Numeric = param(simplex)
    sequence: str | None = None
    gaps: bool = False
    has_zeros: bool = False

    def __init__(
        self,
        emission: Model | Sequence[Model],
        k: int | None = None,
        *,
        transition: Numeric = None,
        initial: Numeric = None,
        covariance: str = "full",
        shared: str | Sequence[str] = (),
        sequence: str | None = None,
        gaps: bool = False,
    ) -> None:
        if isinstance(initial, str) and initial not in ("stationary", "uniform"):
            raise ModelError(
                f"initial takes probabilities, 'stationary' or 'uniform', not {initial!r}."
            )
        self.parts = as_components(
            emission, k, covariance, shared, transition=transition, initial=initial
        )
        if transition is not None and np.shape(transition) != (self.k, self.k):
            raise ModelError(f"transition must be a square matrix, not {np.shape(transition)}.")
        if initial is None and transition is not None and not self.parts.needs_start:
            initial = np.full(self.k, 1 / self.k)
        self.transition, self.initial = transition, initial
        self.sequence, self.gaps = sequence, gaps
        given = [x for x in jax.tree.leaves((transition, initial)) if not isinstance(x, str)]
        self.has_zeros = any(not is_tracer(x) and not np.all(x) for x in given)

    @property
    def accepts_missing(self) -> bool:  # type: ignore[override]
        return self.gaps or all(kind.accepts_missing for kind in self.parts.kinds())

    def _is(self, rule: str) -> bool:
        return isinstance(self.initial, str) and self.initial == rule

    def defines(self, method: str) -> bool:
        closed = self.parts.closed and not self._is("stationary")
        answers = {
            "m_step": closed,
            "expected_log_likelihood": not closed,
            "canonical": self.parts.exchangeable,
        }
        if method in ("in_support", "sample_data"):
            return self.parts.all_define(method.removesuffix("_data"))
        return answers[method] if method in answers else super().defines(method)

    def with_k(self, k: int) -> Self:
        """The same kind of model with `k` states, and its parameters unset.

        Raises:
            ModelError: If the emissions are of different families.
        """
        initial = self.initial if isinstance(self.initial, str) else None
        parts = self._resized_parts(k)
        return self.replace(parts=parts, transition=None, initial=initial, has_zeros=False)

    def stationary(self) -> Array:
        """The distribution of the state in the long run: (k,)."""
        # Eliminating one state at a time (Grassmann, Taksar and Heyman) never subtracts.
        matrix, columns = jnp.asarray(self.transition), []
        for n in range(self.k - 1, 0, -1):
            columns.append(matrix[:n, n] / jnp.sum(matrix[n, :n]))
            matrix = matrix[:n, :n] + jnp.outer(columns[-1], matrix[n, :n])
        odds = jnp.ones(1)
        for column in reversed(columns):
            odds = jnp.append(odds, jnp.sum(odds * column))
        return odds / odds.sum()

    def _initial(self) -> Array:
        if self._is("uniform"):
            return jnp.full(self.k, 1 / self.k)
        return self.stationary() if self._is("stationary") else jnp.asarray(self.initial)

    @property
    def _emits_vectors(self) -> bool:
        return isinstance(self.parts.kinds()[0], Multivariate)

    def prepare_data(self, data: Data) -> tuple[Self, Data]:
        first, parts, data = None, self.parts, collected(data)
        if lists_sequences(data, self._emits_vectors):
            data = list(data)
            for k, sequence in enumerate(data):
                parts, data[k] = self._unframed(parts, sequence)
            data = joined(data)
        if isinstance(data, Sequences):
            data, first = data
        elif self.sequence is not None:
            data, first = beginnings(data, self.sequence)
            parts, data = self._unframed(parts, data, True)
        parts, data = self._unframed(parts, data)
        parts, data = parts.prepare_data(data)
        return self.replace(parts=parts), data if first is None else Sequences(data, first)

    def _unframed(
        self, parts: Components, data: Data, table: bool = False
    ) -> tuple[Components, Data]:
        """A frame as a matrix if its rows are vectors. Its columns are never sequences."""
        if not (table or is_frame(data)):
            return parts, data
        if not self._emits_vectors:
            return parts, as_table(data)
        parts, data = parts.prepare_data(as_table(data))
        if not isinstance(data, Mapping):
            return parts, data
        columns = list(map(as_arrays, data.values()))  # one column, or traced ones
        alone = len(columns) == 1 and columns[0].ndim > 1
        return parts, columns[0] if alone else namespace().stack(columns, -1)

    def _emits_numbers(self, x: Array) -> bool:
        """Whether the emission's density acts on each element of an array alone."""

        def density(x: Array) -> Array:
            model = completed(self.components[0], jnp.ravel(x), jax.random.key(0))
            return model.log_prob(x[0])

        try:
            return jax.eval_shape(density, x).shape == x.shape[1:]
        except TypeError, ValueError, IndexError:
            return False

    def _steps(self, data: Data) -> _Steps:
        rows, first = data if isinstance(data, Sequences) else (data, None)
        rows = jax.tree.map(jnp.asarray, rows)
        shape = jax.tree.leaves(rows)[0].shape[:1]
        if isinstance(rows, jax.Array) and rows.ndim > 1:
            if self._emits_vectors:
                shape = rows.shape[:-1]
            elif self._emits_numbers(rows):
                shape = rows.shape[:-1] if rows.shape[-1] == 1 else rows.shape
                rows = rows.reshape(shape)
        if len(shape) > 2 or (first is not None and len(shape) > first.ndim):
            raise DataError(
                f"The data have shape {rows.shape}, too many axes for sequences of this emission. "
                "For steps that are vectors use jx.MultivariateNormal(); for several datasets, "
                "pass batched=True."
            )
        if first is None:
            first = jnp.broadcast_to(jnp.arange(shape[-1]) == 0, shape)
        shape = first.shape
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) :]), rows)
        seen = None
        if self.gaps and not all(kind.accepts_missing for kind in self.parts.kinds()):
            seen = ~jnp.stack([_absent(x) for x in jax.tree.leaves(rows)]).any(0)
            # A step that was observed stands in for the others, which then get no weight.
            source = jnp.where(seen, jnp.arange(len(seen)), jnp.argmax(seen))
            rows = take(rows, source)
        return _Steps(rows, jnp.ravel(first) > 0, seen, shape)

    def _folded(self, steps: _Steps) -> tuple[Lanes, Data, Array | None, Array]:
        """The lanes; and in them the rows, which were seen, and each state's log density."""
        lanes = Lanes.single(len(steps.first)) if self.has_zeros else Lanes.of(steps.shape, self.k)
        rows, seen = jax.tree.map(lanes.fold, (steps.rows, steps.seen))
        logs = self.parts.evaluate(rows, 2)[0]
        return lanes, rows, seen, logs if seen is None else jnp.where(seen[None], logs, 0)

    def log_likelihood_terms(self, data: Data) -> Array:
        steps = self._steps(data)
        lanes, _, _, logs = self._folded(steps)
        chain = self._initial(), jnp.asarray(self.transition)
        if self.has_zeros:
            initial, transition = map(safe_log, chain)
            return recursions.log_terms(initial, transition, logs[..., 0].T, steps.first)
        return recursions.scaled_terms(*chain, logs, steps.first, lanes)

    def log_likelihood(self, data: Data) -> Array:
        model, data = self.prepare_data(data)
        return jnp.sum(model.log_likelihood_terms(as_arrays(data)))

    def block_stats(self, rows: Data, weights: Array | None) -> tuple[Array, Stats]:
        steps, closed = self._steps(rows), self.defines("m_step")
        lanes, rows, seen, logs = self._folded(steps)
        chain = self._initial(), jnp.asarray(self.transition)

        def summed(span: tuple[Data, Array | None], shares: Array) -> Stats:
            shares = shares if span[1] is None else shares * span[1][None]
            if not closed:
                return shares, span[0]
            return jax.vmap(lambda x: total_over(x, 2))(shares), self.parts.evaluate(span[0], 2)[1](
                shares
            )

        if self.has_zeros:
            found = recursions.log_counts(*chain, logs[..., 0].T, steps.first)
        else:
            found = recursions.scaled_counts(
                *chain, logs, steps.first, lanes, (rows, seen), summed if closed else None
            )
        own = found.sums if closed and not self.has_zeros else summed((rows, seen), found.sums)
        return found.loglik, (found.starts, found.moves, *own)

    def e_step(self, data: Data) -> Stats:
        return self.block_stats(data, None)[1]

    def m_step(self, stats: Stats) -> Self:
        starts, moves, counts, own = stats
        leaving = moves.sum(1, keepdims=True)
        return self.replace(
            parts=self.parts.stepped(own, counts),
            transition=jnp.where(leaving > 0, moves / leaving, self.transition),
            initial=self.initial if isinstance(self.initial, str) else starts / starts.sum(),
        )

    def expected_log_likelihood(self, stats: Stats) -> Array:
        starts, moves, shares, rows = stats
        logs = (
            safe_log(self._initial()),
            safe_log(self.transition),
            self.parts.block_log_probs(rows, 2),
        )
        pairs = zip((starts, moves, shares), logs, strict=True)
        return jnp.stack([jnp.vdot(n, jnp.where(n > 0, log, 0)) for n, log in pairs]).sum()

    def start(self, data: Data, key: Key) -> Self:
        k, parts, shares = self.k, self.parts, jnp.full(self.k, 1 / self.k)
        if parts.needs_start:
            steps = self._steps(data)
            rows = steps.rows
            if steps.seen is not None:
                index = jnp.nonzero(steps.seen, size=len(steps.seen))[0]
                index = index[jnp.arange(len(index)) % jnp.maximum(steps.seen.sum(), 1)]
                rows = take(rows, index)
            parts, shares = started(parts, rows, key)
        if self.parts.unplaced and self.transition is None:
            order = parts.order()
            parts, shares = parts.permuted(order), shares[order]
        # With one sequence, each choice of the first state has a local maximum of its own.
        stay, favourite = jax.random.uniform(jax.random.fold_in(key, 1), (2,))
        initial = 0.98 * (np.arange(k) == (favourite * k).astype(int)) + 0.02 / k
        transition = 0.9 * stay * jnp.eye(k) + (1 - 0.9 * stay) * shares[None]
        if self.default_restarts == 1:
            initial, transition = shares, (jnp.eye(k) + 1 / k) / 2
        return self.replace(
            parts=parts,
            transition=transition if self.transition is None else self.transition,
            initial=initial if self.initial is None else self.initial,
        )

    def in_support(self, row: Row) -> Array:
        row = row.rows if isinstance(row, Sequences) else row
        valid = self.parts.in_support(row)
        if self.gaps:  # a row may be a whole sequence here, so a gap must not excuse the rest
            filled = jax.tree.map(lambda x: jnp.where(jnp.isnan(x), jnp.nanmax(x), x), row)
            absent = jnp.stack([jnp.isnan(x).all() for x in jax.tree.leaves(row)]).any()
            valid = absent | self.parts.in_support(filled)
        return valid

    def canonical(self, like: Self | None = None) -> Self:
        if not self.parts.exchangeable:
            return self
        order = self.parts.order(None if like is None else like.parts)
        return self.replace(
            parts=self.parts.permuted(order),
            transition=self.transition[order][:, order],
            initial=self.initial if isinstance(self.initial, str) else self._initial()[order],
        )

    def describe_collapse(self, name: str, index: tuple[int, ...], data: Data) -> str | None:
        return mixture_collapse.describe(self.parts, name, index, self._steps(data).rows, "state")

    def sample_data(self, key: Key, design: Data) -> Data:
        return self.sample_with_states(key, design)[0]

    def sample_with_states(self, key: Seed, design: Data) -> tuple[Data, Array]:
        """A dataset and its hidden states, (steps,) for one sequence.

        Args:
            key: A JAX key or an integer seed.
            design: A number of steps, or a dataset to mimic.
        """
        if isinstance(design, (int, np.integer)):
            steps = _Steps(None, jnp.arange(design) == 0, None, (int(design),))
        else:
            design = as_arrays(self.prepare_data(design)[1])
            steps = self._steps(design)
        size, key = len(steps.first), as_key(key)
        table = jnp.cumsum(jnp.vstack([self.transition, self._initial()]), 1)[:, :-1]

        def advance(state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            return (jnp.sum(table[jnp.where(step[0], self.k, state)] <= step[1]),) * 2

        uniform = jax.random.uniform(jax.random.fold_in(key, 0), (size,))
        states = lax.scan(advance, jnp.zeros((), int), (steps.first, uniform))[1]
        rows = jax.vmap(self.parts.draw)(
            jax.random.split(jax.random.fold_in(key, 1), size), states, steps.rows
        )
        if (seen := steps.seen) is not None:
            rows = jax.tree.map(lambda x: jnp.where(seen, x.T, jnp.nan).T, rows)
        rows, states = jax.tree.map(lambda x: x.reshape(steps.shape + x.shape[1:]), (rows, states))
        given = design.rows if isinstance(design, Sequences) else design
        if isinstance(given, dict):
            rows = given | (
                rows if isinstance(rows, dict) else dict.fromkeys(list(given)[:1], rows)
            )
        return design._replace(rows=rows) if isinstance(design, Sequences) else rows, states

    def smooth(self, data: Data) -> Values:
        """P(state | the whole sequence) at each step of `data`: (steps, k), or a list for a list.

        Raises:
            DataError: If a parameter is unset, or a fit would refuse the data.
        """
        return self._decode(_smoothed, data)

    def viterbi(self, data: Data) -> Values:
        """The most probable path of states through `data`: (steps,), or a list for a list.

        Raises:
            DataError: If a parameter is unset, or a fit would refuse the data.
        """
        return self._decode(_best_path, data)

    def _decode(self, fn: Callable[[Self, Data], Sequences], data: Data) -> Values:
        found = apply(fn, self, data)
        return found.split() if lists_sequences(data, self._emits_vectors) else found.rows


def _absent(column: Array) -> Array:
    return jnp.isnan(column).reshape(len(column), -1).any(1)


def _decoding(model: HMM, data: Data) -> tuple[tuple[Array, ...], Array]:
    """The arguments of a recursion in logarithms, which new data cannot make underflow.

    With them come the marks of where sequences begin, in the shape of the data.
    """
    model = model.replace(has_zeros=True)
    steps = model._steps(data)
    logs = model._folded(steps)[3][..., 0].T
    return (model._initial(), model.transition, logs, steps.first), steps.first.reshape(steps.shape)


def _smoothed(model: HMM, data: Data) -> Sequences:
    arguments, first = _decoding(model, data)
    return Sequences(recursions.log_counts(*arguments).sums.T.reshape(*first.shape, -1), first)


def _best_path(model: HMM, data: Data) -> Sequences:
    arguments, first = _decoding(model, data)
    return Sequences(recursions.best_path(*arguments).reshape(first.shape), first)
