"""Parameters that a fit does not choose: those fixed at values, and those tied to others."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.tracing import namespace, tracing
from jaxest.core.constraints import Constraint, Simplex
from jaxest.core.data.columns import Unreadable, as_column
from jaxest.core.errors import DataError, ModelError
from jaxest.core.slot import Slot

if TYPE_CHECKING:
    from jaxest.core.layout import Layout, Params

_ROUND_TRIP = 1e-6  # how far a valid vector or matrix may move on its way through its coordinates


@dataclasses.dataclass(frozen=True, eq=False)
class Tie:
    """The elements that `name` locates are `fn(model)`."""

    name: Any
    fn: Callable[[Any], Any]

    @property
    def _identity(self) -> tuple[Any, ...]:
        """A lambda in a loop is a new object each time, which should not cost a compilation."""
        fn = self.fn
        if not inspect.isfunction(fn):
            return self.name, id(fn)
        defaults = *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()
        cells = fn.__closure__ or ()
        return self.name, *map(id, (fn.__code__, fn.__globals__, *cells, *defaults))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tie) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


def restrictions(fixed: Any, tied: Any = None) -> tuple[Any, ...]:
    """What a `Layout` holds: the names that are `fixed`, and a `Tie` for each that is `tied`."""
    names = () if fixed is None else (fixed,) if isinstance(fixed, str) else tuple(fixed)
    if tied is None:
        return names
    if not (isinstance(tied, Mapping) and all(map(callable, tied.values()))):
        raise DataError(
            "tied maps names to functions of the model, as in {'scale': lambda m: m.loc / 2}. "
            "Constants go in fixed=."
        )
    return *names, *(Tie(name, fn) for name, fn in tied.items())


def tied_elements(layout: Layout, fixed: np.ndarray) -> np.ndarray:
    """Which elements the layout's ties set. None of them may be among those `fixed`."""
    tied = np.zeros(layout.size, bool)
    for tie in layout.ties:
        where = layout.locate(tie.name, "tied")
        if (fixed | tied)[where].any():
            raise DataError(f"{tie.name} is tied, so it cannot also be fixed or tied again.")
        slot = _slot_at(layout, where)
        if not slot.constraint.elementwise and where.size < slot.size:
            raise DataError(
                f"The elements of {slot.name} must be {slot.constraint} together, so it can be "
                "tied only as a whole."
            )
        tied[where] = True
    return tied


def _slot_at(layout: Layout, where: np.ndarray) -> Slot:
    first = np.ravel(where)[0]
    return next(x for n, x in layout.slots.items() if first < layout.offsets[n] + x.size)


def with_ties(layout: Layout, params: Params, constants: Any) -> Params:
    """The parameters with each tied one worked out in turn; NaN where it breaks its constraint."""
    params = dict(params)

    def put(tie: Tie, value: Any) -> None:
        where = layout.locate(tie.name)
        slot = _slot_at(layout, where)
        flat = jnp.ravel(jnp.asarray(params[slot.name], float))
        params[slot.name] = (
            flat.at[where - layout.offsets[slot.name]].set(value).reshape(slot.shape)
        )

    for tie in layout.ties:  # so that one which reads itself, or a later one, gives no number
        put(tie, jnp.nan)
    for tie in layout.ties:
        where, model = layout.locate(tie.name), layout.build(params, constants)
        try:
            value = jnp.broadcast_to(jnp.asarray(tie.fn(model), float), where.shape)
        except ModelError:
            raise
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The function for the tied {tie.name} must return numbers of shape {where.shape}, "
                "by jax.numpy and not by math, NumPy, float or an if."
            ) from error
        put(tie, jnp.where(_meets(_slot_at(layout, where).constraint, value), value, jnp.nan))
    return params


def _meets(constraint: Constraint, value: Array) -> Any:
    if constraint.elementwise:
        lower, upper = constraint.bounds(value.shape)
        return (lower <= value) & (value <= upper)
    again = constraint.constrain(constraint.unconstrain(value), value.shape)
    return (jnp.abs(again - value) <= _ROUND_TRIP * jnp.abs(value).max()).all()


def with_fixed(layout: Layout, values: Any, fixed: Any) -> Any:
    """The flat values, with those that a dict `fixed` gives. Other fixed ones must be set."""
    if not isinstance(fixed, Mapping):
        if unset := [n for n in layout.unset if layout.fixed[layout.locate(n)].any()]:
            raise DataError(
                f"{unset[0]} is fixed, so the model needs a value for it. "
                "Or give one in a dict: fixed={name: value}."
            )
        return values
    xp, named = namespace(), np.zeros(layout.size, bool)
    given = xp.zeros(layout.size)
    for name, value in fixed.items():
        where = layout.locate(name, "fixed")
        if named[where].any():
            raise DataError(f"fixed gives {name} more than one value.")
        own = np.isin(np.arange(layout.size), where)
        places = np.zeros(layout.size, int)
        places[np.ravel(where)] = np.arange(where.size)
        given, named = xp.where(own, _numbers(name, value, where.shape)[places], given), named | own
    params, given, masks = map(layout.unravel, (values, given, named))
    for name, slot in layout.slots.items():
        if masks[name].any() and not (slot.constraint.elementwise or masks[name].all()):
            params[name] = _completed(slot, params[name], given[name], masks[name])
        params[name] = xp.where(masks[name], given[name], params[name])
    return layout.ravel(params, values.shape[:-1])


def _numbers(name: Any, value: Any, shape: tuple[int, ...]) -> Any:
    """One entry of `fixed` as a flat array."""
    if callable(value):
        raise DataError(f"fixed holds numbers. For a function, write tied={{{name!r}: ...}}.")
    numbers = as_column(value)
    if isinstance(numbers, Unreadable) or not (tracing() or (numbers == numbers).all()):
        raise DataError(f"fixed needs a number for {name}, and has {value!r}.")
    try:
        return namespace().broadcast_to(numbers.astype(float), shape).ravel()
    except ValueError:
        raise DataError(
            f"fixed gives {name} a value of shape {numbers.shape}, but it has shape {shape}."
        ) from None


def _completed(slot: Slot, value: Any, given: Any, named: np.ndarray) -> Any:
    """A simplex or a matrix whose other elements make room for those `given`."""
    xp, constraint = namespace(), slot.constraint
    whole = Slot(slot.name, slot.shape, constraint)
    centre = xp.asarray(constraint.constrain(jnp.zeros(len(whole.logarithmic)), slot.shape))
    value = xp.where(xp.isnan(value), centre, value)
    if isinstance(constraint, Simplex):
        total = lambda x, mask: xp.where(mask, x, 0).sum(-1, keepdims=True)
        return value * (1 - total(given, named)) / total(value, ~named | named.all(-1)[..., None])
    moves, lead = whole.directions(), value.shape[: value.ndim - len(slot.shape)]
    change = (given - value).reshape(*lead, -1)[..., named.ravel()]
    return value + (change @ (moves @ np.linalg.pinv(moves[named.ravel()])).T).reshape(value.shape)
