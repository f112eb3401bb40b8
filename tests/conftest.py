import gc
import math
import os
import re
import tempfile

# Tests spend most of their time compiling, and run on data too small to repay optimisation.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)
os.environ.setdefault("MPLBACKEND", "Agg")
# Each worker has one core, and idle BLAS threads would spin on the other's.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax
import jax.extend.backend
import pytest

from jaxest._runtime import batch, devices, kernels, lanes
from jaxest.estimate import driver, evaluate

MOST_EXECUTABLES = 1200  # each holds some memory maps, of which Linux allows 65,530
# These take minutes, so they go first and the workers end together.
LONG_FILES = ("test_as_installed.py", "test_docs.py", "test_calibration.py", "test_sharding.py")

# The search doubles what a fit compiles, and these files test other things. See --searching.
ONE_CLIMB = re.compile(
    r"tests/(core|models|inference|jaxpr)/|test_(verdict|valleys|corpus|stale_code)"
    r"|estimate/test_(groups|restrictions)"
)
# Compiling a large batch whole takes seconds, and these files test other things. See --optimised.
HOSTED = re.compile(r"tests/(bayes|checking|core|effects|inference|models|storage)/")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every test, not only the quick tier")
    parser.addoption("--optimised", action="store_true", help="compile all work as large work is")
    parser.addoption("--searching", action="store_true", help="leave the search on in every test")


def pytest_configure(config):
    gc.set_threshold(100_000, 20, 100)  # tracing makes many objects, and few are garbage
    # Many files need the same kernels. Workers and other children inherit this run's cache.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache.name)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if config.getoption("--optimised"):
        batch._QUICK_WORK = evaluate._LONG_PASS = 0


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.name not in LONG_FILES)
    chosen = config.args_source == pytest.Config.ArgsSource.ARGS or config.getoption("-k")
    if not (config.getoption("--all") or config.getoption("-m") or chosen):
        config.hook.pytest_deselected(items=[x for x in items if not x.get_closest_marker("quick")])
        items[:] = [x for x in items if x.get_closest_marker("quick")]


@pytest.fixture
def compile_whole(monkeypatch):
    """A call after which even the smallest work is compiled whole, and not driven from the host."""
    return lambda: [monkeypatch.setattr(driver, x, -1) for x in ("_FEW_PROBLEMS", "_MOST_PROBLEMS")]


@pytest.fixture
def as_accelerator(monkeypatch):
    """A call after which the CPU stands in for an accelerator with so many bytes of memory."""

    def pretend(memory=1 << 32):
        monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
        for module in (devices, lanes):
            monkeypatch.setattr(module, "memory_of", lambda device: memory)

    return pretend


@pytest.fixture
def hosted(monkeypatch):
    """Even a large batch is driven from the host, for a test that is large only to be precise."""
    _host_everything(monkeypatch)


def _host_everything(patch):
    for limit in ("_MOST_PROBLEMS", "_MOST_WORK", "_MOST_REFIT_WORK"):
        patch.setattr(driver, limit, math.inf)


@pytest.fixture
def long_running(monkeypatch):
    """Kernels for large work are optimised, for a test that runs longer than it compiles."""
    monkeypatch.setitem(kernels._COMPILER_OPTIONS, "xla_backend_optimization_level", 2)


@pytest.fixture(autouse=True, scope="module")
def _less_to_compile(request):
    with pytest.MonkeyPatch.context() as patch:
        if ONE_CLIMB.search(request.path.as_posix()) and not request.config.getoption(
            "--searching"
        ):
            patch.setattr("jaxest.estimate.mle.searched", lambda *_: None)
        if HOSTED.search(request.path.as_posix()) and not request.config.getoption("--optimised"):
            _host_everything(patch)
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    if len(jax.extend.backend.get_backend().live_executables()) > MOST_EXECUTABLES:
        jax.clear_caches()
