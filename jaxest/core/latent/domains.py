"""What `latent(row)` returns: the values that a latent variable may take in one row."""

import abc
import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.errors import ModelError, check_count
from jaxest.optimize import quadrature
from jaxest.optimize.quadrature import LogIntegrand, Rule

_NODES = {1: 64, 2: 17, 3: 11, 4: 7, 5: 5}  # a side, by dimension


class Domain(eqx.Module):
    """A set of values, reached through a coordinate in which a rule places its nodes."""

    discrete: ClassVar[bool] = True

    @abc.abstractmethod
    def at(self, point: Array) -> tuple[Array, Array | float]:
        """The value at a `point` of the coordinate, and the log of the change in volume."""

    @abc.abstractmethod
    def rule(self, f: LogIntegrand, level: int) -> Rule:
        """Nodes for the integrand whose logarithm is `f(point)`. Each `level` above 0 has more."""


class Finite(Domain):
    """One of a few values.

    Args:
        values: A number k for 0, ..., k - 1, or an array with the values on its first axis.
        allowed: For each value, whether this row allows it. The others are never evaluated.
        observed: The value if this row shows it, and NaN if not.
    """

    values: Array | None
    allowed: Array | None
    size: int = eqx.field(static=True)

    def __init__(self, values: Any, allowed: Any = None, *, observed: Any = None) -> None:
        if isinstance(values, numbers.Integral):
            check_count("The number of latent values", values)
            self.values, self.size = None, int(values)
        else:
            self.values = jnp.asarray(values)
            if self.values.ndim == 0 or len(self.values) == 0:
                raise ModelError(
                    "jx.Finite takes a Python int or a non-empty array of values. If their number "
                    "depends on the row, pass allowed=, or use jx.Count(lower=..., upper=...)."
                )
            self.size = len(self.values)
        if allowed is not None:
            allowed = jnp.asarray(allowed).astype(bool)
            if allowed.shape != (self.size,):
                raise ModelError(
                    f"allowed needs one entry for each of the {self.size} latent values, but has "
                    f"shape {allowed.shape}."
                )
        if observed is not None:
            fits = lambda k: jnp.all((self.at(k)[0] == observed) | jnp.isnan(observed))
            shown = jax.vmap(fits)(jnp.arange(self.size))
            allowed = shown if allowed is None else allowed & shown
        self.allowed = allowed

    def at(self, point: Array) -> tuple[Array, float]:
        return point if self.values is None else self.values[point], 0.0

    def rule(self, f: LogIntegrand, level: int) -> Rule:
        points = jnp.arange(self.size)
        if self.allowed is None:
            return Rule(points, jnp.zeros(self.size))
        points = jnp.where(self.allowed, points, jnp.argmax(self.allowed))
        return Rule(points, jnp.where(self.allowed, 0, -jnp.inf))


def _bounds(lower: Any, upper: Any, observed: Any, shape: Any) -> Sequence[Array]:
    given = (-np.inf if lower is None else lower, np.inf if upper is None else upper)
    shape = jnp.broadcast_shapes(
        (shape,) if isinstance(shape, int) else tuple(shape),
        *(jnp.asarray(x).shape for x in (*given, 0 if observed is None else observed)),
    )
    spread = lambda x: jnp.broadcast_to(jnp.asarray(x, float), shape)
    if observed is None:
        return [spread(x) for x in given]
    return [jnp.where(jnp.isnan(spread(observed)), spread(x), spread(observed)) for x in given]


class Count(Domain):
    """A whole number, which `complete_log_prob` gets as a float.

    Args:
        lower: The least value that this row allows.
        upper: The greatest, if there is one.
        observed: The value if this row shows it, and NaN if not.
        terms: How many terms to sum at first. They follow each row's conditional distribution.
    """

    lower: Array
    upper: Array
    terms: int = eqx.field(static=True)

    def __init__(
        self, lower: Any = 0, upper: Any = None, *, observed: Any = None, terms: int = 128
    ) -> None:
        check_count("terms", terms, 4)
        lower, upper = _bounds(lower, upper, observed, ())
        if lower.size != 1:
            raise ModelError(
                f"jx.Count is a single number, but its bounds have shape {lower.shape}. "
                "Reduce them, as in lower=jnp.max(counts)."
            )
        self.lower, self.upper = jnp.ceil(lower.reshape(())), jnp.floor(upper.reshape(()))
        self.terms = terms

    def at(self, point: Array) -> tuple[Array, float]:
        return point, 0.0

    def rule(self, f: LogIntegrand, level: int) -> Rule:
        return quadrature.over_integers(f, self.lower, self.upper, self.terms * 4**level)


class Continuous(Domain):
    """A real number, or an array of up to five.

    Args:
        lower: The least value that this row allows, for each element. It may be infinite.
        upper: The greatest. An element whose bounds are equal is observed at that value.
        shape: The shape of the variable, if the bounds do not give it.
        observed: The value of each element that this row shows, and NaN for the others.
        nodes: How many nodes to use at first, for each element.
    """

    lower: Array
    upper: Array
    bounded: bool = eqx.field(static=True)
    nodes: int = eqx.field(static=True)
    discrete: ClassVar[bool] = False

    def __init__(
        self,
        lower: Any = None,
        upper: Any = None,
        *,
        shape: int | Sequence[int] = (),
        observed: Any = None,
        nodes: int | None = None,
    ) -> None:
        self.lower, self.upper = _bounds(lower, upper, observed, shape)
        self.bounded = any(x is not None for x in (lower, upper, observed))
        if self.lower.size not in _NODES:
            raise ModelError(
                f"Quadrature reaches {max(_NODES)} latent numbers a row, and this jx.Continuous "
                f"has {self.lower.size}. Integrate some of them out in complete_log_prob."
            )
        self.nodes = _NODES[self.lower.size] if nodes is None else nodes
        check_count("nodes", self.nodes, 2)

    def at(self, point: Array) -> tuple[Array, Array | float]:
        u = point.reshape(self.lower.shape)
        if not self.bounded:
            return u, 0.0
        below, above = self.lower != -jnp.inf, self.upper != jnp.inf
        lower, upper = jnp.where(below, self.lower, 0), jnp.where(above, self.upper, 0)
        seen, both, one = self.lower == self.upper, below & above, below ^ above
        width = jnp.where(both & ~seen, upper - lower, 1)
        distance, share = jnp.exp(jnp.where(one, u, 0)), jax.nn.sigmoid(u)
        z = jnp.where(both, lower + width * share, jnp.where(below, lower + distance, u))
        z = jnp.where(seen, lower, jnp.where(one & above, upper - distance, z))
        volume = jnp.where(both, jnp.log(width) + jax.nn.log_sigmoid(u) * 2 - u, one * u)
        # An observed element gets a coordinate that integrates to one and moves nothing.
        return z, jnp.sum(jnp.where(seen, -(u**2 + math.log(2 * math.pi)) / 2, volume))

    def rule(self, f: LogIntegrand, level: int) -> Rule:
        if self.lower.size == 1:
            return quadrature.over_line(f, self.nodes * 3**level)
        side = math.ceil(self.nodes * 4 ** (level / self.lower.size))
        return quadrature.over_space(f, self.lower.size, min(side, 300))  # weights then underflow


def as_domain(found: Any) -> Domain:
    """What `latent` returned, as a domain."""
    if isinstance(found, Domain):
        return found
    if isinstance(found, (numbers.Integral, list, tuple, range)) or hasattr(found, "shape"):
        return Finite(list(found) if isinstance(found, range) else found)
    raise ModelError(
        "latent(row) must return jx.Finite(...), jx.Count(...), jx.Continuous(...), a number of "
        f"classes or an array of values, but it returned {found!r}."
    )
