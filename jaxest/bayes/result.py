"""The posterior as users see it."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest._runtime.batch import take
from jaxest._types import Numeric, Seed, Target, Values
from jaxest.bayes.answer import STATUS_OF, Answer, generator
from jaxest.bayes.atoms import Atoms
from jaxest.bayes.conjugate.rules import Conjugate, live_terms
from jaxest.bayes.export import data_tree
from jaxest.bayes.messages import describe, unsettled
from jaxest.bayes.methods.nuts import Nuts
from jaxest.bayes.predictive import BatchOfPriors, Predictive, predictive, updated_prior
from jaxest.bayes.summaries import Ledger, Marginals, kind_of
from jaxest.core.errors import DataError, EstimationWarning, check_count
from jaxest.core.keys import key_data
from jaxest.core.labels import Labels, require_labels
from jaxest.core.layout import Layout
from jaxest.core.problem import Problem
from jaxest.core.tables import Page, Result, tidy
from jaxest.estimate.solution import Status

_CHAINS = (4, 1000)  # the shape that independent draws take


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Quantity(Result):
    """The posterior of a function of the model. In a batch, each result has a leading axis."""

    marginals: Marginals
    batched: bool

    @property
    def labels(self) -> Labels | None:  # type: ignore[override]
        return self.marginals.problems.labels if self.batched else None

    def _lead(self, x: Any) -> Any:
        return x if self.batched else x[0]

    def _shaped(self, flat: np.ndarray) -> Any:
        """The last axis of `flat` as the function returns it."""
        leaves, structure = jax.tree.flatten(self.marginals.form)
        parts = np.split(flat, np.cumsum([leaf.size for leaf in leaves])[:-1], -1)
        shaped = [
            x.reshape(flat.shape[:-1] + s.shape)[()] for x, s in zip(parts, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, shaped)

    def _names(self) -> Sequence[str]:
        return [
            (jax.tree_util.keystr(path, simple=True, separator=".") or "value")
            + (str(list(index)) if index else "")
            for path, leaf in jax.tree.flatten_with_path(self.marginals.form)[0]
            for index in np.ndindex(leaf.shape)
        ]

    def _one(self, found: np.ndarray) -> Any:
        return self._shaped(self._lead(found[:, 0]))

    def _several(self, found: np.ndarray) -> Any:
        """The middle axis of `found` becomes the last of each result."""
        shaped = self._shaped(self._lead(found))
        return jax.tree.map(lambda x: np.moveaxis(x, int(self.batched), -1), shaped)

    @property
    def mean(self) -> Any:
        """The posterior mean. It is not finite if it does not exist or cannot be computed."""
        return self._one(self.marginals.moments)

    @property
    def sd(self) -> Any:
        """The posterior standard deviation, which likewise may not be finite."""
        return self._one(self.marginals.moments[:, 1:])

    @property
    def message(self) -> Any:
        """Which moments a pole or a heavy tail keeps from settling, in any dataset; or nothing."""
        found = self.marginals.moments[self.marginals.ledger.answer >= 0]
        return unsettled(self._names(), *np.abs(found).max(0, initial=0))

    def quantile(self, q: Numeric) -> Values:
        """The quantiles at one probability `q`, or on a last axis at several."""
        return (self._several if np.ndim(q) else self._one)(self.marginals.quantiles(q))

    def credible_interval(self, *, level: float = 0.95, kind: str = "equal-tailed") -> Values:
        """Intervals that hold a given share of the posterior.

        Args:
            level: That share.
            kind: "equal-tailed", or "hpd" for the shortest.

        Returns:
            The quantity's shape with a last axis of the two limits; or a dict of those by name.

        Raises:
            ValueError: If `level` is not between 0 and 1, or `kind` is unknown.
        """
        return self._several(self.marginals.interval(level, kind))

    def estimate(
        self, loss: str | Callable[[Array, Array], Array] = "mean", *, q: float | None = None
    ) -> Values:
        """The Bayes estimate of each element under a loss.

        Args:
            loss: "mean" (or "squared"), "median" (or "absolute"), "quantile", "mode", or an
                elementwise function `loss(value, estimate)`. The mode is the joint one of the
                parameters on their natural scale, and a function of the model is evaluated there.
            q: The probability, for "quantile".

        Returns:
            An array of the quantity's shape; for parameters, a dict of those.

        Raises:
            ValueError: If `loss` is unknown.
        """
        kind, q = kind_of(loss, q)
        if kind != "mode":
            return self._one(self.marginals.estimate(kind, q, loss))
        found, exists = self.marginals.mode()
        if not exists.all():
            text = "The posterior density has no regular maximum; jx.mle(..., prior=) says why."
            warnings.warn(text, EstimationWarning, stacklevel=2)
        return self._one(found)

    def __repr__(self) -> str:
        return self.summary()

    @functools.cached_property
    def _table(self) -> dict[str, Any]:
        found = np.hstack([self.marginals.moments, self.marginals.quantiles([0.5, 0.025, 0.975])])
        names = ("mean", "sd", "median", "lower", "upper")
        return {name: self._lead(x) for name, x in zip(names, found.swapaxes(0, 1), strict=True)}

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        return tidy(self._names(), **self._table)

    def _shown(self) -> dict[str, Any]:
        rename = {"lower": "95% lower", "upper": "95% upper"}
        return {rename.get(name, name): x for name, x in self._columns().items()}

    def _page(self) -> Page:
        notes = [self.message] if self.message else []
        return Page("Posterior of a function of the model", self._shown(), notes)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior(Quantity):
    """The result of `jx.posterior`. Its summaries are dicts by parameter.

    In a batch, each has a leading axis of datasets, and `posterior[i]` is one posterior.
    """

    @property
    def layout(self) -> Layout:
        return self.marginals.problems.groups[0].layout

    @property
    def _ledger(self) -> Ledger:
        return self.marginals.ledger

    def _shaped(self, flat: np.ndarray) -> Any:
        return self.layout.unravel(flat)

    def _names(self) -> Sequence[str]:
        return self.layout.names

    def derive(self, fn: Target) -> Quantity:
        """The posterior of `fn`: a function of the model, or the name of a parameter or element."""
        if not callable(fn):
            fn = _Element(self.layout, fn)
        return Quantity(self.marginals.of(fn), self.batched)

    def estimate(
        self,
        loss: str | Callable[[Array, Array], Array] = "mean",
        fn: Target | None = None,
        *,
        q: float | None = None,
    ) -> Values:
        """The Bayes estimate of each parameter, by name, or of a function of the model.

        Args:
            loss: "mean", "median", "quantile", "mode", or a function `loss(value, estimate)`.
            fn: A function of the model, or a name, to estimate in place of the parameters.
            q: The probability, for "quantile".

        Returns:
            A dict of arrays by name, or an array with the shape of `fn`'s result.
        """
        if q is None and isinstance(fn, float):
            fn, q = None, fn
        return Quantity.estimate(self if fn is None else self.derive(fn), loss, q=q)

    def credible_interval(
        self, fn: Target | None = None, *, level: float = 0.95, kind: str = "equal-tailed"
    ) -> Values:
        """Intervals for each parameter, by name, with a last axis of the two limits.

        Args:
            fn: A function of the model, or a name, to describe in place of the parameters.
            level: The share of the posterior that an interval holds.
            kind: "equal-tailed", or "hpd" for the shortest.
        """
        if isinstance(fn, float):
            raise TypeError(f"level is keyword-only: credible_interval(level={fn}).")
        quantity = self if fn is None else self.derive(fn)
        return Quantity.credible_interval(quantity, level=level, kind=kind)

    @property
    def log_evidence(self) -> Any:
        """The log of the marginal likelihood."""
        return self._lead(self._ledger.log_evidence)

    @property
    def prior_weight(self) -> dict[str, Any]:
        """The prior mean's weight in the posterior mean. Only a conjugate pair has one."""

        def weight(answer: Answer, rows: np.ndarray) -> Any:
            return answer.update.weight[rows, None] if isinstance(answer, Conjugate) else np.nan

        return self._one(self.marginals.each(1, weight))

    @property
    def methods(self) -> np.ndarray:
        """The method that served each dataset."""
        names = [answer.method for answer in self.marginals.answers]
        return np.array([*names, "none"])[self._ledger.answer]

    @property
    def method(self) -> str:
        """'conjugate', 'quadrature', 'nuts' or 'laplace'; joined by '+' if a batch has several."""
        used = [answer.method for answer in self.marginals.answers]
        served = [name for name in dict.fromkeys(used) if name in self.methods]
        return "+".join(served or used[-1:]) or "none"

    @property
    def status(self) -> Any:
        """`Status.MAXIMUM` where every check has passed. An integer array in a batch."""
        status = STATUS_OF[self._ledger.finding]
        return status if self.batched else Status(int(status[0]))

    @property
    def converged(self) -> Any:
        """Whether every check of the method has passed."""
        return self.status == Status.MAXIMUM

    @functools.cached_property
    def _flat_diagnostics(self) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for number, answer in enumerate(self.marginals.answers):
            own = self._ledger.answer == number
            for name, x in answer.diagnostics.items() if own.any() else ():
                blank = np.full((len(own), *x.shape[1:]), np.nan if x.dtype.kind == "f" else 0)
                found.setdefault(name, blank)[own] = x[self._ledger.row[own]]
        return found

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The figures of the method's checks. `rhat`, `ess` and `ess_tail` are dicts by name."""
        shaped = lambda x: self._shaped(self._lead(x)) if x.ndim > 1 else self._lead(x)
        return {name: shaped(x) for name, x in self._flat_diagnostics.items()}

    @property
    def message(self) -> Any:
        """The checks and the verdict in words. In a batch, a sequence of them."""
        if self.batched:
            return _Messages(self)
        entry = Ledger(*(x[0] for x in self._ledger))
        problem = self.marginals.problems.member(int(entry.member)).groups[0]
        diagnostics = {name: x[0] for name, x in self._flat_diagnostics.items()}
        return describe(problem, entry, self.method, diagnostics)

    def _source(self, purpose: str) -> tuple[Answer, np.ndarray]:
        """One dataset's answer, and its row there."""
        if self.batched:
            raise ValueError(f"{purpose} is for one dataset: index the batch, as in posterior[0].")
        if self._ledger.answer[0] < 0:
            raise DataError(f"There is no posterior. {self.message}")
        return self.marginals.answers[self._ledger.answer[0]], self._ledger.row

    def as_prior(self) -> dict[Any, Any]:
        """The posterior as the prior for more data: in the prior's family if that is conjugate.

        Raises:
            ValueError: For a batch that is not conjugate.
            DataError: If no method gave a posterior.
        """
        answers, ledger = self.marginals.answers, self._ledger
        if answers and isinstance(answers[0], Conjugate) and (ledger.answer == 0).all():
            (term,) = live_terms(self.marginals.problems.groups[0])
            family = jax.tree.map(jax.device_put, answers[0].family(self._lead(ledger.row)))
            if not self.batched:
                return {term.key: family}
            priors = BatchOfPriors({term.key: family})
            priors.labels = self.labels
            return priors
        answer, rows = self._source("A prior from a posterior that is not conjugate")
        return updated_prior(answer, int(rows[0]))

    @property
    def predictive(self) -> Predictive:
        """The distribution of a new row, as a model with `log_prob` and `sample`."""
        answer, rows = self._source("The predictive distribution")
        with np.errstate(all="ignore"):
            return predictive(answer, rows)

    def sample(self, key: Seed = None, n: int = 4000) -> dict[str, Any]:
        """Draw from the posterior.

        Args:
            key: A JAX key or an integer seed.
            n: The number of draws.

        Returns:
            Draws by name, with the draws on the first axis after that of a batch.
        """
        check_count("n", n)
        rng = generator(key_data(key), 5)

        def resample(atoms: Any) -> np.ndarray:
            picks = [rng.choice(len(weights), n, p=weights) for weights in atoms.weights]
            return np.take_along_axis(atoms.values, np.array(picks)[..., None], 1)

        draws = self.marginals.each(n, functools.partial(self.marginals.from_atoms, resample))
        return self._shaped(self._lead(draws))

    @functools.cached_property
    def _atoms(self) -> Atoms:
        """Kept, since replicated datasets are drawn one call at a time."""
        answer, rows = self._source("A draw of the model")
        with np.errstate(all="ignore"):
            return take(answer.atoms(rows), 0)

    def _problem(self, purpose: str) -> Problem:
        """One dataset's problem, set at a typical value."""
        answer, rows = self._source(purpose)
        problem = answer.problems.member(answer.members[rows[0]]).groups[0]
        mean = self._ledger.mean[0]
        return problem.replace(values=mean if np.isfinite(mean).all() else self._chains()[0, 0])

    def _chains(self) -> np.ndarray:
        """Flat values, (chains, draws, elements): those of NUTS, or else independent draws."""
        answer, rows = self._source("A set of chains")
        if isinstance(answer, Nuts):
            return answer.draws[rows[0]]
        values, weights = self._atoms
        rng = generator(self.marginals.key, 5)
        return values[rng.choice(len(weights), _CHAINS, p=weights)]

    def sample_model(self, key: Seed = None) -> Any:
        """The model at one draw of its parameters, made with a JAX `key` or an integer seed."""
        problem, (values, weights) = self._problem("A draw of the model"), self._atoms
        problem.checked_fingerprints()
        drawn = values[generator(key_data(key), 6).choice(len(weights), p=weights)]
        return problem.model(jax.device_put(self.layout.unravel(drawn)))

    def to_arviz(self, *, log_likelihood: bool = True) -> Any:
        """An ArviZ data tree: the chains of NUTS, or else four chains of independent draws.

        It holds the data too, and the sampler's statistics.

        Args:
            log_likelihood: Whether to add that of each observation at each draw, which is large.

        Raises:
            ValueError: For a batch.
            DataError: If no method gave a posterior.
        """
        answer, rows = self._source(purpose := "The export to ArviZ")
        stats = None
        if isinstance(answer, Nuts):
            stats = take(answer.stats or {"diverging": answer.diverging}, rows[0])
        return data_tree(self._problem(purpose), self._chains(), stats, log_likelihood)

    def __len__(self) -> int:
        if not self.batched:
            raise TypeError("This is a single posterior. Only a batch has a length and members.")
        return len(self._ledger.row)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Posterior:
        ledger = Ledger(*(x[[range(len(self))[int(index)]]] for x in self._ledger))
        return Posterior(dataclasses.replace(self.marginals, ledger=ledger), False)

    def group(self, label: Any) -> Posterior:
        """The result of the group with this `label`: a tuple, if `by` named several columns."""
        return self[require_labels(self.labels).index(label)]

    def __iter__(self) -> Iterator[Posterior]:
        return (self[index] for index in range(len(self)))

    def status_counts(self) -> dict[str, int]:
        """How many posteriors have each status."""
        counts = np.bincount(np.ravel(self.status), minlength=len(Status))
        return {status.name: int(counts[status]) for status in reversed(Status) if counts[status]}

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        shown = ("rhat", "ess", "ess_tail")
        extra = {k: self._lead(x) for k, x in self._flat_diagnostics.items() if k in shown}
        if "conjugate" in self.method:
            extra["prior_weight"] = self.layout.ravel(self.prior_weight, np.shape(self.status))
        if self.batched:
            extra["method"] = self.methods[:, None]
            extra["status"] = np.array([status.name for status in Status])[self.status, None]
        return tidy(self._names(), **self._table, **extra)

    def _page(self) -> Page:
        how = {"conjugate": "a conjugate update", "nuts": "NUTS", "laplace": "Laplace's method"}
        title = f"Posterior of {self.layout.title} by {how.get(self.method, self.method)}"
        if not self.batched:
            verdict = self.message if self.converged else f"{self.status.name}. {self.message}"
            return Page(title, self._shown(), [f"Log evidence {self.log_evidence:.8g}.", verdict])
        notes = [", ".join(f"{n:,} {name}" for name, n in self.status_counts().items()) + "."]
        mean, sd = self._ledger.mean[self.converged], self._ledger.sd[self.converged]
        table = {}
        if len(mean):
            table = tidy(self._names(), mean=mean.mean(0), spread=mean.std(0), sd=np.median(sd, 0))
            notes.append(
                "Over the datasets that passed their checks: the mean and the spread of the "
                "posterior means, and the median posterior standard deviation."
            )
        return Page(f"{title}, {len(self):,} datasets", table, notes)


@dataclasses.dataclass(frozen=True)
class _Element:
    """A named part of the model as a function."""

    layout: Layout
    name: str

    def __post_init__(self) -> None:
        self.layout.locate(self.name)

    def __call__(self, model: Any) -> Any:
        return self.layout.flatten(model)[self.layout.locate(self.name)]


class _Messages(Sequence[str]):
    def __init__(self, posterior: Posterior) -> None:
        self._posterior = posterior

    def __len__(self) -> int:
        return len(self._posterior)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[k] for k in range(len(self))[index]]
        return self._posterior[index].message
