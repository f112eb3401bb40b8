"""Factorise and solve by a planned `Pattern`, in JAX and with derivatives of every order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.optimize.linalg import cholesky_pair
from jaxest.optimize.sparse.ordering import Pattern


def pick(x: Array, index: Array) -> Array:
    """`x[index]`, for indexes that a plan made."""
    return jnp.asarray(x).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(x: Array, index: Array, values: Array) -> Array:
    """`x` with `values` added at indexes that a plan made."""
    return x.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


class Factor(NamedTuple):
    """A matrix as L D L', with the inverse of the dense remainder.

    A matrix that is not positive definite is changed to one that is, which still gives a direction
    of ascent. Its `log_pivots` or `dense_log_det` are then NaN.
    """

    pattern: Pattern
    entries: Array  # the columns of L D
    pivots: Array
    log_pivots: Array  # zero for a dense coordinate
    inverse: Array
    dense_log_det: Array

    def solve(self, b: Array) -> Array:
        dense, eliminated = self.pattern.dense, self._sweep(b, forward=True)
        x = eliminated / self.pivots
        if dense.size:
            x = x.at[dense].set(self.inverse @ pick(eliminated, dense))
        return self._sweep(x, forward=False)

    def colour(self, z: Array) -> Array:
        """Turn standard normal `z` into a vector whose precision is the matrix."""
        x, dense = z * lax.rsqrt(self.pivots), self.pattern.dense
        if dense.size:
            x = x.at[dense].set(pick(z, dense) @ cholesky_pair(self.inverse)[0])
        return self._sweep(x, forward=False)

    def dense_bend(self, changes: Array) -> Array:
        """The dense log determinant's second derivatives along these `changes` of `entries`.

        That takes one matrix product for each change, and differentiating the inverse takes two.
        """
        ratios = lax.map(lambda x: self.inverse @ _remainder(self.pattern, x), changes)
        return -jnp.einsum("iab,jba->ij", ratios, ratios)

    def _sweep(self, x: Array, forward: bool) -> Array:
        """Apply the inverse of L, or backwards that of its transpose."""
        if not self.pattern.edges.size:
            return x
        entry, pivot, other = self.pattern.edges.swapaxes(0, 1)
        weights = jnp.where(entry > 0, -pick(self.entries, entry) / pick(self.pivots, pivot), 0)
        source, target = (pivot, other) if forward else (other, pivot)
        step = lambda x, chunk: (add_at(x, chunk[0], chunk[1] * pick(x, chunk[2])), None)
        return lax.scan(step, x, (target, weights, source), reverse=not forward)[0]


def factorise(pattern: Pattern, entries: Array, near: Factor | None = None) -> Factor:
    """The factor of the matrix with these `entries`.

    Given a factor that is `near`, the dense log determinant follows its tangent from there.
    `near.dense_bend` gives the second derivatives that this leaves out.
    """

    def update(entries: Array, chunk: Array) -> tuple[Array, None]:
        first, second, pivot = pick(entries, chunk[1:])
        change = jnp.where(chunk[0] > 0, -first * second / jnp.abs(pivot), 0)
        return add_at(entries, chunk[0], change), None

    entries = entries.at[0].set(1)
    if pattern.updates.size:
        entries = lax.scan(update, entries, pattern.updates)[0]
    pivots, dense = pick(entries, pattern.diagonal), pattern.dense
    inverse, log_det = jnp.zeros((0, 0)), jnp.zeros(())
    if dense.size:
        if near is None:
            inverse, log_det = _inverse(_remainder(pattern, entries) + jnp.diag(dense == 0))
        else:
            change = _remainder(pattern, entries - near.entries)
            inverse, log_det = near.inverse, near.dense_log_det + jnp.sum(near.inverse * change)
        pivots = pivots.at[dense].set(1)
    return Factor(pattern, entries, jnp.abs(pivots), jnp.log(pivots), inverse, log_det)


def _remainder(pattern: Pattern, entries: Array) -> Array:
    places = pattern.dense_entries
    return jnp.where(places > 0, pick(entries, places), 0)


def selected_inverse(pattern: Pattern, entries: Array) -> Array:
    """The inverse at each entry, and twice that off the diagonal: the log determinant's slope."""

    def log_det(entries: Array) -> Array:
        factor = factorise(pattern, entries)
        return jnp.sum(factor.log_pivots) + factor.dense_log_det

    return jax.grad(log_det)(entries)


@jax.custom_jvp
def _inverse(matrix: Array) -> tuple[Array, Array]:
    """The inverse and the log determinant. Their derivatives need no further factorisation."""
    upper, root = cholesky_pair(matrix)
    log_det = 2 * jnp.sum(jnp.log(upper.diagonal()))
    crude = jnp.diag(1 / jnp.abs(matrix).sum(1))
    return jnp.where(jnp.isfinite(log_det), root @ root.T, crude), log_det


@_inverse.defjvp
def _inverse_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    (inverse, log_det), (change,) = _inverse(*primals), tangents
    return (inverse, log_det), (-inverse @ change @ inverse, jnp.sum(inverse * change))
