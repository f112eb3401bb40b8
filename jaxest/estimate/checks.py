"""Second-order conditions in a model's own parameters."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest._runtime.batch import Batch
from jaxest._runtime.tracing import namespace, tracing
from jaxest._types import Data, Fixed, Prior, Weights
from jaxest.core.data.faults import describe_data
from jaxest.core.data.intake import take_in
from jaxest.core.errors import DataError
from jaxest.core.labels import Labels, labels_field
from jaxest.core.model import Model
from jaxest.core.problem import Problem
from jaxest.core.tables import Page, Result, tidy
from jaxest.estimate.solution import DENSE_LIMIT
from jaxest.optimize import thresholds as th
from jaxest.optimize.certificate import is_steady
from jaxest.optimize.derivatives import Local
from jaxest.optimize.linalg import cholesky_pair, dot, frobenius, norm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Checks(Result):
    """The derivatives of the log-likelihood, plus any log prior, at one point.

    Attributes:
        gradient: (p,), for the p free elements on their natural scale, after a batch's axis.
        hessian: (p, p).
        is_maximum: Whether the point is a regular local maximum.
        names: The names of those elements.
    """

    gradient: Any
    hessian: Any
    is_maximum: Any
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    labels: Labels | None = labels_field()

    @property
    def determinant(self) -> Any:
        """The determinant of the Hessian."""
        with np.errstate(all="ignore"):
            return namespace().linalg.det(self.hessian)

    @property
    def eigenvalues(self) -> Any:
        """The eigenvalues of the Hessian, in ascending order."""
        xp = namespace()
        finite = xp.isfinite(self.hessian).all((-1, -2))[..., None]
        return xp.where(
            finite, xp.linalg.eigvalsh(xp.where(finite[..., None], self.hessian, 0)), np.nan
        )

    def _page(self) -> Page:
        curvature = np.diagonal(self.hessian, axis1=-2, axis2=-1)
        table = tidy(self.names, gradient=self.gradient, second_derivative=curvature)
        if np.ndim(self.is_maximum):
            return Page("Second-order checks", table, [f"{np.sum(self.is_maximum)} are maxima."])
        values = np.array2string(np.asarray(self.eigenvalues), precision=4, threshold=12)
        verdict = "is" if self.is_maximum else "is not"
        notes = [
            f"The Hessian has determinant {self.determinant:.6g} and eigenvalues {values}.",
            f"This point {verdict} a regular local maximum.",
        ]
        return Page("Second-order checks", table, notes)


def refuse_dense(size: int) -> None:
    """Refuse at once what would need a Hessian too large for memory."""
    if size > DENSE_LIMIT:
        raise ValueError(
            f"A dense Hessian for {size:,} parameters is too large for memory; the limit is "
            f"{DENSE_LIMIT:,}. Fix some parameters, or use only the estimates and the status."
        )


def _derivatives(problem: Problem, values: Array, _: None) -> tuple[Array, ...]:
    layout = problem.layout
    chart = lambda moved: layout.tie(layout.natural(moved, values), problem.constants)
    along = lambda point, basis: problem.expand(point, basis, chart)
    directions = jnp.asarray(layout.directions)
    local = along(values, directions)
    # The test that the solver applies: after a Newton step and a tiny push, in whitened
    # coordinates, there must be no gradient to speak of and the same curvature.
    scale = jnp.sqrt(jnp.abs(local.curvature.diagonal()))
    ridge = 1e-14 * jnp.diag(scale**2)

    def whiten(state: tuple[Array, Array, Local], shift: Array) -> tuple[Any, tuple[Array, Array]]:
        point, basis, local = state
        inverse = cholesky_pair(local.curvature + (1 - shift) * ridge)[1]
        step, basis = dot(inverse.T, local.gradient), dot(basis, inverse)
        point = point + shift * dot(basis, step + 1e-7)
        local = along(point, basis)
        return (point, basis, local), (norm(step), frobenius(local.curvature - jnp.eye(len(step))))

    distance, drift = jax.lax.scan(whiten, (values, directions, local), jnp.array([0.0, 1.0]))[1]
    peak = (distance[1] < th.NEAR) & is_steady(drift[1]) & jnp.isfinite(local.value)
    return local.gradient, -local.curvature, peak, problem.data_are_valid(layout.unravel(values))


def checks_at(batch: Batch[Problem], values: Any) -> tuple[Checks, Any]:
    """The checks at `values`, which has a row per dataset if batched; and if the data are valid."""
    layout = batch.groups[0].layout
    refuse_dense(layout.free_size)
    stacked = values if values.ndim > 1 else values[None]
    members = np.arange(len(stacked))
    *found, valid = batch.map(_derivatives, members, stacked)
    if not tracing() and not np.isfinite(found[1][valid]).all():
        careful = batch.transform(lambda problem: problem.replace(careful=True))
        *found, valid = careful.map(_derivatives, members, stacked)
    gradient, hessian, peak = (x if values.ndim > 1 else x[0] for x in found)
    peak = peak & (valid if values.ndim > 1 else valid[0])
    return Checks(gradient, hessian, peak, layout.free_names, batch.labels), valid


def check(
    model: Model | Sequence[Model],
    data: Data,
    *,
    weights: Weights = None,
    fixed: Fixed | None = None,
    prior: Prior | None = None,
    missing: str = "error",
    batched: bool | Sequence[str] = False,
) -> Checks:
    """The gradient and Hessian at the model's values, and whether they make a local maximum.

    Args:
        model: A `jx.Model` with every parameter set.
        data, weights, fixed, prior, missing, batched: As for `jx.mle`.

    Returns:
        For p free elements, a gradient of shape (p,) and a Hessian of shape (p, p), after a
        batch's axis.

    Raises:
        DataError: If a parameter is unset, or the data cannot be used.
    """
    batch, size, *_ = take_in(
        model, data, weights=weights, fixed=fixed, prior=prior, missing=missing, batched=batched
    )
    layout = batch.groups[0].layout
    if unset := [name for name in layout.unset if not layout.slots[name].held.all()]:
        raise DataError(f"check needs a value for every parameter, and {unset[0]} is unset.")
    values = batch.collect(lambda problem: problem.values, 1, size)
    checks, valid = checks_at(batch, values)
    if size is None and not tracing() and not valid[0]:
        raise DataError(describe_data(batch.groups[0]))
    return checks
