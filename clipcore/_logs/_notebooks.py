"""Saved Jupyter notebooks, whose log is what their cells printed."""

import io
from collections.abc import Iterator
from typing import Any

from clipcore._logs._records import LogError
from clipcore._logs._source import Source
from clipcore._logs._text import Text


def is_notebook(document: Any) -> bool:
    return isinstance(document, dict) and "nbformat" in document and "cells" in document


def printed_by(notebook: dict[str, Any]) -> Text:
    content = "".join(_printed(notebook)).encode(errors="replace")
    if not content.strip():
        raise LogError("the notebook was saved without output; run it, and save it again")
    return Text(Source(io.BytesIO(content), len(content)))


def _printed(document: dict[str, Any]) -> Iterator[str]:
    """A cell's source is left out, since a setting there can look like a logged norm."""
    try:
        for cell in document["cells"]:
            # A line can be split between two outputs of one cell.
            text = "".join("".join(output.get("text", "")) for output in cell.get("outputs", ()))
            if text:
                yield text.removesuffix("\n") + "\n"
    except (AttributeError, TypeError):
        raise LogError("the notebook is damaged: its cells are not as Jupyter saves them") from None
