"""A user's function, traced once and known by what it computes."""

import hashlib
import math
import re
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun

from jaxest.numerics.jaxprs import equations, run
from jaxest.numerics.threefry import unrolled
from jaxest.runtime.lanes import Load, run_items
from jaxest.runtime.tracing import is_array

_LANE_WORK = 8192


def digest(*parts: Any) -> str:
    """A hash of arrays, traced code and plain values that is the same in every process."""
    found = hashlib.sha256()
    for part in parts:
        if hasattr(part, "eqns"):
            part = _code_digest(part)
        elif isinstance(part, (tuple, list)):
            part = digest(*part)
        elif isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
            part = digest(jax.random.key_data(part))
        elif hasattr(part, "__array__") and not isinstance(part, type):
            array = np.asarray(part)
            found.update(
                repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            )
            part = (array.shape, array.dtype.name)
        elif callable(
            part
        ):  # its name may change from run to run, and its code is traced elsewhere
            part = "function"
        found.update(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(part)).encode() + b"\0")
    return found.hexdigest()


def _code_digest(code: Any) -> str:
    """Hash each value by how it is made, so that names and the order of lines do not count."""
    jaxpr = getattr(code, "jaxpr", code)
    inputs = [str(v.aval) for v in jaxpr.invars]
    known = {v: digest(k, str(v.aval)) for k, v in enumerate([*jaxpr.invars, *jaxpr.constvars])}
    known.update(zip(jaxpr.constvars, map(digest, getattr(code, "consts", ())), strict=False))
    read = lambda v: digest(np.asarray(v.val), str(v.aval)) if isinstance(v, Literal) else known[v]
    for equation in jaxpr.eqns:
        options = sorted(item for item in equation.params.items() if item[0] != "name")
        made = digest(equation.primitive.name, options, *map(read, equation.invars))
        known.update((v, f"{made}{k}") for k, v in enumerate(equation.outvars))
    return digest(inputs, *map(read, jaxpr.outvars))


@jax.tree_util.register_static
class Program:
    """`fn(item, shared)` for many items.

    Programs that compute the same share compiled code. A new lambda therefore compiles nothing,
    and a function whose globals have changed never runs stale code.
    """

    def __init__(
        self, fn: Callable[[Any, Any], Any], items: Any, shared: Any, draws: bool = False
    ) -> None:
        """`items` and `shared` are examples, of which only the shapes count.

        `draws` says that `fn` spends its time on random numbers.
        """
        self.draws = draws
        numbers, static = eqx.partition(shared, is_array)

        def flat(item: Any, numbers: Any) -> list[Any]:
            result = fn(item, eqx.combine(numbers, static))
            arrays, self._rest = eqx.partition(result, lambda x: is_array(x) or type(x) is float)
            leaves, self._structure = jax.tree.flatten(arrays)
            return leaves

        item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), items)
        self._code = jax.make_jaxpr(flat)(item, numbers)
        self.digest = digest(self._code)
        shapes = [x.shape for x in (*self._code.out_avals, *jax.tree.leaves(item))]
        self.work = max(sum(map(math.prod, shapes)), 1)
        # What a callback computes cannot be seen, so such a program equals only itself.
        opaque = any("callback" in e.primitive.name for e in equations(self._code.jaxpr))
        self._identity = object() if opaque else self.digest

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def map(self, items: Any, shared: Any) -> Any:
        """The results for the first axis of `items`, stacked."""
        each, common = jax.tree.leaves(items), list(filter(is_array, jax.tree.leaves(shared)))
        size = len(each[0])
        # A lone item goes twice, so that it meets the same compiled code and the same rounding.
        index = [np.arange(max(size, 2)) % size] * len(each) + [None] * len(common)
        lanes = 1 << min(max(_LANE_WORK // self.work, 1), 32).bit_length() - 1
        leaves = run_items(_evaluate, (self, each, common), index, Load(self.work, lanes), None)
        arrays = jax.tree.unflatten(self._structure, [x[:size] for x in leaves])
        return eqx.combine(arrays, self._rest)


def _evaluate(program: Program, item: list[Any], shared: list[Any]) -> list[Any]:
    inputs = [*item, *shared]
    if program.draws:
        return run(program._code, inputs, [True] * len(inputs), unrolled)
    return jaxpr_as_fun(program._code)(*inputs)
