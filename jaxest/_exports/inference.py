"""Public names."""

from jaxest.core.simulate import simulate
from jaxest.plots.figure import plot
