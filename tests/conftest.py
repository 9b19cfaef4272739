"""Settings for every test."""

import gc
import os

import jax
import pytest
from hypothesis import settings

# Most of the suite's time is compilation, and these flags more than halve it.
FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))

# Tracing makes many objects, and a traceback for each operation. These take a tenth off its time.
gc.set_threshold(200_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_compilation_cache", False)  # It would hash every program.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def sparse_stays_sparse(monkeypatch):
    """Tests pass full tables as CSR to reach the sparse source."""
    monkeypatch.setattr("jaxlogreg._data.reading.MOSTLY_FULL", 2)
