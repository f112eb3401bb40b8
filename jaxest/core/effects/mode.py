"""The mode of the effects given the data, with exact derivatives in everything else."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.effects.joint import Joint
from jaxest.optimize.sparse.cholesky import Factor, factorise, pick

_MOST_STEPS = 100
_BACKTRACK = 0.25
_FAR = 1e-6  # a squared Newton decrement, below which a step is taken on trust


class Mode(NamedTuple):
    """The coordinates, the factor of the curvature there, and for each group whether it is one."""

    free: Array
    factor: Factor
    found: Array


class _Ascent(NamedTuple):
    steps: Array
    free: Array
    values: Array
    step: Array
    decrement: Array
    factor: tuple[Array, ...]  # without its pattern


def mode_of(joint: Joint, factor: Factor | None = None) -> Mode:
    """Newton's method finds it, and the implicit function theorem differentiates it.

    A quadratic joint density has one `factor` everywhere, which the caller may already have.
    """
    problem, pattern = joint.problem, joint.grouping.pattern
    held = Joint(*lax.stop_gradient((problem, joint.params, joint.columns)))
    start = held.start()
    curvature = lambda free: factorise(pattern, joint.expand(free).entries)
    if problem.form.quadratic:
        factor = factor or curvature(start)
        known = lax.stop_gradient(factor)
        free, found = start + known.solve(held.gradient(start)), jnp.array(True)
    else:
        free, known, found = _ascend(held, start)

    def solve(hessian: Callable[[Array], Array], b: Array) -> Array:
        return lax.custom_linear_solve(hessian, b, lambda _, b: -known.solve(b), symmetric=True)

    free = lax.custom_root(joint.gradient, free, lambda _, root: root, solve)
    return Mode(free, factor or curvature(free), found)


def _ascend(joint: Joint, start: Array) -> tuple[Array, Factor, Array]:
    """Each independent group accepts or shortens its own step, so that none holds up another."""
    grouping, eps = joint.grouping, jnp.finfo(start.dtype).eps
    coupled = grouping.pattern.dense.size > 0
    pooled = lambda x: jnp.full_like(x, x.sum()) if coupled else x
    settled = lambda state: ~(state.decrement > 50 * eps)

    def advance(state: _Ascent) -> _Ascent:
        trial = state.free + state.step
        values, gradient, entries = joint.expand(trial)
        factor = factorise(grouping.pattern, entries)
        step, values = factor.solve(gradient), pooled(values)
        decrement = pooled(joint.by_group(step * gradient))
        near = (state.decrement < _FAR) | (state.steps == 0)
        better = (values >= state.values) & jnp.isfinite(decrement) | near
        moves = pick(better, grouping.group)
        return _Ascent(
            state.steps + 1,
            jnp.where(moves, trial, state.free),
            jnp.where(better, values, state.values),
            jnp.where(moves, step, _BACKTRACK * state.step),
            jnp.where(better, decrement, state.decrement),
            factor[1:],
        )

    unknown = jnp.ones(len(grouping.counts))
    shapes = jax.eval_shape(factorise, grouping.pattern, jnp.ones(len(grouping.standard)))
    blank = tuple(map(jnp.zeros_like, shapes[1:]))
    state = _Ascent(jnp.zeros((), int), start, unknown, jnp.zeros_like(start), unknown, blank)
    running = lambda state: (state.steps < _MOST_STEPS) & ~settled(state).all()
    end = lax.while_loop(running, advance, state)
    found = end.decrement < jnp.sqrt(eps)
    free = end.free + jnp.where(pick(found, grouping.group), end.step, 0)
    return free, Factor(grouping.pattern, *end.factor), found
