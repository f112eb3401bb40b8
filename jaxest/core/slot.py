"""One parameter: its shape, its constraint, and which of its elements are held fixed."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core import constraints
from jaxest.core.constraints import Constraint, Simplex

_TRIANGULAR = (
    constraints.Simplex,
    constraints.Ordered,
    constraints.PositiveDefinite,
    constraints.Correlation,
)


class Slot:
    """Maps between a parameter's value and the free coordinates of its unfixed elements."""

    def __init__(self, name: str, shape: tuple[int, ...], constraint: Constraint) -> None:
        self.name, self.shape, self.constraint = name, shape, constraint
        self.size = math.prod(shape)
        self.held = np.zeros(shape, bool)
        self.independent = np.asarray(constraint.independent(shape))
        self.logarithmic = constraint.logarithmic(shape)

    def constrain(self, free: Array, value: Array) -> Array:
        """The value at `free`. Fixed elements come from `value`."""
        return self.constraint.constrain(free, self.shape)

    def unconstrain(self, value: Array) -> Array:
        return self.constraint.unconstrain(value)

    def log_jacobian(self, free: Array, value: Array) -> Array:
        """The log volume of the independent elements per unit of `free`."""
        natural = lambda u: jnp.ravel(self.constrain(u, value))[self.independent.ravel()]
        if not len(free) or self.constraint == constraints.real:
            return jnp.zeros(())
        if self.constraint == constraints.positive:
            return jnp.sum(free)
        if self.constraint.elementwise:
            return jnp.sum(jnp.log(jnp.abs(jax.jvp(natural, (free,), (jnp.ones_like(free),))[1])))
        if isinstance(self.constraint, _TRIANGULAR):
            return jnp.sum(jnp.log(jnp.abs(jax.jacfwd(natural)(free).diagonal())))
        return jnp.linalg.slogdet(jax.jacfwd(natural)(free))[1]

    def directions(self) -> np.ndarray:
        """How all the elements move with each independent one: (size, independent)."""
        moves = np.eye(self.size)[:, self.independent.ravel()]
        if self.constraint.elementwise:
            return moves
        # The elements are tied linearly, so any valid values reveal the ties.
        count = int(self.constraint.independent(self.shape).sum())
        points = np.vstack([np.zeros(count), np.eye(count) / 2])
        with jax.ensure_compile_time_eval():
            build = jax.jit(jax.vmap(lambda u: self.constraint.constrain(u, self.shape).ravel()))
            values = np.asarray(build(points))
        spans = (values[1:] - values[0]).T
        own = self.constraint.independent(self.shape).ravel()
        return np.round(np.linalg.solve(spans[own].T, spans.T).T, 9)[
            :, self.independent.ravel()[own]
        ]

    def holding(self, held: np.ndarray) -> Slot:
        """This slot with the `held` elements fixed."""
        if not held.any():
            return self
        if held.all() or self.constraint.elementwise:
            return _Masked(self, held)
        return (_PartOfSimplex if isinstance(self.constraint, Simplex) else _Tied)(self, held)


class _Masked(Slot):
    """Some elements of an elementwise constraint are fixed, or the whole parameter is."""

    def __init__(self, slot: Slot, held: np.ndarray) -> None:
        super().__init__(slot.name, slot.shape, slot.constraint)
        self.held, self.independent = held, ~held
        self.logarithmic = slot.logarithmic[: self.independent.sum()]

    def constrain(self, free: Array, value: Array) -> Array:
        if self.held.all():
            return value
        return (
            jnp.asarray(value).at[self.independent].set(self.constraint.constrain(free, free.shape))
        )

    def unconstrain(self, value: Array) -> Array:
        if self.held.all():
            return jnp.zeros(0)
        return self.constraint.unconstrain(value[self.independent])

    def directions(self) -> np.ndarray:
        return np.eye(self.size)[:, self.independent.ravel()]


class _PartOfSimplex(Slot):
    """The unfixed elements of each row share what the fixed ones leave."""

    def __init__(self, slot: Slot, held: np.ndarray) -> None:
        super().__init__(slot.name, slot.shape, slot.constraint)
        index = np.arange(self.size).reshape(-1, self.shape[-1])
        rows = [row[~mask] for row, mask in zip(index, held.reshape(index.shape), strict=True)]
        self.rows = [row for row in rows if len(row) > 1]
        moving = np.concatenate([np.zeros(0, int), *self.rows])
        self.held = ~np.isin(index, moving).reshape(self.shape)
        self.independent = ~self.held & ~np.isin(index, [r[-1] for r in self.rows]).reshape(
            self.shape
        )
        self.logarithmic = np.ones(self.independent.sum(), bool)

    def constrain(self, free: Array, value: Array) -> Array:
        width, flat = self.shape[-1], jnp.ravel(value)
        left = 1 - jnp.sum(jnp.where(self.held, value, 0).reshape(-1, width), -1)
        for row in self.rows:
            shares = self.constraint.constrain(free[: len(row) - 1], row.shape)
            flat, free = flat.at[row].set(left[row[0] // width] * shares), free[len(row) - 1 :]
        return flat.reshape(self.shape)

    def unconstrain(self, value: Array) -> Array:
        parts = [self.constraint.unconstrain(jnp.ravel(value)[row]) for row in self.rows]
        return jnp.concatenate([jnp.zeros(0), *parts])

    def directions(self) -> np.ndarray:
        moves = np.eye(self.size)
        for row in self.rows:
            moves[row[-1], row[:-1]] = -1
        return moves[:, self.independent.ravel()]


class _Tied(Slot):
    """Part of a matrix or an ordered vector is fixed. The rest moves freely while it is valid."""

    def __init__(self, slot: Slot, held: np.ndarray) -> None:
        super().__init__(slot.name, slot.shape, slot.constraint)
        moves = slot.directions()
        free = ~moves[held.ravel()].any(0)
        self.moves = moves[:, free]
        self.held = ~np.reshape(self.moves.any(1), self.shape)
        self.independent = slot.independent & ~self.held
        self.logarithmic = np.zeros(free.sum(), bool)

    def constrain(self, free: Array, value: Array) -> Array:
        moved = jnp.where(self.held, value, (self.moves @ free).reshape(self.shape))
        return jnp.where(jnp.isfinite(self.constraint.unconstrain(moved)).all(), moved, jnp.nan)

    def unconstrain(self, value: Array) -> Array:
        return value[self.independent]

    def directions(self) -> np.ndarray:
        return self.moves
