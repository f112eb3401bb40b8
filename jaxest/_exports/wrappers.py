from jaxest.models.regression import Regression
from jaxest.models.regression_links import Link
