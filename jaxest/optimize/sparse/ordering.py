"""Plan the elimination of a sparse symmetric matrix from its pattern alone.

Each stage eliminates coordinates of which no two are neighbours, so it is one gather and one
scatter. What has filled in by the end is factorised densely. Coordinate 0 and entry 0 are dummies,
so any array of a plan may be padded with zeros.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

MOST_UPDATES = 40_000_000  # the derivatives of each hold about 150 bytes
MOST_DENSE = 6000  # and they hold about thirty matrices of this order
_FILLED_DEGREE = 16
_DENSE_SPEEDUP = 16  # of an update in a dense factorisation over one in a list
_STAGE_SPEEDUP = 256  # the same, with what it costs to plan and to pad each of many stages
_STALLED = 0.1  # a stage that eliminates a smaller share is one of many
_CHUNK_COST = 64  # updates that take as long as one more trip of the loop
_CHUNKS = 64  # beyond those that stages need; each costs a derivative a copy of the entries


class TooLarge(Exception):
    """The factor would not fit in memory. The message gives its size."""


class Pattern(NamedTuple):
    """Indexes into a vector of coordinates and a vector of entries. Stages come in chunks.

    Attributes:
        diagonal: Each coordinate's own entry.
        updates: (chunks, 4, width): a target entry, the two that it loses the product of, and the
            pivot that divides that product.
        edges: (chunks, 3, width): an entry, its eliminated coordinate and its remaining one.
        dense: The coordinates that are left.
        dense_entries: Their entries as a matrix, with 0 where there is none.
    """

    diagonal: Any
    updates: Any
    edges: Any
    dense: Any
    dense_entries: Any


class Entries:
    """Numbers the entries of the filled matrix: first the diagonal, then the `keys` in order."""

    def __init__(self, size: int, keys: np.ndarray) -> None:
        self.size, self.keys, self.count = size, keys, size + len(keys)

    def at(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return np.where(i == j, i, self.size + np.searchsorted(self.keys, _key(i, j, self.size)))


def components(size: int, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """The connected component of each coordinate, numbered in order of first appearance."""
    graph = coo_array((np.ones(len(i), bool), (i, j)), (size, size))
    return connected_components(graph, directed=False)[1]


def plan(rank: np.ndarray, i: np.ndarray, j: np.ndarray, kept: int) -> tuple[Pattern, Entries]:
    """Eliminate in order of `rank`, with entries at `(i, j)`. The last `kept` stay dense."""
    size = len(rank)
    keys = _distinct(_key(i, j, size)[i != j])
    left = (np.arange(size) > 0) & (np.arange(size) < size - kept)
    # Ties are broken at random, so that nearly half of a chain goes in each stage.
    order = np.random.default_rng(0).permutation(size)
    stages, work = [], 0
    while left.any():
        low, high = np.divmod(keys, size)
        chosen = _independent(left & (rank == rank[left].min()), order, low, high)
        touched = chosen[low] | chosen[high]
        pivots = np.where(chosen[low], low, high)[touched]
        by_pivot = np.argsort(pivots, kind="stable")
        pivots, others = pivots[by_pivot], (low + high)[touched][by_pivot] - pivots[by_pivot]
        earlier = np.arange(len(pivots)) - np.searchsorted(pivots, pivots) + 1
        if not _pays(left.sum(), chosen.sum(), earlier.sum()) and _has_filled(left, low, high):
            break
        if (work := work + int(earlier.sum())) > MOST_UPDATES:
            raise TooLarge(f"over {work:,} sparse updates, and the limit is {MOST_UPDATES:,}")
        first = np.repeat(np.arange(len(pivots)), earlier)
        second = first - (np.arange(len(first)) - np.repeat(np.cumsum(earlier) - earlier, earlier))
        filled = _key(others[first], others[second], size)[first != second]
        keys = _distinct(np.concatenate([keys[~touched], filled]))
        stages.append((pivots, others, first, second))
        left &= ~chosen
    dense = np.flatnonzero(left | (np.arange(size) >= size - kept))
    if len(dense) > MOST_DENSE:
        raise TooLarge(f"a dense matrix of order {len(dense):,}, and the limit is {MOST_DENSE:,}")
    entries = Entries(size, np.sort(np.concatenate([keys, *(_key(*x[:2], size) for x in stages)])))
    return _pattern(entries, stages, dense, keys), entries


def _key(i: np.ndarray, j: np.ndarray, size: int) -> np.ndarray:
    return np.minimum(i, j).astype(np.int64) * size + np.maximum(i, j)


def _distinct(keys: np.ndarray) -> np.ndarray:
    keys = np.sort(keys)  # several times quicker than the hashing of np.unique
    return keys[np.diff(keys, prepend=-1) > 0]


def _pays(left: Any, chosen: Any, updates: Any) -> bool:
    """Whether a stage saves more of a dense factorisation than it costs."""
    saved = (float(left) ** 3 - float(left - chosen) ** 3) / 6
    if chosen >= _STALLED * left:
        return _DENSE_SPEEDUP * updates < saved
    return left <= 2 * MOST_DENSE and _STAGE_SPEEDUP * updates < saved


def _has_filled(left: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether one dense factorisation beats finishing each component from a list."""
    among = left[low] & left[high]
    if 2 * among.sum() <= _FILLED_DEGREE * left.sum():
        return False
    sizes = np.bincount(components(len(left), low[among], high[among])[left]).astype(float)
    return bool(_DENSE_SPEEDUP * np.sum(sizes**3) > sizes.sum() ** 3)


def _independent(ready: np.ndarray, order: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """As many of those that are `ready` as can go together, by Luby's method."""
    ready, chosen = ready.copy(), np.zeros_like(ready)
    while ready.any():
        both = ready[low] & ready[high]
        low, high, first = low[both], high[both], ready.copy()
        first[np.where(order[low] < order[high], high, low)] = False
        chosen |= first
        ready[first] = ready[low[first[high]]] = ready[high[first[low]]] = False
    return chosen


def _pattern(entries: Entries, stages: list[Any], dense: np.ndarray, keys: np.ndarray) -> Pattern:
    updates, edges = [], []
    for pivots, others, first, second in stages:
        own = entries.at(pivots, others)
        targets = entries.at(others[first], others[second])
        updates.append(np.stack([targets, own[first], own[second], pivots[first]]))
        edges.append(np.stack([own, pivots, others]))
    matrix, (low, high) = np.diag(dense), np.divmod(keys, entries.size)
    places = np.searchsorted(dense, low), np.searchsorted(dense, high)
    matrix[places] = matrix[places[::-1]] = entries.at(low, high)
    return Pattern(np.arange(entries.size), _chunked(updates, 4), _chunked(edges, 3), dense, matrix)


def _chunked(stages: list[np.ndarray], fields: int) -> np.ndarray:
    """The stages in chunks of one width, so that a single loop runs them all."""
    lengths = np.array([stage.shape[1] for stage in stages], int)
    if not lengths.any():
        return np.zeros((0, fields, 0), int)
    widths = np.outer(1 << np.arange(1, 24), [4, 5, 6, 7]).ravel()
    widths = widths[widths * _CHUNKS >= lengths.sum()]
    width = widths[np.argmin((-(-lengths // widths[:, None])).sum(1) * (widths + _CHUNK_COST))]
    padded = [np.pad(stage, [(0, 0), (0, -stage.shape[1] % width)]) for stage in stages]
    return np.concatenate(padded, 1).reshape(fields, -1, width).swapaxes(0, 1)
