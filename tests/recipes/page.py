"""Runs the code of docs/recipes.md, one section at a time."""

import re
import sys
import types
from pathlib import Path

TEXT = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()


def sections():
    """The code under each heading that has any."""
    parts = [part.partition("\n") for part in re.split(r"^## ", TEXT, flags=re.M)]
    found = {
        head: re.findall(r"^```python\n(.*?)^```", body, re.M | re.S) for head, _, body in parts
    }
    return {heading: "\n".join(blocks) for heading, blocks in found.items() if blocks}


def run(heading):
    # Dataclasses and pickles look their module up by name.
    module = sys.modules["recipe"] = types.ModuleType("recipe")
    exec(compile(sections()[heading], f"recipes.md: {heading}", "exec"), vars(module))
    return module
