from jaxest.core.sharding import shard
from jaxest.plots import studies as _study_plots
from jaxest.studies.calibrate import Calibration, calibrate
from jaxest.studies.checkpoint import CheckpointError
from jaxest.studies.estimators import Estimate, Estimator
from jaxest.studies.result import Study
from jaxest.studies.study import load_study, study
