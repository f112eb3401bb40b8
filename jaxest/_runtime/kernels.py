"""Compile a kernel, and call it once."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxest._jaxpr.hoisting import hoisted
from jaxest._runtime.code import afresh, check_code, fingerprint_of
from jaxest._runtime.devices import on_accelerator
from jaxest._runtime.mesh import on_host
from jaxest._runtime.settings import current_settings, is_quick, standard
from jaxest._runtime.tracing import is_array, is_double, tracing

Kernel = Callable[..., Any]

# A likelihood is many short sums. XLA's own loops do them fastest, fused and in wide vectors.
# Only matrix products go to its library.
_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
}
_QUICK_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}
_compilers = ThreadPoolExecutor(4)

_PARCEL_SIZE = 256
_MOST_KERNELS = 128  # each holds some hundred memory maps, and Linux allows a process 65,530


def checked(kernel: Kernel) -> Kernel:
    """`kernel`, which runs the user's code only if that still has the fingerprints given to it."""

    @functools.wraps(kernel)
    def run(*args: Any) -> Any:
        nested = any(found.nested for found in check_code(args))
        with afresh(nested), np.errstate(over="ignore"):  # some thresholds overflow float32
            return kernel(*args)

    return run


def compiled(kernel: Kernel, *args: Any) -> Kernel:
    """The kernel, compiled for the leaves of arguments like these. Any thread may run it."""
    return _compiling(kernel, args).result()


def foresee(kernel: Kernel, *args: Any) -> None:
    """Begin to compile what `call` will need, so that XLA works while Python traces the next."""
    with standard():
        _compiling(_parcelled(kernel), args)


def _compiling(kernel: Kernel, args: tuple[Any, ...]) -> Future[Kernel]:
    leaves, structure = jax.tree.flatten(args)
    kinds = tuple(map(_kind, leaves))
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return _compile(kernel, structure, kinds, is_quick(), (current_settings(), device))


def _kind(x: Any) -> tuple:
    """The shape, the type, whether that is weak, and the placement."""
    if isinstance(x, (np.ndarray, np.generic)):
        return x.shape, jax.dtypes.canonicalize_dtype(x.dtype), False, None
    aval = jax.typeof(x)
    placed = x.sharding if isinstance(x, jax.Array) and x.committed else None
    return aval.shape, aval.dtype, aval.weak_type, placed


@functools.lru_cache(maxsize=_MOST_KERNELS)
def _compile(
    kernel: Kernel, structure: Any, kinds: tuple, quickly: bool, _settings: Any
) -> Future[Kernel]:
    shapes = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=weak)
        for shape, dtype, weak, sharding in kinds
    ]
    plain = lambda *leaves: kernel(*structure.unflatten(leaves))
    flat = functools.wraps(kernel)(
        plain if quickly or on_accelerator() else _rearranged(plain, shapes)
    )
    del flat.__wrapped__
    options = _COMPILER_OPTIONS | (_QUICK_OPTIONS if quickly else {})
    return _compilers.submit(_built, jax.jit(flat).lower(*shapes), options)


def _rearranged(kernel: Kernel, shapes: list[Any]) -> Kernel:
    traced = jax.jit(kernel).trace(*shapes).lojax
    flat = jaxpr_as_fun(hoisted(traced.jaxpr))
    return lambda *leaves: jax.tree.unflatten(traced.out_tree, flat(*leaves))


def _built(lowered: Any, options: dict[str, Any]) -> Kernel:
    while True:
        try:
            return lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:  # the options only tune, and XLA renames them
            if not (unknown := [name for name in options if name in str(error)]):
                raise
            del options[unknown[0]]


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
        leaves, structure = jax.tree.flatten(checked(kernel)(*args))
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

    return parcelled


def call(kernel: Kernel, *args: Any, lead: tuple[int, ...] = ()) -> Any:
    """Run a kernel. Outside a trace the results are NumPy arrays; `lead` adds axes of length 1."""
    with standard():
        if tracing():
            reshape = lambda x: jnp.reshape(x, lead + jnp.shape(x))
            return jax.tree.map(reshape, checked(kernel)(*args))
        return _unpacked(compiled(_parcelled(kernel), *args)(*jax.tree.leaves(args)), lead)


def call_each(kernel: Kernel, first: Any, each: Any, last: Any) -> Any:
    """`call(kernel, first, item, last)` for each item along the leaves' first axis, stacked."""
    leaves, structure = jax.tree.flatten(each)
    items, (before, after) = list(zip(*leaves, strict=True)), map(jax.tree.leaves, (first, last))
    with standard():
        program = compiled(_parcelled(kernel), first, jax.tree.unflatten(structure, items[0]), last)
        parcels = [program(*before, *item, *after) for item in items]
    return _unpacked(jax.tree.map(lambda *x: np.stack(x), *parcels), (len(items),))


def _unpacked(parcel: _Parcel, lead: tuple[int, ...]) -> Any:
    small, large = on_host(parcel.small), map(on_host, parcel.large)
    cut = lambda start, end, dtype: small[..., start:end].astype(dtype)
    return parcel.structure.unflatten(
        [
            (next(large) if start is None else cut(start, end, dtype)).reshape(lead + shape)
            for start, end, shape, dtype in parcel.places
        ]
    )


def call_current(kernel: Kernel, *args: Any) -> Any:
    """`call`, for a kernel that runs code of the user's for which `args` hold no fingerprint.

    Leaves that are not arrays, such as sizes and names, are compiled in.
    """
    if tracing():
        return checked(kernel)(*args)
    arrays, rest = eqx.partition(args, is_array)
    leaves, structure = jax.tree.flatten(rest)
    stamp = fingerprint_of(kernel, *args)
    return call(_completed(kernel, structure, tuple(leaves)), arrays, stamp)


@functools.lru_cache(maxsize=512)
def _completed(kernel: Kernel, structure: Any, leaves: tuple[Any, ...]) -> Kernel:
    return lambda arrays, _: kernel(*eqx.combine(arrays, structure.unflatten(leaves)))
