"""Uses of the marginal likelihood: Bayes factors, and priors that maximise it."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch
from jaxest._runtime.kernels import call_current
from jaxest._types import Data, Fixed, Prior, Seed, Weights
from jaxest.bayes.conjugate.priors import Flat
from jaxest.bayes.conjugate.rules import Conjugate, Rule, live_terms, update
from jaxest.bayes.posterior import announce, intake_for, solve
from jaxest.bayes.result import Posterior
from jaxest.bayes.support import masses
from jaxest.core.errors import DataError, EstimationWarning
from jaxest.core.keys import key_data
from jaxest.core.labels import Labels, common_labels
from jaxest.core.model import Model, const, inner
from jaxest.core.prior import as_penalties
from jaxest.core.problem import Problem
from jaxest.core.tables import Page, Result
from jaxest.estimate.fit import Fit
from jaxest.estimate.mle import announce as announce_fit
from jaxest.estimate.mle import mle
from jaxest.estimate.observations import require_same_observations

_MOST_ROUNDS = 12


@dataclasses.dataclass(frozen=True, repr=False)
class BayesFactor(Result):
    """How much likelier the data are under the first model than under the second.

    `value` is the Bayes factor, and `log_value` is its natural logarithm.
    """

    log_value: Any
    labels: Labels | None = None

    @property
    def value(self) -> Any:
        with np.errstate(over="ignore"):
            return np.exp(self.log_value)

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        return self.summary()

    def _page(self) -> Page:
        table: Any = {"factor": np.ravel(self.value), "log factor": np.ravel(self.log_value)}
        if self.labels is not None:
            table = {"dataset": np.arange(np.size(self.log_value)), **table}
        return Page("Bayes factor for the first model against the second", table)


def bayes_factor(first: Posterior, second: Posterior) -> BayesFactor:
    """The ratio of two posteriors' evidences.

    Args:
        first: The posterior in the numerator, single or batched.
        second: That in the denominator, for the same data.

    Returns:
        The factor and its logarithm; in a batch, for each dataset.

    Raises:
        DataError: If a prior is improper, or the observations or their scales differ.
        TypeError: If an argument is not a posterior.
    """
    for result in (first, second):
        if not isinstance(result, Posterior):
            raise TypeError(f"bayes_factor takes two posteriors, not a {type(result).__name__}.")
        for term in live_terms(result.marginals.problems.groups[0]):
            if isinstance(getattr(term.distribution, "variance", term.distribution), Flat):
                raise DataError(
                    f"The prior for {term.key} is improper, so the evidence has an arbitrary "
                    "factor. A Bayes factor needs proper priors."
                )
    if np.shape(first.log_evidence) != np.shape(second.log_evidence):
        raise DataError(
            "A Bayes factor compares models of the same data, and these differ in size."
        )
    labels = common_labels(first.labels, second.labels)
    require_same_observations(_datasets(first), _datasets(second))
    if not (np.all(first.converged) and np.all(second.converged)):
        text = "A posterior has failed its checks, so this Bayes factor cannot be trusted."
        warnings.warn(text, EstimationWarning, stacklevel=2)
    return BayesFactor(first.log_evidence - second.log_evidence, labels)


def _datasets(result: Posterior) -> Iterator[Problem]:
    ledger = result.marginals.ledger
    for member, mean in zip(ledger.member, ledger.mean, strict=True):
        yield result.marginals.problems.member(member).groups[0].replace(values=mean)


def _label(key: Any) -> str:
    return "_".join(key) if isinstance(key, tuple) else key


class Evidence(Model):
    """A model whose parameters are the prior's, and whose rows are the numbers of datasets.

    A conjugate pair has the evidence in closed form. Otherwise it comes from each dataset's
    posterior under a nearby prior: `points`, and the log of their weights over that prior.
    """

    keys: tuple[Any, ...] = eqx.field(static=True)
    rule: Rule | None = eqx.field(static=True)
    families: Any = inner()
    batch: Batch[Problem] = const()
    places: Any = const()
    points: Array | None = const(default=None)
    offsets: Array | None = const(default=None)

    @property
    def prior(self) -> dict[Any, Any]:
        """The prior as `jx.posterior` takes it."""
        if len(self.keys) == 1:
            return {self.keys[0]: self.families}
        return {key: self.families[_label(key)] for key in self.keys}

    def _problem(self, group: int, position: Any) -> Problem:
        leaves, structure = jax.tree.flatten(self.batch.groups[group])
        pairs = zip(leaves, self.batch.ranks[group], strict=False)
        problem = jax.tree.unflatten(
            structure, [x[position] if x.ndim > rank else x for x, rank in pairs]
        )
        return problem.replace(penalties=as_penalties(self.prior, problem.layout))

    def log_priors(self, points: Array) -> Array:
        problem = self._problem(0, 0)
        density = jax.vmap(lambda values: problem.penalty(problem.layout.unravel(values)))
        return density(points) - jnp.sum(jnp.log(masses(problem)))

    def log_prob(self, row: Array) -> Array:
        row = row.astype(int)
        if self.points is not None and self.offsets is not None:
            return jax.nn.logsumexp(self.offsets[row] + self.log_priors(self.points[row]))
        assert self.rule is not None
        group, position = self.places[row]
        problems = (
            self._problem(k, jnp.where(group == k, position, 0))
            for k in range(len(self.batch.groups))
        )
        return jnp.stack([update(problem, self.rule).log_evidence for problem in problems])[group]


def _log_priors(evidence: Evidence, points: Array) -> Array:
    return jax.vmap(evidence.log_priors)(points)


def _with_atoms(evidence: Evidence, result: Posterior) -> Evidence:
    ledger, found = result.marginals.ledger, []
    for number, row in zip(ledger.answer, ledger.row, strict=True):
        values, weights = (x[0] for x in result.marginals.answers[number].atoms(row[None], False))
        found.append((values[weights > 1e-30], weights[weights > 1e-30]))
    # One length, and a round one, so that the next round seldom compiles again.
    length = 1 << (max(len(weights) for _, weights in found) - 1).bit_length()
    points = np.stack([np.pad(x, ((0, length - len(x)), (0, 0)), "edge") for x, _ in found])
    logs = np.stack(
        [np.pad(np.log(w), (0, length - len(w)), constant_values=-1e4) for _, w in found]
    )
    offsets = logs + ledger.log_evidence[:, None] - call_current(_log_priors, evidence, points)
    return evidence.replace(points=points, offsets=offsets)


def empirical_bayes(
    model: Model,
    data: Data,
    prior: Prior,
    *,
    weights: Weights = None,
    fixed: Fixed | None = None,
    prior_fixed: Fixed | None = None,
    key: Seed = None,
    batched: bool | Sequence[str] = True,
) -> Fit:
    """Estimate a prior from many datasets, by maximising their marginal likelihood.

    Each dataset has its own parameters, drawn from the one prior.

    Args:
        model, data, weights, fixed, key: As for `jx.posterior`.
        prior: A `jx.Model` for each name. Its parameters are estimated, from these values.
        prior_fixed: Parameters of the prior to hold at their values.
        batched: As for `jx.posterior`, but true by default.

    Returns:
        A fit of the prior's parameters. `fit.model.prior` holds the prior itself.

    Raises:
        DataError: If an entry of `prior` is not a `jx.Model`, or a dataset has no evidence.
    """

    def posterior_under(prior: Any) -> Posterior:
        intake = intake_for(model, data, prior, batched, weights=weights, fixed=fixed)
        return solve(intake, "auto", key_data(key), 4, 4, 1000)

    result = posterior_under(prior)
    if strangers := [name for name, entry in prior.items() if not isinstance(entry, Model)]:
        raise DataError(f"The prior for {strangers[0]} must be a jx.Model, for it to be fitted.")
    batch, ledger, answer = (
        result.marginals.problems,
        result.marginals.ledger,
        result.marginals.answers,
    )
    members = ledger.member
    exact = answer[0] if answer and (ledger.answer == 0).all() else None
    places = (
        (0 * members, members)
        if batch.places is None
        else (batch.places.group, batch.places.position)
    )
    families = {_label(name): entry for name, entry in prior.items()}
    evidence = Evidence(
        families=families if len(prior) > 1 else next(iter(prior.values())),
        batch=Batch(tuple(problem.replace(penalties=()) for problem in batch.groups), batch.ranks),
        places=np.stack(places, 1), keys=tuple(prior),
        rule=exact.rule if isinstance(exact, Conjugate) else None,
    )  # fmt: skip
    for _ in range(_MOST_ROUNDS):
        if (lacking := result.marginals.ledger.answer < 0).any():
            one = result[int(np.argmax(lacking))] if result.batched else result
            raise DataError(f"Dataset {np.argmax(lacking)} has no evidence. {one.message}")
        with (
            warnings.catch_warnings(action="ignore", category=EstimationWarning),
            np.errstate(all="ignore"),
        ):
            evidence = evidence if evidence.rule else _with_atoms(evidence, result)
            fit = mle(evidence, members, fixed=prior_fixed)
            gain = fit.loglik - np.sum(result.log_evidence)
            if evidence.rule or gain < (0.02 if "nuts" in result.method else 1e-4):
                break
            evidence = fit.model
            result = posterior_under(evidence.prior)
    else:
        text = "The prior had not settled when the search ended. It may be shrinking to a point."
        warnings.warn(text, EstimationWarning, stacklevel=2)
    announce(result)
    return announce_fit(dataclasses.replace(fit, method="maximum marginal likelihood"))
