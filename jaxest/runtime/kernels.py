"""Compile a kernel, and call it once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxest.runtime.mesh import on_host
from jaxest.runtime.tracing import is_double, tracing

Kernel = Callable[..., Any]

# A likelihood is many short sums. XLA's own loops do them fastest, fused and in wide vectors.
# Only matrix products go to its library.
_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
}
if jax.__version_info__ < (0, 11):  # these versions' newer emitters compile twice as slowly
    _COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = False

_PARCEL_SIZE = 256


@functools.lru_cache(maxsize=512)
def compiled(kernel: Kernel) -> Kernel:
    """`jax.jit(kernel)`, with the options that suit likelihoods."""
    return jax.jit(kernel, compiler_options=_COMPILER_OPTIONS)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Parcel:
    """Results with the small ones in one array, since each array fetched has a fixed cost."""

    small: Any
    large: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    places: tuple = dataclasses.field(metadata={"static": True})


@functools.lru_cache(maxsize=512)
def _parcelled(kernel: Kernel) -> Kernel:
    @functools.wraps(kernel)
    def parcelled(*args: Any) -> _Parcel:
        leaves, structure = jax.tree.flatten(kernel(*args))
        small, large, end = [jnp.zeros(0)], [], 0
        places: list[tuple] = []
        for leaf in map(jnp.asarray, leaves):
            if leaf.size <= _PARCEL_SIZE and is_double():
                small.append(leaf.ravel().astype(float))
                places.append((end, end := end + leaf.size, leaf.shape, leaf.dtype))
            else:
                large.append(leaf)
                places.append((None, None, leaf.shape, leaf.dtype))
        return _Parcel(jnp.concatenate(small), large, structure, tuple(places))

    return compiled(parcelled)


def call(kernel: Kernel, *args: Any, lead: tuple[int, ...] = ()) -> Any:
    """Run a kernel. Outside a trace the results are NumPy arrays; `lead` adds axes of length 1."""
    if tracing():
        return jax.tree.map(lambda x: jnp.reshape(x, lead + jnp.shape(x)), kernel(*args))
    parcel = _parcelled(kernel)(*args)
    small, large = on_host(parcel.small), map(on_host, parcel.large)
    return parcel.structure.unflatten(
        [
            (next(large) if start is None else small[start:end].astype(dtype)).reshape(lead + shape)
            for start, end, shape, dtype in parcel.places
        ]
    )
