"""Names for the pytrees and callbacks that signatures share.

Python's types cannot describe a pytree, so those aliases speak to the reader and not to a checker.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from jax import Array

PyTree: TypeAlias = Any  # arrays in nested dicts, tuples, lists and modules
Data: TypeAlias = PyTree  # an array, a pytree of columns or a data frame, with rows first
Row: TypeAlias = PyTree  # a dataset without its axis of rows
Column: TypeAlias = PyTree  # an array, a list or a series
Table: TypeAlias = Mapping[str, Column]
Stats: TypeAlias = PyTree  # what an E-step hands to an M-step
Values: TypeAlias = PyTree  # an array, or a dict of arrays by name
Numeric: TypeAlias = PyTree  # a number, an array or nested lists of numbers

Key: TypeAlias = Array
Seed: TypeAlias = Key | np.ndarray | np.integer | int | None  # None is the seed 0
Weights: TypeAlias = Column | str | None  # a string names a column
Limit: TypeAlias = Numeric | str | None  # likewise
Fixed: TypeAlias = Sequence[str | tuple[Any, ...]]  # "beta", "beta[0]" or ("beta", 0)

# These callbacks take the user's own subclass of Model, which no annotation here can name.
ModelFn: TypeAlias = Callable[[Any], Values]
RowFn: TypeAlias = Callable[[Any, Row], Array]
Target: TypeAlias = str | ModelFn
Targets: TypeAlias = Target | Sequence[Target] | Mapping[str, Target]
Generator: TypeAlias = Callable[..., Data]  # of (key, n), or of (key, n, truth)


class Distribution(Protocol):
    """A `Model`, or another library's distribution."""

    def log_prob(self, value: Any, /) -> Any: ...


# By name, or by a tuple of names. A mapping's key type is invariant, so a union would refuse both.
Prior: TypeAlias = Mapping[Any, Distribution]
