"""Joint confidence regions for two quantities."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxest._types import Target
from jaxest.core.errors import DataError, check_count, check_level
from jaxest.core.labels import Labels
from jaxest.core.links import link, link_slope, unlink
from jaxest.core.tables import Page, Result
from jaxest.estimate.fit import Fit
from jaxest.inference.guards import caution, caution_if_robust, require_estimate
from jaxest.inference.profile.penalty import Axes
from jaxest.inference.profile.search import ProfileSearch
from jaxest.inference.quantity import quantity_of
from jaxest.inference.refits import unstacked


def contour(
    fit: Fit, first: Target, second: Target | None = None, *, level: float = 0.95, points: int = 48
) -> Contour:
    """The edge of the likelihood-ratio region of two quantities, with the rest profiled out.

    Args:
        fit: A fit, single or batched.
        first: A name or a function of the model. It may give both quantities.
        second: The other name or function.
        level: The probability that the region covers both true values.
        points: The number of rays from the estimate. Each gives its first crossing of the edge.

    Returns:
        The edge, as `points` of shape (points, 2) after a batch's axis.

    Raises:
        DataError: If the quantities are not two numbers that can move apart, or a single fit has
            no interior maximum.
    """
    require_estimate(fit, "contour")
    caution_if_robust(fit, "contour")
    check_level(level)
    check_count("points", points, 4)
    quantity = quantity_of(fit, first if second is None else [first, second])
    names, bounds = quantity.shape.names, (quantity.shape.lower, quantity.shape.upper)
    if len(names) != 2:
        raise DataError(f"A contour needs exactly two numbers, and was given {len(names)}.")
    survey, depth = ProfileSearch(fit, quantity, None, None), np.sqrt(-2 * np.log1p(-level))
    with np.errstate(all="ignore"):
        slopes = survey.slopes * link_slope(survey.value, *bounds)[..., None]
        cov, centre = slopes @ slopes.swapaxes(1, 2), link(survey.value, *bounds)
        usable = (survey.live & ~survey.flat & ~survey.limited).all(1)
        usable &= cov[:, 0, 1] ** 2 < (1 - 1e-12) * cov[:, 0, 0] * cov[:, 1, 1]
        if not (fit.batched or usable[0]):
            raise DataError(
                f"A contour is traced from an interior estimate at which {names[0]} and "
                f"{names[1]} both have errors and can move apart. Profile each of them instead."
            )
        angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
        rays = np.column_stack([np.cos(angles), np.sin(angles)])
        root = np.linalg.cholesky(np.where(usable[:, None, None], cov, np.eye(2)))
        lengths = np.full((len(usable), points), np.nan)
        if usable.any():
            # Each track runs along a ray, in standard errors, and is held at right angles to it.
            frames = np.stack([rays, rays[:, ::-1] * [-1, 1]], 1)
            weights = (frames @ np.linalg.inv(root[usable])[:, None]).reshape(-1, 2, 2)
            axes = Axes(np.tile([0, 1], (len(weights), 1)), weights)
            search = survey.search(np.repeat(np.flatnonzero(usable), points), axes, depth)
            found = (search.limit - search.tracks.top.x).reshape(-1, points)
            lengths[usable] = np.where(np.isfinite(found), found, np.nan)
        steps = rays @ root.swapaxes(1, 2)
        along = lambda length: unlink(centre[:, None] + length[..., None] * steps, *bounds)
        edges = along(lengths), along(np.where(usable, depth, np.nan)[:, None])
    if survey.improved.any():
        caution("The contour met a better optimum, so the fit is only a local maximum.")
    value, edge, wald = unstacked(fit, (survey.value, *edges))
    return Contour(tuple(names), level, value, edge, wald, fit.labels)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Contour(Result):
    """The result of `jx.contour`: the edge of a joint confidence region.

    Attributes:
        names: The names of the two quantities.
        level: The confidence level.
        value: Their estimates, (2,), after a batch's axis.
        points: The edge, (points, 2). It is NaN in a direction in which the region is open.
        wald: The edge of the Wald region, likewise.
    """

    names: tuple[str, ...]
    level: float
    value: np.ndarray
    points: np.ndarray
    wald: np.ndarray
    labels: Labels | None = None

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> Mapping[str, Sequence[Any]]:
        flat, table = self.points.reshape(-1, 2), {}
        if self.points.ndim > 2:
            table["dataset"] = np.arange(len(flat)) // self.points.shape[1]
        return table | dict(zip(self.names, flat.T, strict=True))  # type: ignore[return-value]

    def _page(self) -> Page:
        flat = self.points.reshape(-1, 2)
        table: dict[str, Any] = {"quantity": self.names}
        table |= {"least": np.fmin.reduce(flat), "greatest": np.fmax.reduce(flat)}
        notes = []
        if missing := int(np.isnan(flat[:, 0]).sum()):
            notes.append(f"{missing} of the {len(flat)} rays met no edge: the region may be open.")
        return Page(f"{100 * self.level:g}% likelihood-ratio region", table, notes)
