"""PyTorch: clipcore beside `clip_grad_norm_`, ZClip, drytorch, timm and a single read."""

import functools
import importlib.util
import runpy
from pathlib import Path

import torch
from drytorch.lib.gradient_ops import HistClipper, ParamHistClipper
from torch import nn
from zclip import ZClip

import clipcore_torch
from speed.harness import SHAPES_22M, compare, full_window, print_row, wanted
from speed.torch_models import (
    CLOCK,
    DEVICE,
    GPT2,
    LORA,
    SMALL,
    Model,
    exact_norm,
    peak_bytes,
    resnet50,
)

# Importing timm needs torchvision, which this one file of it does not.
TIMM = runpy.run_path(str(Path(importlib.util.find_spec("timm").origin).parent / "utils/agc.py"))


def run(title, model, ours, peers, rounds, clips=False):
    entries = {f"clipcore {n}": lambda c=clip: c(model.params) for n, clip in ours.items()}
    entries.update(peers)
    for _ in range(30):  # Past every warm-up.
        for function in entries.values():
            if clips:
                model.restore()
            function()
    before = {name: clip.metrics() for name, clip in ours.items()}
    compare(
        title,
        entries,
        rounds,
        before=model.restore if clips else None,
        clock=CLOCK,
        memory=lambda name: peak_bytes(entries[name]) / sum(g.nbytes for g in model.grads),
    )
    for name, clip in ours.items():
        steps, clipped = (clip.metrics()[k] - before[name][k] for k in ("steps", "clipped_steps"))
        assert clipped == (steps if clips else 0), f"{name} clipped {clipped} of {steps} steps"


def autoclip(norm, window=10_000):
    clip = clipcore_torch.autoclip(window=window)
    clip.load_state_dict(full_window(norm, window))
    return clip


def global_case(title, shapes, rounds, clips=False, window=10_000, with_peers=False, **options):
    if not wanted(title):
        return
    model = Model(shapes, **options)
    limit = model.norm * (0.5 if clips else 2)
    ours = {"zclip": clipcore_torch.zclip(max_norm=limit), "autoclip": autoclip(limit, window)}
    peers = {
        "clip_grad_norm_": lambda: nn.utils.clip_grad_norm_(model.params, limit),
        "one read": lambda: [grad.sum() for grad in model.grads],
    }
    if with_peers:
        zclip, drytorch = ZClip(max_grad_norm=limit), HistClipper(warmup_clip_strategy=list)
        peers["ZClip"] = lambda: zclip.step(model.module)
        peers["drytorch"] = lambda: drytorch(model.params)
    run(title, model, ours, peers, rounds, clips)


def monitor_case(title, shapes, rounds):
    if wanted(title):
        model, plain = Model(shapes), clipcore_torch.spike_guard()
        watched = clipcore_torch.monitor(plain.rule)
        entries = {"clipcore monitor": lambda: watched(model.module)}
        entries["spike_guard alone"] = lambda: plain(model.module)
        compare(title, entries, rounds, clock=CLOCK)


def per_tensor_case(title, count):
    if wanted(title):
        model, drytorch = Model([(2048,)] * count), ParamHistClipper(warmup_clip_strategy=list)
        ours = {"zclip": clipcore_torch.zclip(max_norm=None, scope="tensor")}
        run(title, model, ours, {"drytorch": lambda: drytorch(model.params)}, 30)


def agc_case(title, shapes, rounds, **options):
    if wanted(title):
        model = Model(shapes, **options)
        timm = {"timm": lambda: TIMM["adaptive_clip_grad"](model.params, 0.01)}
        run(title, model, {"agc": clipcore_torch.agc()}, timm, rounds, clips=True)


def guarded_case(title, shapes, build, rounds, is_bounded=False, dtype=torch.float32):
    """A whole step of an optimizer, under `step_guard` or after `clip_grad_norm_`."""
    if not wanted(title):
        return
    model, clip = Model(shapes, dtype), clipcore_torch.step_guard(adaptive=False)
    guarded, plain = (build(model.params, lr=0.1 if is_bounded else 1e-5) for _ in range(2))
    clip.attach(guarded)

    def clip_and_step():
        nn.utils.clip_grad_norm_(model.params, 2 * model.norm)
        plain.step()

    entries = {"clipcore step_guard": guarded.step, "clip_grad_norm_ + step": clip_and_step}
    compare(
        title,
        entries,
        rounds,
        clock=CLOCK,
        memory=lambda name: peak_bytes(entries[name]) / sum(g.nbytes for g in model.grads),
    )
    assert clip.metrics()["bounded_steps"] == clip.metrics()["steps"] * is_bounded


def accuracy(title):
    if not wanted(title):
        return
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        model = Model(GPT2, dtype)
        for values in ("random", "constant"):
            if values == "constant":
                for grad in model.grads:
                    grad.fill_(0.01)
            exact = exact_norm(model.grads)
            ours = clipcore_torch.no_op()(model.params).item()
            theirs = nn.utils.get_total_norm(model.grads).item()
            errors = {"clipcore": ours / exact - 1, "PyTorch": theirs / exact - 1}
            cells = {name: f"{abs(error):.0e}" for name, error in errors.items()}
            print_row({title: f"{dtype}, {values}", **cells})


torch.manual_seed(0)
print(f"torch {torch.__version__} on {DEVICE}, {torch.get_num_threads()} threads")
global_case("GPT-2 124M, float32, no clipping", GPT2, 21, with_peers=True)
global_case("GPT-2 124M, float32, clipping", GPT2, 21, clips=True)
global_case("GPT-2 124M, bfloat16, no clipping", GPT2, 21, dtype=torch.bfloat16)
global_case("28 tensors, 180k elements", SMALL, 1000, with_peers=True)
global_case("28 tensors, window 100,000", SMALL, 300, window=100_000)
for count in (100, 1000, 10_000):
    global_case(
        f"{count:,} tensors of 2,048, global", [(2048,)] * count, 60, with_peers=count == 1000
    )
    per_tensor_case(f"{count:,} tensors of 2,048, per tensor", count)
convolutions = [(512, 512, 3, 3)] * 8 + [(64, 64, 3, 3)] * 8
global_case("channels last, clipping", convolutions, 21, clips=True, layout=torch.channels_last)
agc_case("agc, GPT-2 124M", GPT2, 15)
agc_case("agc, GPT-2 124M, bfloat16", GPT2, 9, dtype=torch.bfloat16)
agc_case("agc, ResNet-50", resnet50(), 21, layout=torch.channels_last)
agc_case("agc, LoRA's 448 tensors", LORA, 21)
monitor_case("monitor, GPT-2 124M", GPT2, 61)
monitor_case("monitor, 1,000 tensors of 2,048", [(2048,)] * 1000, 61)
OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9),
}
for name, build in OPTIMIZERS.items():
    guarded_case(f"step_guard, {name}, GPT-2 124M", GPT2, build, 9)
    guarded_case(f"step_guard, {name}, 22M in 42 tensors", SHAPES_22M, build, 21)
    guarded_case(f"step_guard, {name}, 28 tensors", SMALL, build, 300)
fused = OPTIMIZERS["fused AdamW"]
guarded_case("step_guard, fused AdamW, GPT-2 124M, bounding", GPT2, fused, 9, is_bounded=True)
guarded_case("step_guard, fused AdamW, GPT-2 124M, bfloat16", GPT2, fused, 9, dtype=torch.bfloat16)
guarded_case("step_guard, fused AdamW, LoRA's 448 tensors", LORA, fused, 41)
accuracy("accuracy: the norm's relative error on GPT-2 124M")
