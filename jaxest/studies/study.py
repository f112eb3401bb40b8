"""Simulation studies."""

import dataclasses
import numbers
import os
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxest._runtime.settings import current_settings
from jaxest._runtime.tracing import tracing
from jaxest._types import Data, Generator, Seed, Targets
from jaxest.core.data.columns import as_arrays
from jaxest.core.effects.labels import with_numeric_labels
from jaxest.core.errors import DataError, EstimationWarning, check_count, check_level, listing
from jaxest.core.keys import key_data
from jaxest.core.model import Model
from jaxest.studies import runner
from jaxest.studies.checkpoint import Checkpoint
from jaxest.studies.estimators import by_name, gather
from jaxest.studies.identity import claim, record_code
from jaxest.studies.plan import Condition, Plan
from jaxest.studies.result import Study, cells_of
from jaxest.studies.truth import AS_IN_0_1, scenarios, sizes


def study(
    truth: Any,
    *,
    n: Any = None,
    replicates: int = 1000,
    key: Seed = None,
    estimators: Any = None,
    targets: Targets | None = None,
    design: Data = None,
    generator: Generator | None = None,
    model: Model | None = None,
    start: str = "data",
    interval: Any = "wald",
    level: float = 0.95,
    null: float | Mapping[str, float] = 0.0,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Any = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Draw many datasets, analyse each, and measure how the estimators do.

    Args:
        truth: A model, or a list or dict of models. With a `generator`, a dict of true values by
            name can stand for a model.
        n: A sample size or a list of them. Each pair of a truth and a size is a condition.
        replicates: The number of datasets in each condition.
        key: A JAX key or an integer seed.
        estimators: One, a list or a dict by name, of: `jx.mle` (the default), `jx.em`, a model to
            fit, a function of a dataset, or a `jx.Estimator`.
        targets: Functions of the model, by name, to estimate beside its parameters.
        design: Covariates and censoring limits: a dataset, or `design(key, n)` to draw them anew.
        generator: `generator(key, n)` or `generator(key, n, truth)` draws each dataset.
        model: The model to fit, with its start. By default it is the true model's class.
        start: Without `model`: "data" fits as a user would who does not know the truth, and
            "truth" starts each fit at the true values.
        interval: "wald", "profile", "robust", or a function from a `Fit` to one with other errors;
            or a list of those.
        level: The level of the intervals.
        null: The value, or values by name, that an interval must exclude to count in the power.
        checkpoint: A directory that keeps each finished chunk. The same call resumes from it.
        executor: A `concurrent.futures` executor or a Dask client that runs the chunks.
        chunk_size: The number of replicates in a chunk. It changes no dataset.
        progress: Whether to show a bar. By default one appears after two seconds.
        **options: Keywords for `jx.mle`, `jx.em` and `jx.posterior`, such as `fixed` or `prior`.

    Returns:
        Each estimator's measures in each condition, with their Monte Carlo errors.

    Raises:
        CheckpointError: If the checkpoint belongs to another design.
        DataError: If the truth, the design or an estimator cannot be used.
        TypeError: If no estimator takes one of the `options`.

    Examples:
        >>> result = jx.study(jx.Exponential(rate=2.0), n=[10, 40], key=0)
        >>> print(result.table["n"], result.table["bias"].round(2))
        [10 40] [0.26 0.07]
    """
    plan = make_plan(
        truth, n, key, estimators, targets, design, generator, model, interval, level, options
    )
    if start not in ("data", "truth"):
        raise ValueError(f"start must be 'data' or 'truth', and is {start!r}.")
    plan.starts = start
    return announce(conduct(plan, replicates, null, checkpoint, executor, chunk_size, progress))


def make_plan(
    truth: Any,
    n: Any,
    key: Any,
    estimators: Any,
    targets: Any,
    design: Any,
    generator: Any,
    model: Any,
    interval: Any,
    level: float,
    options: dict[str, Any],
) -> Plan:
    """Check what defines a study's results."""
    if tracing():
        raise TypeError(
            "A study cannot run under jit, vmap or grad. It compiles and batches itself."
        )
    check_level(level)
    truths = scenarios(truth)
    if generator is not None and design is not None:
        raise DataError("A generator draws the whole dataset, so it takes no design.")
    if generator is None and not all(isinstance(item, Model) for item in truths.values()):
        raise DataError("A dict of true values cannot draw data. Pass generator=, or a model.")
    if n is None and design is None and generator is None:
        raise DataError("Give n, the number of rows in each dataset, or a design.")
    named = gather(estimators, model, interval, options)
    if design is not None and not callable(design):
        prepared = {label: item.prepare_data(design) for label, item in truths.items()}
        truths = {label: pair[0] for label, pair in prepared.items()}
        design = next(iter(prepared.values()))[1]
        for item in [*truths.values(), *(x.model for x in named.values() if x.model is not None)]:
            design = with_numeric_labels(item, design)
        design = as_arrays(design)
        design = jax.tree.map(lambda x: np.array(x) if not isinstance(x, str) else x, design)
        lengths = {len(x) for x in jax.tree.leaves(design) if np.ndim(x)}
        n = lengths.pop() if n is None and len(lengths) == 1 else n
    name_of = lambda fn: getattr(fn, "__name__", "target").replace("<lambda>", "target")
    targets = {} if targets is None else by_name(targets, name_of)
    if strangers := [name for name, fn in targets.items() if not callable(fn)]:
        raise TypeError(f"A target is a function of the model, and {strangers[0]} is not one.")
    conditions = [Condition(label, size, x) for label, x in truths.items() for size in sizes(n)]
    plan = Plan(conditions, named, targets, generator, design, key_data(key), float(level))
    return dataclasses.replace(plan, settings=current_settings(), starts="data")


def conduct(
    plan: Plan,
    replicates: int,
    null: Any,
    checkpoint: Any,
    executor: Any,
    chunk_size: int | None,
    progress: bool | None,
) -> Study:
    """Run a plan, without a warning."""
    check_count("replicates", replicates)
    check_count("chunk_size", 1 if chunk_size is None else chunk_size)
    _check_null(null)
    if not (executor is None or hasattr(executor, "submit")):
        raise TypeError(f"executor must be a concurrent.futures executor, not {executor!r}.")
    store = None if checkpoint is None else Checkpoint(checkpoint)
    plan, notes = _begun(plan, store)
    chunks = runner.run(plan, int(replicates), chunk_size, store, executor, progress)
    cells = cells_of([condition[:2] for condition in plan.conditions], chunks, replicates)
    return _with_null(Study(cells, plan.level, null, notes, plan))


def _begun(plan: Plan, store: Checkpoint | None) -> tuple[Plan, tuple[str, ...]]:
    """The plan with its code recorded, and its notes. A checkpoint of 0.1 keeps its own rule."""
    if store and store.manifest and (plan.starts, store.rule_for_starts) == ("data", AS_IN_0_1):
        plan = dataclasses.replace(plan, starts=AS_IN_0_1, _cache={})
    notes = _notes(plan)
    record_code(plan)
    if store is None or claim(store, plan, notes):
        return plan, notes
    return _begun(plan, store)  # another process has just begun it


def _check_null(null: Any) -> None:
    values = null.values() if isinstance(null, Mapping) else [null]
    if not all(isinstance(value, numbers.Real) for value in values):
        raise TypeError(f"null must be a number, or a dict of numbers by name, not {null!r}.")


def _with_null(result: Study) -> Study:
    names = {n for cell in result.cells.values() for x in cell.outcomes.values() for n in x.names}
    known = names | {name.partition("[")[0] for name in names}
    if isinstance(result.null, Mapping) and (strangers := sorted(result.null.keys() - known)):
        raise DataError(f"null names {strangers[0]!r}, but the study has {listing(sorted(names))}.")
    return result


def _notes(plan: Plan) -> tuple[str, ...]:
    """Say where a fit is told more than the data, and which estimators are not compiled."""
    told: dict[str, None] = {}
    for condition in range(len(plan.conditions)):
        plan.truth(condition)
        for name in plan.estimators:
            told |= dict.fromkeys(plan.start(condition, name)[1])
    functions = [name for name, item in plan.estimators.items() if not item.takes_batches]
    slow = [name for name in functions if not plan.analysis(0, name, plan.datasets(0, 0, 2))]
    notes = []
    if told:
        notes.append(
            f"Fits start with {listing(list(told))} at the truth, which flatters a likelihood with "
            "several peaks."
        )
    if plan.starts == AS_IN_0_1:
        notes.append(
            "This checkpoint keeps the rule of jaxest 0.1, under which fits do not search for the "
            "highest maximum. A new directory gets today's rule."
        )
    if slow:
        notes.append(f"JAX cannot trace {listing(slow)}, which ran on one replicate at a time.")
    return tuple(notes)


def announce(result: Study) -> Study:
    """Warn once if any fit is irregular."""
    if text := result.irregularity():
        warnings.warn(text, EstimationWarning, stacklevel=3)
    return result


def load_study(path: str | os.PathLike[str], *, null: float | Mapping[str, float] = 0.0) -> Study:
    """The replicates that a checkpoint holds so far. It needs none of the study's code.

    Args:
        path: The checkpoint's directory.
        null: The value, or values by name, that an interval must exclude to count in the power.

    Returns:
        A study that has every measure, but cannot draw or replay a replicate.

    Raises:
        CheckpointError: If there is no finished chunk, or the format is a later one.
    """
    _check_null(null)
    store = Checkpoint(path)
    chunks = list(store.chunks()) if store.manifest else []
    if not chunks:
        raise store.refusal("holds no finished chunk of a study.")
    design = store.manifest["design"]
    cells = cells_of([(item["scenario"], item["n"]) for item in design["conditions"]], chunks)
    return _with_null(Study(cells, design["level"], null, tuple(store.manifest["notes"])))
