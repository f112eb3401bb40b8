"""Make a result readable without the user's code, and tell later whether code is the same."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxest._runtime.code import check_code
from jaxest._runtime.kernels import call_current
from jaxest._runtime.tracing import is_double
from jaxest.bayes.result import Posterior, Quantity
from jaxest.bayes.summaries import Marginals
from jaxest.core.errors import DataError, ModelError, listing
from jaxest.core.form import Recipe, analyse
from jaxest.core.hooks import MISFITS
from jaxest.core.layout import Layout, Skeleton
from jaxest.core.model import Model
from jaxest.core.prior import PriorTerm
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Reason
from jaxest.models.regression.predictor import Predictor
from jaxest.models.wrapper import Wrapper
from jaxest.storage.records import split, walk
from jaxest.storage.user_code import Absent, CodeNeeded
from jaxest.studies.plan import Plan
from jaxest.studies.result import Study

_PROBED = 3  # datasets of a batch, or replicates of a study, that are computed again
_STEP = 0.05  # to a second point, relative to each free coordinate; an edit may vanish at the first
_AGREEMENT = {8: 1e-8, 4: 1e-4}  # of two log-likelihoods, by the bytes in a number
_REPLAYED = 1e-3  # the agreement of two runs of an estimator


def _own_code(value: Any) -> list[Any]:
    """The user's objects and functions in a value, and the stand-ins for them."""
    return [x for x in walk(value) if type(x) is not list and split(x)[0] in ("yours", "code")]


def _is_absent(value: Any) -> bool:
    return any(isinstance(x, Absent) for x in _own_code(value))


def _heights(problem: Problem, values: Any) -> Any:
    return jax.vmap(lambda x: problem.loglik(problem.layout.unravel(x)))(values)


def _log_priors(problem: Problem, values: Any) -> Any:
    return jax.vmap(lambda x: problem.penalty(problem.layout.unravel(x)))(values)


def _nearby(problem: Problem, values: Any) -> Any:
    free = problem.layout.evaluable(values)
    moved = free + _STEP * (jnp.abs(free) + _STEP) * jnp.cos(jnp.arange(len(free)))
    return jnp.stack([values, problem.layout.ravel(problem.params(moved))])


def _probes(owner: Fit | Marginals) -> list[list[Any]]:
    """For some datasets: its number, some points, and the log-likelihood and log prior there."""
    fit = isinstance(owner, Fit)
    values = np.atleast_2d(owner.solution.values if fit else owner.ledger.mean)  # type: ignore[union-attr]
    found = []
    for row in np.argsort(~np.isfinite(values).all(1), kind="stable")[:_PROBED].tolist():
        member = row if fit else int(owner.ledger.member[row])  # type: ignore[union-attr]
        problem = owner.problems.member(member).groups[0]
        start = values[row] if fit else np.where(np.isfinite(values[row]), values[row], 1.0)
        points = np.asarray(call_current(_nearby, problem, start))
        heights = (np.asarray(call_current(fn, problem, points)) for fn in (_heights, _log_priors))
        found.append([member, points, *heights])
    return found


def _peaks(fit: Fit) -> list[list[Any]]:
    """Probes from what a fit has stored, which take no code."""
    solution = fit.solution if fit.batched else jax.tree.map(lambda x: x[None], fit.solution)
    return [
        [k, solution.values[[k]], solution.loglik[[k]], (solution.objective - solution.loglik)[[k]]]
        for k in np.flatnonzero(solution.reason == Reason.PEAK)[:_PROBED].tolist()
    ]


def settle(result: Any) -> None:
    """Work out now what reading the result would need the user's code for."""
    for part in list(walk(result)):
        # If the code has changed or is absent, the numbers must still be saved.
        with contextlib.suppress(ModelError, DataError):
            if isinstance(part, Layout):
                _ = part.bounds
            elif isinstance(part, Fit) and _own_code(part.problems):
                _settle_fit(part)
            elif isinstance(part, Quantity) and _own_code([part.marginals, part.marginals.fn]):
                _settle_posterior(part)


def _settle_fit(fit: Fit) -> None:
    fit.require_unchanged()
    vars(fit)["_probes"] = _probes(fit)
    if fit.batched:
        irregular = np.flatnonzero(fit.solution.reason != Reason.PEAK).tolist()
        fit._messages.update({k: fit[k].message for k in irregular})
    _ = fit.message, fit.dense, fit.integration_error


def _settle_posterior(posterior: Quantity) -> None:
    check_code(posterior.marginals.problems)
    _ = posterior._table, posterior.credible_interval(), posterior.quantile(0.5)
    vars(posterior.marginals)["_probes"] = _probes(posterior.marginals)
    if isinstance(posterior, Posterior):
        _ = posterior.message


def _refusal(reason: str) -> ModelError:
    return ModelError(
        f"The model passed is not the one that made this result: {reason}. Pass that model as it "
        "was, or leave out model= to read the result."
    )


def attach(result: Any, model: Any, pickled: bool) -> None:
    """Bind a loaded result to the code now in it. Refuse a `model` that did not make it."""
    parts = list(walk(result))
    if model is not None:
        _check_classes(model, parts)
    for problem in parts:
        if not isinstance(problem, Problem) or problem.form.recipe is not None:
            continue
        # The code that a pickle finds by itself is unchecked, and each verb goes on checking it.
        if model is not None or _is_absent(problem.layout):
            _trace(problem, model)
    for plan in parts:
        if isinstance(plan, Plan) and _is_absent(plan):
            plan.code = None  # a stand-in must ask for the code, and not pass for an edit of it
    for part in parts if model is not None else ():
        if isinstance(part, (Fit, Marginals)):
            _check_likelihood(part, pickled)
        elif isinstance(part, Study):
            _check_replicates(part, model)


def _check_classes(model: Any, parts: list[Any]) -> None:
    kinds = lambda values: {x if isinstance(x, type) else type(x) for x in values}
    stored = {kind for kind in kinds(parts) if issubclass(kind, Model)}
    passed = {kind for kind in kinds(walk(model)) if issubclass(kind, Model)}
    if stored and (strangers := passed - stored):
        names = lambda kinds: listing(sorted(kind.__name__ for kind in kinds))
        raise _refusal(f"it holds {names(strangers)}, and the result holds {names(stored)}")
    if stored and (unknown := _formulas(walk(model)) - _formulas(parts)):
        raise _refusal(f"the result has no formula with {min(unknown)}")


def _formulas(parts: Iterable[Any]) -> set[str]:
    """Each side of a formula that the models would evaluate."""
    found = set()
    for x in parts:
        if isinstance(x, Predictor) and x.is_formula:
            found.add(f"~ {x.formula}")
        elif isinstance(x, Wrapper) and isinstance(x.response, str) and "(" in x.response:
            found.add(f"{x.response} ~")
    return found


def _trace(problem: Problem, passed: Any) -> None:
    """Fingerprint the user's code, so that a later edit is refused as it is for any result."""
    form, layout = problem.pooled().form, problem.layout
    for term in (term for term in problem.penalties if isinstance(term, PriorTerm)):
        if _own_code(term.distribution) and not _is_absent(term):
            vars(term)["shapes"] = tuple(
                x if x is None else (x.shape, x.dtype) for x in term.numbers
            )
            vars(term)["fingerprint"] = term.traced()
    if not _own_code(layout):
        return
    params = {n: None if n in layout.unset else np.zeros(x.shape) for n, x in layout.slots.items()}
    ranked = zip(problem.constants, layout.constant_ranks, strict=True)
    model = layout.build(params, [x[(0,) * (np.ndim(x) - rank)] for x, rank in ranked])
    fixed = layout.restrictions
    skeleton = Skeleton.of(*jax.tree.flatten(model))
    recipe, fingerprint = Recipe(skeleton, form.structure, form.leaves, fixed, problem.rows), None
    if not _is_absent(layout):
        _check_settings(passed, model)
        if isinstance(found := analyse(recipe), Exception):
            raise _refusal(f"on these data it raises {found!r}") from found
        now, fingerprint = found[0], found[0].fingerprint
        if not set(now.used) <= set(form.used):
            raise _refusal("it reads other columns")
        if now.layout.names != layout.names or not _alike(now.layout, layout):
            raise _refusal("its parameters or their constraints differ")
    elif passed is not None:
        raise _refusal(f"it lacks some of the code of {layout.title}")
    for own in (form, problem.form):
        vars(own).update(recipe=recipe, fingerprint=fingerprint)


def _alike(one: Layout, other: Layout) -> bool:
    kinds = lambda layout: [type(slot.constraint) for slot in layout.slots.values()]
    return kinds(one) == kinds(other) and np.array_equal(one.bounds, other.bounds)


def _check_settings(passed: Any, stored: Any) -> None:
    """The file's settings and constants serve, so the caller must not have chosen others."""
    for field in dataclasses.fields(passed) if type(passed) is type(stored) else ():
        given, known = getattr(passed, field.name), getattr(stored, field.name)
        if not (field.metadata.get("static") or field.metadata.get("constant")):
            continue
        comparable = not _own_code([given]) and np.ndim(given) <= np.ndim(known)
        same = lambda x, given=given: eqx.tree_equal(given, x) or np.array_equal(given, x)
        if comparable and not (same(field.default) or same(known)):
            raise _refusal(f"its {field.name} is {given}, and was {known}")


def _check_likelihood(owner: Fit | Marginals, pickled: bool) -> None:
    if not _own_code(owner.problems):
        return
    probes = vars(owner).get("_probes") or (_peaks(owner) if isinstance(owner, Fit) else [])
    if not (probes or pickled):
        raise ModelError(
            "This result was saved after its code had changed, or without it, so no model can be "
            "checked against it. Leave out model= to read it."
        )
    for member, points, *expected in probes:
        problem = owner.problems.member(member).groups[0]
        rtol = _AGREEMENT[min(points.itemsize, 8 if is_double() else 4)]
        checks = {"log-likelihood": _heights, "log prior": _log_priors}
        for (what, fn), before in zip(checks.items(), expected, strict=True):
            with contextlib.suppress(CodeNeeded):  # of a prior, which is refused when it is used
                now = np.asarray(call_current(fn, problem, points))
                floor = rtol * (1 + np.nan_to_num(np.abs(expected[0]), posinf=0))
                for k in np.flatnonzero(~np.isclose(now, before, rtol, floor, equal_nan=True)):
                    raise _refusal(f"its {what} is {now[k]:.12g} where that was {before[k]:.12g}")


def _check_replicates(study: Study, model: Any) -> None:
    if study.plan is None or not _own_code(study.plan):
        return
    # A formula is code, so only one that the caller has passed may run.
    if unseen := _formulas(walk(study.plan)) - _formulas(walk(model)):
        raise _refusal(f"it lacks the study's regression with {min(unseen)}")
    for condition, cell in study.cells.items():
        count = min(_PROBED, len(cell.replicates))
        try:
            again = study.plan.run(condition, 0, count).outcomes
        except MISFITS as error:
            raise _refusal(f"the study raises {type(error).__name__}: {error}") from error
        for name, outcome in cell.outcomes.items():
            kept = outcome.succeeded[:count]
            now, before = again[name].estimate[kept], outcome.estimate[:count][kept]
            if now.shape != before.shape or not np.allclose(now, before, _REPLAYED, 0, True):
                raise _refusal(f"the first replicates of {name} come out otherwise")
