from jaxest.bayes.conjugate import conjugate
from jaxest.bayes.evidence import bayes_factor, empirical_bayes
from jaxest.bayes.posterior import posterior
from jaxest.bayes.priors import (
    Flat,
    InverseWishart,
    NormalInverseGamma,
    NormalInverseWishart,
    OnVariance,
)
from jaxest.bayes.result import Posterior
from jaxest.plots import bayes as _bayes_plots
