"""The reference fits under XLA's own optimisation, which the other tests turn off."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("tests", "names"),
    [
        ("models/test_family_fits.py", "real_data or air_quality"),
        ("models/test_wrappers_reference.py", "not (far_tail or hessian or response or reaches)"),
        ("estimate/test_hard_cases.py", ""),
    ],
)
def test_the_reference_fits_with_optimisation(tests, names):
    path = Path(__file__).parent / tests
    command = [sys.executable, "-m", "pytest", "-q", "--optimised", "-k", names, path]
    done = subprocess.run(
        command, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
