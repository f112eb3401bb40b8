"""Draw datasets from a model."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.kernels import call_current
from jaxest._runtime.tracing import is_tracer, tracing
from jaxest._types import Data, Seed
from jaxest.core.data.columns import as_arrays
from jaxest.core.data.frames import (
    Unreadable,
    as_table,
    categories_of,
    collected,
    is_series,
    values_of,
)
from jaxest.core.data.snapshot import snapshot
from jaxest.core.effects.draws import Chains, draw_effects
from jaxest.core.effects.fields import effects_of, with_effects
from jaxest.core.effects.labels import with_numeric_labels
from jaxest.core.errors import DataError, ModelError, check_count, listing
from jaxest.core.keys import key_data, key_for
from jaxest.core.layout import fields_of
from jaxest.core.model import Model


def simulate(model: Any, key: Seed = None, n: int | None = None, design: Data = None) -> Data:
    """Draw one dataset.

    Args:
        model: A model with every parameter set, or a single fit. Or a single posterior: the
            rows then share one draw of the parameters.
        key: A JAX key or an integer seed.
        n: The number of rows, if there is no design.
        design: A dataset of covariates and censoring limits, with one row for each row to draw.
            Columns that the model draws are added to it, or replace those of the same name.

    Returns:
        An array or a table with rows on the first axis, which a fit takes as it is.

    Raises:
        DataError: If a parameter is unset or outside its constraint, or the sampler needs a design.
        ModelError: If the model has no sampler.
    """
    model = model if isinstance(model, Model) else _fitted(model, key)
    _check_parameters(model)
    if n is not None and not isinstance(n, (int, np.integer, float)):
        n, design = None, n  # a design given by position
    if n is not None:
        check_count("n", n)
    given = design = collected(design)
    if design is not None:
        model, design = model.prepare_data(design)
    arrays = None if design is None else as_arrays(with_numeric_labels(model, design))
    drawn = call_current(_draw, model, key_data(key), None if n is None else int(n), arrays)
    # A fit prepares its data again, except under a trace, where it needs a formula's matrix.
    again = not tracing() and all(isinstance(as_table(x), Mapping) for x in (given, design))
    return _with_design(drawn, given if again else design)


def draw(
    model: Any,
    key: Array,
    n: int | None = None,
    design: Any = None,
    effects: Any = None,
    chains: Chains | None = None,
    block: int | None = None,
) -> Any:
    """The traceable core of `simulate`. `key` is a JAX key, and `design` a pytree of arrays.

    Random effects are drawn too, along any `chains`, unless `effects` has their values by row.
    Rows are drawn a `block` at a time, or else all together.
    """
    if n is None and design is None:
        raise DataError("Give n, the number of rows to draw, or a design with their covariates.")
    if model.defines("sample_data"):
        return _merged(design, model.sample_data(key, n if design is None else design))
    if not model.defines("sample"):
        raise ModelError(
            f"{type(model).__name__} cannot be simulated. Define sample(key, row=None), "
            "or sample_data(key, design) if its rows are dependent."
        )
    has_effects = bool(effects_of(model))
    if design is None and n is not None and not has_effects:
        return _without_design(model, jax.random.split(key, n))
    leaves, structure = jax.tree.flatten(design)
    lengths = {len(x) for x in leaves if np.ndim(x)} | ({n} if n else set())
    if len(lengths) != 1:
        raise DataError(
            "The design's columns, and n if it is given, must agree on the number of rows, "
            f"but give {listing(sorted(lengths)) or 'none'}."
        )
    rows = lengths.pop()
    # A scalar, such as one censoring time, holds for every row.
    spread = lambda x: x if np.ndim(x) else jnp.broadcast_to(x, (rows,))
    design = jax.tree.unflatten(structure, map(spread, leaves))
    values: dict[str, Array] = {}
    if has_effects:
        key, other = jax.random.split(key)
        values = effects or draw_effects(model, other, design, rows, chains)
    reads_row = design is not None and len(inspect.signature(model.sample).parameters) > 1

    def one(key: Array, row: Any, values: dict[str, Array]) -> Any:
        own = with_effects(model, values) if values else model
        return own.sample(key, row) if reads_row else own.sample(key)

    each = _in_blocks(one, block) if block and rows > block else jax.vmap(one)
    try:
        return _merged(design, each(jax.random.split(key, rows), design, values))
    except KeyError as error:
        if not isinstance(design, Mapping) or error.args[0] in design:
            raise
        raise DataError(
            f"{type(model).__name__}.sample reads {error}, which is not a column of the design. "
            "Pass it in design=."
        ) from error


def _in_blocks(fn: Callable[..., Any], block: int) -> Callable[..., Any]:
    """As `jax.vmap(fn)`, which also returns a column that passes through as the same object."""

    def mapped(*args: Any) -> Any:
        passed: dict[int, Any] = {}

        def one(own: tuple[Any, ...]) -> Any:
            whole = dict(zip(map(id, jax.tree.leaves(own)), jax.tree.leaves(args), strict=True))
            leaves = jax.tree.leaves(found := fn(*own))
            passed.update({k: whole[id(x)] for k, x in enumerate(leaves) if id(x) in whole})
            return found

        leaves, structure = jax.tree.flatten(lax.map(one, args, batch_size=block))
        return jax.tree.unflatten(structure, [passed.get(k, x) for k, x in enumerate(leaves)])

    return mapped


def _check_parameters(model: Model) -> None:
    """A parameter may lie on its limit, as a weight of zero does, but not beyond it."""
    parameters = [(field, leaf) for field, leaf in fields_of(model) if field.role == "parameter"]
    if unset := [field.name for field, leaf in parameters if leaf is None]:
        raise DataError(f"To simulate, the model needs a value for {listing(unset)}.")
    for field, leaf in parameters:
        if is_tracer(leaf):
            continue
        value = np.asarray(leaf)
        lower, upper = field.constraint.bounds(value.shape)
        if not ((lower <= value) & (value <= upper)).all():
            raise DataError(f"To simulate, {field.name} must be {field.constraint}, not {value}.")


def _without_design(model: Any, keys: Array) -> Any:
    try:
        return jax.vmap(model.sample)(keys)
    except TypeError as error:
        if "NoneType" not in str(error) and "'row'" not in str(error):
            raise
        raise DataError(
            f"{type(model).__name__}.sample reads its row, so it needs design=, a dataset with "
            "the covariates or censoring limits of the rows to draw."
        ) from error


def _merged(design: Any, drawn: Any) -> Any:
    both = isinstance(design, Mapping) and isinstance(drawn, Mapping)
    return {**design, **drawn} if both else drawn


def _fitted(fit: Any, key: Seed) -> Model:
    if hasattr(fit, "sample_model"):
        return fit.sample_model(key)
    if not isinstance(getattr(fit, "model", None), Model):
        raise ModelError(
            f"simulate takes an instance of jx.Model, a fit or a posterior, not {fit!r}."
        )
    if getattr(fit, "batched", False):
        raise DataError("simulate takes one fit. Pick one from the batch, as in fits[0].")
    fit.require_unchanged()
    return fit.model


def _draw(model: Any, key: Array, n: int | None, design: Any) -> Any:
    """A dataset, with None for each column of the design that was not drawn."""
    drawn = draw(model, key_for(key), n, design)
    if not (isinstance(drawn, dict) and isinstance(design, dict)):
        return drawn
    return {name: None if x is design.get(name) else x for name, x in drawn.items()}


def _with_design(data: Any, design: Any) -> Any:
    """`data` with the design's other columns as they were given. A kernel would convert them."""
    if not (isinstance(data, dict) and isinstance(table := as_table(design), Mapping)):
        return data
    # Only its own type keeps a category's levels, and their order.
    own = lambda x: (
        values_of(x) if (is_series(x) or isinstance(x, list)) and not categories_of(x) else x
    )
    given = {name: x for name, x in table.items() if not isinstance(x, Unreadable)}
    kept = {name: own(x) for name, x in given.items() if data.get(name) is None}
    return {name: x for name, x in data.items() if x is not None} | snapshot(kept, ())
