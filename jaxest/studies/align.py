"""Give a fit's components the labels that they have in the true model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.layout import Layout
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Solution
from jaxest.inference.quantity import information_factor
from jaxest.optimize.control import choose


def comparable(layout: Layout, truth: Layout | None) -> bool:
    """Whether two models have the same parameters."""
    shapes = lambda of: [(name, slot.shape) for name, slot in of.slots.items()]
    return truth is not None and shapes(layout) == shapes(truth)


def aligned(fit: Fit, like: Any) -> Fit:
    """The same fit, with its labels in the order of the flat values `like`."""
    if not fit.problems.groups[0].form.has_labels:
        return fit
    solution, sandwich = fit.map(_align, like, fit.dense), fit.sandwich
    if sandwich is not None:
        sandwich = sandwich._replace(factor=fit.map(information_factor, None, solution))
    return dataclasses.replace(fit, solution=solution, sandwich=sandwich)


def _align(problem: Problem, solution: Solution, like: Array) -> Solution:
    layout = problem.layout
    model = lambda values: problem.model(layout.unravel(values))
    move = lambda values: layout.flatten(model(values).canonical(model(like)))
    move_free = lambda free: layout.evaluable(move(layout.ravel(problem.params(free))))
    values, slopes = move(solution.values), jax.jacfwd(move)(solution.values)
    relabelled = solution._replace(
        values=values,
        free=layout.evaluable(values),
        origin=layout.evaluable(values),
        basis=jax.jacfwd(move_free)(solution.free) @ solution.basis,
        factor=_mix(slopes, solution.factor),
        marks=solution.marks[jnp.argmax(jnp.abs(slopes), 1)],
    )
    # Fixed values, or a prior that differs between the components, already tell them apart.
    before, after = (problem.penalty(layout.unravel(v)) for v in (solution.values, values))
    allowed = jnp.where(layout.held, values == solution.values, True).all()
    allowed &= jnp.isclose(before, after) & (values != solution.values).any()
    return choose(allowed, relabelled, solution)


def _mix(slopes: Array, factor: Array) -> Array:
    """`slopes @ factor`, where a row that is not finite spoils only the rows made from it."""
    broken = ~jnp.isfinite(factor).all(1)
    mixed = slopes @ jnp.where(broken[:, None], 0, factor)
    return jnp.where(((slopes != 0) & broken).any(1)[:, None], jnp.nan, mixed)
