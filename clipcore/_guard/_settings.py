"""A guard's settings: those that users give, its default rule, and its tuned thresholds."""

import functools
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from clipcore import _settings
from clipcore._rules._clip_update import step_guard
from clipcore._rules._monitor import monitor
from clipcore._rules._parser import parse_rule
from clipcore._rules._rule import HoldsRule, Rule, extract_rule, resolve_rule


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """How a guard brings a failing run back. `recover=True` means `Recovery()`.

    Args:
        every: Steps between snapshots. `"auto"` is 20 at first, doubles at step 2,000 and whenever
            the run has doubled since, and stops at 640. It is longer where snapshots would take
            over a hundredth of the run's time. A snapshot has to prove itself for at least
            8 steps, so fewer than that count as 8.
        folder: Keeps the snapshots on disk, in files without a name that vanish with the process.
            The default is host memory.
        rate_cut: Multiplies the learning rate if a fault returns after a rollback. The learning
            rate climbs back while the run is healthy. If this is 1, no rollback changes it.
        max_rollbacks: After this many rollbacks without progress, more NaN or inf raises
            `FloatingPointError`, and a rising loss is left alone.

    >>> import clipcore
    >>> clipcore.Recovery(every=100)
    Recovery(every=100, folder=None, rate_cut=0.3, max_rollbacks=10)
    """

    __module__ = "clipcore"  # Pickles then hold the public name, which never moves.

    every: int | Literal["auto"] = "auto"
    folder: str | os.PathLike[str] | None = None
    rate_cut: float = 0.3
    max_rollbacks: int = 10

    def __post_init__(self) -> None:
        if isinstance(self.every, str) and self.every != "auto":
            raise _settings.invalid("every", self.every, "'auto' or a number of steps")
        is_path = isinstance(self.folder, str | os.PathLike) and self.folder
        if not (is_path or self.folder is None):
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


class GuardSettings(NamedTuple):
    """What a guard does beyond its rule. `recovery` is None if it never rolls back."""

    recovery: Recovery | None
    limits_lr: bool

    @staticmethod
    def from_arguments(recover: object, limit_rate: object) -> "GuardSettings":
        """Build the settings from the arguments of a public `Guard`, or raise `TypeError`."""
        if not isinstance(recover, bool | Recovery):
            raise TypeError(f"recover must be True, False or a clipcore.Recovery, got {recover!r}")
        if not isinstance(limit_rate, bool):
            raise TypeError(f"limit_rate must be True or False, got {limit_rate!r}")
        return GuardSettings(Recovery() if recover is True else recover or None, limit_rate)

    def as_arguments(self) -> str:
        """Return the settings as they appear in a guard's `repr`."""
        arguments = f"recover={self.recovery or False!r}"
        return arguments if self.limits_lr else f"{arguments}, limit_rate=False"


_RULE_WITH_MOMENTUM = monitor(step_guard())
_RULE_WITHOUT_MOMENTUM = monitor(step_guard(0.1))
"""Momentum averages away the noise of the gradients. Without it, a run that learns equally fast
takes steps that are about five times as long, and the usual bound costs it up to a tenth of its
learning. With momentum, this looser bound lets a ResNet diverge at 30 times its learning rate.
"""

CLIPPED_SGD_RULE = monitor(step_guard(10.0))
"""The default rule under `clipcore run` for SGD whose gradients the script clips.

Under SGD that clipping bounds the updates, and scripts are tuned with it: a learning rate of 20 and
a limit of 0.25 are usual for an LSTM. The usual bound cost such a run a tenth of its learning. This
one stops only absurd or non-finite updates, and can take over the usual one's state.
"""

_MAX_LOW_MOMENTUM = 0.5
_MOMENTUM_NAMES = ("momentum", "betas", "beta", "beta1", "beta_1", "b1")
_OPTIMIZERS_WITHOUT_MOMENTUM = ("ASGD", "Adadelta", "Adafactor", "Adagrad", "Ftrl")


def make_guard_rule(given: Rule | HoldsRule | str | None, *, has_momentum: bool = True) -> Rule:
    """Return the given rule, or else the default one, inside a monitor. Text is parsed first."""
    if given is None:
        return _RULE_WITH_MOMENTUM if has_momentum else _RULE_WITHOUT_MOMENTUM
    rule = parse_rule(given, "the rule") if isinstance(given, str) else extract_rule(given)
    return rule if resolve_rule(rule).is_monitor else monitor(rule)


def is_default_rule(text: str | None) -> bool:
    """Return whether this is the `repr` of a default rule. Each can load the other's state."""
    return text in (repr(_RULE_WITH_MOMENTUM), repr(_RULE_WITHOUT_MOMENTUM))


def sets_momentum(settings: Mapping[str, object]) -> bool:
    """Return whether any of an optimizer's settings is a momentum of more than 0.5."""
    return not all(_is_low(settings.get(name)) for name in _MOMENTUM_NAMES)


def uses_momentum(optimizer: object, settings: Mapping[str, object]) -> bool:
    """Return whether an optimizer with these settings has momentum, as an unknown one may."""
    if any(name in settings for name in _MOMENTUM_NAMES):
        return sets_momentum(settings)
    return all(kind.__name__ not in _OPTIMIZERS_WITHOUT_MOMENTUM for kind in type(optimizer).mro())


def _is_low(momentum: object) -> bool:
    """Return False also for a schedule or a tensor, whose value may change."""
    if isinstance(momentum, tuple | list) and momentum:
        momentum = momentum[0]
    return momentum is None or (isinstance(momentum, int | float) and momentum <= _MAX_LOW_MOMENTUM)


@dataclass(frozen=True)
class Thresholds:
    """The policy's constants. Those for corruption are in `_writes` and `_stats`."""

    # Snapshots
    first_interval: int = 20
    max_interval: int = 640
    intervals_per_run: int = 50
    """The interval doubles whenever the run is more than twice this many intervals long."""
    losses_before_trust: int = 8
    """A snapshot is trusted only after this many losses, which is as long as a rise can hide."""
    max_snapshot_age: int = 12
    """After this many intervals, a somewhat worse snapshot may replace the trusted one."""

    # The level of the loss
    level_losses: int = 7
    """The level is the median of this many losses, so that three bad batches do not move it."""
    window: int = 20
    """The best level and the usual size of a step are learned from windows of this many losses."""
    noise_margin: float = 1.3
    """This times the 90th percentile of the changes between losses is 3 standard deviations."""
    progress_margin: float = 0.1
    """The margin is at least this share of the loss's fall, as a loss near 0 has little noise."""

    # Rollbacks
    steps_before_rise: int = 10
    """The policy searches this many steps before a rise for its cause."""
    abnormal: float = 3.0
    """A gradient norm or a weight change is abnormal at this many times its usual size."""
    jump_margins: float = 3.0
    """The loss jumps if it goes from its best to this many margins above that in one step."""
    high_lr: float = 1.5
    """A learning rate is high at this many times the highest at which the run was healthy."""
    extreme_lr: float = 20.0
    """At this many times that learning rate, a rise is given no time to heal."""
    healing_losses: int = 30
    """A rise is healing as long as its height halves within every this many losses."""
    losses_after_rollback: int = 5
    """The median of this many losses shows whether a rollback has helped."""
    max_useless_rollbacks: int = 2
    nonfinite_steps: int = 3
    """This many non-finite steps in a row are rolled back if abnormal steps came first."""
    unexplained_nonfinite_steps: int = 20
    """This many are needed without such a cause, as the data or a loss scaler may be at fault."""

    # Data that ruins the model. "Progress" is how far the loss had fallen before it jumped.
    collapse: float = 0.1
    """Degenerate data takes the loss under this share of its level before the jump."""
    collapsed_losses: int = 3
    """This many such losses in a row are a collapse."""
    lost_after_collapse: float = 0.5
    """A collapse is rolled back if the loss then gives up this share of the progress."""
    untrained_band: float = 0.15
    """A loss is that of an untrained model within this share of the progress from the first."""
    dead_norm: float = 0.25
    dead_losses: int = 20
    """A model is dead after this many such losses, with `dead_norm` of the expected norm."""

    # The cut of the learning rate. Only snapshots trusted since the last rollback are counted.
    snapshots_for_progress: int = 10
    """This many snapshots count as progress, even if the loss has not fallen."""
    snapshots_to_forget: int = 50
    """After this many snapshots, the next rollback counts as a first one again."""
    snapshots_to_undo_cut: int = 8
    """The learning rate climbs back from one cut in this many."""
    abrupt_drop: float = 3.0
    """A scheduled learning rate that falls this many times in one step was lowered on purpose."""


@dataclass(frozen=True)
class LearningRateThresholds:
    """Every constant of the learning-rate limit. A predicted fall is a share of the loss."""

    # Lowering the learning rate by the predicted fall
    probe_factor: float = 1 / 64
    """This multiplies the learning rate of the first step, of which nothing is known beforehand."""
    too_large_fall: float = 0.3
    """Tuned runs stay under this predicted fall. Above it, the limit begins."""
    target_fall: float = 0.1
    plausible_fall: float = 0.2
    """The limit ends if the scheduled learning rate predicts no more than this."""
    min_factor: float = 1e-4
    unreported_steps: int = 20
    """The limit is reported once it has more than halved the learning rate for this many steps."""

    # Measuring the predicted fall
    max_measured_fall: float = 0.8
    """A larger measurement counts as this much, so that one bad batch does little."""
    smoothing: float = 0.3
    first_losses: int = 10
    sample_size: int = 4096
    """The fall may be estimated from about this many elements of each tensor."""
    steps_measured_in_a_row: int = 32
    """This many steps are all measured after the start, a large fall or a user's write."""
    steps_per_measurement: int = 17
    """This is a prime, so that tasks which take turns are all measured."""
    untrained_layers: int = 8
    untrained_share: float = 1 / 6
    """A model is untrained if `untrained_layers` of its vectors, and this share of them, hold ones.

    Such vectors are the gains of normalisation layers. An untrained model predicts huge falls at
    its tuned learning rate, until its weights have grown. It also has nothing to forget.
    """
    tolerance_of_ones: float = 0.002

    # Lowering the learning rate while many tensors are far over their bound
    sinking: float = 0.97
    starts_sinking: float = 0.66
    """`sinking` multiplies the factor while this share of the tensors is far over its bound."""
    keeps_sinking: float = 0.25
    """This share applies once the factor is under 1, as tuned runs stay well clear of the bound."""

    # Letting the factor climb back
    idle_bound: float = 0.05
    """The factor climbs only under this share, since bounded steps predict too small a fall."""
    quick_climb: float = 2.0
    """At first the factor may grow as this power of the steps since it was lowered."""
    learned: float = 0.25
    """The quick climb ends once the loss is at this share of its level at that time."""
    clear_excess: float = 0.25
    """A factor above this keeps climbing quickly, as a tuned run that learns fast can get it."""
    harder_data: float = 3.0
    """The quick climb starts again once the loss is at this many times that level."""
    slow_climb: float = 1.0002
    """A faster climb lets the weights grow until the high learning rate passes under the bound."""
    decayed: float = 0.7
    """The factor does not climb while the schedule is under this share of its peak."""

    # Following the schedule
    near_limit: float = 2.0
    """A learning rate that drops to within this many times the limit has been corrected."""
    end_of_decay: float = 0.2
    """A drop from under this share of the peak is no correction, as many schedules end in one."""


THRESHOLDS = Thresholds()
LR_THRESHOLDS = LearningRateThresholds()
