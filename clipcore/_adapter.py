"""The one door: of the core, an adapter imports `clipcore` and this module, and nothing else.

To run a step, an adapter describes the tensors in a `Layout`, binds the rule to it, composes `Ops`
and calls `clip_step`. docs/architecture.md shows how each adapter does that.
"""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from clipcore._engine._bound import BoundRule, Needs, Recorded, Row
from clipcore._engine._event_log import EventLog
from clipcore._engine._float_step import FloatStep, LateLimit
from clipcore._engine._gradients import Gradients
from clipcore._engine._layout import PLACEHOLDER, UNKNOWN, Layout, Shape, first_listings, unwrapped
from clipcore._engine._metrics import MetricNames, metrics
from clipcore._engine._notices import STEPS_PER_CHECK, Notices
from clipcore._engine._policy import (
    BAD_UPDATE_MESSAGE,
    NONFINITE_MESSAGE,
    SCHEDULE_FREE_MESSAGE,
    Policy,
    choose_policy,
)
from clipcore._engine._recording import Recording
from clipcore._engine._stacks import NO_STACKED_PART, Stacks, checked_stacked
from clipcore._engine._state import State, cast_state, with_record_of
from clipcore._engine._step import Outcome, clip_step
from clipcore._engine._update import Update, UpdateOutcome
from clipcore._errors import warn
from clipcore._guard._backend import Backend, PendingStats, PreparedSnapshot
from clipcore._guard._checks import SAMPLE_SIZE, WeightStats
from clipcore._guard._compiled_backend import AnotherRunError, CompiledRun
from clipcore._guard._compiled_guard import CompiledGuard
from clipcore._guard._controller import Controller
from clipcore._guard._extents import Extent, Extents
from clipcore._guard._jax_arrays import JaxArrays
from clipcore._guard._log import GuardLog, OnEvent, SavedGuard, checked_on_event, rule_for_guard
from clipcore._guard._nan_origin import (
    MOST_ROWS,
    BadStepEvidence,
    CannotReplay,
    Origin,
    Where,
    first_among_ranks,
    origin_of,
)
from clipcore._guard._programs import factor_of_step, fingerprint, fingerprinted, vector_of_norms
from clipcore._guard._rate_limit import holds_ones
from clipcore._guard._settings import RATE_THRESHOLDS, GuardSettings
from clipcore._guard._slots import FileSlot, Slot, prepare_folder
from clipcore._guard._step_stats import Findings, StepStats
from clipcore._guard._tensors import Pieces, Places, Program, Tensors
from clipcore._guard._unchecked import Checklist, UpdateChecks, may_leave_unchecked
from clipcore._guard._writes import (
    FIRST_HABIT,
    FIRST_JUMP_COUNT,
    HABITUAL,
    LARGEST_REPAIRED_BUFFER,
    FrozenWeights,
    WriteDetector,
    is_buffer_ruined,
    is_corrupt,
    next_habit,
)
from clipcore._numerics import filled_like, narrowed
from clipcore._ops import Ops
from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Formula, Kernels, entry, unsafe_positions
from clipcore._ops._numpy import NUMPY_ARRAYS, NUMPY_OPS
from clipcore._ops._ranks import Ranks, Reduction, ShardedRanks, Sharding, Split
from clipcore._ops._storage import Storage, careful_norm, product
from clipcore._ops._xla import xla_ops
from clipcore._ops._xla_stacks import Stack, StackedKernels
from clipcore._replay import check_norms_suffice
from clipcore._report import report_as_text
from clipcore._report._during_run import Diagnosis, DueChecks
from clipcore._report._optax_runs import Run, Runs
from clipcore._report._reporter import Reporter
from clipcore._rules._monitor import monitor
from clipcore._rules._norm import spike_guard
from clipcore._rules._rule import CRITERIA, PRESETS, RESPONSES, Rule, call_arguments, checked_rule
from clipcore._rules._schedules import at_step
from clipcore._rules._text import parse_rule
from clipcore._stateful import StatefulClipper
from clipcore._types import Axes, DType, History, Tensor

# fmt: off
__all__ = [  # noqa: RUF022
    # Exporting rules, and naming them in files
    "Rule", "require", "native", "checked_rule", "call_behind", "built_in", "rule_for_callback",
    "warn",
    # Describing the tensors
    "Layout", "Shape", "UNKNOWN", "PLACEHOLDER", "first_listings", "unwrapped", "Stacks",
    "checked_stacked", "NO_STACKED_PART", "Stack", "StackedKernels",
    # Running a step
    "bind", "BoundRule", "Needs", "policy_of", "Policy", "NONFINITE_MESSAGE", "clip_step",
    "Outcome", "Gradients", "Reporter", "STEPS_PER_CHECK", "Update", "UpdateOutcome",
    "BAD_UPDATE_MESSAGE", "check_norms_suffice", "at_step",
    # Noticing that a run has stopped learning
    "Notices", "Diagnosis", "Run", "Runs", "DueChecks", "SCHEDULE_FREE_MESSAGE", "WeightStats",
    "SAMPLE_SIZE",
    # Guarding a run
    "rule_for_guard", "GuardSettings", "factor_of_step", "RATE_THRESHOLDS",
    "holds_ones", "checked_on_event", "OnEvent", "Controller", "Backend",
    "PendingStats", "StepStats", "Findings", "GuardLog", "SavedGuard", "report_as_text",
    "UpdateChecks", "Checklist", "may_leave_unchecked",
    # Finding writes and corruption
    "WriteDetector", "FrozenWeights", "is_corrupt", "Extent", "Extents", "is_buffer_ruined",
    "next_habit", "FIRST_HABIT", "HABITUAL", "FIRST_JUMP_COUNT", "LARGEST_REPAIRED_BUFFER",
    # Tracing a NaN
    "Origin", "Where", "MOST_ROWS", "first_among_ranks", "BadStepEvidence", "origin_of",
    "CannotReplay",
    # Keeping snapshots
    "PreparedSnapshot", "Slot", "FileSlot", "prepare_folder",
    # Guarding compiled steps
    "CompiledGuard", "CompiledRun", "AnotherRunError", "Places", "Tensors", "Pieces", "Program",
    "JaxArrays", "Recording", "vector_of_norms", "fingerprint", "fingerprinted",
    # Keeping state
    "StatefulClipper", "State", "cast_state", "MetricNames", "metrics", "EventLog",
    "Recorded", "Row", "FloatStep", "LateLimit", "with_record_of",
    # The three interfaces, ready-made forms of them, and help with writing others
    "Ops", "Arrays", "Kernels", "Storage", "Ranks", "ShardedRanks", "Sharding", "Split",
    "Reduction", "NUMPY_ARRAYS", "NUMPY_OPS", "xla_ops", "Tensor", "Axes", "DType", "Formula",
    "History",
    "careful_norm", "entry", "filled_like", "narrowed", "product", "unsafe_positions",
]
# fmt: on

P = ParamSpec("P")
T = TypeVar("T")


def require(adapter: str, extra: str, *frameworks: str) -> None:
    for framework in frameworks:
        if importlib.util.find_spec(framework) is None:
            raise ModuleNotFoundError(
                f"{adapter} needs {framework}. Install the extra clipcore[{extra}]: in a checkout "
                f'of clipcore, pip install ".[{extra}]"',
                name=framework,
            )


def native(preset: Callable[P, Rule], adapt: Callable[[Rule], T]) -> Callable[P, T]:
    """`preset` with the same arguments and docstring, returning an adapter's own object."""

    @functools.wraps(preset)
    def build(*args: P.args, **kwargs: P.kwargs) -> T:
        return adapt(preset(*args, **kwargs))

    returned = adapt if isinstance(adapt, type) else inspect.signature(adapt).return_annotation
    build.__module__ = adapt.__module__.partition(".")[0]
    build.__annotations__ = {**preset.__annotations__, "return": returned}
    vars(build)["__signature__"] = inspect.signature(preset).replace(return_annotation=returned)
    return build


def rule_for_callback(given: Rule | str | None) -> Rule:
    """Text is as for `--rule`, so that a YAML file or a flag can choose the rule."""
    if isinstance(given, str):
        return parse_rule(given, "the rule")
    return monitor(spike_guard()) if given is None else given


def bind(rule: Rule, layout: Layout) -> BoundRule:
    """Bound to `UNKNOWN`, a rule says what it needs, and runs if that is not the layout."""
    return rule._bind(layout)


def policy_of(rule: Rule, needs: Needs, way_to_skip: str | None) -> Policy:
    """`way_to_skip` is None where the optimizer is at hand, and otherwise says how to get it."""
    return choose_policy(rule.nonfinite, needs, way_to_skip)


def call_behind(rule: Rule) -> tuple[str, dict[str, Any]]:
    """The name and the settings from which `built_in(name)(**settings)` builds `rule` again."""
    return rule._call()


def built_in(name: str) -> Callable[..., Any] | None:
    """The preset, criterion or response of this name: all of clipcore that a file may name."""
    if name not in PRESETS:
        return CRITERIA.get(name) or RESPONSES.get(name)

    def build(**by_name: Any) -> Rule:
        args, kwargs = call_arguments(name, by_name)
        return PRESETS[name](*args, **kwargs)

    return build
