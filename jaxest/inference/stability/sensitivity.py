"""Whether a small change in the data would change the conclusion."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest._runtime.batch import take
from jaxest.core.errors import DataError, ModelError, listing, rows_named
from jaxest.core.problem import Problem
from jaxest.core.tables import FitResult, Page, tidy
from jaxest.estimate.fit import Fit
from jaxest.estimate.optimiser import factorise
from jaxest.estimate.solution import Reason, Solution, Status
from jaxest.inference.guards import caution_if_robust, require_fit, require_rows
from jaxest.inference.quantity import by_likelihood
from jaxest.inference.refits import members, refit, stacked, unstacked, varied
from jaxest.inference.rows import host_weights, row_count, row_scores
from jaxest.inference.stability.influence import Nudge, nudged, pulls, reweighted

MOST_ERROR_RATIO = 1.5
MOST_SHIFT = 2.0  # in standard errors
_MOST_AIMS = 16
_LISTED_ROWS = 5
_NO_ROWS = "Its data_sensitivity and its verdict need none."


class Refits(NamedTuple):
    """The fits to nudged data, with axes (refits, elements); NaN where there is none."""

    estimates: np.ndarray
    se: np.ndarray
    status: np.ndarray


def stability(fit: Fit, *, size: float = 0.25) -> Stability:
    """Refit after the small changes in the data that move each parameter most.

    A fit is stable if it is a regular maximum and every refit is one too, with no standard error
    changed by a factor of more than 1.5 and no estimate moved by more than two standard errors.

    Args:
        fit: A fit, single or batched.
        size: The length of each change, over all the rows together: in units of a column's spread
            for the values, and of observations for the weights.

    Returns:
        A verdict, the refits behind it, and the estimate's derivatives in the data.

    Raises:
        DataError: If a single fit is unfinished, or every parameter is fixed.
        ModelError: If the model has no rows to reweight and no derivative in its data.
    """
    require_fit(fit, "stability")
    if not 0 < size < np.inf:
        raise ValueError(f"size must be a positive number, and is {size}.")
    if not fit.batched and fit.status in (Status.NOT_FINITE, Status.NOT_CONVERGED):
        raise DataError(
            f"jx.stability needs a finished fit, and this one is {fit.status.name}. {fit.message}"
        )
    if not fit.layout.free_size:
        raise DataError("Every parameter is fixed, so there is no estimate to move.")
    caution_if_robust(fit, "stability")
    fit = by_likelihood(fit)
    solution, problem = stacked(fit, fit.solution), fit.problems.member(0).groups[0]
    smooth = _is_smooth(problem, solution.free[0])
    kinds = np.eye(2)[[smooth, problem.form.rowwise]]
    if not len(kinds):
        raise ModelError(
            f"{fit.layout.title} has neither rows to reweight nor a likelihood that can be "
            "differentiated in its data. jx.bootstrap with parametric=True shows how it varies."
        )
    amounts = size * np.concatenate([kinds, -kinds])
    count = min(fit.layout.free_size, _MOST_AIMS) * len(amounts)
    estimates, se = np.full((2, len(solution.free), count, fit.layout.size), np.nan)
    status = np.repeat(stacked(fit, fit.status)[:, None], count, 1)
    if len(regular := np.flatnonzero(solution.reason == Reason.PEAK)):
        directions = _directions(fit, take(solution, regular)).repeat(len(amounts), 1)
        origins = regular.repeat(count)
        lengths = np.tile(amounts, (len(origins) // len(amounts), 1)).T
        own = Nudge(solution.free[origins], directions.reshape(len(origins), -1), *lengths)
        batch = varied(fit, origins, nudged if smooth else reweighted, own)
        found = refit(fit, batch)
        if found.factor is None:
            found = batch.map(factorise, np.arange(len(origins)), found)
        refits = Fit(fit.problems, found)
        estimates[regular] = refits.flat_params.reshape(len(regular), count, -1)
        se[regular] = refits.flat_se.reshape(len(regular), count, -1)
        status[regular] = refits.status.reshape(len(regular), count)
    return Stability(fit, size, unstacked(fit, Refits(estimates, se, status)))


def _is_smooth(problem: Problem, free: np.ndarray) -> bool:
    """Whether the score has a derivative in some of the data."""
    try:
        jax.eval_shape(pulls, problem, (free, free))
    except NotImplementedError, ValueError:  # as where a count is the shape of a betainc
        return False
    return any(column.dtype.kind == "f" for column in problem.columns)


def _directions(fit: Fit, solution: Solution) -> np.ndarray:
    """The covariance of the free coordinates with each parameter to aim at."""
    factor = solution.factor[:, fit.layout.independent]
    if factor.shape[1] > _MOST_AIMS:  # the least precise for their size are the likeliest to move
        values = solution.values[:, fit.layout.independent]
        order = np.argsort(np.abs(values) / np.linalg.norm(factor, axis=-1), -1)
        factor = np.take_along_axis(factor, order[:, :_MOST_AIMS, None], 1)
    return factor @ solution.basis.swapaxes(1, 2)


def _leading_rows(problem: Problem, solution: Solution, _: None) -> Array:
    distance = jnp.sum(row_scores(problem, solution) ** 2, 1)
    distance = jnp.where(problem.row_weights() > 0, distance, -1)
    top, rows = lax.top_k(jnp.append(distance, -jnp.ones(_LISTED_ROWS)), _LISTED_ROWS)
    return jnp.where(top >= 0, rows, -1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stability(FitResult):
    """The result of `jx.stability`: a verdict, the refits behind it, and measures of influence.

    In a batch, whatever has an entry for each row is a list with an item for each dataset.
    """

    fit: Fit
    size: float
    refits: Refits

    @functools.cached_property
    @np.errstate(all="ignore")
    def _extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each element, the largest shift in errors, and the largest ratio of errors."""
        se, held = self.fit.flat_se[..., None, :], self.fit.layout.fixed
        shift = np.abs(self.refits.estimates - self.fit.flat_params[..., None, :]) / se
        ratio = np.maximum(self.refits.se / se, se / self.refits.se)
        still = held | (se[..., 0, :] == 0)
        return np.where(still, 0, np.fmax.reduce(shift, -2)), np.where(
            still, 1, np.fmax.reduce(ratio, -2)
        )

    @property
    def shift(self) -> dict[str, Any]:
        """The furthest that each estimate moved, in its standard errors."""
        return self.fit.layout.unravel(self._extremes[0])

    @property
    def error_ratio(self) -> dict[str, Any]:
        """The largest factor by which each standard error grew or shrank."""
        return self.fit.layout.unravel(self._extremes[1])

    @property
    def _shaky(self) -> np.ndarray:
        return (self._extremes[0] > MOST_SHIFT) | (self._extremes[1] > MOST_ERROR_RATIO)

    @property
    def stable(self) -> Any:
        """Whether every refit is a regular maximum with nearly the same estimates and errors."""
        stable = (self.refits.status == Status.MAXIMUM).all(-1) & ~self._shaky.any(-1)
        return stable if self.fit.batched else bool(stable)

    @functools.cached_property
    def influential_rows(self) -> np.ndarray:
        """The five rows with the largest Cook's distance, largest first; -1 pads a batch's."""
        self._require_derivatives("Influence", rows=True)
        rows = self.fit.map(_leading_rows)
        regular = (self.fit.solution.reason == Reason.PEAK)[..., None]
        return np.where(regular, rows, -1) if self.fit.batched else rows[rows >= 0]

    @property
    def cooks_distance(self) -> Any:
        """How far one observation of each row moves the estimates: squared errors per parameter."""
        return self._each("Influence", True, lambda fit: (_live_scores(fit) ** 2).mean(1))

    @property
    def influence(self) -> Any:
        """The derivative of each estimate in each row's weight, by name, with rows first.

        Leaving a row out changes the estimate by about minus this.
        """
        slopes = lambda fit: fit.layout.unravel(_live_scores(fit) @ fit.solution.factor.T)
        return self._each("Influence", True, slopes)

    @property
    def data_sensitivity(self) -> Any:
        """The derivative of each estimate in each value of the data, by name.

        Each is laid out like the data, with the parameter's own axes last.
        """
        return self._each("Sensitivity", False, _data_sensitivity)

    def _each(self, feature: str, rows: bool, compute: Any) -> Any:
        self._require_derivatives(feature, rows)
        found = [compute(f) if f.status == Status.MAXIMUM else None for f in members(self.fit)]
        return found if self.fit.batched else found[0]

    def _require_derivatives(self, feature: str, rows: bool) -> None:
        if rows:
            require_rows(self.fit, feature, _NO_ROWS)
        if not self.fit.batched and self.fit.status != Status.MAXIMUM:
            raise DataError(
                f"{feature} is a derivative of a regular maximum, and this fit is "
                f"{self.fit.status.name}. {self.fit.message}"
            )

    @property
    def message(self) -> str:
        """The verdict in words."""
        fit, (shift, ratio) = self.fit, self._extremes
        if fit.batched:
            return f"{self.stable.sum():,} of {len(fit):,} fits are stable."
        if fit.status != Status.MAXIMUM:
            return f"Unstable. The fit is {fit.status.name}, not a regular maximum. {fit.message}"
        if self.stable:
            return (
                f"Stable. Small changes in the data move estimates by at most {shift.max():.2g} "
                f"standard errors, and change errors by at most {ratio.max() - 1:.0%}."
            )
        reasons = []
        if self._shaky.any():
            k = int(
                np.argmax(np.maximum(shift / MOST_SHIFT, ratio / MOST_ERROR_RATIO) * self._shaky)
            )
            ends = self.refits.estimates[:, k]
            reasons.append(
                f"move {fit.layout.names[k]} from {fit.flat_params[k]:.6g} to between "
                f"{np.nanmin(ends):.4g} and {np.nanmax(ends):.4g}, and change its error by a "
                f"factor of {ratio[k]:.3g}"
            )
        if others := [Status(s).name for s in set(self.refits.status) - {Status.MAXIMUM}]:
            reasons.append(f"make the fit {listing(others)}")
        return (
            f"Unstable. Small changes in the data {'; they also '.join(reasons)}. "
            "Report profile intervals, not standard errors."
        )

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        estimates, (shift, ratio) = self.refits.estimates, self._extremes
        return tidy(
            self.fit.layout.names,
            estimate=self.fit.flat_params,
            se=self.fit.flat_se,
            least=np.fmin.reduce(estimates, -2),
            greatest=np.fmax.reduce(estimates, -2),
            shift=shift,
            error_ratio=ratio,
            stable=np.asarray(self.stable)[..., None],
        )

    def _page(self) -> Page:
        table = {
            name: x for name, x in self._columns().items() if name != "stable" or self.fit.batched
        }
        notes, fit = [self.message], self.fit
        if not fit.batched and fit.status == Status.MAXIMUM and fit.problems.groups[0].form.rowwise:
            notes.append(f"The most influential: {rows_named(self.influential_rows.tolist())}.")
        return Page(f"Stability of {fit.layout.title}", table, notes)


def _live_scores(fit: Fit) -> np.ndarray:
    problem = fit.problems.groups[0]
    return (fit.map(row_scores) * (host_weights(problem) > 0)[:, None])[: row_count(problem)]


def _data_sensitivity(fit: Fit) -> dict[str, Any]:
    solution, layout, problem = fit.solution, fit.layout, fit.problems.groups[0]
    form, directions = problem.form, solution.factor @ solution.basis.T
    each = np.tile(solution.free, (layout.size, 1)), directions
    columns = [
        np.moveaxis(x, 0, -1) for x in fit.problems.map(pulls, np.zeros(layout.size, int), each)
    ]
    if form.rowwise:
        columns = [(x.T * host_weights(problem)).T[: row_count(problem)] for x in columns]
    by_name = dict(zip(form.used, map(layout.unravel, columns), strict=True))
    leaves = lambda name: [
        by_name[k][name] if k in by_name else None for k in range(len(form.leaves))
    ]
    return {name: jax.tree.unflatten(form.structure, leaves(name)) for name in layout.slots}
