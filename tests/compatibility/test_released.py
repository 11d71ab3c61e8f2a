"""Everything that a release saved still loads, and the run continues as it did in that release."""

import pytest

from compatibility import attached, runs, scenarios
from compatibility.check import check_resumes

pytestmark = [
    pytest.mark.filterwarnings("ignore:a gradient holds", "ignore:fused=True is not used"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
    pytest.mark.xdist_group("compatibility"),  # JAX compiles the same operations for each scenario.
]
IN_OWN_PROCESS = [
    *scenarios.KERAS,
    attached.DeepSpeedCheckpoint,
    attached.GuardInDeepSpeedCheckpoint,
]


@pytest.mark.parametrize(
    ("kind", "version"),
    [
        (kind, version)
        for version in runs.FORMATS
        for kind in [*scenarios.of_format(version), *attached.of_format(version)]
        if kind not in IN_OWN_PROCESS
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_run_resumes_as_it_did_in_that_release(kind, version):
    check_resumes(kind, version)
