"""Public names."""

from jaxest.bayes.conjugate import conjugate
from jaxest.bayes.posterior import posterior
from jaxest.bayes.priors import (
    Flat,
    InverseWishart,
    NormalInverseGamma,
    NormalInverseWishart,
    OnVariance,
)
from jaxest.bayes.result import Posterior
