"""The trapezoid rule on a stretched grid, which adapts its range and its step to its own error.

For a smooth density the rule converges geometrically. Sums with alternating signs give the error
of each rule of twice the step, so that one grid checks itself.
"""

import dataclasses
import functools
import itertools
import warnings
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxest._runtime.batch import Batch, take
from jaxest._runtime.traced import Traced
from jaxest.bayes.answer import Answer, Finding, slices
from jaxest.bayes.atoms import Atoms, moments, normalised, settled_moments
from jaxest.bayes.methods.interpolation import interpolated, lattice
from jaxest.bayes.methods.mode_search import ModeSearch
from jaxest.bayes.methods.tails import follow_tails
from jaxest.bayes.target import Evaluation, apply, evaluate, float_range
from jaxest.core.errors import EstimationWarning
from jaxest.core.problem import Problem

MOST_PARAMETERS = 4
TOLERANCE = 3e-4  # of the log evidence, and of means and standard deviations in units of the latter
_NODES = {  # along each axis, at each level
    1: (256, 1024, 4096, 16384, 65536),
    2: (24, 40, 64, 96, 160, 256, 416, 704, 1200),
    3: (24, 36, 52, 72, 100, 140),
    4: (20, 28, 38),
}
_ATOMS = {1: (1 << 11, 1 << 14), 2: (1 << 14, 1 << 17), 3: (1 << 17, 1 << 20), 4: (1 << 20,) * 2}
_MOST_WORK = 1 << 33  # numbers touched by one grid
_COSTLY_NODE = 1 << 14  # numbers touched at one node, from which a polynomial is the cheaper
_REACH = 7.5  # of the first grid, in standard deviations
_TAIL = 2e-5  # the share of the mass, or of a variance, that may lie beyond an edge
_FAR_TAIL = 1e-14  # a moment that gathers where there is less mass than this does not exist
_DIVERGING = 0.05  # the share of a moment that shows it gathering there
_HUGE = 1e150  # the largest value whose square can be summed
_RIVAL = 1e-6  # the importance of the least mode that a grid must resolve


class Grid(NamedTuple):
    """For each dataset, the points `centre + basis @ (knee * sinh(t / knee))` for `t` in `span`."""

    box: np.ndarray
    centre: np.ndarray
    basis: np.ndarray
    knee: np.ndarray
    span: np.ndarray

    def stretched(self, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The whitened coordinates of points of the unit cube, and the log of their slopes."""
        low, length, knee = self.span[..., :1], np.diff(self.span), self.knee[..., None]
        t = (low + length * unit.T.copy()) / knee  # NumPy is slow along a short last axis
        return (knee * np.sinh(t)).mT, np.log(np.cosh(t) * length).mT

    def locate(self, points: np.ndarray) -> np.ndarray:
        """The `t` of each of (datasets, any, coordinates)."""
        white = (points - self.centre[:, None]) @ np.linalg.inv(self.basis).mT
        return self.knee[:, None] * np.arcsinh(white / self.knee[:, None])


@dataclasses.dataclass(eq=False)
class Quadrature(Answer):
    method: ClassVar[str] = "quadrature"

    grid: Grid
    found: ModeSearch

    def atom_count(self) -> int:
        least, most = _ATOMS[self.grid.centre.shape[1]]
        affordable = min((1 << 21) // len(self.members), _MOST_WORK // 8 // _work(self.problems))
        return min(max(affordable, least), most)

    def atoms(self, rows: np.ndarray, fine: bool = True) -> Atoms:
        grid, size = take(self.grid, rows), self.grid.centre.shape[1]
        count = max(self.atom_count() * fine, 2 * self.diagnostics["nodes"][rows].max())
        white, slopes = grid.stretched(lattice(int(min(count, 1 << 21)), size))
        points = grid.centre[:, None] + white @ grid.basis.mT
        found = _on_grid(self.problems, self.members[rows], grid, take(self.found, rows), points)
        return Atoms(found.values, normalised(found.height + slopes.sum(-1))[0])

    def moments_of(self, rows: np.ndarray, fn: Traced) -> np.ndarray:
        """A function can outgrow the grid of the parameters, and then gets one of its own."""
        values, weights = atoms = self.atoms_of(rows, fn)
        (mean, sd), result = moments(atoms), settled_moments(atoms, on_grid=True)
        rim = (np.abs(lattice(weights.shape[1], self.grid.centre.shape[1]) - 0.5) > 0.48).any(1)
        squares = np.where(weights[:, rim, None] > 0, values[:, rim] - mean[:, None], 0) ** 2
        beyond = (weights[:, None, rim] @ squares)[:, 0] > TOLERANCE * sd**2
        if len(wide := np.flatnonzero((beyond | np.isinf(sd)).any(1))):
            found, integrand = take(self.found, rows[wide]), (fn, values.shape[-1])
            own = quadrature(self.problems, self.members[rows[wide]], found, integrand)
            failed, known = own.finding != Finding.PASSED, np.stack([own.mean, own.sd], 1)
            lost = failed[:, None, None] & np.isnan(result[wide]) & np.isfinite(known)
            result[wide] = np.where(lost, np.nan, known)
            if np.isfinite(result[wide[failed]]).all((1, 2)).any():
                text = "The tails of this function are too heavy for its moments to be trusted."
                warnings.warn(text + " Use quantiles.", EstimationWarning, stacklevel=2)
        return result


def _work(problems: Batch[Problem]) -> int:
    return max(problem.load().work for problem in problems.groups)


def _on_grid(
    problems: Batch[Problem], members: np.ndarray, grid: Grid, found: ModeSearch, points: np.ndarray
) -> Evaluation:
    """The posterior at points within each dataset's grid."""

    def exact(rows: Any, points: np.ndarray) -> Evaluation:
        return evaluate(problems, members[rows], points, grid.box[rows], take(found.edge, rows))

    if _work(problems) < _COSTLY_NODE:
        return exact(slice(None), points)

    def one(k: int) -> Evaluation:
        centre, basis, known = grid.centre[k], grid.basis[k], None
        if found.peaked[k] and np.sum(found.importance[k] > _RIVAL) == 1:
            at = lambda white: take(exact([k], (centre + white @ basis.T)[None]), 0)
            known = interpolated(at, (points[k] - centre) @ np.linalg.inv(basis).T)
        return known or take(exact([k], points[k, None]), 0)

    return Evaluation(*map(np.stack, zip(*map(one, range(len(members))), strict=True)))


@functools.lru_cache(maxsize=4)
def _parities(size: int) -> np.ndarray:
    """The sign that each alternating sum gives to each class of nodes; the first is plain."""
    classes = np.array(list(itertools.product((0, 1), repeat=size)))
    return (-1.0) ** (classes @ classes.T)


def _first_grid(problems: Batch[Problem], found: ModeSearch) -> Grid:
    # The logarithms come first, so that a funnel opens along an axis of the grid.
    logarithmic = problems.groups[0].layout.logarithmic
    order = np.argsort(~logarithmic, kind="stable")
    basis = np.empty_like(found.basis)
    basis[:, order] = np.linalg.qr(found.basis[:, order].mT)[1].mT
    knee = np.where((logarithmic | np.isfinite(found.box).any(-1))[:, order], 4.0, 2.5)
    rivals = found.importance > _RIVAL
    white = np.where(rivals[..., None], found.modes - found.centre[:, None], 0)
    white = white @ np.linalg.inv(basis).mT
    knee = np.maximum(knee, np.abs(white).max(1))
    reach = _REACH * (4 if len(order) == 1 else 1)
    ends = np.stack([white.min(1) - reach, white.max(1) + reach], -1)
    return Grid(
        found.box, found.centre, basis, knee, knee[..., None] * np.arcsinh(ends / knee[..., None])
    )


class _Pass(NamedTuple):
    """What one grid gave, and the span and the orders of finite moments for the next."""

    mean: np.ndarray
    sd: np.ndarray
    log_evidence: np.ndarray
    roughness: np.ndarray
    tail: np.ndarray
    endless: np.ndarray
    span: np.ndarray
    order: np.ndarray


def _outer_sum(terms: np.ndarray) -> np.ndarray:
    """From (datasets, nodes, axes), the sum over the axes at each node of the whole grid."""
    add = lambda sums, more: (sums[..., None] + more[:, None]).reshape(len(terms), -1)
    return functools.reduce(add, np.moveaxis(terms, -1, 0))


def _integrate(
    problems: Batch[Problem],
    members: np.ndarray,
    grid: Grid,
    found: ModeSearch,
    order: np.ndarray,
    nodes: int,
    fn: Traced | None,
) -> _Pass:
    count, size = grid.centre.shape
    cube = (nodes,) * size
    white, slopes = grid.stretched(((np.arange(nodes) + 0.5) / nodes)[:, None])
    points = np.empty((count, nodes**size, size))
    for k in range(size):
        steps = white * grid.basis[:, None, k]
        steps[..., 0] += grid.centre[:, k, None]
        points[..., k] = _outer_sum(steps)
    height, _, values = _on_grid(problems, members, grid, found, points)
    values = values if fn is None else apply(problems, members, values, fn)
    weights, log_sum = normalised(height + _outer_sum(slopes))
    log_evidence = log_sum + np.linalg.slogdet(grid.basis)[1] - size * np.log(nodes)

    # Each integrand is scaled so that its error is on the scale of the tolerance.
    rows, elements = np.arange(count), values.shape[-1]
    likeliest = values[rows, height.argmax(1)]
    offsets = np.subtract(values.mT, likeliest[..., None], order="C")
    if overflows := not np.isfinite(np.vdot(offsets, offsets)):
        np.clip(np.nan_to_num(offsets, copy=False), -_HUGE, _HUGE, out=offsets)
        sizes = np.abs(offsets)
        vast = np.tile((sizes > _HUGE**0.5) & (sizes.max(-1, keepdims=True) == _HUGE), (1, 2, 1))
    shift = (offsets @ weights[..., None]) * (order > 0)[..., None]
    offsets -= shift
    terms = np.empty((count, 1 + 2 * elements, len(weights.T)))
    terms[:, 0] = weights
    first = np.multiply(offsets, weights[:, None], out=terms[:, 1 : 1 + elements])
    second = np.multiply(offsets, first, out=terms[:, 1 + elements :])
    variance, spread = second.sum(-1), np.abs(first).sum(-1)
    scales = np.hstack(
        [np.ones((count, 1)), np.where(order > 1, np.sqrt(variance), spread), 2 * variance]
    )
    counted = np.hstack([np.ones((count, 1), bool), order > 0, order > 1]) & (scales > 0)
    terms *= np.where(counted, 1 / scales, 0)[..., None]

    classes, halves = terms, np.arange(nodes)[:, None] % 2 == np.arange(2)
    for _ in range(size):
        classes = (classes.reshape(*terms.shape[:2], -1, nodes) @ halves.astype(float)).mT
    alternating = classes.reshape(*terms.shape[:2], -1) @ _parities(size)[:, 1:]
    roughness = np.abs(alternating).max((1, 2))
    rivals = found.importance > _RIVAL
    places = grid.locate(np.where(rivals[..., None], found.modes, grid.centre[:, None]))
    nearest = (places - grid.span[:, None, :, 0]) / np.diff(grid.span)[:, None, :, 0] * nodes
    nearest = np.ravel_multi_index(tuple(np.moveaxis(nearest.astype(int), -1, 0)), cube, "clip")
    missed = rivals & (height[rows[:, None], nearest] < found.heights - size)
    roughness = np.where(missed[:, 1:].any(1) | np.isnan(roughness), np.inf, roughness)

    terms = np.abs(terms, out=terms)
    profiles = np.stack(
        [
            np.einsum("ijakb->ijk", terms.reshape(*terms.shape[:2], nodes**k, nodes, -1))
            for k in range(size)
        ],
        1,
    )
    span, tail, heavy = _respan(grid, profiles, places, roughness)
    if overflows:  # a moment that gathers where its values were clipped only seems to converge
        heavy[:, 1:] |= np.sum(terms[:, 1:] * vast, -1) > _DIVERGING
    limits = float_range(problems.groups[0].layout, grid.box)
    if found.edge is not None:
        limits = np.where(np.isfinite(found.edge), limits * np.inf, limits)
    limits = limits[:, None]
    endless = (np.abs(white).max((1, 2)) > 1e12) & (profiles[:, :, 0, [0, -1]].max((1, 2)) > _TAIL)
    if max(points.max(), -points.min()) > np.abs(limits).min():
        beyond = ((points < limits[..., 0]) | (points > limits[..., 1])).any(-1)
        endless |= np.sum(weights * beyond, 1) > 1e-2
        tail = np.maximum(tail, np.sum(weights * beyond, 1))
    lost = np.where(heavy[:, 1 : 1 + elements], 0, np.where(heavy[:, 1 + elements :], 1, 2))
    return _Pass(
        np.where(order > 0, likeliest + shift[..., 0], np.nan),
        np.where(order > 1, np.sqrt(variance), np.inf),
        log_evidence, roughness, tail, endless, span, np.minimum(order, lost),
    )  # fmt: skip


def _respan(
    grid: Grid, profiles: np.ndarray, places: np.ndarray, roughness: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A better span, the most that lies beyond an edge, and which integrands do not converge.

    `profiles` sums each integrand over all axes but one: (datasets, axes, integrands, nodes).
    """
    nodes = profiles.shape[-1]
    inward = np.stack([profiles, profiles[..., ::-1]], 2)
    edge, ratio = inward[..., 0], np.nan_to_num(inward[..., 0] / inward[..., 1], nan=0)
    ratio = np.minimum(ratio, 1 - 0.1 / nodes)
    tails = edge * np.maximum(ratio / (1 - ratio), 0.2)
    heavy = ((edge[..., :1] < _FAR_TAIL) & (tails > _DIVERGING)).any((1, 2))
    tail = tails.max(-1)
    spare = np.sum(np.cumsum(inward.max(3), -1) < _TAIL * 1e-3, -1) - 1
    # A rough grid may have stepped over mass, so it gives up less.
    spare = np.clip(spare, 0, np.where(roughness < 0.1, nodes, nodes // 8)[:, None, None])
    outward = np.array([-1, 1])
    span = grid.span - outward * spare * np.diff(grid.span) / nodes
    growth = np.minimum(0.4 * np.abs(grid.span) + 0.5, 4 * grid.knee[..., None])
    span = np.where(tail > _TAIL, grid.span + outward * growth, span)
    kept = np.stack([places.min(1) - 1, places.max(1) + 1], -1)
    return outward * np.maximum(outward * span, outward * kept), tail.max((1, 2)), heavy


def _only_slow(problems: Batch[Problem], members: np.ndarray, found: ModeSearch) -> np.ndarray:
    """Whether mass that a grid could not contain lies in tails that do fall off in the end."""
    slow = found.beyond > 0
    for held in np.diag(logarithmic := problems.groups[0].layout.logarithmic)[logarithmic]:
        held = np.tile(held, (len(members), 1))
        tails = follow_tails(problems, members, found.centre, held, found.box)
        slow = np.where(tails.level.any((1, 2)), np.nan, slow + tails.beyond.sum((1, 2)))
    return slow > 0


def quadrature(
    problems: Batch[Problem],
    members: np.ndarray,
    found: ModeSearch,
    integrand: tuple[Any, int] | None = None,
) -> Quadrature:
    """Refine each dataset's grid until it passes its check, or is as large as it may be.

    The moments are the parameters', unless `integrand` gives a function and its size.
    """
    count, size = found.centre.shape
    fn, elements = integrand or (None, problems.groups[0].layout.size)
    levels = [n for n in _NODES[size] if n**size * _work(problems) <= _MOST_WORK]
    levels = levels if len(levels) > 1 else list(_NODES[size][:2])
    grid, level = _first_grid(problems, found), np.zeros(count, int)
    order, span = np.full((count, elements), 2), grid.span.copy()
    mean, sd = np.full((2, count, elements), np.nan)
    log_evidence, error = np.full((2, count), np.nan)
    nodes = np.zeros(count, int)
    finding, active = np.full(count, Finding.UNRESOLVED), np.ones(count, bool)
    last_chances = np.full(count, 2)
    for _ in range(30):
        queues = {k: np.flatnonzero(active & (level == k)) for k in set(level[active])}
        for now, waiting in queues.items():
            for rows in slices(waiting, levels[now] ** size * (1 + elements)):
                grid.span[rows] = span[rows]
                own = members[rows], take(grid, rows), take(found, rows), order[rows]
                new = _integrate(problems, *own, levels[now], fn)
                # Agreement with a coarser grid shows more than the alternating sums can.
                moves = np.abs(np.hstack([new.mean - mean[rows], new.sd - sd[rows]]))
                moves = np.nan_to_num(moves / np.tile(new.sd, 2), nan=0).max(1)
                change = np.maximum(moves, np.abs(new.log_evidence - log_evidence[rows]))
                change = np.where(nodes[rows] < levels[now] ** size, change, np.inf)
                rough = np.fmin(new.roughness, np.maximum(change, new.roughness / 30))
                mean[rows], sd[rows], log_evidence[rows] = new[:3]
                error[rows], nodes[rows] = np.maximum(rough, new.tail), levels[now] ** size
                covered = (new.tail <= _TAIL) & (new.order == order[rows]).all(1)
                passed, final = covered & (rough <= TOLERANCE), now == len(levels) - 1
                finding[rows[passed]], finding[rows[new.endless]] = Finding.PASSED, Finding.IMPROPER
                last_chances[rows] -= final
                active[rows] = ~(passed | new.endless | (last_chances[rows] == 0))
                level[rows] += (not final) & (rough > np.where(covered, TOLERANCE, 0.1))
                span[rows], order[rows] = np.nan_to_num(new.span), new.order
        if not active.any():
            break
    if fn is None and len(rows := np.flatnonzero(finding == Finding.IMPROPER)):
        finding[rows[_only_slow(problems, members[rows], take(found, rows))]] = Finding.OUT_OF_RANGE
    improper = finding == Finding.IMPROPER
    mean[improper], sd[improper], log_evidence[improper] = np.nan, np.nan, np.nan
    diagnostics = {"error": error, "nodes": nodes, "modes": (found.importance > _RIVAL).sum(1)}
    return Quadrature(problems, members, mean, sd, log_evidence, finding, diagnostics, grid, found)
