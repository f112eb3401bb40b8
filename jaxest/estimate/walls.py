"""Edges of a support that depends on the parameters, found by running into them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.hooks import log_density
from jaxest.core.layout import Params
from jaxest.core.problem import Problem
from jaxest.numerics.hazards import margins
from jaxest.solvers.derivatives import slopes_along


def _margins(problem: Problem, free: Array, columns: tuple[Array, ...]) -> Array:
    def density(params: Params, columns: tuple[Array, ...]) -> Array:
        data = problem.form.assemble(columns)
        return log_density(problem.model(params), data, problem.form.rowwise) + problem.penalty(
            params
        )

    return margins(density)(problem.params(free), columns)


class Walls(NamedTuple):
    """For each wall met so far: its row, its place among the row's margins, and the safe sign."""

    rows: Array
    places: Array
    signs: Array

    @staticmethod
    def none(problem: Problem) -> "Walls":
        room = min(2 * problem.layout.free_size + 4, 64) if problem.careful else 0
        return Walls(jnp.zeros(room, int), jnp.zeros(room, int), jnp.zeros(room))

    def gaps(self, problem: Problem, free: Array) -> Array:
        """The distance to each wall; one where there is none."""
        if not len(self.signs):
            return jnp.ones(0)
        if problem.form.rowwise:
            rows = tuple(column[self.rows] for column in problem.columns)
            found = jax.vmap(lambda row, k: _margins(problem, free, row)[k])(rows, self.places)
        else:
            found = _margins(problem, free, problem.columns)[self.places]
        return jnp.where(self.signs == 0, 1, self.signs * found)

    def with_crossed(
        self, problem: Problem, inside: Array, outside: Array
    ) -> tuple["Walls", Array]:
        """Add the first wall between two nearby points, and tell whether there was one."""

        def crossed(columns: tuple[Array, ...]) -> tuple[Array, Array, Array]:
            here, there = jax.vmap(lambda u: _margins(problem, u, columns))(
                jnp.stack([inside, outside])
            )
            flipped = jnp.isfinite(here + there) & (jnp.sign(here) != jnp.sign(there))
            place = jnp.argmax(flipped)
            return flipped.any(), place, jnp.sign(here - there)[place]

        each = (
            jax.vmap(crossed) if problem.form.rowwise else lambda c: [x[None] for x in crossed(c)]
        )
        found, places, signs = each(problem.columns)
        row, slot = jnp.argmax(found), jnp.argmin(jnp.abs(self.signs))
        known = (self.rows == row) & (self.places == places[row]) & (self.signs != 0)
        new = found.any() & ~known.any() & (self.signs[slot] == 0)
        added = (row, places[row], signs[row])
        return Walls(
            *(jnp.where(new, x.at[slot].set(y), x) for x, y in zip(self, added, strict=True))
        ), new


def nearest_wall(problem: Problem, free: Array) -> tuple[Array, Array]:
    """The row of a margin that has all but closed, and which elements move it (maybe none)."""
    layout = problem.layout
    values = layout.ravel(problem.params(free))

    def closeness(columns: tuple[Array, ...]) -> tuple[Array, Array]:
        gaps = lambda u: _margins(problem, u, columns)
        sizes = jnp.diag(jnp.where(layout.logarithmic, 1, jnp.abs(free) + 1e-3))
        slopes = jnp.nan_to_num(slopes_along(gaps, free, sizes, problem.mode))
        distance = jnp.nan_to_num(jnp.abs(gaps(free)) / jnp.abs(slopes).sum(1), nan=jnp.inf)
        return distance.min(), slopes[distance.argmin()] != 0

    each = (
        jax.vmap(closeness) if problem.form.rowwise else lambda c: [x[None] for x in closeness(c)]
    )
    distance, coordinates = each(problem.columns)
    row = jnp.argmin(distance)
    pushed = free + 1.0 * (coordinates[row] & (distance[row] < 1e-4))
    return row, layout.ravel(problem.params(pushed)) != values
