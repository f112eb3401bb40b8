"""Figures of results. Each module registers its pictures with `picture`."""

from jaxest.plots import (
    bayes,
    effects,
    fitted,
    inference,
    predictions,
    predictive,
    residuals,
    studies,
)
from jaxest.plots.figure import plot

__all__ = [
    "bayes", "effects", "fitted", "inference", "plot", "predictions", "predictive", "residuals",
    "studies",
]  # fmt: skip
