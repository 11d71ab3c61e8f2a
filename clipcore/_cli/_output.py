"""Produces the command's output other than text: JSON, pictures, files and the progress bar.

The checks run before the work, so that a mistake in an option does not cost a long replay.
"""

import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def to_json(data: object) -> str:
    """Return strict JSON, which has no NaN or inf. NumPy arrays become lists."""
    return json.dumps(data, indent=2, allow_nan=False, default=np.ndarray.tolist)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share of the work that is done.

    The bar is drawn only if standard error is a terminal and tqdm is installed.
    """
    if not (sys.stderr.isatty() and find_spec("tqdm")):
        yield lambda share: None
        return
    from tqdm import tqdm  # type: ignore[import-untyped]

    layout = "{l_bar}{bar}| {remaining}"
    with tqdm(desc=label, total=100, bar_format=layout, leave=False, mininterval=0) as bar:
        yield lambda share: bar.update(int(100 * share) - bar.n)


def check_plot(path: Path | None) -> None:
    """Raise if a picture is asked for that cannot be drawn."""
    if path is None:
        return
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot {path}: the name must end in one of {', '.join(_PLOT_SUFFIXES)}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise ValueError("--plot needs the extra clipcore[plot]: pip install matplotlib") from None


def encode_figure(figure: "Figure", path: Path) -> bytes:
    """Return the figure as a file of the type that the suffix of `path` names."""
    import matplotlib

    buffer = io.BytesIO()
    # Matplotlib is slow on a jagged line of a million points, or fails, unless it draws in chunks.
    with matplotlib.rc_context({"agg.path.chunksize": 10_000}):
        figure.savefig(buffer, format=path.suffix.lower()[1:], dpi=110)
    return buffer.getvalue()


def check_targets(targets: Iterable[Path | None], inputs: Sequence[Path]) -> None:
    """Raise if a target cannot be written or is an input. No `inputs` means standard input."""
    # Files are compared by identity, since a disk that ignores letter case has many names for one.
    input_stats = [path.stat() for path in inputs]
    if not inputs:
        with contextlib.suppress(OSError, ValueError):  # Standard input need not be a file.
            input_stats = [os.fstat(sys.stdin.fileno())]
    earlier: set[Path] = set()
    for target in filter(None, targets):
        real = Path(os.path.realpath(target))
        if real in earlier:
            raise ValueError(f"cannot write {target}: it is given for both --plot and --save-state")
        if real.exists() and any(os.path.samestat(real.stat(), stat) for stat in input_stats):
            raise ValueError(f"cannot write {target}: it is the input itself")
        if not real.parent.is_dir():
            raise ValueError(f"cannot write {target}: there is no folder {target.parent}")
        if target.exists() and not target.is_file():
            raise ValueError(f"cannot write {target}: it is a folder or a device, not a file")
        earlier.add(real)


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write all files or none. No file is replaced until each is on disk under another name."""
    drafts: dict[Path, Path] = {}
    try:
        for target, data in contents.items():
            real = Path(os.path.realpath(target))
            drafts[real] = real.with_name(f".clipcore-{os.getpid()}-{len(drafts)}.tmp")
            drafts[real].write_bytes(data)
        for target, draft in drafts.items():
            draft.replace(target)
    except OSError as error:
        raise ValueError(f"cannot write {target}: {error.strerror or error}") from None
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()
