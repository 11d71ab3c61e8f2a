"""`Guard` on a real card: what a simulated device cannot show. See target.py."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import clipcore
import clipcore_torch
from device.target import DEVICE, only_on_a_card
from guarded import (
    ONLY_ROLLBACKS,
    Run,
    adamw,
    loss_of,
    make_model,
    rollbacks_of,
    rows,
    set_a_weight,
)
from torch_training import fully_shard

pytestmark = [only_on_a_card, pytest.mark.filterwarnings("ignore:a gradient holds")]


class RunOnCard(Run):
    def __init__(self, make_optimizers=adamw, model=None, **options):
        super().__init__(make_optimizers, model or make_model().to(DEVICE), **options)

    def backward(self, batch):
        super().backward(batch.to(DEVICE))

    def held_out_loss(self):
        with torch.no_grad():
            loss = loss_of(self.model.eval(), rows(0, 500).to(DEVICE)).item()
        self.model.train()
        return loss


def fused_adamw(model):
    return adamw(model, fused=True)


OPTIMIZERS = [adamw, fused_adamw]


@pytest.fixture
def one_nccl_rank(tmp_path):
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_a_healthy_run_ends_with_the_weights_that_it_has_on_the_cpu(make_optimizer):
    on_card = RunOnCard(make_optimizer, make_model(batch_norm=False).to(DEVICE)).train(130)
    on_cpu = Run(make_optimizer, make_model(batch_norm=False)).train(130)
    assert on_card.guard.events() == []
    assert on_card.held_out_loss() == pytest.approx(on_cpu.held_out_loss(), rel=0.1)


def test_a_healthy_run_with_a_fused_optimizer_never_synchronizes():
    run = RunOnCard(fused_adamw).train(5)
    batches = [rows(step).to(DEVICE) for step in range(120)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            run.model.zero_grad()
            loss = loss_of(run.model, batch)
            run.guard.observe_loss(loss)
            loss.backward()
            run.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.guard.metrics()["steps"] == 125


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_snapshot_holds_one_step_although_the_card_trains_on_while_it_is_copied(
    on_disk, tmp_path
):
    """The copy of 800 MB takes many times as long as the steps that follow it."""
    model = nn.ParameterList(torch.randn(size, device=DEVICE) for size in [2**24] * 4 + [99] * 50)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    recovery = clipcore.Recovery(every=10, folder=tmp_path if on_disk else None)
    guard = clipcore_torch.Guard(optimizer, model, recover=recovery)

    def tensors():
        moments = [value for state in optimizer.state.values() for value in state.values()]
        return [tensor.detach().clone() for tensor in [*model, *moments]]

    kept = {}
    for step in range(1, 40):
        for param in model:
            param.grad = torch.randn_like(param)
        if step == 35:
            model[0].data[0] = math.nan
        guard.observe_loss(1.0)
        optimizer.step()
        if step % 10 == 0:
            kept[step] = tensors()
        if step >= 35 and rollbacks_of(guard):
            break
    (event,) = rollbacks_of(guard)
    assert_close(tensors(), kept[event["to_step"]], rtol=0, atol=0)


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_a_run_that_a_high_learning_rate_has_ruined_is_rolled_back(make_optimizer):
    run = RunOnCard(make_optimizer, **ONLY_ROLLBACKS).train(60).train_too_fast()
    assert run.train(100).has_learned()


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_weights_that_the_user_loads_stay(make_optimizer):
    run = RunOnCard(make_optimizer).train(70)
    run.model.load_state_dict(make_model().state_dict())
    assert run.train(130).has_learned()
    assert rollbacks_of(run.guard) == []


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_a_nan_in_the_input_is_skipped_and_traced_to_its_row(make_optimizer):
    def with_nan(batch):
        batch[3, 0] = math.nan
        return batch

    run = RunOnCard(make_optimizer).train(30).train(1, with_nan).train(100)
    (origin,) = [event["origin"] for event in run.guard.events() if event.get("origin")]
    assert (origin["where"], origin["rows"]) == ("input", [3])
    assert run.has_learned()


def test_a_nan_from_the_backward_pass_is_traced_although_that_has_its_own_thread():
    class Root(nn.Module):
        def forward(self, x):
            return (0 * x).sqrt() + x

    model = nn.Sequential(nn.Linear(4, 4), Root(), nn.Linear(4, 1)).to(DEVICE)
    origin = RunOnCard(model=model).train(2).guard.events()[0]["origin"]
    assert (origin["where"], origin["module"]) == ("backward", "1")


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_float16_with_a_loss_scaler_overflows_at_first_and_learns(make_optimizer):
    run, scaler = RunOnCard(make_optimizer), torch.amp.GradScaler(init_scale=2.0**22)
    for step in range(140):
        run.model.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = loss_of(run.model, rows(step).to(DEVICE))
        run.guard.observe_loss(loss)
        scaler.scale(loss).backward()
        scaler.step(run.optimizers[0])
        scaler.update()
    assert scaler.get_scale() < 2.0**22
    assert run.guard.events() == []
    assert run.has_learned()


def test_the_guard_works_when_new_tensors_go_to_the_card_by_default():
    batches = [rows(step) for step in range(60)]
    run = RunOnCard()
    with torch.device(DEVICE):
        for step, batch in enumerate(batches):
            if step == 50:
                set_a_weight(run.model, math.nan)
            run.model.zero_grad()
            run.backward(batch)
            run.update()
    assert [event["to_step"] for event in rollbacks_of(run.guard)] == [20]


def test_a_model_that_moves_to_the_card_after_its_guard_is_made_is_guarded():
    run = RunOnCard(model=make_model())
    run.model.to(DEVICE)
    set_a_weight(run.train(50).model, math.nan)
    assert run.train_until_rollback()["to_step"] == 20


@pytest.mark.usefixtures("one_nccl_rank")
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fully_shard])
def test_the_guard_rolls_back_under_nccl(wrap):
    run = RunOnCard(fused_adamw, wrap(make_model(batch_norm=False).to(DEVICE))).train(50)
    set_a_weight(run.model, math.nan)
    assert run.train_until_rollback()["to_step"] == 20
    assert run.train(110).has_learned()


def test_a_compiled_model_is_rolled_back():
    run = RunOnCard(fused_adamw, torch.compile(make_model().to(DEVICE))).train(50)
    set_a_weight(run.model, math.nan)
    assert run.train_until_rollback()["to_step"] == 20


def test_a_step_in_a_cuda_graph_is_guarded_without_recovery():
    run = RunOnCard(lambda model: adamw(model, fused=True, capturable=True), recover=False)
    batch, graph = rows(0).to(DEVICE), torch.cuda.CUDAGraph()

    def step():
        run.model.zero_grad(set_to_none=False)
        loss_of(run.model, batch).backward()
        run.update()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    for number in range(1, 130):
        batch.copy_(rows(number))
        if number == 60:
            batch[0, -1] = math.nan
        graph.replay()
    assert run.guard.metrics()["skipped_steps"] == 1
    assert run.has_learned()
