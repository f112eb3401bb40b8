"""Intervals cover, and tests hold their size, within Monte Carlo error."""

import pytest
from calibration_cases import CASES, run

LONG_RUNNING = ("poisson_regression", "small_sample_prediction", "bootstrap")


@pytest.mark.parametrize("name", CASES)
def test_error_rates_are_as_stated(name, request):
    if name in LONG_RUNNING:
        request.getfixturevalue("long_running")
    checks = run(name, "quick")
    assert checks
    assert {x.name: (x.erred.mean(), x.allowed) for x in checks if not x.holds} == {}
