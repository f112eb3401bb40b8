"""A scaled trust-region Newton method, as a pure step from one evaluation to the next.

Derivatives are taken along a basis that the last step's curvature has whitened. At a regular
peak the next curvature is therefore the identity. On a ridge, a plateau or the way to a limit
it never settles, whatever the units. That is the whole test, and it costs no extra pass.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxest._runtime.tracing import namespace, tracing
from jaxest.optimize import thresholds as th
from jaxest.optimize.certificate import is_steady, looseness, rounding_of
from jaxest.optimize.control import choose, first_of, per_problem, while_loop
from jaxest.optimize.derivatives import Local
from jaxest.optimize.linalg import frobenius, identity, matmul, matvec, norm, scatter, vecmat
from jaxest.optimize.newton.state import Iterate, Options, Outcome, Proposal, Site, State, Trial
from jaxest.optimize.newton.stopping import outcome_of
from jaxest.optimize.newton.trust import gain_of, trust_step

# Expands the objective at a point, along the columns of a basis. For several problems at once it
# must be a pytree, such as a `jax.tree_util.Partial`, so that those which end can be dropped.
Objective = Callable[[Any, Any], Local]


@np.errstate(all="ignore")
def maximise(objective: Objective, start: Any, options: Options) -> Iterate:
    """Iterate from `start` until a step is shorter than the tolerance, or cannot be taken."""
    next_state = jax.jit(step) if tracing() else step  # one trace serves all models of a size

    def advance(state: State, given: tuple[Objective, Options]) -> State:
        return next_state(state, given[0](state.trial, state.iterate.basis), given[1])

    if options.logarithmic.ndim == 1:
        options = options._replace(logarithmic=per_problem(options.logarithmic, start))
    running = lambda state: state.iterate.outcome == int(Outcome.RUNNING)
    return while_loop(running, advance, initial(start), (objective, options)).iterate


def initial(start: Any) -> State:
    """The state whose trial point is the start."""
    iterate = Iterate.before(start)
    zero, zeros, eye = iterate.value, iterate.sharpness, iterate.basis
    site = Site(start, Local(zero, zeros, eye), eye, eye, zeros, zeros, zero)
    no, stalled = zero > 0, iterate.outcome + int(Outcome.STALLED)
    return State(
        iterate, site, start, zero, no, zeros + 1, zero, no, iterate.streak, stalled, zero - np.inf,
        zero,
    )  # fmt: skip


def step(old: State, local: Local, options: Options) -> State:
    """The next state, from the objective's expansion at the trial point of the last."""
    xp, before, first = namespace(), old.iterate, old.iterate.iterations < 0
    tried = _site(old, local, options.tol)
    trial = _review(old, local)
    site = choose(trial.accepted | first, tried, old.site)
    exposed = options.wary & (old.site.local.value < old.ceiling)
    proposal = _propose(old, site, trial, exposed, options)

    jump = norm((tried.gradient - site.gradient) / old.scale)
    signs = [(~trial.finite, Outcome.BLOCKED), (jump > th.QUIET, Outcome.KINKED)]
    obstacle = first_of([(trial.accepted, old.obstacle), *signs], Outcome.STALLED)
    # Across a narrow valley the gradient is steep, however little is gained along it.
    travel = xp.where(options.logarithmic, abs(site.point - old.site.point), 0).max(0)
    rise = choose(first, 0.0, xp.minimum(site.local.value - old.site.local.value, 1))
    surplus = th.FUNNEL_MEMORY * old.surplus + rise - th.FUNNEL_GAIN * travel
    loosest = looseness(proposal.basis, options.logarithmic)
    loose = (loosest > th.LOOSE) & (proposal.step.gain < 1 / th.LOOSE)
    idle = proposal.step.pure & (proposal.decrement >= before.decrement)
    idle &= proposal.step.gain <= site.least_gain
    iterate = Iterate(
        site.point,
        site.local.value,
        proposal.basis,
        proposal.inverse_basis,
        before.outcome,
        before.iterations + 1,
        site.point,
        choose(trial.accepted, before.refused, old.trial),
        site.sharpness,
        xp.maximum(site.sharpness, before.sharpest),
        choose(proposal.step.pure, proposal.decrement, np.inf),
        trial.accepted * (before.streak + 1),
    )
    new = State(
        iterate, site, proposal.point, proposal.gain, proposal.step.pure, proposal.scale,
        proposal.radius, trial.accepted & trial.steady, old.idle + idle, obstacle,
        choose(loose, site.local.value + th.LOOSE_HEIGHT, old.ceiling), surplus,
    )  # fmt: skip

    outcome, peak = outcome_of(old, new, trial, proposal, exposed, loosest, options)
    top = (site.point + matvec(site.basis, proposal.step.z)).astype(site.point.dtype)
    point, value = choose(peak, (top, iterate.value + proposal.step.gain), iterate[:2])
    return new._replace(iterate=iterate._replace(point=point, value=value, outcome=outcome))


def _site(old: State, local: Local, tol: Any) -> Site:
    basis, inverse = old.iterate.basis, old.iterate.inverse_basis
    sharpness = namespace().sqrt(abs((inverse * matmul(local.curvature, inverse)).sum(0)))
    least_gain = rounding_of(local.value) + tol**2 / 2
    gradient = vecmat(local.gradient, inverse)
    return Site(old.trial, local, basis, inverse, gradient, sharpness, least_gain)


def _review(old: State, new: Local) -> Trial:
    """Compare the objective at the trial point with what was expected of it."""
    xp, site, eps = namespace(), old.site, np.finfo(old.trial.dtype).eps
    finite = xp.isfinite(new.value + new.gradient.sum(0) + new.curvature.sum((0, 1)))
    drift = frobenius(new.curvature - identity(old.trial))
    steady, actual = old.pure & is_steady(drift), new.value - site.local.value
    noise = old.pure * site.least_gain + eps * (site.sharpness * abs(site.point)).sum(0)
    unseen = xp.maximum(th.QUIET, th.CLEAR * noise)
    quiet = steady & (old.iterate.decrement < unseen) & (actual > -unseen)
    ratio = first_of([(~finite, -1.0), (quiet, 1.0)], (actual + noise) / (old.gain + noise))
    accepted = finite & ((old.iterate.iterations < 0) | (ratio > th.ACCEPTED))
    return Trial(accepted, finite, ratio, drift, steady, quiet)


def _region(old: State, site: Site, trial: Trial, options: Options) -> tuple[Any, Any]:
    """Each coordinate's scale, and the radius in standard errors: roots of the objective."""
    xp, pace, first = namespace(), options.pace, old.iterate.iterations < 0
    size = xp.sqrt(1 + abs(site.local.value))
    scale = xp.maximum(site.sharpness, abs(site.gradient) / size)
    remembered = first_of(
        [(first, 0.0), (trial.accepted & (old.gain < th.DISTANT), old.scale / pace.fading)],
        old.scale,
    )
    scale = xp.maximum(xp.maximum(scale, remembered), th.LEAST_LOG_SCALE * options.logarithmic)
    scale = xp.where(scale > 0, scale, 1 / xp.maximum(abs(site.point), 1))

    length = norm(scale * (old.trial - old.site.point))
    exact, good = abs(trial.ratio - 1) < th.EXACT, trial.ratio > th.GOOD
    growth = first_of([(exact, pace.growth), (good, th.GROWTH)], 0.0)
    earned = choose(old.gain > th.CLEAR * old.site.least_gain, growth * length, 0.0)
    grown = xp.minimum(xp.maximum(old.radius, earned), th.WIDEST * (size + length))
    radii = [(first, pace.first_radius * size), (trial.ratio > th.POOR, grown)]
    return scale, first_of(radii, length / th.SHRINKAGE)


def _propose(old: State, site: Site, trial: Trial, exposed: Any, options: Options) -> Proposal:
    xp, before, logarithmic = namespace(), old.iterate, options.logarithmic
    scale, radius = _region(old, site, trial, options)
    crowd = xp.sqrt(xp.maximum(logarithmic.sum(0) / th.FEW_LOGARITHMS, 1))
    log_step = crowd * xp.minimum(options.pace.log_step, choose(exposed, th.WARY_LOG_STEP, np.inf))
    reach = xp.minimum(radius / scale, xp.where(logarithmic, log_step, np.inf))
    shape = site.basis / reach[:, None]
    best = trust_step(site.local, shape, site.inverse * reach, site.least_gain / 2)
    decrement = norm(matvec(best.root, best.z))

    # A tiny push in every direction makes the next curvature speak for all of them.
    push = th.DITHER * options.tol * scatter(len(scale), before.iterations)
    push = matvec(best.inverse_root, push)
    push = push / xp.maximum(norm(matvec(shape, push)), 1)
    # A point of inflection draws Newton's method in at a telltale rate. Step over it.
    cubic = abs(decrement / before.decrement - th.CUBIC_RATE) < th.CUBIC_MATCH
    cubic &= best.pure & trial.accepted & ~trial.steady & (decrement < th.CUBIC_STEP)
    z = choose(cubic, th.CUBIC_LEAP, 1.0) * best.z + choose(best.pure, push, 0.0)
    return Proposal(
        (site.point + matvec(site.basis, z)).astype(site.point.dtype),
        choose(cubic, best.gain, gain_of(site.local, z)),
        best,
        matmul(site.basis, best.inverse_root),
        matmul(best.root, site.inverse),
        decrement,
        scale,
        radius,
    )
