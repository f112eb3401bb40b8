"""How well chains have mixed, by ArviZ. Draws have the shape (..., chains, draws)."""

from typing import Any

import numpy as np

_TAILS = (0.05, 0.95)


def _arviz() -> Any:
    from arviz_stats.base import array_stats  # slow to load, and only NUTS needs it

    return array_stats


def effective_size(draws: np.ndarray) -> np.ndarray:
    """The number of independent draws that would give as good a mean."""
    return _arviz().ess(draws, method="mean")


def mixing(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat, and the bulk and tail effective sample sizes."""
    arviz, half = _arviz(), draws.shape[-1] // 2
    # R-hat takes two chains, so a lone one is compared with itself.
    compared = draws
    if draws.shape[-2] == 1:
        compared = np.concatenate([draws[..., :half], draws[..., -half:]], -2)
    return arviz.rhat(compared), arviz.ess(draws), arviz.ess(draws, method="tail", prob=_TAILS)
