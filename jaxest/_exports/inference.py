"""Public names."""

from jaxest.core.simulate import simulate
from jaxest.plots.figure import plot
from jaxest.inference.derived import Derived, derive
from jaxest.inference.sandwich import robust
from jaxest.inference.profiles import Profile, profile
