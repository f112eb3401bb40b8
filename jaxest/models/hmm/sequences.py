"""Several sequences as one dataset."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxest._types import Column, Data
from jaxest.core.errors import DataError
from jaxest.extend import as_arrays, as_table, is_array, is_frame, namespace, take, values_of


class Sequences(NamedTuple):
    """Sequences laid end to end, with `first` true where one begins.

    If their lengths are equal, `first` and each column have axes (sequences, steps) instead.
    """

    rows: Data
    first: Column

    def split(self) -> list[Data]:
        """A list of the sequences."""
        first = np.asarray(self.first) > 0
        if first.ndim == 2:
            parts: list[Any] = list(range(len(first)))
        else:
            edges = [*np.flatnonzero(first), len(first)]
            parts = list(map(slice, edges[:-1], edges[1:], strict=True))
        return [take(self.rows, part) for part in parts]


def lists_sequences(data: Data, vectors: bool) -> bool:
    """Whether `data` is a list of sequences, and not a list of the steps of one."""
    if not (isinstance(data, list) and data):
        return False
    item = next(iter(data[0].values())) if isinstance(data[0], Mapping) else data[0]
    return is_frame(item) or np.ndim(item) > (vectors and not isinstance(data[0], Mapping))


def joined(sequences: list[Data]) -> Sequences:
    """A list of sequences as one dataset."""
    xp, parts = namespace(), [as_arrays(sequence) for sequence in sequences]
    if len({jax.tree.structure(part) for part in parts}) > 1:
        raise DataError("The sequences must all have the same columns.")
    lengths = [len(jax.tree.leaves(part)[0]) for part in parts]
    if 0 in lengths:
        raise DataError(f"Sequence {lengths.index(0)} (counting from 0) is empty.")
    join = xp.stack if len(set(lengths)) == 1 else xp.concatenate
    first: Any = np.concatenate([np.arange(n) == 0 for n in lengths])
    first = first.reshape(len(lengths), -1) if len(set(lengths)) == 1 else first
    try:
        return Sequences(jax.tree.map(lambda *columns: join(columns), *parts), first)
    except ValueError as error:
        raise DataError(f"The steps of the sequences differ in shape: {error}") from None


def beginnings(table: Data, name: str) -> tuple[dict[str, Column], Column]:
    """The other columns, and where the column `name` changes from one row to the next."""
    columns = dict(table) if isinstance(table := as_table(table), Mapping) else {}
    if name not in columns:
        raise DataError(f"sequence names {name!r}, which is not a column of the data.")
    ids = columns.pop(name)
    ids, xp = ids if is_array(ids) else values_of(ids), namespace()
    changes = ids[..., 1:] != ids[..., :-1]
    first = xp.concatenate([np.ones((*ids.shape[:-1], 1), bool), changes], -1)
    if xp is np and ids.ndim == 1 and first.sum() != len(set(np.asarray(ids).tolist())):
        raise DataError(
            f"The rows of each sequence must be together and in order. Sort by {name!r} and time."
        )
    return columns, first
