"""Find the coordinates that set the widths of others, and take that dependence out.

A scale with the logarithm u adds `exp(rate * u) * B` to the curvature of the other coordinates.
Along the eigenvectors of B their mean and width given u then have a closed form, which is exact
for normal effects. Sampling the standardised values is a partly non-centred parameterisation.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxest._runtime.batch import Batch
from jaxest.bayes.methods.modes import expansion
from jaxest.bayes.target import evaluate
from jaxest.core.problem import Problem

_MOST_SCALES = 4
_NUDGE = 0.25  # of a log scale, over which the curvature is compared
_ROUNDING = 1e-6  # in a share of the curvature


def scales(
    problems: Batch[Problem], members: np.ndarray, point: np.ndarray, widths: np.ndarray,
    box: np.ndarray, least: float,
) -> np.ndarray:  # fmt: skip
    """The axes over whose width the others' log precisions change by over `least` in all."""
    count, size = point.shape
    strength, signs = np.zeros((count, size)), np.random.default_rng(0).choice([-1, 1], (2, size))
    three = np.array([-1, 0, 1])[:, None]
    for axis, own in enumerate(np.eye(size)):
        along = three[::2] * (own * np.minimum(widths, 1))[:, None]
        across = three * (signs * (1 - own) * widths[:, None])[:, :, None]
        points = point[:, None, None, None] + along[:, :, None, None] + across[:, None]
        height = evaluate(problems, members, points.reshape(count, -1, size), box).height
        # A second difference along random signs estimates the trace of the whitened curvature.
        trace = (height.reshape(count, 2, -1, 3) @ [-1, 2, -1]).mean(-1)
        strength[:, axis] = np.abs(np.diff(trace)[:, 0]) / 2
    strength = np.nan_to_num(strength, posinf=0)
    rank = np.argsort(np.argsort(-strength, 1), 1)
    return (strength > least) & (rank < min(_MOST_SCALES, size - 1))


class Funnel(NamedTuple):
    """How the other coordinates follow one scale. It changes nothing at `centre`."""

    centre: np.ndarray
    rate: np.ndarray  # zero but at the scale's own axis
    directions: np.ndarray  # columns, each of unit width at the centre
    duals: np.ndarray  # the columns that measure along those
    share: np.ndarray  # of each direction's curvature that is due to the scale
    pull: np.ndarray  # the gradient along it that is due to the scale


def bend(funnels: tuple[Funnel, ...], point: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """The points that standardised ones stand for, and the log Jacobian: (..., any, size)."""
    stretch = 0.0
    for centre, rate, directions, duals, share, pull in funnels:
        offset = point - centre[..., None, :]
        growth = xp.exp(offset @ rate[..., None])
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
    for axis in np.flatnonzero(held.any(0)):
        (slope, above), (_, below) = (expanded(s * _NUDGE * eye[axis], moving) for s in (1, -1))
        rise, fall = (np.trace(x, 0, 1, 2) for x in (above - curvature, curvature - below))
        growth = rise / fall
        usable = held[:, axis] & (growth > 0) & (np.abs(np.log(growth)) > _NUDGE / 4)
        usable &= np.isfinite(growth)
        growth = np.where(usable, growth, 2)[:, None]
        share, turn = np.linalg.eigh((above - curvature) / (growth - 1)[..., None])
        share = np.where(usable[:, None] & (share > _ROUNDING), np.minimum(share, 1), 0)
        pull = ((slope - gradient)[:, None] @ turn)[:, 0] / (growth - 1) * (share > 0)
        duals = np.where(held[..., None], 0, np.linalg.inv(white).mT) @ turn
        rate = eye[axis] * np.log(growth) / _NUDGE * usable[:, None]
        funnels.append(Funnel(centre, rate, moving @ turn, duals, share, pull))
    return tuple(funnels)
