"""Runs on two ranks, with the real DeepSpeed. Each layout has to equal one process."""

import contextlib
import copy
import datetime
import functools
import itertools
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn
from torch.testing import assert_close

import clipcore
import clipcore_torch
import stacked
import too_fast
from common import build
from compatibility.attached import DeepSpeedCheckpoint, GuardInDeepSpeedCheckpoint
from compatibility.check import check_resumes
from guarded import count_allocations
from launch import shared_folder
from sweeps import sampled
from torch_training import RULE, batches, by_hand, loss_of, make_model
from trainer_runs import hugging_face_trainer, lightning_run

# It would be compiled for minutes. The attribute `deepspeed.comm.torch` is PyTorch itself.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")  # The data has a NaN.
DATA = batches(8, nan_at=[5])
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
BFLOAT16 = {"bf16": {"enabled": True}}
WIDE_SUMS = {**BFLOAT16, "data_types": {"grad_accum_dtype": "fp32"}}
FLOAT16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}}
LAYOUTS = {
    "0": {},
    "1": {"zero": {"stage": 1}},
    "2": {"zero": {"stage": 2}},
    "2 round robin": {"zero": {"stage": 2, "round_robin_gradients": True, **OFFLOAD}},
    "3": {"zero": {"stage": 3, "sub_group_size": 8}},
    "1 offload": {"zero": {"stage": 1, **OFFLOAD}},
    "3 offload": {"zero": {"stage": 3, **OFFLOAD}},
}
NARROW_LAYOUTS = {
    **{f"{stage} bf16": {"zero": {"stage": stage}, **BFLOAT16} for stage in range(4)},
    **{f"{stage} wide sums": {"zero": {"stage": stage}, **WIDE_SUMS} for stage in (1, 2, 3)},
    **{f"{n} offload bf16": {"zero": {"stage": n, **OFFLOAD}, **BFLOAT16} for n in (2, 3)},
}
RULES = [
    "monitor(zclip(warmup_steps=2, max_norm=None, scope='tensor', exclude='2.bias'))",
    "chain(skip_spikes(on='both', warmup_steps=3), "
    "partition({'0': autoclip(30)}, clip_value(0.1)))",
    "chain(spike_guard(), clip_update(0.02))",
    "autoclip(30, norm_type='inf', scope='shared', nonfinite='skip')",
    "agc(0.1, unit_axis=None)",
    "standardize()",
]


@pytest.fixture(scope="module", autouse=True)
def process_group():
    # DeepSpeed offers float16 only on some CPUs, but PyTorch computes it on all.
    accelerator = type(deepspeed.get_accelerator())
    accelerator.is_fp16_supported = lambda _: True
    accelerator.supported_dtypes = lambda _: [torch.float32, torch.bfloat16, torch.float16]
    deepspeed.init_distributed("gloo", timeout=datetime.timedelta(seconds=60))


def in_groups(model, kind=torch.optim.AdamW):
    named = dict(model.named_parameters())
    groups = [
        {"params": [p for name, p in named.items() if "bias" in name], "weight_decay": 0},
        {"params": [p for name, p in named.items() if "bias" not in name], "weight_decay": 0.1},
    ]
    return kind(groups, 0.05)


def with_momentum(model):
    """Make an optimizer whose steps, unlike Adam's, show the size of the gradients."""
    return in_groups(model, lambda groups, _: torch.optim.SGD(groups, 0.01, momentum=0.5))


def config(zero=None, **settings):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0,
        "zero_optimization": zero or {"stage": 0},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **settings,
    }


def engine_for(layout, model=None, make_optimizer=with_momentum):
    model = model or make_model()
    options = {"optimizer": make_optimizer(model), "config": config(**copy.deepcopy(layout))}
    return deepspeed.initialize(model=model, **options)[0]


def train(engine, data):
    dtype = next(engine.parameters()).dtype
    for batch in data:
        for row in batch.chunk(2)[dist.get_rank()]:
            engine.backward(loss_of(engine, row[None].to(dtype)))
            engine.step()


def weights(engine):
    full = (safe_get_full_fp32_param(param) for param in engine.parameters())
    pairs = zip(full, engine.parameters(), strict=True)
    return [(param if whole is None else whole).detach().float() for whole, param in pairs]


def in_one_process(text, data, model=None, cap=None, make_optimizer=with_momentum):
    model, clip = model or make_model(), clipcore_torch.Clipper(build(text))
    optimizer = make_optimizer(model)
    clip.attach(optimizer, model)
    if cap:
        clipcore_torch.clip_norm(cap).attach(optimizer)
    for batch in data:
        optimizer.zero_grad()
        clip.observe_loss(loss := loss_of(model, batch))
        loss.backward()
        optimizer.step()
    return [param.detach() for param in model.parameters()], clip


@pytest.mark.parametrize("name", sampled(LAYOUTS, ["2", "3"]))
def test_stacks_get_the_numbers_of_whole_layers_apart(name):
    rule = build("chain(standardize(), zclip(warmup_steps=2, scope='tensor'), clip_update(0.01))")
    layout = {**LAYOUTS[name], "gradient_accumulation_steps": 1}
    engine = engine_for(layout, stacked.Model(), lambda m: torch.optim.SGD(m.parameters(), 0.1))
    clipcore_torch.Clipper(rule, stacked="layers").attach(engine)
    for grads in stacked.STEPS:
        engine.backward(engine(grads))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        found = copy.deepcopy(engine.module.state_dict())
    stacked.assert_same(found, stacked.trained_apart(rule))


def attached(text, layout, model=None):
    engine, clip = engine_for(layout, model), clipcore_torch.Clipper(build(text))
    clip.attach(engine)
    return engine, clip


def assert_equals_one_process(text, name, layout, tolerance):
    engine, clip = attached(text, layout)
    train(engine, DATA)
    expected, alone = in_one_process(text, DATA)
    about = {"rtol": tolerance, "atol": tolerance / 10, "msg": lambda m: f"{name}, {text}: {m}"}
    assert_close(weights(engine), expected, **about)
    assert_close(clip.metrics(), alone.metrics(), **about)
    assert clip.metrics()["skipped_steps"] >= 1
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        in_model = [param.detach().clone() for param in engine.parameters()]
    assert_close(in_model, [w.to(in_model[0].dtype) for w in weights(engine)], rtol=0, atol=0)
    return clip, alone


def test_autoclip_equals_a_loop_without_clipcore():
    expected, norms = by_hand(DATA, in_groups)
    for layout in sampled(LAYOUTS.values(), [LAYOUTS[name] for name in ("0", "2", "3 offload")]):
        engine, clip = engine_for(layout, None, in_groups), clipcore_torch.Clipper(RULE)
        clip.attach(engine)
        train(engine, DATA)
        assert_close(weights(engine), [w.detach() for w in expected], rtol=1e-4, atol=1e-5)
        assert_close(clip.state_dict()["history"]["norms"], [norms], rtol=1e-4, atol=0)
        if layout:
            assert float(engine.get_global_grad_norm()) == pytest.approx(norms[-1], rel=1e-4)


def test_each_rule_equals_one_process():
    every = list(itertools.product(LAYOUTS, RULES))
    for name, text in sampled(every, every[::7]):
        assert_equals_one_process(text, name, LAYOUTS[name], 1e-4)


@pytest.mark.sweep
def test_bfloat16_equals_one_process_roughly():
    rules = ["clip_norm(0.5, scope='tensor')", "chain(skip_above(20), clip_update(0.005))"]
    every = list(itertools.product(rules, NARROW_LAYOUTS))
    for text, name in sampled(every, every[::4]):
        assert_equals_one_process(text, name, NARROW_LAYOUTS[name], 0.05)


def test_float16_is_unscaled_and_its_scale_backs_off():
    for stage in sampled((1, 2, 3), (2,)):
        layout = {"zero": {"stage": stage}, **FLOAT16}
        engine, clip = attached("clip_norm(0.5, nonfinite='zero')", layout)
        train(engine, DATA)
        expected, alone = in_one_process("clip_norm(0.5)", DATA)
        assert_close(weights(engine), expected, rtol=0.01, atol=1e-3)
        assert clip.metrics()["norm"] == pytest.approx(alone.metrics()["norm"], rel=0.01)
        assert engine.optimizer.loss_scale == 8


def test_float16_at_stage_0_is_unscaled_as_the_engine_does_it():
    """DeepSpeed 0.20.3 divides by the loss scale there, but never multiplies the loss by it."""
    expected, _ = in_one_process("clip_norm(0.5)", DATA)
    engine, _ = attached("clip_norm(0.5)", {"fp16": {"enabled": True, "loss_scale": 1}})
    train(engine, DATA)
    assert_close(weights(engine), expected, rtol=0.01, atol=1e-3)

    def norm_of_a_step(engine):
        before = torch.cat([weight.flatten() for weight in weights(engine)])
        train(engine, DATA[:1])
        return float(before.dist(torch.cat([w.flatten() for w in weights(engine)])))

    def plain_sgd(model):
        return torch.optim.SGD(model.parameters(), 1.0)  # Small steps would round away.

    bare, engine = (engine_for(FLOAT16, None, plain_sgd) for _ in range(2))
    unclipped = norm_of_a_step(bare)
    (clip := clipcore_torch.clip_norm(unclipped / 2)).attach(engine)
    assert norm_of_a_step(engine) == pytest.approx(unclipped / 2, rel=0.05)
    assert clip.metrics()["norm"] == pytest.approx(unclipped, rel=0.05)


def test_deepspeeds_own_optimizers_equal_pytorchs():
    """DeepSpeed's optimizers take a minute to compile, so CI takes only PyTorch's."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    text = "chain(skip_above(20), clip_norm(0.5), clip_update(0.02))"
    own = [
        (DeepSpeedCPUAdam, LAYOUTS["3 offload"], 1e-4),
        (DeepSpeedCPUAdam, LAYOUTS["1 offload"], 1e-4),
        (FusedAdam, BFLOAT16, 0.05),
    ]
    expected, _ = in_one_process(text, DATA, make_optimizer=in_groups)
    for kind, layout, tolerance in sampled(own, [(torch.optim.AdamW, LAYOUTS["2"], 1e-4)]):
        engine = engine_for(layout, None, functools.partial(in_groups, kind=kind))
        clipcore_torch.Clipper(build(text)).attach(engine)
        train(engine, DATA)
        assert_close(weights(engine), expected, rtol=tolerance, atol=tolerance / 10)


def test_a_monitor_blames_the_same_tensors():
    clip, alone = assert_equals_one_process("monitor(spike_guard())", "3", LAYOUTS["3"], 1e-4)

    def blamed(clipper):
        return [(e["step"], [t["name"] for t in e["tensors"]]) for e in clipper.events()]

    assert blamed(clip) == blamed(alone)
    assert {4, 6} <= {step for step, _ in blamed(clip)}


@pytest.mark.sweep
def test_moments_that_are_not_finite_are_named():
    layouts = {**LAYOUTS, **NARROW_LAYOUTS}
    for name in sampled(layouts, ("2", "3", "1 wide sums")):
        healthy, ruined = (engine_for(layouts[name], None, in_groups) for _ in range(2))
        for engine in (healthy, ruined):
            clipcore_torch.spike_guard().attach(engine)
            train(engine, DATA[:5])
        train(healthy, DATA[:5])
        for moments in ruined.basic_optimizer.state.values():
            moments["exp_avg_sq"].fill_(torch.inf)
        with pytest.warns(UserWarning, match="state holds NaN or inf, in exp_avg_sq of") as caught:
            train(ruined, DATA[:5])
        assert [each.filename for each in caught if "exp_avg_sq" in str(each.message)] == [__file__]


class Awkward(nn.Module):
    """A model with tied, frozen and unused weights, and one too small to divide."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(2, 2, 2, padding=1)
        self.first, self.frozen, self.second = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.second.weight, self.head = self.first.weight, nn.Linear(12, 1)
        self.frozen.requires_grad_(False)
        self.unused_bias = nn.Parameter(torch.ones(3))

    def forward(self, x):
        x = self.second(self.frozen(self.first(x))).tanh()
        return self.head(self.conv(x.view(-1, 2, 2, 1)).flatten(1))


def test_tied_frozen_and_unused_weights_are_clipped_as_in_one_process():
    text = "clip_norm(0.1, scope='tensor', exclude=('second', 'frozen'))"
    expected, alone = in_one_process(text, DATA, Awkward())
    for name in sampled(LAYOUTS, ("2", "3")):
        engine, clip = attached(text, LAYOUTS[name], Awkward())
        train(engine, DATA)
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            assert_close(list(engine.parameters()), expected, rtol=1e-4, atol=1e-5)
        assert_close(clip.metrics(), alone.metrics(), rtol=1e-4, atol=0)


def test_the_engines_checkpoints_carry_the_history():
    text = "monitor(spike_guard(scope='tensor'))"
    for name in sampled(LAYOUTS, ("0", "3")):
        path = shared_folder() / f"checkpoint {name}"
        engine, clip = attached(text, LAYOUTS[name])
        train(engine, DATA[:5])
        engine.save_checkpoint(path, None, {"mine": 1})
        train(engine, DATA[5:])
        resumed, new = attached(text, LAYOUTS[name])
        assert resumed.load_checkpoint(path)[1]["mine"] == 1
        train(resumed, DATA[5:])
        assert json.dumps(new.state_dict()) == json.dumps(clip.state_dict())
        assert_close(weights(resumed), weights(engine), rtol=0, atol=0)

    command = [sys.executable, "-m", "clipcore", "report", path]
    assert " 4  clipped" in subprocess.run(command, capture_output=True, text=True).stdout

    tuned, fresh = attached(text, LAYOUTS[name])
    tuned.load_checkpoint(path, load_module_only=True)
    assert fresh.metrics()["steps"] == 0
    clipcore_torch.spike_guard().attach(tuned)
    with pytest.warns(UserWarning, match="loaded a checkpoint before attach"):
        train(tuned, DATA[:1])
    with pytest.raises(clipcore.StateError, match=r"1 clipper.* 2 are attached"):
        tuned.load_checkpoint(path)


def test_a_released_checkpoint_restores_clippers_in_the_order_of_attaching():
    check_resumes(DeepSpeedCheckpoint, 2)
    check_resumes(GuardInDeepSpeedCheckpoint, 3)
    check_resumes(GuardInDeepSpeedCheckpoint, 4)


def test_the_engines_own_clipping_warns_and_acts_as_a_cap():
    text = "clip_norm(3, scope='tensor')"
    expected, _ = in_one_process(text, DATA, cap=1.0)
    for name in sampled(["2", "3", "1 offload", "3 offload"], ["1 offload"]):
        settings = config(**LAYOUTS[name])
        del settings["gradient_clipping"]
        model = make_model()
        engine = deepspeed.initialize(model=model, optimizer=with_momentum(model), config=settings)[
            0
        ]
        with pytest.warns(UserWarning, match="gradient_clipping is 1.0"):
            clipcore_torch.Clipper(build(text)).attach(engine)
        train(engine, DATA)
        assert_close(weights(engine), expected, rtol=1e-4, atol=1e-5)


def test_wrong_uses_are_errors():
    for name in ("2", "3"):
        engine, clip = engine_for(LAYOUTS[name]), clipcore_torch.spike_guard()
        for wrong in (
            lambda: clip(engine),  # noqa: B023
            lambda: clip(engine.parameters()),  # noqa: B023
            lambda: clipcore_torch.clip_grad_norm_(engine.parameters(), 1.0),  # noqa: B023
            lambda: clip.attach(engine.optimizer),  # noqa: B023
        ):
            with pytest.raises(ValueError, match=r"clip.attach\(engine\)"):
                wrong()
        with pytest.raises(ValueError, match="unit_axis=None"):
            clipcore_torch.agc().attach(engine)
        with pytest.raises(ValueError, match="matches no tensor"):
            clipcore_torch.spike_guard(exclude="nowhere").attach(engine)
        assert "step" not in vars(engine)
        clip.attach(engine.basic_optimizer)
        with pytest.raises(ValueError, match="one partition at a time"):
            train(engine, DATA[:1])


def test_what_cannot_work_is_refused_at_set_up():
    from deepspeed.moe.layer import MoE
    from deepspeed.pipe import PipelineModule

    muon = {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}  # Its own Adam compiles.
    adam = {"type": "Adam", "params": {"torch_adam": True}}
    for reason, make, settings in (
        ("Muon", make_model, config({"stage": 2}, optimizer=muon)),
        ("no optimizer", make_model, config()),
        ("MoE", lambda: MoE(4, nn.Linear(4, 4), 2, 2), config(optimizer=adam)),
        ("pipeline", lambda: PipelineModule(list(make_model()), 2), config(optimizer=adam)),
    ):
        model = make()
        engine = deepspeed.initialize(
            model=model, model_parameters=model.parameters(), config=settings
        )[0]
        with pytest.raises(ValueError, match=reason):
            clipcore_torch.spike_guard().attach(engine)
    deepspeed.utils.groups.mpu = None


def test_variants_with_a_step_of_their_own_are_refused():
    zenflow = {"zenflow": {"update_interval": 2}, **OFFLOAD}
    adam = {"optimizer": {"type": "Adam", "params": {"lr": 0.01}}}
    autocast = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
    for reason, layout in (
        ("torch_autocast", {"zero": {"stage": 2}, **autocast}),
        ("torch_autocast", {"zero": {"stage": 3}, **autocast}),
        ("ZenFlow", {"zero": {"stage": 2, **zenflow}, **adam}),
        ("ZenFlow", {"zero": {"stage": 3, **zenflow}, **adam}),
    ):
        engine = engine_for(layout, nn.Linear(4, 4), in_groups)
        with pytest.raises(ValueError, match=reason):
            clipcore_torch.spike_guard().attach(engine)


@contextlib.contextmanager
def counting_collectives():
    sizes, all_reduce = [], dist.all_reduce

    def counted(tensor, *args, **kwargs):
        sizes.append(tensor.numel())
        return all_reduce(tensor, *args, **kwargs)

    dist.all_reduce = counted
    try:
        yield sizes
    finally:
        dist.all_reduce = all_reduce


def test_a_step_costs_one_small_collective_and_remove_ends_it():
    engine, clip = engine_for(LAYOUTS["3"]), clipcore_torch.monitor(clipcore.spike_guard())
    with clip.attach(engine.optimizer, engine), counting_collectives() as sizes:
        train(engine, DATA[:3])
    with counting_collectives() as own:
        train(engine, DATA[:3])
    assert sorted(sizes) == sorted(own + [4] * 3)
    assert clip.metrics()["steps"] == 3
    assert not {"step", "backward", "save_checkpoint"} & {*vars(engine), *vars(engine.optimizer)}


def test_the_code_in_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text()
    (code,) = re.findall(r"^```python\n(import deepspeed.*?)^```", page, re.M | re.S)
    with contextlib.chdir(shared_folder()):
        exec(code, {})
    assert (shared_folder() / "checkpoints/latest").exists()


BY_LOSS = "chain(autoclip(30), skip_spikes(on='loss', warmup_steps=3))"


def assert_trained_as_by_hand(clipper, engine):
    expected, alone = in_one_process(BY_LOSS, DATA)
    assert alone.metrics()["skipped_steps"] > 1
    assert_close(weights(engine), expected, rtol=1e-4, atol=1e-5)
    mine, theirs = (each.state_dict()["parts"]["1"]["history"] for each in (clipper, alone))
    assert_close(mine, theirs, rtol=1e-4, atol=0)


def test_the_loop_may_count_the_micro_batches_itself():
    for name in sampled(("0", "2", "3"), ("2",)):
        engine, clip = attached(BY_LOSS, {**LAYOUTS[name], "managed_gradient_accumulation": False})
        for batch in DATA:
            for row in batch.chunk(2)[dist.get_rank()]:
                engine.backward(loss_of(engine, row[None]))
            engine.step()
        assert_trained_as_by_hand(clip, engine)


def test_an_engine_is_clipped_in_accelerate():
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.utils import GradientAccumulationPlugin

    with on_accelerate():
        plugin = DeepSpeedPlugin(hf_ds_config=config({"stage": 2}))
        twice = GradientAccumulationPlugin(2, sync_each_batch=True)  # ZeRO has no no_sync.
        accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_plugin=twice)
        model = make_model()
        engine, optimizer = accelerator.prepare(model, with_momentum(model))
        clip = clipcore_torch.Clipper(build(BY_LOSS))
        with pytest.raises(ValueError, match=r"clip.attach\(engine\)"):
            clip.attach(optimizer)
        clip.attach(optimizer, engine)
        for row in DATA.reshape(-1, 2, 2, 5)[:, dist.get_rank()].reshape(-1, 1, 5):
            with accelerator.accumulate(engine):
                accelerator.backward(loss_of(engine, row))
                optimizer.step()
        assert_trained_as_by_hand(clip, engine)


def test_an_engine_is_clipped_in_hugging_face():
    import transformers

    from clipcore_torch.transformers import ClipCallback

    is_oldest = transformers.__version__.startswith("4.")

    def trained(name, resume=None):
        callback, settings = ClipCallback(BY_LOSS), config({"stage": 3}, gradient_clipping="auto")
        settings["fp16"] = {"enabled": False}  # Older releases cast the inputs otherwise.
        # The oldest release and DeepSpeed would each divide the loss among the micro-batches.
        micro_batches = 1 if is_oldest else 2
        settings["train_micro_batch_size_per_gpu"] = settings["gradient_accumulation_steps"] = (
            "auto"
        )
        options = {"per_device_train_batch_size": 2 // micro_batches}
        options.update(gradient_accumulation_steps=micro_batches, remove_unused_columns=False)
        options.update(deepspeed=settings, use_cpu=False, save_steps=4)
        options["accelerator_config"] = {"use_configured_state": True}
        with on_accelerate():
            trainer = hugging_face_trainer(shared_folder() / name, DATA, [callback], **options)
            trainer.create_optimizer = lambda: with_momentum(trainer.model.net)
            trainer.train(resume)
            assert_trained_as_by_hand(callback, trainer.model_wrapped)
        return callback, trainer

    first, trainer = trained("first")
    logged = trainer.state.log_history[3]
    if not is_oldest:  # That logs no norm unless it clips.
        assert logged["grad_norm"] == pytest.approx(logged["clip/norm"])
    second, _ = trained("second", str(shared_folder() / "first/checkpoint-4"))
    assert json.dumps(second.state_dict()) == json.dumps(first.state_dict())


HIGH_SCALE = {"fp16": {**FLOAT16["fp16"], "initial_scale_power": 12}}
GUARDED = {**LAYOUTS, **NARROW_LAYOUTS, "2 fp16": {"zero": {"stage": 2}, **HIGH_SCALE}}


@pytest.mark.filterwarnings("ignore:the optimizer made NaN")
@pytest.mark.parametrize("name", sampled(["1 bf16", "2 bf16", "1 wide sums"], ["2 bf16"]))
def test_a_guard_keeps_the_16_bit_weights_once_and_leaves_no_old_moments(name, monkeypatch):
    allocated = count_allocations(monkeypatch)
    torch.manual_seed(0)
    model = nn.Linear(64, 64, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    settings = config(**NARROW_LAYOUTS[name])
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    guard, start = clipcore_torch.Guard(engine, model), model.weight.detach().clone()

    def step():
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(torch.ones(1, 64, dtype=torch.bfloat16)).square().mean())
            engine.step()

    for _ in range(4):
        step()
    # Each rank has two halves of the weights, the masters and the moments, and two step counts.
    assert sum(allocated) == 64 * 64 * (2 + 4 + 8) + 2 * 4
    next(iter(optimizer.state.values()))["exp_avg"].fill_(math.nan)
    step()
    assert guard.events()[-1]["to_step"] == 0
    assert_close(model.weight, start, rtol=0, atol=0)
    step()
    assert safe_get_full_optimizer_state(model.weight, "exp_avg").isfinite().all()


@pytest.mark.parametrize("name", sampled([*GUARDED], ["0", "2 bf16", "3"]))
def test_a_guard_limits_an_engines_learning_rate_as_in_one_process(name):
    model = nn.Linear(4, 1, bias=False)
    model.weight.data = torch.tensor(too_fast.START).view(1, 4)
    engine = engine_for(GUARDED[name], model, lambda m: torch.optim.SGD(m.parameters(), 5.0))
    guard, dtype = clipcore_torch.Guard(engine, model, "no_op"), model.weight.dtype
    x, y = (torch.tensor(a).chunk(2)[dist.get_rank()].to(dtype) for a in (too_fast.X, too_fast.Y))
    while guard.metrics()["steps"] == guard.metrics()["skipped_steps"]:
        for inputs, targets in zip(x.chunk(2), y.chunk(2), strict=True):
            engine.backward((engine(inputs) - targets).square().mean())
            engine.step()
    assert guard.metrics()["rate_factor"] == pytest.approx(too_fast.FIRST_FACTOR, rel=0.03)


def test_a_guard_rolls_an_engine_back():
    for name in sampled([*GUARDED], ["0", "1", "2 fp16", "3 bf16", "3 offload"]):
        engine = engine_for(GUARDED[name], make_optimizer=in_groups)
        guard = clipcore_torch.Guard(engine, engine.module, recover=clipcore.Recovery(every=8))
        clean = batches(8) / 30

        def state(engine=engine):
            inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
            with torch.no_grad():
                output = engine(torch.ones(1, 4, dtype=next(engine.parameters()).dtype))
            return copy.deepcopy((weights(engine), output, [*inner.state.values()]))

        good = {}
        for batch in torch.cat([clean] * 3):
            train(engine, batch[None])
            good[guard.metrics()["steps"]] = state()
        param = engine.module[2].weight
        for tensor in (getattr(param, "ds_tensor", param), param):
            tensor.data.fill_(math.nan)
        for batch in torch.cat([clean, clean]):
            if not guard.metrics()["rollbacks"]:
                train(engine, batch[None])
        wanted = good[guard.events()[-1]["to_step"]]
        if "fp16" in name:
            assert engine.optimizer.loss_scale == 2**12
        assert_close(state(), wanted, rtol=0, atol=0, msg=lambda m, name=name: f"{name}: {m}")
        train(engine, clean[:1])
        assert math.isfinite(guard.metrics()["norm"]), name

    engine.save_checkpoint(shared_folder() / "guarded")
    resumed = engine_for(GUARDED[name], make_optimizer=in_groups)
    second = clipcore_torch.Guard(resumed, resumed.module)
    resumed.load_checkpoint(shared_folder() / "guarded")
    assert second.state_dict() == guard.state_dict()


def test_a_guard_in_hugging_face_turns_the_engines_own_clipping_off():
    from transformers import TrainerCallback

    from clipcore_torch.transformers import GuardCallback

    class Harm(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            assert trainer.model_wrapped.optimizer.clip_grad == 0
            if state.global_step == 3:
                model.net[2].weight.data.fill_(math.nan)

    settings = config({"stage": 2}, gradient_clipping="auto", fp16={"enabled": False})
    options = {"per_device_train_batch_size": 1, "remove_unused_columns": False}
    options.update(deepspeed=settings, use_cpu=False, max_grad_norm=1.0, save_strategy="no")
    options["accelerator_config"] = {"use_configured_state": True}
    with on_accelerate():
        callbacks = [guard := GuardCallback(), Harm()]
        trainer = hugging_face_trainer(shared_folder(), batches(18) / 30, callbacks, **options)
        trainer.create_optimizer = lambda: with_momentum(trainer.model.net)
        trainer.train()
    assert guard.metrics()["rollbacks"] == 1
    assert trainer.model.net[2].weight.isfinite().all()


def test_an_engine_is_clipped_in_lightning():
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    from clipcore_torch.lightning import ClipCallback

    class OnCpu(DeepSpeedStrategy):
        """A strategy that runs on a CPU, since Lightning's own insists on CUDA."""

        setup_environment = DDPStrategy.setup_environment

        def setup_distributed(self):
            self.set_world_ranks()

        root_device = torch.device("cpu", 0)

    def trained(data, resume=None):
        settings, callback = config({"stage": 2}), ClipCallback(BY_LOSS)
        del settings["gradient_accumulation_steps"], settings["gradient_clipping"]
        own = data.reshape(-1, 2, 2, 5)[:, dist.get_rank()]
        options = {"devices": 2, "strategy": OnCpu(config=settings), "accumulate_grad_batches": 1}
        options.update(use_distributed_sampler=False, resume=resume)
        _, trainer = lightning_run(shared_folder(), own, [callback], with_momentum, **options)
        return callback, trainer

    trained(DATA[:4])[1].save_checkpoint(shared_folder() / "half")
    callback, trainer = trained(DATA[4:], shared_folder() / "half")
    assert_trained_as_by_hand(callback, trainer.model)


def test_tensor_parallelism_is_refused():
    """This case comes last, because it changes DeepSpeed's groups for the whole process."""
    split = {"layer_specs": [{"patterns": [r"0\.weight"], "partition_type": "column"}]}
    layout = {"tensor_parallel": {"autotp_size": 2, "partition_config": split}}
    engine = engine_for(layout, nn.Sequential(nn.Linear(4, 4)))
    with pytest.raises(ValueError, match="tensor parallelism"):
        clipcore_torch.spike_guard().attach(engine)


@contextlib.contextmanager
def on_accelerate():
    """Without GPUs, accelerate takes each of DeepSpeed's ranks for the only one."""
    from accelerate.state import AcceleratorState, PartialState

    os.environ["ACCELERATE_USE_DEEPSPEED"], rank = "true", dist.get_rank()
    vars(PartialState()).update(num_processes=2, process_index=rank, local_process_index=rank)
    try:
        yield
    finally:
        del os.environ["ACCELERATE_USE_DEEPSPEED"]
        AcceleratorState._reset_state(reset_partial_state=True)
