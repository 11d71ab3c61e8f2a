"""Finding the module that holds an optimizer's parameters, and any wrapper around the optimizer.

Both are found among the interpreter's live objects. That takes a fraction of a second for each
optimizer, and also finds models that were copied or unpickled, which no hook would see.
"""

import gc
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class LiveObjects:
    """The modules and the optimizers that exist at this moment."""

    def __init__(self) -> None:
        # `isinstance` would ask each object for its `__class__`, which lazy proxies act on.
        everything = gc.get_objects()
        self.modules: list[nn.Module] = [o for o in everything if issubclass(type(o), nn.Module)]
        self._optimizers = [o for o in everything if issubclass(type(o), Optimizer)]
        # A module whose constructor has failed may lack even its list of parameters.
        self.modules = [module for module in self.modules if "_modules" in vars(module)]
        self._param_ids = {id(module): ids(module.parameters()) for module in self.modules}

    def find_wrappers(self, optimizer: Optimizer) -> list[Optimizer]:
        """Return the optimizers that hold this one, such as Lookahead, from the inside out."""
        chain = [optimizer]
        for inner in chain:
            holders = (o for o in self._optimizers if id(inner) in ids(vars(o).values()))
            chain += [outer for outer in holders if id(outer) not in ids(chain)]
        return chain[1:]

    def are_interleaved(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
        """Return whether the smallest module that holds either list reaches into the other.

        That is so for a model's matrices and its vectors, and not for a GAN's two networks.
        """
        for params, others in (first, second), (second, first):
            holders = [self._param_ids[id(module)] for module in self._holding_all(params)]
            if holders and not min(holders, key=len).isdisjoint(ids(others)):
                return True
        return False

    def find_model(self, params: Sequence[Tensor], others: Sequence[Tensor]) -> nn.Module:
        """Return the model to guard, given the parameters that other optimizers train.

        That is the largest module that holds all of `params` and none of `others`, so that it has
        any frozen backbone's buffers and any wrapper such as DDP. If no module does, it is a new
        container of the parts.
        """
        wanted, foreign = ids(params), ids(others) - ids(params)
        candidates = [
            module
            for module in self.modules
            if wanted & self._param_ids[id(module)] and not foreign & self._param_ids[id(module)]
        ]
        candidates.sort(key=lambda module: -sum(1 for _ in module.modules()))
        if whole := [module for module in candidates if wanted <= self._param_ids[id(module)]]:
            return whole[0]
        container = nn.Module()
        for module in candidates:
            if wanted & self._param_ids[id(module)]:
                count = sum(1 for _ in container.children())
                container.add_module(f"{type(module).__name__}_{count}", module)
                wanted -= self._param_ids[id(module)]
        # An optimizer also takes plain tensors, which `register_parameter` would refuse.
        loose = [param for param in params if id(param) in wanted]
        vars(container)["_parameters"].update({f"tensor_{i}": p for i, p in enumerate(loose)})
        return container

    def _holding_all(self, params: Sequence[Tensor]) -> list[nn.Module]:
        wanted = ids(params)
        return [module for module in self.modules if wanted <= self._param_ids[id(module)]]


def describe(optimizers: Sequence[Optimizer], model: nn.Module) -> str:
    """Return a title such as "AdamW on GPT (124,439,808 weights)"."""
    names = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    count = sum(torch.numel(param) for group in groups for param in group["params"])
    parts = [*model.children()] if type(model) is nn.Module else [model]
    modules = " and ".join(type(part).__name__ for part in parts) or "tensors outside any module"
    return f"{names} on {modules} ({count:,} {'weight' if count == 1 else 'weights'})"


def ids(objects: Iterable[object]) -> set[int]:
    return {*map(id, objects)}
