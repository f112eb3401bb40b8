"""Find the coordinates that set the widths of others, and take that dependence out.

A scale adds some multiple of one matrix to the curvature of the other coordinates. Along that
matrix's eigenvectors their mean and width given the scale have a closed form, which is exact for
normal effects. Sampling the standardised values is a partly non-centred parameterisation. The
fit affects only the efficiency of the chains, as their density includes its Jacobian.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxest._runtime.batch import Batch
from jaxest.bayes.answer import slices
from jaxest.bayes.methods.modes import expansion
from jaxest.bayes.target import evaluate
from jaxest.core.problem import Problem

_MOST_SCALES = 4
_NUDGE = 0.25  # of a log scale, over which the curvature is compared
_KNOTS = np.sinh(np.linspace(-3.6, 3.6, 49))  # offsets of a scale at which a precision is measured
_PROBE = np.array([-0.1, 0, 0.1])  # in widths, for that measurement
_LEAST_APART = 1e-3  # the squared sine of the angle between two necks that can both be kept
_ROUNDING = 1e-6  # in a share of the curvature


def _strengths(
    problems: Batch[Problem], members: np.ndarray, point: np.ndarray, widths: np.ndarray,
    box: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """Over the width of each axis, the total change in the log precisions of the others."""
    (count, size), three = point.shape, np.array([-1, 0, 1])[:, None]
    signs, parts = np.random.default_rng(0).choice([-1, 1], (2, 1, size)), []
    for axes in slices(np.arange(size), 12 * count * size):
        own = np.eye(size)[axes, None, None, None]
        along = three[::2, None, None] * own * np.minimum(widths, 1)[:, None, None, None, None]
        across = three * signs * (1 - own) * widths[:, None, None, None, None]
        points = point[:, None] + (along + across).reshape(count, -1, size)
        height = evaluate(problems, members, points, box).height
        # A second difference along random signs estimates the trace of the whitened curvature.
        trace = (height.reshape(count, len(axes), 2, -1, 3) @ [-1, 2, -1]).mean(-1)
        parts.append(np.abs(trace[..., 1] - trace[..., 0]) / 2)
    return np.nan_to_num(np.hstack(parts), posinf=0)


def scales(
    problems: Batch[Problem], members: np.ndarray, point: np.ndarray, widths: np.ndarray,
    box: np.ndarray, least: float,
) -> np.ndarray:  # fmt: skip
    """The axes that set the widths of others, with a strength of over `least`."""
    held, rows = np.zeros(point.shape, bool), np.arange(len(point))
    # One at a time, since an effect also seems to set the width of its own scale.
    for _ in range(min(_MOST_SCALES, point.shape[1] - 1)):
        moving = np.where(held, 0, widths)[rows]
        strength = _strengths(problems, members[rows], point[rows], moving, box[rows])
        rows, strength = (x[strength.max(1) > least] for x in (rows, strength))
        if not len(rows):
            break
        held[rows, strength.argmax(1)] = True
    return held


class Funnel(NamedTuple):
    """How the other coordinates follow one scale. It changes nothing at `centre`."""

    centre: np.ndarray
    axis: np.ndarray  # one at the scale, and zero elsewhere
    slopes: np.ndarray  # between the knots, of the log precision that changes most
    directions: np.ndarray  # columns, each of unit width at the centre
    duals: np.ndarray  # the columns that measure along those
    share: np.ndarray  # the change in each direction's precision, relative to the greatest
    pull: np.ndarray  # the change in the gradient along it, likewise


def bend(funnels: tuple[Funnel, ...], point: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """The points that standardised ones stand for, and the log Jacobian: (..., any, size)."""
    stretch, low, high = 0.0, _KNOTS[:-1], _KNOTS[1:]
    for centre, axis, slopes, directions, duals, share, pull in funnels:
        offset = point - centre[..., None, :]
        travelled = xp.clip(offset @ axis[..., None], low, high) - np.clip(0, low, high)
        growth = xp.exp(travelled @ slopes[..., None])
        precision = 1 - share[..., None, :] + share[..., None, :] * growth
        move = (offset @ duals) * (precision**-0.5 - 1)
        point = point + (move + pull[..., None, :] * (growth - 1) / precision) @ directions.mT
        stretch -= xp.log(precision).sum(-1) / 2
    return point, stretch


def fit_funnels(
    problems: Batch[Problem], members: np.ndarray, centre: np.ndarray, basis: np.ndarray,
    box: np.ndarray, held: np.ndarray,
) -> tuple[Funnel, ...]:  # fmt: skip
    """A funnel for each axis that `held` marks as a scale of any dataset."""
    if not held.any():
        return ()
    eye = np.eye(centre.shape[1])
    widths = np.where(held, 0, 1 / np.linalg.norm(np.linalg.inv(basis), axis=-2))

    def expanded(step: Any, columns: np.ndarray) -> tuple[np.ndarray, ...]:
        found = expansion(problems, members, box, centre + step, columns)
        return tuple(np.nan_to_num(x, posinf=0, neginf=0) for x in found[1:])

    sizes, axes = np.linalg.eigh(expanded(0, widths[..., None] * eye)[1] + held[..., None] * eye)
    white = np.where(held, 1, widths)[..., None] * axes
    white /= np.sqrt(np.maximum(np.abs(sizes), _ROUNDING))[:, None]
    moving = np.where(held[..., None], 0, white)
    gradient, curvature = expanded(0, moving)
    funnels = []
    for k in np.flatnonzero(held.any(0)):
        slope, nudged = expanded(_NUDGE * eye[k], moving)
        change, turn = np.linalg.eigh(nudged - curvature)
        rows, most = np.arange(len(centre)), np.abs(change).argmax(1)
        greatest, directions = change[rows, most, None], moving @ turn
        share = np.where(held[:, [k]] & (change / greatest > _ROUNDING), change / greatest, 0)
        pull = np.where(share > 0, ((slope - gradient)[:, None] @ turn)[:, 0] / greatest, 0)
        across = _PROBE[:, None] * directions[rows, None, None, :, most]
        steps = (_KNOTS[:, None, None] * eye[k] + across).reshape(len(rows), -1, len(eye))
        height = evaluate(problems, members, centre[:, None] + steps, box).height
        precision = height.reshape(len(rows), -1, 3) @ [-1, 2, -1]
        slopes = np.nan_to_num(np.diff(np.log(precision)) / np.diff(_KNOTS), posinf=0, neginf=0)
        axis = eye[k] * held[:, [k]]
        active = turn * (share > 0)[:, None]
        funnels.append(Funnel(centre, axis, slopes, active, active, share, pull))
    duals = np.where(held[..., None], 0, np.linalg.inv(white).mT)
    return tuple(
        x._replace(directions=moving @ x.directions, duals=duals @ x.duals)
        for x in _untangled(funnels)
    )


def _untangled(funnels: list[Funnel]) -> Iterator[Funnel]:
    """Whitened funnels in an order, and with directions, such that each keeps the earlier necks.

    One that overlaps the others, as the noise's scale does, cannot be kept, and so goes first.
    """
    eye = np.eye(funnels[0].share.shape[1])
    spanned = 0 * eye
    for funnel in sorted(funnels, key=lambda x: -np.count_nonzero(x.share)):
        own = funnel.duals
        apart = own - spanned @ own
        overlap = apart.mT @ apart + eye * (funnel.share == 0)[:, None]
        separate = (np.linalg.eigvalsh(overlap)[:, 0] > _LEAST_APART)[:, None, None]
        directions = np.where(
            separate, apart @ np.linalg.inv(np.where(separate, overlap, eye)), own
        )
        spanned = np.where(separate, spanned + directions @ apart.mT, own @ own.mT)
        yield funnel._replace(directions=directions)
