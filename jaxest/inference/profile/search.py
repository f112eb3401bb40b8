"""The numerical side of a profile: its limits, its heights and any better optimum on the way."""

from typing import Any

import numpy as np

from jaxest.core.errors import ModelError
from jaxest.core.keys import key_data
from jaxest.core.layout import Layout
from jaxest.core.links import link, unlink
from jaxest.estimate.fit import Fit
from jaxest.estimate.solution import Reason
from jaxest.inference.guards import has_estimate
from jaxest.inference.profile.limits import End, Scales, Search
from jaxest.inference.profile.penalty import Axes, Tracks, clear_of_limits, margin
from jaxest.inference.profile.values import heights_at
from jaxest.inference.quantity import Quantity, by_likelihood, linearise
from jaxest.inference.refits import stacked, unstacked

_CHEAP = 1 << 16  # numbers in a pass over every track; below this, other starts are always tried
_RANDOM_STARTS = 4


class ProfileSearch:
    """Profiles of each element of a quantity. Its arrays have axes (datasets, elements)."""

    def __init__(self, fit: Fit, quantity: Quantity, restarts: int | None, key: Any) -> None:
        self.fit, self.quantity = clear_of_limits(by_likelihood(fit)), quantity
        linear = linearise(self.fit, quantity)
        if np.any(stepping := np.atleast_2d(linear.stepping & ~np.isnan(linear.value)).any(0)):
            name = quantity.shape.names[stepping.argmax()]
            raise ModelError(
                f"A profile follows derivatives, and those of {name} miss how it moves: it "
                "bisects, rounds or looks up. Wrap a root search in jax.lax.custom_root, or use "
                "jx.derive or jx.bootstrap."
            )
        self.value, self.slopes, self.flat, self.limited = stacked(fit, linear[:4])
        self.live = np.isfinite(self.slopes).all(-1) & stacked(fit, has_estimate(fit))[:, None]
        self.fixed = np.zeros(len(quantity.positions), bool)
        if quantity.function is None:
            self.fixed = _immobile(fit.layout)[quantity.positions]
        self.live &= ~self.fixed & ~np.isnan(self.value)
        self.starts = _starts(self.fit, restarts, key)
        self.thorough = (
            restarts is not None
            or fit.attempts is not None
            or fit.has_rivals
            or quantity.function is not None
        )
        self.top = stacked(fit, fit.solution.objective)
        self.best_height, self.best_free = self.top.copy(), stacked(fit, fit.solution.free).copy()

    def tracks(self, datasets: np.ndarray, axes: Axes) -> tuple[Tracks, Scales]:
        tracks = Tracks(self.fit, self.quantity, datasets, axes)
        elements, start = axes.index[:, 0], tracks.top.x
        flat, shy = self.flat[datasets, elements], self.limited[datasets, elements]
        lower, upper = (np.isfinite(bound[:, 0]) for bound in tracks.bounds)
        linked, logit = lower | upper, lower & upper
        if axes.index.shape[1] > 1:  # a ray, in standard errors
            ones = np.ones(len(start))
            return tracks, Scales(ones, ones < 0, 3 * ones, 4 * ones, shy)
        # On a ridge the variance is that of the weak pull with which the fit was diagnosed.
        scale = tracks.top.bend**-0.5 * np.where(flat, 1e-4, 1)
        guess = np.where(linked, 1, 1e-3 * (np.abs(start) + 1e-3))
        scale = np.where(np.isfinite(scale) & (scale > 0), scale, guess)
        scale = np.where(linked, np.minimum(scale, 1.5), scale)
        scale = np.maximum(scale, 1e3 * np.finfo(scale.dtype).eps * np.abs(start))
        settle = np.where(logit, np.maximum(12 - start, 4), 12)
        far = np.where(logit, settle + 6, np.where(shy & linked, 130, 32))
        return tracks, Scales(scale, linked, settle, far, shy)

    def search(self, datasets: np.ndarray, axes: Axes, depth: float) -> Search:
        """Follow each track to where the root of the deviance is `depth`."""
        tracks, scales = self.tracks(datasets, axes)
        work = len(datasets) * self.fit.problems.groups[0].load().work
        search = Search(tracks, scales, depth, self.thorough or work < _CHEAP)
        search.run(self.starts)
        self._note(tracks)
        return search

    @np.errstate(all="ignore")
    def limits(self, depth: float) -> tuple[np.ndarray, np.ndarray]:
        """The limits and how each was reached, with a last axis for the two sides."""
        bounds = np.stack([self.quantity.shape.lower, self.quantity.shape.upper], -1)
        at_bound = self.value[..., None] == bounds
        limits = np.where(at_bound | self.fixed[:, None], self.value[..., None], np.nan)
        ends = np.select([at_bound, self.fixed[:, None]], [End.OPEN, End.EDGE], End.FAILED)
        datasets, elements, sides = where = np.nonzero(self.live[..., None] & ~at_bound)
        if len(datasets):
            signs = 2.0 * sides - 1
            search = self.search(datasets, Axes(elements[:, None], signs[:, None, None]), depth)
            found = unlink(signs * search.limit, *bounds[elements].T)
            # An edge is approached but never met, and is most often zero.
            found[
                (search.end == End.EDGE)
                & (np.abs(found) < 0.1 * search.stride)
                & ~search.scales.linked
            ] = 0
            limits[where] = signs * np.maximum(
                signs * found, signs * self.value[datasets, elements]
            )
            ends[where] = search.end
        return limits + 0.0, ends

    @np.errstate(all="ignore")
    def heights(self, values: np.ndarray) -> np.ndarray:
        """The profile at `values`, of shape (datasets, elements, any)."""
        lower, upper = self.quantity.shape.lower[:, None], self.quantity.shape.upper[:, None]
        top = self.top[:, None, None]
        at_top = values == self.value[..., None]
        outside = (values < lower) | (values > upper) | self.fixed[:, None]
        heights = np.select([at_top, outside & ~np.isnan(values)], [top, -np.inf], np.nan)
        wanted = self.live[..., None] & ~at_top & ~outside & ~np.isnan(values)
        datasets, elements, _ = where = np.nonzero(wanted)
        if len(datasets):
            axes = Axes(elements[:, None], np.ones((len(datasets), 1, 1)))
            tracks, scales = self.tracks(datasets, axes)
            # A limit itself cannot be evaluated, so a point very near it stands in.
            targets, start = link(values, lower, upper)[where], tracks.top.x
            side = np.sign(targets)
            near = side * np.maximum(side * start + 20, 20)
            near = np.where(np.isfinite(lower + upper)[elements, 0], side * 22, near)
            near = np.where(scales.linked, near, start + side * 1e7 * scales.scale)
            targets = np.where(np.isfinite(targets), targets, near)
            # A boundary's own scale is that of the barrier, far too fine for a long step.
            leap = scales.shy & ~scales.linked
            scale = np.where(leap, np.abs(targets - start) / 10, scales.scale)
            heights[where] = heights_at(tracks, targets, scale, self.starts)
            self._note(tracks)
        return heights

    def _note(self, tracks: Tracks) -> None:
        best = tracks.best
        for item in np.flatnonzero(best.height > tracks.top.height + 10 * margin(best.height)):
            dataset = tracks.origins[item]
            if best.height[item] > self.best_height[dataset]:
                self.best_height[dataset] = best.height[item]
                self.best_free[dataset] = best.free[item]

    @property
    def improved(self) -> np.ndarray:
        """For which datasets a point higher than the estimate has been met."""
        return self.best_height > self.top

    def better(self) -> Fit:
        """The fit, climbed again from the highest point met."""
        return self.fit.climbed_from(*unstacked(self.fit, (self.best_free, self.improved)))


def _immobile(layout: Layout) -> np.ndarray:
    """The elements that are fixed, or that cannot move, like the diagonal of a correlation."""
    still = lambda slot: slot.held if slot.constraint.elementwise else ~slot.directions().any(1)
    return np.concatenate([np.ravel(still(slot)) for slot in layout.slots.values()]) & ~layout.tied


def _starts(fit: Fit, restarts: int | None, key: Any) -> np.ndarray:
    """Other places to climb from: (datasets, starts, free)."""
    solution, logarithmic = stacked(fit, fit.solution), fit.layout.logarithmic
    free = solution.free
    centre = np.where(logarithmic, 0, free)
    starts = [solution.origin, centre, np.where(logarithmic, free, -free)]
    if fit.attempts is not None or fit.has_rivals:
        attempts = stacked(fit, fit.restarts.attempts)
        unfit = np.isnan(attempts.objective) | (attempts.reason == Reason.SPURIOUS)
        attempts = attempts._replace(free=np.where(unfit[..., None], free[:, None], attempts.free))
        order = np.argsort(-np.nan_to_num(attempts.objective, nan=-np.inf), axis=1)
        # Many restarts end at the same peak, so they are sampled from the best to the worst.
        ranks = np.unique(np.linspace(0, order.shape[1] - 1, 6).astype(int))
        starts += [attempts.free[np.arange(len(free)), order[:, rank]] for rank in ranks]
    if restarts is None:  # random starts lead a mixture to spurious peaks
        restarts = len(starts) + _RANDOM_STARTS * (not fit.problems.groups[0].form.has_labels)
    random = np.random.default_rng(key_data(key).tolist())
    with np.errstate(all="ignore"):
        one_row = np.sqrt((solution.basis**2).sum(-1) * solution.nobs[:, None])
        spread = np.where(logarithmic, 1.5, 2 * np.minimum(one_row, 10 * np.abs(free) + 1e3))
    while len(starts) < restarts:
        starts.append(free + spread * random.standard_normal(free.shape[1]))
    return np.stack(starts, 1)[:, :restarts]
