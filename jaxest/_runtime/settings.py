"""The settings that tracing a kernel must follow, and those that it must not."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax

from jaxest._runtime.tracing import tracing

# These change what a traced function computes. Each is also a context manager of `jax`.
_FOLLOWED = (
    "enable_x64",
    "default_matmul_precision",
    "threefry_partitionable",
    "default_prng_impl",
)
# These are aids for debugging that jaxest's own kernels, with their NaN and broadcasts, would trip.
_STANDARD = {
    "numpy_rank_promotion": "allow",
    "numpy_dtype_promotion": "standard",
    "debug_nans": False,
    "debug_infs": False,
    "disable_jit": False,
}

_quickly = contextvars.ContextVar("quickly", default=False)

Settings = tuple[tuple[str, Any], ...]


def current_settings() -> Settings:
    """This thread's settings, to key compiled code by or to hand to a worker."""
    return tuple((name, getattr(jax.config, f"jax_{name}")) for name in _FOLLOWED)


@contextlib.contextmanager
def using(settings: Settings) -> Iterator[None]:
    """Put these settings in force in this thread."""
    with contextlib.ExitStack() as stack:
        for name, value in settings:
            if getattr(jax.config, f"jax_{name}") != value:
                stack.enter_context(getattr(jax, name)(value))
        yield


@contextlib.contextmanager
def standard() -> Iterator[None]:
    """The settings under which kernels run. They place their own arrays, so no mesh applies."""
    meshed = not jax.sharding.get_abstract_mesh().empty and not tracing()
    # Unless told otherwise, an accelerator multiplies float32 matrices with a third of the digits.
    chosen = dict(current_settings())["default_matmul_precision"]
    precision = chosen or (None if jax.default_backend() == "cpu" else "highest")
    with (
        using((*_STANDARD.items(), ("default_matmul_precision", precision))),
        jax.set_mesh(None) if meshed else contextlib.nullcontext(),
    ):
        yield


@contextlib.contextmanager
def compiling_quickly(wanted: bool) -> Iterator[None]:
    """Skip the optimisation of machine code, for kernels that will run only briefly."""
    with _quickly.set(wanted):
        yield


def is_quick() -> bool:
    """Whether the kernel being traced will be compiled without optimisation."""
    return _quickly.get()
