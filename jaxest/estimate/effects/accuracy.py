"""How far a fit would move if its effects were integrated out exactly."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.kernels import foresee
from jaxest.core.effects.integral import laplace, quadrature
from jaxest.core.effects.joint import Joint
from jaxest.core.effects.mode import Mode, mode_of
from jaxest.core.effects.problem import Mixed
from jaxest.core.layout import Layout
from jaxest.estimate.solution import Mark, Solution, is_estimate

_SETTLED_SHIFT, _SETTLED_LOGLIK = 1e-3, 5e-4
_MANY_ROWS = 5000
NOTABLE_SHIFT = 0.1  # in standard errors; the verdict mentions it
MATERIAL_SHIFT = 0.25  # a 95% interval then covers about 94%, so the fit warns
_STEP = 0.25  # in standard errors
_PAIRS = 32  # of antithetic draws
_REACH = 0.5  # of those draws, in the effects' standard deviations


class IntegrationError(NamedTuple):
    """What the exact integral would add to the log-likelihood, and to each element of the
    estimate in its standard errors."""

    loglik: Any
    shift: Any

    @property
    def largest(self) -> Any:
        return np.abs(self.shift).max(-1, initial=0)

    def unsettled(self, nobs: Any) -> Any:
        """Whether to add nodes. The log-likelihood of many rows may err in proportion."""
        allowed = _SETTLED_LOGLIK * np.maximum(nobs / _MANY_ROWS, 1)
        return (self.largest > _SETTLED_SHIFT) | (np.abs(self.loglik) > allowed)


def integration_error(
    solution: Solution, layout: Layout, run: Callable[..., Any]
) -> IntegrationError:
    """The estimate moves by the slope of the error, in units in which the information is one.

    `run(kernel, each=...)` maps a kernel over the solution's datasets.
    """
    regular = (solution.marks == Mark.REGULAR) & is_estimate(solution.reason)[..., None]
    known = lambda root, rows: np.where(rows[..., None], np.nan_to_num(root), 0)
    factor, basis = (
        known(solution.factor, regular),
        known(solution.basis, regular[..., layout.independent]),
    )
    errors = run(_errors, each=(solution.free, basis))
    shift = np.matvec(factor, errors[..., 1:] - errors[..., :1]) / _STEP
    se = np.linalg.norm(factor, axis=-1)
    return IntegrationError(
        errors[..., 0][()], np.where(se > 0, shift / np.where(se > 0, se, 1), 0)
    )


def foresee_error(problem: Mixed) -> None:
    """Have the check compile while the fit runs."""
    size, dtype = problem.layout.free_size, jax.dtypes.canonicalize_dtype(float)
    foresee(_errors, problem, (np.zeros(size, dtype), np.eye(size, dtype=dtype)), None)


def _errors(problem: Mixed, each: tuple[Array, Array], _: None) -> Array:
    free, basis = each
    points = free + _STEP * jnp.vstack([jnp.zeros_like(free), basis.T])
    return lax.map(functools.partial(_correction, problem), points)


def _correction(problem: Mixed, free: Array) -> Array:
    joint = Joint(problem, problem.params(free), problem.columns)
    mode, nodes = mode_of(joint), problem.integration.nodes
    by = lambda nodes: laplace(joint, mode) if nodes == 1 else quadrature(joint, mode, nodes)
    if not (rules := problem.rules):
        terms = _next_order(joint, mode)
    elif finer := [x for x in rules[nodes == 1 :] if x > nodes]:
        terms = by(finer[0]) - by(nodes)
    else:  # the last change bounds what is left
        terms = by(nodes) - by(max(x for x in rules if x < nodes))
    return jnp.sum(problem.counted(terms))


def _next_order(joint: Joint, mode: Mode) -> Array:
    """The term after Laplace's: the quartic remainder's mean, and half the cubic one's variance.

    That variance comes from the cubic's gradient, whose square averages over the effects. So
    unlike importance sampling, the estimate does not degrade with their number.
    """
    grouping, dense = joint.grouping, joint.grouping.pattern.dense
    z = jax.random.normal(jax.random.key(0), (_PAIRS, len(grouping.group)))
    z = _REACH * z * (grouping.group > 0).at[dense].set(dense > 0)
    square = lambda slope: joint.by_group(slope * mode.factor.solve(slope))

    def remainders(z: Array) -> tuple[Array, Array, Array]:
        sides = mode.free + jnp.outer(np.array([1, -1]), mode.factor.colour(z))
        quartic = jax.vmap(joint.values)(sides).mean(0) + joint.by_group(z**2 / 2)
        slope = jax.vmap(joint.gradient)(sides).mean(0)
        return quartic, slope, square(slope)

    quartic, slope, squares = (x.mean(0) for x in lax.map(remainders, z))
    of_mean = (_PAIRS * square(slope) - squares) / (_PAIRS - 1)
    terms = quartic - joint.values(mode.free) + (of_mean + (squares - of_mean) / 3) / 2
    return terms.at[1].add(terms[0]) / _REACH**4


def method_of(problem: Mixed) -> str:
    """A sentence on how the effects were integrated out."""
    nodes = problem.integration.nodes
    how = "by Laplace's approximation" if nodes == 1 else f"by adaptive quadrature on {nodes} nodes"
    return f"The random effects are integrated out {'exactly' if problem.is_exact else how}."


def remark(problem: Mixed, error: IntegrationError, layout: Layout) -> str:
    """What the verdict adds if the error matters."""
    if error.largest <= NOTABLE_SHIFT:
        return ""
    laplaces = problem.integration.nodes == 1
    subject = "Laplace's approximation" if laplaces else "The quadrature"
    if np.isnan(error.largest):
        return (
            f" {subject} could not be checked, as the model is undefined near some effects' modes."
        )
    k = int(np.argmax(np.abs(error.shift)))
    way = "raise" if error.shift[k] > 0 else "lower"
    advice = "A parametric bootstrap measures the bias."
    if problem.rules and not problem.integration.automatic:
        advice = "Leave nodes= out to have it refined."
    return (
        f" {subject} matters here: the exact likelihood would {way} "
        f"{layout.names[k]} by about {error.largest:.2g} standard errors. {advice}"
    )
