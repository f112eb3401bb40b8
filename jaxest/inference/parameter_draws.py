"""Draws of the parameters that carry their uncertainty into a prediction interval.

They follow the likelihood, as a density in the free coordinates. For a regression in a
location-scale family that makes the interval exact at any sample size: Student's, for a normal.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.problem import Problem
from jaxest.estimate.solution import Mark, Solution
from jaxest.inference.quantity import information_factor
from jaxest.inference.steps import free_root

_AMPLE = 500  # rows for each parameter, beyond which the likelihood is as good as normal
_CHAINS = (32, 1024)  # the fewest and the most; with more rows, the parameters matter less
_CHAIN_EFFORT = 200_000  # chains times squared rows, for each parameter
_WARM_UP, _KEPT, _LEAPS = 16, 8, 8
_CHAIN_PASSES = 3  # a fit's passes that take as long as one chain among many
_STEP = (0.15, 0.9)  # in standard errors
_FAR, _PLATEAU = 50, 20  # a likelihood that falls less, so many errors out, has levelled off
_SLOPING = 0.5  # how far the fall beside an edge may be from what its slope foretells


def _chains(problem: Problem) -> int:
    size = problem.layout.free_size
    if not size or problem.rows > _AMPLE * (size + 2):
        return 0
    return int(np.clip(_CHAIN_EFFORT * (size + 2) // problem.rows**2, *_CHAINS))


def passes_to_draw(problem: Problem) -> int:
    """How many of a fit's passes over the data would take as long as `standard_draws`."""
    return _CHAIN_PASSES * _chains(problem)


def standard_draws(
    problem: Problem, solution: Solution, unit: Array, key: Any, count: int
) -> Array:
    """`count` moves from the estimate, in standard errors. `unit` is one observation's weight."""
    size, chains = problem.layout.free_size, _chains(problem)
    if not chains:
        return jax.random.normal(key, (count, size))
    likelihood = solution._replace(factor=information_factor(problem, solution))
    root = free_root(problem, likelihood, solution.marks == Mark.REGULAR) * jnp.sqrt(unit)
    errors = jnp.linalg.norm(root, axis=1)
    below, above = _plateaus(problem, solution, errors, unit)

    def log_density(z: Array) -> tuple[Array, Array]:
        value, gradient = problem.value_and_grad(solution.free + root @ z)
        # A plateau has infinite mass, so that side gets the normal approximation's tail.
        held = jnp.where(jnp.where(root @ z < 0, below, above), 1 / errors, 0)
        away = held * (root @ z)
        return value / unit - away @ away / 2, (gradient / unit - held * away) @ root

    draws = _hamiltonian(log_density, key, chains, size)
    return draws[np.arange(count) % len(draws)]


def edge_draws(problem: Problem, solution: Solution, unit: Array, key: Any, count: int) -> Array:
    """`count` moves of the free coordinates away from an edge of the support, as a uniform has.

    The likelihood has a slope there and no peak. It falls off like a power of the distance.
    """
    held = ~free_root(problem, solution, solution.marks == Mark.REGULAR).any(1)
    scales = jnp.where(held, -unit / problem.value_and_grad(solution.free)[1], 0)
    falls = _falls(problem, solution, jnp.diag(scales)) / unit
    scales = jnp.where(abs(falls - 1) < _SLOPING, scales, 0)
    rows = jnp.maximum(solution.nobs / unit, 2)
    return scales * rows * jnp.expm1(jax.random.exponential(key, (count, len(held))) / (rows - 1))


def _falls(problem: Problem, solution: Solution, moves: Array) -> Array:
    height = lambda move: problem.objective(problem.params(solution.free + move))
    return solution.objective - lax.map(height, moves)


def _plateaus(problem: Problem, solution: Solution, errors: Array, unit: Array) -> Array:
    """Whether the likelihood levels off below and above each coordinate: (2, free)."""
    moves = _FAR * jnp.concatenate([-jnp.diag(errors), jnp.diag(errors)])
    return (_falls(problem, solution, moves) / unit < _PLATEAU).reshape(2, -1) & (errors > 0)


def _hamiltonian(log_density: Any, key: Any, chains: int, size: int) -> Array:
    """Short chains from the estimate. The information is their metric, so nothing needs tuning."""
    evaluate = jax.vmap(log_density)
    moving, deciding = jax.random.split(key)
    momenta = jax.random.normal(moving, (_WARM_UP + _KEPT, chains, size))
    uniforms = jax.random.uniform(deciding, (_WARM_UP + _KEPT, 2, chains))

    def transition(state: tuple[Array, ...], noise: tuple[Array, Array]) -> Any:
        first, (jitter, chance) = noise
        step = (_STEP[0] + np.ptp(_STEP) * jitter)[:, None] * min((4 / size) ** 0.25, 1)

        def leap(_: Any, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            z, _, gradient, momentum = carry
            momentum = momentum + step * gradient / 2
            value, gradient = evaluate(z := z + step * momentum)
            return z, value, gradient, momentum + step * gradient / 2

        *new, last = lax.fori_loop(0, _LEAPS, leap, (*state, first))
        gain = new[1] - state[1] + (first**2 - last**2).sum(1) / 2
        accepted = jnp.log(chance) < gain
        state = tuple(jnp.where(accepted, a.T, b.T).T for a, b in zip(new, state, strict=True))
        return state, state[0]

    # Any finite first proposal is accepted, which spares compiling the density a second time.
    origin = jnp.zeros((chains, size))
    draws = lax.scan(transition, (origin, jnp.full(chains, -jnp.inf), origin), (momenta, uniforms))
    return draws[1][_WARM_UP:].reshape(-1, size)
