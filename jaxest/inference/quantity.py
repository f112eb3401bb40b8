"""What a verb is asked about: some parameters, or a function of the model."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._jaxpr.jaxprs import takes_steps
from jaxest._runtime.traced import Traced
from jaxest._runtime.tracing import namespace, tracing
from jaxest.core.effects.coordinates import blocks_of, centred
from jaxest.core.effects.fields import effects_of
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Mark, Solution
from jaxest.inference.guards import has_estimate, is_robust
from jaxest.inference.steps import missed_slopes
from jaxest.optimize.derivatives import is_reverse, mode_for, slopes_along

_IDENTIFIED = 1e-5  # the share of its terms' variances that a combination on a ridge keeps


@dataclasses.dataclass(frozen=True, eq=False)
class Shape:
    """How a flat vector of results is named, bounded and handed back to the caller."""

    parts: dict[str, tuple[int, ...]]
    several: bool  # whether the caller gets a dict
    lower: np.ndarray
    upper: np.ndarray
    labels: list[str] | None = None

    @functools.cached_property
    def names(self) -> list[str]:
        return self.labels or [
            f"{name}[{', '.join(map(str, index))}]" if index else name
            for name, shape in self.parts.items()
            for index in np.ndindex(shape)
        ]

    def restore(self, flat: Any, trailing: int = 0) -> Any:
        """Split the axis of elements, which has `trailing` axes after it."""
        axis, start, found = flat.ndim - 1 - trailing, 0, {}
        for name, shape in self.parts.items():
            part = flat[(slice(None),) * axis + (slice(start, start + math.prod(shape)),)]
            found[name] = part.reshape(flat.shape[:axis] + shape + flat.shape[axis + 1 :])[()]
            start += math.prod(shape)
        return found if self.several else found[name]


class Quantity(NamedTuple):
    """The elements at `positions` of the model's flat values, or of what `function` returns."""

    shape: Shape
    positions: np.ndarray
    function: Traced | None
    stepwise: bool = False  # whether the function has operations that derivatives cannot see


def quantity_of(fit: Fit, what: Any) -> Quantity:
    """`what` is a name, a function, a list or dict of those, or None for every parameter."""
    layout = fit.layout
    what = list(layout.slots) if what is None else what
    indexed = isinstance(what, tuple) and len(what) > 1 and isinstance(what[1], (int, np.integer))
    several = isinstance(what, (list, tuple, Mapping)) and not indexed
    entries = list(what.values() if isinstance(what, Mapping) else what) if several else [what]
    if not entries:
        raise DataError("Name at least one parameter or function.")
    keys = list(what) if isinstance(what, Mapping) else _keys(entries)
    if any(map(callable, entries)):
        return _traced(fit, dict(zip(map(str, keys), entries, strict=True)), several)
    found = [layout.locate(entry) for entry in entries]
    positions = np.concatenate([np.ravel(position) for position in found])
    parts = {key: position.shape for key, position in zip(keys, found, strict=True)}
    labels = None if isinstance(what, Mapping) else [layout.names[k] for k in positions]
    lower, upper = (bound[positions] for bound in layout.bounds)
    return Quantity(Shape(parts, several, lower, upper, labels), positions, None)


def _keys(entries: list[Any]) -> list[Any]:
    keys = []
    for number, entry in enumerate(entries):
        key = getattr(entry, "__name__", "<") if callable(entry) else entry
        if isinstance(key, tuple):
            key = f"{key[0]}[{', '.join(map(str, key[1:]))}]"
        if callable(entry) and (key.startswith("<") or key in keys):
            key = "value" if len(entries) == 1 else f"value {number}"
        if key in keys:
            raise DataError(f"{key} is named twice.")
        keys.append(key)
    return keys


def _traced(fit: Fit, entries: dict[str, Any], several: bool) -> Quantity:
    layout = fit.layout
    fit.require_unchanged()  # the function may call the model's methods
    results: dict[str, Any] = {}

    def flat(params: dict[str, Array], constants: tuple[Array, ...]) -> Array:
        nonlocal several
        for key, entry in entries.items():
            if callable(entry):
                value = _called(entry, layout.build(params, constants))
            else:
                value = layout.ravel(params)[layout.locate(entry)]
            if isinstance(value, Mapping):
                several = True
                results.update({str(name): _as_array(x) for name, x in value.items()})
            else:
                results[key] = _as_array(value)
        return jnp.concatenate([jnp.ravel(x) for x in results.values()])

    function = Traced.of(flat, *arguments(fit))
    far = np.full(sum(x.size for x in results.values()), np.inf)
    shape = Shape({name: x.shape for name, x in results.items()}, several, -far, far)
    return Quantity(shape, np.arange(len(far)), function, is_stepwise(fit, function))


def is_stepwise(fit: Fit, function: Traced) -> bool:
    """Whether a function of the parameters and more has operations that derivatives cannot see."""
    jaxpr = function.code.jaxpr
    return takes_steps(jaxpr, [k < len(fit.layout.slots) for k in range(len(jaxpr.invars))])


def arguments(fit: Fit) -> tuple[Any, Any]:
    """The shapes of one model's parameters and constants."""
    layout, problem = fit.layout, fit.problems.groups[0]
    params = {n: jax.ShapeDtypeStruct(slot.shape, float) for n, slot in layout.slots.items()}
    constants = tuple(
        jax.ShapeDtypeStruct(x.shape[x.ndim - rank :], x.dtype)
        for x, rank in zip(problem.constants, layout.constant_ranks, strict=True)
    )
    return params, constants


def of_parameters(fn: Callable[[Any], Any], model: Any) -> Any:
    """`fn(model)`, unless the function needs a random effect, whose field is None."""
    failure = None
    try:
        value = fn(model)
        if all(x is not None for x in jax.tree.leaves(value, lambda x: x is None)):
            return value
    except Exception as error:
        failure = error
    if _needs_effects(fn, model):
        raise ModelError(
            f"The function reads a random effect ({listing(list(effects_of(model)))}), which has "
            "a value for each group and is not a parameter. jx.effects(fit) gives those values, "
            "and jx.predict(fit, data, lambda model, row: ...) gives a function of them."
        ) from failure
    if failure:
        raise failure
    return value


def _needs_effects(fn: Callable[[Any], Any], model: Any) -> bool:
    """Whether a function that failed works once the effects have values."""
    with contextlib.suppress(Exception):  # it then has another fault, which is the one to show
        if blocks := blocks_of(model):
            found = jax.tree.leaves(fn(centred(model, blocks)), lambda x: x is None)
            return all(x is not None for x in found)
    return False


def _called(fn: Callable[[Any], Any], model: Any) -> Any:
    try:
        return of_parameters(fn, model)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise ModelError(
            "The function is differentiated, so it must use jax.numpy on the model's fields, "
            "not math, NumPy, float or an if."
        ) from error


def _as_array(value: Any) -> Array:
    try:
        return jnp.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise ModelError(
            "The function must return a number, an array or a dict of them, "
            f"but it returned a {type(value).__name__}."
        ) from error


def evaluate(problem: Problem, values: Array, function: Traced) -> Array:
    """The function at these flat values."""
    return function(problem.layout.unravel(values), problem.constants)


def differentiate(problem: Problem, values: Array, function: Traced) -> tuple[Array, Array]:
    """The function, and its derivatives in each flat value."""
    layout = problem.layout
    at = lambda moved: function(layout.natural(moved, values), problem.constants)
    value = at(values)
    mode = mode_for(function.operations)
    backward = is_reverse(mode) or (mode == "mixed" and 4 * value.size < layout.size)
    gradient = (jax.jacrev if backward else jax.jacfwd)(at)(values)
    return value, jnp.where(layout.fixed, 0, gradient)


def information_factor(problem: Problem, solution: Solution, _: None = None) -> Array:
    """A root of the covariance that the likelihood gives, whatever errors the fit carries."""
    natural = lambda free: problem.layout.ravel(problem.params(free))
    return slopes_along(natural, solution.free, solution.basis, "forward")


def by_likelihood(fit: Fit) -> Fit:
    """The fit with the covariance that its likelihood gives."""
    solution = fit.dense
    if fit.sandwich is not None:
        solution = solution._replace(factor=fit.sandwich.factor)
    elif is_robust(fit):  # it was stored by release 0.1
        solution = solution._replace(factor=fit.map(information_factor, None, solution))
    return dataclasses.replace(
        fit, solution=solution, errors=Fit.errors, sandwich=None, adjust=False
    )


class Linear(NamedTuple):
    """A quantity at the estimate. `slopes @ slopes.T` is its covariance, where it has one."""

    value: Any
    slopes: Any
    flat: Any  # it moves along a ridge
    limited: Any  # it depends on an element that is on a boundary
    stepping: Any = False  # its derivative misses how it moves, so `slopes` come from its values
    coarse: Any = False  # its steps are too large for that
    singular: Any = False  # the sandwich cannot estimate its variance
    df: Any = None  # of its t limits; None for normal limits

    @property
    def root(self) -> Any:
        """`slopes`, with NaN for each element that has no Wald error."""
        invalid = (
            self.flat | self.limited | self.coarse | self.singular | (self.value != self.value)
        )
        return namespace().where(invalid[..., None], np.nan, self.slopes)


def linearise(fit: Fit, quantity: Quantity) -> Linear:
    """The delta method."""
    xp, (_, positions, function, stepwise) = namespace(), quantity
    solution, sandwich = fit.dense, fit.sandwich
    if sandwich is not None:
        linear = linearise(by_likelihood(fit), quantity)
        return linear._replace(
            slopes=linear.slopes @ sandwich.root,
            singular=sandwich.withholds(linear.slopes) & ~linear.flat & ~linear.limited,
            df=sandwich.degrees_of_freedom(linear.slopes),
        )
    on_ridge = solution.marks == Mark.FLAT
    on_limit = (solution.marks != Mark.REGULAR) & ~on_ridge
    known = lambda value: xp.where(has_estimate(fit)[..., None], value, np.nan)
    if function is None:
        value, slopes = known(fit.flat_params[..., positions]), solution.factor[..., positions, :]
        return Linear(value, slopes, on_ridge[..., positions], on_limit[..., positions])

    value, gradient = fit.map(differentiate, function, solution.values)
    if tracing() or on_limit.any():
        exact = fit.map(differentiate, function, fit.flat_params)[0]
        value = xp.where(xp.isnan(exact), value, exact)
    with np.errstate(all="ignore"):
        limited = ((gradient != 0) & on_limit[..., None, :]).any(-1)
        flat = xp.zeros_like(limited)
        if tracing() or on_ridge.any():
            factor = by_likelihood(fit).solution.factor
            terms = gradient**2 @ xp.where(on_ridge, (factor**2).sum(-1), 0)[..., None]
            ridge_part = xp.where(on_ridge[..., None, :], gradient, 0) @ factor
            flat = (ridge_part**2).sum(-1) > _IDENTIFIED * terms[..., 0]
        linear = Linear(known(value), gradient @ solution.factor, flat, limited)
        if not stepwise:
            return linear
        missed, stepping, coarse = missed_slopes(fit, function, linear.slopes)
        return linear._replace(slopes=linear.slopes + missed, stepping=stepping, coarse=coarse)


def values_at(fit: Fit, quantity: Quantity, members: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The quantity at each row of `values`, with the constants of these members of the batch."""
    if quantity.function is None:
        return values[:, quantity.positions]
    return fit.problems.map(evaluate, members, values, quantity.function)
