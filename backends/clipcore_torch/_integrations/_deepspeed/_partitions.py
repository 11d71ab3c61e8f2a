"""An engine's gradients and weights, as this rank's shards."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from clipcore_torch._integrations._deepspeed._internals import Slot, storage_of
from clipcore_torch._params._parameters import collect_parameters, named_by
from clipcore_torch._params._sharding import Shard, Shards, as_whole, joined
from clipcore_torch._params._tensors import StepTensors, sharded_tensors

_WHY_OPAQUE = "in ZeRO's flat partitions: pass unit_axis=None"


class Partitions:
    """The tensors are in the model's order, so that saved state fits any stage and no engine."""

    def __init__(self, engine: Any) -> None:
        self.storage = storage = storage_of(engine)
        found = named_by(engine.module, collect_parameters(slot.param for slot in storage.slots))
        position_of = {id(slot.param): i for i, slot in enumerate(storage.slots)}
        self._order = [position_of[id(param)] for param in found.params]
        self._slots = [storage.slots[i] for i in self._order]
        whole = [as_whole(found, i)._replace(shape=s.shape) for i, s in enumerate(self._slots)]
        cut = [_as_cut(shard, slot) for shard, slot in zip(whole, self._slots, strict=True)]
        self._of_masters = joined(cut, found, None, _WHY_OPAQUE)
        has_whole = storage.has_whole_gradients
        self._of_gradients = joined(whole, found, None) if has_whole else self._of_masters
        self.layout = self._of_gradients.layout

    def masters(self) -> StepTensors:
        """The weights that the inner optimizer steps, and the flat tensors that it knows."""
        return sharded_tensors(self._with_masters()._replace(grads=[None] * len(self._slots)))

    @contextlib.contextmanager
    def gradients(self) -> Iterator[StepTensors]:
        """Without the loss scale. What becomes of them is what the engine then steps on."""
        storage = self.storage
        in_engines_order = storage.gradients()
        scale = storage.loss_scale()
        held = [in_engines_order[i] for i in self._order]
        # In float16, unscaled gradients would vanish.
        grads = held if scale == 1 else [None if g is None else g.float() / scale for g in held]
        shards = self._of_gradients
        if not storage.has_whole_gradients:
            pairs = zip(self._with_masters().weights, grads, strict=True)
            shards = shards._replace(
                weights=[w if g is None else w.view(g.shape) for w, g in pairs]
            )
        yield sharded_tensors(shards._replace(grads=grads))
        if scale != 1:
            _write_back(held, grads, scale)
        storage.gradients_changed(in_engines_order)

    def _with_masters(self) -> Shards:
        owners = [self.storage.master(slot) for slot in self._slots]
        flat = {id(owner): owner.detach().view(-1) for owner in {id(o): o for o in owners}.values()}
        pairs = zip(owners, self._slots, strict=True)
        weights = [flat[id(owner)].narrow(0, slot.start, slot.size) for owner, slot in pairs]
        return self._of_masters._replace(owners=owners, weights=weights)


def _as_cut(whole: Shard, slot: Slot) -> Shard:
    group = slot.cut_by
    return whole if group is None else whole._replace(split={group: None}, groups=[group])


def _write_back(held: list[Tensor | None], grads: list[Tensor | None], scale: float) -> None:
    for old, new in zip(held, grads, strict=True):
        if old is not None and new is not None:
            # An overflow stays, or the loss scale would never back off.
            old.copy_(torch.where(old.isfinite(), new.mul_(scale), old))
