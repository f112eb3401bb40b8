"""Names for the pytrees and callbacks that signatures share.

Python's types cannot describe a pytree, so those aliases speak to the reader and not to a checker.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from jax import Array

type PyTree = Any  # arrays in nested dicts, tuples, lists and modules
type Data = PyTree  # an array, a pytree of columns or a data frame, with rows first
type Row = PyTree  # a dataset without its axis of rows
type Column = PyTree  # an array, a list or a series
type Table = Mapping[str, Column]
type Stats = PyTree  # what an E-step hands to an M-step
type Values = PyTree  # an array, or a dict of arrays by name
type Numeric = PyTree  # a number, an array or nested lists of numbers

type Key = Array
type Seed = Key | np.ndarray | np.integer | int | None  # None is the seed 0
type Weights = Column | str | None  # a string names a column
type Limit = Numeric | str | None  # likewise
# Names such as "beta", "beta[0]" or ("beta", 0): alone, with values, or with functions of the model
type Fixed = Sequence[str | tuple[Any, ...]] | Mapping[Any, Any]
type Tied = Mapping[Any, Callable[[Any], Any]]

# These callbacks take the user's own subclass of Model, which no annotation here can name.
type ModelFn = Callable[[Any], Values]
type RowFn = Callable[[Any, Row], Array]
type Target = str | ModelFn
type Targets = Target | Sequence[Target] | Mapping[str, Target]
type Generator = Callable[..., Data]  # of (key, n), or of (key, n, truth)


class Distribution(Protocol):
    """A `Model`, or another library's distribution."""

    def log_prob(self, value: Any, /) -> Any: ...


# By name, or by a tuple of names. A mapping's key type is invariant, so a union would refuse both.
type Prior = Mapping[Any, Distribution]
