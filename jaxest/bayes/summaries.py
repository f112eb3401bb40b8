"""What is known of each dataset's posterior, and the summaries that follow from it."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._runtime.batch import Batch
from jaxest._runtime.fingerprint import Fingerprint
from jaxest.bayes.answer import STATUS_OF, Answer, slices
from jaxest.bayes.atoms import Atoms
from jaxest.bayes.losses import Quantiles, minimisers, quantiles_of, shortest
from jaxest.bayes.target import apply, traced_function
from jaxest.core.errors import check_level
from jaxest.core.hooks import unchanged
from jaxest.core.problem import Problem
from jaxest.estimate.fit import Fit
from jaxest.estimate.pipeline import Run
from jaxest.estimate.solution import Settings, Solution, Status
from jaxest.estimate.starts import begin

_LOSSES = {
    "mean": ("mean", "squared", "squared_error", "quadratic", "l2"),
    "median": ("median", "absolute", "absolute_error", "l1"),
    "mode": ("mode", "map", "zero_one", "0_1"),
    "quantile": ("quantile", "pinball"),
}


class Ledger(NamedTuple):
    """A row for each dataset. `answer` and `row` say where its posterior is; -1 if nowhere."""

    member: np.ndarray
    answer: np.ndarray
    row: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    log_evidence: np.ndarray
    finding: np.ndarray
    culprit: np.ndarray
    conflict: np.ndarray
    origin: np.ndarray


def kind_of(loss: Any, q: float | None) -> tuple[str, float | None]:
    """The standard name of a loss, and the probability of a quantile."""
    if isinstance(loss, numbers.Real):
        loss, q = "quantile", float(loss)
    elif isinstance(loss, tuple) and len(loss) == 2:
        loss, q = loss
    word = str(loss).lower().replace("-", "_").replace(" ", "_")
    kind = "own" if callable(loss) else next((k for k, v in _LOSSES.items() if word in v), None)
    if kind is None:
        raise ValueError(
            "loss must be 'mean', 'median', 'mode', 'quantile' or a function "
            f"loss(value, estimate), not {loss!r}."
        )
    if (kind == "quantile") != (q is not None):
        raise ValueError("A quantile, and no other loss, takes a probability: q=0.9.")
    return ("quantile", 0.5) if kind == "median" else (kind, q)


def _restart(problem: Problem, values: Any, settings: Settings) -> Solution:
    solution = begin(problem, jnp.zeros((), int), settings)
    free = problem.layout.evaluable(values)
    return solution._replace(origin=free, free=free)


@dataclasses.dataclass(frozen=True, eq=False)
class Marginals:
    """The posteriors of the model's elements, or of those of `fn(model)`.

    Every result has the shape (datasets, any, elements), and is NaN where there is no posterior.
    """

    problems: Batch[Problem]
    answers: tuple[Answer, ...]
    ledger: Ledger
    key: np.ndarray
    fn: Callable[[Any], Any] | None = None
    fingerprint: Fingerprint | None = None

    def of(self, fn: Callable[[Any], Any]) -> Marginals:
        """The posteriors of `fn(model)`, for the function as it stands now."""
        traced = traced_function(self.problems.member(0).groups[0], fn)
        found = dataclasses.replace(self, fn=fn, fingerprint=traced.fingerprint())
        found.__dict__["traced"] = traced
        return found

    @functools.cached_property
    def traced(self) -> Any:
        """`fn`, traced again after a pickle."""
        if self.fn is None:
            return None
        again = self.of(self.fn)
        if self.fingerprint is not None:
            unchanged(self.fingerprint, again.traced.fingerprint, "the function")
        return again.traced

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "traced"}

    @functools.cached_property
    def form(self) -> Any:
        """The shapes of what `fn` returns."""
        return self.traced.shapes

    @property
    def size(self) -> int:
        if self.fn is None:
            return self.ledger.mean.shape[1]
        return sum(leaf.size for leaf in jax.tree.leaves(self.form))

    def each(self, width: int, summary: Callable[[Answer, np.ndarray], Any]) -> np.ndarray:
        """`summary(answer, rows)` for all the datasets."""
        found = np.full((len(self.ledger.row), width, self.size), np.nan)
        with np.errstate(all="ignore"):
            for number, answer in enumerate(self.answers):
                if len(own := np.flatnonzero(self.ledger.answer == number)):
                    found[own] = summary(answer, self.ledger.row[own])
        return found

    def from_atoms(self, summary: Callable[[Atoms], Any], answer: Answer, rows: np.ndarray) -> Any:
        return self._in_pieces(
            lambda some: summary(answer.atoms_of(some, self.traced)), answer, rows
        )

    def _in_pieces(self, summary: Callable[[Any], Any], answer: Answer, rows: np.ndarray) -> Any:
        pieces = slices(rows, answer.atom_count() * max(self.size, 2))
        return np.concatenate([summary(some) for some in pieces])

    def _from_quantiles(self, width: int, read: Callable[[Quantiles, int, float], Any]) -> Any:
        """`read(quantiles, datasets, blur)`, in closed form for the elements that have one."""

        def summary(answer: Answer, rows: np.ndarray) -> np.ndarray:
            found = np.full((len(rows), width, self.size), np.nan)
            if self.fn is None and answer.exact_quantiles(rows[:1], found[:1]) is not None:
                found = read(lambda p: answer.exact_quantiles(rows, p), len(rows), 0.02)  # type: ignore[arg-type, return-value]
            if np.isnan(found).any():
                blur = 0.3 if answer.method == "quadrature" else 1.0
                rough = lambda atoms: read(quantiles_of(atoms), len(atoms.weights), blur)
                found = np.where(np.isnan(found), self.from_atoms(rough, answer, rows), found)
            return found

        return self.each(width, summary)

    def quantiles(self, probabilities: Any) -> np.ndarray:
        p = np.ravel(probabilities).astype(float)[:, None]
        if not ((p >= 0) & (p <= 1)).all():
            raise ValueError(f"A quantile needs a probability from 0 to 1, not {probabilities}.")
        read = lambda quantiles, count, _: quantiles(np.broadcast_to(p, (count, len(p), self.size)))
        if (key := tuple(p.ravel().tolist())) not in self._quantiles:
            self._quantiles[key] = self._from_quantiles(len(p), read)
        return self._quantiles[key].copy()

    @functools.cached_property
    def _quantiles(self) -> dict[tuple[float, ...], np.ndarray]:
        """Those found so far. A saved posterior keeps them, as new ones may take the model."""
        return {}

    def interval(self, level: float, kind: str) -> np.ndarray:
        check_level(level)
        word = kind.lower().replace("_", "-")
        if word in ("equal-tailed", "equal-tail", "equal", "central", "eti"):
            return self.quantiles([(1 - level) / 2, (1 + level) / 2])
        if word not in ("hpd", "hdi"):
            raise ValueError(f"kind must be 'equal-tailed' or 'hpd', and is {kind!r}.")
        read = lambda quantiles, count, blur: shortest(quantiles, (count, self.size), level, blur)
        return self._from_quantiles(2, read)

    @functools.cached_property
    def moments(self) -> np.ndarray:
        """The means and the standard deviations."""
        if self.fn is None:
            return np.stack([self.ledger.mean, self.ledger.sd], 1)
        of_fn = lambda answer: functools.partial(answer.moments_of, fn=self.traced)
        return self.each(2, lambda answer, rows: self._in_pieces(of_fn(answer), answer, rows))

    def mode(self) -> tuple[np.ndarray, np.ndarray]:
        """The joint mode on the natural scale, and whether each dataset has one."""
        members, settings = self.ledger.member, Settings(key=self.key)

        def likeliest(answer: Answer, rows: np.ndarray) -> np.ndarray:
            top = lambda a: np.take_along_axis(a.values, a.weights.argmax(1)[:, None, None], 1)
            plain = dataclasses.replace(self, fn=None)
            known = answer.typical(rows)
            return plain.from_atoms(top, answer, rows) if known is None else known[:, None]

        starts = dataclasses.replace(self, fn=None).each(1, likeliest)[:, 0]
        run = Run(self.problems, members, settings)
        fit = Fit(self.problems, run.solve(run.map(_restart, starts, settings), relabelled=False))
        exists = np.isin(fit.status, (Status.MAXIMUM, Status.BOUNDARY))
        usable = STATUS_OF[self.ledger.finding] > Status.NO_FINITE_MAXIMUM
        values = np.where(usable[:, None], fit.flat_params, np.nan)[:, None]
        found = values if self.fn is None else apply(self.problems, members, values, self.traced)
        return found, exists | ~usable

    def estimate(self, kind: str, q: float | None, loss: Any) -> np.ndarray:
        if kind == "mean":
            return self.moments[:, :1]
        if kind == "quantile":
            return self.quantiles([q])
        return self.each(
            1, functools.partial(self.from_atoms, lambda a: minimisers(a, loss)[:, None])
        )
