"""Figures of results. Each module registers its pictures with `plot`."""

from jaxest.plots import bayes, inference, studies
from jaxest.plots.figure import plot

__all__ = ["bayes", "inference", "plot", "studies"]
