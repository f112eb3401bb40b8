"""One dataset with its rows divided among devices."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxest._runtime.mesh import from_each_process, is_spread, own_rows, row_mesh, spread
from jaxest._runtime.tracing import is_array, tracing
from jaxest._types import Data
from jaxest.core.data.padding import Table, bucket, cleaned, padded
from jaxest.core.errors import DataError


@dataclasses.dataclass(frozen=True, eq=False)
class Sharded:
    """This process's rows of a dataset, and the devices that are to hold the whole."""

    data: Any
    mesh: Mesh


def shard(data: Data, mesh: Mesh | Sequence[Any] | None = None) -> Sharded:
    """Mark a dataset, so that a fit divides its rows among devices.

    Under `jax.distributed`, each process passes its own rows, and all make the same calls.

    Args:
        data: One dataset of independent rows.
        mesh: A JAX mesh or a list of devices; by default all devices.

    Returns:
        The marked data, to pass to a fit.

    Raises:
        ValueError: If the mesh holds devices of some other processes but not of all.
    """
    return Sharded(data, row_mesh(mesh))


def unmarked(data: Any, weights: Any, divisible: bool) -> tuple[Any, Any, Mesh | None]:
    """This process's data and weights, and the mesh if the rows are to be divided.

    Arrays that are already divided by rows need no mark.
    """
    mesh, demanded = None, isinstance(data, Sharded)
    if demanded:
        data, mesh = data.data, data.mesh
    leaves = [] if isinstance(data, list) else jax.tree.leaves(data, lambda x: type(x) is list)
    placed = next(filter(is_spread, leaves), None)
    if placed is not None:
        demanded |= not placed.is_fully_addressable
        mesh = mesh or row_mesh(list(placed.sharding.device_set))
    if mesh is None or (not demanded and (tracing() or not divisible)):
        return data, weights, None
    if not divisible:
        raise DataError(
            "Only one dataset of independent rows can be sharded. A batch already uses all "
            "local devices, and a model with log_likelihood or e_step takes its data whole."
        )
    if tracing():
        raise DataError("A sharded dataset cannot be fitted under jit, vmap or grad.")
    if placed is not None:
        data = jax.tree.map(own_rows, data)
    return data, own_rows(weights), mesh


def divided(table: Table, mesh: Mesh, drop: bool, model: Sequence[Any]) -> tuple[Table, Any]:
    """The table padded, cleaned and placed on the mesh, and its length."""
    if table.rows == 0:
        raise DataError("The data have no rows.")
    devices = len(mesh.local_devices)
    each = bucket(-(-table.rows // devices))
    if mesh.is_multi_process:
        each = _agreed(each, table, model)
    table, length = padded(table, False, each * devices)
    table = cleaned(table, length, drop)
    weights = table.weights
    if mesh.is_multi_process:  # each process has its own padding, so no one length describes it
        weights = np.where(np.arange(table.rows) < length, 1.0 if weights is None else weights, 0)
        length = None
    columns = [spread(column, mesh) for column in table.columns]
    return Table(table.form, columns, None if weights is None else spread(weights, mesh), 0), length


def _agreed(rows: int, table: Table, model: Sequence[Any]) -> int:
    """The most rows that any device needs, once all processes are seen to fit the same model."""
    form = table.form
    columns = [form.leaves[k] for k in form.used]
    text = repr((form.layout.names, form.layout.held.tolist(), columns)).encode()
    mark = zlib.crc32(text + b"".join(np.asarray(x).tobytes() for x in model if is_array(x)))
    found = from_each_process([rows, mark >> 1])
    if (found[:, 1] != found[0, 1]).any():
        raise DataError(
            "The processes differ in their model, its start or their data's columns. Each must "
            "pass the same model, so a start cannot be computed from one process's rows."
        )
    return int(found[:, 0].max())
