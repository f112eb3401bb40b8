"""Arrays whose rows are spread over the devices of one process or of several."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def is_spread(x: Any) -> bool:
    """Whether `x` is an array whose first axis is divided among devices."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer) or not x.ndim:
        return False
    return x.sharding.shard_shape(x.shape)[0] < x.shape[0]


def own_rows(x: Any) -> Any:
    """The rows of a spread array that this process holds. Anything else stays as it is."""
    if not is_spread(x) or x.is_fully_addressable:
        return x
    pieces = {piece.index[0].start: piece.data for piece in x.addressable_shards}
    rows = sum(len(piece) for piece in pieces.values())
    everywhere = int(from_each_process([rows]).sum())
    if everywhere != len(x) or x.sharding.shard_shape(x.shape)[1:] != x.shape[1:]:
        raise ValueError("Across processes, each row of an array must lie whole on one process.")
    return np.concatenate([pieces[start] for start in sorted(pieces)])


def _unchanged(x: Any) -> Any:
    return x


@functools.cache
def _gatherer(mesh: Mesh) -> Any:
    return jax.jit(_unchanged, out_shardings=NamedSharding(mesh, PartitionSpec()))


def on_host(x: Any) -> np.ndarray:
    """All of `x` as a NumPy array. If other processes hold part of it, they must ask too."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        x = _gatherer(x.sharding.mesh)(x)  # type: ignore[attr-defined]
    return np.asarray(x)


def from_each_process(numbers: Sequence[int]) -> np.ndarray:
    """A row of `numbers` for each process. Every process must ask."""
    return np.asarray(multihost_utils.process_allgather(np.array(numbers, np.int32)))


def row_mesh(devices: Mesh | Sequence[Any] | None) -> Mesh:
    """The devices, by default all, along one axis and in the order of their processes."""
    devices = jax.devices() if devices is None else getattr(devices, "devices", devices)
    found = sorted(np.ravel(np.array(devices, object)), key=lambda d: (d.process_index, d.id))
    processes = {device.process_index for device in found}
    if processes != {jax.process_index()} and len(processes) != jax.process_count():
        raise ValueError("A mesh must hold devices of this process alone, or of every process.")
    return Mesh(np.array(found), ("rows",))


def spread(rows: np.ndarray, mesh: Mesh) -> jax.Array:
    """Divide this process's rows equally among its devices, as its part of a global array."""
    pieces = np.split(rows, len(mesh.local_devices))
    shape = (len(pieces[0]) * mesh.size, *rows.shape[1:])
    placed = [jax.device_put(p, d) for p, d in zip(pieces, mesh.local_devices, strict=True)]
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    return jax.make_array_from_single_device_arrays(shape, sharding, placed)
