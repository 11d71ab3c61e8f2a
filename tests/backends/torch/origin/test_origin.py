"""Tests that a guard reports where a NaN or inf began, and that its replay changes nothing."""

import copy
import json
import math
import random
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

import clipcore
import clipcore_torch
from clipcore_torch import lightning as for_lightning
from clipcore_torch import transformers as for_hugging_face
from clipcore_torch._origin import _recording
from guarded import rows
from interrupts import interrupted_at
from sweeps import sampled

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds", "ignore:the optimizer made NaN")


def origin(where=None, module=None, micro_batch=None, rows=None, **more):
    fields = {"where": where, "module": module, "micro_batch": micro_batch, "rows": rows}
    return {**fields, "rank": 0, **more}


def origins_by_step(guard):
    return {event["step"]: event["origin"] for event in guard.events() if "origin" in event}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.odd = Function(function)

    def forward(self, x):
        return self.odd(x) + self.linear(x)


def net(function=torch.tanh):
    """Return a model whose module "1.odd" applies `function` to the input, after a PReLU."""
    torch.manual_seed(0)
    scale = nn.PReLU(init=1.0)
    return nn.Sequential(scale, Block(function), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


def mean_square(output, target):
    return (output - target).square().mean()


class Loop:
    """A training loop with three micro-batches in each step, whose features are from 1 to 2."""

    def __init__(self, model, is_guarded=True, loss=mean_square, fused=False, **options):
        self.model = self.call = model
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        self.guard = clipcore_torch.Guard(self.optimizer, model, **options) if is_guarded else None
        self.loss = loss
        self.steps = 0

    def backward(self, value=None, column=1):
        """Accumulate a step's gradients, with `value` in row 5 of micro-batch 1."""
        self.steps += 1
        self.model.zero_grad()
        batches = (1 + rows(self.steps, 24).sigmoid()).view(3, 8, 5)
        if value is not None:
            batches[1, 5, column] = value
        for batch in batches:
            loss = self.loss(self.call(batch[:, :4]), batch[:, 4:])
            if self.guard:
                self.guard.observe_loss(loss)
            loss.backward()

    def step(self, *args, **kwargs):
        self.backward(*args, **kwargs)
        self.optimizer.step()
        return self


def masked_softmax(x):
    """Apply a mask in which a feature over 5 hides the rest of its row, and one over 50 all."""
    mask = torch.zeros_like(x).masked_fill((x < 5) & (x.amax(1, True) > 5), -math.inf)
    mask[:, 0] = -math.inf
    return (x + mask.masked_fill(x > 50, -math.inf)).softmax(1)


def root_where_positive(x):
    return torch.where(x > 0, x.sqrt(), 0)


CASES = {
    "NaN feature": (torch.tanh, math.nan, origin("input", None, 1, [5])),
    "inf feature": (torch.tanh, math.inf, origin("input", None, 1, [5])),
    "-inf feature": (torch.tanh, -math.inf, origin("input", None, 1, [5])),
    "log of a negative": (torch.log, -1, origin("forward", "1.odd", 1, [5])),
    "log of 0": (torch.log, 0, origin("forward", "1.odd", 1, [5])),
    "root of 0": (torch.sqrt, 0, origin("backward", "1.odd", 1)),
    "branch not taken": (root_where_positive, -1, origin("backward", "1.odd", 1)),
    "row all masked": (masked_softmax, 99, origin("forward", "1.odd", 1, [5])),
    "overflow": (torch.exp, 99, origin("forward", "1.odd", 1, [5], overflow="float32")),
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_origin_is_named(case, fused, caplog):
    function, value, expected = CASES[case]
    events = []
    loop = Loop(net(function), fused=fused, on_event=events.append).step().step(value)
    assert origins_by_step(loop.guard) == {2: expected}
    assert json.dumps(events) == json.dumps(loop.guard.events())
    (line,) = caplog.messages
    assert line.startswith("guard: step 2 skipped: NaN or inf, which began in the ")


@pytest.mark.parametrize("harmless", [masked_softmax, lambda x: x + (x - 9).detach().log().isnan()])
def test_a_mask_or_a_nan_that_goes_away_is_not_to_blame(harmless):
    model = net(harmless)
    model.insert(2, Function(lambda x: x * torch.tensor([1, math.nan if makes_nan else 1, 1, 1])))
    makes_nan = False
    loop = Loop(model).step()
    makes_nan = True
    assert origins_by_step(loop.step().guard) == {2: origin("forward", "2", 0, [*range(8)])}


def test_a_nan_that_the_model_fills_in_is_not_to_blame():
    model = nn.Sequential(Function(lambda x: x.nan_to_num(0)), net(torch.log))
    assert origins_by_step(Loop(model).step(math.nan).guard) == {
        1: origin("forward", "1.1.odd", 1, [5])
    }


def test_rows_are_those_that_made_the_nan_and_not_those_that_batch_norm_spread_it_to():
    class LogFirst(nn.Sequential):
        def forward(self, x):
            return super().forward(x.log())

    model = LogFirst(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    assert origins_by_step(Loop(model).step(-1).guard) == {1: origin("forward", "", 1, [5])}


def test_a_nan_that_goes_through_the_layers_did_not_begin_in_the_models_own_loss():
    class WithLoss(nn.Sequential):
        def forward(self, x):
            return super().forward(x / x[:, 1:2]).square().mean()

    loop = Loop(WithLoss(nn.Linear(4, 1)), loss=lambda output, target: output)
    assert origins_by_step(loop.step(0).guard) == {1: origin("forward", "", 1, [5])}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_packed_codes_are_not_to_blame_but_a_frozen_nan_is(dtype):
    model = net()
    codes = torch.randint(256, (2**14,), dtype=torch.uint8).view(dtype)
    model[1].codes = nn.Parameter(codes, requires_grad=False)
    assert codes.isnan().any()
    loop = Loop(model).step(math.nan)
    model[1].linear.requires_grad_(False).weight.data[0, 0] = math.nan
    expected = {1: origin("input", None, 1, [5]), 2: origin("weights", "1.linear")}
    assert origins_by_step(loop.step().guard) == expected


def test_with_checkpointing_a_backward_pass_in_another_thread_names_the_same_module(monkeypatch):
    """On an accelerator, the backward pass runs in a thread of its own."""

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    def in_a_thread(*args, grad=torch.autograd.grad, **kwargs):
        def run(mode):
            with mode:
                return grad(*args, **kwargs)

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run, _get_current_dispatch_mode()).result()

    monkeypatch.setattr(torch.autograd, "grad", in_a_thread)
    for faulty in range(1, 6):
        blocks = [Block(torch.tanh if i != faulty else lambda x: (0 * x).sqrt()) for i in range(6)]
        (result,) = origins_by_step(Loop(Checkpointed(*blocks)).step().guard).values()
        assert (result["where"], result["module"]) == ("backward", f"{faulty}.odd")


def test_a_nan_in_the_loss_that_the_loop_computes_is_found():
    assert origins_by_step(Loop(net()).step(math.nan, column=4).guard) == {
        1: origin("loss", None, 1)
    }
    has_root = Loop(net(), loss=lambda output, target: (0 * output).sqrt().sum())
    assert origins_by_step(has_root.step().guard) == {1: origin("backward")}


def test_a_corrupt_weight_is_reported_once(caplog):
    loop = Loop(net()).step()
    loop.model[1].linear.bias.data[2] = math.nan
    assert origins_by_step(loop.step().step().guard) == {2: origin("weights", "1.linear")}
    assert ["began in the weights" in line for line in caplog.messages] == [True, False]
    assert loop.model[1].linear.bias.isfinite().all()


def test_a_corrupt_moment_is_blamed_on_the_optimizer():
    loop = Loop(net()).step()
    loop.optimizer.state[loop.model[4].weight]["exp_avg"][0, 0] = math.nan
    assert origins_by_step(loop.step().guard) == {2: origin("optimizer", "4")}


def test_a_corrupt_moment_is_blamed_on_the_optimizer_without_a_bound():
    loop = Loop(net(), rule="spike_guard").step()
    loop.optimizer.state[loop.model[4].weight]["exp_avg"][0, 0] = math.nan
    assert origins_by_step(loop.step().step().guard) == {2: origin("optimizer", "4")}


def test_weights_that_a_kept_nan_has_reached_are_not_to_blame():
    loop = Loop(net(), rule="spike_guard(nonfinite='keep')", recover=False).step().step(math.nan)
    assert loop.model[4].weight.isnan().all()
    assert origins_by_step(loop.guard) == {2: origin("input", None, 1, [5])}


def test_float16_weights_are_no_sign_of_a_loss_scale(caplog):
    loop = Loop(nn.Linear(4, 1).half(), loss=lambda output, target: (0 * output).sqrt().sum())
    loop.call = lambda x: loop.model(x.half())
    assert origins_by_step(loop.step().guard) == {1: origin("backward")}
    assert "began in the backward pass" in caplog.text


def test_the_replay_draws_the_same_dropout_mask():
    model = net()
    model.insert(1, nn.Dropout(0.005))
    model[2].odd.function = torch.log
    loop = Loop(model)
    for _ in range(12):
        loop.step()
    origins = origins_by_step(loop.guard).values()
    assert 2 <= len(origins) <= 10
    assert {(each["where"], each["module"]) for each in origins} == {("forward", "2.odd")}


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_origin_is_found_under_activation_checkpointing(is_reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[1](checkpoint(self[0], x.requires_grad_(), use_reentrant=is_reentrant))

    loop = Loop(Checkpointed(net(torch.sqrt), nn.Linear(1, 1)))
    backward = origin("backward") if is_reentrant else origin("backward", "0.1.odd", 1)
    origins = origins_by_step(loop.step(-1).step(0).guard)
    assert origins == {1: origin("forward", "0.1.odd", 1, [5]), 2: backward}


def test_a_compiled_model_is_not_traced_again():
    graphs = []
    model = torch.compile(net(torch.log), backend=lambda graph, _: graphs.append(graph) or graph)
    loop = Loop(model).step()
    count = len(graphs)
    assert origins_by_step(loop.step(-1).step().guard) == {2: origin("forward", "1.odd", 1, [5])}
    assert len(graphs) == count > 0


@pytest.mark.filterwarnings("ignore:the guard sees no loss")
@pytest.mark.parametrize("sees_loss", [True, False])
def test_a_loss_scalers_overflows_are_not_events_but_an_overflowing_batch_is(sees_loss, caplog):
    loop, scaler = Loop(net()), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for step in range(12):
        batch = rows(step, 8)
        batch[3, 0] += 1e5 * (step == 11)
        loop.model.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = mean_square(loop.model(batch[:, :4]), batch[:, 4:])
        if sees_loss:
            loop.guard.observe_loss(loss)
        scaler.scale(loss).backward()
        scaler.step(loop.optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**18
    assert [*origins_by_step(loop.guard).values()] == [
        origin("forward", "0", 0, [3], overflow="float16")
    ]
    assert len(caplog.messages) == 1


# Steps whose origin cannot be found


def test_inputs_that_have_been_overwritten_are_not_blamed():
    loop = Loop(net(torch.log))
    batch = torch.zeros(8, 4)
    loop.guard.observe_loss(loss := loop.model(batch).sum())
    loss.backward()
    batch.fill_(math.nan)
    loop.optimizer.step()
    assert origins_by_step(loop.guard) == {1: origin(None, None, 0)}


def test_a_pass_that_was_given_a_cache_is_not_run_again():
    class Caching(nn.Linear):
        def forward(self, x, cache):
            cache.count += 1
            return super().forward(x.log())

    loop, cache = Loop(Caching(4, 1)), types.SimpleNamespace(count=0)
    loop.call = lambda x: loop.model(x, cache=cache)
    origins = origins_by_step(loop.step(-1).step(math.nan).guard)
    assert (origins, cache.count) == (
        {1: origin(None, None, 1), 2: origin("input", None, 1, [5])},
        6,
    )


def test_replays_are_limited_in_number_and_in_memory(monkeypatch):
    calls = []
    loop = Loop(net(lambda x: calls.append(0) or x.log()))
    for _ in range(30):
        loop.step(-1)
    assert len(calls) == 3 * 30 + 10
    assert origins_by_step(loop.guard)[30] == origin(None, None, 1)
    monkeypatch.setattr(_recording, "_MAX_INPUT_BYTES", 1)
    assert origins_by_step(Loop(net(torch.log)).step(-1).guard) == {1: origin(None, None, 1)}


# A forward replay changes nothing


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net(torch.sqrt)
        self.teacher = nn.Parameter(torch.ones(2), requires_grad=False)
        self.register_buffer("table", torch.ones(3), persistent=False)
        self.cache = types.SimpleNamespace(draws=[], total=torch.zeros(()))
        self.noise = torch.Generator().manual_seed(0)
        self.count = 0

    def forward(self, x):
        self.count += 1
        self.cache.draws.append(random.random() + torch.rand((), generator=self.noise).item())
        self.cache.total += 1
        self.table[1:].mul_(2)
        self.teacher.data = self.teacher.data / 2
        return self.net(x)


def copy_all_state(loop):
    model = loop.model
    attributes = (
        model.count,
        model.cache.draws,
        model.cache.total,
        model.table,
        model.noise.get_state(),
    )
    grads = [param.grad for param in model.parameters()]
    hooks = [len(module._forward_hooks) for module in model.net.modules()]
    shared = torch.get_rng_state(), random.getstate()[1]
    return copy.deepcopy((model.state_dict(), attributes, grads, hooks, shared))


def loop_before_a_replay():
    loop = Loop(Stateful(), recover=False).step()
    loop.backward(0)
    return loop


def test_a_replay_changes_nothing():
    loop = loop_before_a_replay()
    before = copy_all_state(loop)
    loop.optimizer.step()
    assert origins_by_step(loop.guard) == {2: origin("backward", "net.1.odd", 1)}
    assert_close(copy_all_state(loop), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("stride", sampled([23, 997], [997]))
def test_an_interrupted_replay_changes_nothing(stride):
    for place in range(0, interrupted_at(-1, loop_before_a_replay().optimizer.step), stride):
        loop = loop_before_a_replay()
        before = copy_all_state(loop)
        interrupted_at(place, loop.optimizer.step)
        assert_close(copy_all_state(loop), before, rtol=0, atol=0, equal_nan=True)
        assert loop.step().guard.metrics()["steps"] >= 2


def test_an_interrupt_at_either_end_of_a_with_block_leaves_pytorch_and_the_warnings_as_they_were():
    names, filters = ("__enter__", "__exit__"), [*warnings.filters]
    for place in range(interrupted_at(-1, loop_before_a_replay().optimizer.step, names)):
        loop = loop_before_a_replay()
        with torch.enable_grad():
            interrupted_at(place, loop.optimizer.step, names)
        assert torch._dynamo.eval_frame._stance.stance == "default"
        assert torch.utils._python_dispatch._get_current_dispatch_mode() is None
        assert warnings.filters == filters


def test_origins_are_saved():
    first = Loop(net(torch.exp)).step(99).guard
    second = Loop(net()).guard
    second.load_state_dict(saved := json.loads(json.dumps(first.state_dict(), allow_nan=False)))
    assert origins_by_step(second) == origins_by_step(first) != {}
    event = json.loads(saved["journal"]["bad_steps"][0])
    event["origin"]["where"] = "elsewhere"
    saved["journal"]["bad_steps"][0] = json.dumps(event)
    with pytest.raises(clipcore.StateError, match="origin"):
        second.load_state_dict(saved)


# Trainers


def test_the_origin_is_found_in_lightning(tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net(torch.sqrt)

        def training_step(self, batch, index):
            self.log("count", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
            return mean_square(self.net(batch[:, :4]), batch[:, 4:].log())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    data = torch.ones(8, 4, 5) + torch.rand(8, 4, 5)
    data[1, 2, 4], data[2, 0, 0], data[5, 1, 4], data[7, 3, 0] = math.nan, 0, -1, -1
    guard = for_lightning.GuardCallback()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options.update(max_epochs=1, accumulate_grad_batches=2, accelerator="cpu")
    trainer = lightning.Trainer(callbacks=[guard], enable_model_summary=False, **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(data, batch_size=None))
    assert origins_by_step(guard) == {
        1: origin("input", None, 1, [2]),
        2: origin("backward", "net.1.odd", 0),
        3: origin("loss", None, 1),
        4: origin("forward", "net.1.odd", 1, [3]),
    }
    assert trainer.callback_metrics["count"] == 8


def llama_and_rows(fault):
    """Return a model and data with a fault in step 2, if possible in row 1 of micro-batch 1."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(vocab_size=20, num_attention_heads=2, **sizes)
    config._attn_implementation = "eager"
    model = transformers.LlamaForCausalLM(config)
    tokens = torch.randint(1, 19, (12, 6))
    mask = torch.tensor([1, 1, 1, 1, 1, 0])
    data = [{"input_ids": row, "labels": row, "attention_mask": mask} for row in tokens]
    layer = model.model.layers[1]
    if fault == "NaN feature":
        for row in data:
            row["inputs_embeds"] = torch.randn(6, 16)
            del row["input_ids"]
        data[7]["inputs_embeds"][2, 3] = math.nan
    elif fault == "labels ignored":
        for row in data[4:8]:
            row["labels"] = torch.full([6], -100)
    else:
        tokens[7, 2] = 19
        is_marked = types.SimpleNamespace(now=None)
        model.model.embed_tokens.register_forward_pre_hook(
            lambda _, inputs: setattr(is_marked, "now", (inputs[0] == 19)[..., None])
        )
        if fault == "overflow":
            layer.mlp.act_fn = Function(
                lambda x: x.half() * (1 + 1e4 * is_marked.now).half() * 1e4 / 1e4
            )
        elif fault == "root of 0":
            layer.mlp.act_fn = Function(lambda x: ((1 + x * x) * ~is_marked.now).sqrt())
    return model, data


class CorruptAWeight(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 1:
            model.model.layers[2].self_attn.k_proj.weight.data[0, 0] = math.nan


ACTIVATION = "model.layers.1.mlp.act_fn"
IN_HUGGING_FACE = {
    "NaN feature": origin("input", None, 1, [1]),
    "labels ignored": origin("loss", None, 0),
    "overflow": origin("forward", ACTIVATION, 1, [1], overflow="float16"),
    "root of 0": origin("backward", ACTIVATION, 1),
    "weight": origin("weights", "model.layers.2.self_attn.k_proj"),
}


@pytest.mark.parametrize("fault", IN_HUGGING_FACE)
def test_the_origin_is_found_in_hugging_face_with_accumulation(fault, tmp_path, caplog):
    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    model, data = llama_and_rows(fault)
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
    options.update(use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True)
    guard = for_hugging_face.GuardCallback()
    callbacks = [guard, CorruptAWeight()] if fault == "weight" else [guard]
    arguments = transformers.TrainingArguments(str(tmp_path), logging_steps=1, **options)
    InOrder(model, arguments, train_dataset=data, callbacks=callbacks).train()
    assert origins_by_step(guard) == {2: IN_HUGGING_FACE[fault]}
    skipped, *rolled_back = [line for line in caplog.messages if "guard" in line]
    assert (skipped[:14], len(rolled_back)) == ("guard: step 2 ", fault == "weight")
