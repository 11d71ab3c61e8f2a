"""A progress bar on standard error, drawn only on a terminal."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from clipcore._replay._whole_log import Progress

_CELLS = 20


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    # A line that wraps could not be drawn over.
    width = max(shutil.get_terminal_size().columns - 1, 1)
    shown = ""

    def draw(share: float) -> None:
        nonlocal shown
        line = f"[{'#' * int(share * _CELLS):<{_CELLS}}] {share:4.0%} {label}"[:width]
        if line != shown:
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        shown = line

    draw(0)
    try:
        yield draw
    finally:
        print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)
