"""Give a problem the structure of its effects, and a rule to integrate them by."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxest._runtime.tracing import is_tracer
from jaxest.core.data.columns import as_column, read
from jaxest.core.data.frames import Unreadable, as_table
from jaxest.core.data.padding import bucket
from jaxest.core.effects import labels
from jaxest.core.effects.coordinates import Block, label_names
from jaxest.core.effects.labels import Levels
from jaxest.core.effects.problem import Integration, Mixed, whole_form
from jaxest.core.effects.rules import MOST_NODES, ladder
from jaxest.core.effects.structure import Grouping, grouping_of, padded, pieces_of
from jaxest.core.errors import DataError, ModelError, check_count, listing
from jaxest.core.form import Form
from jaxest.core.problem import Problem
from jaxest.optimize.sparse.ordering import TooLarge

_MOST_STATES = 20_000_000
_SPARE_WORK = 1 << 17  # rows times nodes that take less time than compiling a second rule


def label_columns(blocks: Sequence[Block], data: Any) -> dict[str, np.ndarray]:
    """The columns that the effects read, from data whose labels are numbers."""
    values = lambda x: x if is_tracer(x) else read(x).leaves[0]
    found = {name: values(data[name]) for name in label_names(blocks)}
    if traced := [repr(name) for name, x in found.items() if is_tracer(x)]:
        raise DataError(
            f"The labels in {listing(traced)} decide the structure of the fit, so they cannot be "
            "traced. Pass them as a NumPy array from outside jit or vmap."
        )
    return {name: np.asarray(x) for name, x in found.items()}


def levels_in(
    blocks: Sequence[Block], columns: Mapping[str, np.ndarray], rows: np.ndarray, length: int,
    apart: int = 0, period: int = 0,
) -> list[Levels]:  # fmt: skip
    """The levels of each effect among `rows`, which are those of `length` that count.

    Rows from `apart` on share no group with those before, and the order starts again at `period`.
    """
    later = lambda first: np.arange(length) >= first
    columns = {name: np.broadcast_to(x, length) for name, x in columns.items()}
    for name, values in columns.items():
        labels.require_labels(name, values, rows)
    found = []
    for block in blocks:
        by = [columns[name] for name in block.by]
        groups = labels.combined([x[rows] for x in (*by, later(apart))], len(rows))
        if not block.serial:
            found.append(labels.group_levels(groups))
            continue
        if block.over:
            steps = labels.step_numbers(block.over, columns[block.over][rows])
        else:  # a row that does not count is still a step
            every = labels.combined([*by, later(period)], length)
            order = np.argsort(every, kind="stable")
            steps = (np.argsort(order) - np.searchsorted(every[order], every))[rows]
        if (count := int(labels.chain_lengths(groups, steps)[1].sum())) > _MOST_STATES:
            raise DataError(
                f"The process {block.name} would have {count:,} steps, and the limit is "
                f"{_MOST_STATES:,}. Every whole number between the values of {block.over!r} is a "
                "step, so give them a coarser unit."
            )
        found.append(labels.chain_levels(groups, steps))
    return found


def live_rows(weights: Any, length: int) -> np.ndarray:
    """The rows that count. Weights that are traced, or differ within a batch, may use any."""
    if weights is None or is_tracer(weights):
        return np.arange(length)
    rows = np.flatnonzero(np.atleast_2d(weights[..., :length] != 0).any(0))
    return rows if len(rows) else np.arange(length)  # the fit reports data with no rows


def restricted_coefficients(model: Any, has_effects: bool, nodes: Any, reml: bool) -> str | None:
    """The parameter that REML is to integrate out, if it is wanted."""
    if not has_effects and (nodes is not None or reml):
        raise ModelError(
            f"{'reml' if reml else 'nodes'}= is for a model with random effects, and this "
            f"{type(model).__name__} has none."
        )
    if reml and not model.defines("location_coefficients"):
        raise ModelError(
            "reml=True integrates out the location coefficients of a jx.Regression, and "
            f"{type(model).__name__} has none that jaxest knows of. Leave reml out."
        )
    return model.location_coefficients() if reml else None


def grouping_ranks(grouping: Grouping) -> tuple[int, ...]:
    """The dimensions of each leaf of one dataset's structure."""
    return tuple(x.ndim - (grouping.group.ndim - 1) for x in jax.tree.leaves(grouping))


def mixed(
    problem: Problem, datasets: Sequence[Any], nodes: int | None, coefficients: str | None
) -> Mixed:
    """The row model's `problem` with its effects integrated out.

    `datasets` are its members' data, or else the one that they share or are stacked in.
    """
    form = problem.form
    if form.mode == "differences":
        raise ModelError(
            "Random effects need higher derivatives of log_prob, which its custom derivative does "
            "not have. With diffrax, pass adjoint=diffrax.ForwardMode()."
        )
    size = int(problem.layout.slots[coefficients].independent.sum()) if coefficients else 0
    coefficients = coefficients if size else None
    lead = problem.columns[0].shape[: -1 - len(form.leaves[form.used[0]].shape)]
    groupings, places = _groupings(problem, datasets, lead, size)
    dimensions: Any = max(int(x.place.max()) + 1 for x in groupings)
    coupled = any(x.pattern.dense.size for x in groupings)
    dimensions = math.inf if coupled else dimensions
    integration = _integration(form, dimensions, nodes, problem.rows, batched=bool(lead))
    groupings = padded(groupings, int if lead else bucket)
    grouping = groupings[0]
    if len(groupings) > 1:
        grouping = jax.tree.map(lambda *x: np.stack(x)[places], *groupings)
    return Mixed(
        **problem.fields(form=whole_form(form, problem.rows)),
        grouping=grouping,
        integration=integration._replace(coefficients=coefficients),
    )


def regrouped(old: Mixed, rows: Problem) -> Mixed:
    """Other `rows` of the same model, which hold their labels, under the same rule."""
    if ordered := [block.name for block in old.form.effects if block.serial and not block.over]:
        raise DataError(
            f"A repeated row would become a step of its own in {ordered[0]}. Declare the column of "
            "steps with over=."
        )
    places = jax.tree.unflatten(rows.form.structure, range(len(rows.form.leaves)))
    columns = dict(zip(rows.form.used, rows.columns, strict=True))
    data = {name: columns[places[name]][: rows.length] for name in label_names(old.form.effects)}
    new = mixed(rows, [data], 1, old.integration.coefficients)
    return dataclasses.replace(new, integration=old.integration)


def check_labels(form: Form, given: Any) -> None:
    """Refuse a model that computes with labels which are not numbers, and so became codes."""
    for name in form.labels_read:
        if isinstance(column := as_column(as_table(given)[name]), Unreadable):
            raise DataError(f"The model reads column {name!r}, which {column.reason}.")


def _groupings(
    problem: Problem, datasets: Sequence[Any], lead: tuple[int, ...], coefficients: int
) -> tuple[list[Grouping], np.ndarray]:
    """The distinct structures, and which each member has. Members of a study share one."""
    blocks, count = problem.form.effects, lead[0] if lead else 1
    columns = [label_columns(blocks, data) for data in datasets]
    if len(columns) < count:
        whole = {name: np.broadcast_to(x, (count, problem.rows)) for name, x in columns[0].items()}
        columns = [{name: x[k] for name, x in whole.items()} for k in range(count)]
    lengths = np.broadcast_to(problem.rows if problem.length is None else problem.length, count)
    known: dict[tuple, int] = {}
    groupings: list[Grouping] = []
    places = np.zeros(count, int)
    for k, (own, length) in enumerate(zip(columns, lengths.tolist(), strict=True)):
        weights = problem.weights
        rows = live_rows(weights[k] if lead and weights is not None else weights, length)
        key = (length, rows.tobytes(), *(x.tobytes() for x in own.values()))
        if key not in known:
            known[key] = len(groupings)
            levels = levels_in(blocks, own, rows, length)
            if not lead:
                _require_several(blocks, levels)
            width = len(groupings[0].rows) if groupings else None
            grouping = _affordable(blocks, levels, rows, coefficients, width)
            pieces = None if lead else pieces_of(blocks, levels, rows, grouping)
            groupings.append(grouping._replace(pieces=pieces))
        places[k] = known[key]
    return groupings, places


def _require_several(blocks: Sequence[Block], levels: Sequence[Levels]) -> None:
    for block, own in zip(blocks, levels, strict=True):
        if len(own.rows) < 2:
            columns = listing([repr(name) for name in block.columns])
            raise DataError(
                f"The effect {block.name} has only one level, as every row has the same "
                f"{columns or 'step'}. Its variance needs several: leave the effect out."
            )


def _affordable(blocks: Sequence[Block], levels: Sequence[Levels], *rest: Any) -> Grouping:
    try:
        return grouping_of(blocks, levels, *rest)
    except TooLarge as size:
        counts = [f"{len(own.rows):,} of {x.name}" for x, own in zip(blocks, levels, strict=True)]
        raise DataError(
            f"The effects are too large for memory. With their levels, {listing(counts)}, they "
            f"need {size}. Fit a sample of the groups, or leave out a crossed factor."
        ) from None


def _integration(
    form: Form, dimensions: Any, nodes: int | None, rows: int, batched: bool
) -> Integration:
    if nodes is not None:
        check_count("nodes", nodes)
    heavy = not all(block.standard for block in form.effects)
    one_factor = len({x.by for x in form.effects}) == 1 and not any(x.serial for x in form.effects)
    rules = ladder(dimensions, heavy)
    if form.quadratic or (nodes in (None, 1) and not (one_factor and rules)):
        return Integration(automatic=nodes is None)
    if nodes is None:
        spare = not batched and rows * rules[1] ** dimensions <= _SPARE_WORK
        return Integration(rules[spare], dimensions, heavy)
    if nodes ** min(dimensions, MOST_NODES) > MOST_NODES:
        raise DataError(
            f"nodes={nodes} is too many here, where a group may have {MOST_NODES:,} nodes in all "
            "its dimensions. Crossed, serial and deeply nested effects, and reml=True, need "
            "nodes=1 or the default."
        )
    return Integration(int(nodes), dimensions, heavy and nodes >= min(rules or [nodes + 1]), False)
