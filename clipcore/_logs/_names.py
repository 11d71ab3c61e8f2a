"""Telling from its name what a column holds."""

import re
from collections.abc import Sequence
from functools import lru_cache

from clipcore._logs._records import LogError, listed, quoted

_GRADIENT_NORM = re.compile(r"\b(?:grad|gradient)s?(?:\b.*\b|l2)?norms?\b|\bg ?norm\b|\bnorm grad")
_QUALIFIERS = frozenset(["train", "training", "total", "global", "l2", "2", "metrics", "raw"])
_OTHER_QUANTITY = re.compile(
    r"\b(?:\w*loss(?:es)?|param(?:eter)?s?|weights?|bias|acc|accuracy|lr|ppl|perplexity)\b"
)
_DERIVED = re.compile(
    r"\b(?:max|min|std|var|limit|thresh(?:old)?|ratio|time|scale|count|updates?|post|after"
    r"|clip(?:ped|ping)?)\b"
)
_BEFORE_CLIPPING = re.compile(r"\b(?:pre|before|no|non|un) clip(?:ped|ping)?\b")
# The most trustworthy come first: W&B's own `_step` counts calls of `log`.
_STEPS = (
    re.compile(r"\b(?:global|optimizer|total) ?steps?$|\bnum updates$"),
    re.compile(r"^(?:(?:train|trainer|training|current) )?(?:step|iter|iteration)$"),
    re.compile(r"^(?:_step|steps|s|it|itr|iters|iterations|update|batch|batch idx)$"),
)
_STEP_IN_PROSE = re.compile(r"(?<!per) (?:step|iter|iteration)$", re.IGNORECASE)


@lru_cache(maxsize=4096)
def words(name: str) -> str:
    """`train/gradNorm` becomes `train grad norm`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name[-300:])
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def _metric(name: str) -> str:
    # A W&B export puts the run's name first, and that can hold any word.
    return words(name.rpartition(" - ")[2])


def fit(name: str) -> int:
    """2 for a name that says gradient norm, 1 for a bare `norm`, and otherwise 0."""
    said = _metric(name)
    if _OTHER_QUANTITY.search(said) or _DERIVED.search(_BEFORE_CLIPPING.sub("", said)):
        return 0
    if _GRADIENT_NORM.search(said):
        return 2
    return int(set(said.split()) - _QUALIFIERS == {"norm"})


def names_something_else(label: str) -> bool:
    """Whether a file's name or title says that its unnamed numbers are no gradient norms."""
    # TensorBoard names a download `run-RUN-tag-TAG`.
    _, tagged, tag = label.rpartition("-tag-")
    return not fit(tag) if tagged else bool(_OTHER_QUANTITY.search(words(label)))


def step_rank(name: str) -> int | None:
    """For a step counter, a number that is lower for a better one."""
    said = "_step" if name == "_step" else _metric(name)
    ranks = (rank for rank, pattern in enumerate(_STEPS) if pattern.search(said))
    return next(ranks, len(_STEPS) if _STEP_IN_PROSE.search(name) else None)


def is_epoch(name: str) -> bool:
    return words(name) in ("epoch", "ep", "train epoch", "training epoch")


def is_wanted(name: str, column: str | None) -> bool:
    """Whether the norms might be under `name`, given the user's `--column`."""
    return fit(name) > 0 if column is None else words(name) == words(column)


def looks_like(name: str, chosen: str) -> bool:
    """Whether a column that was passed over could hold further gradient norms."""
    said = _metric(name)
    alike = _GRADIENT_NORM.search(said) or said.endswith(f" {words(chosen)}")
    return name != chosen and bool(alike) and not _OTHER_QUANTITY.search(said)


def choose(wanted: Sequence[str], every: Sequence[str], column: str | None) -> str:
    """The one of the `wanted` names to read."""
    if column is None:
        best = max(map(fit, wanted), default=0)
        wanted = [name for name in wanted if fit(name) == best]
    elif column in wanted:
        return column
    if len(wanted) == 1:
        return wanted[0]
    if wanted:
        raise LogError(f"several columns fit: {listed(wanted)}. Choose one with --column")
    if not every:
        raise LogError(
            "found no gradient norms: expected a header with rows of numbers below it, JSON, "
            "fields such as 'grad_norm: 1.3', or one number a line"
        )
    found = listed(sorted(every, key=lambda name: "norm" not in name.lower()))
    if column is not None:
        raise LogError(f"found no numbers under {quoted(column)}. The log has {found}")
    raise LogError(
        f"found no column of gradient norms among {found}. If one of them holds the norm before "
        "clipping, name it with --column"
    )
