"""Edges of a support that depends on the parameters, found by running into them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxest._jaxpr.safe_derivatives import margins
from jaxest._runtime.kernels import Kernel
from jaxest._runtime.tracing import namespace
from jaxest.core.hooks import log_density
from jaxest.core.layout import Params
from jaxest.core.problem import Problem
from jaxest.estimate.driver import Problems
from jaxest.estimate.verdict.classify import Stops
from jaxest.optimize import thresholds as th
from jaxest.optimize.control import choose, when
from jaxest.optimize.derivatives import Local, expand, slopes_along

_MOST_EDGES = 64


def _margins(problem: Problem, free: Array, columns: tuple[Array, ...]) -> Array:
    if problem.form.of_rows:  # an integral over random effects has no edges
        return jnp.ones(1)

    def density(params: Params, columns: tuple[Array, ...]) -> Array:
        data = problem.form.assemble(columns)
        return log_density(problem.model(params), data, problem.form.rowwise) + problem.penalty(
            params
        )

    return margins(density)(problem.params(free), columns)


class Edges(NamedTuple):
    """For each edge met so far: its row, its place among the row's margins, and the safe sign."""

    rows: Any
    places: Any
    signs: Any

    @staticmethod
    def none(problem: Problems, point: Any) -> Edges:
        """Only a careful problem has room for any."""
        room = min(2 * len(point) + 4, _MOST_EDGES) if problem.careful else 0
        zeros = namespace().zeros((room, *point.shape[1:]), point.dtype)
        return Edges(zeros.astype(int), zeros.astype(int), zeros)

    def any(self) -> Any:
        return (self.signs != 0).any(0)


def _if_any(problem: Problems, edges: Edges, kernel: Kernel, each: Any, otherwise: Any) -> Any:
    """`kernel`'s result where an edge has been met. Nothing is compiled until one is."""
    if not problem.careful:
        return otherwise
    run = lambda _, given: given[0].run(kernel, given[1:])
    return when(edges.any(), run, otherwise, (problem, edges, each))


def gaps(problem: Problems, edges: Edges, free: Any) -> Any:
    """The distance to each edge; one where there is none."""
    return _if_any(problem, edges, _gaps, free, namespace().ones_like(edges.signs))


def admit(problem: Problems, edges: Edges, free: Any) -> Any:
    """Whether a point is on the safe side of every edge."""
    return (gaps(problem, edges, free) > 0).all(0)


def _gaps(problem: Problem, each: tuple[Edges, Array], _: None = None) -> Array:
    edges, free = each
    if problem.form.rowwise:
        rows = tuple(jnp.asarray(column)[edges.rows] for column in problem.columns)
        found = jax.vmap(lambda row, k: _margins(problem, free, row)[k])(rows, edges.places)
    else:
        found = _margins(problem, free, problem.columns)[edges.places]
    return jnp.where(edges.signs == 0, 1, edges.signs * found)


def barrier(problem: Problems, edges: Edges, point: Any, basis: Any) -> Local:
    """The expansion of the sum of the gaps' logarithms."""
    zeros = namespace().zeros_like(point)
    nothing = Local(zeros[0], zeros, zeros[:, None] * zeros)
    return _if_any(problem, edges, _barrier, (point, basis), nothing)


def _barrier(problem: Problem, each: tuple[Edges, tuple[Array, Array]], _: None) -> Local:
    edges, (point, basis) = each
    # In reverse mode a NaN in a margin that is not an edge would spread to the edges.
    mode = "forward" if problem.mode == "mixed" and len(point) <= _MOST_EDGES else problem.mode
    return expand(lambda u: jnp.log(_gaps(problem, (edges, u))).sum(), point, basis, mode)


def pressing(problem: Problems, edges: Edges, stops: Stops, free: Any) -> Any:
    """The elements that move an edge whose gap closes as the barrier fades."""
    closing = stops[-1].gaps < th.CLOSING * stops[-2].gaps
    none = namespace().zeros(stops[-1].values.shape, bool)
    return _if_any(problem, edges, _pressing, (free, closing), none)


def _pressing(problem: Problem, each: tuple[Edges, tuple[Array, Array]], _: None) -> Array:
    edges, (free, closing) = each
    to_edges = lambda u: _gaps(problem, (edges, u))
    slopes = slopes_along(to_edges, free, jnp.eye(len(free)), problem.mode)
    coordinates = ((slopes != 0) & closing[:, None]).any(0)
    natural = lambda u: problem.layout.ravel(problem.params(u))
    return jax.jvp(natural, (free,), (coordinates * 1.0,))[1] != 0


def with_crossed(
    problem: Problems, edges: Edges, blocked: Any, inside: Any, outside: Any
) -> tuple[Edges, Any]:
    """Where `blocked`, add the first edge between two nearby points, and tell if there was one."""
    if not problem.careful:
        return edges, blocked & False
    cross = lambda found, given: given[0].run(_with_crossed, (found[0], *given[1:]))
    return when(blocked, cross, (edges, blocked & False), (problem, inside, outside))


def _with_crossed(problem: Problem, each: tuple[Edges, Array, Array], _: None) -> tuple[Edges, Any]:
    edges, *points = each

    def crossed(columns: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        here, there = jax.vmap(lambda u: _margins(problem, u, columns))(jnp.stack(points))
        flipped = jnp.isfinite(here + there) & (jnp.sign(here) != jnp.sign(there))
        place = jnp.argmax(flipped)
        return flipped.any(), place, jnp.sign(here - there)[place]

    found, places, signs = _by_row(problem, crossed)
    row, slot = jnp.argmax(found), jnp.argmin(jnp.abs(edges.signs))
    known = (edges.rows == row) & (edges.places == places[row]) & (edges.signs != 0)
    new = found.any() & ~known.any() & (edges.signs[slot] == 0)
    added = jax.tree.map(lambda x, y: x.at[slot].set(y), edges, Edges(row, places[row], signs[row]))
    return choose(new, added, edges), new


def _by_row(problem: Problem, fn: Callable[[tuple[Array, ...]], Any]) -> Any:
    """`fn` of each row, or of the whole data as the only row."""
    if problem.form.rowwise:
        return jax.vmap(fn)(problem.columns)
    return [x[None] for x in fn(problem.columns)]


def nearest_edge(problem: Problem, free: Array) -> tuple[Array, Array]:
    """The row of a margin that has all but closed, and which elements move it (maybe none)."""
    layout = problem.layout
    values = layout.ravel(problem.params(free))

    def closeness(columns: tuple[Array, ...]) -> tuple[Array, Array]:
        gaps = lambda u: _margins(problem, u, columns)
        sizes = jnp.diag(jnp.where(layout.logarithmic, 1, jnp.abs(free) + th.LEAST_DISTANCE))
        slopes = jnp.nan_to_num(slopes_along(gaps, free, sizes, problem.mode))
        distance = jnp.nan_to_num(jnp.abs(gaps(free)) / jnp.abs(slopes).sum(1), nan=jnp.inf)
        return distance.min(), slopes[distance.argmin()] != 0

    distance, coordinates = _by_row(problem, closeness)
    row = jnp.argmin(distance)
    pushed = free + 1.0 * (coordinates[row] & (distance[row] < th.NEAR))
    return row, layout.ravel(problem.params(pushed)) != values
