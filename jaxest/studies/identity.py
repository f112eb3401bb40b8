"""Tell whether a checkpoint belongs to a study: by its settings, its code and its results."""

import collections
import dataclasses
import functools
import inspect
import itertools
import numbers
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxest._runtime.code import check_code, is_built_in, trace
from jaxest._runtime.fingerprint import digest, software
from jaxest.core.data.intake import take_in
from jaxest.core.hooks import changed
from jaxest.core.prior import as_penalties
from jaxest.studies.checkpoint import Checkpoint
from jaxest.studies.plan import Plan

_DRAWING = "how the data are drawn"
_PROBED = 4  # replicates of each condition


def claim(checkpoint: Checkpoint, plan: Plan, notes: tuple[str, ...]) -> bool:
    """Begin a checkpoint for this plan, or refuse one that another design wrote.

    False if another process began it first, whose manifest the checkpoint then holds.
    """
    if not checkpoint.manifest:
        identity = {"design": design_of(plan), "code": _code(plan), "probe": _probe(plan)}
        return checkpoint.begin(identity | {"notes": notes})
    if (rule := checkpoint.rule_for_starts) != plan.starts:
        option = "start='truth'" if rule == "truth" else "start='data', the default,"
        raise checkpoint.refusal(f"has another rule for starts. Pass {option} to resume it.")
    if difference := _difference(checkpoint.manifest, plan):
        raise checkpoint.refusal(
            f"is the checkpoint of another study: the two differ in {difference}. "
            "Choose a new directory, or read this one with jx.load_study."
        )
    return True


def _difference(stored: dict[str, Any], plan: Plan) -> str | None:
    for part, value in design_of(plan).items():
        if part != "starts" and stored["design"].get(part) != value:
            return f"their {part}"
    # Another release may trace the same source to other code, and then only results can tell.
    if stored["code"].get("software") == software():
        for part, value in _code(plan).items():
            if stored["code"].get(part) != value:
                return part
    for old, new in zip(stored["probe"], _probe(plan), strict=True):
        for part, values in new.items():
            before, after = np.array(old.get(part, []), float), np.array(values, float)
            rtol = 1e-4 if plan.double else 1e-2
            floor = 1e-3 * rtol * np.nanmax(np.abs(after), initial=0)
            if before.shape != after.shape or not np.allclose(before, after, rtol, floor, True):
                return f"the first replicates of {part}"
    return None


def design_of(plan: Plan) -> dict[str, Any]:
    """The settings, in terms that no release changes."""
    values = lambda k: {name: _listed(x) for name, x in plan.truth(k).params.items()}
    return {
        "key": plan.key.tolist(),
        "level": plan.level,
        "precision": 64 if plan.double else 32,
        "conditions": [
            {"scenario": scenario, "n": n, "truth": values(k)}
            for k, (scenario, n, _) in enumerate(plan.conditions)
        ],
        "estimators": [
            {"name": name, "interval": estimator.interval_name}
            for name, estimator in plan.estimators.items()
        ],
        "targets": list(plan.targets),
        "starts": plan.starts,
    }


def _listed(values: Any) -> list[float | None]:
    return [x if np.isfinite(x) else None for x in np.ravel(values).astype(float).tolist()]


def _contents(tree: Any) -> str:
    """A digest of the numbers and settings in a pytree, static fields included."""
    leaves, structure = jax.tree.flatten(tree)
    return digest(
        structure, [x.keywords if isinstance(x, functools.partial) else x for x in leaves]
    )


def _bytecode(fn: Any, callers: tuple[Any, ...] = ()) -> str:
    """A digest of a function that is not traced, with the numbers, models and helpers it names."""
    if isinstance(fn, functools.partial):
        return digest(_bytecode(fn.func), _contents((fn.args, fn.keywords)))
    if not inspect.isfunction(fn) or fn in callers or is_built_in(fn):
        return type(fn).__name__
    named = inspect.getclosurevars(fn)
    kinds = (numbers.Number, str, np.ndarray, jax.Array, eqx.Module)
    values = [*fn.__code__.co_consts, *(fn.__defaults__ or ()), *named.nonlocals.values()]
    values += [value for _, value in sorted(named.globals.items())]
    plain = [x for x in values if isinstance(x, kinds)]
    beside = [x for x in values if inspect.isfunction(x) and x.__module__ == fn.__module__]
    helpers = [_bytecode(helper, (*callers, fn)) for helper in beside]
    return digest(fn.__code__.co_code, fn.__code__.co_names, _contents(plain), helpers)


def code_of(plan: Plan, condition: int) -> Iterator[tuple[str, str]]:
    """Each part of a condition's code, with its digest. The first draws the data."""
    yield _DRAWING, digest(plan.source(condition).fingerprint.digest)
    for name, estimator in plan.estimators.items():
        part = f"the estimator {name}"
        if not estimator.takes_batches:
            program = plan.analysis(condition, name, plan.datasets(condition, 0, 2))
            yield (
                part,
                digest(program.fingerprint.digest if program else _bytecode(estimator.method)),
            )
            continue
        model, prior = plan.start(condition, name)[0], estimator.options.get("prior")
        problem = take_in(model, plan.dataset(condition, 0)).batch.groups[0]
        priors = as_penalties(prior, problem.layout) if isinstance(prior, dict) else ()
        traced = [found.digest for found in check_code(problem.replace(penalties=priors))]
        untraced = estimator.method, estimator.interval, estimator.options.get("loss")
        name = getattr(estimator.method, "__name__", "")
        yield part, digest(name, traced, list(map(_bytecode, untraced)))
        fitted = problem.model(problem.layout.unravel(problem.values))
        for target, fn in plan.targets.items():
            yield f"the target {target}", digest(trace(fn, fitted).fingerprint.digest)


def record_code(plan: Plan) -> None:
    """Note in the plan what its code is now."""
    plan.code = software(), [dict(code_of(plan, k)) for k in range(len(plan.conditions))]


def require_unchanged(plan: Plan, condition: int, only_data: bool = False) -> None:
    """Refuse to go on with a plan whose code is not what it recorded."""
    if plan.code is None or plan.code[0] != software():
        return
    now = code_of(dataclasses.replace(plan, _cache={}), condition)
    for part, value in dict(itertools.islice(now, 1 if only_data else None)).items():
        if plan.code[1][condition][part] != value:
            raise changed(part)


def _code(plan: Plan) -> dict[str, str]:
    """Digests of the code together with the numbers and options that it is given."""
    found: dict[str, list[Any]] = collections.defaultdict(list)
    for k in range(len(plan.conditions)):
        for part, value in code_of(plan, k):
            found[part].append(value)
        found[_DRAWING].append(_contents(plan.inputs(k)))
        for name, estimator in plan.estimators.items():
            options = {key: x for key, x in estimator.options.items() if key != "progress"}
            if isinstance(options.get("prior"), dict):  # names and tuples of them cannot be sorted
                options["prior"] = sorted(options["prior"].items(), key=lambda item: str(item[0]))
            given = plan.start(k, name)[0], options, estimator.interval
            found[f"the estimator {name}"].append(_contents(given))
    return {"software": software()} | {part: digest(items) for part, items in found.items()}


def _probe(plan: Plan) -> list[dict[str, list[float | None]]]:
    """Some numbers from each condition's first replicates. They reach code that is not traced."""
    found = []
    for k in range(len(plan.conditions)):
        columns = [np.asarray(x, float) for x in jax.tree.leaves(plan.datasets(k, 0, _PROBED))]
        weighted = lambda x: np.nansum(np.arctan(x).ravel() * (2 + np.cos(np.arange(x.size))))
        seen = {"the data": _listed([weighted(column) for column in columns])}
        for name, outcome in plan.run(k, 0, _PROBED).outcomes.items():
            results = np.where(outcome.succeeded[:, None], outcome[3:], np.nan)
            seen[f"the estimator {name}"] = _listed(np.append(outcome.truth, results))
        found.append(seen)
    return found
