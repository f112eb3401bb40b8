"""What tracing a model on data of some shape reveals. Equal traces give one form."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._jaxpr.jaxprs import equations, numbers_computed, used_inputs
from jaxest._runtime.code import is_built_in
from jaxest._runtime.fingerprint import Fingerprint
from jaxest.core.effects.coordinates import Block
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.hooks import Hooks, is_rowwise, trace_hooks, unchanged
from jaxest.core.latent.marginal import places_nodes
from jaxest.core.layout import Layout, Skeleton
from jaxest.optimize.derivatives import Mode, mode_for

MISSING_INDEX = -(2**31)  # stands for NaN in a column of whole numbers
_MOST_FORMS = 256

_BRANCHING = (
    "{name} uses an array's value in Python (an if, a while, and, or, max, float, math or NumPy), "
    "which JAX cannot trace. Choose between values with jnp.where(condition, a, b), combine "
    "conditions with & and |, and use jax.numpy functions. A setting to branch on belongs in a "
    "field annotated int, bool or str."
)
_TRACING_ERRORS = (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError,
                   jax.errors.TracerIntegerConversionError)  # fmt: skip


class Column(NamedTuple):
    """A leaf of the data as the model sees it: one row of it, unless the data are taken whole."""

    shape: tuple[int, ...]
    dtype: type


class Recipe(NamedTuple):
    """All that a form depends on, apart from the model's code."""

    skeleton: Skeleton
    structure: Any
    leaves: tuple[Any, ...]  # a Column, or a Python value that is passed as it is
    fixed: tuple
    rows: int  # how many rows to trace a row model's whole-data methods with

    @property
    def arrays(self) -> list[int]:
        return [k for k, leaf in enumerate(self.leaves) if isinstance(leaf, Column)]

    def trace(self) -> Hooks:
        """Trace the model's code as it stands now."""
        model, arrays = self.skeleton.model(), self.arrays

        def assemble(columns: list[Any]) -> Any:
            given = dict(zip(arrays, columns, strict=True))
            return self.structure.unflatten(given.get(k, x) for k, x in enumerate(self.leaves))

        columns = [self.leaves[k] for k in arrays]
        row, rows = (
            [jax.ShapeDtypeStruct(lead + shape, dtype) for shape, dtype in columns]
            for lead in ((), (self.rows,) * is_rowwise(model))
        )
        return trace_hooks(model, self.fixed, assemble, row, rows)


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """The static part of a problem. It compares by identity, which keeps `jit` calls quick."""

    layout: Layout
    structure: Any
    leaves: tuple[Any, ...]  # a Column, or a Python value that is passed as it is
    used: tuple[int, ...]  # the leaves that the model reads
    rowwise: bool  # whether the likelihood is a sum over independent rows
    accepts_missing: bool
    has_labels: bool  # whether components can be put in a standard order
    restarts: int
    mode: Mode
    sequential: bool  # whether the likelihood loops, so that wide lanes pay
    row_work: int
    approximate: bool = False  # whether the likelihood has a sum or quadrature that may be coarse
    refinement: int = 0  # how many times that has been given more nodes
    needs_start: bool = False  # whether the model's own start has a say
    recipe: Recipe | None = None
    fingerprint: Fingerprint | None = None  # of the model's code, unless all of it is jaxest's
    row_cost: int = 1  # how many numbers the likelihood computes for a row
    unimodal: bool = False
    effects: tuple[Block, ...] = ()
    quadratic: bool = False  # whether the log joint density is quadratic in the effects
    labels_read: tuple[str, ...] = ()  # the effects' columns that the model also computes with
    of_rows: Form | None = None  # the form of a row, where effects have been integrated out

    def checked_fingerprints(self) -> list[Fingerprint]:
        """Refuse to go on if the model's code is no longer what was traced."""
        if self.recipe is None or self.fingerprint is None:
            return []
        retrace = self.recipe.trace
        return [unchanged(self.fingerprint, lambda: retrace().fingerprint, self.layout.title)]

    @functools.lru_cache(maxsize=_MOST_FORMS)  # noqa: B019
    def holding(self, names: tuple[str, ...]) -> Form:
        """The form in which these parameters are fixed too, at the problem's values."""
        assert self.recipe is not None
        shapes = {name: slot.shape for name, slot in self.layout.slots.items()}
        layout = Layout(self.recipe.skeleton.model(), shapes, (*self.recipe.fixed, *names))
        return dataclasses.replace(self, layout=layout)

    def assemble(self, columns: Sequence[Any], lead: tuple[int, ...] = ()) -> Any:
        """A row, or with `lead` several, from the used columns. Zeros stand for the others."""
        given = dict(zip(self.used, columns, strict=True))
        leaves = [
            given[k] if k in given
            else jnp.zeros(lead + leaf.shape, leaf.dtype) if isinstance(leaf, Column)
            else leaf
            for k, leaf in enumerate(self.leaves)
        ]  # fmt: skip
        return jax.tree.unflatten(self.structure, leaves)


def is_missing(column: Any) -> Any:
    """Which elements of a column are missing."""
    return column == MISSING_INDEX if column.dtype.kind == "i" else column != column


def analyse(recipe: Recipe) -> tuple[Form, int] | Exception:
    """The form and the size of its largest intermediate, or the error that tracing met."""
    skeleton, structure, leaves, *_ = recipe
    try:
        if _is_built_in(skeleton) and is_built_in(recipe.fixed):
            return _built_in_form(recipe)
        hooks = recipe.trace()
        return _form(_Traces(recipe, hooks.fingerprint, hooks))
    except _TRACING_ERRORS as error:
        failure = ModelError(_BRANCHING.format(name=type(skeleton.model()).__name__))
        failure.__cause__ = error
        return failure
    except KeyError as error:
        tree = jax.tree.unflatten(structure, leaves)
        if not isinstance(tree, dict) or error.args[0] in tree:
            return error
        return DataError(
            f"The model reads {error.args[0]!r}, which is not a column of the data. "
            f"They have {listing([repr(key) for key in tree], 12)}."
        )
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        return error


@functools.lru_cache(maxsize=_MOST_FORMS)
def _is_built_in(skeleton: Skeleton) -> bool:
    return is_built_in(skeleton.model())


@functools.lru_cache(maxsize=_MOST_FORMS)
def _built_in_form(recipe: Recipe) -> tuple[Form, int]:
    return _form.__wrapped__(_Traces(recipe, None, recipe.trace()))


@dataclasses.dataclass(frozen=True)
class _Traces:
    recipe: Recipe
    fingerprint: Fingerprint | None
    hooks: Hooks = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=_MOST_FORMS)
def _form(traces: _Traces) -> tuple[Form, int]:
    recipe, hooks = traces.recipe, traces.hooks
    layout, needs_start, readers = hooks.layout, hooks.needs_start, hooks.readers
    model, leaves, arrays = recipe.skeleton.model(), recipe.leaves, recipe.arrays
    rowwise, operations = is_rowwise(model), readers[0].fingerprint.operations
    inputs = [used_inputs(reader.closed.jaxpr) for reader in readers]
    used = np.any([flags[len(flags) - len(arrays) :] for flags in inputs], 0)
    sequential, mode = bool(operations & {"scan", "while"}), mode_for(operations)
    if mode == "mixed" and not hooks.effects and layout.free_size <= (8 if sequential else 3):
        mode = "forward"
    found = list(equations(jaxpr := readers[0].closed.jaxpr))
    of_row = [not rowwise] * (len(jaxpr.invars) - len(arrays)) + [True] * len(arrays)
    sizes = [math.prod(getattr(v.aval, "shape", ())) for e in found for v in e.outvars]
    kept = tuple(k for k, needed in zip(arrays, used, strict=True) if needed)
    width = sum(math.prod(leaves[k].shape) for k in kept)
    approximate = any(map(places_nodes, found))
    if approximate:  # each node needs room of its own
        width += max(sizes)
    form = Form(
        layout, recipe.structure, leaves, kept, rowwise, model.accepts_missing,
        model.defines("canonical"), model.default_restarts if needs_start else 1, mode, sequential,
        max(width, 1) + (layout.free_size if rowwise else 0), approximate, 0, needs_start,
        recipe, traces.fingerprint, max(numbers_computed(jaxpr, of_row), 1), bool(model.unimodal),
        hooks.effects, hooks.quadratic, hooks.labels_read,
    )  # fmt: skip
    return form, max(sizes, default=1)
