"""Builds the site with Zensical. With the argument `serve`, it shows the site instead.

Pages keep the paths that they have in the repository, so the same links work in both places.
"""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[2]
PAGES, SITE = ROOT / "build/pages", ROOT / "build/site"
REFERENCE = "docs/reference.md"
PACKAGES = ["clipcore", *sorted(path.name for path in ROOT.glob("backends/clipcore_*"))]
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")


def main() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    for path in (ROOT / "README.md", ROOT / "docs/site/site.css"):
        copy_with_all_that_it_links(path)
    packages = [read(name) for name in PACKAGES]
    entries = [entry for package in packages for entry in reference_of(package)]
    with (PAGES / REFERENCE).open("a", encoding="utf-8") as page:
        page.write("\n\n".join(["", *entries, *help_of_the_commands()]))

    command = sys.argv[1:] or ["build", "--strict", "--clean"]
    subprocess.run([sys.executable, "-m", "zensical", *command], cwd=ROOT, check=True)
    built = (SITE / REFERENCE).with_suffix("") / "index.html"
    shown = set(re.findall(r'id="(.*?)"', built.read_text("utf-8")))
    if missing := {name for package in packages for name in public_names(package)} - shown:
        sys.exit(f"the reference lacks {sorted(missing)}: each needs a docstring")


def copy_with_all_that_it_links(path: Path) -> None:
    copy = PAGES / path.relative_to(ROOT)
    if copy.exists():
        return
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, copy)
    if path.suffix == ".md":
        prose = re.sub(r"^```.*?^```", "", path.read_text("utf-8"), flags=re.M | re.S)
        for link in LINK.findall(prose):
            copy_with_all_that_it_links((path.parent / link).resolve())


def read(package: str) -> griffe.Module:
    return griffe.load(package, search_paths=[ROOT, ROOT / "backends"], allow_inspection=False)


def public_names(package: griffe.Module) -> Iterator[str]:
    """What it exports, and what its public modules define."""
    yield from (f"{package.name}.{name}" for name in package.exports)
    for module in (module for module in package.modules.values() if module.name[0] != "_"):
        own = (member for member in module.members.values() if not member.is_alias)
        yield from (member.path for member in own if member.name[0] != "_")


def reference_of(package: griffe.Module) -> Iterator[str]:
    """An adapter's rule functions share the core's docstrings, so each is a link to that."""
    own = (member for member in package.members.values() if not member.is_alias)
    rules = {
        each.path: each.name
        for each in own
        if str(getattr(each, "value", "")).startswith("native(")
    }
    yield f"## {package.name}"
    if rules:
        links = (
            f'<span id="{path}"></span>[`{name}`][clipcore.{name}]' for path, name in rules.items()
        )
        yield f"These take the arguments of their namesakes in `clipcore`: {', '.join(links)}."
    yield from (f"::: {name}" for name in public_names(package) if name not in rules)


def help_of_the_commands() -> Iterator[str]:
    sys.path.insert(0, str(ROOT))
    from clipcore._cli._main import parser

    top = parser()
    (commands,) = (each for each in top._actions if isinstance(each, argparse._SubParsersAction))
    yield "## Commands"
    for command in commands.choices.values():
        command.formatter_class = lambda prog: argparse.HelpFormatter(prog, width=88)
        yield f"### `{command.prog}`\n\n```text\n{command.format_help()}```"


if __name__ == "__main__":
    main()
