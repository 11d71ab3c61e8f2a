"""`Clipper`, called on parameters without an optimizer."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import clipcore
import clipcore_torch


def parameter(*grad, **options):
    param = nn.Parameter(torch.zeros(len(grad), **options))
    param.grad = torch.tensor(grad, **options).to(param.dtype)
    return param


def module(**params):
    return nn.ParameterDict(params)


def trained_once(model, inputs):
    model(inputs).square().sum().backward()
    return model


@pytest.mark.parametrize(
    "form",
    [
        lambda a, b: (p for p in (a, b)),
        lambda a, b: [module(w=a), module(w=b)],
        lambda a, b: module(a=a, b=b),
        lambda a, b: module(a=a, b=b).named_parameters(),
        lambda a, b: {"a": a, "b": b},
        lambda a, b: torch.optim.SGD([{"params": [a]}, {"params": [b]}]).param_groups,
        lambda a, b: [a, b, a, module(tied=b)],
    ],
    ids=["generator", "modules", "module", "named", "dict", "param_groups", "repeats"],
)
def test_every_form_of_parameters_is_one_observation(form):
    a, b = parameter(3), parameter(4)
    clip = clipcore_torch.autoclip(max_norm=1)
    assert_close(clip(form(a, b)), torch.tensor(5.0))
    assert_close([a.grad.item(), b.grad.item()], [0.6, 0.8])
    assert clip.state_dict()["history"]["norms"] == [[5]]


def test_a_single_tensor_is_clipped_in_place():
    param = parameter(3, 4, dtype=torch.float64)
    grad = param.grad
    assert clipcore_torch.clip_norm(2.5)(param).dtype == torch.float64
    assert param.grad is grad
    assert grad.tolist() == [1.5, 2]


def test_calls_that_can_clip_nothing_warn():
    clip, params = clipcore_torch.clip_norm(1), module(w=parameter(3)).parameters()
    clip(params)
    with pytest.warns(UserWarning, match="used up"):
        assert clip(params) == 0
    with pytest.warns(UserWarning, match=r"not their \.grad"):
        clip([parameter(3).grad])
    with pytest.raises(TypeError, match="param_groups, got SGD"):
        clip(torch.optim.SGD([parameter(3)]))


def test_exclude_sees_tied_names_wrapped_names_and_group_names():
    def left(wrap):
        tied = parameter(7)
        model = nn.ModuleDict(
            {"embed": module(w=tied), "head": module(w=tied), "x": module(w=parameter(3))}
        )
        return clipcore_torch.clip_norm(1, exclude="head")(wrap(model)), tied.grad

    assert left(lambda model: model) == (3, 7)
    assert left(nn.DataParallel) == (3, 7)
    assert left(torch.compile) == (3, 7)
    groups = torch.optim.SGD(module(a=parameter(3), b=parameter(4)).named_parameters()).param_groups
    assert clipcore_torch.no_op(exclude="a")(groups) == 4


def test_exclude_without_names_says_what_to_pass():
    with pytest.raises(ValueError, match="named_parameters"):
        clipcore_torch.no_op(exclude="a")([parameter(3)])


def test_a_new_rule_may_need_the_names_that_the_old_did_not():
    model, clip = module(a=parameter(3), b=parameter(4)), clipcore_torch.no_op()
    optimizer = torch.optim.SGD(model.parameters())
    clip.attach(optimizer, model)
    optimizer.step()
    clip.rule = clipcore.no_op(exclude="a")
    optimizer.step()
    assert (clip.metrics()["norm"], clip.metrics()["steps"]) == (4, 2)


def test_micro_batches_are_one_observation():
    weight, clip = nn.Parameter(torch.zeros(1)), clipcore_torch.autoclip(max_norm=1)
    for gradient in (10, -9):
        (weight.sum() * gradient / 2).backward()
    clip([weight])
    assert (weight.grad, clip.state_dict()["history"]["seen"]) == (0.5, [1])


def test_state_survives_a_default_save_and_load():
    clip, file = clipcore_torch.autoclip(0, scope="tensor"), io.BytesIO()
    clip(module(w=parameter(2)))
    torch.save({"clip": clip.state_dict()}, file)
    resumed = clipcore_torch.autoclip(0, scope="tensor")
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()))["clip"])
    model = module(w=parameter(8))
    resumed(model)
    assert model["w"].grad == 2


def test_a_first_call_in_inference_mode_does_no_harm():
    clip = clipcore_torch.autoclip(0)
    first = parameter(2)
    with torch.inference_mode():
        clip(first)
    later = parameter(8)
    torch.compile(lambda: clip(later), fullgraph=True, backend="aot_eager")()
    assert later.grad == 2


@pytest.mark.parametrize(
    "rule",
    [
        clipcore.autoclip(nonfinite="zero"),
        clipcore.zclip(scope="tensor", warmup_clip=clipcore.agc(), exclude="1"),
        clipcore.ema_clip(scope="shared", norm_type=3),
        clipcore.clip_value(1),
        clipcore.normalize(),
        clipcore.standardize(),
        clipcore.chain(
            clipcore.partition({"0": clipcore.adagc()}, clipcore.agc()), clipcore.zclip()
        ),
    ],
    ids=str,
)
def test_no_value_is_read_off_the_cpu(rule):
    # The meta device has no values, and raises on any attempt to read one.
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2).half(), nn.Linear(2, 2)).to("meta")
    for param in list(model.parameters())[:-1]:
        param.grad = torch.empty_like(param)
    clip = clipcore_torch.Clipper(rule)
    norms = [clip(model), clip(model), clipcore_torch.clip_grad_norm_(model.parameters(), 1)]
    clipcore_torch.clip_grad_value_(model.parameters(), 1)
    assert [(norm.device.type, norm.shape) for norm in norms] == [("meta", ())] * 3


@pytest.mark.parametrize("rule", [clipcore.clip_norm(0.1), clipcore.agc()], ids=str)
def test_memory_layout_does_not_matter(rule):
    torch.manual_seed(0)
    plain = trained_once(nn.Conv2d(16, 64, 5), torch.randn(2, 16, 8, 8))
    last = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    last.weight.grad = plain.weight.grad.clone(memory_format=torch.channels_last)
    last.bias.grad = plain.bias.grad.repeat_interleave(2)[::2]
    for model in (plain, last):
        clipcore_torch.Clipper(rule)(model)
    assert_close([p.grad for p in last.parameters()], [p.grad for p in plain.parameters()])


def test_a_sparse_embedding_trains():
    table = nn.Embedding(5, 2, sparse=True)
    (table(torch.tensor([1, 1])) @ torch.tensor([3.0, 4.0])).sum().backward()
    before = table.weight.detach().clone()
    assert clipcore_torch.clip_norm(1)(table) == 10
    torch.optim.SGD(table.parameters(), lr=1).step()
    assert_close((before - table.weight)[1], torch.tensor([0.6, 0.8]))


def test_shards_that_look_like_whole_tensors_are_refused():
    """The tensors have the marks of torch_xla's FSDP and of transformers' tensor parallelism."""
    shard, model = parameter(3), module(w=parameter(3))
    shard._is_sharded, model._tp_size = True, 2
    with pytest.raises(ValueError, match=r"torch_xla.*process_group="):
        clipcore_torch.clip_norm(1)([shard])
    with pytest.raises(ValueError, match="tensor-parallel shards as plain tensors"):
        clipcore_torch.clip_norm(1)(nn.Sequential(model))


def test_tensors_that_are_new_objects_at_every_step_match_by_position():
    clip = clipcore_torch.autoclip(0, scope="tensor")
    for grads in [(1, 2), *[(8, 8)] * 20]:
        params = [parameter(grad) for grad in grads]
        clip(params)
        assert [param.grad.item() for param in params] == [1, 2]


def test_unnamed_tensors_keep_their_histories_in_any_order():
    clip, a, b = clipcore_torch.autoclip(0, scope="tensor"), parameter(1), parameter(2)
    clip([a, b])
    a.grad, b.grad = torch.tensor([8.0]), torch.tensor([8.0])
    clip([b, a])
    assert (a.grad, b.grad) == (1, 2)
