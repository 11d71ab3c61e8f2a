"""The distribution as users get it."""

import inspect
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import clipcore
from clipcore._cli._main import main

ROOT = Path(__file__).parents[1]
ADAPTERS = {
    "clipcore_torch": "torch",
    "clipcore_jax": "jax",
    "clipcore_tensorflow": "tensorflow",
    "clipcore_keras": "keras",
}
PRESETS = [
    name
    for name in clipcore.__all__
    if getattr(getattr(clipcore, name), "__annotations__", {}).get("return") is clipcore.Rule
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


WHO_IMPORTS_WHAT = """
import builtins
real, found = builtins.__import__, set()

def watched(name, globals=None, *more, **options):
    if (globals or {{}}).get("__name__", "").startswith("clipcore"):
        found.add(name.partition(".")[0])
    return real(name, globals, *more, **options)

builtins.__import__ = watched
import {}
print(*found)
"""


@pytest.mark.parametrize(("package", "framework"), [("clipcore", None), *ADAPTERS.items()])
def test_an_import_loads_only_its_own_framework(package, framework):
    # By the importer, because Keras and TensorFlow load other frameworks where they are installed.
    found = set(run(sys.executable, "-c", WHO_IMPORTS_WHAT.format(package)).split())
    assert found & {*ADAPTERS, *ADAPTERS.values()} == ({package, framework} if framework else set())


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapters_export_every_preset_with_its_signature(adapter):
    module = import_module(adapter)
    assert "autoclip" in PRESETS
    for name in PRESETS:
        ours, core = getattr(module, name), getattr(clipcore, name)
        assert name in module.__all__
        assert inspect.signature(ours).parameters == inspect.signature(core).parameters
        assert (ours.__doc__, ours.__module__) == (core.__doc__, adapter)


def test_info_names_the_kernel_in_use(capsys):
    from clipcore_torch._compute import _native

    assert main(["info"]) == 0
    assert re.search(r"^CPU kernel +(.*)", capsys.readouterr().out, re.M)[1] == _native.describe()


@pytest.fixture
def _no_way_back(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def use_outside_the_checkout(requirement, folder):
    """Install into a new environment that holds NumPy and nothing else."""
    venv.create(folder / "env")
    python = folder / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"
    site = Path(run(python, "-c", "import site; print(site.getsitepackages()[-1])").strip())
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (site / part.name).symlink_to(part)
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps"]
    run(*pip, "--no-build-isolation", "--target", site, requirement)
    code = "import clipcore as c; print(c.Clipper(c.clip_norm(2.5))([[3.0, 4.0]])[0], c.__file__)"
    assert run(python, "-c", code, cwd=folder).startswith(f"[1.5 2. ] {site}")
    return python


@pytest.mark.usefixtures("_no_way_back")
def test_the_wheel(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*-py3-none-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    packages = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert packages == {"clipcore", *ADAPTERS, "_clipcore_run", "_clipcore_xla"}
    assert all(f"{package}/py.typed" in names for package in packages)
    assert any(name.endswith(".portable.so") for name in names)
    assert not wheel.name.endswith("-any.whl")

    python = use_outside_the_checkout(wheel, tmp_path)
    assert "spike_guard" in run(
        python, "-m", "clipcore", "replay", "-", input="1\n2\n", cwd=tmp_path
    )
    for adapter, extra in ADAPTERS.items():
        done = subprocess.run(
            [python, "-c", f"import {adapter}"], capture_output=True, cwd=tmp_path
        )
        assert f"clipcore[{extra}]" in done.stderr.decode()


@pytest.mark.usefixtures("_no_way_back")
def test_a_git_url_on_a_machine_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    repository = tmp_path / "repository"
    for folder in ("clipcore", "backends"):
        shutil.copytree(ROOT / folder, repository / folder)
    for file in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
        run(*git, *arguments)
    use_outside_the_checkout(f"git+{repository.as_uri()}", tmp_path)
    assert not any((tmp_path / "env").rglob("kernel-*.so"))


@pytest.mark.parametrize(
    ("system", "tag"),
    [("macosx-14.5-arm64", "macosx_14_0_arm64"), ("macosx-10.15-x86_64", "macosx_10_15_x86_64")],
)
def test_a_macs_wheel_has_a_tag_that_installers_accept(system, tag, tmp_path, monkeypatch):
    from hatchling.build import build_wheel

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("sysconfig.get_platform", lambda: system)
    assert build_wheel(str(tmp_path)).endswith(f"-py3-none-{tag}.whl")
