"""Public names."""

from jaxest.inference.components import ComponentChoice, choose_k
from jaxest.models.hmm import HMM
from jaxest.models.hmm_sequences import Sequences
from jaxest.models.mixture import Mixture
