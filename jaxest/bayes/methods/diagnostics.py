"""How well chains have mixed, by ArviZ. Draws have the shape (..., chains, draws)."""

import numpy as np
lazy from arviz_stats.base import array_stats

_TAILS = (0.05, 0.95)


def effective_size(draws: np.ndarray) -> np.ndarray:
    """The number of independent draws that would give as good a mean."""
    return array_stats.ess(draws, method="mean")


def mixing(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat, and the bulk and tail effective sample sizes."""
    half = draws.shape[-1] // 2
    # R-hat takes two chains, so a lone one is compared with itself.
    compared = draws
    if draws.shape[-2] == 1:
        compared = np.concatenate([draws[..., :half], draws[..., -half:]], -2)
    return (
        array_stats.rhat(compared),
        array_stats.ess(draws),
        array_stats.ess(draws, method="tail", prob=_TAILS),
    )
