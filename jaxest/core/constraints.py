"""Constraints: smooth maps from free coordinates onto the values that a parameter may take."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.optimize.linalg import cholesky_pair

Shape = tuple[int, ...]


class Constraint(abc.ABC):
    """Subclass this to write a constraint that acts on each element alone.

    Give `constrain` and its inverse, and set `lower` and `upper` to the limits it approaches.
    One that ties elements together also overrides `independent` and `bounds`.
    """

    lower: float = -math.inf
    upper: float = math.inf
    elementwise: bool = True

    @abc.abstractmethod
    def constrain(self, free: Array, shape: Shape) -> Array:
        """The value of this `shape` that the flat vector `free` of coordinates stands for."""

    @abc.abstractmethod
    def unconstrain(self, value: Array) -> Array:
        """The flat vector of free coordinates of `value`."""

    def independent(self, shape: Shape) -> np.ndarray:
        """In this `shape`, marks the elements of which the rest are linear functions."""
        return np.ones(shape, bool)

    def logarithmic(self, shape: Shape) -> np.ndarray:
        """For a value of this `shape`, marks the free coordinates that meet a limit at infinity."""
        return np.ones(self.independent(shape).sum(), bool)

    def bounds(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper limit of each element, as two arrays of this `shape`."""
        return np.full(shape, float(self.lower)), np.full(shape, float(self.upper))

    def __str__(self) -> str:
        return f"within its constraint, {type(self).__name__}"


@dataclasses.dataclass(frozen=True)
class Interval(Constraint):
    """Each element lies between `lower` and `upper`, either of which may be infinite."""

    lower: float
    upper: float

    def __post_init__(self) -> None:
        if not self.lower < self.upper:
            raise ValueError(f"An interval needs lower < upper, not ({self.lower}, {self.upper}).")

    def constrain(self, free: Array, shape: Shape) -> Array:
        free = free.reshape(shape)
        match math.isfinite(self.lower), math.isfinite(self.upper):
            case True, True:
                return self.lower + (self.upper - self.lower) * jax.nn.sigmoid(free)
            case True, False:
                return self.lower + jnp.exp(free)
            case False, True:
                return self.upper - jnp.exp(-free)
        return free

    def unconstrain(self, value: Array) -> Array:
        logs = [jnp.log(value - self.lower)] if math.isfinite(self.lower) else []
        logs += [-jnp.log(self.upper - value)] if math.isfinite(self.upper) else []
        return jnp.ravel(sum(logs[1:], logs[0]) if logs else value)

    def logarithmic(self, shape: Shape) -> np.ndarray:
        return np.full(math.prod(shape), self != real)

    def __str__(self) -> str:
        if self in (real, positive):
            return "finite" if self == real else "positive"
        return f"strictly between {self.lower:g} and {self.upper:g}"


@dataclasses.dataclass(frozen=True, eq=False)
class Between(Constraint):
    """Each element lies between `low` and `high`, which may be traced. None is no limit."""

    low: Array | None
    high: Array | None

    @property
    def _unit(self) -> tuple[Interval, Any, Any]:
        """The interval that a shift and a factor turn into this one."""
        if self.low is None or self.high is None:
            return (positive, self.high, -1) if self.low is None else (positive, self.low, 1)
        return unit_interval, self.low, self.high - self.low

    def constrain(self, free: Array, shape: Shape) -> Array:
        unit, shift, factor = self._unit
        return shift + factor * unit.constrain(free, shape)

    def unconstrain(self, value: Array) -> Array:
        unit, shift, factor = self._unit
        return unit.unconstrain((value - shift) / factor)


@dataclasses.dataclass(frozen=True)
class Simplex(Constraint):
    """Positive elements that sum to one along the last axis."""

    lower: float = 0.0
    upper: float = 1.0
    elementwise = False

    def constrain(self, free: Array, shape: Shape) -> Array:
        # Stick breaking, in logs so that tiny weights keep their digits. Zero is the centre.
        size = shape[-1]
        odds = free.reshape(*shape[:-1], size - 1) - np.log(np.arange(size - 1, 0, -1))
        taken = jax.nn.log_sigmoid(odds)
        none = jnp.zeros((*shape[:-1], 1), free.dtype)
        left = jax.nn.log_sigmoid(-odds) @ np.triu(np.ones((size - 1, size)), 1).astype(free.dtype)
        return jnp.exp(jnp.concatenate([taken, none], -1) + left)

    def unconstrain(self, value: Array) -> Array:
        size = value.shape[-1]
        left = value @ np.tril(np.ones((size, size - 1)), -1).astype(value.dtype)
        return jnp.ravel(jnp.log(value[..., :-1] / left * np.arange(size - 1, 0, -1)))

    def independent(self, shape: Shape) -> np.ndarray:
        _require(len(shape) >= 1, self, shape)
        return np.broadcast_to(np.arange(shape[-1]) < shape[-1] - 1, shape)

    def __str__(self) -> str:
        return "a vector of positive numbers that sum to 1"


@dataclasses.dataclass(frozen=True)
class Ordered(Constraint):
    """Strictly increasing along the last axis."""

    elementwise = False

    def constrain(self, free: Array, shape: Shape) -> Array:
        free = free.reshape(shape)
        return jnp.cumsum(jnp.concatenate([free[..., :1], jnp.exp(free[..., 1:])], -1), -1)

    def unconstrain(self, value: Array) -> Array:
        return jnp.concatenate([value[..., :1], jnp.log(jnp.diff(value))], -1).ravel()

    def logarithmic(self, shape: Shape) -> np.ndarray:
        _require(len(shape) >= 1, self, shape)
        return np.broadcast_to(np.arange(shape[-1]) > 0, shape).ravel()

    def __str__(self) -> str:
        return "a strictly increasing vector"


@dataclasses.dataclass(frozen=True)
class PositiveDefinite(Constraint):
    """Symmetric positive definite on the last two axes: L D L', with D on the log scale."""

    elementwise = False

    def constrain(self, free: Array, shape: Shape) -> Array:
        packed = _lower_triangle(free, shape, 0)
        unit = jnp.tril(packed, -1) + np.eye(shape[-1], dtype=free.dtype) * jnp.ones_like(packed)
        pivots = jnp.exp(jnp.diagonal(packed, axis1=-2, axis2=-1))
        return (unit * pivots[..., None, :]) @ unit.mT

    def unconstrain(self, value: Array) -> Array:
        factor = cholesky(value)
        roots = jnp.diagonal(factor, axis1=-2, axis2=-1)[..., None, :]
        diagonal = np.broadcast_to(np.eye(value.shape[-1], dtype=bool), value.shape)
        packed = jnp.where(diagonal, 2 * jnp.log(roots), factor / roots)
        return packed[self.independent(value.shape)]

    def independent(self, shape: Shape) -> np.ndarray:
        _require(len(shape) >= 2 and shape[-1] == shape[-2], self, shape)
        return np.broadcast_to(np.tri(shape[-1], dtype=bool), shape)

    def logarithmic(self, shape: Shape) -> np.ndarray:
        return np.broadcast_to(np.eye(shape[-1], dtype=bool), shape)[self.independent(shape)]

    def bounds(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        lower = np.where(np.eye(shape[-1]), 0, -np.inf)
        return np.broadcast_to(lower, shape), np.full(shape, np.inf)

    def __str__(self) -> str:
        return "a symmetric positive definite matrix"


@dataclasses.dataclass(frozen=True)
class Correlation(Constraint):
    """A correlation matrix on the last two axes, built from its partial correlations."""

    lower: float = -1.0
    upper: float = 1.0
    elementwise = False

    def constrain(self, free: Array, shape: Shape) -> Array:
        packed = _lower_triangle(free, shape, -1)
        eye = np.broadcast_to(np.eye(shape[-1], dtype=bool), shape)
        shrink = jnp.log(2.0) - jnp.logaddexp(packed, -packed)  # log sqrt(1 - tanh^2)
        factor = jnp.where(eye, 1, jnp.tanh(packed)) * jnp.exp(jnp.cumsum(shrink, -1) - shrink)
        return jnp.where(eye, 1, factor @ factor.mT)

    def unconstrain(self, value: Array) -> Array:
        factor, below = cholesky(value), self.independent(value.shape)
        left = jax.lax.cumsum(factor**2, value.ndim - 1, reverse=True)
        return jnp.arctanh(factor[below] / jnp.sqrt(left[below]))

    def independent(self, shape: Shape) -> np.ndarray:
        _require(len(shape) >= 2 and shape[-1] == shape[-2], self, shape)
        return np.broadcast_to(np.tri(shape[-1], k=-1, dtype=bool), shape)

    def __str__(self) -> str:
        return "a positive definite correlation matrix"


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor of each matrix on the last two axes."""
    return jnp.vectorize(lambda m: cholesky_pair(m)[0].T, signature="(n,n)->(n,n)")(matrix)


def _lower_triangle(free: Array, shape: Shape, diagonal: int) -> Array:
    """An array with `free` in its lower triangles and zeros elsewhere."""
    inside = np.broadcast_to(np.tri(shape[-1], k=diagonal, dtype=bool), shape)
    source = np.where(inside, np.cumsum(inside).reshape(shape), 0)
    return jnp.concatenate([jnp.zeros(1, free.dtype), free])[source]


def _require(fits: bool, constraint: Constraint, shape: Shape) -> None:
    if not fits:
        raise ValueError(f"must be {constraint}, but has shape {shape}")


def interval(lo: float, hi: float) -> Interval:
    """The constraint that each element lies strictly between two limits.

    Args:
        lo: The lower limit, which may be infinite.
        hi: The upper limit, which may be infinite.

    Returns:
        A constraint for `jx.param`.

    Raises:
        ValueError: Unless `lo < hi`.
    """
    return Interval(float(lo), float(hi))


real = Interval(-math.inf, math.inf)
positive = Interval(0.0, math.inf)
unit_interval = Interval(0.0, 1.0)
simplex = Simplex()
ordered = Ordered()
positive_definite = PositiveDefinite()
correlation = Correlation()
