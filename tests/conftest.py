import gc
import os

# Set before any framework loads. Test processes run side by side, so each gets one thread.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Compiling takes far longer than these small programs run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import hypothesis
import pytest

import drivers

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
    parser.addoption("--every-optimizer", action="store_true", help="not just a typical few")


def pytest_collection_modifyitems(config, items):
    if not (names := config.getoption("drivers")):
        return

    def is_wanted(item):
        given = getattr(item, "callspec", None)
        driver = given and (given.params.get("make") or given.params.get("make_each"))
        return driver.name in names.split(",") if driver else "conformance" not in item.path.parts

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(params=drivers.ALL, ids=lambda driver: driver.name)
def make(request):
    """Builds a clipper from a rule, in each adapter and compiled mode."""
    return request.param


@pytest.fixture(params=drivers.ONE_EACH, ids=lambda driver: driver.name)
def make_each(request):
    """Like `make`, with one mode for each adapter."""
    return request.param
