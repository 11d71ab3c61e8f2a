"""Where a step's NaN or inf began. Adapters find that out, and this is its one form."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

from clipcore._criteria._criterion import parse_array, require_keys
from clipcore._errors import StateError, printable

Where = Literal["weights", "input", "forward", "loss", "backward", "optimizer"]
"""In the order in which a step comes to them."""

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
        """It goes after "began". It is empty if nothing is known."""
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
    """From each rank's own. A NaN reaches the others' gradients, so they see it late in a step."""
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
