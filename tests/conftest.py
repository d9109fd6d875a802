import importlib
import os

import jax
import matplotlib
import numpy as np
import pytest
import threadpoolctl

from benchmarks.tasks import DATA_DIRECTORY
from metagrad_optax.streaming import compilation

jax.config.update("jax_num_cpu_devices", 8)
matplotlib.use("agg")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def default_cpu():
    """Makes the CPU the default device, for tests of its rounding or of its compiled code."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def data():
    if not DATA_DIRECTORY.exists():
        assert not os.environ.get("CI"), f"CI needs the benchmark data in {DATA_DIRECTORY}."
        pytest.skip("the benchmark data is absent")
    return DATA_DIRECTORY


@pytest.fixture
def nnx():
    return importlib.import_module("flax.nnx")


@pytest.fixture(autouse=True, scope="session")
def limit_blas_threads():
    """Idle BLAS threads spin, which starves the other test workers."""
    with threadpoolctl.threadpool_limits(1):
        yield


@pytest.fixture(scope="module")
def quick_compilation():
    """Disables XLA's optimisations unless OPTIMISE is set, for modules that mostly compile."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("OPTIMISE"):
            jax.config.update("jax_disable_most_optimizations", True)
            patch.delitem(compilation.KERNEL_OPTIONS, "xla_backend_optimization_level")
        yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Clears JAX's caches, since a process has a limited number of memory maps for kernels."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """Yields a list that gains an entry with each compilation."""
    events = []

    def record_event(name, seconds, **details):
        if name.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)
