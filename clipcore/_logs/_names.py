"""Works out from a field's name what it holds, and which of several norms is the one to read.

Throughout, `column` is the user's `--column`, or None if the names alone are to decide. Most
patterns are matched against a name's lower-case words, as in `train grad norm`.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from clipcore._logs._files import LogError, quote_all

UNNAMED = "value"
"""The name of the field in a log that does not say what its numbers are."""

Role: TypeAlias = Literal["norm", "unnamed", "step", "epoch", "lr", "loss", "tag", "other"]
"""What a field holds. A "tag" names the unnamed value of its row, in a table of many metrics."""

_GRADIENT_NORM = re.compile(
    r"\b(?:grad|gradient)s?(?:\b.*\b|l2)?norms?\b|\bg ?norm\b|\bnorm grad|\bgrdn\b"
)
# clipcore's callbacks log `clip/norm`. The slash sets it apart from a setting called `clip_norm`.
_CLIPCORE_NORM = re.compile(r"(?:^|[/_ ])clip(_\d+)?/norm$", re.IGNORECASE)
_QUALIFIERS = frozenset(["train", "training", "total", "global", "l2", "2", "metrics", "raw"])
_OTHER_QUANTITY = re.compile(
    r"\b(?:\w*loss(?:es)?|param(?:eter)?s?|weights?|bias|acc|accuracy|lr|ppl|perplexity)\b"
)
_DERIVED = re.compile(
    r"\b(?:max|min|std|var|limit|thresh(?:old)?|ratio|time|scale|count|updates?|post|after"
    r"|(?:post)?clip(?:ped|ping)?)\b"
)
_BEFORE_CLIPPING = re.compile(r"\b(?:pre|before|no|non|un) clip(?:ped|ping)?\b")
_RAW = re.compile(rf"\b(?:raw|unclipped|preclip|before|orig(?:inal)?)\b|{_BEFORE_CLIPPING.pattern}")
_SECONDARY = re.compile(
    r"\b(?:mean|avg|average|median|ema|smooth(?:ed)?|running|moving|rms|peak|epoch|vs"
    r"|val|valid|validation|eval)\b"
)
_LR = re.compile(r"(?:(?:train|trainer|optimizer|optim|charts) )?(?:lr|learning rate)\b")
_LOSS = re.compile(
    r"(?:(?:train|training|trainer|total|lm|reduced|step|batch|metrics) )*loss"
    r"(?: (?:train|training|step|total))?|trl"
)
_OUT_OF_TOTAL = re.compile(r" ?/ ?(?:max|total|num)[ _]?(?:step|iter|iteration)s$", re.IGNORECASE)
# The most trustworthy step counters come first. W&B's `_step` only counts the calls of `log`.
_STEPS = (
    re.compile(r"\b(?:global|optimizer|total) ?steps?$|\bnum updates$"),
    re.compile(r"^(?:(?:train|trainer|training|current) )?(?:step|iter|iteration)$"),
    re.compile(r"\b(?:total|num) timesteps$|^t env$"),
    re.compile(r"\bn ?updates$|^time iterations$"),
    re.compile(r"^(?:_step|steps|s|it|itr|iters|iterations|update|batch|batch idx)$"),
    re.compile(r"^(?:train )?clip steps$"),
)
_STEP_IN_PROSE = re.compile(r"(?<!per) (?:step|iter|iteration)$", re.IGNORECASE)

VAGUE_STEP_RANK = 4
"""The rank of step counters such as `batch` or `s`, which may as well be settings or units."""


@lru_cache(maxsize=4096)
def classify(name: str, column: str | None) -> Role:
    if is_norm(name, column):
        return "norm"
    if name.strip().lower() == UNNAMED:
        return "unnamed"
    if step_rank(name) is not None:
        return "step"
    if _words(name) in ("epoch", "ep", "epch", "train epoch", "training epoch"):
        return "epoch"
    if _LR.match(_metric_words(name)):
        return "lr"
    if _LOSS.fullmatch(_metric_words(name)):
        return "loss"
    return "tag" if name.strip().lower() in ("tag", "key", "metric") else "other"


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    """Turn `train/gradNorm` into `train grad norm`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name[-300:])
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def _metric_words(name: str) -> str:
    """Return the words after `RUN - `. A W&B export starts so, and a run can have any name."""
    return _words(name.rpartition(" - ")[2])


def is_norm(name: str, column: str | None = None) -> bool:
    """Return True if the field may hold the norms to read."""
    return _norm_score(name) > 0 if column is None else _words(name) == _words(column)


def _norm_score(name: str) -> int:
    """Return 2 for a name that says gradient norm, 1 for a bare `norm`, and 0 for any other."""
    if _CLIPCORE_NORM.search(name.strip()):
        return 2
    words = _metric_words(name)
    if _OTHER_QUANTITY.search(words) or _DERIVED.search(_BEFORE_CLIPPING.sub("", words)):
        return 0
    if _GRADIENT_NORM.search(words):
        return 2
    return int(set(words.split()) - _QUALIFIERS == {"norm"})


def names_other_quantity(title: str) -> bool:
    """Return True if a file's name or title says that its numbers are not gradient norms."""
    _, is_download, tag = title.rpartition("-tag-")  # TensorBoard saves `run-RUN-tag-TAG`.
    return not is_norm(tag) if is_download else bool(_OTHER_QUANTITY.search(_words(title)))


def is_similar(name: str, chosen: str) -> bool:
    """Return True if a field that lost to `chosen` may hold further gradient norms."""
    words = _metric_words(name)
    is_alike = bool(_GRADIENT_NORM.search(words)) or words.endswith(f" {_words(chosen)}")
    return name != chosen and is_alike and not _OTHER_QUANTITY.search(words)


@lru_cache(maxsize=4096)
def step_rank(name: str) -> int | None:
    """Return the rank of a step counter, where 0 is the best, or None for any other field."""
    words = "_step" if name == "_step" else _metric_words(_OUT_OF_TOTAL.sub("", name))
    for rank, pattern in enumerate(_STEPS):
        if pattern.search(words):
            return rank
    return len(_STEPS) if _STEP_IN_PROSE.search(name) else None


class NormPriority(NamedTuple):
    """How surely a name means the norm of the whole gradient at each step, before clipping.

    Priorities compare as tuples, and the highest wins.

    Attributes:
        is_norm: False for unnamed numbers, which lose to any named norm.
        is_exact: True if the name is spelled exactly as `--column`.
        clipper: 2 for clipcore's first clipper, and 1 for a later one, which gets the gradients
            that the first has left. Any other field has 0.
        score: The result of `_norm_score`.
        is_primary: False for a mean, a peak, a value from evaluation and the like.
        is_raw: True if the name says that the norm is from before clipping.
        is_total: True if the name says that the norm is of all tensors.
        brevity: Minus the number of words, so that `grad_norm` beats `grad_norm/encoder`.
    """

    is_norm: bool
    is_exact: bool = False
    clipper: int = 0
    score: int = 0
    is_primary: bool = True
    is_raw: bool = False
    is_total: bool = False
    brevity: int = 0


def norm_priority(name: str, column: str | None) -> NormPriority:
    if column is not None:
        return NormPriority(is_norm(name, column), is_exact=name == column)
    words = _metric_words(name)
    clipper = 0
    if match := _CLIPCORE_NORM.search(name):
        clipper = 1 if match[1] else 2
    return NormPriority(
        is_norm(name),
        clipper=clipper,
        score=_norm_score(name),
        is_primary=not _SECONDARY.search(words),
        is_raw=bool(_RAW.search(words)),
        is_total=bool(re.search(r"\b(?:total|global)\b", words)),
        brevity=-len(words.split()),
    )


def check_no_tie(best: str, counts: Mapping[str, int], column: str | None) -> None:
    """Raise if another field is as likely as `best`. `counts` has each field's number of values."""
    tied = [name for name in counts if name == best or _is_tied(name, best, counts, column)]
    if len(tied) > 1:
        raise LogError(f"several columns fit: {quote_all(tied)}. Choose one with --column")


def _is_tied(name: str, best: str, counts: Mapping[str, int], column: str | None) -> bool:
    priority = norm_priority(name, column)._replace(brevity=0)
    best_priority = norm_priority(best, column)._replace(brevity=0)
    if priority < best_priority:
        # A word such as `total` does not outweigh a plain field that is logged far more often.
        is_plain = priority.score == best_priority.score and priority.is_primary
        is_frequent = counts[name] > 2 * counts[best]
        return column is None and is_plain and is_frequent and not best_priority.clipper
    words, best_words = _metric_words(name), _metric_words(best)
    if words == f"train {best_words}":  # fairseq logs the mean over an epoch under this name.
        return counts[name] >= counts[best]
    # A longer name such as `grad_norm/encoder` is a part of the best, but `grad_norm_1` is a peer.
    is_numbered = re.search(r"[ _.]\(?\d+\)?$", name) and words.rpartition(" ")[0] == best_words
    return bool(is_numbered) or not words.startswith(f"{best_words} ")
