"""A user's function, traced once and known by what it computes."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxest._jaxpr.jaxprs import run
from jaxest._jaxpr.threefry import unrolled
from jaxest._runtime.code import check_code, trace
from jaxest._runtime.lanes import Load, run_items
from jaxest._runtime.tracing import is_array

_LANE_WORK = 8192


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
        check_code(shared)
        numbers, static = eqx.partition(shared, is_array)

        def flat(item: Any, numbers: Any) -> list[Any]:
            result = fn(item, eqx.combine(numbers, static))
            arrays, self._rest = eqx.partition(result, lambda x: is_array(x) or type(x) is float)
            leaves, self._structure = jax.tree.flatten(arrays)
            return leaves

        item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), items)
        self._code, _, self.fingerprint = trace(flat, item, numbers)
        shapes = [x.shape for x in (*self._code.out_avals, *jax.tree.leaves(item))]
        self.work = max(sum(map(math.prod, shapes)), 1)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Program) and self.fingerprint == other.fingerprint
        return same and self.draws == other.draws  # type: ignore[attr-defined]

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
