"""PyTorch's side of the core's chronicle: it finds each origin, and calls `on_event`."""

import math
from typing import Any

import torch
import torch.distributed as dist

from clipcore._adapter import Chronicle, Journal, Origin, Signs, origin_of
from clipcore_torch._origin._inspector import Evidence, Inspector, agreed
from clipcore_torch._recovery._trained import Trained
from clipcore_torch._runtime._runtime import OnEvent, Runtime


class Chronicler:
    def __init__(
        self, runtime: Runtime, trained: Trained, journal: Journal, on_event: OnEvent | None
    ) -> None:
        self.inspector = Inspector(trained.model, trained.optimizers)
        self._runtime = runtime
        self._chronicle = Chronicle(journal, is_first_process=is_first_rank())
        self._on_event = on_event
        self._held: dict[str, Any] = {}
        self._untold: list[dict[str, Any]] = []

    def on_monitors_event(self, event: dict[str, Any]) -> None:
        """That of a bad step waits for the end of the step, and for its origin."""
        if math.isfinite(event["norm"]):
            self._untold.append(event)
            self.tell_of_events()
        else:
            self._held = event

    def tell_of_events(self) -> None:
        while self._untold:
            event = self._untold.pop(0)
            if self._on_event is not None:
                self._on_event(event)

    def tidy_up(self) -> None:
        self.inspector.tidy_up()

    def see(
        self, step: int, signs: Signs, evidence: Evidence, device: torch.device, *, is_shared: bool
    ) -> Signs:
        """Returns `signs`, with what it has found out.

        If `is_shared`, all ranks have the same `signs`, and a bad step takes a collective.
        """

        def find_origin() -> Origin:
            may_repeat = not self._runtime.has_groups() and self._chronicle.take_second_look()
            witness = self.inspector.witness(evidence, device, may_repeat=may_repeat)
            return agreed(origin_of(witness, signs), device, is_shared=is_shared)

        if (bad_step := self._chronicle.see(step, signs, find_origin)) is None:
            return signs
        event = self._held or bad_step.event()
        self._untold.append({**event, "origin": bad_step.origin.dump()})
        self._held = {}
        return signs._replace(has_bad_moments=bad_step.began_in_the_optimizer())


def is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
