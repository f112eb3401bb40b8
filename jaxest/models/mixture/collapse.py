"""Say which rows a component has collapsed onto, and why."""

import jax
import numpy as np
from jax import Array

from jaxest._types import Data
from jaxest.extend import call_current, rows_named
from jaxest.models.mixture.components import Components


def _log_probs(components: Components, rows: Data) -> Array:
    return components.block_log_probs(rows)


def describe(
    components: Components, name: str, index: tuple[int, ...], rows: Data, noun: str
) -> str | None:
    """A sentence for `describe_collapse`. `noun` is what the model calls a component."""
    leaves = [np.asarray(x, float) for x in jax.tree.leaves(rows)]
    table = np.concatenate([x.reshape(len(x), -1) for x in leaves], 1)
    bare, k = len(leaves) == 1, components.k
    reasons = [_about_data(table, bare, k, noun)]
    if (j := components.owner(name, index)) is not None:
        logs = np.nan_to_num(call_current(_log_probs, components, rows), nan=-np.inf)
        members = np.flatnonzero(logs[j] >= logs.max(0) - 1)
        if len(members):
            reasons.append(f"{noun.title()} {j} has collapsed onto {_place(table, members, bare)}")
    return ". ".join(filter(None, reasons)) or None


def _distinct(table: np.ndarray) -> int:
    return len(np.unique(np.nan_to_num(table, nan=np.inf), axis=0))


def _constant(table: np.ndarray) -> tuple[int, float] | None:
    """The first column whose observed values are all the same, and that value."""
    for number, column in enumerate(table.T):
        if len(values := np.unique(column[~np.isnan(column)])) == 1:
            return number, float(values[0])
    return None


def _about_data(table: np.ndarray, bare: bool, k: int, noun: str) -> str | None:
    distinct = _distinct(table)
    if distinct <= k:
        points = "1 distinct point" if distinct == 1 else f"{distinct} distinct points"
        return f"The data have only {points} for {k} {noun}s, so each can have one to itself"
    if not bare:
        return None
    if constant := _constant(table):
        return f"Column {constant[0]} (counting from 0) is constant, at {constant[1]:g}: remove it"
    complete = table[np.isfinite(table).all(1)]
    if 1 < table.shape[1] < len(complete) and (spread := complete.std(0)).all():
        standard = (complete - complete.mean(0)) / spread
        if np.linalg.matrix_rank(standard, 1e-9 * len(standard) ** 0.5) < table.shape[1]:
            return "A column of the data is a linear function of the others: remove it"
    return None


def _place(table: np.ndarray, members: np.ndarray, bare: bool) -> str:
    own = table[members]
    if bare and _distinct(own) == 1:
        value = ", ".join(f"{x:g}" for x in own[0]).join("()" if own.shape[1] > 1 else ("", ""))
        if len(own) > 1:
            return f"the {len(own)} tied values at {value}"
        return f"the single value {value}, in {rows_named(members.tolist())}"
    if bare and (constant := _constant(own)):
        return f"{len(own)} rows that are tied at {constant[1]:g} in column {constant[0]}"
    return f"{rows_named(members.tolist())}, which it fits exactly"
