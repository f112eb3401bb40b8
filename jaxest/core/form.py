"""What tracing a model on data of some shape reveals. It is found once and cached."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.latent import derived_uses, has_latent, places_nodes
from jaxest.core.layout import Layout, Skeleton, params_of
from jaxest.numerics.jaxprs import equations, used_inputs
from jaxest.solvers.derivatives import Mode

MISSING_INDEX = -(2**31)  # stands for NaN in a column of whole numbers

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


def is_rowwise(model: Any) -> bool:
    """Whether the model's likelihood is the sum of its `log_prob` over rows."""
    return not (model.defines("log_likelihood") or model.defines("log_likelihood_terms"))


def scalar(value: Any, method: str) -> Array:
    """`value` as a scalar, or an error that explains what `method` should return."""
    if value is None or isinstance(value, (tuple, list, dict)) or jnp.size(value) != 1:
        found = f"shape {jnp.shape(value)}" if hasattr(value, "shape") else type(value).__name__
        advice = (
            "It gets one row, and jaxest sums over the rows. If a row is a vector, sum over its "
            "elements; if the data hold several datasets, pass batched=True"
            if method == "log_prob"
            else "Sum its terms"
        )
        raise ModelError(f"{method} must return a scalar, but it returned {found}. {advice}.")
    return jnp.reshape(value, ()).astype(float)


def log_density(model: Any, data: Any, rowwise: bool) -> Array:
    """The log density of a row, or of the whole data."""
    if rowwise:
        return scalar(model.log_prob(data), "log_prob")
    if model.defines("log_likelihood"):
        return scalar(model.log_likelihood(data), "log_likelihood")
    return jnp.sum(model.log_likelihood_terms(data))


def started(model: Any, data: Any, key: Array) -> Mapping[str, Any]:
    """The parameters that the model's own `start` proposes."""
    proposal = model.start(data, key)
    if not hasattr(proposal, "defines"):
        raise ModelError("start must return a model: use self.replace(name=value, ...).")
    return {name: value for name, value in params_of(proposal).items() if value is not None}


def analyse(
    skeleton: Skeleton, structure: Any, leaves: tuple[Any, ...], fixed: tuple, rows: int
) -> tuple[Form, int] | Exception:
    """The form and the size of its largest intermediate, or the error that tracing met."""
    try:
        return _analyse(skeleton, structure, leaves, fixed, rows)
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


@functools.lru_cache(maxsize=256)
def _analyse(
    skeleton: Skeleton, structure: Any, leaves: tuple[Any, ...], fixed: tuple, rows: int
) -> tuple[Form, int]:
    model = skeleton.model()
    rowwise = is_rowwise(model)
    arrays = tuple(k for k, leaf in enumerate(leaves) if isinstance(leaf, Column))
    lead = (rows,) if rowwise else ()
    shaped = lambda lead: [jax.ShapeDtypeStruct(lead + leaves[k][0], leaves[k][1]) for k in arrays]
    blank = Form(None, structure, leaves, arrays, rowwise, False, False, 1, "mixed", False, 0)  # type: ignore[arg-type]
    numbers, static = eqx.partition(model, eqx.is_array)
    used = np.zeros(len(arrays), bool)

    def trace(fn: Any, lead: tuple[int, ...], *args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(
            lambda args, columns: fn(*args, blank.assemble(columns)), return_shape=True
        )(args, shaped(lead))
        used[:] |= used_inputs(jaxpr.jaxpr)[len(jaxpr.jaxpr.invars) - len(arrays) :]
        return jaxpr.jaxpr, shapes

    shapes = {}
    needs_start = model.revises_start or any(value is None for value in params_of(model).values())
    if needs_start and model.defines("start"):
        begin = lambda numbers, data: started(eqx.combine(numbers, static), data, jax.random.key(0))
        shapes = {name: value.shape for name, value in trace(begin, lead, numbers)[1].items()}
    layout = Layout(model, shapes, fixed)
    values, constants = layout.split(jax.tree.leaves(model))
    build = lambda values, constants: layout.build(layout.unravel(values), constants)
    density = lambda v, c, data: log_density(build(v, c), data, rowwise)
    jaxpr, _ = trace(density, (), values, constants)
    for hook, whole in (("in_support", False), ("expected_stats", False), ("e_step", True)):
        if model.defines(hook):
            method = lambda v, c, data, hook=hook: getattr(build(v, c), hook)(data)
            method = method if whole or rowwise else jax.vmap(method, (None, None, 0))
            trace(method, lead if whole else (), values, constants)
    if rowwise and has_latent(model):
        trace(lambda v, c, row: derived_uses(build(v, c), row), (), values, constants)

    found = list(equations(jaxpr))
    names = {equation.primitive.name for equation in found}
    sequential = bool(names & {"scan", "while"})
    mode: Mode = "mixed"
    if "custom_vjp_call" in names:
        mode = "reverse"
    elif "while" in names or layout.free_size <= (8 if sequential else 3):
        mode = "forward"
    sizes = [math.prod(getattr(v.aval, "shape", ())) for e in found for v in e.outvars]
    kept = tuple(k for k, needed in zip(arrays, used, strict=True) if needed)
    width = sum(math.prod(leaves[k].shape) for k in kept)
    approximate = any(map(places_nodes, found))
    if approximate:  # each node needs room of its own
        width += max(sizes)
    form = Form(
        layout, structure, leaves, kept, rowwise, model.accepts_missing, model.defines("canonical"),
        model.default_restarts if needs_start else 1, mode, sequential,
        max(width, 1) + (layout.free_size if rowwise else 0), approximate, 0, needs_start,
    )  # fmt: skip
    return form, max(sizes, default=1)
