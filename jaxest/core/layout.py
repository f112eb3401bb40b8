"""A model taken apart: named parameters, constants and a static skeleton."""

import dataclasses
import functools
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from jaxest._runtime.tracing import is_array, namespace
from jaxest.core.constraints import Constraint, Correlation, real
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.model import Model
from jaxest.core.restrictions import Tie, tied_elements, with_ties
from jaxest.core.slot import Slot

Params = dict[str, Array]


class Field(NamedTuple):
    """What a leaf of a model is: a 'parameter', a 'constant' or 'static'."""

    role: str
    name: str
    constraint: Constraint
    shape: tuple[int, ...]  # as declared
    stacked: bool = False  # whether an axis of components may come before that shape


def fields_of(model: Any) -> list[tuple[Field, Any]]:
    """Each leaf of the model, unset parameters included, with its description."""
    found = []
    for path, leaf in jax.tree.flatten_with_path(model, is_leaf=lambda x: x is None)[0]:
        node, words, constant, in_model, stacked = model, [], False, False, False
        marks: Mapping[str, Any] = {}
        for key in path:
            if isinstance(key, jax.tree_util.GetAttrKey):
                field = getattr(node, "__dataclass_fields__", {}).get(key.name)
                marks, in_model = field.metadata if field else {}, isinstance(node, Model)
                constant |= "constant" in marks
                stacked |= "stacked" in marks
                words += [] if "unprefixed" in marks else [key.name]
                node = getattr(node, key.name)
            else:
                index = key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key
                words.append(str(index))
                node = node[index] if isinstance(node, (Sequence, Mapping)) else None
        numeric = _is_numeric(leaf) and (in_model or is_array(leaf))
        role = "static"
        if numeric:
            discrete = not in_model and not jnp.issubdtype(leaf.dtype, jnp.floating)
            role = "constant" if constant or discrete else "parameter"
        elif leaf is None and "constraint" in marks and not constant:
            role = "parameter"
        description = Field(
            role, ".".join(words), marks.get("constraint", real), marks.get("shape", ()), stacked
        )
        found.append((description, leaf))
    return found


def _is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, numbers.Real)


def params_of(model: Any) -> dict[str, Any]:
    """The model's parameters by name; None where unset."""
    return {field.name: leaf for field, leaf in fields_of(model) if field.role == "parameter"}


def with_params(model: Any, params: Mapping[str, Any]) -> Any:
    """The model with the named parameters replaced."""
    leaves = [
        params.get(field.name, leaf) if field.role == "parameter" else leaf
        for field, leaf in fields_of(model)
    ]
    return jax.tree.unflatten(jax.tree.structure(model, is_leaf=lambda x: x is None), leaves)


@dataclasses.dataclass(frozen=True)
class Structure:
    """A tree's structure that pickles. Equinox's own holds a marker that loses its identity."""

    treedef: Any

    def __getstate__(self) -> dict[str, Any]:
        return {"example": self.treedef.unflatten(range(self.treedef.num_leaves))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        object.__setattr__(self, "treedef", jax.tree.structure(state["example"]))


class Layout:
    """Where each parameter sits in two flat vectors: natural values and free coordinates.

    An element that is `held` has no free coordinate. It is either `fixed` or `tied`.
    """

    ties: tuple[Tie, ...] = ()
    tied: Any = np.False_

    def __init__(
        self, model: Any, shapes: Mapping[str, tuple[int, ...]] | None = None, fixed: Iterable = ()
    ) -> None:
        """`shapes` gives those of unset parameters, where they are not the declared ones."""
        described = fields_of(model)
        self.structure = Structure(jax.tree.structure(model, is_leaf=lambda x: x is None))
        self.fields = [field for field, _ in described]
        self.static = [leaf if field.role == "static" else None for field, leaf in described]
        self.present = [field for field, leaf in described if leaf is not None]
        self.title = type(model).__name__
        self.constant_ranks = [np.ndim(leaf) for f, leaf in described if f.role == "constant"]
        self.labels = dict(model.element_labels())
        self.unset: list[str] = []
        self.slots: dict[str, Slot] = {}
        for field, leaf in described:
            if field.role != "parameter":
                continue
            if field.name in self.slots:
                raise DataError(f"Two parameters of the model are both named {field.name!r}.")
            self.unset += [field.name] if leaf is None else []
            shape = (shapes or {}).get(field.name, field.shape) if leaf is None else np.shape(leaf)
            if field.shape and shape[-len(field.shape) if field.stacked else 0 :] != field.shape:
                raise ModelError(
                    f"{field.name} is declared with shape {field.shape}, but "
                    f"{'start gives it' if leaf is None else 'its value has'} shape {shape}."
                )
            try:
                self.slots[field.name] = Slot(field.name, shape, field.constraint)
            except ValueError as error:
                hint = " Give it a value, or declare jx.param(..., shape=...)." * (leaf is None)
                raise DataError(f"The parameter {field.name} {error}.{hint}") from None
        sizes = [slot.size for slot in self.slots.values()]
        self.offsets = dict(zip(self.slots, np.cumsum([0, *sizes]).tolist(), strict=False))
        self.size = sum(sizes)
        self._hold(fixed)
        slots = self.slots.values()
        self.held = _joined(slot.held for slot in slots)
        self.independent = _joined(slot.independent for slot in slots)
        self.logarithmic = _joined(slot.logarithmic for slot in slots)
        self.free_size = len(self.logarithmic)

    def _hold(self, fixed: Iterable) -> None:
        held = np.zeros(self.size, bool)
        for entry in fixed:
            if isinstance(entry, Tie):
                self.ties += (entry,)
            else:
                held[self.locate(entry, "fixed")] = True
        self.tied = tied_elements(self, held)
        for name, mask in self.unravel(held | self.tied).items():
            self.slots[name] = self.slots[name].holding(np.asarray(mask))

    @property
    def fixed(self) -> np.ndarray:
        """Which elements are constants."""
        return self.held & ~self.tied

    @property
    def restrictions(self) -> tuple[Any, ...]:
        """The `fixed` argument that makes this layout again, ties included."""
        return *(self.names[k] for k in np.flatnonzero(self.fixed)), *self.ties

    def tie(self, params: Params, constants: Sequence[Any]) -> Params:
        """The parameters, with the tied ones following the others."""
        return with_ties(self, params, constants) if self.ties else params

    @functools.cached_property
    def names(self) -> list[str]:
        """The name of each element, such as 'beta[0]'."""
        found = []
        for name, slot in self.slots.items():
            axes = self.labels.get(name) or ()
            axes = [axes] if axes and not isinstance(axes[0], tuple) else axes
            for index in np.ndindex(slot.shape):
                words = list(map(str, index))
                for axis in range(1, min(len(axes), len(index)) + 1):
                    words[-axis] = axes[-axis][index[-axis]]
                found.append(f"{name}[{', '.join(words)}]" if index else name)
        return found

    @functools.cached_property
    def redundant(self) -> np.ndarray:
        """The diagonal and upper triangle of each correlation matrix, which say nothing new."""
        upper = lambda x: np.broadcast_to(~np.tri(x.shape[-1], k=-1, dtype=bool), x.shape)
        return _joined(
            upper(x) if isinstance(x.constraint, Correlation) else np.zeros(x.shape, bool)
            for x in self.slots.values()
        )

    @functools.cached_property
    def free_names(self) -> tuple[str, ...]:
        return tuple(self.names[k] for k in np.flatnonzero(self.independent))

    @functools.cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper limit of each element."""
        pairs = [slot.constraint.bounds(slot.shape) for slot in self.slots.values()]
        return _joined((p[0] for p in pairs), float), _joined((p[1] for p in pairs), float)

    @functools.cached_property
    def directions(self) -> np.ndarray:
        """How the values move with each independent element: (size, free_size)."""
        return scipy.linalg.block_diag(*(slot.directions() for slot in self.slots.values()))

    @functools.cached_property
    def owners(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of the parameter that each element, and each free coordinate, belongs to."""
        numbers, slots = np.arange(len(self.slots)), self.slots.values()
        return (
            np.repeat(numbers, [slot.size for slot in slots]),
            np.repeat(numbers, [len(slot.logarithmic) for slot in slots]),
        )

    def locate(self, name: Any, role: str = "The name") -> np.ndarray:
        """The positions of a parameter, or of part of it: 'beta', 'beta[0]' or ('beta', 0)."""
        if isinstance(name, tuple) and name and name[0] in self.slots:
            name = f"{name[0]}[{', '.join(str(i) for i in np.ravel(name[1:]))}]"
        if name in self.slots:
            shape = self.slots[name].shape
            return self.offsets[name] + np.arange(self.slots[name].size).reshape(shape)
        if name in self.names:
            return np.array(self.names.index(name))
        if parts := re.fullmatch(r"(.+)\[([-\d,: ]+)\]", str(name)):
            to_slice = lambda text: slice(*(int(t) if t.strip() else None for t in text.split(":")))
            try:
                index = tuple(to_slice(t) if ":" in t else int(t) for t in parts[2].split(","))
                return np.asarray(self.locate(parts[1], role)[index])
            except IndexError, TypeError:
                shape = self.slots[parts[1]].shape
                raise DataError(f"{role}: {name} is out of range for shape {shape}.") from None
        raise DataError(
            f"{role}: the model has no parameter {name!r}. It has {listing(list(self.slots), 12)}."
        )

    def split(self, leaves: Sequence[Any], lead: tuple[int, ...] = ()) -> tuple[Any, tuple]:
        """The flat values (NaN where unset) and the constants, from the model's leaves."""
        params: dict[str, Any] = {
            name: np.full(lead + self.slots[name].shape, np.nan) for name in self.unset
        }
        constants = []
        for field, leaf in zip(self.present, leaves, strict=True):
            if field.role == "parameter":
                params[field.name] = leaf
            elif field.role == "constant":
                constants.append(namespace().asarray(leaf))
        return self.ravel(params, lead), tuple(constants)

    def build(self, params: Mapping[str, Any], constants: Sequence[Any]) -> Any:
        """The model with these parameters and constants."""
        remaining = iter(constants)
        leaves = [
            params[f.name]
            if f.role == "parameter"
            else next(remaining)
            if f.role == "constant"
            else s
            for f, s in zip(self.fields, self.static, strict=True)
        ]
        return self.structure.treedef.unflatten(leaves)

    def ravel(self, params: Mapping[str, Any], lead: tuple[int, ...] = ()) -> Any:
        xp = namespace()
        parts = [xp.asarray(params[n], float).reshape(*lead, s.size) for n, s in self.slots.items()]
        return xp.concatenate([xp.zeros((*lead, 0)), *parts], -1)

    def unravel(self, flat: Any) -> dict[str, Any]:
        """Split the last axis of `flat` into an array for each parameter."""
        lead = flat.shape[:-1]
        return {
            name: flat[..., start : start + slot.size].reshape(lead + slot.shape)[()]
            for (name, slot), start in zip(self.slots.items(), self.offsets.values(), strict=True)
        }

    def unravel_pairs(self, flat: Any) -> dict[str, Any]:
        """Split intervals, of shape (..., size, 2), by parameter."""
        lower, upper = self.unravel(flat[..., 0]), self.unravel(flat[..., 1])
        return {name: namespace().stack([lower[name], upper[name]], -1) for name in lower}

    def flatten(self, model: Any, maker: str = "The method") -> Array:
        """The flat values of a model that the user's code `maker` has returned."""
        params = params_of(model) if isinstance(model, Model) else {}
        for name, slot in self.slots.items():
            if params.get(name) is None or jnp.size(params[name]) != slot.size:
                raise ModelError(
                    f"{maker} must return a {self.title} whose {name} has shape {slot.shape}. "
                    "self.replace(name=value, ...) keeps the other fields."
                )
        return self.ravel(params)

    def constrain(self, free: Array, values: Array) -> Params:
        """The parameters at `free`. Fixed elements come from `values`."""
        params, start = self.unravel(values), 0
        for name, slot in self.slots.items():
            end = start + len(slot.logarithmic)
            params[name], start = slot.constrain(free[start:end], params[name]), end
        return params

    def unconstrain(self, values: Array) -> Array:
        params = self.unravel(jnp.asarray(values))
        parts = [slot.unconstrain(params[name]) for name, slot in self.slots.items()]
        return jnp.concatenate([jnp.zeros(0), *parts])

    def evaluable(self, values: Array) -> Array:
        """The free coordinates of `values`, or of a point just inside if they are on a limit."""
        free = self.unconstrain(values)
        return jnp.where(self.logarithmic, jnp.nan_to_num(free, neginf=-100, posinf=30), free)

    def natural(self, moved: Array, values: Array) -> Params:
        """The parameters in `moved`, with wholly fixed ones kept out of reach of derivatives."""
        params, held = self.unravel(moved), self.unravel(values)
        return {n: held[n] if x.all() else params[n] for n, x in self.unravel(self.fixed).items()}

    def admits(self, values: Array) -> Array:
        """Whether each element meets its constraint. Only a fixed one may lie on a limit."""
        params, checks = self.unravel(values), {}
        for name, slot in self.slots.items():
            value, (lower, upper) = params[name], slot.constraint.bounds(slot.shape)
            inside = (lower <= value) & (value <= upper)
            if slot.constraint.elementwise:
                checks[name] = inside & (slot.held | ((lower < value) & (value < upper)))
                continue
            free = slot.unconstrain(value)
            again = slot.constrain(free, value)
            tied = jnp.abs(again - value) <= 1e-6 * jnp.max(jnp.abs(value))
            checks[name] = inside & jnp.isfinite(free).all() & tied.all()
        found = jnp.concatenate([jnp.ones(0, bool), *(jnp.ravel(c) for c in checks.values())])
        return found | self.tied if self.ties else found


def _joined(parts: Iterable[np.ndarray], dtype: type = bool) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *map(np.ravel, parts)])


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A model without its numbers, as a key for caches."""

    structure: Any
    leaves: tuple[Any, ...]  # (shape, dtype) of each number; anything else in a 1-tuple

    @staticmethod
    def of(leaves: Sequence[Any], structure: Any, lead: int = 0) -> Skeleton:
        """`lead` leading axes of each array are batch axes."""
        describe = lambda x: (x.shape[lead:], x.dtype) if is_array(x) else (x,)
        return Skeleton(structure, tuple(map(describe, leaves)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _skeleton, (Structure(self.structure), self.leaves)

    def model(self) -> Any:
        """A model of this structure, holding zeros."""
        leaves = [np.zeros(*leaf) if len(leaf) == 2 else leaf[0] for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


def _skeleton(structure: Structure, leaves: tuple[Any, ...]) -> Skeleton:
    return Skeleton(structure.treedef, leaves)
