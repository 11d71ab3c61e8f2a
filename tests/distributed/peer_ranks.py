"""Which ranks' guards decide together, and how they divide a snapshot. It runs on 2 or 4 ranks."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import clipcore
import clipcore_torch
from clipcore._guard import _snapshot_store
from clipcore_torch._guard import _observer
from clipcore_torch._params._sharding import local_part
from guard_ranks import LAYOUTS, lag, largest_shard, process_group  # noqa: F401
from guarded import ONLY_ROLLBACKS, Run, adamw, count_allocations, make_model, rollbacks_of
from sweeps import sampled

pytestmark = [
    pytest.mark.filterwarnings("ignore:a gradient holds", "ignore:the optimizer made NaN"),
    pytest.mark.usefixtures("lag"),
]
OFTEN = clipcore.Recovery(every=8)


def wide_model():
    torch.manual_seed(0)
    layers = [nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)]
    return nn.Sequential(*layers)


def gentle(model):
    return adamw(model, 1e-3)


def own_rows(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def from_all_ranks(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def local_state(run):
    optimizer = getattr(run.optimizers[0], "optim", run.optimizers[0])
    moments = [value for own in optimizer.state.values() for value in own.values()]
    return [local_part(tensor.detach()).clone() for tensor in [*run.model.parameters(), *moments]]


def spoil_a_weight(run):
    largest_shard(run).fill_(math.nan)


def hybrid(model):
    shape, names = (2, dist.get_world_size() // 2), ("copies", "shards")
    return fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))


class AveragedByHand(Run):
    group = None

    def update(self):
        for param in self.model.parameters():
            dist.all_reduce(param.grad, group=self.group)
        super().update()


def with_sharded_moments(model):
    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)


RUNS = {
    "DDP": lambda **options: Run(gentle, DDP(wide_model()), **options),
    "FSDP2": lambda **options: Run(gentle, fully_shard(wide_model()), **options),
    "HSDP": lambda **options: Run(gentle, hybrid(wide_model()), **options),
    "sharded moments": lambda **options: Run(with_sharded_moments, DDP(wide_model()), **options),
    "by hand": lambda **options: AveragedByHand(gentle, wide_model(), **options),
}


@pytest.mark.parametrize("layout", sampled([*RUNS], ["DDP", "HSDP", "by hand"]))
def test_the_job_keeps_each_byte_once_and_restores_all_of_them(layout, monkeypatch):
    allocated = count_allocations(monkeypatch)
    run = RUNS[layout](recover=OFTEN).train(2, own_rows)
    if layout == "by hand":  # The ranks have just found one another, and freed what they had.
        allocated.clear()
    to_step = 18 if layout == "by hand" else 16  # Their first snapshot is of step 2.
    good = local_state(run.train(to_step - 2, own_rows))
    run.train(9, own_rows)
    weights = sum(param.nbytes for param in wide_model().parameters())
    assert 6 <= sum(from_all_ranks(sum(allocated))) / weights < 6.02

    if dist.get_rank() == 1:
        spoil_a_weight(run)
    while not rollbacks_of(run.guard) and run.steps < 32:
        run.train(1, own_rows)
    assert set(from_all_ranks(rollbacks_of(run.guard)[0]["to_step"])) == {to_step}
    assert_close(local_state(run), good, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:`broadcast_buffers` is")  # PyTorch 2.8 has only that name.
def test_a_tensor_that_differs_between_replicas_is_restored_to_each_ranks_own(tmp_path):
    model = wide_model()
    model.register_buffer("own", torch.full((100,), float(dist.get_rank())))
    recovery = clipcore.Recovery(every=8, folder=tmp_path)
    run = Run(gentle, DDP(model, broadcast_buffers=False), recover=recovery)
    model.own += 1
    good = local_state(run.train(8, own_rows))
    run.train(10, own_rows)
    spoil_a_weight(run)
    run.guard.remove()
    assert rollbacks_of(run.guard)[0]["to_step"] == 8
    assert_close(local_state(run), good, rtol=0, atol=0)
    assert model.own.unique().tolist() == [dist.get_rank() + 1]


def test_the_ranks_of_a_host_share_its_free_memory(monkeypatch):
    weights = sum(param.nbytes for param in wide_model().parameters())
    monkeypatch.setattr(_snapshot_store, "free_memory", lambda: 5 * weights)
    with pytest.warns(UserWarning, match=f"{dist.get_world_size()} ranks need.*hold the weights"):
        RUNS["DDP"]().train(4, own_rows)


def test_replicas_that_are_averaged_by_hand_roll_back_together():
    run = AveragedByHand(model=make_model(batch_norm=False), **ONLY_ROLLBACKS)
    run.train(65, own_rows).train_too_fast(own_rows).train(10, own_rows)
    first, *others = from_all_ranks(
        (rollbacks_of(run.guard), [t.tolist() for t in local_state(run)])
    )
    assert len(first[0]) == 1
    assert others == [first] * len(others)


@pytest.mark.parametrize("wrap", [DDP, None], ids=["DDP", "by hand"])
def test_each_half_of_the_ranks_may_train_a_model_of_its_own(wrap):
    group, _ = dist.new_subgroups(dist.get_world_size() // 2)
    run = Run(model=wrap(make_model(False), process_group=group)) if wrap else AveragedByHand()
    run.group = group
    run.train(5, own_rows)
    dist.barrier()
    run.train(20, own_rows)
    if dist.get_rank() == 0:
        spoil_a_weight(run)
    expected = int(dist.get_rank() < group.size())
    assert run.train(3, own_rows).guard.metrics()["rollbacks"] == expected


def test_models_of_their_own_are_judged_alone_though_the_ranks_log_together(caplog):
    run = Run()
    for step in range(30):
        if step == 25 and dist.get_rank() == 1:
            spoil_a_weight(run)
        dist.all_reduce(torch.tensor(run.train(1, own_rows).loss))
    assert run.guard.metrics()["rollbacks"] == (dist.get_rank() == 1)
    assert ("rolled back" in caplog.text) == (dist.get_rank() == 1)


def test_pipeline_stages_with_replicas_roll_back_together():
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2))
    stages, replicas = mesh.get_group(0), mesh.get_group(1)
    model = DDP(make_model(False) if stages.rank() else wide_model(), process_group=replicas)
    rule = clipcore_torch.Clipper(clipcore.step_guard(), process_group=stages)
    run = Run(gentle, model, rule=rule, recover=OFTEN)
    good = local_state(run.train(8, own_rows))
    run.train(9, own_rows)
    if dist.get_rank() == 0:
        spoil_a_weight(run)
    assert run.train_until_rollback()["to_step"] == 8
    assert_close(local_state(run), good, rtol=0, atol=0)


def test_a_guard_on_one_rank_needs_no_other():
    main, probe = Run(model=DDP(make_model())), Run() if dist.get_rank() == 0 else None
    for step in range(25):
        main.train(1, own_rows)
        if probe and probe.train(1) and step == 21:
            spoil_a_weight(probe)
    assert probe is None or probe.guard.metrics()["rollbacks"] == 1
    assert main.guard.metrics()["rollbacks"] == 0


def test_on_event_on_one_rank_changes_no_collective():
    seen = []
    run = RUNS["DDP"](on_event=None if dist.get_rank() else seen.append).train(3, own_rows)
    run.guard.observe_loss(math.nan)
    run.train(3, own_rows).train(1, lambda batch: own_rows(batch) * math.nan).train(2, own_rows)
    assert [event["step"] for event in run.guard.events() if "origin" in event] == [4, 7]
    assert [event["step"] for event in seen if "origin" in event] == [4, 7] * (not dist.get_rank())


@pytest.mark.parametrize("steps_before", [0, 5], ids=["at the start", "in mid-run"])
def test_state_that_only_one_rank_has_loaded_is_refused(steps_before):
    saved = RUNS["DDP"]().train(5, own_rows).guard.state_dict()
    run = RUNS["DDP"]().train(steps_before, own_rows)
    if dist.get_rank() == 0:
        run.guard.load_state_dict(saved)
    with pytest.raises(clipcore.StateError, match="call load_state_dict on every rank"):
        run.train(1, own_rows).guard._lifecycle.before_saving()


def test_after_all_ranks_load_in_mid_run_they_roll_back_together():
    run = RUNS["DDP"]().train(5, own_rows)
    run.guard.load_state_dict(run.guard.state_dict())
    good = local_state(run.train(1, own_rows))
    spoil_a_weight(run.train(3, own_rows))
    run.guard.remove()
    assert_close(local_state(run), good, rtol=0, atol=0)


def test_a_rank_that_removes_its_guard_alone_says_what_it_cannot_restore(monkeypatch):
    monkeypatch.setattr(_observer, "_TIMEOUT_IF_CORRUPT", _observer._TIMEOUT / 100)
    run = RUNS["DDP"]().train(3, own_rows)
    if dist.get_rank() == 0:
        spoil_a_weight(run)
        with pytest.warns(UserWarning, match=r"call guard.remove\(\) on every rank"):
            run.guard.remove()
    dist.barrier()
    run.guard.remove()


def test_an_interrupted_exchange_of_snapshot_parts_is_an_error_and_is_not_tried_again(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    run = RUNS["DDP"]().train(3, own_rows)
    spoil_a_weight(run)
    monkeypatch.setattr(dist, "broadcast", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run.guard._lifecycle.before_saving()
    with pytest.raises(RuntimeError, match=r"interrupted.*resume from a checkpoint"):
        run.guard.remove()


def test_replicas_that_skip_their_steps_after_a_nan_loss_are_recovered():
    run = RUNS["DDP"]().train(5, own_rows)
    spoil_a_weight(run)
    for _ in range(6):
        run.guard.observe_loss(loss := run.model.module(torch.ones(1, 4)).sum())
    assert loss.isfinite()
    assert run.train(2, own_rows).guard.metrics()["rollbacks"] == 1


@pytest.mark.parametrize("layout", ["FSDP1", "FSDP2"])
def test_a_rollback_reaches_weights_that_an_evaluation_has_gathered(layout):
    run = Run(gentle, LAYOUTS[layout](wide_model()))
    inputs = torch.ones(1, 4)
    expected = wide_model()(inputs)
    run.train(5, own_rows)
    spoil_a_weight(run)
    with torch.no_grad():
        assert run.model(inputs).isnan()
    run.guard._lifecycle.before_saving()
    with torch.no_grad():
        assert_close(run.model(inputs), expected)
