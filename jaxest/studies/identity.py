"""Tell whether a checkpoint belongs to a study: by its settings, its code and its results."""

import functools
import inspect
import numbers
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxest.core.intake import take_in
from jaxest.core.problem import Problem
from jaxest.runtime.code import trace
from jaxest.runtime.fingerprint import digest, software
from jaxest.studies.checkpoint import Checkpoint
from jaxest.studies.plan import Plan

_PROBED = 4  # replicates of each condition


def claim(checkpoint: Checkpoint, plan: Plan, notes: tuple[str, ...]) -> None:
    """Begin a checkpoint for this plan, or refuse one that another design wrote."""
    stored = checkpoint.manifest
    if not stored:
        identity = {"design": design_of(plan), "code": _code(plan), "probe": _probe(plan)}
        checkpoint.begin(identity | {"notes": notes})
    elif difference := _difference(stored, plan):
        raise checkpoint.refusal(
            f"is the checkpoint of another study: the two differ in {difference}. "
            "Choose a new directory, or read this one with jx.load_study."
        )


def _difference(stored: dict[str, Any], plan: Plan) -> str | None:
    for part, value in design_of(plan).items():
        if stored["design"].get(part) != value:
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
    }


def _listed(values: Any) -> list[float | None]:
    return [x if np.isfinite(x) else None for x in np.ravel(values).astype(float).tolist()]


def _contents(tree: Any) -> str:
    """A digest of the numbers and settings in a pytree, static fields included."""
    leaves, structure = jax.tree.flatten(tree)
    return digest(
        structure, [x.keywords if isinstance(x, functools.partial) else x for x in leaves]
    )


def _traced(fn: Any, *args: Any) -> str | None:
    return trace(fn, *args).fingerprint.digest


def _bytecode(fn: Any) -> str:
    """A digest of a function that JAX cannot trace, with the numbers and models that it names."""
    if isinstance(fn, functools.partial):
        return digest(_bytecode(fn.func), _contents((fn.args, fn.keywords)))
    if not inspect.isfunction(fn):
        return type(fn).__name__
    named = inspect.getclosurevars(fn)
    kinds = (numbers.Number, str, np.ndarray, jax.Array, eqx.Module)
    values = [*fn.__code__.co_consts, *(fn.__defaults__ or ()), *named.nonlocals.values()]
    values += [value for _, value in sorted(named.globals.items())]
    plain = [x for x in values if isinstance(x, kinds)]
    return digest(fn.__code__.co_code, fn.__code__.co_names, _contents(plain))


def _objective(problem: Problem) -> Any:
    return problem.loglik(problem.layout.unravel(problem.values))


def _code(plan: Plan) -> dict[str, str]:
    found: dict[str, list[Any]] = {}
    for k in range(len(plan.conditions)):
        add = lambda part, *items: found.setdefault(part, []).extend(items)
        add("how the data are drawn", plan.source(k).fingerprint.digest, _contents(plan.inputs(k)))
        data = plan.datasets(k, 0, 2)
        for name, estimator in plan.estimators.items():
            part, model = f"the estimator {name}", plan.start(k, name)[0]
            options = {
                key: estimator.options[key] for key in estimator.options.keys() - {"progress"}
            }
            if isinstance(options.get("prior"), dict):  # names and tuples of them cannot be sorted
                options["prior"] = sorted(options["prior"].items(), key=lambda item: str(item[0]))
            add(part, _contents((model, options, estimator.interval)))
            if not estimator.takes_batches:
                program = plan.analysis(k, name, data)
                add(part, program.fingerprint.digest if program else _bytecode(estimator.method))
                continue
            problem = take_in(model, plan.dataset(k, 0)).batch.groups[0]
            add(part, getattr(estimator.method, "__name__", ""), _traced(_objective, problem))
            fitted = problem.model(problem.layout.unravel(problem.values))
            for target, fn in plan.targets.items():
                add(f"the target {target}", _traced(fn, fitted))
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
