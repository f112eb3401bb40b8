"""What release 0.1 pickled opens whole, says what it said then, and still works."""

import gzip
import json
import pickle

import numpy as np
import pytest
import stored_results as stored
from numpy.testing import assert_allclose

import jaxest as jx

SAID = json.loads((stored.FOLDER / "said.json").read_text())


def pickled(name):
    return gzip.decompress((stored.FOLDER / f"{name}.pickle.gz").read_bytes())


def old(name):
    return pickle.loads(pickled(name))


def assert_says(result, expected):
    """Every column that a result had. Its words may improve, so of those only the title counts."""
    found = stored.said(result)
    assert found["summary"].split("\n")[0] == expected["summary"].split("\n")[0]
    for name, column in expected["frame"].items():
        if np.asarray(column).dtype.kind == "f":
            assert_allclose(found["frame"][name], column, 1e-7, 1e-10, err_msg=name)
        else:
            assert found["frame"][name] == column


@pytest.mark.parametrize("name", SAID)
def test_a_result_says_what_it_said(name):
    result = old(name)
    assert_says(result, SAID[name])
    assert result._repr_html_()


@pytest.mark.parametrize("name", [name for name in SAID if "at new rows" in SAID[name]])
def test_a_formula_predicts_as_it_did(name):
    if name != "formula_summary":
        assert_says(jx.predict(old(name), stored.NEW), SAID[name]["at new rows"])


def test_a_fit_can_be_profiled_and_resampled():
    fit = old("fit")
    assert_says(jx.profile(fit), SAID["profile"])
    assert_says(jx.bootstrap(fit, 0, 20), SAID["bootstrap"])
    assert_says(jx.profile(old("own"), "shape"), SAID["own_profile"])


def test_a_profile_and_a_prediction_reach_other_levels():
    for result in old("profile_function"), old("prediction"):
        narrow, wide = result.conf_int(level=0.5), result.conf_int()
        assert np.all((wide[..., 0] < narrow[..., 0]) & (narrow[..., 1] < wide[..., 1]))


def test_a_study_replays():
    study = old("study")
    estimate = study.cells[0].outcomes["mle"].estimate[3, 0]
    assert_allclose(study.replay(3).params["rate"], estimate, 1e-7)
    assert_allclose(study.replay(3, estimator="plain"), estimate, 1e-6)
