"""What a release saved still loads, and what it exported can still be called."""

import inspect
import json
import pkgutil

import pytest

from compatibility import attached, runs, scenarios
from compatibility.check import assert_close, check_resumes
from compatibility.record import DATA, parameters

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


@pytest.mark.parametrize("version", runs.FORMATS)
def test_the_same_state_is_still_written(version, tmp_path):
    scenarios.JsonStates().save(tmp_path, runs.FORMATS[version])
    folders = tmp_path, DATA / f"format_{version}"
    assert_close(*(json.loads((folder / "states.json").read_text()) for folder in folders))


@pytest.mark.parametrize("version", runs.FORMATS)
def test_every_call_that_was_valid_still_is(version):
    released = json.loads((DATA / f"format_{version}" / "signatures.json").read_text())
    for path, before in released.items():
        value = pkgutil.resolve_name(path)
        if before is None:
            continue
        now = parameters(value)
        # A parameter that was required may get a default.
        required = {name for name, _, default in before if default is None}
        now = [[name, kind, None if name in required else default] for name, kind, default in now]
        if path.endswith(":step_guard"):  # CHANGELOG.md gives the upgrade step for this default.
            before = [[n, kind, "True" if n == "adaptive" else value] for n, kind, value in before]
        assert [entry for entry in before if entry not in now] == [], path
        by_position = [entry for entry in before if entry[1].startswith("POSITIONAL")]
        assert now[: len(by_position)] == by_position, path
        added = [entry for entry in now if entry not in before]
        variadic = (inspect.Parameter.VAR_POSITIONAL.name, inspect.Parameter.VAR_KEYWORD.name)
        assert all(default or kind in variadic for _, kind, default in added), path
