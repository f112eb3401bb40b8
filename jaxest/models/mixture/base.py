"""What a mixture and a hidden Markov model share: k components, and labels for new data."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array

from jaxest._types import Row
from jaxest.core.errors import ModelError
from jaxest.core.model import Model, inner
from jaxest.extend import check_count, params_of
from jaxest.models.mixture.components import Components, Stack

_RESTARTS = 10


class Labelled(Model):
    """A model in which each row comes from one of k components."""

    parts: Components = inner()

    @property
    def k(self) -> int:
        """The number of components."""
        return self.parts.k

    @property
    def components(self) -> list[Model]:
        """Each component, as a model of its own."""
        return self.parts.members()

    @property
    def default_restarts(self) -> int:  # type: ignore[override]
        return _RESTARTS if self.k > 1 and self.parts.needs_start else 1

    @property
    def revises_start(self) -> bool:  # type: ignore[override]
        """Identical components are a saddle, so `start` replaces their values."""
        return isinstance(self.parts, Stack) and self.parts.alike

    def __getattr__(self, name: str) -> Any:
        """The parameters of one family, such as `loc`, with their axis of components."""
        params = params_of(self.parts) if name != "parts" and name[0] != "_" else {}
        if name not in params:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return params[name]

    def _resized_parts(self, k: int) -> Components:
        check_count("k", k)
        if not isinstance(self.parts, Stack):
            raise ModelError(
                "Only components of one family can change in number. "
                "Give a function that builds the model for each k."
            )
        return self.parts.resized(int(k))

    def in_support(self, row: Row) -> Array:
        return self.parts.in_support(row)

    def describe_support(self) -> str | None:
        return self.parts.describe_support()

    def element_labels(self) -> Mapping[str, Sequence[str]]:
        return self.parts.element_labels()
