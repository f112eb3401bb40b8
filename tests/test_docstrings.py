"""Each public docstring names its arguments, and each verb's says what it returns."""

import inspect
import re

import pytest

import jaxest as jx

PUBLIC = {name: getattr(jx, name) for name in jx.__all__}
FUNCTIONS = {name: x for name, x in PUBLIC.items() if inspect.isfunction(x)}
CLASSES = {name: x for name, x in PUBLIC.items() if inspect.isclass(x)}
BUILT_BY_USERS = (jx.Model, jx.Link, jx.Estimator, jx.Finite, jx.Count, jx.Continuous)


def unnamed(fn, text):
    """The parameters that are neither entries under Args nor in backticks."""
    entries = re.findall(r"^ +([\w*, ]+):", text, re.MULTILINE)
    named = {*re.findall(r"\w+", " ".join(entries + re.findall(r"`([^`]+)`", text))), "self"}
    return [name for name in inspect.signature(fn).parameters if name not in named]


def methods(cls):
    """Each public method of ours, with its docstring and those of the methods it overrides."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jaxest.")]
    for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
        if inspect.isfunction(method := getattr(cls, name, None)):
            texts = [getattr(base, name).__doc__ or "" for base in ours if name in vars(base)]
            yield name, method, "\n".join(texts).strip()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_names_its_parameters_and_its_result(name):
    text = inspect.getdoc(FUNCTIONS[name])
    assert unnamed(FUNCTIONS[name], text) == []
    assert "Returns:" in text


@pytest.mark.parametrize("name", CLASSES)
def test_methods_name_their_parameters(name):
    found = {
        method: unnamed(fn, text) if text else "no docstring"
        for method, fn, text in methods(CLASSES[name])
    }
    assert {method: lacking for method, lacking in found.items() if lacking} == {}


@pytest.mark.parametrize("name", [n for n, x in CLASSES.items() if issubclass(x, BUILT_BY_USERS)])
def test_a_constructor_names_its_parameters(name):
    cls = CLASSES[name]
    text = inspect.getdoc(cls)
    if issubclass(cls, jx.Multivariate):
        text += inspect.getdoc(jx.Multivariate)
    assert unnamed(cls.__init__, text) == []
