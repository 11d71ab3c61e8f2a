"""Compares a scenario with what the release that saved its files went on to do."""

import json
from importlib import metadata

import pytest
from packaging.version import Version

from compatibility import runs
from compatibility.record import DATA

WRITTEN_BY = {
    "GuardCallbacks": ("transformers", "5.27"),
    "HuggingFace": ("transformers", "5.27"),
    "JaxGuardsOptimizer": ("jax", "0.10"),
    "KerasFile": ("keras", "3.16"),
    "KerasGuard": ("keras", "3.16"),
    "KerasGuardPickle": ("keras", "3.16"),
    "KerasGuardWeights": ("keras", "3.16"),
    "KerasPickles": ("keras", "3.16"),
}
NEW_DEFAULTS = [
    ("adaptive", False),
    ("warmup_clip", None),
    ("near_zero_steps", False),
    ("learn_from", "raw"),
    ("on", "norm"),
]


def without_what_format_4_added(guard):
    """A guard's state with all that release 0.3 saved, but not its newer last line."""
    *events, parts = guard["recovery"]["events"]
    assert (guard["format"], [*json.loads(parts)]) == (4, ["cut", "limit", "totals", "faults"])
    return {**guard, "format": 3, "recovery": {**guard["recovery"], "events": events}}


def assert_close(found, expected, where=""):
    if isinstance(expected, dict):
        if isinstance(found, str):  # A rollback or an origin, which is saved as a line of JSON.
            found = json.loads(found)
        if "recovery" in expected and expected["format"] == 3:
            found = without_what_format_4_added(found)
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_close(found[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, f"{where}/{index}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=2e-5, abs=1e-7, nan_ok=True), where
    else:
        assert found == expected, where


def without_new_defaults(found, expected):
    """Drop the arguments that a Keras config has gained since, if they have their defaults."""
    if isinstance(expected, list):
        return [without_new_defaults(*pair) for pair in zip(found, expected, strict=True)]
    if not isinstance(expected, dict):
        return found
    kept = [key for key in found if key in expected or (key, found[key]) not in NEW_DEFAULTS]
    return {key: without_new_defaults(found[key], expected.get(key)) for key in kept}


def check_resumes(kind, version):
    package, wrote_them = WRITTEN_BY.get(kind.__name__, (None, None))
    if package and Version(metadata.version(package)) < Version(wrote_them):
        pytest.skip(f"only on {package} {wrote_them} or later, which wrote the files")
    folder = DATA / f"format_{version}"
    expected = json.loads((folder / "outputs.json").read_text())[kind.__name__]
    found = kind().resume(kind().load(folder, runs.FORMATS[version]))
    if kind.__name__ == "KerasConfigs":
        found = without_new_defaults(found, expected)
    assert_close(found, expected)
