"""Let a model's own public methods take data and keys as the verbs do."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxest._runtime.code import fingerprint_of, is_built_in
from jaxest._runtime.kernels import call
from jaxest._runtime.tracing import tracing
from jaxest._types import Data, Key, PyTree, Seed
from jaxest.core.data.faults import describe_data
from jaxest.core.data.intake import take_in
from jaxest.core.errors import DataError, listing
from jaxest.core.keys import key_data, key_for
from jaxest.core.layout import params_of
from jaxest.core.model import Model
from jaxest.core.problem import Problem

_MOST_FUNCTIONS = 64


def apply(fn: Callable[[Any, Data], PyTree], model: Model, data: Data) -> PyTree:
    """`fn(model, data)`, compiled, on data that are prepared and checked as those of a fit are.

    Args:
        fn: A JAX function. For a model of independent rows it gets padded rows, and each array
            that it returns must have a first axis of rows. A column that no fit reads is zero.
        model: A model with every parameter set.
        data: One dataset, in any form that a fit takes.

    Returns:
        What `fn` does, without the padding.

    Raises:
        DataError: If a parameter is unset, or a fit would refuse the data.
    """
    if unset := [name for name, value in params_of(model).items() if value is None]:
        raise DataError(f"The model needs a value for {listing(unset)}. Use fit.model.")
    problem, kernel = take_in(model, data).batch.groups[0], _kernel(fn)
    if not tracing() and (fault := describe_data(problem)):
        raise DataError(fault)
    code = None if is_built_in(fn) else fingerprint_of(kernel, problem, None)
    found = call(kernel, problem, code)
    if problem.length is None:
        return found
    return jax.tree.map(lambda x: x[: int(problem.length)], found)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=_MOST_FUNCTIONS)
def _kernel(fn: Callable[[Any, Data], PyTree]) -> Callable[[Problem, Any], PyTree]:
    def applied(problem: Problem, _: Any) -> PyTree:
        return fn(problem.model(problem.layout.unravel(problem.values)), problem.data())

    return applied


def as_key(key: Seed) -> Key:
    """The JAX key that the verbs make of `key`: a key of any kind, an integer seed or None."""
    return key_for(key_data(key))
