"""Runs one of two ranks for fused.py. Each holds half of "experts", and all of the rest."""

import datetime
import warnings

import numpy as np
import torch
import torch.distributed as dist

import clipcore
import clipcore_torch
from device.target import DEVICE, accelerator_code_paths, to_numpy


def main():
    timeout = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", timeout=timeout)
    rank = dist.get_rank()
    rule = clipcore.chain(
        clipcore.spike_guard(exclude="bias"), clipcore.clip_norm(3, scope="tensor")
    )
    clip = clipcore_torch.Clipper(rule, sharded={"experts": dist.group.WORLD}, fused=True)
    reference, generator = clipcore.Clipper(rule), np.random.default_rng(0)

    def local_part(name, whole):
        return whole.reshape(2, -1)[rank] if name == "experts" else whole

    params = {
        name: torch.zeros(6, device=DEVICE, requires_grad=True)
        for name in ("experts", "shared", "bias")
    }
    for step, level in enumerate([1, 1, 50, 1]):
        whole = {
            name: level * generator.normal(size=12 if name == "experts" else 6) for name in params
        }
        for name, param in params.items():
            param.grad = torch.tensor(local_part(name, whole[name])).to(param)
        has_gaps = (step, rank) == (2, 1)
        if has_gaps:
            params["shared"].grad = params["shared"].grad.repeat_interleave(2)[::2]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            clip(params)
        assert sum("fused=True" in str(each.message) for each in caught) == has_gaps
        for name, expected in reference(whole).items():
            np.testing.assert_allclose(
                to_numpy(params[name].grad), local_part(name, expected), rtol=1e-5
            )
    dist.destroy_process_group()


with accelerator_code_paths():
    main()
