import os

# Tests spend most of their time compiling, and run on data too small to repay optimisation.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
)
os.environ.setdefault("MPLBACKEND", "Agg")

import jax
import pytest

from jaxest._runtime import batch
from jaxest.estimate import driver


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every test, not only the quick tier")
    parser.addoption("--optimised", action="store_true", help="compile small work as large work is")


def pytest_configure(config):
    if config.getoption("--optimised"):
        batch._QUICK_WORK = 0


def pytest_collection_modifyitems(config, items):
    chosen = config.args_source == pytest.Config.ArgsSource.ARGS or config.getoption("-k")
    if not (config.getoption("--all") or config.getoption("-m") or chosen):
        config.hook.pytest_deselected(items=[x for x in items if not x.get_closest_marker("quick")])
        items[:] = [x for x in items if x.get_closest_marker("quick")]


@pytest.fixture
def compile_whole(monkeypatch):
    """A call after which even the smallest work is compiled whole, and not driven from the host."""
    return lambda: monkeypatch.setattr(driver, "_suits_host", lambda *_: False)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()
