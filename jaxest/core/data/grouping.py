"""Take in the groups of a long table, or a dict of tables, as a batch with labels."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxest._runtime.batch import Batch
from jaxest._runtime.tracing import tracing
from jaxest.core.data.groups import Division, Split, named_tables, split
from jaxest.core.data.intake import Intake, mapped_parts, places_of, ranks_of, take_in
from jaxest.core.data.padding import Table, bucket, cleaned, grouped
from jaxest.core.data.preparation import has_own_preparation
from jaxest.core.data.selection import columns_in, rows_of
from jaxest.core.effects.fields import effects_of
from jaxest.core.errors import DataError, listing
from jaxest.core.hooks import is_rowwise
from jaxest.core.labels import Labels
from jaxest.core.layout import fields_of
from jaxest.core.model import Model
from jaxest.core.problem import Problem


def take_in_groups(
    model: Any, data: Any, *, weights: Any, batched: Any, by: Any = None, **options: Any
) -> Intake:
    """As `take_in`, for the verbs that take `by` or a dict of tables."""
    mapped = mapped_parts(batched, weights)
    division = None
    if by is not None:
        if mapped - {"model"}:
            raise DataError("by= makes a batch of one long table, so leave out batched=.")
        groups, labels = split(data, by, weights, options.get("missing") == "drop")
        division = Division(groups.order, groups.ends, len(columns_in(groups.table)[0]))
        intake = None if mapped else _at_once(model, groups, weights, options)
        if intake is not None:
            return _labelled(intake, labels, division)
        data = groups.parts()
        if not (weights is None or isinstance(weights, str)):
            weights = groups._replace(table=weights).parts()
    elif "data" in mapped and (keys := named_tables(data)):
        labels, data = keys, list(data.values())
        weights = _in_order(weights, labels) if isinstance(weights, Mapping) else weights
    else:
        return take_in(model, data, weights=weights, batched=batched, **options)
    intake = take_in(model, data, weights=weights, batched=[*mapped, "data"], **options)
    return _labelled(intake, labels, division)


def _labelled(intake: Intake, labels: Labels, division: Division | None) -> Intake:
    return intake._replace(
        batch=dataclasses.replace(intake.batch, labels=labels), division=division
    )


def _in_order(weights: Mapping[Any, Any], labels: Labels) -> list[Any]:
    if lacking := [repr(label) for label in labels.values if label not in weights]:
        raise DataError(f"The dict of weights has none for {listing(lacking)}.")
    return [weights[label] for label in labels.values]


def _at_once(model: Any, groups: Split, weights: Any, options: dict[str, Any]) -> Intake | None:
    """Read the whole table once and divide its columns; None unless each row is read alone."""
    if not isinstance(model, Model) or tracing() or options.get("as_given"):
        return None
    if not is_rowwise(model) or effects_of(model) or has_own_preparation(model):
        return None
    table, order = groups.table, groups.order
    if len(order) < len(
        columns_in(table)[0]
    ):  # a row without a label must not bring a level of its own
        order, kept = np.argsort(np.argsort(order)), np.sort(order)
        table, weights = rows_of(table, kept), rows_of(weights, kept)
    whole = take_in(model, table, weights=weights, **options)
    problem = whole.batch.groups[0]
    # A centre or a knot that was learned from the whole table is not any group's own.
    learned = len(problem.constants) > sum(f.role == "constant" for f, _ in fields_of(model))
    if learned or problem.shards > 1 or problem.length != len(order):
        return None
    groups = Split(whole.data, order, groups.ends)
    rows = groups.rows()
    sets = grouped([Table(problem.form, [own], None, 0) for own in rows], False)
    problems = [_stacked(problem, groups, np.array(members)) for members in sets]
    ranks = tuple(ranks_of(part, 0) for part in problems)
    return Intake(Batch(tuple(problems), ranks, places_of(sets)), len(rows), groups, ())


def _stacked(problem: Problem, groups: Split, members: np.ndarray) -> Problem:
    """The problems of these groups, each padded with copies of its first row."""
    lengths = np.diff(groups.ends, prepend=0)[members]
    equal = lengths.min() == lengths.max()
    firsts, width = (
        groups.ends[members] - lengths,
        lengths[0] if equal else bucket(int(lengths.max())),
    )
    rows = np.repeat(groups.order[firsts, None], width, 1)
    group, step = np.nonzero(np.arange(width) < lengths[:, None])
    rows[group, step] = groups.order[firsts[group] + step]
    weights = None if problem.weights is None else problem.weights[rows]
    table = Table(problem.form, [x.take(rows, 0) for x in problem.columns], weights, 1)
    length: Any = None if equal else lengths
    # A row without weight holds a copy of another, which must be one of its own group.
    table = cleaned(table, length, False)
    return problem.replace(columns=tuple(table.columns), weights=table.weights, length=length)
