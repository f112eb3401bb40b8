"""The verdict as a function of numbers, with no model to evaluate."""

import numpy as np
import pytest
from support import model

import jaxest as jx
from jaxest.core.layout import Layout
from jaxest.estimate.solution import Mark, Reason
from jaxest.estimate.verdict.classify import Stop, Table, classify, classify_valley

pytestmark = pytest.mark.quick
LAYOUT = Layout(model(None, slope=jx.real, spread=jx.positive)(slope=0.0, spread=1.0))
STRENGTHS = np.array([1e-4, 1e-6, 1e-8])
SETTLED, STEADY = 1 + STRENGTHS, np.ones(3)


def stops(slope, log_spread, slope_variance=STEADY, spread_variance=STEADY, peak=True):
    free, spread = np.column_stack([slope, log_spread]), np.exp(log_spread)
    values, variances = (
        np.column_stack([slope, spread]),
        np.column_stack([slope_variance, spread_variance]),
    )
    return tuple(
        Stop(*row, np.bool_(peak)) for row in zip(STRENGTHS, free, values, variances, strict=True)
    )


def verdict(*columns, on_edge=(False, False), enclosed=False, **more):
    table = Table(stops(*columns, **more), np.ones(2), np.array(on_edge), np.bool_(enclosed))
    reason, marks = classify(LAYOUT, table)
    return reason, *marks


def test_what_settles_is_a_maximum_if_the_solver_says_so():
    assert verdict(SETTLED, SETTLED) == (Reason.PEAK, Mark.REGULAR, Mark.REGULAR)
    assert verdict(SETTLED, SETTLED, peak=False) == (Reason.LEVEL, Mark.UNKNOWN, Mark.UNKNOWN)


@pytest.mark.parametrize(("sign", "mark"), [(1, Mark.RISES), (-1, Mark.FALLS)])
def test_a_real_parameter_that_keeps_moving_runs_off(sign, mark):
    found = verdict(-sign * np.log(STRENGTHS), SETTLED, 1 / STRENGTHS)
    assert found == (Reason.RUNS_OFF, mark, Mark.REGULAR)


def test_a_logarithm_that_keeps_moving_has_a_limit():
    found = verdict(SETTLED, np.log(STRENGTHS), STEADY, STRENGTHS)
    assert found == (Reason.LIMIT, Mark.REGULAR, Mark.AT_LOWER)


def test_a_variance_that_grows_in_place_is_a_ridge():
    assert verdict(SETTLED, SETTLED, 1 / STRENGTHS) == (Reason.RIDGE, Mark.FLAT, Mark.REGULAR)


def test_a_path_inside_a_bracket_heads_nowhere():
    found = verdict(-np.log(STRENGTHS), SETTLED, 1 / STRENGTHS, enclosed=True)
    assert found == (Reason.RIDGE, Mark.FLAT, Mark.REGULAR)


def test_an_edge_of_the_support_is_a_boundary():
    assert verdict(SETTLED, SETTLED, on_edge=(True, False)) == (
        Reason.LIMIT,
        Mark.EDGE,
        Mark.REGULAR,
    )


@pytest.mark.parametrize(
    ("slope", "sign", "expected"),
    [
        ([1e2, 1e4, 2e4], -1, (Reason.LIMIT, Mark.RISES, Mark.AT_LOWER)),
        ([1e2, 1e4, 2e4], 1, (Reason.RUNS_OFF, Mark.RISES, Mark.AT_UPPER)),
        ([3, 1.0002, 1.0001], 1, (Reason.LIMIT, Mark.REGULAR, Mark.AT_UPPER)),
    ],
)
def test_the_end_of_a_valley(slope, sign, expected):
    path = stops(np.array(slope), sign * np.log([1e2, 1e4, 2e4]))
    reason, marks = classify_valley(LAYOUT, path, np.array([False, True]))
    assert (reason, *marks) == expected
