"""What a saved monitor or guard says of its run: a verdict, and the events behind it."""

from collections.abc import Mapping
from typing import Any

from clipcore._report._monitor import monitors_in_state
from clipcore._report._summary import summary_of
from clipcore._report._text import render


def report_as_text(state: Mapping[str, Any]) -> str:
    return render({"monitors": [*map(summary_of, monitors_in_state("", state))], "notes": []})
