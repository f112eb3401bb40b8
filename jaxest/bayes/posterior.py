"""The posterior of any model: exact where possible, and checked where not."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jaxest._runtime.batch import Batch, take
from jaxest._runtime.tracing import is_array, tracing
from jaxest._types import Data, Fixed, Prior, Seed, Tied, Weights
from jaxest.bayes.answer import Answer, Finding
from jaxest.bayes.atoms import Atoms
from jaxest.bayes.conjugate import pairs  # noqa: F401  (fills the table of conjugate updates)
from jaxest.bayes.conjugate.rules import conjugate_update, find_rule
from jaxest.bayes.methods.importance import laplace
from jaxest.bayes.methods.mode_search import FEW_PARAMETERS, survey
from jaxest.bayes.methods.nuts import nuts
from jaxest.bayes.methods.quadrature import MOST_PARAMETERS, quadrature
from jaxest.bayes.predictive import BatchOfPriors
from jaxest.bayes.result import Posterior
from jaxest.bayes.summaries import Ledger, Marginals
from jaxest.bayes.support import check_priors, log_prior_mass
from jaxest.core.data.grouping import take_in_groups
from jaxest.core.data.intake import Intake
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import DataError, EstimationWarning, ModelError, check_count, listing
from jaxest.core.keys import key_data
from jaxest.core.labels import common_labels, member_name
from jaxest.core.model import Model
from jaxest.core.prior import as_penalties
from jaxest.core.problem import Problem
from jaxest.estimate.effects.finish import inexact
from jaxest.estimate.effects.start import pooled_start
from jaxest.estimate.mle import assemble, prepare
from jaxest.estimate.pipeline import Run
from jaxest.estimate.solution import MAX_ITER, Reason, Settings, Status

_METHODS = ("auto", "conjugate", "quadrature", "nuts", "laplace")


def posterior(
    model: Model | Sequence[Model],
    data: Data,
    prior: Prior,
    *,
    weights: Weights = None,
    by: Any = None,
    fixed: Fixed | None = None,
    tied: Tied | None = None,
    method: str = "auto",
    key: Seed = None,
    batched: bool | Sequence[str] = False,
    missing: str = "error",
    restarts: int = 4,
    chains: int = 4,
    draws: int = 1000,
) -> Posterior:
    """The posterior of the model's free parameters, with a verdict on its accuracy.

    Args:
        model, data, weights, by, fixed, tied, batched, missing: As for `jx.mle`.
        prior: For each free parameter's name, or a tuple of names, any object with `log_prob`.
        method: "conjugate", "quadrature", "nuts" or "laplace". "auto" tries the first three in
            that order, and keeps the first that applies and passes its checks.
        key: A JAX key or an integer seed.
        restarts: How many distant starts to add to the search for other modes. Zero turns it off.
        chains: The number of chains of NUTS.
        draws: The number of draws that each chain keeps.

    Returns:
        The posterior by name; in a batch, with a leading axis of datasets. One that fails its
        checks gives an `EstimationWarning`.

    Raises:
        DataError: If the data cannot be used, or a prior is lacking or has the wrong support.
        ModelError: Under `jit`, `vmap` or `grad`.
        ValueError: If `method` is unknown, or does not apply to this model and prior.

    Examples:
        >>> posterior = jx.posterior(jx.Binomial(10), [7], {"p": jx.Beta(1, 1)})
        >>> print(posterior.method, round(posterior.mean["p"], 3))
        conjugate 0.667
        >>> print(posterior.credible_interval()["p"].round(3))
        [0.39  0.891]
    """
    if tracing():
        raise ModelError(
            "jx.posterior adapts its method to the data, so it cannot run under jit, vmap or "
            "grad. Use batched=True for many datasets, and jx.empirical_bayes to tune a prior."
        )
    if (method := str(method).lower()) not in _METHODS:
        raise ValueError(f"method must be one of {listing(_METHODS)}, and is {method!r}.")
    for name, count, least in (
        ("restarts", restarts, 0),
        ("chains", chains, 1),
        ("draws", draws, 20),
    ):
        check_count(name, count, least)
    intake = intake_for(
        model, data, prior, batched, weights=weights, by=by, fixed=fixed, tied=tied, missing=missing
    )
    result = solve(with_settled_rule(intake), method, key_data(key), restarts, chains, draws)
    announce(result)
    return result


def with_settled_rule(intake: Intake) -> Intake:
    """Random effects get the nodes that the posterior mode needs."""
    if not isinstance(problem := intake.batch.groups[0], Mixed) or problem.is_exact:
        return intake
    run = prepare(intake, None, None, MAX_ITER, None, False)
    mode = assemble(intake, run, run.solve(pooled_start(run)), "posterior mode")
    for text in inexact(mode):
        warnings.warn(f"At the posterior mode: {text}", EstimationWarning, stacklevel=3)
    return intake._replace(batch=mode.problems)


def intake_for(model: Any, data: Any, prior: Any, batched: Any, **options: Any) -> Intake:
    """The problems, in which the prior too may differ between the datasets."""
    mapped = [batched] if isinstance(batched, str) else batched
    own = isinstance(prior, BatchOfPriors) or (np.iterable(mapped) and "prior" in mapped)
    labels = prior.labels if isinstance(prior, BatchOfPriors) else None
    prior = dict(prior) if isinstance(prior, Mapping) else prior
    pick = lambda rows: {
        name: jax.tree.map(lambda x: x[rows] if is_array(x) else x, entry)
        for name, entry in prior.items()
    }
    if own:
        batched = [name for name in mapped if name != "prior"] if np.iterable(mapped) else batched
        counts = {np.shape(x)[:1] for x in jax.tree.leaves(list(prior.values())) if is_array(x)}
        if len(counts) != 1 or counts == {()}:
            raise DataError("In a batch of priors, every parameter needs the same leading axis.")
    intake = take_in_groups(
        model, data, prior=pick(0) if own else prior, batched=batched, **options
    )
    check_priors(intake.batch.member(0).groups[0])
    if not own:
        return intake
    (count,), batch = counts.pop(), intake.batch
    common_labels(labels, batch.labels)
    if intake.size not in (None, count):
        raise DataError(f"There are {count} priors for {intake.size} datasets.")
    owner = np.zeros(count, int) if batch.places is None else batch.places.group
    groups = [
        problem.replace(penalties=as_penalties(pick(owner == k), problem.layout, 1))
        for k, problem in enumerate(batch.groups)
    ]
    return intake._replace(batch=dataclasses.replace(batch, groups=tuple(groups)), size=count)


@dataclasses.dataclass(eq=False)
class _Point(Answer):
    """A model with nothing free, which is what a Bayes factor needs for a sharp hypothesis."""

    method: ClassVar[str] = "exact"

    def atoms(self, rows: np.ndarray, fine: bool = True) -> Atoms:
        return Atoms(self.mean[rows, None], np.ones((len(rows), 1)))

    def atom_count(self) -> int:
        return 1


def _point(problems: Batch[Problem], members: np.ndarray) -> _Point:
    found = Run(problems, members, Settings()).solve()
    reasons = [found.reason == Reason.BAD_DATA, found.reason == Reason.BAD_START]
    finding = np.select(reasons, [Finding.BAD_DATA, Finding.BAD_START], Finding.PASSED)
    return _Point(problems, members, found.values, 0 * found.values, found.loglik, finding, {})


def solve(
    intake: Intake, method: str, key: np.ndarray, restarts: int, chains: int, draws: int
) -> Posterior:
    """Try the methods in turn, each on the datasets that the one before could not serve."""
    problems, members = intake.batch, intake.members
    first, log_mass = problems.member(0).groups[0], log_prior_mass(problems, members)
    count, size = len(members), first.layout.free_size
    rule = find_rule(first) if method in ("auto", "conjugate") else None
    if method == "quadrature" and size > MOST_PARAMETERS:
        raise ValueError(
            f"Quadrature takes up to {MOST_PARAMETERS} free parameters, and this model has "
            f"{size}. Use method='nuts'."
        )
    answers: list[Answer] = []
    blank = lambda fill, *shape: np.full((count, *shape), fill)
    mean, sd = np.full((2, count, first.layout.size), np.nan)
    ledger = Ledger(
        members, blank(-1), blank(0), mean, sd, blank(np.nan), blank(Finding.UNRESOLVED),
        blank(-1), blank(-1), blank(first.values, first.layout.size),
    )  # fmt: skip

    def enter(answer: Answer, wanted: Any = True) -> None:
        rows = np.flatnonzero(wanted & np.ones(len(answer.members), bool))
        who, finding = answer.members[rows], answer.finding[rows]
        exists = (finding == Finding.PASSED) | (finding >= Finding.UNRESOLVED)
        ledger.answer[who], ledger.row[who] = np.where(exists, len(answers), -1), rows
        ledger.finding[who] = finding
        ledger.log_evidence[who] = np.where(
            exists, answer.log_evidence[rows] - log_mass[who], np.nan
        )
        for whole, part in ((ledger.mean, answer.mean), (ledger.sd, answer.sd)):
            whole[who] = np.where(exists[:, None], part[rows], np.nan)
        answers.append(answer)

    with np.errstate(all="ignore"):
        if size == 0:
            enter(_point(problems, members))
        elif rule is not None:
            exact = conjugate_update(problems, members, rule, key)
            enter(exact, exact.finding != Finding.UNRESOLVED)
        left = members[ledger.finding == Finding.UNRESOLVED]
        if len(left) and method == "conjugate":
            raise ValueError(
                f"The table has no conjugate update that holds for this {first.layout.title}, its "
                "prior and its data. Use method='auto', or add one with jx.conjugate."
            )
        if len(left):
            problems, found = survey(problems, left, key, restarts)
            ledger.culprit[left], ledger.conflict[left] = found.culprit, found.conflict
            ledger.origin[left], usable = found.origin, found.finding == Finding.PASSED
            ledger.finding[left[~usable]] = found.finding[~usable]
            left, found = take((left, found), usable)
        error = np.full(len(left), np.inf)
        if len(left) and method == "laplace":
            enter(laplace(problems, left, found, key))
        elif len(left) and (
            method == "quadrature" or (method == "auto" and size <= FEW_PARAMETERS)
        ):
            enter(grid := quadrature(problems, left, found))
            failed = grid.finding == Finding.UNRESOLVED
            left, found, error = take((left, found, grid.diagnostics["error"]), failed)
        if len(left) and method in ("auto", "nuts"):
            sampled = nuts(problems, left, found, key, chains, draws)
            # If both have failed, a grid that came near is worth more than chains that did not mix.
            enter(sampled, (sampled.finding == Finding.PASSED) | ~(error < 0.03))
    return Posterior(Marginals(problems, tuple(answers), ledger, key), intake.size is not None)


def announce(result: Posterior) -> None:
    """Raise on one dataset's bad input, and warn once of any check that failed."""
    flagged = ~np.atleast_1d(result.converged) | (result.marginals.ledger.conflict >= 0)
    if not flagged.any():
        return
    if result.batched:
        first = int(np.argmax(flagged))
        text = (
            f"{flagged.sum():,} of {len(result):,} posteriors need a look; see .status and "
            f".message. The first is {member_name(result.labels, first)}: {result.message[first]}"
        )
    elif result.status == Status.NOT_FINITE:
        raise DataError(result.message)
    else:
        text = result.message if result.converged else f"{result.status.name}. {result.message}"
    warnings.warn(text, EstimationWarning, stacklevel=3)
