"""The settings that users give a guard, and the thresholds that its policy works with."""

import functools
import os
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from clipcore import _settings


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
            rate climbs back while the run is calm. With 1 no rollback changes it.
        max_rollbacks: After this many without progress, more NaN or inf raises
            `FloatingPointError`, and a rising loss is left alone.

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


class GuardSettings(NamedTuple):
    """What a guard does beyond its rule. `recovery` is None if it never rolls back."""

    recovery: Recovery | None
    limits_rate: bool

    @staticmethod
    def checked(recover: object, limit_rate: object) -> "GuardSettings":
        if not isinstance(recover, bool | Recovery):
            raise TypeError(f"recover must be True, False or a clipcore.Recovery, got {recover!r}")
        if not isinstance(limit_rate, bool):
            raise TypeError(f"limit_rate must be True or False, got {limit_rate!r}")
        return GuardSettings(Recovery() if recover is True else recover or None, limit_rate)

    def as_arguments(self) -> str:
        arguments = f"recover={self.recovery or False!r}"
        return arguments if self.limits_rate else f"{arguments}, limit_rate=False"


@dataclass(frozen=True)
class Thresholds:
    """Every constant of the policy. docs/guard.md describes the behaviour that they produce."""

    # Snapshots
    first_interval: int = 20
    longest_interval: int = 640
    intervals_in_a_run: int = 50
    """The interval doubles whenever the run is more than twice this many intervals long."""
    losses_before_trust: int = 8
    """A snapshot is trusted only after this many losses, which is as long as a rise can hide."""
    max_snapshot_age: int = 12
    """After this many intervals, the trusted snapshot gives way to one that is somewhat worse."""

    # The level of the loss
    level_losses: int = 7
    """The level is the median of this many losses, so that three bad batches do not move it."""
    window: int = 20
    noise_margin: float = 1.3
    """This times the 90th percentile of the changes between losses is 3 standard deviations."""
    progress_margin: float = 0.1
    """The least margin, as a share of the loss's fall. A loss near 0 has next to no noise."""

    # Rollbacks
    steps_before_rise: int = 10
    """How far before a rise the policy looks for its cause."""
    abnormal: float = 3.0
    """A gradient norm or a weight change is abnormal at this many times its usual size."""
    jump: float = 3.0
    """The loss jumps if it goes from its best to this many margins above that in one step."""
    new_rate: float = 1.5
    """A learning rate is new at this many times the highest at which the run was calm."""
    wild_rate: float = 20.0
    """At this many times that learning rate, a rise is given no time to heal."""
    healing_losses: int = 30
    """A rise is healing as long as its height halves within every this many losses."""
    probation_losses: int = 5
    max_useless_rollbacks: int = 2
    nonfinite_steps: int = 3
    """This many non-finite steps in a row are rolled back if abnormal steps came first."""
    unexplained_nonfinite_steps: int = 20
    """Without such a cause it takes this many, since the data or a loss scaler may be at fault."""

    # Data that ruins the model. Shares are of the loss's fall before the data made it jump.
    collapse: float = 0.1
    """Degenerate data takes the loss under this share of its level before the jump."""
    collapsed_losses: int = 3
    """This many such losses in a row are a collapse."""
    lost_after_collapse: float = 0.5
    untrained_band: float = 0.15
    dead_norm: float = 0.25
    dead_losses: int = 20
    """A model is dead after this many losses like its first, with that share of its gradients."""

    # The learning rate. "Calm" counts snapshots that became trusted since the last rollback.
    calm_as_progress: int = 10
    calm_to_forget: int = 50
    climbs_for_a_cut: int = 8
    abrupt_drop: float = 3.0
    """A scheduled learning rate that falls this many times in one step was lowered on purpose."""


@dataclass(frozen=True)
class RateThresholds:
    """Every constant of the limit on the learning rate. A predicted fall is a share of the loss."""

    probe_factor: float = 1 / 64
    """Multiplies the learning rate of the first step, of which nothing is known beforehand."""
    too_large_fall: float = 0.3
    """Tuned runs stay under this predicted fall. Above it, the limit begins."""
    target_fall: float = 0.1
    plausible_fall: float = 0.2
    """The limit ends if the scheduled learning rate predicts no more than this."""
    largest_measured_fall: float = 0.8
    smoothing: float = 0.3
    first_losses: int = 10
    untrained_layers: int = 8
    untrained_share: float = 1 / 6
    """A model is untrained if that many of its vectors, and this share of them, hold ones.

    They are the gains of normalisation layers. Such a model predicts huge falls at its tuned
    learning rate, until that rate has made its weights grow. It also has nothing to forget.
    """
    sample_size: int = 4096
    """The fall may be estimated from about this many elements of each tensor."""
    tolerance_of_ones: float = 0.002
    steps_measured_in_a_row: int = 32
    """They follow the start, a large fall and a user's write."""
    steps_per_measurement: int = 17
    """It is a prime, so that tasks which take turns are all measured."""

    quick_climb: float = 2.0
    """The factor may grow as this power of the steps since it was lowered, until it settles."""
    learned: float = 0.25
    """It settles once the loss is at this share of its level at that time."""
    clear_excess: float = 0.25
    """A factor above this does not settle, since a tuned run that learns quickly can get it."""
    harder_data: float = 3.0
    """It climbs quickly again once the loss is at this many times that level."""
    slow_climb: float = 1.0002
    """A faster climb lets the weights grow until the high learning rate passes under the bound."""
    decayed: float = 0.7
    """It does not climb while the scheduled learning rate is under this share of its peak."""
    sinking: float = 0.97
    starts_sinking: float = 0.66
    """`sinking` multiplies the factor while this share of the tensors is far over its bound."""
    keeps_sinking: float = 0.25
    """This share applies once the factor is under 1, as tuned runs stay well clear of the bound."""
    idle_bound: float = 0.05
    """The factor climbs only under this share, since bounded steps predict too small a fall."""
    lowest_factor: float = 1e-4
    near_the_limit: float = 2.0
    """A learning rate that drops to within this many times the limit has been corrected."""
    end_of_decay: float = 0.2
    """A drop from under this share of the peak is no correction, as many schedules end in one."""
    unreported_steps: int = 20


THRESHOLDS = Thresholds()
RATE_THRESHOLDS = RateThresholds()
