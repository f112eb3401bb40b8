"""Turn what an estimator returns for a chunk of datasets into an `Outcome`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest.bayes.result import Posterior
from jaxest.core.errors import ModelError
from jaxest.core.layout import Layout, params_of, with_params
from jaxest.core.links import wald_interval
from jaxest.core.model import Model
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Status
from jaxest.inference.derived import derive
from jaxest.inference.profile.result import profile
from jaxest.inference.sandwich import robust
from jaxest.studies.align import aligned, comparable
from jaxest.studies.estimators import Estimate
from jaxest.studies.measures import Outcome
from jaxest.studies.truth import Targets, Truth, element_labels, element_names


class Request(NamedTuple):
    """What is wanted of a result."""

    truth: Truth
    targets: Targets
    interval: Any
    level: float


def read_result(result: Any, request: Request) -> Outcome:
    """`result` is a `Fit`, a `Posterior` or what `standardised` gives.

    It is of a batch, or if a `Fit` or a `Posterior` perhaps of one dataset.
    """
    if isinstance(result, Fit):
        return _from_fit(result, request)
    if isinstance(result, Posterior):
        return _from_posterior(result, request)
    value, se, interval = result
    for name in se.keys() - interval.keys():
        interval[name] = wald_interval(value[name], se[name], request.level)
    finite = np.all([np.isfinite(x).reshape(len(x), -1).all(1) for x in value.values()], 0)
    status = np.where(finite, Status.MAXIMUM, Status.NOT_FINITE)
    order = [name for name in request.truth.values if name in value]
    value = {name: value[name] for name in [*order, *value]}
    return _outcome(Estimate(value, se, interval), status, None, request.truth)


def prepared(fit: Fit, request: Request) -> Fit:
    """The fit with the labels of the truth, and the errors that were asked for."""
    truth, interval = request.truth, request.interval
    if comparable(fit.layout, truth.layout):
        fit = aligned(fit, fit.layout.ravel(truth.params))
    if interval == "credible":
        raise ValueError("Only jx.posterior gives credible intervals.")
    return robust(fit) if interval == "robust" else interval(fit) if callable(interval) else fit


def _as_batch(fit: Fit) -> Fit:
    """A failed member of a batch gives NaN, where a single fit would raise."""
    if fit.batched:
        return fit
    solution, sandwich = jax.tree.map(lambda x: np.asarray(x)[None], (fit.solution, fit.sandwich))
    return dataclasses.replace(
        fit, solution=solution, sandwich=sandwich, attempts=None, history=None, optima=None
    )


def _from_fit(fit: Fit, request: Request) -> Outcome:
    fit, level = prepared(_as_batch(fit), request), request.level
    value, se, limits = fit.params, fit.se, {}
    if request.targets:
        derived = derive(fit, request.targets)
        value, se = value | derived.value, se | derived.se
        limits = derived.conf_int(level=level)
    if request.interval == "profile":
        free = [name for name, x in fit.layout.unravel(fit.layout.fixed).items() if not x.all()]
        limits = profile(fit, free).conf_int(level=level) if free else {}
        limits |= profile(fit, request.targets).conf_int(level=level) if request.targets else {}
    else:
        limits |= fit.conf_int(level=level)
    return _outcome(Estimate(value, se, limits), fit.status, fit.layout, request.truth)


def _from_posterior(posterior: Posterior, request: Request) -> Outcome:
    found = Estimate(posterior.mean, posterior.sd, posterior.credible_interval(level=request.level))
    for name, fn in request.targets.items():
        target = posterior.derive(fn)
        found.value[name], found.se[name] = target.mean, target.sd
        found.interval[name] = target.credible_interval(level=request.level)
    return _outcome(found, posterior.status, posterior.layout, request.truth)


def _outcome(found: Estimate, status: Any, layout: Layout | None, truth: Truth) -> Outcome:
    """The elements side by side, less the fixed ones."""
    if np.ndim(status) == 0:
        found, status = jax.tree.map(lambda x: np.asarray(x)[None], (found, status))
    count, labels = len(status), element_labels(layout) if layout else {}
    names, truths, columns = [], [], []
    for name, value in found.value.items():
        shape, keep = value.shape[1:], np.ones(value[0].size, bool)
        own = labels.get(name) or element_names(name, shape)
        if name not in labels and name in truth.labels and truth.values[name].shape == shape:
            own = truth.labels[name]
        if layout and name in layout.slots:
            keep = ~np.ravel(layout.fixed[layout.locate(name)])
        limits = np.broadcast_to(found.interval.get(name, np.nan), (*value.shape, 2))
        parts = value, found.se.get(name, np.nan), limits[..., 0], limits[..., 1]
        columns.append([np.broadcast_to(x, value.shape).reshape(count, -1)[:, keep] for x in parts])
        names += [label for label, kept in zip(own, keep, strict=True) if kept]
        truths.append(truth.of(name, shape, own)[keep])
    tables = (np.concatenate(parts, 1, dtype=float) for parts in zip(*columns, strict=True))
    return Outcome(tuple(names), np.concatenate(truths), np.asarray(status, np.int8), *tables)


def standardised(result: Any, truth: Any, targets: Targets) -> Any:
    """What a function returned for one dataset: as it is, or an `Estimate` of dicts."""
    if isinstance(result, (Fit, Posterior)):
        return result
    if isinstance(result, tuple) and result and isinstance(result[0], Mapping):
        result = Estimate(*result)
    value, se, interval = result if isinstance(result, Estimate) else (result, None, None)
    known = params_of(truth) if isinstance(truth, Model) else truth
    model = None
    if isinstance(value, Model):
        alike = isinstance(truth, Model) and comparable(Layout(value), Layout(truth))
        model = value.canonical(truth) if alike and se is None and interval is None else value
        value = params_of(model)
    value = _named(value, known, 0)
    se, interval = _named(se, value, 0), _named(interval, value, 1)
    if not value:
        raise ModelError("An estimator returned nothing. Return its estimates, by name in a dict.")
    for kind, trailing, parts in (("se", (), se), ("interval", (2,), interval)):
        for name, part in parts.items():
            if name not in value or part.shape != value[name].shape + trailing:
                raise ModelError(
                    f"The {kind} of {name} has shape {part.shape}, which fits no such estimate."
                )
    complete = all(n in value and value[n].shape == jnp.shape(x) for n, x in known.items())
    if model is None and complete and isinstance(truth, Model):
        model = with_params(truth, value)
    if model is not None:
        value = {name: jnp.asarray(fn(model), float) for name, fn in targets.items()} | value
    return Estimate(value, se, interval)


def _named(found: Any, known: Mapping[str, Any], trailing: int) -> dict[str, Any]:
    """A dict of arrays. An array without a name must be of the only quantity that is known."""

    def array(x: Any) -> Any:
        pair = trailing and isinstance(x, (tuple, list)) and len(x) == 2
        return jnp.stack(x, -1).astype(float) if pair else jnp.asarray(x, float)

    if found is None or isinstance(found, Mapping):
        return {str(name): array(x) for name, x in (found or {}).items()}
    if len(known) != 1 or (isinstance(found, tuple) and not trailing):
        raise ModelError(
            "An estimator must say what it estimates: return a dict with some of the names "
            f"{list(known)}, a model or a fit. With errors, return jx.Estimate(value, se)."
        )
    return {next(iter(known)): array(found)}
