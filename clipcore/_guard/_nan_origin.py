"""Where a step's NaN or inf began. A backend gathers the evidence, and `find_origin` judges it."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._errors import StateError, escape_unprintable
from clipcore._guard._stats import StepStats

Where = Literal["weights", "input", "forward", "loss", "backward", "optimizer"]
"""The parts of a step, in the order in which the step comes to them."""

MAX_ROWS = 16


class Origin(NamedTuple):
    """The place where a NaN or inf began. Each field is None if it is not known.

    Attributes:
        module: The name of the innermost module.
        micro_batch: The number of the micro-batch, from 0.
        rows: Up to `MAX_ROWS` rows of that micro-batch, from 0.
        overflow: The dtype whose range was too small.
    """

    where: Where | None = None
    module: str | None = None
    rank: int | None = None
    micro_batch: int | None = None
    rows: list[int] | None = None
    overflow: str | None = None

    def dump(self) -> dict[str, Any]:
        """Return the `origin` of an event, which has the key `overflow` only if there was one."""
        saved = {**self._asdict(), "rows": self.rows and list(self.rows)}
        if not self.overflow:
            del saved["overflow"]
        return saved

    @staticmethod
    def load(saved: Any) -> "Origin":
        if isinstance(saved, dict):
            saved = {"overflow": None, **saved}
        require_keys("an origin", saved, set(Origin._fields))
        origin = Origin(**saved)
        is_text = all(isinstance(text, str | None) for text in (origin.module, origin.overflow))
        if not (is_text and origin.where in (None, *get_args(Where))):
            raise StateError("damaged state: an origin has a wrong 'where', 'module' or 'overflow'")
        if not isinstance(origin.rows, list | None):
            raise StateError("damaged state: an origin's 'rows' must be a list")
        numbers = [origin.rank or 0, origin.micro_batch or 0, *(origin.rows or ())]
        parse_array("origin", numbers, (len(numbers),), "i")
        return origin

    def is_from_loss_scale(self) -> bool:
        """Return True for the harmless overflow by which a loss scaler finds its level."""
        return self.where == "backward" and self.module is None and self.overflow is not None

    def describe(self) -> str:
        """Return the words that follow "began" in a message, or "" if nothing is known."""
        module = escape_unprintable(self.module or "")
        of_module = f" of {module}" if module else ""
        places = {
            None: "",
            "weights": f"in the weights{of_module}",
            "input": "in the input",
            "forward": f"in the forward pass{of_module}",
            "loss": "in the loss",
            "backward": f"in the backward pass{of_module}",
            "optimizer": f"in the optimizer's state for {module}" if module else "in the optimizer",
        }
        parts = [places[self.where]]
        if self.overflow:
            parts.append(f"as {escape_unprintable(self.overflow)} overflow")
        if self.micro_batch is not None:
            parts.append(f"in micro-batch {self.micro_batch}")
        if self.rows:
            noun = "row" if len(self.rows) == 1 else "rows"
            parts.append(f"{noun} {', '.join(map(str, self.rows))}")
        if self.rank:
            parts.append(f"on rank {self.rank}")
        return ", ".join(filter(None, parts))


def choose_earliest_origin(origins: Sequence[Origin]) -> Origin:
    """Choose the earliest of the ranks' origins. The others see the NaN only in their gradients."""
    rank, earliest = min(enumerate(origins), key=lambda pair: _position_in_step(pair[1]))
    is_specific = earliest.module is not None or earliest.micro_batch is not None
    is_on_all_ranks = earliest.micro_batch is None and all(each == earliest for each in origins)
    is_rank_known = len(origins) == 1 or (is_specific and not is_on_all_ranks)
    return earliest._replace(rank=rank if is_rank_known else None)


def _position_in_step(origin: Origin) -> tuple[float, bool]:
    """Return a key that sorts earlier origins first, and among equals those with a module."""
    order = get_args(Where)
    if origin.where is not None:
        return order.index(origin.where), origin.module is None
    if origin.micro_batch is not None:
        # A micro-batch is known by its loss, so the NaN was there before the backward pass.
        return order.index("loss") + 0.5, True
    return len(order), True


class CannotReplay(Exception):
    """A micro-batch cannot be run again, so nothing is known of it but its inputs."""


class OriginEvidence(abc.ABC):
    """What one process knows of a non-finite step. Any method may wait for the device."""

    losses: Sequence[float] = ()
    """Each micro-batch has its loss here, where those are known."""
    micro_batches: int | None = None
    """This many micro-batches were recorded. None means that they cannot even be counted."""
    has_loss_scale = False
    keeps_nonfinite_gradients = False
    """If the optimizer steps on non-finite gradients, NaN weights may be a result, not a cause."""
    is_late = False
    """The evidence is late if another step has moved the weights since."""

    @abc.abstractmethod
    def measure_weight_peaks(self) -> Mapping[str | None, float]:
        """Return the largest magnitude among each module's weights, which may be NaN."""

    @abc.abstractmethod
    def find_nonfinite_moments(self) -> Sequence[str | None]:
        """Return the modules for whose weights the optimizer's state is known to be non-finite."""

    def find_in_inputs(self, micro_batch: int) -> Origin | None:
        """Return the origin if the micro-batch's inputs are known to be non-finite."""
        return None

    def find_in_replay(self, micro_batch: int, *, goes_backward: bool) -> Origin | None:
        """Run the micro-batch again and trace its NaN. Return None if all values stay finite."""
        raise CannotReplay


def find_origin(evidence: OriginEvidence, stats: StepStats) -> Origin:
    """Search the weights, then the forward and backward passes, and last the optimizer."""
    peaks = evidence.measure_weight_peaks()
    nan_modules = [module for module, peak in peaks.items() if math.isnan(peak)]
    has_stepped_on_nan = evidence.keeps_nonfinite_gradients and stats.has_nonfinite_gradients
    if nan_modules and not has_stepped_on_nan:
        # Without a bound, an optimizer's NaN shows only in the step after it.
        is_from_optimizer = nan_modules[0] in evidence.find_nonfinite_moments()
        return Origin("optimizer" if is_from_optimizer else "weights", nan_modules[0])
    if stats.has_nonfinite_gradients or not all(map(math.isfinite, evidence.losses)):
        return _find_origin_in_passes(evidence, stats, may_replay=not nan_modules)
    if not stats.has_nonfinite_update:
        return Origin()
    if modules := evidence.find_nonfinite_moments():
        return Origin("optimizer", modules[0])
    # A weight may hold inf on purpose, and weight decay then makes NaN of it.
    return Origin(None if math.inf in peaks.values() else "optimizer")


def _find_origin_in_passes(evidence: OriginEvidence, stats: StepStats, may_replay: bool) -> Origin:
    nonfinite_losses = [i for i, loss in enumerate(evidence.losses) if not math.isfinite(loss)]
    has_loss_per_batch = evidence.micro_batches in (len(evidence.losses), 0)
    suspects: Sequence[int] = range(evidence.micro_batches or 0)
    if has_loss_per_batch and nonfinite_losses:
        suspects = [number for number in suspects if number in nonfinite_losses]

    were_all_replayed = bool(suspects)
    for number in suspects:
        try:
            if not may_replay:
                raise CannotReplay
            origin = evidence.find_in_replay(number, goes_backward=not nonfinite_losses)
        except CannotReplay:
            were_all_replayed = False
            origin = evidence.find_in_inputs(number)
        if origin is not None:
            return origin._replace(micro_batch=number)

    if nonfinite_losses:
        # The loss is to blame if the outputs were finite. Finite gradients prove that, and so does
        # a forward replay with the same weights.
        is_proven = not stats.has_nonfinite_gradients or (
            were_all_replayed and not evidence.is_late
        )
        micro_batch = nonfinite_losses[0] if has_loss_per_batch else None
        return Origin("loss" if is_proven else None, micro_batch=micro_batch)
    if evidence.has_loss_scale:
        return Origin("backward", overflow="float16")
    return Origin("backward" if len(evidence.losses) else None)
