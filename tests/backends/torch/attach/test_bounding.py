"""`clip_update` with PyTorch's optimizers, and the ways in which their steps are run."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.testing import assert_close

import clipcore
import clipcore_torch
from clipcore_torch import lightning as for_lightning
from clipcore_torch import transformers as for_transformers
from clipcore_torch._attach import _bounding
from torch_training import batches, loss_of, make_model, timm_optim
from trainer_runs import hugging_face_trainer, lightning_run
from updates import bound_by_hand

OPTIMIZERS = {
    "AdamW": functools.partial(AdamW, lr=0.05, weight_decay=1.0),
    "fused": functools.partial(AdamW, lr=0.05, fused=True),
    "AMSGrad": functools.partial(Adam, lr=0.05, weight_decay=0.1, amsgrad=True, foreach=True),
    "Nesterov": functools.partial(SGD, lr=0.02, momentum=0.9, nesterov=True, weight_decay=0.1),
    "fused SGD": functools.partial(SGD, lr=0.02, momentum=0.9, fused=True),
    "Adafactor": functools.partial(torch.optim.Adafactor, lr=0.1),
    "Lion": lambda params: timm_optim().Lion(params, 0.02),
}


@pytest.fixture(params=["at once", "in batches"])
def is_in_batches(request, monkeypatch):
    if request.param == "in batches":
        monkeypatch.setattr(_bounding, "_SMALLEST_BATCH", 1)
    return request.param == "in batches"


def trained(build, guard, step=lambda optimizer, backward: (backward(), optimizer.step())):
    model = make_model()
    optimizer = build([{"params": model[0].parameters()}, {"params": model[2].parameters()}])
    guard(optimizer, model)
    for batch in batches():

        def backward(batch=batch):
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            return loss

        step(optimizer, backward)
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_whole_update_is_bounded_and_otherwise_no_bit_changes(name, is_in_batches):
    build, clip = OPTIMIZERS[name], clipcore_torch.clip_update()
    plain, expected = trained(build, lambda *_: None), trained(build, bound_by_hand)
    assert_close(trained(build, clip.attach)[0], expected[0])
    assert not torch.allclose(plain[0]["0.weight"], expected[0]["0.weight"], atol=1e-2)
    loose = trained(build, clipcore_torch.clip_update(1e3).attach)
    assert_close((loose[0], loose[1]["state"]), (plain[0], plain[1]["state"]), rtol=0, atol=0)
    assert loose[1]["param_groups"] == plain[1]["param_groups"]


def test_the_bound_holds_with_a_closure_a_scheduler_and_an_old_reference_to_step(is_in_batches):
    build, early = OPTIMIZERS["AdamW"], []
    expected = trained(build, bound_by_hand)[0]

    def with_scheduler(optimizer, model):
        early[:] = optimizer.step, torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
        clipcore_torch.clip_update().attach(optimizer)

    def by_closure(optimizer, backward):
        assert optimizer.step(backward) > 0
        early[1].step()

    with warnings.catch_warnings(action="error"):
        assert_close(trained(build, with_scheduler, by_closure)[0], expected)
    assert_close(trained(build, with_scheduler, lambda _, b: (b(), early[0]()))[0], expected)


@pytest.mark.parametrize("is_subclass", [False, True])
def test_other_hooks_run_once_and_see_the_bounded_weights(is_in_batches, is_subclass):
    class Doubling(SGD):
        def step(self):
            super().step()
            super().step()

    weights, seen = [nn.Parameter(torch.ones(1)) for _ in "12"], []
    optimizer = (Doubling if is_subclass else SGD)(weights, 1)
    optimizer.register_step_post_hook(lambda *_: seen.append(weights[1].item()))
    clipcore_torch.clip_update(0.5).attach(optimizer)
    sum(weights).backward()
    optimizer.step()
    assert seen[-1] == 0.5
    assert is_subclass or len(seen) == 1


def test_only_a_batch_of_a_large_model_is_copied_and_nothing_that_is_frozen():
    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch._foreach_copy_:
                log.extend(copy.numel() for copy in args[0])
            if function is torch.Tensor.add_:
                log.append(0)
            return function(*args, **(kwargs or {}))

    weights, log = [nn.Parameter(torch.ones(2**19), requires_grad=i > 0) for i in range(17)], []
    optimizer = SGD(weights, 1)
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    clipcore_torch.clip_update(0.25).attach(optimizer)
    sum(weight.sum() for weight in weights).backward()
    with Copies():
        optimizer.step()
    assert log == [2**19, 2**19, 0, 0] * 8
    assert [weight.unique().item() for weight in weights] == pytest.approx([1] + [0.75] * 16)


def test_an_interrupted_step_leaves_bounded_weights_and_whole_groups(is_in_batches):
    class Interrupts(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.add_ and args[0] is weights[1]:
                raise KeyboardInterrupt
            return function(*args, **(kwargs or {}))

    weights = [nn.Parameter(torch.ones(1)) for _ in "12"]
    optimizer = SGD(weights, 100)
    clipcore_torch.clip_update(0.5).attach(optimizer)
    sum(weights).backward()
    with pytest.raises(KeyboardInterrupt), Interrupts():
        optimizer.step()
    assert [weight.item() for weight in weights] == [0.5, 1]
    optimizer.step()
    assert [weight.item() for weight in weights] == [0.25, 0.5]


def test_tied_sparse_complex_transposed_and_large_parameters_are_bounded(is_in_batches):
    model = nn.ModuleDict({name: nn.Embedding(4, 1, sparse=True) for name in "ab"})
    model.a.weight = model.b.weight = nn.Parameter(torch.ones(4, 1))
    model.wave = nn.Parameter(torch.tensor([3 + 4j]))
    model.turned = nn.Parameter(torch.ones(600, 500).T)
    model.large = nn.Parameter(torch.ones(1024, 1025))
    optimizer = SGD(model.parameters(), 1e3)
    clipcore_torch.clip_update(0.1).attach(optimizer, model)
    rows = model.a(torch.tensor([0])) + model.b(torch.tensor([0]))
    (rows.sum() + model.wave.imag.sum() + model.turned[7, 9] + model.large[-1, -1]).backward()
    optimizer.step()
    assert_close(model.a.weight.flatten(), torch.tensor([0.8, 1, 1, 1]))
    assert_close(model.wave, torch.tensor([3 + 3.5j]))
    assert model.turned[7, 9].item() == pytest.approx(1 - 0.1 * 300_000**0.5)
    assert model.large[-1, -1].item() == pytest.approx(1 - 0.1 * (1024 * 1025) ** 0.5)


def test_a_weight_that_is_itself_sparse_is_refused_before_the_step():
    weight = nn.Parameter(torch.eye(2).to_sparse())
    optimizer, weight.grad = SGD([weight], 1), torch.eye(2).to_sparse()
    clipcore_torch.clip_update().attach(optimizer)
    with pytest.raises(ValueError, match="itself sparse"):
        optimizer.step()
    assert torch.equal(weight.to_dense(), torch.eye(2))


def test_adam_in_float16_cannot_write_its_nan_and_can_raise():
    weight = nn.Parameter(torch.ones(2, dtype=torch.float16))
    optimizer, weight.grad = Adam([weight]), torch.tensor([0, 1], dtype=torch.float16)
    clipcore_torch.step_guard(nonfinite="raise").attach(optimizer)
    with pytest.raises(FloatingPointError, match="NaN or inf of finite gradients"):
        optimizer.step()  # Its eps of 1e-8 is 0 there.
    assert weight.tolist() == [1, 1]


def test_two_clippers_and_their_copies_bound_one_optimizer(is_in_batches):
    weights = [nn.Parameter(torch.ones(1)) for _ in "12"]
    optimizer, clippers = SGD(weights, 1), [clipcore_torch.clip_update(r) for r in (0.5, 0.25)]
    for clip in clippers:
        clip.attach(optimizer)
    weights, optimizer, clippers = copy.deepcopy((weights, optimizer, clippers))
    sum(weights).backward()
    optimizer.step()
    assert [weight.item() for weight in weights] == [0.75, 0.75]
    assert [clip.metrics()["update_ratio"] for clip in clippers] == [1, 0.5]


def test_a_compiled_step_stays_compiled(is_in_batches):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def step(optimizer, backward):
        backward()
        torch.compile(lambda: optimizer.step(), backend=backend)()

    torch.compiler.reset()
    found = trained(OPTIMIZERS["Nesterov"], clipcore_torch.clip_update().attach, step)
    assert_close(found[0], trained(OPTIMIZERS["Nesterov"], bound_by_hand)[0])
    assert any("add_" in graph.code for graph in graphs)


def test_the_trainers_equal_a_hand_written_loop(tmp_path, is_in_batches):
    expected, _ = trained(functools.partial(AdamW, lr=0.05, weight_decay=0), bound_by_hand)
    model, _ = lightning_run(
        tmp_path, batches(), [for_lightning.ClipCallback(clipcore.clip_update())]
    )
    assert_close(model.net.state_dict(), expected)
    callbacks = [for_transformers.ClipCallback(clipcore.clip_update())]
    trainer = hugging_face_trainer(tmp_path, batches(), callbacks)
    trainer.train()
    assert_close(trainer.model.net.state_dict(), expected)
    assert trainer.state.log_history[-2]["clip/bounded_steps"] == 12
