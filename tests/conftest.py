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

from jaxest.runtime import lanes

if jax.__version_info__[:2] == (0, 11):
    # With those flags this version rewrites all of a chunk's results for each item.
    lanes._MAX_CHUNK = 64


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()
