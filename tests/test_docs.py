"""Runs the code in the README, the docs and the docstrings."""

import ast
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
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
# It needs packages that the default run lacks, so tests/recipes runs its code.
RUN_ELSEWHERE = {"recipes.md"}
# These import their trainers, which only `nox -s configs` installs.
PLUGINS = {"clipcore_torch.axolotl", "clipcore_torch.swift._plugin"}
PACKAGES = ["clipcore", *sorted(path.name for path in (ROOT / "backends").glob("clipcore_*"))]


def blocks(page):
    """DeepSpeed's needs ranks, so tests/distributed runs it."""
    return re.findall(r"^```python\n(?!import deepspeed)(.*?)^```", page.read_text(), re.M | re.S)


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


def test_one_can_finish_the_manual():
    assert len(PAGES) <= 20
    assert sum(len(page.read_text().split()) for page in PAGES) <= 18_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def strings_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(
                part.value if isinstance(part, ast.Constant) else "…" for part in node.values
            )
        elif isinstance(node, ast.Constant):
            yield str(node.value)


def test_the_messages_that_the_manual_explains_exist():
    files = [*ROOT.glob("clipcore/**/*.py"), *ROOT.glob("backends/**/*.py")]
    source = "\n".join(text for path in files for text in strings_in(path))
    first_cells = re.findall(r'^\| (".*?") \|', (ROOT / "docs/report.md").read_text(), re.M)
    quoted = re.findall(r'"(.*?)"', " ".join(first_cells))
    assert len(quoted) == len(first_cells) > 0
    assert [message for message in quoted if message.lower() not in source.lower()] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_docstring_examples(package):
    found = pkgutil.walk_packages(import_module(package).__path__, f"{package}.")
    names = [package, *(module.name for module in found if not module.name.endswith("__main__"))]
    results = [doctest.testmod(import_module(name)) for name in names if name not in PLUGINS]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
