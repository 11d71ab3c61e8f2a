"""Where a step's NaN or inf began. A backend gathers the evidence, and `origin_of` judges it."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._errors import StateError, printable
from clipcore._guard._step_stats import StepStats

Where = Literal["weights", "input", "forward", "loss", "backward", "optimizer"]
"""The parts of a step, in the order in which it comes to them."""

MOST_ROWS = 16


class Origin(NamedTuple):
    """What is not known is None. Micro-batches and rows count from 0."""

    where: Where | None = None
    module: str | None = None
    rank: int | None = None
    micro_batch: int | None = None
    rows: list[int] | None = None
    overflow: str | None = None
    """The dtype whose range was too small. An event has this key only if there is one."""

    def dump(self) -> dict[str, Any]:
        own = self._replace(rows=self.rows and list(self.rows))._asdict()
        return {key: value for key, value in own.items() if key != "overflow" or value}

    @staticmethod
    def load(saved: Any) -> "Origin":
        given = {"overflow": None, **saved} if isinstance(saved, dict) else saved
        require_keys("an origin", given, set(Origin._fields))
        origin = Origin(**given)
        is_text = all(isinstance(text, str | None) for text in (origin.module, origin.overflow))
        if not (is_text and origin.where in (None, *get_args(Where))):
            raise StateError("damaged state: an origin has a wrong 'where', 'module' or 'overflow'")
        if not isinstance(origin.rows, list | None):
            raise StateError("damaged state: an origin's 'rows' must be a list")
        numbers = [origin.rank or 0, origin.micro_batch or 0, *(origin.rows or ())]
        parse_array("origin", numbers, (len(numbers),), "i")
        return origin

    def is_from_loss_scale(self) -> bool:
        """A loss scaler finds its level by such steps, so they are no trouble."""
        return self.where == "backward" and self.module is None and self.overflow is not None

    def describe(self) -> str:
        """The words that follow "began" in a message. They are empty if nothing is known."""
        module = printable(self.module or "")
        of_module = f" of {module}" if module else ""
        place = {
            None: "",
            "weights": f"in the weights{of_module}",
            "input": "in the input",
            "forward": f"in the forward pass{of_module}",
            "loss": "in the loss",
            "backward": f"in the backward pass{of_module}",
            "optimizer": "in the optimizer" + (f"'s state for {module}" if module else ""),
        }[self.where]
        rows = ", ".join(map(str, self.rows or ()))
        parts = [
            place,
            self.overflow and f"as {printable(self.overflow)} overflow",
            self.micro_batch is not None and f"in micro-batch {self.micro_batch}",
            rows and f"row{'s' * (',' in rows)} {rows}",
            self.rank and f"on rank {self.rank}",
        ]
        return ", ".join(part for part in parts if part)


def first_among_ranks(origins: Sequence[Origin]) -> Origin:
    """Choose the earliest of the ranks' origins. The others see a NaN only in the gradients."""
    rank, first = min(enumerate(origins), key=lambda pair: _lateness(pair[1]))
    is_own = first.module is not None or first.micro_batch is not None
    is_in_every_copy = first.micro_batch is None and all(each == first for each in origins)
    is_known = len(origins) == 1 or (is_own and not is_in_every_copy)
    return first._replace(rank=rank if is_known else None)


def _lateness(origin: Origin) -> tuple[float, bool]:
    order = get_args(Where)
    if origin.where is not None:
        return order.index(origin.where), origin.module is None
    # A micro-batch is known by its loss, so the NaN was there before the backward pass.
    return (len(order) if origin.micro_batch is None else order.index("loss") + 0.5), True


class CannotReplay(Exception):
    """A micro-batch cannot be run again, so nothing is known of it but its inputs."""


class BadStepEvidence(abc.ABC):
    """What one process has kept of a non-finite step. Any method may wait for the device."""

    losses: Sequence[float] = ()
    """The loss of each micro-batch, where those are known."""
    micro_batches: int | None = None
    """How many micro-batches were kept. None where they cannot even be counted."""
    has_loss_scale = False
    keeps_bad_gradients = False
    """Whether the optimizer steps on them, so that NaN weights may be the result, not the cause."""
    is_late = False
    """Whether another step has moved the weights since."""

    @abc.abstractmethod
    def peaks_of_weights(self) -> Mapping[str | None, float]:
        """By module, the largest magnitude among its weights, or NaN."""

    @abc.abstractmethod
    def modules_with_bad_moments(self) -> Sequence[str | None]:
        """The modules for whose weights the optimizer's state is known to hold NaN or inf."""

    def origin_in_inputs(self, micro_batch: int) -> Origin | None:
        return None

    def origin_in_replay(self, micro_batch: int, *, goes_backward: bool) -> Origin | None:
        """Run the micro-batch again, and trace its NaN. Returns None if all stayed finite."""
        raise CannotReplay


def origin_of(step: BadStepEvidence, stats: StepStats) -> Origin:
    peaks = step.peaks_of_weights()
    with_nan = [module for module, peak in peaks.items() if math.isnan(peak)]
    has_stepped_on_nan = step.keeps_bad_gradients and stats.has_bad_gradients
    if with_nan and not has_stepped_on_nan:
        # Without a bound, an optimizer's NaN shows only in the step after it.
        is_optimizers = with_nan[0] in step.modules_with_bad_moments()
        return Origin("optimizer" if is_optimizers else "weights", with_nan[0])
    if stats.has_bad_gradients or not all(map(math.isfinite, step.losses)):
        return _in_the_passes(step, stats, may_replay=not with_nan)
    if not stats.has_bad_update:
        return Origin()
    if modules := step.modules_with_bad_moments():
        return Origin("optimizer", modules[0])
    # A weight may hold inf on purpose, and weight decay then makes NaN of it.
    return Origin(None if math.inf in peaks.values() else "optimizer")


def _in_the_passes(step: BadStepEvidence, stats: StepStats, *, may_replay: bool) -> Origin:
    is_bad = [not math.isfinite(loss) for loss in step.losses]
    has_loss_for_each = step.micro_batches in (len(is_bad), 0)
    suspects: Sequence[int] = range(step.micro_batches or 0)
    if has_loss_for_each and any(is_bad):
        suspects = [number for number in suspects if is_bad[number]]

    were_all_replayed = bool(suspects)
    for number in suspects:
        try:
            if not may_replay:
                raise CannotReplay
            found = step.origin_in_replay(number, goes_backward=not any(is_bad))
        except CannotReplay:
            were_all_replayed = False
            found = step.origin_in_inputs(number)
        if found is not None:
            return found._replace(micro_batch=number)

    if any(is_bad):
        # Finite gradients prove finite outputs, and so does a replay with the same weights.
        is_proven = not stats.has_bad_gradients or (were_all_replayed and not step.is_late)
        first = is_bad.index(True) if has_loss_for_each else None
        return Origin("loss" if is_proven else None, micro_batch=first)
    if step.has_loss_scale:
        return Origin("backward", overflow="float16")
    return Origin("backward" if is_bad else None)
