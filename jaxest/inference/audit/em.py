"""Check a model's EM steps against its likelihood, and find the step that is wrong."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.kernels import call
from jaxest.core.latent.marginal import writes_e_step
from jaxest.core.latent.steps import completed
from jaxest.core.problem import Problem
from jaxest.estimate.em.step import derives_e_step, em_step, surrogate, writes_q, written_step
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Reason
from jaxest.inference.audit.findings import Finding, owners
from jaxest.inference.audit.sampler import likelihood_method
from jaxest.inference.guards import has_estimate
from jaxest.inference.rows import scores
from jaxest.optimize.derivatives import Local
from jaxest.optimize.linalg import scatter

FISHER = "Fisher's identity"
MARGINAL = "complete density sums to the likelihood"
MONOTONE = "EM is monotone"
STATIONARY = "EM stops where the score is zero"

_STEPS = 8
_MOST_ROWS = 4096


def _tolerance(values: np.ndarray) -> float:
    """The square root of the precision, which separates a mistake from rounding."""
    return float(np.sqrt(np.finfo(values.dtype).eps))


def _step(problem: Problem, values: Array) -> tuple[Array, Array]:
    """A step of EM, by the written M-step even where fixed values would have it replaced."""
    params = problem.layout.unravel(values)
    written = problem.model(params).defines("m_step")
    return written_step(problem, params) if written else em_step(problem, values)


def _points(problem: Problem, best: Array) -> Array:
    """The given values, and two points near the estimate. One start's symmetry can hide a bug."""
    layout = problem.layout
    free = layout.evaluable(best)
    curvature = jnp.abs(problem.expand(free, jnp.eye(len(free))).curvature.diagonal())
    reach = jnp.where(curvature > 0, curvature, jnp.inf) ** -0.5
    reach = jnp.where(layout.logarithmic, jnp.minimum(reach, 0.3), reach) * np.sqrt(len(free))
    near = [layout.ravel(problem.params(free + reach * scatter(len(free), k))) for k in (0, 1)]
    return jnp.stack([problem.values, *near])


def _mismatch(problem: Problem, values: Array, q: Local) -> Array:
    """By how many complete-data standard errors the gradients of Q and the likelihood differ."""
    gradient = problem.value_and_grad(problem.layout.evaluable(values))[1]
    size = jnp.sqrt(jnp.abs(q.curvature.diagonal())) + jnp.abs(gradient)
    return jnp.abs(q.gradient - gradient) / size


def _written_q_mismatch(problem: Problem, values: Array) -> Array:
    free = problem.layout.evaluable(values)
    q = surrogate(problem, problem.params(free)).expand(free, jnp.eye(len(free)))
    return _mismatch(problem, values, q)


def _derived_q_mismatch(problem: Problem, values: Array) -> Array:
    free = problem.layout.evaluable(values)
    q = completed(problem, problem.params(free)).expand(free, jnp.eye(len(free)))
    return _mismatch(problem, values, q)


def _gradients_agree(
    check: str, kernel: Any, problem: Problem, points: np.ndarray, suspects: tuple[str, ...]
) -> Finding:
    gaps = np.stack([call(kernel, problem, point) for point in points])
    wrong = (gaps > 100 * _tolerance(points)).any(0)
    if not wrong.any():
        return Finding(check, True, "")
    detail = (
        f"In {owners(problem.layout, wrong)}, the gradient of the expected complete-data "
        "log-likelihood is not the score."
    )
    return Finding(check, False, detail, suspects)


def _rows(problem: Problem, values: Array) -> tuple[Array, Array]:
    """The statistics and the score of each of some rows."""
    free = problem.layout.evaluable(values)
    model = problem.model(problem.params(free))
    columns = tuple(x[:: -(-len(x) // _MOST_ROWS)] for x in problem.columns)
    stats = jax.vmap(lambda row: model.expected_stats(problem.form.assemble(row)))(columns)
    flat = [x.reshape(len(x), -1).astype(float) for x in jax.tree.leaves(stats)]
    return jnp.hstack(flat), scores(problem, free, jnp.eye(len(free)), columns)


def _statistics_span_score(problem: Problem, points: np.ndarray) -> Finding:
    """Fisher's identity without Q, whose gradient is linear in statistics that are summed."""
    wrong, decisive = np.zeros(problem.layout.free_size, bool), False
    for number, point in enumerate(points):
        stats, score = call(_rows, problem, point)
        if not np.isfinite(score).all() or (number and not np.isfinite(stats).all()):
            continue
        if not np.isfinite(stats).all():
            return Finding(FISHER, False, "The E-step is not finite.", ("expected_stats",))
        size = np.abs(stats).max(0)
        basis = np.column_stack([np.ones(len(stats)), stats / np.where(size > 0, size, 1)])
        weights, _, rank, _ = np.linalg.lstsq(basis, score)
        residual = np.abs(score - basis @ weights).max(0)
        wrong |= residual > 100 * _tolerance(points) * np.abs(score).max(0)
        decisive |= len(np.unique(np.hstack([stats, score]).astype(np.float32), axis=0)) > rank
    if wrong.any():
        detail = (
            f"The score of {owners(problem.layout, wrong)} is no linear function of the E-step's "
            "statistics, so they are not the expectations that Q needs."
        )
        return Finding(FISHER, False, detail, ("expected_stats",))
    if decisive:
        return Finding(FISHER, True, "")
    return Finding(FISHER, None, "The data have too few distinct rows to test the E-step alone.")


def _monotone(problem: Problem, points: np.ndarray, bounded: bool) -> Finding:
    """Without a finite maximum, a correct EM soon collapses, so then only first steps count."""
    for number, point in enumerate(points):
        height, point = call(_step, problem, point)
        for step in range(1, 1 + (_STEPS if bounded else 1) * bool(np.isfinite(height))):
            before, (height, point) = height, call(_step, problem, point)
            if height < before - _tolerance(points) * (1 + abs(before)):
                detail = f"EM step {step} lowers the log-likelihood by {before - height:.3g}."
                return Finding(MONOTONE, False, detail)
            if np.isnan(height) and step == 1 and (bounded or number == 0):
                return Finding(MONOTONE, False, "An EM step makes the log-likelihood NaN.")
    return Finding(MONOTONE, True, "")


def _move(problem: Problem, values: Array, stepped: Array) -> tuple[Array, Array]:
    """A step and the score, in free coordinates."""
    free = problem.layout.evaluable(values)
    return problem.layout.evaluable(stepped) - free, problem.value_and_grad(free)[1]


def _stationary(problem: Problem, points: np.ndarray, fit: Fit) -> Finding:
    idle = np.ones(problem.layout.free_size, bool)
    for point in points[1:]:
        move, score = call(_move, problem, point, call(_step, problem, point)[1])
        idle &= (move == 0) & (np.abs(score) > _tolerance(points) * np.abs(score).max())
    if idle.any():
        detail = (
            f"EM never moves {owners(problem.layout, idle)}, where the score is not zero. "
            "If that is meant, pass fixed=."
        )
        return Finding(STATIONARY, False, detail, ("m_step",))
    if not has_estimate(fit):
        return Finding(STATIONARY, None, f"The fit to these data is {fit.status.name}.")
    height, stepped = call(_step, problem, fit.solution.values)
    drop = height - call(_step, problem, stepped)[0]
    regular = fit.solution.reason == Reason.PEAK
    limit = (1e-8 if regular else 1e-3) + 1e4 * np.finfo(points.dtype).eps * abs(height)
    if drop > limit or (regular and np.isnan(drop)):
        detail = f"An EM step leaves the maximum, and loses {drop:.3g} in log-likelihood."
        return Finding(STATIONARY, False, detail)
    return Finding(STATIONARY, True, "")


def moves_fixed(problem: Problem, model: Any) -> bool:
    """Whether a written M-step changes fixed parameters, so that it belongs to the full model."""
    held = problem.layout.held
    if not (held.any() and model.defines("m_step")):
        return False
    return bool((call(_step, problem, problem.values)[1] != problem.values)[held].any())


def check_em(model: Any, fit: Fit) -> list[Finding]:
    """Test the steps at the start of `fit`, and about its estimate."""
    problem = fit.problems.groups[0]
    bounded = bool(has_estimate(fit))
    regular = fit.solution.reason == Reason.PEAK
    points = call(_points, problem, fit.solution.values if regular else problem.values)
    e_step = "e_step" if model.defines("e_step") else "expected_stats"
    likelihood = likelihood_method(model)

    found: list[Finding] = []
    agree = lambda check, kernel, *names: _gradients_agree(check, kernel, problem, points, names)
    if derives_e_step(model) and likelihood != "complete_log_prob":
        found = [agree(MARGINAL, _derived_q_mismatch, "complete_log_prob", "latent", likelihood)]
    if writes_q(model):
        fisher = agree(FISHER, _written_q_mismatch, e_step, "expected_log_likelihood")
    elif not (writes_e_step(model) and model.defines("m_step")):  # EM uses the derived E-step
        fisher = found.pop() if found else agree(FISHER, _derived_q_mismatch, "complete_log_prob")
    elif e_step == "expected_stats" and problem.form.rowwise:
        fisher = _statistics_span_score(problem, points)
    else:
        fisher = Finding(FISHER, None, "Only expected_stats(row) can be tested apart from m_step.")

    steps = [_monotone(problem, points, bounded), _stationary(problem, points, fit)]
    sound = all(finding.passed is not False for finding in steps)
    if sound and fisher.suspects == ("expected_stats",) and steps[1].passed:
        # An M-step may be right and yet not come from a Q that is linear in the statistics.
        fisher = Finding(FISHER, None, "The score is not linear in the E-step's statistics.")
    blamed = fisher.suspects or (("m_step",) if fisher.passed else (e_step, "m_step"))
    steps = [f._replace(suspects=f.suspects or blamed) if f.passed is False else f for f in steps]
    if not sound and fisher.passed and writes_e_step(model) and not writes_q(model):
        fisher = fisher._replace(
            detail="The E-step's statistics determine the score, which points to the M-step. This "
            "test is blind to a term or factor that all rows share, such as a constant variance."
        )
    return [*found, fisher, *steps]
