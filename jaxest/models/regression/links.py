"""Link functions: the scale on which a parameter is linear in the covariates."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from jaxest.core.constraints import Constraint, positive, real, simplex, unit_interval
from jaxest.core.errors import ModelError
from jaxest.extend import listing
from jaxest.special import log1mexp_of_log, log_ndtr, sigmoid


@dataclasses.dataclass(frozen=True)
class Link:
    """A link function of your own, for `Regression`.

    Args:
        link: Maps a parameter to its linear predictor.
        inverse: Maps that back.
        lower, upper: The limits of the values that `inverse` returns.
        logit: For a probability, its log odds from the predictor. That keeps the digits that a
            probability near one has lost.
    """

    link: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    lower: float = -math.inf
    upper: float = math.inf
    logit: Callable[[Array], Array] | None = None


def _same(x: Array) -> Array:
    return x


def _log(x: Array) -> Array:
    return jnp.log(x)


def _exp(x: Array) -> Array:
    return jnp.exp(x)


def _logit(p: Array) -> Array:
    return special.logit(p)


def _expit(x: Array) -> Array:
    return sigmoid(x)


def _probit(p: Array) -> Array:
    return special.ndtri(p)


def _normal_cdf(x: Array) -> Array:
    return special.ndtr(x)


def _normal_odds(x: Array) -> Array:
    return log_ndtr(x) - log_ndtr(-x)


def _cloglog(p: Array) -> Array:
    return jnp.log(-jnp.log1p(-p))


def _gumbel_cdf(x: Array) -> Array:
    return -jnp.expm1(-jnp.exp(x))


def _gumbel_odds(x: Array) -> Array:
    return log1mexp_of_log(x) + jnp.exp(x)


def _reciprocal(x: Array) -> Array:
    return 1 / x


def _log_ratios(probs: Array) -> Array:
    return jnp.log(probs[..., 1:] / probs[..., :1])


def _softmax(x: Array) -> Array:
    return jax.nn.softmax(jnp.concatenate([jnp.zeros_like(x[..., :1]), x], -1))


# The functions above are module-level so that a link still equals itself after pickling.
LINKS = {
    "identity": Link(_same, _same),
    "log": Link(_log, _exp, 0.0),
    "logit": Link(_logit, _expit, 0.0, 1.0, _same),
    "probit": Link(_probit, _normal_cdf, 0.0, 1.0, _normal_odds),
    "cloglog": Link(_cloglog, _gumbel_cdf, 0.0, 1.0, _gumbel_odds),
    "inverse": Link(_reciprocal, _reciprocal),
    "softmax": Link(_log_ratios, _softmax, 0.0, 1.0),
}
_DEFAULTS = ((real, "identity"), (positive, "log"), (unit_interval, "logit"), (simplex, "softmax"))


@dataclasses.dataclass(frozen=True)
class _FreeCoordinates:
    """The link that a constraint's own map gives."""

    constraint: Constraint

    def link(self, value: Array) -> Array:
        free = self.constraint.unconstrain(value)
        return free.reshape(value.shape) if self.constraint.elementwise else free

    def inverse(self, free: Array) -> Array:
        shape = free.shape if self.constraint.elementwise else self._shape(free.size)
        return self.constraint.constrain(free.ravel(), shape)

    def _shape(self, count: int) -> tuple[int, ...]:
        side = math.isqrt(2 * count)
        for shape in ((count,), (count + 1,), (side, side), (side + 1, side + 1)):
            try:
                if self.constraint.independent(shape).sum() == count:
                    return shape
            except ValueError:  # the constraint takes another number of axes
                continue
        raise ModelError(f"No value that is {self.constraint} has {count} free elements.")

    @property
    def lower(self) -> float:
        return self.constraint.lower

    @property
    def upper(self) -> float:
        return self.constraint.upper

    logit = None


def choose_link(choice: str | Link | None, constraint: Constraint) -> Any:
    """The link of this name, or by default the one that maps onto the constraint."""
    if choice is None:
        default = next((name for known, name in _DEFAULTS if known == constraint), None)
        return LINKS[default] if default else _FreeCoordinates(constraint)
    if isinstance(choice, Link):
        return choice
    if not isinstance(choice, str) or choice not in LINKS:
        names = listing([repr(name) for name in LINKS], len(LINKS))
        raise ModelError(f"There is no link {choice!r}. There are {names}; jx.Link makes others.")
    return LINKS[choice]
