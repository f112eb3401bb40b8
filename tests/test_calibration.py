"""Intervals cover, and tests hold their size, within Monte Carlo error."""

import pytest
from calibration_cases import CASES, run


@pytest.mark.parametrize("name", CASES)
def test_error_rates_are_as_stated(name):
    checks = run(name, "quick")
    assert checks
    assert {x.name: (x.erred.mean(), x.allowed) for x in checks if not x.holds} == {}
