"""The incomplete gamma and beta functions on the log scale, with derivatives in every argument.

One continued fraction, that of DiDonato and Morris (1992), serves both. It is written in the
reciprocals of the shapes, so that the gamma function is the beta function at b = infinity.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erfc
from jax.typing import ArrayLike

from jaxest.special.elementary import half_deviance, log1mexp
from jaxest.special.gamma import log_gamma_peak
from jaxest.special.rules import as_float, looping

_MOST_TERMS = 5000


class Point(NamedTuple):
    """The arguments of I_x(a, b), with y = 1 - x, in a form that stays finite as a shape grows."""

    over_a: Any
    over_b: Any
    ay: Any
    bx: Any
    x: Any
    y: Any

    @property
    def is_low(self) -> Array:
        """Whether the fraction for the lower tail is the one that converges quickly."""
        return jnp.signbit((self.bx + self.x) - (self.ay + self.y))

    @property
    def is_central(self) -> Array:
        """Whether both shapes are so large, and x so near the mean, that neither fraction does."""
        precision = self.over_a + self.over_b
        return (precision < 1e-6) & ((self.bx - self.ay) ** 2 * precision < 4)


def _log_fraction(point: Point) -> Array:
    """log(x^a y^b / B(a, b)) less the log of the nearer tail."""
    low = point.is_low
    pick = lambda first, second: jnp.where(low, first, second)
    over_a, bx = pick(point.over_a, point.over_b), pick(point.bx, point.ay)
    x, y = pick(point.x, point.y), pick(point.y, point.x)
    lead = pick(point.ay, point.bx) - bx + 1
    first = lead / (1 + over_a)

    def level(n: Array, remaining: Array) -> tuple[Array, Array]:
        """The n-th numerator and denominator. `remaining` is (b - n) x."""
        shrink = 1 / (1 + (2 * n - 1) * over_a)
        shared = n * remaining * shrink
        top = shared * shrink * (1 + (n - 1) * over_a) * (x + over_a * (bx + (n - 1) * x))
        rest = (1 + n * over_a) / (1 + (2 * n + 1) * over_a) * (lead + n * (1 + y))
        return top, n + shared * over_a + rest

    # A cheap pass forwards counts the terms. At a whole b the fraction ends early, but its
    # derivatives do not, so that factor is kept away from zero.
    def count(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        n, previous, change = state
        remaining = bx - (n + 1) * x
        top, bottom = level(n + 1, jnp.where(jnp.abs(remaining) < x / 2, x / 2, remaining))
        ratio = bottom + top / previous
        return n + 1, ratio, change * jnp.abs(top / (previous * ratio))

    def unsettled(state: tuple[Array, Array, Array]) -> Array:
        return (state[2] > jnp.finfo(lead.dtype).eps / 16) & ~point.is_central

    going = lambda state: unsettled(state).any() & (state[0] < _MOST_TERMS)
    start = jnp.zeros((), lead.dtype), first, jnp.ones_like(first)
    counted = lax.while_loop(going, lambda s: lax.stop_gradient(count(s)), lax.stop_gradient(start))

    def fold(state: tuple[Array, Array]) -> tuple[Array, Array]:
        n, rest = state
        top, bottom = level(n, bx - n * x)
        return n - 1, top / (bottom + rest)

    rest = lax.while_loop(lambda s: s[0] > 0, fold, (counted[0] + 2, jnp.zeros_like(first)))[1]
    return jnp.where(unsettled(counted), jnp.nan, jnp.log(first + rest))


def _central_score(point: Point) -> Array:
    """The normal score of the lower tail: a saddle-point expansion, good to min(a, b)^(-3/2)."""
    precision = point.over_a + point.over_b
    p, q = point.over_b / precision, point.over_a / precision
    root = jnp.sqrt(precision)
    score = (point.bx - point.ay) * root
    v = score * root
    bend = 2 / 3 * (p - q) + v * ((q**3 + p**3) / 2 - 2 / 5 * v * (q**4 - p**4))
    change = v * bend  # of the deviance, relative to its quadratic approximation
    return score * jnp.sqrt(1 + change) - bend * root / 2 * (1 - change + 23 / 24 * change**2)


def _log_nearer(point: Point) -> Array:
    """The log of the nearer tail; less log(x^a y^b / B(a, b)), unless the point is central."""
    score = _central_score(point) * jnp.where(point.is_low, -1, 1)
    return jnp.where(
        point.is_central, jnp.log(erfc(score / math.sqrt(2)) / 2), -_log_fraction(point)
    )


class Tails:
    """The tails of a distribution that is an incomplete beta function of its arguments.

    `locate` maps the arguments to a `Point`. The loop is differentiated in those arguments.
    """

    def __init__(self, locate: Callable[..., Point]) -> None:
        self.locate = locate
        self.log_nearer = looping(lambda *args: _log_nearer(locate(*args)))

    def log_tail(self, log_kernel: Array, *args: Array, upper: bool) -> Array:
        """The log of I_x(a, b), or of its complement, given log(x^a y^b / B(a, b))."""
        point = self.locate(*args)
        nearer = jnp.where(point.is_central, 0, log_kernel) + self.log_nearer(*args)
        direct = point.is_low != upper
        return jnp.where(direct, nearer, log1mexp(jnp.where(direct, -1, nearer)))


def with_ends(log_tail: Array, below: Array, above: Array, upper: bool) -> Array:
    """A log tail probability, with its exact values below and above the support."""
    empty, full = (above, below) if upper else (below, above)
    return jnp.where(empty, -jnp.inf, jnp.where(full, 0.0, log_tail))


_GAMMA = Tails(lambda a, x: Point(1 / a, 0.0, a, x, 0.0, 1.0))
_BETA = Tails(lambda a, b, x: Point(1 / a, 1 / b, a * (1 - x), b * x, x, 1 - x))


def log_gamma_tail(a: ArrayLike, x: ArrayLike, upper: bool) -> Array:
    """`log_gammaincc` if `upper`, and otherwise `log_gammainc`."""
    a, x = as_float(a), as_float(x)
    below, above = x == 0, x == jnp.inf
    x = jnp.where(below | above, 0.125, x)
    kernel = log_gamma_peak(a) - half_deviance(a, x)
    return with_ends(_GAMMA.log_tail(kernel, a, x, upper=upper), below, above, upper)


def log_beta_tail(a: ArrayLike, b: ArrayLike, x: ArrayLike, upper: bool) -> Array:
    """`log_betaincc` if `upper`, and otherwise `log_betainc`."""
    a, b, x = as_float(a), as_float(b), as_float(x)
    below, above = x == 0, x == 1
    x, total = jnp.where(below | above, 0.125, x), a + b
    deviance = half_deviance(a, total * x) + half_deviance(b, total * (1 - x))
    kernel = log_gamma_peak(a) + log_gamma_peak(b) - log_gamma_peak(total) - deviance
    return with_ends(_BETA.log_tail(kernel, a, b, x, upper=upper), below, above, upper)


def log_gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """The log of the regularised lower incomplete gamma function, P(a, x)."""
    return log_gamma_tail(a, x, upper=False)


def log_gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """The log of the regularised upper incomplete gamma function, 1 - P(a, x)."""
    return log_gamma_tail(a, x, upper=True)


def log_betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The log of the regularised incomplete beta function, I_x(a, b)."""
    return log_beta_tail(a, b, x, upper=False)


def log_betaincc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The log of 1 - I_x(a, b)."""
    return log_beta_tail(a, b, x, upper=True)
