"""Telling from its name what a column holds."""

import re
from functools import lru_cache

_GRADIENT_NORM = re.compile(
    r"\b(?:grad|gradient)s?(?:\b.*\b|l2)?norms?\b|\bg ?norm\b|\bnorm grad|\bgrdn\b"
)
# What clipcore's callbacks log. The slash tells it from a setting called `clip_norm`.
OWN_NORM = re.compile(r"(?:^|[/_ ])clip(_\d+)?/norm$", re.IGNORECASE)
_QUALIFIERS = frozenset(["train", "training", "total", "global", "l2", "2", "metrics", "raw"])
_OTHER_QUANTITY = re.compile(
    r"\b(?:\w*loss(?:es)?|param(?:eter)?s?|weights?|bias|acc|accuracy|lr|ppl|perplexity)\b"
)
_DERIVED = re.compile(
    r"\b(?:max|min|std|var|limit|thresh(?:old)?|ratio|time|scale|count|updates?|post|after"
    r"|(?:post)?clip(?:ped|ping)?)\b"
)
BEFORE_CLIPPING = re.compile(r"\b(?:pre|before|no|non|un) clip(?:ped|ping)?\b")
_RATE = re.compile(r"^(?:(?:train|trainer|optimizer|optim|charts) )?(?:lr|learning rate)\b")
_LOSS = re.compile(
    r"(?:(?:train|training|trainer|total|lm|reduced|step|batch|metrics) )*loss"
    r"(?: (?:train|training|step|total))?|trl"
)
_OUT_OF = re.compile(r" ?/ ?(?:max|total|num)[ _]?(?:step|iter|iteration)s$", re.IGNORECASE)
# The most trustworthy come first: W&B's own `_step` counts calls of `log`.
_STEPS = (
    re.compile(r"\b(?:global|optimizer|total) ?steps?$|\bnum updates$"),
    re.compile(r"^(?:(?:train|trainer|training|current) )?(?:step|iter|iteration)$"),
    re.compile(r"\b(?:total|num) timesteps$|^t env$"),
    re.compile(r"\bn ?updates$|^time iterations$"),
    re.compile(r"^(?:_step|steps|s|it|itr|iters|iterations|update|batch|batch idx)$"),
    re.compile(r"^(?:train )?clip steps$"),
)
_VAGUE_STEPS = 4
"""The rank of the names that may as well be settings or units."""
_STEP_IN_PROSE = re.compile(r"(?<!per) (?:step|iter|iteration)$", re.IGNORECASE)


@lru_cache(maxsize=4096)
def words(name: str) -> str:
    """`train/gradNorm` becomes `train grad norm`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name[-300:])
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def metric(name: str) -> str:
    # A W&B export puts the run's name first, and that can hold any word.
    return words(name.rpartition(" - ")[2])


def fit(name: str) -> int:
    """2 for a name that says gradient norm, 1 for a bare `norm`, and otherwise 0."""
    said = metric(name)
    if OWN_NORM.search(name.strip()):
        return 2
    if _OTHER_QUANTITY.search(said) or _DERIVED.search(BEFORE_CLIPPING.sub("", said)):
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
    said = "_step" if name == "_step" else metric(_OUT_OF.sub("", name))
    ranks = (rank for rank, pattern in enumerate(_STEPS) if pattern.search(said))
    return next(ranks, len(_STEPS) if _STEP_IN_PROSE.search(name) else None)


def is_heading(rank: int) -> bool:
    """Whether a step counter of this rank can stand for the lines below it."""
    return rank != _VAGUE_STEPS


def is_epoch(name: str) -> bool:
    return words(name) in ("epoch", "ep", "epch", "train epoch", "training epoch")


def quantity(name: str) -> str | None:
    """Returns "rate" for the learning rate and "loss" for the training loss."""
    said = metric(name)
    return "rate" if _RATE.search(said) else "loss" if _LOSS.fullmatch(said) else None


def is_wanted(name: str, column: str | None) -> bool:
    """Whether the norms might be under `name`, given the user's `--column`."""
    return fit(name) > 0 if column is None else words(name) == words(column)


def looks_like(name: str, chosen: str) -> bool:
    """Whether a column that was passed over could hold further gradient norms."""
    said = metric(name)
    alike = _GRADIENT_NORM.search(said) or said.endswith(f" {words(chosen)}")
    return name != chosen and bool(alike) and not _OTHER_QUANTITY.search(said)
