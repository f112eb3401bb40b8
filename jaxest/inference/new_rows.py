"""Read new rows as a fit read its own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._runtime.batch import take
from jaxest.core.data.columns import as_arrays
from jaxest.core.data.frames import collected, in_order, is_frame, names_of
from jaxest.core.layout import fields_of
from jaxest.estimate.fit import Fit
from jaxest.inference.refits import first_model


class Encodings(NamedTuple):
    """Rows as several models of a batch encode them, each with centres or knots of its own.

    The axis of encodings follows that of the rows. A model knows its own by its constants.
    """

    rows: Any
    constants: tuple[Any, ...]


def _constants(model: Any) -> tuple[Any, ...]:
    return tuple(leaf for field, leaf in fields_of(model) if field.role == "constant")


def like_source(fit: Fit, data: Any) -> Any:
    """A frame with its columns in the order of the fit's, for a model that reads it as a matrix."""
    source = None if fit.source is None else fit.source.data
    source = source[0] if isinstance(source, list) else source
    return in_order(collected(data), names_of(source)) if is_frame(source) else data


def _as_read(fit: Fit, data: Any) -> Any:
    """The data as a matrix, if that is how the model read the fit's frame."""
    if not (
        is_frame(data) and jax.tree_util.treedef_is_leaf(fit.problems.groups[0].form.structure)
    ):
        return data
    columns: Mapping = as_arrays(data := like_source(fit, data))
    return np.column_stack([columns[name] for name in names_of(data)])


def distinct_members(fit: Fit) -> list[int]:
    """One member of a batch for each way in which its models may encode data."""
    first = first_model(fit)
    if not (fit.batched and _constants(first) and first.defines("prepare_data")):
        return [0]
    constants = [np.asarray(x) for x in _constants(fit.model)]
    return list({b"".join(x[k].tobytes() for x in constants): k for k in range(len(fit))}.values())


def encoded_rows(fit: Fit, data: Any, cast: Callable[[Any], Any]) -> Any:
    """New data as each of the fit's models prepares them. `cast` makes rows of prepared data."""
    data, first = collected(data), first_model(fit)
    rows = lambda model: cast(_as_read(fit, model.prepare_data(data)[1]))
    if len(chosen := distinct_members(fit)) == 1:
        return rows(first)
    constants = [np.asarray(x) for x in _constants(fit.model)]
    stacked = jax.tree.map(lambda *x: np.stack(x, 1), *(rows(fit[k].model) for k in chosen))
    length = len(jax.tree.leaves(stacked)[0])
    for_each_row = lambda x: np.broadcast_to(x[chosen], (length, *x[chosen].shape))
    return Encodings(stacked, tuple(map(for_each_row, constants)))


def own_rows(fit: Fit, cast: Callable[[Any], Any]) -> Any:
    """The rows that a single fit was made from, which are prepared already."""
    return cast(_as_read(fit, fit.source.data))  # type: ignore[union-attr]


def own_row(model: Any, row: Any) -> Any:
    """One row of what `encoded_rows` gives, as this model encodes it."""
    if not isinstance(row, Encodings):
        return row
    equal = lambda x, own: ((x == own) | (x != x) & (own != own)).reshape(len(x), -1).all(1)
    matches = functools.reduce(
        jnp.logical_and, map(equal, row.constants, _constants(model), strict=True)
    )
    return take(jax.tree.map(jnp.asarray, row.rows), jnp.argmax(matches))
