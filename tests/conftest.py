import gc
import os
import sys
from unittest import mock

# Set before any framework loads. Test processes run side by side, so each gets one thread.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Compiling takes far longer than these small programs run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import hypothesis
import pytest

import drivers
import sweeps

# With several frameworks loaded, each full collection takes a second.
gc.set_threshold(100_000, 20, 100)
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--drivers", help="run tests of adapters on these alone, as in numpy,torch")
    parser.addoption("--share", help="as in 0/3: the first third of the tests that run anywhere")
    parser.addoption("--every-optimizer", action="store_true", help="not just a typical few")


def pytest_collection_modifyitems(config, items):
    left_out = set()
    if names := config.getoption("drivers"):
        for item in items:
            driver = sweeps.driver_of(item)
            if driver.name not in names.split(",") if driver else "conformance" in item.path.parts:
                left_out.add(item)
    elif not sweeps.EVERY_CASE:
        left_out.update(sweeps.repeats_on_slow_drivers(items))
    if not sweeps.EVERY_CASE:
        left_out.update(item for item in items if item.get_closest_marker("sweep"))
    if share := config.getoption("share"):
        number, count = map(int, share.split("/"))
        movable = [item for item in items if not item.get_closest_marker("skipif")]
        left_out.update(item for item in movable if sweeps.turn_of(item.name, count) != number)
    config.hook.pytest_deselected(items=list(left_out))
    kept = [item for item in items if item not in left_out]
    # Tests that launch processes take longest, so they start first and the rest fill the gaps.
    items[:] = sorted(kept, key=lambda item: "subtests" not in item.fixturenames)


def pytest_collection_finish():
    """Halve JAX's time to compile. The sweeps keep its usual code generator."""
    jax = sys.modules.get("jax")
    if jax is None or jax.__version_info__[:2] != (0, 10) or sweeps.EVERY_CASE:
        return
    quick = "--xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true"
    # JAX reads them once, now. TensorFlow reads the same variable later, and aborts on the first.
    with mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ['XLA_FLAGS']} {quick}"):
        jax.jit(jax.numpy.negative)(1.0)


@pytest.fixture(params=drivers.ALL, ids=lambda driver: driver.name)
def make(request):
    """Builds a clipper from a rule, in each adapter and compiled mode."""
    return request.param


@pytest.fixture(params=drivers.ONE_EACH, ids=lambda driver: driver.name)
def make_each(request):
    """Like `make`, with one mode for each adapter."""
    return request.param
