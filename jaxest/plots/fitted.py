"""A fit over its data, in the picture that suits the model."""

from typing import Any

from jaxest.core.errors import ModelError
from jaxest.estimate.fit import Fit
from jaxest.inference.guards import require_estimate
from jaxest.plots.distribution import draw_density, draw_survival
from jaxest.plots.figure import Canvas, picture, require_single
from jaxest.plots.observed import observed_in
from jaxest.plots.predictive import plot_replicates
from jaxest.plots.regression import draw_regression


@picture(Fit, "fit")
def _fit(fit: Fit, ax: Any, *, x: Any = None, by: Any = None, level: float = 0.95) -> Canvas:
    require_single(fit.batched, "fit")
    require_estimate(fit, "plot")
    form, data = fit.problems.groups[0].pooled().form, observed_in(fit)
    processes = [block for block in form.effects if block.serial]
    if data is None or not all(block.over for block in processes):
        return _by_simulation(fit, ax, level)
    if x is None and not (data.rows.exact.all() or processes):
        return draw_survival(data, ax, by)
    if x is not None or (data.explanatory and fit.model.defines("expected_value")):
        return draw_regression(data, ax, x, by, level)
    return _by_simulation(fit, ax, level) if form.effects else draw_density(data, ax, by)


def _by_simulation(fit: Fit, ax: Any, level: float) -> Canvas:
    """For a model that has no density of one number to draw."""
    form = fit.problems.groups[0].pooled().form
    if not (fit.model.defines("sample") or fit.model.defines("sample_data")):
        hook = "sample(key, row)" if form.rowwise else "sample_data(key, design)"
        cause = (
            "random effects"
            if form.effects
            else "no single column that is known to be its response"
        )
        raise ModelError(
            f"{fit.layout.title} has {cause}, so its fit is shown by simulation. Define {hook}."
        )
    return plot_replicates(fit, ax, level=level)
