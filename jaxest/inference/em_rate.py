"""How fast EM converges, and how much information is missing, from the Jacobian of its map."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.errors import DataError, ModelError
from jaxest.core.labels import Labels, labels_field
from jaxest.core.layout import Layout
from jaxest.core.problem import Problem
from jaxest.core.tables import Page, Result, tidy
from jaxest.estimate.em.step import em_step, maximises_numerically, require_steps, surrogate
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Reason, Solution
from jaxest.inference.guards import is_robust, require_fit
from jaxest.optimize.derivatives import slopes_along
from jaxest.optimize.linalg import cholesky_pair, norm

_STILL = 1e-2  # in standard errors; a longer step means that the estimate is no fixed point


def em_rate(fit: Fit) -> EMRate:
    """The rate of convergence of plain EM at the estimate, and the missing information.

    Args:
        fit: A regular maximum, from `jx.em` or `jx.mle`, of a model that `jx.em` accepts. In a
            batch, the other members get NaN.

    Returns:
        The rate, and matrices of shape (p, p) for p free elements, after a batch's axis.

    Raises:
        DataError: If the fit has robust errors, or a single fit is not a regular maximum.
        ModelError: If the model has no EM steps, or they move the estimate.
    """
    require_fit(fit, "em_rate")
    require_steps(fit.model)
    if is_robust(fit):
        raise DataError("jx.em_rate needs the fit as it was before jx.robust.")
    regular = np.asarray(fit.solution.reason == Reason.PEAK)
    if not (fit.batched or regular):
        raise DataError(
            f"jx.em_rate needs a regular maximum, and this fit is {fit.status.name}. {fit.message}"
        )
    jacobian, step = fit.map(_linearise, each=fit.dense)
    if not (fit.batched or step < _STILL):
        raise ModelError(
            f"An EM step moves this estimate by {step:.3g} standard errors, so it has no rate. "
            "A written m_step knows nothing of fixed or prior; if there is neither, run jx.audit."
        )
    valid = (regular & (step < _STILL) & np.isfinite(jacobian).all((-1, -2)))[..., None, None]
    return EMRate(
        np.where(valid, jacobian, np.nan), np.asarray(fit.dense.factor), fit.layout, fit.labels
    )


def _linearise(problem: Problem, solution: Solution, _: None) -> tuple[Array, Array]:
    """The map's Jacobian where the covariance is the identity, and the length of its step."""
    layout, free, basis = problem.layout, solution.free, solution.basis
    if maximises_numerically(problem):
        local = surrogate(problem, problem.params(free)).expand(free, basis)
        root = cholesky_pair(local.curvature)[1]
        return jnp.eye(len(free)) - root @ root.T, norm(root @ root.T @ local.gradient)
    step = lambda u: layout.unconstrain(em_step(problem, layout.ravel(problem.params(u)))[1])
    slopes = slopes_along(step, free, basis, problem.form.mode)
    whitened = jnp.linalg.solve(basis, jnp.column_stack([slopes, step(free) - free]))
    return whitened[:, :-1], norm(whitened[:, -1])


def _where_finite(operation: Any, matrices: np.ndarray) -> np.ndarray:
    """A LAPACK `operation` on the finite members of a stack, and NaN for the others."""
    finite = np.isfinite(matrices).all((-1, -2))
    found = operation(np.where(finite[..., None, None], matrices, np.eye(matrices.shape[-1])))
    return np.where(finite.reshape(finite.shape + (1,) * (found.ndim - finite.ndim)), found, np.nan)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EMRate(Result):
    """The result of `jx.em_rate`: how fast EM converges, and how much information is missing.

    Each matrix is (p, p) for the p free elements in `names`, after a batch's axis.
    """

    whitened: np.ndarray  # the Jacobian, in coordinates in which the covariance is the identity
    factor: np.ndarray
    layout: Layout = dataclasses.field(metadata={"static": True})
    labels: Labels | None = labels_field()

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the free elements."""
        return self.layout.free_names

    @property
    def eigenvalues(self) -> np.ndarray:
        """The moduli of the Jacobian's eigenvalues, largest first."""
        return -np.sort(-np.abs(_where_finite(np.linalg.eigvals, self.whitened)))

    @property
    def rate(self) -> Any:
        """The factor by which each step shrinks the error: the largest missing fraction."""
        return self.eigenvalues.max(-1, initial=0)

    @property
    def _flat_fraction(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.sum(self.factor @ self.whitened * self.factor, -1) / (self.factor**2).sum(-1)

    @property
    def missing_fraction(self) -> dict[str, Any]:
        """By name, the share of each estimate's variance that complete data would remove."""
        return self.layout.unravel(self._flat_fraction)

    @property
    def _root(self) -> np.ndarray:
        """The square root of the observed information."""
        factor = np.where(
            np.isnan(self.whitened), np.nan, self.factor[..., self.layout.independent, :]
        )
        return _where_finite(np.linalg.inv, factor)

    @property
    def jacobian(self) -> np.ndarray:
        """The derivative of each next value (rows) in each current one (columns)."""
        return self.factor[..., self.layout.independent, :] @ self.whitened @ self._root

    @property
    def observed_information(self) -> np.ndarray:
        """Minus the Hessian of the observed-data log-likelihood."""
        return self._root.mT @ self._root

    @property
    def complete_information(self) -> np.ndarray:
        """The information that complete data would have, as expected given the data."""
        gain = _where_finite(np.linalg.inv, np.eye(len(self.names)) - self.whitened)
        return self._root.mT @ gain @ self._root

    @property
    def missing_information(self) -> np.ndarray:
        """The complete information minus the observed information."""
        return self.complete_information - self.observed_information

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        return tidy(self.layout.names, missing_fraction=self._flat_fraction)

    def _page(self) -> Page:
        rate, title = self.rate, f"Missing information in {self.layout.title}"
        if np.ndim(rate):
            known = rate[np.isfinite(rate)]
            median = f" Their median is {np.median(known):.6g}." if len(known) else ""
            note = f"{len(known):,} of {len(rate):,} fits have a rate of convergence.{median}"
        else:
            note = f"Plain EM converges at the rate {rate:.6g}"
            steps = -1 / np.log10(rate) if 1e-12 < rate < 1 else None
            note += "." if steps is None else f", or one digit in {steps:.3g} steps."
        return Page(title, self._columns(), [note])
