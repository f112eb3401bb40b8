"""Declare random effects, find them in a model, and give them values."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax

from jaxest.core.constraints import Constraint
from jaxest.core.errors import ModelError
from jaxest.core.model import Model

type Columns = str | Sequence[str]


class Effect(NamedTuple):
    """What `jx.effect` or `jx.process` declares. Only a process has a `first`.

    Attributes:
        by: The columns whose combinations are the groups.
        follows: The distribution, given the model and, in a process, the previous state.
        shape: The shape of one value.
        constraint: Its range, if that is not the distribution's support.
        first: The distribution of a chain's first state.
        over: The column of a chain's steps.
        terms: A label for each element of a value.
    """

    by: tuple[str, ...]
    follows: Callable[..., Any]
    shape: tuple[int, ...] = ()
    constraint: Constraint | None = None
    first: Callable[[Any], Any] | None = None
    over: str | None = None
    terms: tuple[str, ...] = ()


def effect(
    by: Columns,
    follows: Callable[[Any], Model],
    *,
    shape: int | Sequence[int] = (),
    constraint: Constraint | None = None,
) -> Any:
    """Declare a random effect. In `log_prob` it holds the value for the row's group.

    A fit integrates it out, so it is not among the parameters.

    Args:
        by: The column of group labels, or a tuple of columns whose combinations are the groups.
        follows: A function from the model to the effect's distribution, which may be any
            continuous model with a `log_prob`.
        shape: The shape of one group's value.
        constraint: The effect's range, for a distribution that declares no support.

    Returns:
        A dataclass field, to assign in the body of a model's class.

    Raises:
        ModelError: If `by` names no column, or `follows` is not a function.
    """
    if not (columns := _names(by)):
        raise ModelError("jx.effect needs by=, the name of the column of group labels.")
    if not (constraint is None or isinstance(constraint, Constraint)):
        raise ModelError(f"constraint= takes a constraint such as jx.positive, not {constraint!r}.")
    return _field(Effect(columns, _function(follows, "follows", "m"), _shape(shape), constraint))


def process(
    first: Callable[[Any], Model],
    follows: Callable[[Any, Any], Model],
    *,
    over: str | None = None,
    by: Columns | None = None,
    shape: int | Sequence[int] = (),
) -> Any:
    """Declare a latent Markov chain. In `log_prob` it holds the state at the row's step.

    Args:
        first: A function from the model to the distribution of the first state.
        follows: A function from the model and the previous state to that of the next.
        over: The column of steps; by default they are the rows in order. Equal values share a
            state, gaps in whole numbers are unobserved steps, and other values must be evenly
            spaced.
        by: The column, or columns, whose groups each have a chain of their own.
        shape: The shape of one state.

    Returns:
        A dataclass field, to assign in the body of a model's class.

    Raises:
        ModelError: If `first` or `follows` is not a function, or a column is not given by name.
    """
    if not (over is None or isinstance(over, str)):
        raise ModelError(f"over= takes the name of one column, not {over!r}.")
    first, follows = _function(first, "first", "m"), _function(follows, "follows", "m, previous")
    return _field(Effect(_names(by), follows, _shape(shape), None, first, over))


def _field(declared: Effect) -> Any:
    return eqx.field(default=None, metadata={"constant": True, "effect": declared})


def _names(columns: Columns | None) -> tuple[str, ...]:
    names = () if columns is None else (columns,) if isinstance(columns, str) else tuple(columns)
    if not all(isinstance(name, str) for name in names):
        raise ModelError("by= takes names of columns. Put the labels in the data.")
    return names


def _shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return (shape,) if isinstance(shape, int) else tuple(shape)


def _function(given: Any, name: str, arguments: str) -> Callable[..., Any]:
    if not callable(given) or isinstance(given, Model):
        raise ModelError(f"{name}= takes a function, such as lambda {arguments}: jx.Normal(0, 1).")
    return given


class Found(NamedTuple):
    """An effect, and the part of the model that declares it."""

    effect: Effect
    owner: Model
    field: str


def _is_part(whole: Model) -> Callable[[Any], bool]:
    return lambda node: isinstance(node, Model) and node is not whole


def _words(model: Model, path: Sequence[Any]) -> list[str]:
    """The names along a path from the model, which leave out an unprefixed field."""
    field: dataclasses.Field = model.__dataclass_fields__[path[0].name]
    words = [jax.tree_util.keystr((key,), simple=True) for key in path]
    return words["unprefixed" in field.metadata :]


def _search(model: Model, prefix: list[str]) -> Iterator[tuple[str, Found]]:
    for field, declared in model.random_effects().items():
        words = _words(model, [jax.tree_util.GetAttrKey(field)])
        yield ".".join(prefix + words), Found(declared, model, field)
    for path, part in jax.tree.leaves_with_path(model, _is_part(model)):
        if isinstance(part, Model):
            inner = list(_search(part, prefix + _words(model, path)))
            if inner and "stacked" in model.__dataclass_fields__[path[0].name].metadata:
                raise ModelError(
                    "The components of a mixture or an HMM cannot have random effects. Write a "
                    "model of your own that has the effect, and builds the mixture in log_prob."
                )
            yield from inner


def effects_of(model: Model) -> dict[str, Found]:
    """Every effect in the model and its parts, named as a parameter in its place would be."""
    return dict(_search(model, []))


def with_effects[M: Model](model: M, values: Mapping[str, Any], prefix: Sequence[str] = ()) -> M:
    """The model with the named effects at these values."""

    def visit(path: Any, part: Any) -> Any:
        inner = isinstance(part, Model)
        return with_effects(part, values, [*prefix, *_words(model, path)]) if inner else part

    name = lambda field: ".".join([*prefix, *_words(model, [jax.tree_util.GetAttrKey(field)])])
    own = {field: values[name(field)] for field in model.random_effects() if name(field) in values}
    return jax.tree.map_with_path(visit, model, is_leaf=_is_part(model)).replace(**own)
