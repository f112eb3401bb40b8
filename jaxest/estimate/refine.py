"""Give a sum or quadrature more nodes until the fit no longer depends on them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.tracing import namespace, tracing
from jaxest.core.form import Form
from jaxest.core.problem import Problem
from jaxest.estimate.solution import Mark, Reason, Solution, among

_MOST_REFINEMENTS = 3
# An error of e in each row's log density moves an estimate by about e * sqrt(n) standard errors.
_NEGLIGIBLE_SHIFT = 1e-5


@functools.lru_cache(maxsize=256)
def _finer_form(form: Form) -> Form:
    return dataclasses.replace(form, refinement=form.refinement + 1)


def finer(problem: Problem) -> Problem:
    """The same problem with more nodes."""
    return problem.replace(form=_finer_form(problem.form))


def too_coarse(problem: Problem, values: Array, _: None = None) -> Array:
    """Whether more nodes would change the log-likelihood at `values` enough to matter."""
    params, fine = problem.layout.unravel(values), finer(problem)
    error = problem.total(
        lambda *block: jnp.abs(
            fine.block_loglik(params, *block) - problem.block_loglik(params, *block)
        )
    )
    rounding = 1e3 * jnp.finfo(error.dtype).eps * problem.nobs()
    return error > _NEGLIGIBLE_SHIFT * jnp.sqrt(problem.nobs()) + rounding


def refined(run: Any, solve: Callable[[], Solution]) -> Solution:
    """`solve()`, repeated with more nodes in `run` while a dataset's best fit needs them.

    What is still too coarse is `INEXACT`. Under a trace the number of nodes cannot grow.
    """
    solution, xp = solve(), namespace()
    if not run.problem.form.approximate:
        return solution
    coarse = run.map(too_coarse, solution.values, None)
    coarse = coarse & ~among(solution.reason, Reason.BAD_DATA, Reason.BAD_START)
    room = run.problem.form.refinement < _MOST_REFINEMENTS and not tracing()
    if room and coarse[run.winners(solution)].any():
        run.batch = run.batch.transform(finer)
        run.problem = run.batch.groups[0]
        return refined(run, solve)
    return solution._replace(
        reason=xp.where(coarse, Reason.INEXACT, solution.reason).astype(np.int32),
        marks=xp.where(coarse[:, None], Mark.UNKNOWN, solution.marks).astype(np.int8),
    )
