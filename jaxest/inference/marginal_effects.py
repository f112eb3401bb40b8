"""How a model's own prediction moves with a raw column, on average over the rows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import take
from jaxest._runtime.code import is_built_in
from jaxest._runtime.traced import Traced
from jaxest._types import Data, RowFn
from jaxest.core.errors import DataError
from jaxest.estimate.fit import Fit
from jaxest.inference.derived import Derived, derive_quantity
from jaxest.inference.effects.conditional import limits_known
from jaxest.inference.guards import caution, require_estimate
from jaxest.inference.prediction import at_row, require_prediction
from jaxest.inference.quantity import Quantity, Shape, arguments, is_stepwise
from jaxest.inference.refits import first_model
from jaxest.inference.variation import Population, Variation, population_of, variation_of


def marginal_effects(
    fit: Fit, columns: str | Sequence[str], *, data: Data = None, fn: RowFn | None = None
) -> Derived:
    """The average slope of the prediction in a column, or the average contrasts of a category.

    A slope is in the raw column, through every term that reads it. A contrast puts every row in
    one level, and takes away the prediction with every row in the first. Random effects are
    integrated out, so the result is an average over the population of groups.

    Args:
        fit: A fit, single or batched. Robust errors carry over.
        columns: The name of a column of the data, or a list of them.
        data: The rows to average over. By default each fit's own, with their weights.
        fn: `fn(model, row)` gives an array to predict in place of `model.expected_value(row)`.

    Returns:
        The effects and their delta-method errors, in a dict by column for a list. Each has the
        shape of one row's prediction, after an axis of the other levels for a category.

    Raises:
        ModelError: If the model has no `expected_value`, and there is no `fn`.
        DataError: If a single fit reached no maximum, or the prediction has no slope in a column.

    Examples:
        >>> data = {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}
        >>> fit = jx.mle(jx.Regression(jx.Poisson(), "y ~ x"), data)
        >>> print(round(jx.marginal_effects(fit, "x").value, 3))
        4.394
    """
    require_estimate(fit, "marginal_effects")
    require_prediction(fit, fn, "jx.marginal_effects(fit, column, fn=lambda model, row: ...)")
    several = isinstance(columns, (list, tuple))
    names = list(dict.fromkeys(columns)) if several else [columns]
    if not names:
        raise DataError("Name at least one column.")
    fit = limits_known(fit)
    population = population_of(fit, data)
    model = first_model(fit)
    variations = [variation_of(population, x, functools.partial(at_row, fn, model)) for x in names]
    rows, layout = [x.rows for x in variations], fit.layout
    shapes: list[tuple[int, ...]] = []

    def of_row(params: Any, constants: Any, rows: list[Any]) -> Array:
        predict = functools.partial(at_row, fn, layout.build(params, constants))
        found = [_effect(predict, *pair) for pair in zip(variations, rows, strict=True)]
        shapes[:] = [x.shape for x in found]
        return jnp.concatenate([x.ravel() for x in found])

    function = Traced.of(of_row, *arguments(fit), take(rows, 0))
    shape = _shape(names, variations, shapes, several)
    smooth = fn is None and is_built_in(model)
    stepwise = not smooth and is_stepwise(fit, function)
    quantity = Quantity(shape, np.arange(len(shape.names)), _Average(function), stepwise)  # type: ignore[arg-type]
    derived = derive_quantity(_holding(fit, population, rows), quantity)
    _check(derived, fit.batched)
    for text in derived.withheld_errors():
        caution(text)
    return dataclasses.replace(derived, title=f"Average marginal effects in {layout.title}")


def _check(derived: Derived, batched: bool) -> None:
    """Refuse an effect that is no estimate."""
    value, slopes, start = derived.linear.value, derived.linear.slopes, 0
    moves = (value != 0) | (np.nan_to_num(slopes) != 0).any(-1)
    for name, shape in derived.shape.parts.items():
        own = slice(start, start := start + math.prod(shape))
        if not batched and np.isnan(value[own]).any():
            raise DataError(
                f"The effect of {name!r} is NaN at some rows. Look for missing values in the "
                "columns that the prediction reads, and pass the complete rows as data=."
            )
        known = ~np.isnan(value[..., own])
        if known.any() and not moves[..., own][known].any():
            raise DataError(
                f"The prediction does not change with {name!r}: no term reads that column, or "
                "only in steps that lie between the rows."
            )


def _effect(predict: Callable[[Any], Array], variation: Variation, own: Any) -> Array:
    """One row's slope, or its contrasts."""
    if variation.levels is not None:
        predictions = jax.vmap(predict)(own)
        return predictions[1:] - predictions[0]
    row, tangents = own
    leaves, structure = jax.tree.flatten(row)
    moved = lambda t: [x + t * tangents[k] if k in tangents else x for k, x in enumerate(leaves)]
    return jax.jvp(lambda t: predict(jax.tree.unflatten(structure, moved(t))), (0.0,), (1.0,))[1]


def _shape(
    names: list[Any], variations: list[Variation], shapes: list[tuple[int, ...]], several: bool
) -> Shape:
    labels = []
    for name, (_, levels), shape in zip(names, variations, shapes, strict=True):
        for index in np.ndindex(shape):
            words = list(map(str, index))
            if levels is not None:
                words[0] = f"{levels[index[0] + 1]} vs {levels[0]}"
            labels.append(f"{name}[{', '.join(words)}]" if words else str(name))
    far = np.full(len(labels), np.inf)
    return Shape(dict(zip(names, shapes, strict=True)), several, -far, far, labels)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Average:
    """A function of a row, averaged over the rows that `_holding` puts after the constants."""

    function: Traced

    @property
    def operations(self) -> frozenset[str]:
        return self.function.operations

    def __call__(self, params: Any, constants: tuple[Any, ...]) -> Array:
        *own, (rows, shares) = constants
        return shares @ jax.vmap(lambda row: self.function(params, tuple(own), row))(rows)


def _holding(fit: Fit, population: Population, rows: Any) -> Fit:
    """The fit with each dataset's rows among its constants, so that a batch runs as one."""
    batch, groups, ranks = fit.problems, [], []
    count = len(fit) if fit.batched else 1
    owner = np.zeros(count, int) if batch.places is None else batch.places.group
    for number, (problem, own) in enumerate(zip(batch.groups, batch.ranks, strict=True)):
        index, shares = population.padded(np.flatnonzero(owner == number))
        held = take(rows, index), shares
        groups.append(problem.replace(constants=(*problem.constants, held)))
        place = len(jax.tree.leaves((problem.values, problem.constants)))
        added = (x.ndim - shares.ndim + 1 for x in jax.tree.leaves(held))
        ranks.append((*own[:place], *added, *own[place:]))
    batch = dataclasses.replace(batch, groups=tuple(groups), ranks=tuple(ranks))
    return dataclasses.replace(fit, problems=batch, solution=fit.dense)
