"""Choosing among several columns that all name a gradient norm."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from clipcore._logs._names import BEFORE_CLIPPING, OWN_NORM, fit, metric
from clipcore._logs._records import LogError, listed, quoted

_RAW = re.compile(rf"\b(?:raw|unclipped|preclip|before|orig(?:inal)?)\b|{BEFORE_CLIPPING.pattern}")
_OF_THE_WHOLE = re.compile(r"\b(?:total|global)\b")
_SECONDARY = re.compile(
    r"\b(?:mean|avg|average|median|ema|smooth(?:ed)?|running|moving|rms|peak|epoch|vs"
    r"|val|valid|validation|eval)\b"
)


class Merit(NamedTuple):
    """How surely a name means the whole gradient's norm at each step, before clipping."""

    is_asked_for: bool = False
    own: int = 0
    """2 for clipcore's first clipper, and 1 for a later one, which sees what the first left."""
    fit: int = 0
    is_primary: bool = True
    is_raw: bool = False
    is_total: bool = False
    brevity: int = 0


def merit(name: str, column: str | None) -> Merit:
    if column is not None:
        return Merit(is_asked_for=name == column)
    said = metric(name)
    own = OWN_NORM.search(name)
    return Merit(
        own=0 if own is None else 1 if own[1] else 2,
        fit=fit(name),
        is_primary=not _SECONDARY.search(said),
        is_raw=bool(_RAW.search(said)),
        is_total=bool(_OF_THE_WHOLE.search(said)),
        brevity=-len(said.split()),
    )


def check_rivals(best: str, counts: Mapping[str, int], column: str | None) -> None:
    """Refuse to read `best` if another of the columns, with `counts` values, is as likely."""
    rivals = [name for name in counts if name == best or _rivals(name, best, counts, column)]
    if len(rivals) > 1:
        raise LogError(f"several columns fit: {listed(rivals)}. Choose one with --column")


def _rivals(name: str, best: str, counts: Mapping[str, int], column: str | None) -> bool:
    its, to_beat = (merit(each, column)._replace(brevity=0) for each in (name, best))
    if its < to_beat:
        # A word such as `total` does not outweigh a plain column that is logged far more often.
        is_plain = its.fit == to_beat.fit and its.is_primary and not to_beat.own
        return column is None and is_plain and counts[name] > 2 * counts[best]
    said = metric(name)
    plain = metric(best)
    if said == f"train {plain}":  # fairseq's mean over an epoch.
        return counts[name] >= counts[best]
    is_second_copy = re.search(r"[ _.]\(?\d+\)?$", name) and said.rpartition(" ")[0] == plain
    return bool(is_second_copy) or not said.startswith(f"{plain} ")


def none_fits(every: Sequence[str], column: str | None) -> LogError:
    if not every:
        return LogError(
            "found no gradient norms: expected a header with rows of numbers below it, JSON, "
            "fields such as 'grad_norm: 1.3', or one number a line"
        )
    found = listed(sorted(every, key=lambda name: "norm" not in name.lower()))
    if column is not None:
        return LogError(f"found no numbers under {quoted(column)}. The log has {found}")
    return LogError(
        f"found no column of gradient norms among {found}. If one of them holds the norm before "
        "clipping, name it with --column"
    )
