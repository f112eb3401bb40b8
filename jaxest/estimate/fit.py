"""The result of a fit: plain data, and views of it."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxest._runtime.batch import PASSES, Batch, put, take
from jaxest._runtime.kernels import call_current
from jaxest._runtime.tracing import is_tracer, namespace, tracing
from jaxest.core.effects.problem import Mixed
from jaxest.core.errors import listing
from jaxest.core.hooks import changed
from jaxest.core.labels import Labels, require_labels
from jaxest.core.layout import Layout
from jaxest.core.links import against_zero, wald_interval
from jaxest.core.problem import Problem
from jaxest.core.tables import Page, Result, tidy
from jaxest.estimate.checks import Checks, checks_at, refuse_dense
from jaxest.estimate.criteria import Criteria, flat_directions, weight_unit
from jaxest.estimate.effects.accuracy import IntegrationError, integration_error, remark
from jaxest.estimate.optima import Optima
from jaxest.estimate.optimiser import factorise
from jaxest.estimate.pipeline import Run
from jaxest.estimate.restarts import Restarts
from jaxest.estimate.sandwich import WITHHELD, Sandwich
from jaxest.estimate.solution import (
    STATUS_OF,
    Mark,
    Reason,
    Settings,
    Solution,
    Status,
    among,
    default_tolerance,
    is_estimate,
    restarted,
)
from jaxest.estimate.source import GroupedSource, Source
from jaxest.estimate.summary import page
from jaxest.estimate.verdict.messages import describe
from jaxest.optimize import thresholds as th


def _objective_at(problem: Problem, values: Any) -> Any:
    return problem.objective(problem.layout.unravel(values))


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Result):
    """The result of `jx.mle` or `jx.em`: estimates, their standard errors and the verdict.

    In a batch, every attribute has a leading axis of datasets, and `fits[i]` is one fit.
    `summary()` and `to_frame()` give the table of estimates.
    """

    problems: Batch[Problem]
    solution: Solution
    attempts: Solution | None = None
    history: Any = None
    method: str = _static("maximum likelihood")
    errors: str = _static("the observed information")
    source: Source | GroupedSource | None = _static(None)
    sandwich: Sandwich | None = None
    optima: Optima | None = None
    adjust: bool | str = _static(False)  # the correction that `jx.robust` made

    @property
    def layout(self) -> Layout:
        return self.problems.groups[0].layout

    @property
    def labels(self) -> Labels | None:  # type: ignore[override]
        return self.problems.labels

    @property
    def batched(self) -> bool:
        """Whether this is a batch of fits."""
        return self.solution.reason.ndim > 0

    @property
    def model(self) -> Any:
        """The fitted model. On a boundary it stops just short, so that it can be evaluated."""
        size = len(self) if self.batched else None
        constant = lambda k: lambda problem: problem.constants[k]
        constants = [
            self.problems.collect(constant(k), rank, size)
            for k, rank in enumerate(self.layout.constant_ranks)
        ]
        model = self.layout.build(self.layout.unravel(self.solution.values), constants)
        # JAX arrays, unlike NumPy's, can be indexed by a traced row.
        return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, model)

    @property
    def flat_params(self) -> Any:
        """Every element of every parameter, in the order of `layout.names`."""
        xp, (lower, upper) = namespace(), self.layout.bounds
        marks, values = self.solution.marks, self.solution.values
        limit = among(self.solution.reason[..., None], Reason.LIMIT)
        values = xp.where(
            among(marks, Mark.AT_UPPER) | limit & among(marks, Mark.RISES), upper, values
        )
        values = xp.where(
            among(marks, Mark.AT_LOWER) | limit & among(marks, Mark.FALLS), lower, values
        )
        return xp.where(among(self.solution.reason[..., None], Reason.BAD_DATA), np.nan, values)

    @functools.cached_property
    def _dense(self) -> Solution:
        refuse_dense(self.layout.free_size)
        return self.map(factorise)

    @property
    def dense(self) -> Solution:
        """The solution with its covariance, which a large fit forms on first use."""
        return self._dense if self.solution.factor is None else self.solution

    def map(self, kernel: Any, shared: Any = None, each: Any = None, passes: int = 0) -> Any:
        """Run a JAX function on each dataset's problem. The inference verbs are built on it.

        Args:
            kernel: Called as `kernel(problem, solution, shared)`.
            shared: A pytree that is the same for every dataset.
            each: A pytree to pass in place of the solution, with a batch's leading axis.
            passes: How many passes over the data the kernel makes, if more than a fit does.

        Returns:
            What `kernel` does, after a batch's axis.
        """
        each = self.solution if each is None else each
        members = np.arange(len(self) if self.batched else 1)
        with self.problems.compiling_for(len(members), max(passes, PASSES)):
            if self.batched:
                return self.problems.map(kernel, members, each, shared, None)
            stacked = jax.tree.map(lambda x: namespace().asarray(x)[None], each)
            return take(self.problems.map(kernel, members, stacked, shared), 0)

    def require_unchanged(self) -> None:
        """Refuse to go on if the code of the model or the prior is not what made this fit.

        Raises:
            ModelError: If it has changed.
        """
        problem = self.problems.groups[0]
        found = problem.checked_fingerprints()
        # A callback's code, or a trace by other software, can be told only by what it computes.
        blind = any(known.opaque or known.digest is None for known in found)
        if tracing() or not (blind or problem.form.recipe is None):
            return
        for k in np.flatnonzero(self.solution.reason == Reason.PEAK)[:1]:
            fit = self[int(k)] if self.batched else self
            now = call_current(_objective_at, fit.problems.groups[0], fit.solution.values)
            if not np.isclose(
                now, fit.solution.objective, default_tolerance(), default_tolerance()
            ):
                raise changed(self.layout.title)

    @property
    def _has_error(self) -> Any:
        regular, sandwich = among(self.solution.marks, Mark.REGULAR), self.sandwich
        return regular if sandwich is None else regular & ~sandwich.withholds(sandwich.factor)

    @property
    def flat_se(self) -> Any:
        xp, held = namespace(), self.layout.fixed
        with np.errstate(all="ignore"):
            se = xp.sqrt(xp.where(held, 1, (self.dense.factor**2).sum(-1)))
        return xp.where(held, 0, xp.where(self._has_error, se, np.nan))

    @property
    def params(self) -> dict[str, Any]:
        """The estimates by name. One on a boundary is exactly at its limit."""
        return self.layout.unravel(self.flat_params)

    @property
    def se(self) -> dict[str, Any]:
        """Standard errors by name: NaN where none is valid, and zero for a fixed parameter."""
        return self.layout.unravel(self.flat_se)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the free elements, which label the axes of `cov` and `checks`."""
        return self.layout.free_names

    @property
    def cov(self) -> Any:
        """The covariance of the estimates: (p, p) for the p free elements in `names`."""
        xp, free = namespace(), self.layout.independent
        valid = self._has_error[..., free, None]
        factor = xp.where(valid, self.dense.factor[..., free, :], np.nan)
        return factor @ xp.swapaxes(factor, -1, -2)

    @property
    def loglik(self) -> Any:
        """The log-likelihood at the estimate, without any prior."""
        return self.solution.loglik

    @property
    def nobs(self) -> Any:
        """The number of rows, or the sum of their weights."""
        nobs = self.solution.nobs
        return nobs if is_tracer(nobs) or (nobs % 1).any() else nobs.astype(int)

    @property
    def degrees_of_freedom(self) -> Any:
        """The number of free parameters, less the directions in which the likelihood is flat.

        A model with components counts them all, so that one too many never comes free.
        """
        flat, size = among(self.solution.marks, Mark.FLAT), self.layout.free_size
        if self.problems.groups[0].form.has_labels or not (is_tracer(flat) or flat.any()):
            return np.full(flat.shape[:-1], size)[()]
        factor = self.dense.factor if self.sandwich is None else self.sandwich.factor
        return size - flat_directions(factor, flat)

    @property
    def has_sampling_weights(self) -> bool:
        """Whether `jx.robust` was told that the weights are inverse sampling probabilities."""
        return "sampling weights" in self.errors

    def weight_unit(self, sampling_weights: bool = False) -> Any:
        """The weight that counts as one observation: 1, unless they are `sampling_weights`.

        Fractional weights always are, and so are those that `jx.robust` has marked.
        """
        marked = sampling_weights or self.has_sampling_weights
        size = len(self) if self.batched else None
        return self.problems.collect(lambda problem: weight_unit(problem, marked), 0, size)

    @property
    def _criteria(self) -> Criteria:
        unit = self.weight_unit()
        return Criteria(self.loglik / unit, self.solution.nobs / unit, self.degrees_of_freedom)

    @property
    def aic(self) -> Any:
        """Akaike's information criterion, for `degrees_of_freedom` parameters."""
        return self._criteria.aic

    @property
    def bic(self) -> Any:
        """The Bayesian information criterion, for `degrees_of_freedom` parameters."""
        return self._criteria.bic

    @property
    def iterations(self) -> Any:
        """The number of steps that the optimiser took."""
        return self.solution.iterations

    @property
    def status(self) -> Any:
        """A `Status`, or an integer array of them in a batch or under a trace."""
        status = namespace().asarray(STATUS_OF)[self.solution.reason]
        return status if self.batched or is_tracer(status) else Status(int(status))

    @property
    def converged(self) -> Any:
        """Whether the status is `MAXIMUM` or `BOUNDARY`."""
        converged = among(self.solution.reason, Reason.PEAK, Reason.LIMIT)
        return converged if self.batched or is_tracer(converged) else bool(converged)

    @property
    def message(self) -> Any:
        """The verdict in words. In a batch, a sequence of them, each rendered on demand."""
        if self.batched:
            return _Messages(self)
        return self._message

    @functools.cached_property
    def _message(self) -> str:
        problem = self.problems.groups[0]
        text = describe(problem, jax.tree.map(np.asarray, self.solution))
        if isinstance(problem, Mixed) and is_estimate(self.solution.reason):
            text += remark(problem, self.integration_error, self.layout)
        return text

    @functools.cached_property
    def integration_error(self) -> IntegrationError:
        """What an exact integral over the random effects would add to `loglik`, and to each
        element of the estimate in its standard errors (`shift`). It is itself an estimate."""
        problem = self.problems.groups[0]
        if isinstance(problem, Mixed) and not problem.is_exact:
            return integration_error(self.dense, self.layout, self.map)
        return IntegrationError(np.zeros_like(self.loglik), np.zeros_like(self.solution.values))

    @functools.cached_property
    def _messages(self) -> dict[int, str]:
        """Those of a batch's members that were put into words while their code was at hand."""
        return {}

    @property
    def checks(self) -> Checks:
        """The gradient and Hessian at the estimate, in the model's own parameters."""
        checks = checks_at(self.problems, self.solution.values)[0]
        return dataclasses.replace(checks, is_maximum=self.solution.reason == Reason.PEAK)

    @property
    def trace(self) -> Any:
        """The objective at the start and after each step of EM; padded with NaN in a batch."""
        if self.history is None:
            raise AttributeError("Only jx.em keeps a trace, and for a batch only with trace=True.")
        if tracing() or self.batched:
            return self.history
        return self.history[: max(int(np.isfinite(self.history).sum()), 1)]

    @property
    def restarts(self) -> Restarts:
        """Where each start ended."""
        attempts: Any = self.attempts
        if attempts is None and self.optima is not None:
            attempts = self.optima.with_own(self.solution)
            if not (self.batched or tracing()):
                found = take(attempts._replace(starts=None), attempts.reached > 0)
                attempts = found._replace(starts=attempts.starts)
        elif attempts is None:
            axis = self.solution.reason.ndim
            attempts = jax.tree.map(lambda x: namespace().expand_dims(x, axis), self.solution)
        return Restarts(attempts, self.solution.objective, self.layout, self.labels)

    @property
    def restart_option(self) -> int | None:
        """The `restarts=` that repeats this fit's procedure."""
        if self.attempts is not None:
            return self.attempts.reason.shape[-1]
        return 1 if self.optima is None else None

    @property
    def has_rivals(self) -> bool:
        """Whether the search found a second maximum, in any dataset, that a refit might prefer."""
        if self.optima is None:
            return False
        gap = abs(self.optima.objective - self.solution.objective[..., None])
        maxima = among(self.optima.reason, Reason.PEAK, Reason.LIMIT) & (self.optima.reached > 0)
        return bool((maxima & (gap > th.SAME_OPTIMUM) & (gap < th.CONTENDING)).any())

    @property
    def improvable(self) -> Any:
        """Whether a higher maximum was found than the one that your own start led to."""
        if self.optima is None or not self.optima.reached.any():
            return np.zeros(self.solution.reason.shape, bool)[()]
        return self.optima.above(self.solution) >= 0

    @property
    def better(self) -> Fit | None:
        """The fit at that higher maximum, or None. In a batch, the other fits stay as they are."""
        if self.optima is None or not self.improvable.any():
            return None
        self.require_unchanged()
        place = self.optima.above(self.solution)[..., None, None]
        free = np.take_along_axis(self.optima.free, place, -2)[..., 0, :]
        return dataclasses.replace(self.climbed_from(free, self.improvable), optima=self.optima)

    def climbed_from(self, free: Any, chosen: Any) -> Fit:
        """The fit with the `chosen` datasets maximised again, from the coordinates `free`."""
        stacked = (self.solution, free) if self.batched else take((self.solution, free), None)
        (solution, free), datasets = stacked, np.flatnonzero(chosen)
        run = Run(self.problems, datasets, Settings())
        found = run.solve(restarted(take(solution, datasets), free[datasets]))
        solution = solution._replace(basis=None, factor=None) if found.basis is None else solution
        solution = put(solution, datasets, found)
        problems, solution = run.conclude(found)[0], solution if self.batched else take(solution, 0)
        return Fit(problems, solution, method=self.method, source=self.source)

    def conf_int(self, *, level: float = 0.95) -> dict[str, Any]:
        """Wald intervals by name, formed on the scale on which each element is unbounded.

        Args:
            level: The probability that an interval covers the true value.

        Returns:
            For each parameter, an array of its shape with a last axis of the two limits.

        Raises:
            ValueError: If `level` is not between 0 and 1.
        """
        return self.layout.unravel_pairs(self.flat_conf_int(level))

    def flat_conf_int(self, level: float) -> Any:
        """`conf_int` at this `level` as one array: (elements, 2), after a batch's axis."""
        return wald_interval(self.flat_params, self.flat_se, level, *self.layout.bounds, self._df)

    @property
    def _df(self) -> Any:
        """Those of each element's t limits; None for normal limits."""
        return self.sandwich and self.sandwich.degrees_of_freedom(self.sandwich.factor)

    def __len__(self) -> int:
        if not self.batched:
            raise TypeError("This is a single fit. Only a batch has a length and members.")
        return len(self.solution.reason)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Fit:
        index = range(len(self))[int(index)]
        parts = self.solution, self.attempts, self.history, self.optima
        solution, attempts, history, optima = take(parts, index)
        source = self.source and self.source.of(index, self.labels is not None)
        problems = self.problems.member(index)
        member = Fit(problems, solution, attempts, history, self.method, self.errors, source)
        sandwich = take(self.sandwich, index)
        member = dataclasses.replace(member, sandwich=sandwich, optima=optima, adjust=self.adjust)
        if "integration_error" in vars(self):
            vars(member)["integration_error"] = take(self.integration_error, index)
        if index in self._messages:
            member.__dict__["_message"] = self._messages[index]
        return member

    def group(self, label: Any) -> Fit:
        """The fit of the group with this `label`: a tuple, if `by` named several columns."""
        return self[require_labels(self.labels).index(label)]

    def __iter__(self) -> Iterator[Fit]:
        return (self[index] for index in range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        if is_tracer(self.solution.reason):
            return f"Fit({self.layout.title}, traced)"
        return self.summary()

    def withheld_errors(self) -> list[str]:
        """A sentence on the parameters whose robust errors are NaN, if there are any."""
        lost = among(self.solution.marks, Mark.REGULAR) & ~self._has_error
        names = [self.layout.names[k] for k in np.flatnonzero(np.atleast_2d(lost).any(0))]
        where = " in some datasets" * self.batched
        return [f"No error is given for {listing(names, 8)}{where}: {WITHHELD}"] if names else []

    def status_counts(self) -> dict[str, int]:
        """How many fits have each status."""
        counts = np.bincount(np.ravel(self.status), minlength=len(Status))
        return {status.name: int(counts[status]) for status in reversed(Status) if counts[status]}

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        limits = self.flat_conf_int(0.95)
        z, p = against_zero(self.flat_params, self.flat_se, *self.layout.bounds, self._df)
        table = tidy(
            self.layout.names,
            estimate=self.flat_params,
            se=self.flat_se,
            z=z,
            p=p,
            lower=limits[..., 0],
            upper=limits[..., 1],
        )
        if self.batched:
            words = np.array([status.name for status in Status], object)[np.asarray(self.status)]
            table["status"] = np.repeat(words, self.layout.size)
        return table

    def _page(self) -> Page:
        return page(self)


class _Messages(Sequence[str]):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    def __len__(self) -> int:
        return len(self._fit)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[k] for k in range(len(self))[index]]
        return self._fit[index].message

    def __repr__(self) -> str:
        return f"<{len(self):,} messages; index one to read it>"
