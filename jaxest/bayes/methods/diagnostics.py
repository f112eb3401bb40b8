"""How well chains have mixed. Draws have the shape (..., chains, draws)."""

import numpy as np
import scipy.fft
from scipy.special import ndtri


def _halved(draws: np.ndarray) -> np.ndarray:
    """Each chain as two, so that a trend shows as a disagreement."""
    half = draws.shape[-1] // 2
    return draws[..., : 2 * half].reshape(*draws.shape[:-2], -1, half)


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    """The draws by rank, which have a variance whatever their tails."""
    flat = draws.reshape(*draws.shape[:-2], -1)
    scores, count = np.empty(flat.shape), flat.shape[-1]
    np.put_along_axis(scores, np.argsort(flat), ndtri((np.arange(count) + 0.5) / count), -1)
    return scores.reshape(draws.shape)


def _variances(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance within chains, and over all of them."""
    within = chains.var(-1, ddof=1).mean(-1)
    return within, within * (1 - 1 / chains.shape[-1]) + chains.mean(-1).var(-1, ddof=1)


def effective_size(chains: np.ndarray) -> np.ndarray:
    """The number of independent draws that would give as good a mean, by Geyer's rule."""
    length, total = chains.shape[-1], chains.shape[-1] * chains.shape[-2]
    within, overall = _variances(chains)
    padded = scipy.fft.next_fast_len(2 * length, True)
    waves = scipy.fft.rfft(chains - chains.mean(-1, keepdims=True), padded)
    power = (waves.real**2 + waves.imag**2).mean(-2)
    covariance = scipy.fft.irfft(power, padded)[..., : length // 2 * 2] / length
    correlation = 1 - (within[..., None] - covariance) / overall[..., None]
    pairs = np.minimum.accumulate(correlation[..., ::2] + correlation[..., 1::2], -1)
    return total / np.maximum(2 * np.maximum(pairs, 0).sum(-1) - 1, 1 / np.log10(total))


def mixing(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat, and the effective sizes for the bulk and for the spread."""
    bulk = _normal_scores(_halved(draws))
    folded = np.abs(bulk)
    ratios = [np.divide(*_variances(chains)[::-1]) for chains in (bulk, folded)]
    return np.sqrt(np.maximum(*ratios)), effective_size(bulk), effective_size(folded)
