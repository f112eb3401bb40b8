"""Datasets drawn on the design of the data, and what they say of each observed value.

Nothing here needs independent rows, or more of a model than its sampler.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.batch import Batch
from jaxest._runtime.code import fingerprint_of
from jaxest._runtime.kernels import Kernel
from jaxest.core.errors import DataError
from jaxest.core.form import is_missing
from jaxest.core.keys import key_for
from jaxest.core.problem import Problem
from jaxest.inference.bootstrap.parametric import Extras, drawn_columns

_AT_ONCE = 1 << 12  # values drawn together, which hides the cost of a loop over few rows
_WITH_EFFECTS = 1 << 18  # likewise, since datasets drawn together share the sorting of labels


class Setting(NamedTuple):
    """What a kernel here needs beside its problem, which is set at the values to check."""

    extras: Extras
    key: Any
    effects: Any = None  # random effects by row, if replicates are not to draw new ones


def run(
    batch: Batch[Problem], members: np.ndarray, kernel: Kernel, values: Any,
    keys: np.ndarray, extras: Extras | Sequence[Extras], passes: int = 1,
) -> Any:  # fmt: skip
    """`kernel(problem, setting)` for members of one shape, each at its own values and key.

    `extras` are common to them all, or listed. A fit's fingerprint leaves out the hooks that
    these kernels call, so they are traced here.
    """
    common = isinstance(extras, Extras)
    own = None if common else jax.tree.map(lambda *x: np.stack(x), *extras)
    first = batch.member(members[0]).groups[0].replace(values=values[0])
    setting = Setting(extras if common else extras[0], keys[0])  # type: ignore[arg-type]
    shared = extras if common else None, fingerprint_of(kernel, first, setting)
    with batch.compiling_for(len(members), passes):
        return batch.map(_mapped(kernel), members, (values, keys, own), shared)


@functools.cache
def _mapped(kernel: Kernel) -> Kernel:
    def check(problem: Problem, each: tuple[Any, ...], shared: tuple[Any, ...]) -> Any:
        values, key, own = each
        return kernel(problem.replace(values=values), Setting(own or shared[0], key))

    return check


def numbered_keys(random: np.random.Generator, count: int) -> np.ndarray:
    """The raw data of so many keys."""
    return random.integers(1 << 32, size=(count, 2), dtype=np.uint32)


def replicate(problem: Problem, setting: Setting, number: Any = 0) -> dict[int, Array]:
    """The responses of one replicated dataset, by their positions among the problem's columns."""
    rows, key = problem.pooled(), key_for(setting.key, number)
    return drawn_columns(rows, rows, setting.extras, key, setting.effects)


def _joined(columns: Sequence[Array]) -> Array:
    """One column as it is, or several side by side, with NaN for what is missing."""
    columns = [jnp.where(is_missing(x), jnp.nan, x) for x in columns]
    return columns[0] if len(columns) == 1 else jnp.hstack([x.reshape(len(x), -1) for x in columns])


class Tally(NamedTuple):
    """Each observed value, how many draws fell below and on it, and their moments."""

    observed: Any
    below: Any
    equal: Any
    mean: Any
    variance: Any


def tally(problem: Problem, setting: Setting, draws: int) -> Tally:
    """Compare the data with so many replicates, none of which is kept."""
    shapes = jax.eval_shape(replicate, problem, setting)
    observed = _joined([problem.columns[k] for k in shapes])

    def one(number: Array) -> Array:
        gap = (
            _joined([x for _, x in sorted(replicate(problem, setting, number).items())]) - observed
        )
        return jnp.stack([gap < 0, gap == 0, gap, gap**2])

    sums = summed(problem, one, draws, observed.size)
    shift = sums[2] / draws
    variance = (sums[3] - draws * shift**2) / (draws - 1)
    return Tally(observed, sums[0], sums[1], observed + shift, variance)


def summed(problem: Problem, fn: Callable[[Array], Any], draws: int, size: int) -> Array:
    """The sum of `fn(number)` over so many draws, each of about `size` values."""
    most = _WITH_EFFECTS if problem.form.effects else _AT_ONCE
    width = max(k for k in range(1, draws + 1) if draws % k == 0 and (k - 1) * size < most)
    numbers, one = jnp.arange(draws).reshape(-1, width), jax.jit(fn)
    zeros = jnp.zeros(one.eval_shape(numbers[0, 0]).shape)
    return lax.scan(lambda sums, some: (sums + jax.vmap(one)(some).sum(0), None), zeros, numbers)[0]


def undrawable(title: str) -> DataError:
    """The refusal of draws that are NaN where the data are not."""
    return DataError(
        f"The sampler of {title} drew NaN. If it reads a column that the likelihood does not, "
        "such as a censoring limit, pass that in design=."
    )
