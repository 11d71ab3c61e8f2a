"""What becomes of a step with a NaN or inf."""

from typing import NamedTuple

from clipcore._engine._resolved_rule import Needs
from clipcore._types import Nonfinite

NONFINITE_MESSAGE = "a gradient holds NaN or inf"
BAD_UPDATE_MESSAGE = "the optimizer made NaN or inf of finite gradients, which was not applied"
MAX_SKIPPED_IN_A_ROW = 100
SCHEDULE_FREE_MESSAGE = (
    "a schedule-free optimizer keeps its own copy of the weights, which the bound on updates does "
    "not reach. Wherever the bound acts, the weights for evaluation go wrong: use spike_guard()"
)


class Policy(NamedTuple):
    """What a rule's `nonfinite` comes to in one adapter."""

    on_bad_step: Nonfinite
    """Never "auto"."""
    may_skip: bool
    """Whether the adapter has to look at a step's `skip` flag."""
    steady_norms: str
    """As in `Needs`."""
    raises: bool
    may_stop: bool
    """Whether anything can keep the optimizer from stepping."""


def choose_policy(nonfinite: Nonfinite, needs: Needs, way_to_skip: str | None) -> Policy:
    if nonfinite == "auto":
        nonfinite = "skip" if way_to_skip is None else "keep"
    if needs.update and way_to_skip is not None:
        raise ValueError(f"{needs.update} needs the optimizer, to bound its update: {way_to_skip}")
    skipper = needs.skip or ("nonfinite='skip'" if nonfinite == "skip" else "")
    if skipper and way_to_skip is not None:
        raise ValueError(f"{skipper} needs the optimizer, to skip its step: {way_to_skip}")
    may_skip = bool(skipper)
    raises = nonfinite == "raise"
    return Policy(nonfinite, may_skip, needs.steady_norms, raises, may_skip or raises)
