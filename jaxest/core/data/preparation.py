"""Let a model prepare its data: one dataset, or each of a batch as it would alone.

What a dataset teaches a model is of two kinds. Numbers, such as a centre, are leaves of the model,
and each dataset keeps its own. Structure, such as the levels of a category, is pooled, so that
the whole batch has one set of parameters and one compiled program.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxest._runtime.tracing import is_array, namespace, tracing
from jaxest._types import Data, PyTree, Weights
from jaxest.core.data.frames import (
    as_table,
    check_indexes,
    collected,
    in_order,
    is_frame,
    names_of,
    values_of,
)
from jaxest.core.errors import DataError, listing
from jaxest.core.layout import params_of, with_params
from jaxest.core.model import Model, overrides


def _having(hook: str) -> Callable[[Any], bool]:
    return lambda node: overrides(node, hook)


def _parts_with(hook: str, model: Model) -> Iterator[Model]:
    """The outermost parts of the model that have this hook."""
    return filter(_having(hook), jax.tree.leaves(model, is_leaf=_having(hook)))


def has_own_preparation(model: Model) -> bool:
    """Whether the user's code prepares the data. It may then mix rows, or replace a column."""
    inner = jax.tree.leaves(model, is_leaf=lambda x: x is not model and isinstance(x, Model))
    own = not type(model).prepare_data.__module__.startswith("jaxest.")
    return own or any(has_own_preparation(x) for x in inner if isinstance(x, Model))


def reserving[M: Model](model: M, names: Iterable[Any]) -> M:
    """`model`, with each part told by `reserve_columns` that `names` have another role."""
    names, takes_all = frozenset(x for x in names if isinstance(x, str)), _having("reserve_columns")
    tell = lambda node: node.reserve_columns(names) if takes_all(node) else node
    return jax.tree.map(tell, model, is_leaf=takes_all) if names else model


def pooled[M: Model](model: M, versions: Sequence[M]) -> M:
    """The unprepared `model`, with the structure that covers all its prepared `versions`."""
    pools = _having("pool_structure")
    alike = zip(*(_parts_with("pool_structure", version) for version in versions), strict=False)
    pool = lambda node: node.pool_structure(next(alike)) if pools(node) else node
    return jax.tree.map(pool, model, is_leaf=pools)


def model_count(model: PyTree) -> int:
    """The number of models in a batch of them."""
    counts = {x.shape[:1] for x in jax.tree.leaves(model) if is_array(x)}
    if len(counts) != 1 or counts == {()}:
        raise DataError(
            "In a batch of models, every parameter and constant needs the same leading axis. "
            "A list of models works too."
        )
    return counts.pop()[0]


def prepared(
    model: Model, data: Data, weights: Weights, mapped: set[str]
) -> tuple[Any, Any, Any, set]:
    """The model, data and weights to fit, and which of them have an axis of datasets."""
    many = "model" in mapped
    if "data" in mapped and isinstance(data, list):
        return _listed(model, data, weights, mapped)
    data = collected(data)
    if "data" in mapped and many and _own_numbers(model):
        return _listed(model, unstacked(data), weights, mapped)
    fitted, encoded, own = _prepared(model, data, weights)
    if fitted is model or not mapped or not (new := _paths(fitted) - _paths(model)):
        return fitted, encoded, own, mapped
    if "data" in mapped and not tracing():  # the numbers that it learned are those of all at once
        return _listed(model, unstacked(data), weights, mapped)
    lead = (model_count(model),) if many else ()
    spread = lambda path, x: namespace().broadcast_to(x, lead + x.shape) if path in new else x
    return jax.tree.map_with_path(spread, fitted), encoded, own, mapped


def _listed(
    model: Model, data: list, weights: Weights, mapped: set[str]
) -> tuple[Any, Any, Any, set]:
    if not data:
        raise DataError("The batch has no datasets.")
    each = [weights] * len(data) if weights is None or isinstance(weights, str) else list(weights)
    counts = {"model": model_count(model)} if "model" in mapped else {}
    counts |= {"data": len(data), "weights": len(each)}
    if len(set(counts.values())) > 1:
        sizes = listing([f"{count} in {name}" for name, count in counts.items()])
        raise DataError(f"A batch needs the same positive number of each, but has {sizes}.")
    datasets = list(map(collected, data))
    if is_frame(datasets[0]):  # a model may read each as a matrix
        order = names_of(datasets[0])
        datasets = [in_order(dataset, order) for dataset in datasets]
    apart = "model" in mapped and model.defines("prepare_data")
    models = _members(model) if apart else [model] * len(data)
    models, datasets, each = map(list, zip(*_each(models, datasets, each), strict=True))
    if apart or not _equal(models):
        stack = lambda *x: namespace().stack(x) if is_array(x[0]) else x[0]
        return jax.tree.map(stack, *models), datasets, each, mapped | {"model"}
    return models[0], datasets, each, mapped


def _prepared(model: Model, data: Data, weights: Weights) -> tuple[Any, Any, Any]:
    check_indexes(data=data, weights=weights)
    name = weights if isinstance(weights, str) else getattr(weights, "name", None)
    table = None if name is None else as_table(data)
    if not (isinstance(table, Mapping) and name in table):
        return *model.prepare_data(data), weights
    if weights is name or _agree(values_of(table[name]), values_of(weights)):
        model = reserving(model, [name])
    model, data = model.prepare_data(data)
    # A table that has become a matrix no longer has the column.
    return model, data, table[name] if weights is name and is_array(data) else weights


def _each(models: list[Model], datasets: list[Any], weights: list[Any]) -> list[tuple]:
    """What `_prepared` gives each dataset, with models of one structure."""

    def attempt(*given: Any) -> Any:
        try:
            return _prepared(*given)
        except DataError as error:  # too few rows to learn from, perhaps
            return error

    found = list(map(attempt, models, datasets, weights, strict=True))
    if _settled(found):
        return found
    versions, distinct = _versions(found), {id(model): model for model in models}
    shared = {key: pooled(model, versions) for key, model in distinct.items()}
    models = [shared[id(model)] for model in models]
    found = list(map(attempt, models, datasets, weights, strict=True))
    if _settled(found):
        return found
    # What is left cannot be pooled, so one model meets every dataset in turn.
    model = _versions(found)[0]
    for k, (own, *given) in enumerate(zip(models, datasets, weights, strict=True)):
        if isinstance(found[k], DataError) or _structure(found[k][0]) != _structure(model):
            again = attempt(with_params(model, params_of(own)), *given)
            if isinstance(again, DataError):
                error = found[k] if isinstance(found[k], DataError) else again
                error.add_note(f"This is dataset {k} of the batch, counting from 0.")
                raise error
            found[k], model = again, again[0]
    return [(x if _structure(x) == _structure(model) else model, *rest) for x, *rest in found]


def _structure(model: Model) -> Any:
    return jax.tree.structure(model)


def _versions(found: list[Any]) -> list[Any]:
    """One prepared model of each structure."""
    models = {id(x[0]): x[0] for x in found if not isinstance(x, DataError)}
    if not models:
        raise found[0]
    # Comparing with the last is quicker than hashing, and nearly always finds it alike.
    runs = itertools.groupby(models.values(), _structure)
    return list({structure: next(run) for structure, run in runs}.values())


def _settled(found: list[Any]) -> bool:
    return len(_versions(found)) == 1 and not any(isinstance(x, DataError) for x in found)


def _agree(a: Any, b: Any) -> bool:
    return a is b or (not tracing() and np.array_equal(a, b))


def _equal(models: list[Model]) -> bool:
    first = jax.tree.leaves(models[0])
    others = (jax.tree.leaves(model) for model in models if model is not models[0])
    return all(all(map(_agree, first, leaves, strict=True)) for leaves in others)


def _members(model: Model) -> list[Any]:
    leaves, structure = jax.tree.flatten(model)
    split = lambda x: namespace().asarray(x) if is_array(x) else itertools.repeat(x)
    return [jax.tree.unflatten(structure, x) for x in zip(*map(split, leaves), strict=False)]


def _paths(model: Model) -> set[Any]:
    return {path for path, x in jax.tree.leaves_with_path(model) if is_array(x)}


def _own_numbers(model: Model) -> bool:
    """Whether some part of the model holds numbers that it learned from earlier data."""
    return not tracing() and any(part.has_learned() for part in _parts_with("has_learned", model))


def unstacked(data: Data) -> list[Any]:
    """Datasets with a leading axis, as a list. What lacks that axis holds for them all."""
    table = as_table(data)
    is_column = lambda x: not isinstance(x, (Mapping, tuple))
    columns, structure = jax.tree.flatten(table, is_leaf=is_column)
    columns = [values_of(x) if np.ndim(x) else x for x in columns]
    count = max((len(x) for x in columns if np.ndim(x) > 1), default=0)
    if not count:
        raise DataError("With batched=True, each column needs an axis of datasets, then of rows.")
    own = lambda k: [x[k] if np.shape(x)[:1] == (count,) else x for x in columns]
    datasets = [jax.tree.unflatten(structure, own(k)) for k in range(count)]
    # JAX sorts the keys, and their order is that of the terms of a '.'.
    return [{key: x[key] for key in table} if isinstance(x, dict) else x for x in datasets]
