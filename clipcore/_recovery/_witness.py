"""From what is left of a bad step to its origin. An adapter only answers the questions."""

import abc
import math
from collections.abc import Mapping, Sequence

from clipcore._recovery._origin import Origin
from clipcore._recovery._signs import Signs


class CannotRepeat(Exception):
    """A micro-batch cannot be run again, so nothing is known of it but its inputs."""


class Witness(abc.ABC):
    """What one process has of one step. Any method may wait for the device."""

    losses: Sequence[float] = ()
    """One for each micro-batch, where those are known."""
    micro_batches: int | None = None
    """How many were kept. None where they cannot even be counted."""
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
        """Those for whose weights the optimizer's state holds NaN or inf, as far as is known."""

    def origin_in_inputs(self, micro_batch: int) -> Origin | None:
        return None

    def origin_on_a_second_look(self, micro_batch: int, *, goes_backward: bool) -> Origin | None:
        """None if all stayed finite."""
        raise CannotRepeat


def origin_of(step: Witness, signs: Signs) -> Origin:
    peaks = step.peaks_of_weights()
    with_nan = [module for module, peak in peaks.items() if math.isnan(peak)]
    has_stepped_on_nan = step.keeps_bad_gradients and bool(signs.has_bad_gradients)
    if with_nan and not has_stepped_on_nan:
        # Without a bound, an optimizer's NaN shows only in the step after it.
        is_optimizers = with_nan[0] in step.modules_with_bad_moments()
        return Origin("optimizer" if is_optimizers else "weights", with_nan[0])
    if signs.has_bad_gradients or not all(map(math.isfinite, step.losses)):
        return _in_the_passes(step, signs, may_repeat=not with_nan)
    if not signs.has_bad_update:
        return Origin()
    if modules := step.modules_with_bad_moments():
        return Origin("optimizer", modules[0])
    # A weight may hold inf on purpose, and weight decay then makes NaN of it.
    return Origin(None if math.inf in peaks.values() else "optimizer")


def _in_the_passes(step: Witness, signs: Signs, *, may_repeat: bool) -> Origin:
    is_bad = [not math.isfinite(loss) for loss in step.losses]
    has_loss_for_each = step.micro_batches in (len(is_bad), 0)
    suspects: Sequence[int] = range(step.micro_batches or 0)
    if has_loss_for_each and any(is_bad):
        suspects = [number for number in suspects if is_bad[number]]

    were_all_repeated = bool(suspects)
    for number in suspects:
        try:
            if not may_repeat:
                raise CannotRepeat
            found = step.origin_on_a_second_look(number, goes_backward=not any(is_bad))
        except CannotRepeat:
            were_all_repeated = False
            found = step.origin_in_inputs(number)
        if found is not None:
            return found._replace(micro_batch=number)

    if any(is_bad):
        # Finite gradients prove finite outputs, and so does a second look at the same weights.
        is_proven = not signs.has_bad_gradients or (were_all_repeated and not step.is_late)
        first = is_bad.index(True) if has_loss_for_each else None
        return Origin("loss" if is_proven else None, micro_batch=first)
    if step.has_loss_scale:
        return Origin("backward", overflow="float16")
    return Origin("backward" if is_bad else None)
