"""Simulation-based calibration in brief. benchmarks/posterior_calibration.py is the long form."""

import pytest
from posterior_cases import CASES, calibrate, holds

import jaxest as jx


# The least share that must pass keeps a method from succeeding by flagging everything.
@pytest.mark.parametrize(
    ("name", "method", "count", "least"),
    [
        ("unimodal", "conjugate", 1000, 1.0),
        ("skewed", "conjugate", 1000, 1.0),
        ("skewed", "quadrature", 400, 1.0),
        ("bounded", "quadrature", 100, 1.0),
        ("multimodal", "quadrature", 400, 1.0),
        ("nearly normal", "laplace", 60, 0.5),
        ("skewed", "nuts", 40, 0.9),
        ("hierarchical", "nuts", 20, 0.9),
    ],
)
def test_ranks_and_coverage(name, method, count, least, request):
    if method == "laplace":
        request.getfixturevalue("long_running")
    found = calibrate(CASES[name], method, count, predicted=20)
    assert found.passed >= least * count and holds(found), found


def test_a_wrong_posterior_is_noticed():
    wrong = CASES["skewed"]._replace(prior={"rate": jx.Gamma(2.0, 0.5)})
    assert not holds(calibrate(wrong, "conjugate", 1000, predicted=0))
