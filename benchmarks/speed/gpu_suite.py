"""A CUDA card: `fused=True` beside plain operations and `clip_grad_norm_`.

Times run from an idle card until it is idle again, so they hold the host's share too.
"""

import warnings

import torch
from torch import nn

import clipcore
import clipcore_torch
from speed.harness import compare, wanted
from speed.torch_models import DEVICE, LLAMA, LORA, POLICY, llama, until_idle

MODELS = {
    "Llama-like, 100M": LLAMA,
    "Llama-like, 500M": llama(1536, 16, 4096, 32000),
    "LoRA, 448 tensors": LORA,
    "an RL policy, 12 tensors": POLICY,
}
RULES = {
    "spike_guard": lambda limit: clipcore.spike_guard(max_norm=limit),
    "monitor": lambda limit: clipcore.monitor(clipcore.spike_guard(max_norm=limit)),
    "autoclip per tensor": lambda limit: clipcore.autoclip(100, scope="tensor", max_norm=limit),
}


def case(model, dtype, rule="spike_guard", clips=False):
    title = f"{model}, {dtype}, {rule}, {'clipping' if clips else 'no clipping'}"
    if not wanted(title):
        return
    original = [torch.randn(shape, dtype=dtype, device=DEVICE) for shape in MODELS[model]]
    params = [nn.Parameter(torch.empty_like(grad)) for grad in original]
    for param, grad in zip(params, original, strict=True):
        param.grad = grad.clone()
    limit = clipcore_torch.get_total_norm(original).item() * (0.5 if clips else 2)
    fused, plain = (clipcore_torch.Clipper(RULES[rule](limit), fused=f) for f in (True, False))
    entries = {
        "clipcore fused": lambda: fused(params),
        "clipcore plain": lambda: plain(params),
        "clip_grad_norm_": lambda: nn.utils.clip_grad_norm_(params, limit),
    }

    def restore():
        torch._foreach_copy_([param.grad for param in params], original)

    compare(title, entries, 50, before=restore, clock=until_idle)
    for counts in (fused.metrics(), plain.metrics()):
        assert counts["clipped_steps"] == counts["steps"] * clips, counts


def main():
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name(DEVICE)}")
    warnings.filterwarnings("error", "fused=True is not used")  # It would time the wrong thing.
    for model in MODELS:
        for dtype in (torch.float32, torch.bfloat16):
            case(model, dtype)
            case(model, dtype, clips=True)
    for rule in ("monitor", "autoclip per tensor"):
        case("Llama-like, 100M", torch.bfloat16, rule)


if __name__ == "__main__":
    if DEVICE.type == "cuda":
        main()
    else:
        print("\nThe gpu suite is left out: it needs --device cuda.")
