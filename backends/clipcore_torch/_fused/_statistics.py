"""From norms to factors and the next state, in kernels made from the core's own formulas."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from clipcore import Array, Namespace
from clipcore._adapter import Arrays, Outcome, State
from clipcore_torch._fused import _source, _triton
from clipcore_torch._fused._dry_run import Task
from clipcore_torch._fused._graph import Node
from clipcore_torch._fused._namespace import GraphNamespace
from clipcore_torch._fused._passes import uploaded

_GRAPH_ARRAYS = Arrays(cast(Namespace, GraphNamespace()), torch.float64)
# Without fused multiply-adds, each operation rounds as it does on its own.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}


class Program:
    """A graph, ready to launch.

    Args:
        lasting: Those of the results that must outlast the next run, which overwrites the others.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        results: Sequence[Node],
        lasting: Sequence[Node],
        device: torch.device,
    ) -> None:
        self.source, self._device = _source.write(inputs, results), device
        self._numbers = uploaded(self.source.numbers or [0.0], torch.float64, device)
        self._lasting = set(lasting)
        with torch.inference_mode(False):
            self._own = {node: self._empty(node) for node in self.source.nodes[len(inputs) :]}

    def run(self, inputs: Sequence[Tensor]) -> dict[Node, Tensor]:
        own = [self._empty(n) if n in self._lasting else old for n, old in self._own.items()]
        buffers = [*(tensor.contiguous() for tensor in inputs), *own]
        kernels = _triton.kernels_in(self.source.text)
        _triton.launch(kernels["decide"], 1, self._numbers, *buffers, **_OPTIONS)
        if blocks := self.source.blocks:
            _triton.launch(kernels["advance"], blocks, self._numbers, *buffers, **_OPTIONS)
        return dict(zip(self.source.nodes, buffers, strict=True))

    def _empty(self, node: Node) -> Tensor:
        return torch.empty(node.shape, dtype=node.dtype, device=self._device)


class Statistics:
    """`task.dry_run`, traced once for a state of this form."""

    def __init__(self, task: Task, state: State, device: torch.device) -> None:
        self.orders: list[float] = []
        """The p of each of the step's reads."""
        before = state.map(lambda tensor: Node("input", tensor.shape, tensor.dtype))
        loss: Any = Node("input", (1,), torch.float64) if task.rule.needs.loss else None
        inputs = [*before.arrays(), *([] if loss is None else [loss])]

        def measure(p: float) -> Any:
            self.orders.append(p)
            inputs.append(Node("input", (task.tensors,), torch.float64))
            return inputs[-1]

        self._outcome, factors = task.dry_run(_GRAPH_ARRAYS, before, measure, loss)
        self._factors = cast(Node | None, factors)
        # The host reads these up to a hundred steps later.
        self._readings = [item for item in self._outcome if isinstance(item, Node)]
        results = [*self._outcome.state.arrays(), *self._readings]
        if self._factors is not None:
            results.append(self._factors)
        self.program = Program(inputs, results, self._readings, device)

    def run(
        self, state: State, norms: Sequence[Array], loss: Array | None
    ) -> tuple[Outcome, Tensor | None]:
        """`norms` has an entry for each of `orders`. The new state lasts until the next run."""
        inputs: list[Any] = [*state.arrays(), *([] if loss is None else [loss]), *norms]
        found = self.program.run(inputs)
        filled: list[Any] = [found[a] if isinstance(a, Node) else a for a in self._outcome]
        outcome = Outcome(*filled)._replace(state=self._outcome.state.map(found.get))
        return outcome, None if self._factors is None else found[self._factors]
