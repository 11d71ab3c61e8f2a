"""`Guard` with its defaults, beside `clip_grad_norm_` and the same optimizer."""

import itertools
import math
import warnings

import numpy as np
import torch
from torch import nn

import clipcore_torch
from speed.harness import compare_totals, print_text, wanted
from speed.torch_models import CLOCK, DEVICE, GPT2, LORA, Model, peak_bytes

IS_CARD = DEVICE.type == "cuda"
WHOLE_STEPS = {"settling": 0, "clock": CLOCK, "in_a_row": 50 if IS_CARD else 1}


def optimizer_step(name, shapes, dtype, *, fused, is_bounded=False):
    """Weights of 0.02 move by 0.2% a step, as in pretraining, or by far more than the bound."""
    kind = f"{str(dtype).removeprefix('torch.')}, {'fused' if fused else 'plain'}"
    if not wanted(title := f"Guard, {name}, {kind}" + ", bound acting" * is_bounded):
        return
    model = Model(shapes, dtype)
    with torch.no_grad():
        torch._foreach_mul_(model.params, 0.02)
    start = [param.detach().clone() for param in model.params] if is_bounded else None
    rate = 0.05 if is_bounded else 4e-5
    guarded, plain = (torch.optim.AdamW(model.params, rate, fused=fused) for _ in range(2))
    guard = clipcore_torch.Guard(guarded, model.module)

    def ours():
        guard.observe_loss(1.0)
        guarded.step()

    def theirs():
        nn.utils.clip_grad_norm_(model.params, 2 * model.norm)
        plain.step()

    def from_the_start():
        """Or the bound would give way to gradients that never turn."""
        with torch.no_grad():
            torch._foreach_copy_(model.params, start)

    def memory():
        """These four steps hold a sample, and no snapshot, which takes no device's memory."""
        peak, peers = (max(peak_bytes(entry) for _ in range(4)) for entry in (ours, theirs))
        return f"{(peak - peers) / sum(p.nbytes for p in model.params):+.1%}"

    before = from_the_start if is_bounded else None
    compare_totals(
        title, ours, theirs, before=before, clock=CLOCK, memory=str if before else memory
    )
    metrics = guard.metrics()
    assert metrics["bounded_steps"] == metrics["steps"] * is_bounded, metrics


def whole_step(name, width, layers, rows, steps=2000):
    if not wanted(title := f"Guard, whole steps of a Llama, {name}"):
        return
    from transformers import LlamaConfig, LlamaForCausalLM

    from guard_study.language_model import standard_library

    sizes = {"hidden_size": width, "intermediate_size": 8 * width // 3, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=128, num_attention_heads=width // 32, use_cache=False, **sizes)
    windows = standard_library().windows.to(DEVICE)

    def trainer(is_guarded):
        torch.manual_seed(0)
        generator = torch.Generator(DEVICE).manual_seed(0)
        with DEVICE:
            model = LlamaForCausalLM(config)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3 * 96 / width, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 100, 1, 2 - 2 * step / steps)
        )
        guard = clipcore_torch.Guard(optimizer, model) if is_guarded else None

        def step():
            chosen = torch.randint(len(windows), (rows,), generator=generator, device=DEVICE)
            tokens = windows[chosen, :-1].long()
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=IS_CARD):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            if guard is None:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()

        return step

    compare_totals(title, trainer(True), trainer(False), steps, **WHOLE_STEPS)


def small_network(name, make_model, steps=2000):
    """Whole steps of a classifier whose labels are noisy, so that it keeps learning."""
    if not wanted(title := f"Guard, whole steps of {name}, batch 64"):
        return
    inputs = torch.randn(512, 64, 32, device=DEVICE)
    scores = inputs @ torch.randn(32, 10, device=DEVICE)
    labels = (scores + 2 * torch.randn_like(scores)).argmax(2)

    def trainer(is_guarded):
        torch.manual_seed(0)
        model = make_model().to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        guard = clipcore_torch.Guard(optimizer, model) if is_guarded else None
        batches = itertools.cycle(zip(inputs, labels, strict=True))

        def step():
            x, y = next(batches)
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            if guard is not None:
                guard.observe_loss(loss)
            loss.backward()
            if guard is None:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        return step

    compare_totals(title, trainer(True), trainer(False), steps, **WHOLE_STEPS)


def perceptron(*middle):
    hidden = [nn.Linear(32, 64), *middle, nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(64, 10))


def random_shapes(seed):
    rng = np.random.default_rng(seed)
    count = int(np.exp(rng.uniform(math.log(20), math.log(500))))
    sides = np.ceil(math.sqrt(1e7 / count) * rng.lognormal(0, 0.6, (count, 2))).astype(int)
    return [tuple(pair[: rng.integers(1, 3)].tolist()) for pair in sides]


warnings.filterwarnings(
    "ignore", "some weights do not move"
)  # In bfloat16 most updates round away.
torch.manual_seed(0)
print_text(f"torch {torch.__version__} on {DEVICE}, {torch.get_num_threads()} threads")
MODELS = {"GPT-2 124M": GPT2, "LoRA": LORA}
MODELS |= {f"{len(shapes)} random shapes": shapes for shapes in map(random_shapes, range(3))}
for name, shapes in MODELS.items():
    for dtype in (torch.float32, torch.bfloat16):
        for fused in (False, True):
            optimizer_step(name, shapes, dtype, fused=fused)
    optimizer_step(name, shapes, torch.float32, fused=True, is_bounded=True)
small_network("an MLP with 6 tensors", perceptron)
small_network("that MLP with batch norm", lambda: perceptron(nn.BatchNorm1d(64)))
if IS_CARD:
    whole_step("85M weights, 16,384 tokens", 768, 12, 256, steps=300)
else:
    whole_step("0.4M weights, 512 tokens", 96, 3, 8)
    whole_step("0.8M weights, 1,024 tokens", 128, 4, 16)
