"""Fits with known answers: `REFERENCE` on real public data, `HARD` on small awkward inputs."""

import json
import warnings
from pathlib import Path

import numpy as np

import jaxest as jx

STATUS = {
    "estimate": jx.Status.MAXIMUM,
    "boundary": jx.Status.BOUNDARY,
    "no_finite_maximum": jx.Status.NO_FINITE_MAXIMUM,
    "not_identified": jx.Status.NOT_IDENTIFIED,
}


def _load(name):
    found = json.loads((Path(__file__).parent / name).read_text())
    return {case["id"]: case for case in (found["cases"] if isinstance(found, dict) else found)}


HARD, REFERENCE, MIXED = map(_load, ("hard.json", "reference.json", "mixed.json"))


def hard_data(name):
    """A hard case's columns, with NaN for null."""
    data = HARD[name]["data"]
    return {key: np.array(values, float) for key, values in data.items() if key != "dtype"}


def quietly(verb, *args, **options):
    """Call a verb whose result may be irregular."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jx.EstimationWarning)
        return verb(*args, **options)


def assert_hard(name, fit, params=None, se=None, words=()):
    """Compare with a hard case. `params` and `se` restate the fit in the case's names."""
    expect = HARD[name]["expect"]
    assert fit.status == STATUS[expect["outcome"]], fit.message
    rtol, atol = expect["rtol"], expect.get("atol", {})
    for key, value in expect["params"].items():
        found = np.abs if key in expect.get("either_sign", ()) else np.asarray
        estimate = found((params or fit.params)[key])
        np.testing.assert_allclose(estimate, float(value), rtol, atol.get(key, 0), err_msg=key)
    for key, value in expect.get("se", {}).items():
        np.testing.assert_allclose((se or fit.se)[key], value, rtol, err_msg=key)
    if (loglik := expect["loglik"] or expect.get("loglik_supremum")) is not None:
        np.testing.assert_allclose(fit.loglik, loglik, rtol)
    for word in words:
        assert word in fit.message, fit.message


def assert_reference(name, fit, params=None, se=None):
    """Compare with a reference case. `params` and `se` restate the fit in the case's names."""
    case = REFERENCE[name]
    assert fit.converged, fit.message
    np.testing.assert_allclose(fit.loglik, case["loglik"], case["rtol"]["loglik"])
    for kind, found in (("params", params or fit.params), ("se", se or fit.se)):
        for key, value in case[kind].items():
            np.testing.assert_allclose(found[key], value, case["rtol"][kind], err_msg=key)
