"""Steps and tensors that other libraries make: each works, or is refused with the way out."""

import math

import pytest
import torch
from accelerate import Accelerator, cpu_offload
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import clipcore
import clipcore_torch
import clipcore_torch.lightning
import clipcore_torch.transformers
from torch_training import batches
from trainer_runs import hugging_face_trainer, lightning_run

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def test_the_step_that_fills_a_checkpoints_state_is_not_counted_but_a_warm_ups_first_is():
    model, clip = nn.Linear(2, 1), clipcore_torch.skip_spikes(on="both")
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    clip.attach(optimizer, model)
    assert len(get_optimizer_state_dict(model, optimizer)["state"]) == 2
    assert (clip.metrics()["steps"], optimizer.param_groups[0]["lr"]) == (0, 0.1)

    optimizer, clip = torch.optim.AdamW(model.parameters(), 0.0), clipcore_torch.no_op()
    clip.attach(optimizer)
    model(torch.ones(2)).backward()
    optimizer.step()
    assert clip.metrics()["steps"] == 1


class TakesTheScaler(torch.optim.SGD):
    """An optimizer that unscales in its own step, as apex's capturable FusedAdam does."""

    _step_supports_amp_scaling = True

    def step(self, closure=None, grad_scaler=None):
        if not any(grad_scaler._check_inf_per_device(self).values()):
            for param in self.param_groups[0]["params"]:
                param.data -= param.grad / grad_scaler.get_scale()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_optimizer_that_takes_the_scaler_is_clipped_by_the_true_norm():
    weight, scaler = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu", 1024)
    optimizer, clip = TakesTheScaler([weight]), clipcore_torch.clip_norm(1)
    clip.attach(optimizer)
    for grad, position in [(0.5, -0.5), (math.inf, -0.5), (8, -1.5)]:
        optimizer.zero_grad()
        scaler.scale(grad * weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (clip.metrics()["norm"], weight.item()) == (grad, position)
    assert scaler.get_scale() == 512


def test_what_cannot_be_attached_to_is_named():
    weight = nn.Parameter(torch.ones(1))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module or None, got list"):
        clipcore_torch.no_op().attach(torch.optim.SGD([weight]), [weight])
    # torchao's own needs a GPU, and only its name tells it from any other optimizer.
    offloading = type("CPUOffloadOptimizer", (torch.optim.SGD,), {})([weight])
    with pytest.raises(ValueError, match="steps copies of the weights"):
        clipcore_torch.no_op().attach(offloading)


def test_a_step_that_must_wait_is_refused_while_a_cuda_graph_is_captured(monkeypatch):
    weight, clip = nn.Parameter(torch.ones(1)), clipcore_torch.clip_norm(1)
    optimizer, weight.grad = torch.optim.SGD([weight], 1), torch.full([1], 4.0)
    clip.attach(optimizer)
    monkeypatch.setattr("clipcore_torch._runtime.is_capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="a CUDA graph cannot hold this step"):
        optimizer.step()
    clip.rule = clipcore.clip_norm(1, nonfinite="zero")
    optimizer.step()
    assert (weight.item(), clip.metrics()["steps"]) == (0, 1)


def test_two_parameters_on_one_storage_are_named():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5, bias=False))
    model[1].weight = model[0].weight
    model.load_state_dict(model.state_dict(), assign=True)
    optimizer = torch.optim.SGD(model.parameters())
    clipcore_torch.clip_update().attach(optimizer, model)
    model(torch.arange(5)).sum().backward()
    with pytest.warns(UserWarning, match=r"'0\.weight' and tensor '1\.weight' are two parameters"):
        optimizer.step()


@pytest.mark.parametrize("rule", [clipcore.step_guard(), clipcore.agc()], ids=str)
@pytest.mark.parametrize("kind", ["offloaded", "lazy"])
def test_a_layer_without_values_counts_as_one_without_a_gradient(kind, rule):
    other = nn.LazyLinear(4) if kind == "lazy" else nn.Linear(4, 4).requires_grad_(False)
    model = nn.ModuleDict({"other": other, "head": nn.Linear(4, 1, bias=False)})
    if kind == "offloaded":
        cpu_offload(other, execution_device="cpu")
    optimizer, clip = torch.optim.SGD(model.parameters()), clipcore_torch.Clipper(rule)
    clip.attach(optimizer, model)
    model.head(torch.ones(4)).backward()
    assert clipcore_torch.clip_grad_norm_(model.parameters(), 9) == 2
    optimizer.step()
    assert clip.metrics()["norm"] == 2
    model.head(other(torch.ones(4))).backward()
    optimizer.step()
    assert (clip.metrics()["steps"], clip.metrics()["nonfinite_steps"]) == (2, 0)


class Quantised(torch.Tensor):
    """A weight with only the operations that training needs, like torchao's in int8."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if "norm" in function.__name__:
            raise NotImplementedError(f"{function.__name__} is not supported")
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("make", [clipcore_torch.step_guard, clipcore_torch.agc])
def test_a_weight_whose_class_has_no_norm_is_named(make):
    model = nn.ParameterDict({"w": nn.Parameter(torch.ones(2, 2).as_subclass(Quantised))})
    optimizer, model["w"].grad = torch.optim.SGD(model.parameters()), torch.ones(2, 2)
    make().attach(optimizer, model)
    with pytest.raises(ValueError, match="tensor 'w' is a Quantised, whose norm cannot be taken"):
        optimizer.step()


def test_the_trainers_own_norm_does_not_spread_a_nan(tmp_path, monkeypatch):
    # This is what accelerate did up to 1.15, and still does under FSDP1.
    monkeypatch.setattr(Accelerator, "clip_grad_norm_", staticmethod(nn.utils.clip_grad_norm_))
    callback = clipcore_torch.transformers.ClipCallback()
    trainer = hugging_face_trainer(tmp_path, batches(2), [callback])
    trainer.model.net[2].bias.register_hook(lambda grad: grad * math.nan)
    trainer.train()
    assert [[t["name"] for t in e["tensors"]] for e in callback.events()] == [["net.2.bias"]] * 2
    assert "clip_grad_norm_" not in vars(trainer.accelerator)


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_a_callback_passes_on_each_event(trainer, tmp_path):
    kind, seen = getattr(clipcore_torch, trainer).ClipCallback, []
    callback, data = kind(on_event=seen.append), batches(3, nan_at=[1])
    if trainer == "lightning":
        lightning_run(tmp_path, data, [callback])
    else:
        hugging_face_trainer(tmp_path, data, [callback]).train()
    assert [event["step"] for event in seen] == [event["step"] for event in callback.events()]
    assert (seen[0]["step"], seen[0]["action"]) == (2, "skipped")
    with pytest.raises(ValueError, match="only a monitor keeps events"):
        kind("spike_guard()", on_event=print)
