"""A posterior's draws, with the data and their pointwise log-likelihood, as ArviZ takes them."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch
from jaxest._runtime.mesh import on_host
from jaxest.bayes.target import tasks
from jaxest.core.data.columns import column_keys
from jaxest.core.effects.by_row import groups_of
from jaxest.core.effects.problem import Mixed
from jaxest.core.problem import Problem
from jaxest.core.tables import require

_LANES = 32


def _terms(task: Any, values: Array, _: None) -> Array:
    return task.problem.terms(task.problem.layout.unravel(values))


def log_terms(problem: Problem, values: Any) -> np.ndarray:
    """The unweighted terms of the likelihood at each of the flat `values`: (..., terms)."""
    flat, batch = values.reshape(-1, values.shape[-1]), Batch.of(problem)
    with batch.compiling_for(len(flat), 1):
        lanes = min(problem.load().lanes, _LANES)
        found = tasks(batch, lanes, 1).map(_terms, np.zeros(len(flat), int), flat)
    return found.reshape(*values.shape[:-1], -1)


def data_tree(
    problem: Problem, chains: np.ndarray, stats: dict[str, np.ndarray] | None, pointwise: bool
) -> Any:
    """`chains` are flat values, (chains, draws, elements)."""
    whole, problem = problem, problem.pooled()
    arviz, layout, form = require("arviz_base", "arviz"), problem.layout, problem.form
    draws = {
        k: x for k, x in layout.unravel(chains).items() if not layout.fixed[layout.locate(k)].all()
    }
    model, (rows, weights) = problem.model(layout.unravel(problem.values)), _observations(problem)
    keys = column_keys(form.structure)
    # A slash would make a path in the tree, and a formula may have one.
    names = [keys[k].replace("/", "∕") or "y" for k in form.used]
    columns = dict(zip(names, map(on_host, problem.columns), strict=True))
    observed = _responses(problem, model, columns)
    groups: dict[str, Any] = {
        "posterior": draws,
        "sample_stats": stats,
        "observed_data": {k: x[rows] for k, x in columns.items() if k in observed},
        "constant_data": {k: x[rows] for k, x in columns.items() if k not in observed},
    }
    name = observed[0] if len(observed) == 1 and form.rowwise else "y"
    axes = dict.fromkeys(["observed_data", "constant_data"], "observation") if form.rowwise else {}
    if isinstance(whole, Mixed):  # its rows are dependent, so the terms are those of groups
        terms, of_rows = groups_of(whole)
        groups["constant_data"]["group_of_observation"] = of_rows[rows]
        if pointwise and len(terms) > 1:
            groups["log_likelihood"] = {name: log_terms(whole, chains)[..., terms]}
            axes["log_likelihood"] = "group"
    elif pointwise and (form.rowwise or model.defines("log_likelihood_terms")):
        groups["log_likelihood"] = {name: log_terms(problem, chains)[..., rows] * weights}
        axes |= {"log_likelihood": "observation"} if form.rowwise else {}
    tree = {}
    for group, arrays in groups.items():
        if arrays:
            tree[group] = arviz.dict_to_dataset(
                arrays,
                dims={name: [axes[group]] for name in arrays} if group in axes else None,
                sample_dims=[] if group.endswith("_data") else ["chain", "draw"],
            )
    return require("xarray", "arviz").DataTree.from_dict(tree)


def _observations(problem: Problem) -> tuple[Any, Any]:
    """The row of each observation, and its weight. ArviZ has no weights, so frequencies repeat."""
    if not problem.form.rowwise:
        return ..., 1.0
    weights = np.ones(problem.rows) if problem.weights is None else on_host(problem.weights)
    weights = weights[: problem.length]
    if (weights % 1 == 0).all():
        return np.repeat(np.arange(len(weights)), weights.astype(int)), 1.0
    return np.flatnonzero(weights), weights[weights > 0]


def _responses(problem: Problem, model: Any, columns: dict[str, np.ndarray]) -> list[str]:
    """The columns that the model declares as responses; else 'y'; else all of them."""
    declared = map(on_host, jax.tree.leaves(model.response_values(problem.data())))
    matches = lambda x, y: x.shape == y.shape and bool(((x == y) | np.isnan(y)).all())
    found = [name for y in declared for name, x in columns.items() if matches(x, y)]
    return found or (["y"] if "y" in columns else list(columns))
