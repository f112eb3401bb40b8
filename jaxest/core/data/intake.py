"""Join a model, its data and the caller's options into a batch of problems."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxest._runtime.batch import Batch, Places
from jaxest._runtime.code import check_code
from jaxest._runtime.tracing import is_array, namespace
from jaxest.core.data.columns import Unreadable, as_column, read
from jaxest.core.data.groups import Division
from jaxest.core.data.padding import Table, cleaned, grouped, padded, stacked
from jaxest.core.data.preparation import model_count, prepared
from jaxest.core.data.reading import Reader
from jaxest.core.data.sharding import divided, unmarked
from jaxest.core.effects.fields import effects_of
from jaxest.core.effects.intake import check_labels, grouping_ranks, mixed, restricted_coefficients
from jaxest.core.effects.labels import with_numeric_labels
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.hooks import is_rowwise
from jaxest.core.layout import Skeleton
from jaxest.core.model import Model
from jaxest.core.prior import as_penalties
from jaxest.core.problem import Problem
from jaxest.core.restrictions import restrictions, with_fixed

_MAPPABLE = ("data", "model", "weights")


class Intake(NamedTuple):
    """The problems, how many there are (None for a single one), and the caller's data.

    `copies` pairs each column of the data with the copy that its problem holds. `division` says
    where the rows were in a long table that `by=` divided.
    """

    batch: Batch[Problem]
    size: int | None
    data: Any
    copies: Sequence[tuple[Any, Any]]
    division: Division | None = None

    @property
    def members(self) -> np.ndarray:
        return np.arange(self.size or 1)


def take_in(
    model: Any,
    data: Any,
    *,
    weights: Any = None,
    fixed: Any = None,
    tied: Any = None,
    prior: Mapping[Any, Any] | None = None,
    missing: str = "error",
    batched: bool | str | Sequence[str] = False,
    as_given: bool = False,
    nodes: int | None = None,
    reml: bool = False,
) -> Intake:
    """`as_given` keeps even a row model's data unpadded, for methods that see all of them."""
    mapped = mapped_parts(batched, weights)
    if missing not in ("error", "raise", "drop", None):
        raise ValueError(f"missing must be 'error' or 'drop', and is {missing!r}.")
    if "model" in mapped and isinstance(model, (list, tuple)):
        model = jax.tree.map(lambda *x: namespace().stack(x) if is_array(x[0]) else x[0], *model)
    if not isinstance(model, Model):
        hint = f" Create one: {model.__name__}()." if isinstance(model, type) else ""
        raise ModelError(f"The model must be an instance of jx.Model, not {model!r}.{hint}")
    has_effects = bool(effects_of(model))
    coefficients = restricted_coefficients(model, has_effects, nodes, reml)
    if reml and tied:
        raise ModelError("REML integrates out coefficients that a tie may read. Leave reml out.")
    as_given &= not has_effects
    divisible = is_rowwise(model) and not (mapped or as_given or has_effects)
    data, weights, mesh = unmarked(data, weights, divisible)
    weighted = weights is not None
    model, data, weights, mapped = prepared(model, data, weights, mapped)
    ragged = "data" in mapped and isinstance(data, list)
    source = data
    if has_effects:
        label = functools.partial(with_numeric_labels, model)
        data = list(map(label, data)) if ragged else label(data)
    rowwise = is_rowwise(model)
    as_given = as_given or not rowwise
    if as_given and (weighted or missing == "drop"):
        raise DataError(
            f"{type(model).__name__} takes its data whole, so it cannot use weights or drop rows. "
            "Define log_prob(row), with expected_stats(row) for EM, or remove the rows yourself."
        )

    check_code(model)  # a model may hold a result, as a predictive distribution does
    leaves, structure = jax.tree.flatten(model)
    leaves = [np.float64(x) if type(x) is float else x for x in leaves]
    sizes = {"model": model_count(leaves)} if "model" in mapped else {}
    skeleton = Skeleton.of(leaves, structure, len(sizes))
    held = restrictions(fixed, tied)
    reader = Reader(skeleton, held, rowwise, int("data" in mapped and not ragged), {})
    take = lambda data, weights: _table(reader, data, weights, "weights" in mapped, as_given)

    if ragged:
        sizes["data"] = len(data)
        tables = list(map(take, data, weights, strict=True))
    else:
        tables = [take(data, weights)]
        if "data" in mapped:
            sizes["data"] = len(tables[0].columns[0])
        if "weights" in mapped:
            sizes["weights"] = len(tables[0].weights)
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        counts = listing([f"{count} in {name}" for name, count in sizes.items()])
        raise DataError(f"A batch needs the same positive number of each, but has {counts}.")
    size = next(iter(sizes.values()), None)

    lead = (sizes["model"],) if "model" in mapped else ()
    groups, ranks, copies = [], [], []
    sets = grouped(tables, as_given) if ragged else [[0]]
    for members in sets:
        table = tables[members[0]]
        if ragged:
            table, length = stacked([tables[m] for m in members], as_given)
        elif mesh is None:
            table, length = padded(table, as_given)
            copies = list(zip(tables[0].columns, table.columns, strict=True))
        if mesh is None:
            table = cleaned(table, length, missing == "drop")
        else:
            table, length = divided(table, mesh, missing == "drop", leaves)
        values, constants = table.form.layout.split(leaves, lead)
        values = with_fixed(table.form.layout, values, fixed)
        problem = Problem(
            values, constants, tuple(table.columns), table.weights, length,
            as_penalties(prior, table.form.layout), table.form,
            shards=1 if mesh is None else mesh.size,
        )  # fmt: skip
        own: tuple[int, ...] = ranks_of(problem, len(lead))
        if has_effects:
            datasets = [data[m] for m in members] if ragged else [data]
            check_labels(table.form, source[0] if ragged else source)
            problem = mixed(problem, datasets, nodes, coefficients)
            own += grouping_ranks(problem.grouping)
        ranks.append(own)
        if ragged and lead:
            values, constants = jax.tree.map(
                lambda x, m=members: x[np.array(m)], (values, constants)
            )
            problem = problem.replace(values=values, constants=constants)
        groups.append(problem)
    return Intake(Batch(tuple(groups), tuple(ranks), places_of(sets)), size, source, copies)


def mapped_parts(batched: bool | str | Sequence[str], weights: Any) -> set[str]:
    if isinstance(batched, (bool, np.bool_)):
        batched = ("data",) if batched else ()
    mapped = {batched} if isinstance(batched, str) else set(batched)
    if not mapped <= set(_MAPPABLE):
        raise ValueError(f"batched must be True, False or some of {_MAPPABLE}, not {batched!r}.")
    if weights is None:
        return mapped - {"weights"}
    return mapped | {"weights"} if "data" in mapped else mapped


def _table(reader: Reader, data: Any, weights: Any, several: bool, as_given: bool) -> Table:
    found = read(data)
    if as_given and reader.rowwise:
        lengths = [x.shape[reader.lead] for x in found.leaves if np.ndim(x) > reader.lead]
        reader = reader._replace(rows=max(lengths, default=1))
    empty = [0 in x.shape[: reader.lead + 1] for x in found.leaves if hasattr(x, "shape")]
    # An empty member of a ragged batch of row models is only a bad dataset.
    if (not found.leaves or (empty and all(empty))) and not reader.rowwise:
        raise DataError("The data have no rows.")
    if found.order and isinstance(weights, str):  # weights are no part of a row read as a vector
        found = found._replace(order=tuple(name for name in found.order if name != weights))
    form, columns = reader(found)
    if weights is None:
        return Table(form, columns, None, reader.lead)
    if isinstance(weights, str):
        named = jax.tree.unflatten(found.structure, found.leaves)
        if not isinstance(named, dict) or weights not in named:
            raise DataError(f"weights names {weights!r}, which is not a column of the data.")
        weights = named[weights]
    weights = as_column(weights)
    if isinstance(weights, Unreadable):
        raise DataError(f"The column of weights {weights.reason}.")
    rows = columns[0].shape[reader.lead]
    if weights.shape[-2:] == (rows, 1) and rows > 1:
        weights = weights[..., 0]
    axes = 1 + (reader.lead or (several and weights.ndim == 2))
    if weights.ndim != axes or weights.shape[-1] != rows:
        needed = columns[0].shape[: reader.lead + 1]
        raise DataError(f"The weights have shape {weights.shape}, but the rows have {needed}.")
    return Table(form, columns, weights, reader.lead)


def ranks_of(problem: Problem, lead: int) -> tuple[int, ...]:
    """The dimensions of each leaf of one member."""
    form = problem.form
    return (
        1,
        *(x.ndim - lead for x in problem.constants),
        *(len(form.leaves[k].shape) + form.rowwise for k in form.used),
        *(1,) * (problem.weights is not None),
        *(0,) * (problem.length is not None),
        *(np.ndim(x) for x in jax.tree.leaves(problem.penalties)),
    )


def places_of(sets: list[list[int]]) -> Places | None:
    if len(sets) == 1:
        return None
    order = np.argsort(np.concatenate(sets))
    group = np.repeat(np.arange(len(sets)), [len(members) for members in sets])
    return Places(group[order], np.concatenate([np.arange(len(m)) for m in sets])[order])
