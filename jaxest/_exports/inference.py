"""Public names."""

from jaxest.core.simulate import simulate
from jaxest.inference.comparison import Comparison, compare
from jaxest.inference.contours import Contour, contour
from jaxest.inference.derived import Derived, derive
from jaxest.inference.hypotheses import HypothesisTest, lr_test, score_test, wald_test
from jaxest.inference.prediction import Prediction, predict
from jaxest.inference.profiles import Profile, profile
from jaxest.inference.replicates import Bootstrap
from jaxest.inference.resampling import bootstrap
from jaxest.inference.sandwich import robust
from jaxest.inference.sensitivity import Stability, stability
from jaxest.plots.inference import plot
