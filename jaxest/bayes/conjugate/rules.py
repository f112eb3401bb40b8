"""The table of conjugate updates, and the posteriors that it gives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch, take
from jaxest._runtime.code import fingerprint_of, is_built_in
from jaxest._runtime.kernels import call_current
from jaxest._runtime.traced import Traced
from jaxest.bayes.answer import Answer, Finding, slices
from jaxest.bayes.atoms import Atoms, settled_moments
from jaxest.bayes.conjugate.marginals import marginals
from jaxest.bayes.conjugate.priors import OnVariance, typical
from jaxest.bayes.methods.mode_search import FEW_PARAMETERS, survey
from jaxest.bayes.methods.quadrature import Quadrature, quadrature
from jaxest.core.keys import key_for
from jaxest.core.layout import Params
from jaxest.core.problem import Problem, weighted_sum

Rule = Callable[[Any, Any, Callable[..., Any]], tuple[Any, Any]]
_DRAWS = 1 << 16


class _Entry(NamedTuple):
    model: type
    names: tuple[str, ...]
    prior: type
    on_variance: bool
    when: Callable[[Any], bool]
    rule: Rule


_TABLE: list[_Entry] = []


def conjugate(
    model: type,
    name: str | tuple[str, ...],
    prior: type,
    *,
    on_variance: bool = False,
    when: Callable[[Any], bool] = lambda model: True,
) -> Callable[[Rule], Rule]:
    """Add a rule to the table of closed-form updates. The evidence follows from the densities.

    Args:
        model: The class of model that it serves. Subclasses are not served.
        name: The parameter, or a tuple of them, that must be all that is free.
        prior: The class of prior that it serves.
        on_variance: Whether it serves `OnVariance(prior)`.
        when: A further condition on the model.

    Returns:
        A decorator for `rule(model, prior, total) -> (posterior, prior_weight)`, in which
        `total(fn)` is the weighted sum of `fn(row)` over the rows.
    """

    def register(rule: Rule) -> Rule:
        names = (name,) if isinstance(name, str) else tuple(name)
        _TABLE.append(_Entry(model, names, prior, on_variance, when, rule))
        return rule

    return register


def _names(term: Any) -> tuple[str, ...]:
    return term.key if isinstance(term.key, tuple) else (term.key,)


def live_terms(problem: Problem) -> list[Any]:
    """The priors that are about more than fixed parameters."""
    held: np.ndarray = problem.layout.held
    terms: Any = problem.penalties
    return [term for term in terms if not all(held[where].all() for where in term.positions)]


def find_rule(problem: Problem) -> Rule | None:
    """The newest rule that fits."""
    layout, terms = problem.layout, live_terms(problem)
    if len(terms) != 1 or layout.ties or not problem.form.rowwise:
        return None
    if any(layout.held[where].any() for where in terms[0].positions):
        return None
    model, prior = problem.model(layout.unravel(problem.values)), terms[0].distribution
    wrapped = type(prior) is OnVariance
    wanted = type(model), _names(terms[0]), type(prior.variance if wrapped else prior), wrapped
    return next((e.rule for e in reversed(_TABLE) if e[:4] == wanted and e.when(model)), None)


class Update(NamedTuple):
    posterior: Any
    weight: Array  # of the prior, for each element
    log_evidence: Array
    point: Array  # flat values that are typical of the posterior


def _placed(problem: Problem, value: Any, values: Array) -> Array:
    """`values`, with those that the prior is about replaced."""
    (term,) = live_terms(problem)
    parts = value if len(term.positions) > 1 else [value]
    for where, part in zip(term.positions, parts, strict=True):
        values = jnp.asarray(values).at[where].set(part)
    return values


def _log_evidence(problem: Problem, posterior: Any, params: Params) -> tuple[Array, Array]:
    """Bayes' rule, solved for the evidence at any one point; and the size of its terms."""
    (term,) = live_terms(problem)
    density = jnp.sum(posterior.log_prob(term.quantity(params)))
    parts = jnp.stack([problem.loglik(params), problem.penalty(params), -density])
    return jnp.sum(parts), jnp.sum(jnp.abs(parts))


def update(problem: Problem, rule: Rule) -> Update:
    """One conjugate update. It can be traced and differentiated."""

    def total(fn: Traced) -> Any:
        rows = lambda columns: jax.vmap(lambda row: fn(problem.form.assemble(row)))(columns)
        summed = lambda terms, weights: weighted_sum(jnp.asarray(terms, float), weights)
        return problem.total(lambda c, w: jax.tree.map(lambda terms: summed(terms, w), rows(c)))

    layout, prior = problem.layout, live_terms(problem)[0].distribution
    model, wrapped = problem.model(layout.unravel(problem.values)), type(prior) is OnVariance
    posterior, weight = rule(model, prior.variance if wrapped else prior, total)
    posterior = OnVariance(posterior) if wrapped else posterior
    point = jax.lax.stop_gradient(_placed(problem, typical(posterior), problem.values))
    log_evidence = _log_evidence(problem, posterior, layout.unravel(point))[0]
    return Update(posterior, _placed(problem, weight, jnp.ones(layout.size)), log_evidence, point)


@functools.cache
def _checked(rule: Rule) -> Any:
    def updated(problem: Problem, *_: Any) -> tuple[Update, Array]:
        problem.penalty(problem.layout.unravel(problem.values))  # reports a prior's wrong shape
        found, layout = update(problem, rule), problem.layout
        # The evidence is the same from every point only if the pair is conjugate on these data.
        free = layout.unconstrain(found.point)
        elsewhere = lambda u: _log_evidence(problem, found.posterior, problem.params(u))
        others, sizes = jax.vmap(elsewhere)(jnp.stack([1.1 * free + 0.3, 0.8 * free - 0.45]))
        slack = 1e-2 * jnp.sqrt(jnp.finfo(free.dtype).eps) * (10 + sizes)
        agrees = (jnp.abs(others - found.log_evidence) <= slack) & jnp.isfinite(others)
        valid = problem.data_are_valid(layout.unravel(found.point))
        finding = jnp.where(agrees.all(), Finding.PASSED, Finding.UNRESOLVED)
        return found, jnp.where(valid, finding, Finding.BAD_DATA)

    return updated


def _draw(posteriors: Any, key: Array) -> Any:
    keys = jax.random.split(key_for(key, 4), _DRAWS)
    return jax.vmap(lambda posterior: jax.vmap(posterior.sample)(keys))(posteriors)


@dataclasses.dataclass(eq=False)
class Conjugate(Answer):
    method: ClassVar[str] = "conjugate"

    rule: Rule
    update: Update
    key: np.ndarray

    def family(self, rows: Any) -> Any:
        """The posteriors of `rows`, as one distribution."""
        return take(self.update.posterior, rows)

    def _filled(self, rows: np.ndarray, parts: list[np.ndarray], held: Any) -> np.ndarray:
        """(rows, any, elements), from an array (rows, any, ...) for each name."""
        flat = np.repeat((self.update.point[rows] * held)[:, None], parts[0].shape[1], 1)
        for where, part in zip(self._positions, parts, strict=True):
            flat[..., where] = part.reshape(*part.shape[:2], *where.shape)
        return flat

    @property
    def _positions(self) -> list[np.ndarray]:
        return live_terms(self.problems.groups[0])[0].positions

    def exact_quantiles(self, rows: np.ndarray, probabilities: np.ndarray) -> np.ndarray | None:
        if (known := marginals(self.family(rows))) is None:
            return None
        own = [probabilities[..., where].swapaxes(0, 1) for where in self._positions]
        return self._filled(
            rows, [m.ppf(p).swapaxes(0, 1) for m, p in zip(known, own, strict=True)], 1
        )

    @functools.cached_property
    def _integrated(self) -> Quadrature | None:
        if self.problems.groups[0].layout.free_size > FEW_PARAMETERS:
            return None
        problems, found = survey(self.problems, self.members, self.key, 0)
        return quadrature(problems, self.members, found)

    def _grid(self, rows: np.ndarray) -> Quadrature | None:
        grid = self._integrated
        return grid if grid and (grid.finding[rows] == Finding.PASSED).all() else None

    def moments_of(self, rows: np.ndarray, fn: Traced) -> np.ndarray:
        grid = self._grid(rows)
        return grid.moments_of(rows, fn) if grid else super().moments_of(rows, fn)

    def own_moments(self, rows: np.ndarray) -> Any:
        """The parameters' means and standard deviations, for a family that does not give them."""
        if grid := self._grid(rows):
            return grid.mean[rows], grid.sd[rows]
        return settled_moments(self.atoms(rows)).swapaxes(0, 1)

    def atoms(self, rows: np.ndarray, fine: bool = True) -> Atoms:
        if grid := self._grid(rows):
            return grid.atoms(rows, fine)
        draws = call_current(_draw, self.family(rows), self.key)
        values = self._filled(rows, list(draws) if isinstance(draws, tuple) else [draws], 1)
        return Atoms(values, np.full(values.shape[:2], 1 / _DRAWS))

    def typical(self, rows: np.ndarray) -> Any:
        return self.update.point[rows]

    def atom_count(self) -> int:
        return self._integrated.atom_count() if self._integrated else _DRAWS


def conjugate_update(
    problems: Batch[Problem], members: np.ndarray, rule: Rule, key: np.ndarray
) -> Conjugate:
    """The exact posteriors. UNRESOLVED marks data on which the pair is not conjugate after all."""
    first = problems.member(0).groups[0]
    code = None if is_built_in(rule) else fingerprint_of(_checked(rule), first)
    found, finding = problems.map(_checked(rule), members, members, code)
    mean, sd = np.full((2, *found.point.shape), np.nan)
    answer = Conjugate(
        problems, members, mean, sd, found.log_evidence, finding, {}, rule, found, key
    )
    rows = np.flatnonzero(finding == Finding.PASSED)
    if (known := marginals(answer.family(rows))) is None:
        for some in slices(rows, answer.atom_count()):
            mean[some], sd[some] = answer.own_moments(some)
    elif len(rows):
        mean[rows] = answer._filled(rows, [m.mean()[:, None] for m in known], 1)[:, 0]
        sd[rows] = answer._filled(rows, [m.std()[:, None] for m in known], 0)[:, 0]
    return answer
