"""A Griffe extension that turns the docstrings' plain-text conventions into Markdown."""

import re
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.M)
_MENTION = re.compile(r"(?<=s in )`(?!exclude)(\w+)`")  # "As in `clip_norm`."
_PAGE = re.compile(r"\bdocs/(\w+\.md)")


class AsMarkdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            if obj.path.startswith("clipcore."):
                text = _MENTION.sub(r"[`\1`][clipcore.\1]", text)
            obj.docstring.value = _PAGE.sub(r"[\g<0>](\1)", text)
