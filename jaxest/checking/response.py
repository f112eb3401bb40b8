"""The response in a row, and its distribution there, whatever wraps or mixes the family."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import log_expit

from jaxest.core.data.columns import column_keys
from jaxest.core.hooks import MISFITS
from jaxest.core.problem import Problem
from jaxest.inference.bootstrap.parametric import Extras, drawn_columns
from jaxest.models import families
from jaxest.models.censoring import tails
from jaxest.models.censoring.data import Between, Flagged
from jaxest.models.censoring.summation import summation_rule
from jaxest.models.families.trials import Trials
from jaxest.models.mixture.model import Mixture
from jaxest.models.wrapper import Wrapper, has_tails
from jaxest.models.zero_inflated import ZeroInflated
from jaxest.optimize.control import when
from jaxest.special.elementary import log1mexp

_USUAL_NAMES = ("y", "value")
_SAME_MASS = 1e-5  # between a log density and the log of a step in the distribution function
_FAR = 36.0  # minus the log of a tail that a sum can neglect
_RESOLVED = 4e9  # roundings of one, in a tail that its complement gives to nine digits
_NODES = np.arange(-20, 21) / 5  # of the tanh-sinh rule
_UNSETTLED = 1e-4  # the share of a variance in the outermost nodes, if it does not exist

# The general rules take thousands of evaluations a row, so the families of a GLM skip them.
_VARIANCES: dict[type, Callable[[Any, Any], Array]] = {
    families.Normal: lambda m, _: m.scale**2,
    families.Exponential: lambda m, _: 1 / m.rate**2,
    families.Gamma: lambda m, _: m.shape / m.rate**2,
    families.Poisson: lambda m, _: m.rate,
    families.NegativeBinomial: lambda m, _: m.mean * (1 + m.dispersion * m.mean),
    families.Bernoulli: lambda m, _: m.p * (1 - m.p),
    families.Binomial: lambda m, trials: trials * m.p * (1 - m.p),
}


class Place(NamedTuple):
    """Where the response is, for a model that reads its rows by itself."""

    leaf: int | None
    alone: bool  # whether the likelihood reads nothing else


def place_of(problem: Problem, extras: Extras) -> Place:
    """The only column; else the one that the model declares, or draws; else one named 'y'."""
    problem = problem.pooled()
    used, model = problem.form.used, problem.model(problem.layout.unravel(problem.values))
    if len(used) == 1:
        return Place(used[0], True)
    found: list[int] = []
    if model.defines("response_values") and not isinstance(model, Wrapper):
        declared = jax.tree.leaves(model.response_values(problem.data()))
        same = lambda x: any(np.array_equal(x, y, equal_nan=True) for y in declared)
        found = [k for k, x in zip(used, problem.columns, strict=True) if same(x)]
        return Place(found[0] if len(found) == 1 else None, False)
    if not isinstance(model, Wrapper):
        with contextlib.suppress(*MISFITS):  # it has no sampler, or that needs a design
            draw = lambda p, extras: drawn_columns(p, p, extras, jax.random.key(0))
            found = [used[k] for k in jax.eval_shape(draw, problem, extras)]
    keys = column_keys(problem.form.structure)
    found = found or [k for k in used if keys[k] in _USUAL_NAMES]
    return Place(found[0] if len(found) == 1 else None, False)


@dataclasses.dataclass(frozen=True)
class Response:
    """One row's response under `family`. It lives only within a trace.

    Attributes:
        value: The response, or a point within its bounds if it is censored.
        row_with: Makes what the family's `log_prob` takes, from any value.
        tail_with: Likewise for its tails. None if it has none that can be used.
        censoring: Whether the value is exact, and otherwise the bounds (lower, upper].
        parts: The response under each component, if the family is a mixture.
    """

    family: Any
    value: Array
    row_with: Callable[[Array], Any]
    tail_with: Callable[[Array], Any] | None
    censoring: tuple[Any, Array, Array] | None = None
    parts: tuple[Response, ...] = ()
    trials: Any = 1.0

    @property
    def discrete(self) -> bool | None:
        return self.family.discrete

    @property
    def has_tails(self) -> bool:
        return all(x.has_tails for x in self.parts) if self.parts else self.tail_with is not None

    @property
    def exact_value(self) -> Array:
        """The value, or NaN if it is censored."""
        return jnp.where(self.censoring is None or self.censoring[0], self.value, jnp.nan)

    def defines(self, method: str) -> bool:
        """As a model does, so that what `tails` does with a family it does with a response."""
        return bool(self.parts) or self.family.defines(method)

    def log_prob(self, x: Array) -> Array:
        if self.parts:
            return self._mixed([part.log_prob(x) for part in self.parts])
        return jnp.reshape(self.family.log_prob(self.row_with(x)), ())

    def log_cdf(self, x: Array) -> Array:
        if self.parts:
            return self._mixed([tails.log_cdf(part, x) for part in self.parts])  # type: ignore[arg-type]
        return self._tail(self.family.log_cdf, x, -jnp.inf)

    def log_sf(self, x: Array) -> Array:
        if self.parts:
            return self._mixed([tails.log_sf(part, x) for part in self.parts])  # type: ignore[arg-type]
        return self._tail(self.family.log_sf, x, 0.0)

    def _tail(self, hook: Callable[[Any], Array], x: Array, below: float) -> Array:
        """A formula for a positive variable need not hold below zero."""
        found = jnp.reshape(hook(self.tail_with(x)), ())  # type: ignore[misc]
        return jnp.where(jnp.isnan(found) & (x <= 0), below, jnp.minimum(found, 0))

    def _mixed(self, logs: list[Array]) -> Array:
        return jax.nn.logsumexp(jnp.stack(logs) + jnp.log(self.family.weights))

    def both_tails(self: Any, x: Array) -> Array:
        """log P(Y <= x) and log P(Y > x), where `x` may be infinite."""
        inner = jnp.where(jnp.isinf(x), self.value, x)
        lower = tails.log_cdf(self, inner)
        # A tail may take a continued fraction, so the other is its complement where that will do.
        far = ~(lower < -_RESOLVED * jnp.finfo(lower.dtype).eps)
        upper = when(far, lambda _, x: tails.log_sf(self, x), log1mexp(lower), inner)
        found = jnp.stack([lower, upper])
        return jnp.where(jnp.isinf(x), jnp.log(jnp.stack([x > 0, x < 0]) * 1.0), found)

    def is_count(self: Any) -> Any:
        """A model that does not say is discrete where its density is the step of its tails."""
        if self.discrete is not None:
            return self.discrete
        step = tails.log_between(self, self.value - 1, self.value)
        return (self.value % 1 == 0) & (jnp.abs(step - self.log_prob(self.value)) < _SAME_MASS)

    def bounds(self) -> Array:
        """The interval (lower, upper] that the row shows. An exact value's holds any atom."""
        info = jnp.finfo(self.value.dtype)
        gap = jnp.where(self.is_count(), 1, jnp.abs(self.value) * info.eps + info.tiny)
        exact = jnp.stack([self.value - gap, self.value])
        if self.censoring is None:
            return exact
        return jnp.where(self.censoring[0], exact, jnp.stack(self.censoring[1:]))

    def moments(self: Any) -> tuple[Array, Array]:
        """The mean and the variance, which is NaN if the tails are too heavy for one."""
        if self.parts:
            means, variances = jnp.array([part.moments() for part in self.parts]).T
            mean = self.family.weights @ means
            return mean, self.family.weights @ (variances + (means - mean) ** 2)
        if isinstance(self.family, ZeroInflated):
            mean, variance = dataclasses.replace(self, family=self.family.family).moments()
            zero = self.family.zero
            return (1 - zero) * mean, (1 - zero) * (variance + zero * mean**2)
        if known := _VARIANCES.get(type(self.family)):
            mean = self.family.expected_value(self.row_with(self.value))
            return mean, known(self.family, self.trials)
        if self.discrete is not None:
            return self._summed() if self.discrete else self._integrated()
        both = map(jnp.stack, (self._summed(), self._integrated()))
        mean, variance = jnp.where(self.is_count(), *both)
        return mean, variance

    def _quantiles(self: Any, below: Any, above: Any) -> Array:
        return jax.vmap(lambda *logs: tails.quantile(self, *logs))(below, above)

    def _summed(self) -> tuple[Array, Array]:
        ends = self._quantiles(np.array([-_FAR, 0]), np.array([0, -_FAR]))
        x, weights = summation_rule(*jnp.ceil(ends - _SAME_MASS))
        logs = jnp.where(weights > 0, jnp.log(weights) + jax.vmap(self.log_prob)(x), -jnp.inf)
        shares = jax.nn.softmax(jnp.where(jnp.isnan(logs), -jnp.inf, logs))
        return shares @ x, shares @ (x - shares @ x) ** 2

    def _integrated(self) -> tuple[Array, Array]:
        below, above = (log_expit(sign * np.pi * np.sinh(_NODES)) for sign in (1, -1))
        x, shares = self._quantiles(below, above), np.cosh(_NODES) * np.exp(below + above)
        shares = shares / shares.sum()
        squares = shares * (x - shares @ x) ** 2
        settled = squares[0] + squares[-1] < _UNSETTLED * squares.sum()
        return shares @ x, jnp.where(settled, squares.sum(), jnp.nan)


def response_of(model: Any, row: Any, place: Place) -> Response | None:
    """The response in a `row`; None if there is no telling which part of the row that is."""
    if not isinstance(model, Wrapper):
        return _under(model, row, place)
    family, response = model.given(row), model.read(row)
    if not isinstance(response, (Flagged, Between)):
        return _under(family, response, place)
    censoring = response.is_exact(), *response.bounds(family.family, family.inclusive)
    found = _under(family.family, response.point(), place)
    return found and dataclasses.replace(found, censoring=censoring)


def _under(family: Any, given: Any, place: Place) -> Response | None:
    """`given` is what the family's `log_prob` takes."""
    if isinstance(family, Mixture):
        parts: Any = tuple(response_of(part, given, place) for part in family.components)
        return dataclasses.replace(parts[0], family=family, parts=parts) if all(parts) else None
    if isinstance(family, Trials):
        value, trials = family._counts(given)
        paired = lambda x: (x, trials) if family.n is None else x
        return Response(family, value, paired, paired, trials=trials)
    leaves, structure = jax.tree.flatten(given)
    if (leaf := 0 if len(leaves) == 1 else place.leaf) is None:
        return None
    value = jnp.asarray(leaves[leaf], float)
    # A model that indexes with its response reads it as an integer.
    cast = lambda x: jnp.asarray(x, jnp.result_type(leaves[leaf]))
    row_with = lambda x: jax.tree.unflatten(
        structure, [*leaves[:leaf], cast(x), *leaves[leaf + 1 :]]
    )
    if value.ndim or not has_tails(family):
        return Response(family, value, row_with, None)
    if not isinstance(given, (Mapping, tuple)):
        return Response(family, value, row_with, row_with)
    # Tails take the bare value. They must take the row if they depend on its covariates.
    tail = family.log_cdf if family.defines("log_cdf") else family.log_sf
    for tail_with in [cast] * place.alone + [row_with]:
        with contextlib.suppress(*MISFITS):
            jax.eval_shape(lambda x, make=tail_with: tail(make(x)), value)
            return Response(family, value, row_with, tail_with)
    return Response(family, value, row_with, None)
