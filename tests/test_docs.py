"""Runs the code in the README, the docs and the docstrings."""

import doctest
import pkgutil
import re
import sys
import types
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

from clipcore._rules._rule import PRESETS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need packages that the default run lacks. The tests of their subjects run their code.
RUN_ELSEWHERE = {"deepspeed.md", "recipes.md"}
PACKAGES = ["clipcore", *sorted(path.name for path in (ROOT / "backends").glob("clipcore_*"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


WITH_CODE = [page for page in PAGES if blocks(page) and page.name not in RUN_ELSEWHERE]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # Tracing compilers read a function's source from its file.
    script.write_text("\n".join(blocks(page)))
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    with mock.patch.dict(PRESETS):  # A page may register a rule.
        exec(compile(script.read_text(), script, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_docstring_examples(package):
    found = pkgutil.walk_packages(import_module(package).__path__, f"{package}.")
    names = [package, *(module.name for module in found if not module.name.endswith("__main__"))]
    results = [doctest.testmod(import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
