"""Runs on four ranks. Each case compares one layout with NumPy on the whole model."""

import datetime
import gc
import itertools
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from numpy.testing import assert_allclose
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import clipcore
import clipcore_torch
from common import RULES, build
from launch import shared_folder
from sweeps import sampled
from torch_training import fully_shard
from updates import bound_by_hand

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")  # Most cases end with a NaN.
MESHES = {}


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    yield
    dist.destroy_process_group()


def a_third(number):
    """FSDP2 takes every rule, and in CI three other layouts of DTensors share them out."""
    return sampled(RULES, RULES[number::3])


def mesh(*shape):
    if shape not in MESHES:
        MESHES[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])
    return MESHES[shape]


def network(blocks=1):
    """Sizes of 5 and 2 over four ranks leave uneven and empty shards."""
    torch.manual_seed(0)
    sizes = [(3, 8), (8, 5), (5, 2)] + [(2, 2)] * (3 * blocks - 3)
    return nn.Sequential(*(nn.Linear(*size) for size in sizes))


def backward(model, step):
    model.zero_grad()
    rows = torch.randn(4, 3, generator=torch.Generator().manual_seed(step))
    (model(rows).square().sum() * (50 if step == 3 else 1)).backward()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().numpy().copy()


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "c10d" in function.namespace and "wait" not in str(function):
            self.sizes.append(sum(t.numel() for t in torch.utils._pytree.tree_leaves(args[0])))
        return function(*args, **(kwargs or {}))


def grads_of(model):
    return [whole(param.grad) for param in model.parameters()]


def check(wrap, rules=RULES, read=grads_of, run=backward, nan_spreads=True):
    model, plain = wrap(network()), network()
    for text in rules:
        clip, reference = clipcore_torch.Clipper(build(text)), clipcore.Clipper(build(text))
        for step in range(4):
            run(model, step)
            backward(plain, step)
            named = dict(plain.named_parameters())
            expected = reference(
                {name: whole(p.grad) for name, p in named.items()},
                {name: whole(p) for name, p in named.items()},
            )
            clip(model)
            for found, wanted in zip(read(model), expected.values(), strict=True):
                assert_allclose(
                    found, wanted, rtol=2e-4, atol=1e-5 * abs(wanted).max(), err_msg=text
                )
            assert clip.metrics() == pytest.approx(reference.metrics(), rel=1e-4), text
        if nan_spreads:
            run(model, 0)
            if dist.get_rank() == 1:
                grad = next(p.grad for p in model.parameters() if p.grad is not None)
                (grad.to_local() if isinstance(grad, DTensor) else grad).view(-1)[0] = math.nan
            assert not clip(model).isfinite(), text
        states = gathered(clip.state_dict())
        assert all(state == states[0] for state in states), text
        assert tensors_in(states[0]) == tensors_in(reference.state_dict()), text


def tensors_in(saved):
    own = dict(zip(saved["names"] or (), saved["shapes"] or (), strict=True))
    return own, {name: tensors_in(part) for name, part in saved.get("parts", {}).items()}


def collectives(model, text):
    clip = clipcore_torch.Clipper(build(text))
    backward(model, 0)
    with Collectives() as seen:
        clip(model)
    return seen.sizes


def check_cost(wrap, rules=RULES):
    small, large = wrap(network()), wrap(network(4))
    for text in rules:
        sizes = collectives(large, text)
        assert 0 < len(sizes) == len(collectives(small, text)), text
        assert "agc" in text or max(sizes) <= len(list(large.parameters())), text


def test_a_join_ends_although_only_one_rank_has_made_a_clipper():
    """This case comes first, since the other ranks must never have made one."""
    model = nn.parallel.DistributedDataParallel(network())
    clip = clipcore_torch.no_op() if dist.get_rank() == 0 else None
    with model.join():
        for step in range(1 + dist.get_rank()):
            backward(model, step)
            if clip:
                clip(model)
    assert gathered(clip and clip.metrics()["steps"]) == [1, None, None, None]


def test_a_join_ends_although_one_rank_has_removed_its_guard_since_the_last():
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    # Clippers of earlier cases must not keep DDP patched.
    gc.collect()
    guard = clipcore_torch.Guard(torch.optim.SGD(model.parameters()), model, recover=False)
    for _ in range(2):
        with model.join():
            model(torch.ones(1)).backward()
        if dist.get_rank() == 1:
            guard.remove()
    is_patched = hasattr(type(model)._sync_final_model, "__wrapped__")
    assert gathered(is_patched) == [True, False, True, True]
    guard.remove()


def test_ddp():
    check(nn.parallel.DistributedDataParallel, nan_spreads=False)
    model = nn.parallel.DistributedDataParallel(network())
    assert [collectives(model, text) for text in RULES] == [[]] * len(RULES)


def test_ddp_clips_the_sum_of_replicas():
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    model(torch.tensor([[10.0, -9.0, 0.0, 0.0][dist.get_rank()] * 4])).backward()
    clip = clipcore_torch.autoclip(max_norm=1)
    assert (clip(model), model.module.weight.grad) == (1, 1)
    assert clip.state_dict()["history"]["seen"] == [1]


def test_ddp_replicas_stay_equal_after_uneven_inputs():
    """One rank has no input at all, and the others have different numbers."""
    model, rank = nn.parallel.DistributedDataParallel(network()), dist.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    clippers = [
        clipcore_torch.autoclip(50),
        clipcore_torch.ema_clip(warmup_steps=1, scope="tensor"),
    ]
    clippers[1].attach(optimizer)

    def train(steps):
        for step in range(steps):
            backward(model, step + 7 * rank)
            clippers[0](model.parameters())
            optimizer.step()

    with model.join():
        train([2, 5, 0, 3][rank])
    train(3)
    own = [clip.state_dict() for clip in clippers], [whole(p).tolist() for p in model.parameters()]
    assert gathered(own) == [own] * 4
    assert clippers[0].metrics()["steps"] == 8


def test_post_local_sgd():
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    weight, averager = nn.Parameter(torch.zeros(1)), PeriodicModelAverager(period=2)
    optimizer = PostLocalSGDOptimizer(torch.optim.SGD([weight], 1), averager)
    clipcore_torch.clip_norm(1).attach(optimizer)
    for grad in (8.0, math.nan):
        weight.grad = torch.tensor([grad])
        optimizer.step()
    assert (weight.item(), averager.step) == (-1, 1)


def fsdp2_on(*shape):
    return lambda model: fully_shard(model, mesh=mesh(*shape))


def test_fsdp2():
    check(fsdp2_on(4))
    check_cost(fsdp2_on(4))
    assert len(collectives(fsdp2_on(4)(network()), "spike_guard()")) == 1
    rescaling = "chain(spike_guard(), partition({'0': adagc()}, normalize()), clip_norm(0.1))"
    assert len(collectives(fsdp2_on(4)(network()), rescaling)) == 1


def test_a_clipper_keeps_neither_its_model_nor_a_process_group_alive():
    group = dist.new_group()
    clip, model = clipcore_torch.monitor(clipcore.step_guard()), nn.Sequential(nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters())
    with_experts = clipcore_torch.Clipper(clip.rule, sharded={"0.weight": group})
    model(torch.randn(3, 4)).sum().backward()
    with clip.attach(optimizer, model), with_experts.attach(optimizer, model):
        optimizer.step()
    dist.destroy_process_group(group)
    alive = [weakref.ref(model), weakref.ref(group)]
    del group, model, optimizer, with_experts
    gc.collect()
    assert ([each() for each in alive], clip.metrics()["steps"]) == ([None, None], 1)


def test_hsdp():
    check(fsdp2_on(2, 2), a_third(0))
    check_cost(fsdp2_on(2, 2), a_third(0))


def tensor_parallel(model, on):
    return parallelize_module(model, on, {"0": ColwiseParallel(), "1": RowwiseParallel()})


def test_tensor_parallelism_beside_plain_tensors():
    check(lambda model: tensor_parallel(model, mesh(4)), a_third(1))
    check_cost(lambda model: tensor_parallel(model, mesh(4)), a_third(1))


def test_fsdp2_with_tensor_parallelism_on_mixed_meshes():
    def wrap(model):
        return fully_shard(tensor_parallel(model, mesh(2, 2)["tp"]), mesh=mesh(2, 2)["dp"])

    check(wrap, a_third(2))
    check_cost(wrap, a_third(2))


def placed(values, placements, grad=None):
    param = nn.Parameter(distribute_tensor(torch.zeros(len(values)), mesh(4), placements))
    param.grad = (
        distribute_tensor(torch.tensor(values), mesh(4), placements) if grad is None else grad
    )
    return param


def test_known_answers():
    assert clipcore_torch.clip_grad_norm_([placed([3.0, 4.0], [Shard(0)])], 1) == 5
    assert clipcore_torch.clip_grad_norm_([placed([3.0], [Replicate()])], 1) == 3
    huge = placed([1e20] * 100, [Shard(0)])
    assert_allclose(clipcore_torch.clip_grad_norm_([huge], 1), 1e21, rtol=1e-6)
    clipcore_torch.clip_grad_value_([huge], 0.05)
    assert_allclose(whole(huge.grad), 0.05, rtol=1e-6)


def test_the_two_halves_of_the_drop_in():
    cut, own = placed([3.0, 0.0, 4.0], [Shard(0)]), torch.tensor([3.0])
    summed = DTensor.from_local(own, mesh(4), [Partial()])
    assert clipcore_torch.get_total_norm([cut.grad, summed]) == 13
    assert own == 3
    clipcore_torch.clip_grads_with_norm_([cut], 1, nn.utils.get_total_norm([cut.grad]))
    assert_allclose(whole(cut.grad), [0.6, 0, 0.8], rtol=1e-6)


def test_experts_as_plain_tensors():
    pairs, rank = mesh(2, 2)["tp"].get_group(), dist.get_rank() % 2

    def model():
        found = nn.ParameterDict({n: torch.ones(1) for n in ("shared", "experts")})
        found.shared.grad, found.experts.grad = torch.tensor([12.0]), torch.tensor([3.0 + rank])
        return nn.ModuleDict({"layer": found})

    def clipper(rule, **options):
        return clipcore_torch.Clipper(rule, sharded={"*.experts": pairs}, **options)

    first = model()
    assert clipper(clipcore.clip_norm(6.5))(first) == 13
    assert (first.layer.shared.grad, first.layer.experts.grad) == (6, 1.5 + rank / 2)

    second, clip = model(), clipper(clipcore.monitor(clipcore.step_guard(0.5)))
    optimizer = torch.optim.SGD(second.parameters(), 1)
    clip.attach(optimizer, second)
    optimizer.step()
    assert_allclose(second.layer.experts.item(), 1 - (3 + rank) / 5 * 0.5 * 2**0.5, rtol=1e-6)
    assert gathered(clip.state_dict()) == [clip.state_dict()] * 4

    for call, cause in [
        (lambda: clipper(clipcore.no_op())(model().parameters()), "no names"),
        (lambda: clipper(clipcore.no_op())(model().layer), "matches no tensor"),
        (lambda: clipper(clipcore.no_op(), process_group=pairs)(model()), "counted twice"),
        (lambda: clipper(clipcore.no_op())({"a.experts": placed([1.0], [Shard(0)])}), "DTensor"),
        (lambda: clipcore_torch.Clipper(clipcore.no_op(), sharded={"a": 2}), "process group"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            call()


def test_partial_gradients_share_a_collective():
    def run(count):
        local = torch.tensor([[10.0, -9.0, 1.0, 0.0][dist.get_rank()]])
        grads = [DTensor.from_local(local.clone(), mesh(4), [Partial()]) for _ in range(count)]
        params = [placed([0.0], [Replicate()], grad) for grad in grads]
        with Collectives() as seen:
            norm = clipcore_torch.clip_norm(1, scope="tensor")(params)
        assert (norm, whole(params[0].grad)) == (2 * count**0.5, 1)
        return len(seen.sizes)

    assert run(1) == run(9)


def test_gradients_missing_on_some_ranks():
    for rule in (clipcore.autoclip(scope="tensor", max_norm=1), clipcore.agc(1, eps=1)):
        cut, copied = placed([3.0, 0.0, 0.0, 0.0], [Shard(0)]), placed([4.0], [Replicate()])
        own = [cut.grad.to_local(), copied.grad.to_local()]
        if dist.get_rank() > 0:
            cut.grad = copied.grad = None
        clip = clipcore_torch.Clipper(rule)
        assert clip([cut, copied]) == 5
        assert dist.get_rank() > 0 or own == [1, 1]
        assert gathered(clip.state_dict()) == [clip.state_dict()] * 4


def stage_of(model):
    """Three stages hold a layer each, and the fourth nothing."""
    return [(n, p) for n, p in model.named_parameters() if n.startswith(str(dist.get_rank()))]


def test_pipeline_stages():
    for text in RULES:
        model, rule = network(), build(text)
        clip, reference = clipcore_torch.Clipper(rule, dist.group.WORLD), clipcore.Clipper(rule)
        for step in range(5):
            backward(model, step)
            if step == 4:
                model[1].bias.grad[0] = math.nan
            named = dict(model.named_parameters())
            expected = reference(
                {name: whole(p.grad) for name, p in named.items()},
                {name: whole(p) for name, p in named.items()},
            )
            clip(stage_of(model))
            for name, param in stage_of(model):
                assert_allclose(param.grad, expected[name], rtol=1e-4, atol=1e-6, err_msg=text)
            wanted = reference.metrics()
            if step == 4:
                wanted = {key: value for key, value in wanted.items() if "norm" not in key}
            assert {key: clip.metrics()[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)


def test_pipeline_stages_of_sharded_tensors():
    stages, shards = mesh(2, 2)["dp"], mesh(2, 2)["tp"]
    param = nn.Parameter(distribute_tensor(torch.zeros(2), shards, [Shard(0)]))
    values = torch.tensor([[1.0, 2.0], [2.0, 4.0]][stages.get_local_rank()])
    param.grad = distribute_tensor(values, shards, [Shard(0)])
    assert clipcore_torch.Clipper(clipcore.no_op(), stages.get_group())(param) == 5
    with pytest.raises(ValueError, match="counted twice"):
        clipcore_torch.Clipper(clipcore.no_op(), dist.group.WORLD)(param)


def test_one_stage_thaws_a_layer():
    model = nn.ParameterDict({name: nn.Parameter(torch.zeros(1)) for name in ("a", "b", "bias")})
    rule = clipcore.chain(clipcore.autoclip(0, scope="tensor", exclude="bias"), clipcore.no_op())
    optimizer, clip = (
        torch.optim.SGD([model["b"]], 1),
        clipcore_torch.Clipper(rule, dist.group.WORLD),
    )
    clip.attach(optimizer, model)
    for grad in (1.0, 4.0, 8.0):
        if grad == 4 and dist.get_rank() == 0:
            optimizer.add_param_group({"params": [model["a"], model["bias"]]})
        for param in model.values():
            param.grad = torch.tensor([grad])
        optimizer.step()
    assert [p.item() for p in model.values()] == (
        [-8, -3, -12] if dist.get_rank() == 0 else [0, -3, 0]
    )
    assert_allclose(clip.metrics()["clipped_norm"], math.sqrt(4 + 4**2 + 8**2))


def test_a_mistake_on_one_stage_raises_on_all():
    model = network()
    backward(model, 0)
    for rule, cause in [
        (clipcore.agc(unit_axis={"1.weight": 5}), "distinct axes"),
        (clipcore.no_op(exclude="absent"), "matches no tensor"),
        (
            clipcore.partition({"*.bias": clipcore.no_op(), "1.bias*": clipcore.no_op()}),
            "no tensor",
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            clipcore_torch.Clipper(rule, dist.group.WORLD)(stage_of(model))


def fsdp1_with(strategy, original, **options):
    def wrap(model):
        options.update(sharding_strategy=strategy, use_orig_params=original, device_id=CPU)
        model[1] = FSDP(model[1], **options)
        return FSDP(model, **options)

    return wrap


CPU = torch.device("cpu")


def read_fsdp1(model):
    """Gather the whole gradients, by putting them in the weights' place for a moment."""
    params = list(model.parameters())
    kept = [param.detach().clone() for param in params]
    with torch.no_grad():
        for param in params:
            param.copy_(torch.zeros_like(param) if param.grad is None else param.grad)
        state = model.state_dict()
        grads = [whole(state[name]) for name in network().state_dict()]
        for param, old in zip(model.parameters(), kept, strict=True):
            param.copy_(old)
    return grads


FLAT_RULES = [text for text in RULES if not text.startswith("agc")]


def test_fsdp1():
    for original in (True, False):
        wrap = fsdp1_with(ShardingStrategy.FULL_SHARD, original)
        check(wrap, sampled(FLAT_RULES, FLAT_RULES[original::2]), read_fsdp1)
    check_model = wrap(network())
    backward(check_model, 0)
    with pytest.raises(ValueError, match="FSDP2"):
        clipcore_torch.agc()(check_model)
    with pytest.raises(ValueError, match="pass the module itself"):
        clipcore_torch.no_op()(check_model.parameters())


def test_fsdp1_unsharded_and_hybrid():
    check(fsdp1_with(ShardingStrategy.NO_SHARD, False), RULES[:1] + RULES[6:7], read_fsdp1)
    check(fsdp1_with(ShardingStrategy.NO_SHARD, True), RULES[3:4], read_fsdp1)
    hybrid = fsdp1_with(ShardingStrategy.HYBRID_SHARD, True, device_mesh=mesh(2, 2))
    check(hybrid, RULES[:4], read_fsdp1)


def test_updates_are_bounded_by_the_norms_of_whole_tensors():
    def start(model):
        nn.init.zeros_(model[1].weight)
        return model

    def train(model, guard):
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3)
        guard(optimizer, model)
        for step in range(5):
            backward(model, step)
            optimizer.step()
        return {name: whole(value) for name, value in model.state_dict().items()}

    expected = train(start(network()), bound_by_hand)
    wraps = [
        fsdp2_on(2, 2),
        lambda model: fully_shard(tensor_parallel(model, mesh(2, 2)["tp"]), mesh=mesh(2, 2)["dp"]),
        *(fsdp1_with(ShardingStrategy.FULL_SHARD, original) for original in (True, False)),
    ]
    for wrap, smallest_batch in itertools.product(wraps, (1, 2**20)):
        clip = clipcore_torch.clip_update()

        def guard(optimizer, model, clip=clip):
            if dist.get_rank() == 0:  # This rank alone then steps all tensors at once.
                optimizer.register_step_post_hook(lambda *_: None)
            clip.attach(optimizer, model)

        with mock.patch("clipcore_torch._attach._bounding._SMALLEST_BATCH", smallest_batch):
            found = train(wrap(start(network())), guard)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
        assert gathered(clip.state_dict()) == [clip.state_dict()] * 4


def test_two_optimizers_share_the_norm_of_a_sharded_model():
    def train(model, parts):
        optimizers = [torch.optim.AdamW(part, 0.05, eps=1e-3) for part in parts]
        clip = clipcore_torch.chain(clipcore.autoclip(30), clipcore.clip_update(0.02))
        clip.attach(optimizers, model)
        for step in range(5):
            backward(model, step)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        return {name: whole(value) for name, value in model.state_dict().items()}, clip.metrics()

    expected = train(plain := network(), [plain.parameters()])
    for wrap in (fsdp2_on(4), fsdp1_with(ShardingStrategy.FULL_SHARD, True)):
        params = list((model := wrap(network())).parameters())
        found = train(model, [params[::2], params[1::2]])
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def test_a_gradient_that_changes_its_placement_or_goes_missing_is_found_again():
    param, clip = placed([3.0, 4.0, 0.0, 0.0], [Shard(0)]), clipcore_torch.no_op()
    ones = DTensor.from_local(torch.ones(4), mesh(4), [Partial()])
    for grad, norm in [(param.grad, 5), (ones, 8), (None, 0)] * 2:
        param.grad = grad
        assert clip(param).item() == pytest.approx(norm)


def test_a_monitor_names_whole_tensors_at_no_further_cost():
    for wrap in (fsdp2_on(4), fsdp1_with(ShardingStrategy.FULL_SHARD, False)):
        model, plain = wrap(network()), network()
        clip, reference = (clipcore_torch.monitor(clipcore.spike_guard()) for _ in "12")
        for step in range(4):
            for each, clipper in [(model, clip), (plain, reference)]:
                backward(each, step)
                clipper(each)
        (found,), (expected,) = clip.events(), reference.events()
        assert found["tensors"] == [pytest.approx(tensor) for tensor in expected["tensors"]]
        assert gathered(found) == [found] * 4
        assert len(collectives(model, "monitor(spike_guard())")) == 1


def test_the_loss_is_the_mean_over_micro_batches_and_ranks():
    rank = dist.get_rank()
    for stages, losses, mean in [
        (None, [rank, 10], 5.75),
        (dist.group.WORLD, [7] * (rank == 3), 7),
    ]:
        weight, clip = (
            nn.Parameter(torch.ones(1)),
            clipcore_torch.Clipper(clipcore.skip_spikes(on="loss"), stages),
        )
        optimizer, weight.grad = torch.optim.SGD([weight], 1), torch.ones(1)
        clip.attach(optimizer)
        with pytest.raises(ValueError, match="observe_loss"):
            optimizer.step()
        for loss in losses:
            clip.observe_loss(loss)
        optimizer.step()
        assert clip.state_dict()["history"]["losses"] == [mean]


def test_stages_bound_their_own_updates_and_share_the_metrics():
    weight = nn.Parameter(torch.ones(1))
    optimizer, weight.grad = torch.optim.SGD([weight], 1), torch.tensor([dist.get_rank() / 4])
    clip = clipcore_torch.Clipper(clipcore.clip_update(0.6), dist.group.WORLD)
    clip.attach(optimizer)
    optimizer.step()
    assert_allclose(gathered(weight.item()), [1, 0.75, 0.5, 0.4], rtol=1e-6)
    assert (clip.metrics()["update_ratio"], clip.metrics()["bounded_steps"]) == (0.75, 1)


def test_every_rank_skips_the_step_that_one_finds_nonfinite():
    for wrap in (fsdp2_on(4), fsdp1_with(ShardingStrategy.FULL_SHARD, True)):
        model = wrap(network())
        optimizer, clip = (
            torch.optim.AdamW(model.parameters()),
            clipcore_torch.zclip(scope="tensor"),
        )
        clip.attach(optimizer, model)
        backward(model, 0)
        if dist.get_rank() == 0:
            grad = next(model.parameters()).grad
            (grad.to_local() if isinstance(grad, DTensor) else grad).fill_(math.inf)
        optimizer.step()
        assert (clip.metrics()["skipped_steps"], len(optimizer.state)) == (1, 0)


def test_every_rank_skips_the_step_that_one_part_finds_too_large():
    rule = clipcore.chain(
        clipcore.clip_norm(0.1), clipcore.partition({"1": clipcore.skip_above(50)})
    )
    sharded, staged = fsdp2_on(4)(network()), network()
    for model, own, stages in [
        (sharded, list(sharded.named_parameters()), None),
        (staged, stage_of(staged) or [("x", nn.Parameter(torch.zeros(1)))], dist.group.WORLD),
    ]:
        optimizer, clip = torch.optim.SGD(own, 0.1), clipcore_torch.Clipper(rule, stages)
        clip.attach(optimizer)
        for step, skipped in [(0, 0), (3, 1), (1, 1)]:
            backward(model, step)
            before = [whole(param) for _, param in own]
            optimizer.step()
            assert clip.metrics()["skipped_steps"] == skipped
            stayed = all((whole(p) == old).all() for (_, p), old in zip(own, before, strict=True))
            assert stayed == (step == 3 or own[0][0] == "x")


def test_a_combination_in_a_distributed_checkpoint():
    model, clip = fsdp2_on(4)(network()), clipcore_torch.Clipper(build(RULES[-1]))
    backward(model, 0)
    clip(model)
    dcp.save({"clip": clip}, checkpoint_id=shared_folder() / "combination")
    resumed = clipcore_torch.Clipper(build(RULES[-1]))
    dcp.load({"clip": resumed}, checkpoint_id=shared_folder() / "combination")
    assert resumed.state_dict() == clip.state_dict()


def test_a_distributed_checkpoint():
    model, clip = fsdp2_on(4)(network()), clipcore_torch.autoclip(scope="tensor")
    for step in range(3):
        backward(model, step)
        clip(model)
    dcp.save({"clip": clip}, checkpoint_id=shared_folder() / "checkpoint")
    resumed = clipcore_torch.autoclip(scope="tensor")
    dcp.load({"clip": resumed}, checkpoint_id=shared_folder() / "checkpoint")
    assert resumed.state_dict() == clip.state_dict()
