"""Runs on two ranks, which have to take the same decisions as one process with all the data."""

import datetime
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import clipcore
import clipcore_torch
import stacked
import too_fast
from clipcore._guard import _snapshot_store
from clipcore_torch._compute import accelerator_ops
from clipcore_torch._guard import _observer
from clipcore_torch._params._sharding import local_part
from common import build
from guarded import ONLY_ROLLBACKS, Run, adamw, make_model, rollbacks_of
from sweeps import sampled
from torch_training import fully_shard

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds", "ignore:the optimizer made NaN")
OFTEN = clipcore.Recovery(every=10)
LAYOUTS = {
    "DDP": DDP,
    "FSDP2": lambda model: fully_shard(model[0]) and fully_shard(model),
    "FSDP1": lambda model: FSDP(model, device_id=torch.device("cpu"), use_orig_params=True),
}


@pytest.fixture(scope="module", autouse=True)
def process_group():
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))


@pytest.fixture(params=sampled(["on a CPU", "as on an accelerator"], ["as on an accelerator"]))
def lag(request, monkeypatch):
    """On an accelerator the statistics stay in tensors, and the host reads them a step late."""
    if request.param == "on a CPU":
        return 0
    monkeypatch.setattr(_observer, "_is_synchronous", lambda _: False)
    monkeypatch.setattr("clipcore_torch._params._tensors.select_ops", accelerator_ops)
    return 1


def own_half(batch):
    return batch.chunk(2)[dist.get_rank()]


def shards(run):
    states = [value for own in run.optimizers[0].state.values() for value in own.values()]
    return [local_part(tensor.detach()).clone() for tensor in [*run.model.parameters(), *states]]


def from_all_ranks(value):
    dist.all_gather_object(values := [None, None], value)
    return values


def largest_shard(run):
    return max((local_part(p.detach()) for p in run.model.parameters()), key=torch.numel).data


@pytest.mark.parametrize("layout", LAYOUTS)
def test_damage_on_one_rank_rolls_both_back_at_the_same_step(layout, lag):
    run = Run(model=LAYOUTS[layout](make_model(batch_norm=False)), recover=OFTEN)

    def harm_weights(value):
        largest_shard(run).fill_(value)

    def harm_moments(value):
        moments = [local_part(own["exp_avg_sq"]) for own in run.optimizers[0].state.values()]
        max(moments, key=torch.numel).fill_(value)

    for harm, value, cause in [
        (harm_weights, math.nan, "nonfinite"),
        (harm_weights, 1e6, "state"),
        (harm_moments, math.inf, "state"),
    ]:
        good = {run.train(1, own_half).steps: shards(run) for _ in range(43)}
        if dist.get_rank() == 1:
            harm(value)
        count = len(rollbacks_of(run.guard))
        for _ in range(25):
            if len(rollbacks_of(run.guard)) == count:
                run.train(1, own_half)
        first, second = from_all_ranks(rollbacks_of(run.guard))
        assert (first, first[count]["cause"]) == (second, cause)
        assert_close(shards(run), good[first[count]["to_step"]], rtol=0, atol=0)


@pytest.mark.parametrize("layout", sampled([*LAYOUTS], ["DDP"]))
def test_steps_that_were_too_fast_are_rolled_back_as_in_one_process(layout, lag):
    def rollback(model, change):
        run = Run(model=model, **ONLY_ROLLBACKS).train(65, change).train_too_fast(change)
        return rollbacks_of(run.train(10, change).guard)

    (expected,) = rollback(make_model(batch_norm=False), lambda batch: batch)
    assert rollback(LAYOUTS[layout](make_model(batch_norm=False)), own_half) == [expected]


def test_no_rank_rolls_back_across_a_write_on_one_rank(lag):
    run = Run(model=LAYOUTS["FSDP2"](make_model(batch_norm=False))).train(45, own_half)
    if dist.get_rank() == 1:
        largest_shard(run).zero_()
    run.train(5, own_half)
    if dist.get_rank() == 0:
        largest_shard(run).fill_(math.nan)
    (event,) = rollbacks_of(run.train(3, own_half).guard)
    assert event["to_step"] == 46 + 2 * lag


def test_the_adaptive_bound_on_shards_equals_that_on_whole_tensors():
    def trained(model, change):
        run = Run(lambda m: adamw(m, 0.3), model, recover=False, limit_rate=False)
        return run.train(25, lambda batch: change(batch * torch.tensor([1, 1, 1, 1, 50])))

    sharded = trained(LAYOUTS["FSDP2"](make_model(batch_norm=False)), own_half)
    whole = trained(make_model(batch_norm=False), lambda batch: batch)
    found = [param.full_tensor() for param in sharded.model.parameters()]
    assert_close(found, list(whole.model.parameters()), rtol=1e-3, atol=1e-4)
    assert whole.model[3].weight.norm() > 1.02**25 * make_model()[3].weight.norm()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_ranks_check_their_updates_at_the_steps_of_one_process(layout):
    def measured_steps(model, change):
        run = Run(lambda m: adamw(m, 1e-4), model)
        found = []
        for step in range(1, 37):
            run.optimizers[0].param_groups[0]["weight_decay"] = 500.0 * (step > 20)
            found += [step] * (run.train(1, change).guard.metrics()["update_ratio"] > 0)
        return found

    expected = [*range(1, 10), *range(21, 37)]  # The small first step says little of the others.
    assert measured_steps(LAYOUTS[layout](make_model(batch_norm=False)), own_half) == expected


@pytest.mark.parametrize("text", [*stacked.RULES, *stacked.BOUNDS])
@pytest.mark.parametrize("axis", [0, -1, "plain shards"])
def test_sharded_stacks_get_the_numbers_of_whole_layers_apart(axis, text):
    is_plain = axis == "plain shards"
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")

    def cut(name, array):
        whole = torch.tensor(array)
        if name not in stacked.STACKED:
            return whole
        return own_half(whole) if is_plain else distribute_tensor(whole, mesh, [Shard(axis)])

    params = {name: torch.nn.Parameter(cut(name, a)) for name, a in stacked.draw(0).items()}
    optimizer = torch.optim.SGD(params.items(), 0.1, foreach=False)
    sharded = {"layers": dist.group.WORLD} if is_plain else None
    clipcore_torch.Clipper(build(text), sharded=sharded, stacked="layers").attach(optimizer)
    for grads in stacked.STEPS:
        for name, param in params.items():
            param.grad = cut(name, grads[name])
        optimizer.step()

    found = {name: param.detach() for name, param in params.items()}
    for name in stacked.STACKED:
        own = found[name]
        found[name] = torch.cat(from_all_ranks(own)) if is_plain else own.full_tensor()
    stacked.assert_same(found, stacked.trained_apart(build(text)))


@pytest.mark.parametrize("text", [t for t in stacked.RULES + stacked.BOUNDS if "agc(" not in t])
def test_stacks_in_flat_shards_get_the_numbers_of_whole_layers_apart(text):
    model = LAYOUTS["FSDP1"](stacked.Model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    clipcore_torch.Clipper(build(text), stacked="layers").attach(optimizer, model)
    for grads in stacked.STEPS:
        optimizer.zero_grad()
        model(grads).backward()
        optimizer.step()
    stacked.assert_same(model.state_dict(), stacked.trained_apart(build(text)))


@pytest.mark.filterwarnings("ignore:the guard's snapshots do not fit")
def test_if_one_rank_has_no_free_memory_neither_rolls_back(monkeypatch, lag):
    if dist.get_rank() == 1:
        monkeypatch.setattr(_snapshot_store, "free_memory", lambda: 1)
    run = Run(model=DDP(make_model(batch_norm=False)), recover=OFTEN).train(25, own_half)
    largest_shard(run).fill_(1e6)
    assert run.train(20, own_half).guard.metrics()["rollbacks"] == 0


class Gathering(torch.nn.Module):
    """A model with a collective that the guard cannot know of, as in a contrastive loss."""

    def forward(self, x):
        dist.all_reduce(torch.ones(1))
        return x


@pytest.mark.parametrize("layout", [*LAYOUTS, "own collective"])
def test_an_origin_names_the_rank_and_no_rank_waits_alone(layout):
    model = make_model(batch_norm=False)
    model[1] = Gathering() if layout == "own collective" else model[1]
    model[2].register_forward_hook(lambda _, inputs, y: y * (1e3 - inputs[0].detach()).log() / 7)
    run = Run(model=LAYOUTS.get(layout, DDP)(model)).train(1, own_half)

    def with_a_row_of(value):
        def change(batch):
            batch[16 + 3, :4] = value * make_model()[0].weight[0].detach().sign()
            return own_half(batch)

        *_, last = (event for event in run.train(1, change).guard.events() if "origin" in event)
        first, second = from_all_ranks(last["origin"])
        assert first == second
        return [first[key] for key in ("where", "module", "rank", "micro_batch", "rows")]

    assert with_a_row_of(math.nan) == ["input", None, 1, 0, [3]]
    in_forward = ["forward", "2", 1, 0, [3]] if layout == "DDP" else [None, None, 1, 0, None]
    assert with_a_row_of(1e6) == in_forward
    assert math.isfinite(run.train(1, own_half).guard.metrics()["norm"])
    if dist.get_rank() == 1:
        largest_shard(run).fill_(math.nan)
    where, _, rank, *_ = with_a_row_of(1)
    assert (where, rank) == ("weights", 1)


@pytest.mark.parametrize("is_given_the_wrapper", [True, False])
def test_under_join_the_guard_warns_that_it_cannot_roll_back(is_given_the_wrapper):
    ddp = DDP(make_model(batch_norm=False))
    run = Run(model=ddp if is_given_the_wrapper else ddp.module)
    run.model = ddp
    with pytest.warns(UserWarning, match="join.*recovery is off"), ddp.join():
        run.train(2 + 2 * dist.get_rank(), own_half)
    assert from_all_ranks(run.guard.metrics()["steps"]) == [4, 4]


def summing_fsdp(model):
    fully_shard(model).set_gradient_divide_factor(1.0)
    return model


@pytest.mark.parametrize("layout", ["DDP", "FSDP2", "FSDP2 that sums", "a sum by hand"])
def test_the_learning_rate_is_limited_as_in_one_process(layout, lag):
    model = torch.nn.Linear(4, 1, bias=False)
    model.weight.data = torch.tensor(too_fast.START).view(1, 4)
    wrap = {"DDP": DDP, "FSDP2": fully_shard, "FSDP2 that sums": summing_fsdp}.get(layout)
    model = wrap(model) if wrap else model
    optimizer = torch.optim.SGD(model.parameters(), too_fast.RATE)
    guard = clipcore_torch.Guard(optimizer, model, "no_op", recover=layout != "DDP")
    x, y = (own_half(torch.tensor(each)) for each in (too_fast.X, too_fast.Y))
    factors = []
    for _ in range(60):
        optimizer.zero_grad()
        guard.observe_loss(loss := (model(x) - y).square().mean())
        (loss / 2 if "sum" in layout else loss).backward()
        if wrap is None:
            dist.all_reduce(model.weight.grad)
        optimizer.step()
        factors.append(guard.metrics()["rate_factor"])
    guard.remove()
    assert from_all_ranks(factors) == [factors] * 2
    assert np.mean(from_all_ranks(loss.item())) == pytest.approx(too_fast.LOWEST_LOSS, rel=0.1)
    if wrap is not None:  # Otherwise the ranks first take two more small steps, to find each other.
        assert factors[0] == pytest.approx(too_fast.FIRST_FACTOR, rel=1e-4)
