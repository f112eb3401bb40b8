"""What a posterior's finding means, and what to try."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from jaxest.bayes.answer import Finding
from jaxest.bayes.methods.importance import MOST_DISCREPANCY
from jaxest.bayes.methods.nuts import LEAST_ESS, MOST_RHAT
from jaxest.bayes.methods.quadrature import TOLERANCE
from jaxest.core.data.faults import describe_data, describe_start, terms_at
from jaxest.core.errors import listing
from jaxest.core.problem import Problem


def _checks(method: str, found: dict[str, Any]) -> str:
    if method == "quadrature":
        return "Quadrature on {nodes:,} nodes has an estimated error of {error:.0e}.".format(
            **found
        )
    if method == "laplace":
        return (
            f"Importance sampling moves the Laplace approximation by {found['discrepancy']:.2g} "
            f"standard deviations, on an effective sample of {found['importance_ess']:.0f}."
        )
    if method == "nuts":
        least = np.fmin.reduce(np.fmin(found["ess"], found["ess_spread"]))
        return (
            f"NUTS has R-hat up to {np.fmax.reduce(found['rhat']):.3f}, an effective sample of "
            f"at least {least:.0f} and {found['divergences']} divergences. The log evidence, by "
            f"bridge sampling, has an error of about {found['log_evidence_error']:.1g}."
        )
    return "The posterior is exact."


def _no_density(problem: Problem, origin: np.ndarray) -> str:
    impossible = not np.isfinite(terms_at(problem, origin)[1]).all()
    cause = "the data are impossible" if impossible else "the prior is zero or undefined"
    return (
        f"No point was found at which the posterior is positive: at the start, {cause}. Check "
        "that each prior has valid parameters and a support on which the data are possible, or "
        "give the model starting values inside that support."
    )


def unsettled(names: Sequence[str], mean: np.ndarray, sd: np.ndarray) -> str:
    """Why some moments are not finite, or nothing if all are."""
    no_mean = ~np.isfinite(mean)
    lacking = {"a mean": no_mean, "a standard deviation": ~np.isfinite(sd) & ~no_mean}
    parts = [
        f"The tails of {listing(list(compress(names, where)))} are too heavy for "
        f"{moment} to settle."
        for moment, where in lacking.items()
        if where.any()
    ]
    return " ".join([*parts, "Use the median and an interval."]) if parts else ""


def describe(problem: Problem, entry: Any, method: str, diagnostics: dict[str, Any]) -> str:
    """The verdict on one dataset, whose row of the ledger is `entry`."""
    layout, finding = problem.layout, Finding(int(entry.finding))
    match finding:
        case Finding.BAD_DATA:
            return str(describe_data(problem))
        case Finding.BAD_START:
            return describe_start(problem, entry.origin)
        case Finding.NO_DENSITY:
            return _no_density(problem, entry.origin)
        case Finding.IMPROPER:
            along = f" along {layout.free_names[entry.culprit]}" if entry.culprit >= 0 else ""
            return (
                f"The posterior does not integrate, as its mass does not fall off{along} within "
                "the range of floating-point numbers. Use a proper prior for whatever the data "
                "leave undetermined."
            )
    advice = {
        Finding.PASSED: "",
        Finding.UNRESOLVED: f"That is above its tolerance of {TOLERANCE:.0e}: the density has a "
        "jump, a thin ridge or distant modes. Try method='nuts'.",
        Finding.SEVERAL_MODES: f"The posterior has at least {diagnostics.get('modes')} modes, "
        "and this result does not weigh them against each other. If they are relabellings of a "
        "mixture, order a parameter with jx.ordered.",
        Finding.UNMIXED: f"The chains have not mixed (R-hat should be under {MOST_RHAT}, and the "
        f"effective sample over {LEAST_ESS}). Raise draws, reparameterise the model, and "
        "check that the posterior is proper.",
        Finding.DIVERGENT: "The divergences show a funnel or an edge that the chains cannot "
        "follow. Write hierarchical effects as a scale times standard ones, and declare limits "
        "as constraints.",
        Finding.NOT_NORMAL: f"The posterior is not normal to within {MOST_DISCREPANCY}. Use "
        "method='auto'.",
        Finding.OUT_OF_RANGE: "The posterior is proper, but part of its mass lies beyond the "
        "range of floating-point numbers, and this result leaves it out. That part reflects the "
        "prior alone: use a firmer one.",
    }
    parts = [_checks(method, diagnostics), advice[finding]]
    parts.append(unsettled(layout.names, entry.mean, entry.sd))
    if entry.conflict >= 0:
        parts.append(
            f"The prior for {layout.free_names[entry.conflict]} may have the wrong support: it is "
            "zero where the likelihood is far higher, so the posterior is pressed against its edge."
        )
    return " ".join(filter(None, parts))
