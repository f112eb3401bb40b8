"""Trace every method of a model that a fit can run."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxest._jaxpr.degree import degrees
from jaxest._jaxpr.jaxprs import used_inputs
from jaxest._runtime.code import Trace, is_built_in, trace
from jaxest._runtime.fingerprint import Fingerprint, digest
from jaxest.core.effects.coordinates import (
    Block,
    at_coordinates,
    blocks_of,
    centred,
    label_names,
    log_prior,
)
from jaxest.core.effects.fields import effects_of
from jaxest.core.errors import ModelError
from jaxest.core.latent.marginal import derived_uses, has_latent, refinement
from jaxest.core.layout import Layout, params_of
from jaxest.core.model import Model

# What tracing raises on code that cannot take the arguments given.
MISFITS = (TypeError, ValueError, LookupError, AttributeError, NotImplementedError)


class Hooks(NamedTuple):
    """The last inputs of each trace in `readers` are the columns. The first is the likelihood."""

    layout: Layout
    needs_start: bool
    readers: list[Trace]
    fingerprint: Fingerprint
    effects: tuple[Block, ...]
    quadratic: bool
    labels_read: tuple[str, ...]


def is_rowwise(model: Any) -> bool:
    """Whether the model's likelihood is the sum of its `log_prob` over rows."""
    return not (model.defines("log_likelihood") or model.defines("log_likelihood_terms"))


def scalar(value: Any, method: str) -> Array:
    """`value` as a scalar, or an error that explains what `method` should return."""
    if value is None or isinstance(value, (tuple, list, dict)) or jnp.size(value) != 1:
        found = f"shape {jnp.shape(value)}" if hasattr(value, "shape") else type(value).__name__
        advice = (
            "It gets one row, and jaxest sums over the rows. If a row is a vector, sum over its "
            "elements; if the data hold several datasets, pass batched=True"
            if method == "log_prob"
            else "Sum its terms"
        )
        raise ModelError(f"{method} must return a scalar, but it returned {found}. {advice}.")
    return jnp.reshape(value, ()).astype(float)


def log_density(model: Any, data: Any, rowwise: bool) -> Array:
    """The log density of a row, or of the whole data."""
    if rowwise:
        return scalar(model.log_prob(data), "log_prob")
    if model.defines("log_likelihood"):
        return scalar(model.log_likelihood(data), "log_likelihood")
    return jnp.sum(model.log_likelihood_terms(data))


def started(model: Any, data: Any, key: Array) -> Mapping[str, Any]:
    """The parameters that the model's own `start` proposes."""
    proposal = model.start(data, key)
    if not isinstance(proposal, Model):
        raise ModelError("start must return a model: use self.replace(name=value, ...).")
    return {name: value for name, value in params_of(proposal).items() if value is not None}


def trace_hooks(
    model: Any, fixed: tuple, assemble: Callable[[list[Any]], Any], row: list[Any], rows: list[Any]
) -> Hooks:
    """`row` and `rows` are the shapes of the columns: of one row and of several, or both whole."""
    with refinement(0):
        shapes, starts = {}, []
        needs_start = model.revises_start or any(x is None for x in params_of(model).values())
        if needs_start and model.defines("start"):
            begin = lambda model, columns: started(model, assemble(columns), jax.random.key(0))
            starts.append(trace(begin, model, rows))
            shapes = {name: value.shape for name, value in starts[0].shapes.items()}
        layout = Layout(model, shapes, fixed)
        values, constants = layout.split(jax.tree.leaves(model))
        numbers = layout.unravel(values), constants

        def of(method: Callable[..., Any], *args: Any) -> Trace:
            return trace(
                lambda numbers, *rest: method(layout.build(*numbers), *rest), numbers, *args
            )

        blocks = _blocks(model, of)
        reading = lambda method, columns: of(
            lambda m, c: method(centred(m, blocks), assemble(c)), columns
        )
        readers, quadratic, labels_read = _readers(model, reading, row, rows), False, ()
        if blocks:
            readers["likelihood"], quadratic, labels_read = _joint(blocks, of, assemble, row)
        found = [*readers.values(), *starts]
        found += [trace(layout.tie, *numbers)] if layout.ties else []
        if not is_built_in(model):
            found += _others(model, layout, of, reading, readers, rows)
    parts = (traced.fingerprint for traced in found)
    fingerprint = sum(parts, Fingerprint(_declarations(model, layout, blocks)))
    return Hooks(
        layout,
        needs_start,
        [*readers.values(), *starts],
        fingerprint,
        blocks,
        quadratic,
        labels_read,
    )


def _blocks(model: Any, of: Any) -> tuple[Block, ...]:
    if not effects_of(model):
        return ()
    if not is_rowwise(model):
        raise ModelError(
            f"{type(model).__name__} has random effects, so it must define log_prob(row), in which "
            "each effect holds its value for that row."
        )
    blocks: list[Block] = []
    of(lambda m: blocks.__setitem__(slice(None), blocks_of(m)))
    return tuple(blocks)


def _joint(
    blocks: tuple[Block, ...], of: Any, assemble: Any, row: list[Any]
) -> tuple[Trace, bool, Any]:
    """Every kind of term in the joint density, whether all are quadratic in the effects, and the
    columns of labels that they read."""
    labels = label_names(blocks)

    def terms(model: Any, free: Array, columns: list[Any]) -> list[Any]:
        data = assemble(columns)
        found = [log_density(at_coordinates(model, blocks, free), data, True)]
        for block in (x for x in blocks if not x.standard):
            found += [
                log_prior(model, block, free[: k * block.size]) for k in {1, 1 + block.serial}
            ]
        return found + [data[name] for name in labels]

    traced = of(terms, jax.ShapeDtypeStruct((2 * sum(x.size for x in blocks),), float), row)
    jaxpr = traced.closed.jaxpr
    place = len(jaxpr.invars) - len(row) - 1
    count = len(jaxpr.outvars) - len(labels)
    degree = max(degrees(jaxpr, [k == place for k in range(len(jaxpr.invars))]))
    reads = assemble(used_inputs(jaxpr, count)[place + 1 :])
    return traced, degree <= 2, tuple(name for name in labels if reads[name])


def _readers(model: Any, reading: Any, row: list[Any], rows: list[Any]) -> dict[str, Trace]:
    """The methods that decide which columns a fit reads."""
    rowwise = is_rowwise(model)
    found = {"likelihood": reading(lambda m, data: log_density(m, data, rowwise), row)}
    each = (lambda method: method) if rowwise else jax.vmap
    for hook in filter(model.defines, ("in_support", "expected_stats")):
        found[hook] = reading(lambda m, data, hook=hook: each(getattr(m, hook))(data), row)
    if model.defines("e_step"):
        found["e_step"] = reading(lambda m, data: m.e_step(data), rows)
    if rowwise and has_latent(model):
        found["latent"] = reading(derived_uses, row)
    return found


def _others(
    model: Any, layout: Layout, of: Any, reading: Any, readers: dict[str, Trace], rows: list[Any]
) -> list[Trace]:
    """The methods that only some verbs run. A fault in one shows when it is run."""
    rowwise, found = is_rowwise(model), []
    if (e_step := readers.get("e_step") or readers.get("expected_stats")) is not None:
        summed = lambda x: jax.ShapeDtypeStruct(x.shape, float)
        stats = e_step.shapes if "e_step" in readers else jax.tree.map(summed, e_step.shapes)
    weights = lambda data: jnp.ones(len(jax.tree.leaves(data)[0])) if rowwise else None
    arrays = lambda tree: eqx.filter(tree, eqx.is_array)
    methods = {
        "m_step": lambda: of(lambda m, stats: arrays(m.m_step(stats)), stats),
        "expected_log_likelihood": lambda: of(lambda m, s: m.expected_log_likelihood(s), stats),
        "block_stats": lambda: reading(lambda m, data: m.block_stats(data, weights(data)), rows),
        "canonical": lambda: of(lambda m: arrays((m.canonical(), m.canonical(m)))),
        "log_likelihood_terms": lambda: reading(lambda m, x: m.log_likelihood_terms(x), rows),
    }
    if e_step is None:
        del methods["m_step"], methods["expected_log_likelihood"]
    if not model.defines("log_likelihood"):
        del methods["log_likelihood_terms"]
    for hook in filter(model.defines, methods):
        with contextlib.suppress(*MISFITS):
            found.append(methods[hook]())
    if not is_built_in([slot.constraint for slot in layout.slots.values()]):
        both_ways = lambda values: layout.constrain(layout.unconstrain(values), values)
        found.append(trace(both_ways, jax.ShapeDtypeStruct((layout.size,), float)))
    return found


def _declarations(model: Any, layout: Layout, blocks: tuple[Block, ...]) -> str:
    """A digest of what a model says without computing."""
    slots = [
        (s.name, s.shape, s.constraint.lower, s.constraint.upper) for s in layout.slots.values()
    ]
    kinds = [type(slot.constraint).__name__ for slot in layout.slots.values()]
    settings = model.accepts_missing, model.default_restarts, model.revises_start, model.unimodal
    return digest(repr((slots, kinds, layout.labels, settings, *blocks)), layout.logarithmic)


def changed(subject: str) -> ModelError:
    """The refusal of a result whose code is no longer the code that made it."""
    return ModelError(
        f"The code of {subject} has changed since this result was made: a method, or a helper, "
        "global or closure that it reads. Compute the result again, or restore the code. Values "
        "that vary between fits, NumPy's random draws among them, belong in a jx.const() field."
    )


def unchanged(known: Fingerprint, retrace: Callable[[], Fingerprint], subject: str) -> Fingerprint:
    """`known`, if tracing again gives the same."""
    try:
        same = known.digest is None or retrace().digest == known.digest
    except MISFITS as error:
        raise changed(subject) from error
    if not same:
        raise changed(subject)
    return known
