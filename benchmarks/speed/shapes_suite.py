"""`spike_guard` against `clip_grad_norm_` over many shapes and dtypes, to show any cliff."""

import math

import numpy as np
import torch

import clipcore_torch
from clipcore_torch._compute import _native
from speed import torch_models as models
from speed.harness import print_row, print_text, timed, wanted

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CLIPPING_TARGET = 0.9
# With the most that a step without clipping should take.
ARCHITECTURES = {
    "Llama-like, 100M": (models.LLAMA, 0.4),
    "GPT-2 124M": (models.GPT2, 0.4),
    "ResNet-50, channels last": (models.resnet50(), 0.6),
    "LoRA, 448 x (16, 896)": (models.LORA, 0.6),
    "1,000 x 2,048": ([(2048,)] * 1000, 0.6),
    "1,000 x 2,049": ([(2049,)] * 1000, 0.6),
    "300 x 64": ([(64,)] * 300, 0.6),
    "An RL policy, 12 tensors": (models.POLICY, 1.0),
}


def sweep(cases=24):
    """From 4 to 2,000 tensors, of sizes that spread around 8 to a million, and 30M at most."""
    rng = np.random.default_rng(0)
    for _ in range(cases):
        count = int(np.exp(rng.uniform(math.log(4), math.log(2000))))
        usual = np.exp(rng.uniform(math.log(8), math.log(min(1e6, 2e7 / count))))
        sizes = np.ceil(usual * rng.lognormal(0, 0.8, count)).astype(int).tolist()
        yield f"sweep, {count:,} x about {usual:,.0f}", [(size,) for size in sizes]


def ratio(model, clips):
    limit = model.norm * (0.5 if clips else 2)
    clip = clipcore_torch.spike_guard(max_norm=limit if clips else None)
    entries = {
        "ours": lambda: clip(model.params),
        "theirs": lambda: torch.nn.utils.clip_grad_norm_(model.params, limit),
    }
    work = sum(grad.numel() + 20_000 for grad in model.grads)
    rounds = int(np.clip(4e8 / work, 11, 300))
    times = timed(entries, rounds, model.restore if clips else None, models.CLOCK)
    counts = clip.metrics()
    assert counts["clipped_steps"] == counts["steps"] * clips, counts
    return times["ours"][1] / times["theirs"][1]


def row(title, shapes, target=None):
    """Returns each ratio, with what it is of."""
    found, cells = {}, {"Gradients": title}
    for name, dtype in DTYPES.items():
        model = models.Model(shapes, dtype, torch.channels_last)
        if dtype == torch.float16:  # Or PyTorch's own norm overflows, and it writes zeros.
            model.shrink(0.01)
        for clips in (False, True):
            found[clips, f"{title}, {name}"] = value = ratio(model, clips)
            is_missed = target is not None and value > (CLIPPING_TARGET if clips else target)
            cells[f"{name}, clipping" if clips else name] = f"{value:.2f}{'!' if is_missed else ''}"
    print_row(cells)
    return found


def report(kernel):
    _native.NATIVE = kernel
    print_text(f"Kernel: {kernel.description}. A missed target has an exclamation mark.")
    for cases in (
        [(title, *case) for title, case in ARCHITECTURES.items()],
        list(sweep()) if kernel is INSTALLED else [],
    ):
        found = {k: v for case in cases if wanted(case[0]) for k, v in row(*case).items()}
        for clips in (False, True) if found else ():
            ratios = {title: value for (own, title), value in found.items() if own == clips}
            worst, median = max(ratios, key=ratios.get), np.median(list(ratios.values()))
            kind = "clipping" if clips else "no clipping"
            print_text(f"With {kind}: median {median:.2f}, worst {ratios[worst]:.2f} ({worst}).")


torch.manual_seed(0)
INSTALLED = _native.NATIVE
report(INSTALLED)
if models.DEVICE.type == "cpu":
    report(_native.Native())
