"""MkDocs hooks: pages that live outside docs/, and a reference that cannot miss a public name."""

import argparse
import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
PACKAGES = ["clipcore", *sorted(path.name for path in ROOT.glob("backends/clipcore_*"))]
FROM_THE_ROOT = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
UNSEARCHED = "---\nsearch: {exclude: true}\n---\n"
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Links are written for the repository. Whatever they lead to there becomes a page."""
    pages = {f"docs/{file.src_uri}": file for file in files.documentation_pages()}
    for path, uri in FROM_THE_ROOT.items():
        pages[path] = File.generated(config, uri, content=(ROOT / path).read_text("utf-8"))
        files.append(pages[path])

    def on_the_site(path: str) -> str:
        if path in FROM_THE_ROOT or path.startswith("docs/"):
            return FROM_THE_ROOT.get(path) or path.removeprefix("docs/")
        uri = f"files/{path}.md"
        if (ROOT / path).is_file() and uri not in files.src_uris:
            code = f"````{Path(path).suffix[1:]}\n{(ROOT / path).read_text('utf-8')}````"
            files.append(File.generated(config, uri, content=f"{UNSEARCHED}# `{path}`\n\n{code}"))
        return uri

    def relinked(path: str, page: File) -> str:
        def moved(link: re.Match[str]) -> str:
            target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
            return posixpath.relpath(on_the_site(target), posixpath.dirname(page.src_uri) or ".")

        prose_and_code = re.split(r"(^```.*?^```)", page.content_string, flags=re.M | re.S)
        prose_and_code[::2] = [LINK.sub(moved, prose) for prose in prose_and_code[::2]]
        return "".join(prose_and_code)

    for path, page in pages.items():
        page.content_string = relinked(path, page)


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    markdown = re.sub(r"<!-- rules of (\w+) -->", lambda found: _rule_links(found[1]), markdown)
    return re.sub(r"<!-- commands -->", lambda _: "\n".join(_command_help()), markdown)


def on_post_build(config: MkDocsConfig) -> None:
    pages = Path(config.site_dir, "reference").rglob("*.html")
    shown = {name for page in pages for name in re.findall(r'id="(.*?)"', page.read_text("utf-8"))}
    if missing := sorted({name for package in PACKAGES for name in _public(package)} - shown):
        raise PluginError(f"the reference lacks {missing}: each needs a docstring and a `:::` line")


def _read(package: str) -> griffe.Module:
    return griffe.load(package, search_paths=[ROOT, ROOT / "backends"], allow_inspection=False)


def _public(package: str) -> Iterator[str]:
    """What it exports, and what its public modules define."""
    top = _read(package)
    yield from (f"{package}.{name}" for name in top.exports)
    for module in (module for module in top.modules.values() if module.name[0] != "_"):
        own = (member for member in module.members.values() if not member.is_alias)
        yield from (member.path for member in own if member.name[0] != "_")


def _rule_links(adapter: str) -> str:
    """An adapter's rule functions share the core's docstrings, so each is a link to that."""
    own = (member for member in _read(adapter).members.values() if not member.is_alias)
    names = [each.name for each in own if str(getattr(each, "value", "")).startswith("native(")]
    return ", ".join(
        f'<span id="{adapter}.{name}"></span>[`{name}`][clipcore.{name}]' for name in sorted(names)
    )


def _command_help() -> Iterator[str]:
    sys.path.insert(0, str(ROOT))
    from clipcore._cli._main import parser

    top = parser()
    (commands,) = (each for each in top._actions if isinstance(each, argparse._SubParsersAction))
    for command in (top, *commands.choices.values()):
        command.formatter_class = lambda prog: argparse.HelpFormatter(prog, width=88)
        yield f"## `{command.prog}`\n\n```text\n{command.format_help()}```\n"
