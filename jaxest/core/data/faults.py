"""Say what is wrong with a dataset, a start or a likelihood that is not finite."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._jaxpr.jaxprs import used_inputs
from jaxest._runtime.kernels import call
from jaxest._runtime.mesh import on_host
from jaxest.core.data.columns import column_names
from jaxest.core.errors import listing, rows_named
from jaxest.core.form import is_missing
from jaxest.core.problem import Problem
from jaxest.optimize.derivatives import expand


def _faults(problem: Problem) -> tuple[dict[str, Array], Array]:
    params = problem.layout.unravel(problem.values)
    return problem.row_faults(params, problem.columns), problem.row_weights()


def _names(problem: Problem) -> list[str]:
    names = column_names(problem.form.structure)
    return [names[k] for k in problem.form.used]


def row_contents(problem: Problem, row: int, shown: list[bool] | None = None) -> str:
    """The values that the model reads in a row, or the `shown` ones, in words."""
    show = lambda x: np.array2string(np.asarray(x), threshold=6, formatter={"all": "{:g}".format})
    pairs = list(zip(_names(problem), map(on_host, problem.columns), strict=True))
    pairs = list(itertools.compress(pairs, shown)) if shown and any(shown) else pairs
    return listing(
        [f"{'the value' if n == 'the data' else n} is {show(x[row])}" for n, x in pairs if x.ndim]
    )


def describe_data(problem: Problem) -> str | None:
    """What is wrong with the data or the weights, if anything."""
    problem = problem.pooled()
    faults, weights = call(_faults, problem)
    for bad, what in ((weights < 0, "negative"), (~np.isfinite(weights), "NaN or infinite")):
        if bad.any():
            where = rows_named(np.flatnonzero(bad).tolist())
            return f"Weights count how often each row occurs, but are {what} in {where}."
    if not weights.any():
        return "The data have no rows, or none that is complete and has a positive weight."
    rowwise = problem.form.rowwise
    rows = {
        kind: np.flatnonzero(found & (weights > 0) if rowwise else found).tolist()
        for kind, found in faults.items()
    }
    if rows.get("missing"):
        for name, column in zip(_names(problem), problem.columns, strict=True):
            cells = np.atleast_1d(is_missing(on_host(column)))
            absent = cells.reshape(len(cells), -1).any(1)
            found = np.flatnonzero(absent & (weights > 0) if rowwise else absent).tolist()
            if found:
                name += _element(problem, cells[found[0]])
                drop = 'Pass missing="drop" to leave such rows out, or set' if rowwise else "Set"
                return (
                    f"There is a missing value (NaN) in {name}, at {rows_named(found)}. "
                    f"{drop} accepts_missing = True on a model that handles them."
                )
    if found := rows.get("support", []):
        model = problem.model(problem.layout.unravel(problem.values))
        needs = model.describe_support()
        row = [on_host(column)[0] for column in problem.columns]
        tested = jax.make_jaxpr(lambda r: model.in_support(problem.form.assemble(r)))(row)
        contents = row_contents(problem, found[0], used_inputs(tested.jaxpr))
        return (
            f"The data are outside the support of {type(model).__name__} at {rows_named(found)}: "
            f"in row {found[0]}, {contents}." + (f" The response must be {needs}." if needs else "")
        )
    if found := rows.get("index", []):
        where = f" at {rows_named(found)}: {row_contents(problem, found[0])}" if rowwise else ""
        return (
            f"A column that the model uses as an index is out of range{where}. "
            "Codes must count from 0, and the array needs an element for each."
        )
    return None


def _element(problem: Problem, missing: np.ndarray) -> str:
    """Which element of a vector is missing, by the model's label for it if there is one."""
    if missing.ndim != 1 or missing.all():
        return ""
    place = int(missing.argmax())
    labels = {x[place] for x in problem.layout.labels.values() if len(x) == len(missing)}
    return f" (its element {labels.pop() if len(labels) == 1 else place!r})"


def _live_columns(problem: Problem) -> list[np.ndarray]:
    columns = [np.asarray(on_host(column)) for column in problem.columns]
    if not problem.form.rowwise:
        return columns
    live = call(Problem.row_weights, problem) > 0
    return [column[live] for column in columns]


def live_data(problem: Problem) -> object:
    """The dataset without padding or rows of weight zero."""
    columns = _live_columns(problem)
    return problem.form.assemble(columns, columns[0].shape[:1] if problem.form.rowwise else ())


def count_missing(problem: Problem) -> list[str]:
    """A sentence for each column that has missing values."""
    counts = [int(is_missing(column).sum()) for column in _live_columns(problem)]
    pairs = zip(_names(problem), counts, strict=True)
    told = lambda count: "is 1 missing value" if count == 1 else f"are {count:,} missing values"
    return [f"There {told(count)} in {name}." for name, count in pairs if count]


def _admitted(problem: Problem, values: Array) -> Array:
    return problem.layout.admits(values)


def describe_start(problem: Problem, values: np.ndarray) -> str:
    """Which starting value is outside its constraint."""
    layout = problem.layout
    position = int(np.argmin(call(_admitted, problem, values)))
    slot = list(layout.slots.values())[layout.owners[0][position]]
    name, value = slot.name, layout.unravel(values)[slot.name]
    if slot.constraint.elementwise:
        name, value = layout.names[position], values[position]
    return (
        f"The start {name} = {np.array2string(np.asarray(value), precision=6)} is outside its "
        f"constraint: it must be {slot.constraint}. Only a fixed parameter may lie on a limit."
    )


def _terms(problem: Problem, values: Array) -> tuple[Array, Array]:
    terms = problem.terms(problem.layout.unravel(values))
    return terms, problem.row_weights() > 0 if problem.form.rowwise else jnp.ones(len(terms), bool)


def terms_at(problem: Problem, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the rows that count, and their log densities."""
    terms, live = call(_terms, problem, values)
    return np.flatnonzero(live), terms[live]


def _broken_slopes(problem: Problem, values: Array) -> Array:
    """Which rows have a derivative that is not finite, for each parameter."""
    params, found = problem.layout.unravel(values), []
    for name, slot in problem.layout.slots.items():
        # One parameter at a time, or 0 * NaN would spread the blame to all.
        def broken(columns: tuple[Array, ...], name: str = name) -> Array:
            shifted = lambda t: problem.density(params | {name: params[name] + t[0]}, columns)
            local = expand(shifted, jnp.zeros(1), jnp.ones((1, 1)), problem.form.mode)
            return ~jnp.isfinite(local.gradient[0] + local.curvature[0, 0])

        check = jax.vmap(broken) if problem.form.rowwise else lambda c: broken(c)[None]
        found.append(False if slot.held.all() else check(problem.columns))
    return jnp.stack(jnp.broadcast_arrays(*found), -1)


def describe_slopes(problem: Problem, values: np.ndarray) -> str:
    """Which parameters and rows have derivatives that are not finite."""
    broken = call(_broken_slopes, problem, values)
    names = [name for name, bad in zip(problem.layout.slots, broken.any(0), strict=True) if bad]
    if not names:
        return "The derivatives of the log-likelihood overflow, or those of the prior are NaN."
    where = ""
    if problem.form.rowwise:
        live = terms_at(problem, values)[0]
        where = f" at {rows_named(live[broken.any(1)[live]].tolist())}"
    return (
        f"The log-likelihood is finite, but its derivatives in {listing(names)} are NaN or "
        f"infinite{where}. Replace the offending input before the operation that meets it: "
        "jnp.log(jnp.where(x > 0, x, 1)), not jnp.where(x > 0, jnp.log(x), 0). If an exp "
        "nearly overflows there, work in logs."
    )
