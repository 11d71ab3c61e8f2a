"""The settings of recovery."""

import functools
import os
from dataclasses import asdict, dataclass
from typing import Any, Literal

from clipcore import _settings


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """How a guard brings a failing run back. `recover=True` means `Recovery()`.

    Args:
        every: Steps between snapshots. `"auto"` is 20 at first, doubles at step 2,000 and whenever
            the run has doubled since, and stops at 640. A snapshot has to prove itself for at least
            8 steps, so fewer than that count as 8.
        folder: Keeps the snapshots on disk, in files without a name that vanish with the process.
            The default is host memory.
        rate_cut: Multiplies the learning rate if trouble returns after a rollback. The rate climbs
            back while the run is calm. With 1 it is never cut.
        max_rollbacks: After this many without progress, more trouble raises `FloatingPointError`.

    >>> import clipcore
    >>> clipcore.Recovery(every=100)
    Recovery(every=100, folder=None, rate_cut=0.3, max_rollbacks=10)
    """

    __module__ = "clipcore"  # So that a pickle names nothing that can move.

    every: int | Literal["auto"] = "auto"
    folder: str | os.PathLike[str] | None = None
    rate_cut: float = 0.3
    max_rollbacks: int = 10

    def __post_init__(self) -> None:
        if isinstance(self.every, str) and self.every != "auto":
            raise _settings.invalid("every", self.every, "'auto' or a number of steps")
        if not (
            self.folder is None or (isinstance(self.folder, str | os.PathLike) and self.folder)
        ):
            raise _settings.invalid("folder", self.folder, "a path or None")
        expected = "a number above 0 and at most 1"
        _settings.store(
            self,
            every="auto" if self.every == "auto" else _settings.count("every", self.every, 1),
            folder=self.folder and os.fspath(self.folder),
            rate_cut=_settings.number("rate_cut", self.rate_cut, expected, lambda v: 0 < v <= 1),
            max_rollbacks=_settings.count("max_rollbacks", self.max_rollbacks, 1),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Recovery, **asdict(self)), ()


def checked_recovery(recover: object) -> Recovery | None:
    if isinstance(recover, bool):
        return Recovery() if recover else None
    if not isinstance(recover, Recovery):
        raise TypeError(f"recover must be True, False or a clipcore.Recovery, got {recover!r}")
    return recover
