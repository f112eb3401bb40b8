"""Put a verdict into words."""

import numpy as np
from jax import Array

from jaxest._runtime.kernels import call
from jaxest.core.data.faults import (
    describe_data,
    describe_slopes,
    describe_start,
    live_data,
    row_contents,
    terms_at,
)
from jaxest.core.errors import listing, rows_named
from jaxest.core.links import link
from jaxest.core.problem import Problem
from jaxest.estimate.solution import DENSE_LIMIT, Mark, Reason, Solution
from jaxest.estimate.verdict.support import nearest_edge

_NO_ERRORS = " There are no standard errors."
_FIXED_TEXT = {
    Reason.LEVEL: (
        "The log-likelihood is level here, but the point is not a regular maximum: it may be a "
        "saddle, or the likelihood may be too noisy to judge, as differences of gammaln are at "
        "large arguments. Try the built-in families, which keep their digits."
    ),
    Reason.KINKED: (
        "The fit stopped at a kink or a jump, where the log-likelihood has no derivative (from "
        "abs, maximum, where or the like). The point may be a maximum, but second-order checks "
        "do not apply. Smooth the kink, or fix the parameter that meets it."
    ),
    Reason.STALLED: (
        "The fit stalled: no step raises the log-likelihood, though its gradient is not zero. "
        "Look for cancellation, float32 arithmetic or a wrong custom derivative in the model."
    ),
    Reason.BLOCKED: (
        "Every step uphill from this point gives NaN or infinity. Give the parameters "
        "constraints that keep the likelihood defined, or try another start. If an exp overflows "
        "or a probability rounds to one, work in logs, as jx.special.log_sigmoid does."
    ),
    Reason.BAD_M_STEP: (
        "An M-step lowered the log-likelihood or made it NaN, which a correct EM step never does. "
        "So m_step, the E-step or the likelihood is wrong; jx.audit tells which."
    ),
    Reason.SHORT_OF_PEAK: (
        "Plain EM stopped short of a maximum, at a saddle or where it crawls. "
        "Use accelerate=True, or another start."
    ),
    Reason.INEXACT: (
        "The sum or quadrature over the latent variable is too coarse at this estimate. "
        "Declare any bounds of z in latent(row), split z at any jump or kink, or raise nodes= "
        "(jx.Continuous) or terms= (jx.Count)."
    ),
    Reason.UNFINISHED: (
        f"The fit could not be confirmed as a regular maximum, and with over {DENSE_LIMIT:,} "
        "parameters there is no room for the dense Hessian that a diagnosis needs. "
        "Standardise the covariates, add a prior, or raise max_iter."
    ),
}


def describe(problem: Problem, solution: Solution) -> str:
    """What the verdict on one fit means, and what to try."""
    reason = Reason(int(solution.reason))
    match reason:
        case Reason.PEAK:
            return _peak(problem, solution)
        case Reason.BAD_DATA:
            return str(describe_data(problem))
        case Reason.BAD_START:
            return describe_start(problem, np.asarray(solution.values))
        case Reason.NO_VALUE:
            return _no_value(problem, solution)
        case Reason.NO_SLOPE:
            return describe_slopes(problem, np.asarray(solution.values))
        case Reason.UNBOUNDED:
            return _unbounded(problem, solution) + _NO_ERRORS
        case Reason.RUNS_OFF | Reason.LIMIT | Reason.RIDGE:
            parts = (
                part(problem, solution) for part in (_runs_off, _limits, _edges, _tied, _ridge)
            )
            rest = ((solution.marks == Mark.REGULAR) & ~problem.layout.held).any()
            return " ".join(filter(None, parts)) + " The other standard errors hold." * int(rest)
        case Reason.EXHAUSTED:
            return (
                f"The fit stopped after {int(solution.iterations)} iterations, before it reached a "
                "maximum. Raise max_iter, or try a better start. If some estimates are extreme, "
                "they are creeping towards a simpler model: fit that one, or reparameterise."
                + _NO_ERRORS
            )
    return _FIXED_TEXT[reason] + _NO_ERRORS


def _marked(solution: Solution, *marks: Mark) -> list[int]:
    return np.flatnonzero(np.isin(solution.marks, marks)).tolist()


def _setting(problem: Problem, solution: Solution, positions: list[int]) -> str:
    return listing([f"{problem.layout.names[k]} = {solution.values[k]:.8g}" for k in positions])


def _peak(problem: Problem, solution: Solution) -> str:
    text = "A local maximum: the gradient is zero and the Hessian is negative definite."
    if solution.factor is None:
        return text
    se, near = np.linalg.norm(solution.factor, axis=-1), []
    for bound in problem.layout.bounds:
        for k in np.flatnonzero(np.abs(solution.values - bound) < 0.5 * se):
            near.append(f"{problem.layout.names[k]} is indistinguishable from {bound[k]:g}")
    advice = f" But {listing(near)}, so prefer jx.profile to the Wald interval." if near else ""
    return text + advice


def impossible_rows(problem: Problem, solution: Solution) -> str | None:
    """Words for the rows to which no parameters give any probability, if some but not all."""
    if not problem.form.rowwise or problem.layout.free_size == 0:
        return None
    rows, terms = terms_at(problem, np.asarray(solution.values))
    impossible = rows[terms == -np.inf].tolist()
    if not impossible or not np.isfinite(terms).any():
        return None
    return (
        f"The data are outside the model's support at {rows_named(impossible)}: log_prob is -inf "
        f"at every parameter value tried. In row {impossible[0]}, "
        f"{row_contents(problem, impossible[0])}."
    )


def _no_value(problem: Problem, solution: Solution) -> str:
    if lost := np.flatnonzero(problem.layout.tied & np.isnan(solution.values)).tolist():
        return (
            f"The tied {listing([problem.layout.names[k] for k in lost])} is NaN or outside its "
            "constraint at the start and at every other point tried. Its function may read the "
            "parameters that are not tied, and those that come before it in tied=."
        )
    rows, terms = terms_at(problem, np.asarray(solution.values))
    bad = rows[~np.isfinite(terms)].tolist()
    if not bad:
        return "The prior is zero or NaN at the start and at every other point tried."
    where = ""
    if problem.form.rowwise:
        where = f", at {rows_named(bad)}. In row {bad[0]}, {row_contents(problem, bad[0])}"
    return (
        f"The log-likelihood is {terms[~np.isfinite(terms)][0]} at the start and not finite at any "
        f"other point tried{where}. Look for data outside the support, for a logarithm of zero or "
        "of a negative number, and for 0 * inf, which jax.scipy.special.xlogy avoids."
    )


def _values_at(problem: Problem, free: Array) -> Array:
    return problem.layout.ravel(problem.params(free))


def _unbounded(problem: Problem, solution: Solution) -> str:
    layout, values = problem.layout, np.asarray(solution.values)
    lower, upper = layout.bounds
    row, involved = call(nearest_edge, problem, solution.free)
    origin = call(_values_at, problem, solution.origin)
    with np.errstate(all="ignore"):
        travel = np.nan_to_num(link(values, lower, upper) - link(origin, lower, upper))
    travel[np.isinf(lower) & np.isinf(upper)] = 0
    far = np.flatnonzero(np.abs(travel) > max(8, np.abs(travel).max() / 3)).tolist()
    moved = np.abs(solution.free - solution.origin) * layout.logarithmic
    model = problem.model(layout.unravel(values))
    names = list(layout.slots)
    if far:
        limits = np.where(travel > 0, upper, lower)
        how = listing([f"{layout.names[k]} -> {limits[k]:g}" for k in far])
        name = names[layout.owners[0][far[0]]]
        index = np.unravel_index(far[0] - layout.offsets[name], layout.slots[name].shape)
    elif moved.max() > 8:
        name = names[layout.owners[1][np.argmax(moved)]]
        own = np.argmax(moved) - np.searchsorted(layout.owners[1], names.index(name))
        how = f"{name} turns singular"
        index = tuple(np.argwhere(layout.slots[name].independent)[own])
    elif involved.any():
        edge = np.flatnonzero(involved).tolist()
        others = np.flatnonzero(~involved & ~layout.held).tolist()
        where = f", where {row_contents(problem, int(row))}" if problem.form.rowwise else ""
        return (
            f"The likelihood is unbounded as it nears {_setting(problem, solution, edge)}, the "
            f"edge of the support at row {row}{where}: the density there is infinite"
            + (f" with {_setting(problem, solution, others)}" if others else "")
            + f". Fix {layout.names[edge[0]]}, or use another estimator, such as maximum product "
            "of spacings."
        )
    else:
        k = int(np.argmax(np.abs(values - origin) / (np.abs(origin) + 1)))
        how, name, index = f"{layout.names[k]} passes {values[k]:.6g}", "", ()
    meaning = model.describe_collapse(name, tuple(map(int, index)), live_data(problem)) or (
        "The model fits some or all of the rows exactly: look for tied or constant data"
    )
    return (
        f"The likelihood is unbounded, growing without limit as {how}. {meaning}. "
        "Add a prior, fix the parameter, or try a simpler model."
    )


def _runs_off(problem: Problem, solution: Solution) -> str:
    running = _marked(solution, Mark.RISES, Mark.FALLS)
    if solution.reason != Reason.RUNS_OFF:
        return ""
    signs = {Mark.RISES: "+inf", Mark.FALLS: "-inf"}
    ways = [f"{problem.layout.names[k]} -> {signs[Mark(int(solution.marks[k]))]}" for k in running]
    return (
        f"There is no finite maximum: the log-likelihood rises towards {solution.loglik:.8g} as "
        f"{listing(ways) or 'parameters run off'}{' together' * (len(ways) > 1)}. In a regression "
        "this is separation: covariates predict some outcomes perfectly. The values shown are "
        "only where the fit stopped. Add a prior, or drop or merge the terms involved."
    )


def _limits(problem: Problem, solution: Solution) -> str:
    along = (Mark.FALLS, Mark.RISES) if solution.reason == Reason.LIMIT else ()
    layout, limited = problem.layout, _marked(solution, Mark.AT_LOWER, Mark.AT_UPPER, *along)
    if not (limited := [k for k in limited if not layout.redundant[k]]):
        return ""
    up = np.isin(solution.marks, [Mark.AT_UPPER, Mark.RISES])
    limits = np.where(up, layout.bounds[1], layout.bounds[0])
    where = [
        f"{layout.names[k]} {'->' if np.isinf(limits[k]) else '='} {limits[k]:g}" for k in limited
    ]
    return (
        f"The likelihood is highest on the boundary, at {listing(where)}: the simpler model at "
        "that limit fits as well. No Wald error applies there; "
        "jx.profile gives a one-sided interval."
    )


def _edges(problem: Problem, solution: Solution) -> str:
    edge = _marked(solution, Mark.EDGE)
    if not edge:
        return ""
    row, involved = call(nearest_edge, problem, solution.free)
    if involved[edge].any():
        where = ""
        if problem.form.rowwise:
            where = f", met at row {row}, where {row_contents(problem, int(row))}"
        return (
            f"The maximum is on the boundary, with {_setting(problem, solution, edge)} at the edge "
            f"of the support{where}. The score is not zero there, so Wald standard errors do not "
            f"apply to {listing([problem.layout.names[k] for k in edge])}."
        )
    slots = [
        list(problem.layout.slots.values())[k] for k in np.unique(problem.layout.owners[0][edge])
    ]
    what = listing([f"{slot.name} ceases to be {slot.constraint}" for slot in slots])
    return f"The likelihood is highest on the boundary, where {what}. No Wald errors apply to it."


def _tied(problem: Problem, solution: Solution) -> str:
    tied = [problem.layout.names[k] for k in _marked(solution, Mark.UNKNOWN)]
    return f"Nor is there one for {listing(tied, 12)}, tied to that limit." if tied else ""


def _ridge(problem: Problem, solution: Solution) -> str:
    flat = _marked(solution, Mark.FLAT)
    flat = [k for k in flat if problem.layout.independent[k]] or flat
    if not flat:
        return ""
    names = [problem.layout.names[k] for k in flat]
    if len(flat) == 1:
        how = f"in {names[0]}"
    else:
        block = np.asarray(solution.factor)[flat]
        sizes = np.linalg.norm(block, axis=1)
        vectors, spread, _ = np.linalg.svd(block / sizes[:, None], full_matrices=False)
        direction = vectors[:, 0] * sizes / (vectors[0, 0] * sizes[0] or 1)
        moves = listing([f"{n} by {d:+.3g}" for n, d in zip(names, direction, strict=True)])
        how = (
            f"along the direction that changes {moves}"
            if spread[1] < 1e-2
            else "in several directions"
        )
    return (
        f"{listing(names, 12)} {'are' if len(flat) > 1 else 'is'} not identified: the likelihood "
        f"is flat {how}, so other values fit as well and there is no standard error. "
        "Fix a parameter, remove a redundant one, or add a prior."
    )
