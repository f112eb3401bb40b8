from jaxest.models.censored import Censored
from jaxest.models.censored_data import interval_censored, left_censored, right_censored
from jaxest.models.regression import Regression
from jaxest.models.regression_links import Link
from jaxest.models.truncated import Truncated
from jaxest.models.zero_inflated import ZeroInflated
