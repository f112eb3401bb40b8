"""Add nodes until a fit stops moving, and give REML its usual errors."""

import dataclasses
from typing import Any

import numpy as np

from jaxest._runtime.tracing import namespace, tracing
from jaxest.core.effects.problem import Mixed
from jaxest.estimate.effects.accuracy import MATERIAL_SHIFT
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Mark, is_estimate


def finished(fit: Fit) -> Fit:
    """Any fit, with what random effects need done."""
    problem = fit.problems.groups[0]
    if not isinstance(problem, Mixed):
        return fit
    if name := problem.integration.coefficients:
        return _given_variances(fit, name)
    return fit if tracing() or not problem.integration.automatic else _settled(fit)


def _settled(fit: Fit) -> Fit:
    """Only the datasets that need more nodes are fitted again."""

    def finer(problem: Any) -> Any:
        nodes = problem.integration.nodes
        return problem.with_nodes(next((x for x in problem.rules if x > nodes), nodes))

    problems = fit.problems.transform(finer)
    if all(a.integration == b.integration for a, b in zip(problems.groups, fit.problems.groups)):  # type: ignore[attr-defined]  # noqa: B905
        return fit
    if not np.any(coarse := fit.integration_error.unsettled(fit.solution.nobs)):
        return fit
    again = dataclasses.replace(fit, problems=problems).climbed_from(fit.solution.free, coarse)
    steps = again.solution.iterations + coarse * fit.solution.iterations
    solution = again.solution._replace(iterations=steps, origin=fit.solution.origin)
    return _settled(dataclasses.replace(fit, problems=again.problems, solution=solution))


def _given_variances(fit: Fit, name: str) -> Fit:
    """The coefficients' errors are those of generalised least squares, at known variances."""
    xp, factor = namespace(), fit.dense.factor
    own = np.isin(np.arange(fit.layout.size), fit.layout.locate(name))[:, None]
    others = ~own & (fit.solution.marks == Mark.REGULAR)[..., None] & xp.isfinite(factor)
    others = xp.where(others, factor, 0)
    others = others / xp.maximum(xp.linalg.norm(others, axis=-1, keepdims=True), 1e-300)
    factor = factor - xp.where(
        own, xp.nan_to_num(factor) @ xp.linalg.pinv(others, rtol=1e-7) @ others, 0
    )
    return dataclasses.replace(fit, solution=fit.dense._replace(factor=factor))


def inexact(fit: Fit) -> list[str]:
    """A warning, where the rule that the library chose is not good enough."""
    problem = fit.problems.groups[0]
    if not isinstance(problem, Mixed) or problem.is_exact or not problem.integration.automatic:
        return []
    material = ~(fit.integration_error.largest <= MATERIAL_SHIFT) & is_estimate(fit.solution.reason)
    if not np.any(material):
        return []
    if not fit.batched:
        return [fit.message]
    return [
        f"In {material.sum():,} of the fits, integrating the effects exactly would move an "
        f"estimate by over {MATERIAL_SHIFT} standard errors. See .message[{np.argmax(material)}]."
    ]
