import os

# Set before any framework loads. Test processes run side by side, so each gets one thread.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import pytest

import drivers

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=drivers.ALL, ids=lambda driver: driver.name)
def make(request):
    """Builds a clipper from a rule, in each adapter and compiled mode."""
    return request.param


@pytest.fixture(params=drivers.ONE_EACH, ids=lambda driver: driver.name)
def make_each(request):
    """Like `make`, with one mode for each adapter."""
    return request.param
