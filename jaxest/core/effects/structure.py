"""Which coordinates meet in which terms of a dataset's joint density, as arrays of indexes.

Coordinate 0, entry 0 and group 0 are dummies, so any of the arrays may be padded with zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxest.core.data.padding import bucket
from jaxest.core.effects.coordinates import Block
from jaxest.core.effects.labels import Levels, combined
from jaxest.optimize.sparse.ordering import Pattern, components, plan

_CELL_COST = 2  # rows that take as long as looking up one cell's effects
_PIECE_ROWS = 2048  # whose derivatives stay in cache
_FEW_PIECES = 16  # fewer would repay neither their planning nor a second copy of the structure
_MANY_PIECES = 64  # each takes milliseconds to plan, so beyond these they grow first
_MOST_PIECE_ROWS = 8192
_UNEVEN = 1.5  # the most that a piece may exceed its share, since all are padded to its size


class Cliques(NamedTuple):
    """Like terms: the coordinates that each reads, and the entries of their lower triangle."""

    coordinates: Any  # (size, terms)
    entries: Any  # (size * (size + 1) / 2, terms)


class Grouping(NamedTuple):
    """The structure of one dataset. A cell is some rows that share all their effects.

    Attributes:
        rows: (width, cells): the rows of each cell, with repeats to fill it.
        filled: Whether a place in `rows` is not such a repeat.
        cells: The cliques of the cells.
        priors: For each effect, the cliques of its distributions, unless they are standard normal.
        standard: Marks the entries that a standard normal distribution adds one to.
        owner: For each coordinate, one more than its place among those of a cell.
        group: Each coordinate's independent group, from 1. Integrated coefficients have none.
        place: Each coordinate's place in that group.
        counts: How often each group counts: once, unless it has been resampled.
        pieces: The same again in parts, if there are many rows and independent groups.
    """

    rows: Any
    filled: Any
    cells: Cliques
    priors: tuple[tuple[Cliques, ...], ...]
    standard: Any
    owner: Any
    group: Any
    place: Any
    counts: Any
    pattern: Pattern
    pieces: Pieces | None = None


class Pieces(NamedTuple):
    """Structures of some whole groups each, on a first axis."""

    groupings: Grouping
    groups: Any  # the number that each one's groups have in the whole dataset


def level_coordinates(blocks: Sequence[Block], levels: Sequence[Levels]) -> list[np.ndarray]:
    """For each effect, the coordinates of its levels: (size, levels)."""
    sizes = [block.size * len(own.rows) for block, own in zip(blocks, levels, strict=True)]
    parts = np.split(np.arange(1, 1 + sum(sizes)), np.cumsum(sizes)[:-1])
    return [part.reshape(-1, block.size).T for part, block in zip(parts, blocks, strict=True)]


def grouping_of(
    blocks: Sequence[Block], levels: Sequence[Levels], rows: np.ndarray, coefficients: int,
    width: int | None = None,
) -> Grouping:  # fmt: skip
    """The structure of these `rows`, with so many `coefficients` integrated out as well."""
    coordinates = level_coordinates(blocks, levels)
    size = 1 + sum(x.size for x in coordinates) + coefficients
    members, filled = _cells(combined([own.codes for own in levels], len(rows)), width)
    own_parts = [x[:, own.codes[members[0]]] for x, own in zip(coordinates, levels, strict=True)]
    shared = np.arange(size - coefficients, size)[:, None].repeat(members.shape[1], 1)
    priors = list(map(_prior_coordinates, blocks, coordinates, levels, strict=True))
    cliques = [np.concatenate([*own_parts, shared]), *(x for own in priors for x in own)]
    i, j = np.concatenate([_pairs(x).reshape(2, -1) for x in cliques], 1)

    # The effect with the most levels goes first, which fills in least.
    rank, owner, standard = np.zeros((3, size), int)
    start = 1
    for number, (block, x) in enumerate(zip(blocks, coordinates, strict=True)):
        rank[x], standard[x] = number - len(blocks) * x.shape[1], block.standard
        owner[x] = np.arange(start, start := start + block.size)[:, None]
    pattern, entries = plan(rank, i, j, coefficients)

    apart = np.maximum(i, j) < size - coefficients
    group = components(size, i[apart], j[apart])
    # A dense remainder has one determinant, which cannot be told apart by group.
    group = np.where(owner > 0, 1 if len(pattern.dense) > coefficients else group, 0)
    order = np.argsort(group, kind="stable")
    place = np.empty(size, int)
    place[order] = np.arange(size) - np.searchsorted(group[order], group[order])
    with_entries = lambda x: Cliques(x, entries.at(*_pairs(x)))
    found = Grouping(
        rows[members], filled, with_entries(cliques[0]),
        tuple(tuple(map(with_entries, own)) for own in priors),
        np.pad(standard, (0, entries.count - size)) > 0, owner, group, place * (group > 0),
        (np.arange(group.max() + 1) > 0).astype(float), pattern,
    )  # fmt: skip
    return jax.tree.map(lambda x: x.astype(np.int32) if x.dtype.kind == "i" else x, found)


def pieces_of(
    blocks: Sequence[Block], levels: Sequence[Levels], rows: np.ndarray, whole: Grouping
) -> Pieces | None:
    """The pieces of the `whole` structure of these `rows`; None where they would not pay."""
    length = bucket(len(rows))
    count = min(length // _PIECE_ROWS, max(_MANY_PIECES, length // _MOST_PIECE_ROWS))
    if count < _FEW_PIECES or whole.pattern.dense.size:
        return None
    groups = [whole.group[x[0]] for x in level_coordinates(blocks, levels)]
    of_rows = groups[0][levels[0].codes]
    sizes = np.bincount(of_rows)
    piece = (np.cumsum(sizes) - sizes) * count // len(rows)
    shares = np.bincount(piece[of_rows], minlength=count) * count / len(rows)
    if not 0 < shares.min() <= shares.max() <= _UNEVEN:
        return None
    places = lambda groups: np.split(
        np.argsort(piece[groups], kind="stable"), np.cumsum(np.bincount(piece[groups]))[:-1]
    )
    groupings, numbers = [], []
    for own, *kept in zip(places(of_rows), *map(places, groups), strict=True):
        parts = [x.among(own, k) for x, k in zip(levels, kept, strict=True)]
        groupings.append(found := grouping_of(blocks, parts, rows[own], 0, len(whole.rows)))
        numbers.append(np.zeros(len(found.counts), np.int32))
        numbers[-1][found.group[level_coordinates(blocks, parts)[0][0]]] = groups[0][kept[0]]
    if any(x.pattern.dense.size for x in groupings):
        return None
    stacked = jax.tree.map(lambda *x: np.stack(x), *padded(groupings, _rounded_up))
    filled = [np.pad(x, (0, stacked.counts.shape[1] - len(x))) for x in numbers]
    return Pieces(stacked, np.stack(filled))


def _rounded_up(size: int) -> int:
    """To four binary digits, so that like datasets share compiled code."""
    step = 1 << max(size.bit_length() - 4, 0)
    return -(-size // step) * step


def _pairs(coordinates: np.ndarray) -> np.ndarray:
    return coordinates[np.array(np.tril_indices(len(coordinates)))]


def _prior_coordinates(block: Block, own: np.ndarray, levels: Levels) -> tuple[np.ndarray, ...]:
    if block.standard:
        return ()
    later = np.flatnonzero(~levels.begins)
    steps = (np.concatenate([own[:, later - 1], own[:, later]]),) * block.serial
    return own[:, levels.begins], *steps


def _cells(codes: np.ndarray, width: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Rows with equal codes in cells of one width, so that work follows the number of rows."""
    counts, order = np.bincount(codes), np.argsort(codes, kind="stable")
    if width is None:
        sizes, often = np.unique(counts, return_counts=True)
        widths = np.union1d(sizes[:: len(sizes) // 64 + 1], np.arange(1, 17))
        cost = (-(-sizes // widths[:, None]) @ often) * (widths + _CELL_COST)
        width = int(widths[np.argmin(cost)])
    needed = -(-counts // width)
    code = np.repeat(np.arange(len(counts)), needed)
    within = (np.arange(len(code)) - (np.cumsum(needed) - needed)[code]) * width
    within = within + np.arange(width)[:, None]
    filled = within < counts[code]
    return order[(np.cumsum(counts) - counts)[code] + np.where(filled, within, 0)], filled


def padded(groupings: Sequence[Grouping], room: Callable[[int], int]) -> list[Grouping]:
    """The structures with equal shapes, and with `room` on the axes that grow with the data."""
    shapes = jax.tree.map(lambda *x: np.max([y.shape for y in x], 0), *groupings)
    longer = lambda shape: np.append(shape[:-1], shape[-1] and room(int(shape[-1])))
    exact = shapes.pattern._replace(diagonal=longer(shapes.pattern.diagonal))
    shapes = jax.tree.map(longer, shapes)._replace(pattern=exact, pieces=shapes.pieces)
    pad = lambda x, shape: np.pad(x, [(0, n) for n in shape - x.shape])
    return [jax.tree.map(pad, grouping, shapes) for grouping in groupings]
