"""Statistical estimation on JAX: write a model once, and get fits that can be trusted."""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from jaxest.core.constraints import (
    Constraint,
    correlation,
    interval,
    ordered,
    positive,
    positive_definite,
    real,
    simplex,
    unit_interval,
)
from jaxest.core.errors import DataError, EstimationWarning, ModelError
from jaxest.core.model import Model, const, inner, param
from jaxest.estimate.checks import Checks, check
from jaxest.estimate.em import em
from jaxest.estimate.fit import Fit
from jaxest.estimate.mle import mle
from jaxest.estimate.solution import Status
from jaxest._exports.families import *
from jaxest._exports.wrappers import *
from jaxest._exports.inference import *
from jaxest._exports.bayes import *
from jaxest._exports.mixtures import *
from jaxest._exports.latent import *
from jaxest._exports.studies import *
