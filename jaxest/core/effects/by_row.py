"""What a dataset's structure says of each of its rows: its group, and its most probable effects."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.effects.coordinates import at_coordinates
from jaxest.core.effects.draws import Chains
from jaxest.core.effects.fields import effects_of
from jaxest.core.effects.joint import Joint
from jaxest.core.effects.mode import mode_of
from jaxest.core.effects.problem import Mixed

_UNCOUNTED = 2**31 - 1  # beyond every coordinate


class Groups(NamedTuple):
    """The independent groups in the order of their first rows, which no model's form affects.

    Attributes:
        terms: The place of each among `problem.terms`.
        of_rows: The group of each row of the data, or -1 if the row does not count.
    """

    terms: np.ndarray
    of_rows: np.ndarray


def groups_of(problem: Mixed) -> Groups:
    """Those of one dataset."""
    grouping = jax.tree.map(np.asarray, problem.grouping)
    rows = grouping.rows[grouping.filled]
    own = np.broadcast_to(grouping.group[grouping.cells.coordinates[0]], grouping.rows.shape)
    order = np.argsort(rows)
    terms, first, codes = np.unique(own[grouping.filled][order] - 1, True, True)
    of_rows = np.full(problem.rows if problem.length is None else int(problem.length), -1)
    of_rows[rows[order]] = np.argsort(np.argsort(first))[codes]
    return Groups(terms[np.argsort(first)], of_rows)


def first_rows(of_rows: np.ndarray) -> np.ndarray:
    """The first row of each group."""
    groups, first = np.unique(of_rows, return_index=True)
    return first[groups >= 0]


def chains_of(problem: Mixed) -> Chains:
    """Those of one dataset's likelihood. Rows that do not count share a last chain of one step."""
    grouping, chains, start = problem.grouping, {}, 0
    for block, priors in zip(problem.form.effects, grouping.priors, strict=True):
        if block.serial:
            filled, coordinates = np.asarray(grouping.filled), np.full(problem.rows, _UNCOUNTED)
            own = np.broadcast_to(grouping.cells.coordinates[start], filled.shape)
            coordinates[np.asarray(grouping.rows)[filled]] = own[filled]
            # A chain's states have consecutive coordinates.
            firsts = np.union1d(priors[0].coordinates[0], _UNCOUNTED)
            chain = np.searchsorted(firsts, coordinates, side="right") - 1
            chains[block.name] = chain, (coordinates - firsts[chain]) // block.size
        start += block.size
    return chains


def fitted_effects(problem: Mixed) -> dict[str, Array]:
    """Each effect's mode at each stored row, given the data and the problem's values."""
    params, grouping = problem.layout.unravel(problem.values), problem.grouping
    cells = mode_of(Joint(problem, params, problem.columns)).free[grouping.cells.coordinates.T]
    rows = jnp.where(grouping.filled, grouping.rows, problem.rows)
    free = jnp.zeros((problem.rows, cells.shape[1])).at[rows].set(cells, mode="drop")

    def values(own: Array) -> dict[str, Array]:
        model = at_coordinates(problem.model(params), problem.form.effects, own)
        return {name: getattr(x.owner, x.field) for name, x in effects_of(model).items()}

    return jax.vmap(values)(free)
