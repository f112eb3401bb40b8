"""Where a posterior leads: the prior for more data, and the distribution of a new row."""

import functools
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.kernels import call_current
from jaxest.bayes.answer import Answer
from jaxest.bayes.conjugate.rules import Conjugate, Rule, live_terms, update
from jaxest.core.data.columns import as_arrays
from jaxest.core.data.frames import as_table
from jaxest.core.errors import ModelError
from jaxest.core.model import Model, const
from jaxest.core.prior import as_penalties
from jaxest.core.problem import Problem


class BatchOfPriors(dict):
    """Priors whose parameters have a leading axis, with an entry for each dataset."""

    labels: Any = None  # of the groups that they belong to


class Updated(eqx.Module):
    """The prior times the likelihood of earlier data, over their evidence. Nothing is lost."""

    problem: Problem
    log_evidence: Array
    names: tuple[str, ...] = eqx.field(static=True)

    def log_prob(self, parts: Any) -> Array:
        layout, values = self.problem.layout, jnp.asarray(self.problem.values)
        for name, part in zip(self.names, parts if len(self.names) > 1 else [parts], strict=True):
            values = values.at[layout.locate(name)].set(part)
        params = layout.tie(layout.unravel(values), self.problem.constants)
        return self.problem.objective(params) - self.log_evidence


def updated_prior(answer: Answer, row: int) -> dict[Any, Updated]:
    """One joint prior on all the free parameters."""
    problem = answer.problems.member(answer.members[row]).groups[0]
    names = tuple(name for name, slot in problem.layout.slots.items() if not slot.held.all())
    return {
        names if len(names) > 1 else names[0]: Updated(problem, answer.log_evidence[row], names)
    }


class Predictive(Model):
    """A new row's distribution, averaged over the posterior. It has no parameters."""

    rule: Rule | None = eqx.field(static=True)
    problem: Problem = const()  # for a conjugate pair, its prior is the posterior
    values: Array = const()
    weights: Array = const()

    def _at(self, values: Array) -> Any:
        return self.problem.model(self.problem.layout.unravel(values))

    def _one(self, columns: tuple[Array, ...]) -> Array:
        problem = self.problem
        if self.rule is not None:
            alone = problem.replace(
                columns=tuple(x[None] for x in columns), weights=None, length=None
            )
            exact = update(alone, self.rule).log_evidence
            possible = problem.density(problem.layout.unravel(self.values[0]), columns) > -jnp.inf
            return jnp.where(possible | jnp.isfinite(exact), exact, -jnp.inf)
        densities = jax.vmap(lambda v: problem.density(problem.layout.unravel(v), columns))
        return jax.nn.logsumexp(densities(self.values) + jnp.log(self.weights))

    def log_prob(self, row: Any) -> Array:
        """The log density of a row, or of each of several on leading axes."""
        model, form = self._at(self.values[0]), self.problem.form
        row = as_arrays(
            model.prepare_data(row)[1]
            if isinstance(as_table(row), Mapping) or form.structure.num_leaves > 1
            else row
        )
        wanted = jax.tree.unflatten(form.structure, range(len(form.leaves)))
        given = dict(jax.tree.flatten_with_path(row)[0])
        paths = [path for path, k in jax.tree.flatten_with_path(wanted)[0] if k in form.used]
        if lacking := [jax.tree_util.keystr(path) for path in paths if path not in given]:
            raise ModelError(f"A new row must be like the data's, and this lacks row{lacking[0]}.")
        columns = [
            jnp.asarray(given[p], form.leaves[k].dtype)
            for p, k in zip(paths, form.used, strict=True)
        ]
        return jnp.asarray(call_current(_log_prob, self, columns))

    def sample(self, key: Array, row: Any = None) -> Any:
        first, second = jax.random.split(key)
        return self._at(jax.random.choice(first, self.values, p=self.weights)).sample(second, row)

    def expected_value(self, row: Any = None) -> Array:
        means = jax.vmap(lambda values: self._at(values).expected_value(row))(self.values)
        return jnp.tensordot(self.weights, means, 1)


def _log_prob(predictive: Predictive, columns: list[Array]) -> Array:
    form = predictive.problem.form
    shapes = [form.leaves[k].shape for k in form.used]
    leads = [x.shape[: x.ndim - len(shape)] for x, shape in zip(columns, shapes, strict=True)]
    lead = functools.reduce(jnp.broadcast_shapes, leads)
    rows = [
        jnp.broadcast_to(x, lead + s).reshape(-1, *s) for x, s in zip(columns, shapes, strict=True)
    ]
    return jax.lax.map(predictive._one, tuple(rows)).reshape(lead)


def predictive(answer: Answer, rows: np.ndarray) -> Predictive:
    problem = answer.problems.member(answer.members[rows[0]]).groups[0]
    if not problem.form.rowwise:
        raise ModelError(
            f"{problem.layout.title} takes its data whole, so it has no distribution of one new "
            "row. Simulate from the draws of posterior.sample()."
        )
    rule, problem = None, problem.replace(penalties=())
    if isinstance(answer, Conjugate):
        prior = {live_terms(answer.problems.groups[0])[0].key: answer.family(rows[0])}
        rule, problem = answer.rule, problem.replace(penalties=as_penalties(prior, problem.layout))
    values, weights = (x[0] for x in answer.atoms(rows, fine=False))
    order = np.argsort(-weights)[: np.sum(weights > 1e-30)]
    return Predictive(
        problem=problem,
        values=values[order],
        weights=weights[order],
        rule=rule,
    )
