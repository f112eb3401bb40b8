"""What release 0.1 pickled opens whole, says what it said then, and still works."""

import gzip
import json
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import stored_results as stored
from numpy.testing import assert_allclose

import jaxest as jx
from jaxest.bayes.conjugate.rules import _TABLE
from jaxest.core.tables import Result
from jaxest.models.regression.links import LINKS
from jaxest.storage import migration

SAID = json.loads((stored.FOLDER / "said.json").read_text())


def pickled(name):
    return gzip.decompress((stored.FOLDER / f"{name}.pickle.gz").read_bytes())


def old(name, model=None):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "result.pickle").write_bytes(pickled(name))
        return jx.load(path, model, allow_pickle=True)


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


@pytest.mark.parametrize("name", ["formula", "formula_response", "frame_formula"])
def test_a_formula_predicts_as_it_did(name):
    assert_says(jx.predict(old(name), stored.NEW), SAID[name]["at new rows"])


def test_a_formula_is_centred_on_its_own_data_and_not_on_the_new():
    fit = old("formula_summary")
    intercept, slope = fit.params["loc"]
    expected = intercept + slope * (stored.NEW["x"] - stored.table()["x"].mean())
    assert_allclose(jx.predict(fit, stored.NEW).value, expected)


def test_an_old_model_is_fitted_to_new_data_as_a_new_one_is():
    rows = {name: x[:24] for name, x in stored.table().items()}
    again = jx.mle(old("formula_response").model, rows)
    means = [np.log(rows["z"][rows["g"] == level]).mean() for level in "abc"]
    assert_allclose(again.params["loc"][0], np.mean(means), 1e-6)
    normal = old("frame_normal").model
    assert np.isfinite(normal.log_likelihood(normal.prepare_data({k: rows[k] for k in "yxz"})[1]))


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


def test_a_model_that_cannot_be_imported_can_be_passed(monkeypatch):
    model = stored.Lomax()
    monkeypatch.delattr(stored, "Lomax")
    with pytest.raises(jx.ModelError, match=r"Lomax.*model="):
        old("own")
    assert_says(old("own", model), SAID["own"])


def test_a_model_edited_since_is_read_but_not_refitted(monkeypatch):
    monkeypatch.setattr(stored.Lomax, "log_prob", lambda self, row: -row["time"] / self.scale)
    fit = old("own")
    assert_says(fit, SAID["own"])
    with pytest.raises(jx.ModelError, match="has changed"):
        jx.profile(fit)


def test_a_class_is_found_after_its_module_has_gone(monkeypatch):
    migration.named()
    for place in migration.PLACES:
        monkeypatch.setitem(sys.modules, f"jaxest.{place}", None)
    for name in "formula", "profile", "bootstrap", "conjugate", "posterior_function":
        with pytest.raises(ImportError):
            pickle.loads(pickled(name))
        assert_says(old(name), SAID[name])


def test_each_stored_name_is_listed_where_it_is_defined():
    for place, names in migration.PLACES.items():
        for name in names.split():
            assert migration.named()[name.split("=")[0]].__module__ == f"jaxest.{place}", name


def test_all_that_a_result_may_hold_has_a_stored_name():
    def concrete(base):
        own = [kind for kind in base.__subclasses__() if kind.__module__.startswith("jaxest.")]
        return [leaf for kind in own for leaf in concrete(kind)] or [base]

    kinds = [kind for base in (Result, jx.Model, jx.Constraint) for kind in concrete(base)]
    kinds = [kind for kind in kinds if not kind.__module__.startswith("jaxest.storage")]
    functions = [x for link in LINKS.values() for x in vars(link).values() if callable(x)]
    functions += [entry.rule for entry in _TABLE if entry.rule.__module__.startswith("jaxest.")]
    assert {*kinds, *functions} - set(migration.named().values()) == set()
