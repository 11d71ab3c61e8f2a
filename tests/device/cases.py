"""PyTorch's code for accelerators against its code for the CPU. test_simulated.py runs this."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import clipcore
import clipcore_torch
from clipcore_torch import _compute, _origin
from clipcore_torch._attach import _optimizers
from clipcore_torch._compute import _arrays, _kernels
from common import RULES, build
from device.launches import Launches
from device.simulated import DEVICE, OnDevice, Simulation, hardware
from sweeps import sampled

SHAPES = {"0.weight": (5, 3), "0.bias": (5,), "1.weight": (2, 5), "2.bias": (2,), "scalar": ()}
MONITORED = "monitor(spike_guard(exclude='scalar'), keep=2)"
pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


@pytest.fixture(params=["like CUDA", "like MPS"], autouse=True)
def is_like_cuda(request, monkeypatch):
    is_cuda = request.param == "like CUDA"
    hardware.has_float64 = hardware.honours_found_inf = is_cuda
    if is_cuda:
        monkeypatch.setattr(_arrays, "DEVICES_WITH_FLOAT64", {"cpu", DEVICE.type})
        monkeypatch.setattr(_kernels, "DEVICES_THAT_SHARE_KERNELS", {DEVICE.type})
        monkeypatch.setattr(_optimizers, "DEVICES_THAT_SKIP", {DEVICE.type})
    with Simulation():
        yield is_cuda


def with_grad(weight, grad, place=OnDevice):
    param = place(weight.clone()).requires_grad_()
    param.grad = place(grad.clone())
    return param


def lone(grad, dtype=torch.float32):
    return with_grad(torch.zeros(1, dtype=dtype), torch.tensor([grad], dtype=dtype))


TEXTS = [*RULES, "spike_guard(near_zero_steps=True, scope='tensor')", MONITORED]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize(
    ("text", "dtype"),
    sampled([*itertools.product(TEXTS, DTYPES)], [*zip(TEXTS, itertools.cycle(DTYPES))]),
    ids=str,
)
def test_a_device_gives_the_numbers_of_the_cpu_and_never_waits(text, dtype):
    torch.manual_seed(0)
    on_cpu, on_device = (clipcore_torch.Clipper(build(text)) for _ in "12")
    weights = {name: torch.randn(shape).to(dtype) for name, shape in SHAPES.items()}
    for step, scale in enumerate([1, 1, math.nan, 0, 1, 300]):
        grads = {name: (scale * torch.randn(shape)).to(dtype) for name, shape in SHAPES.items()}
        here, there = (
            {name: with_grad(weights[name], grads[name], place) for name in SHAPES}
            for place in (torch.clone, OnDevice)
        )
        waits, norm = hardware.waits, on_device(there)
        assert step == 0 or hardware.waits == waits
        assert_close(norm.contents, on_cpu(here), equal_nan=True)
        for name in SHAPES:
            assert_close(there[name].grad.contents, here[name].grad, equal_nan=True, msg=name)
    assert on_device.metrics() == pytest.approx(on_cpu.metrics(), rel=1e-5 + torch.finfo(dtype).eps)
    if text == MONITORED:
        assert [event["step"] for event in on_device.events()] == [3, 6]


@pytest.mark.parametrize("fused", [False, True])
def test_a_nan_never_reaches_the_weights_and_costs_one_wait_at_most(fused, is_like_cuda):
    param = lone(1.0)
    optimizer = torch.optim.AdamW([param], 0.5, fused=fused, foreach=False)
    clipcore_torch.spike_guard().attach(optimizer)
    optimizer.step()
    before, waits = param.contents.clone(), hardware.waits
    param.grad = OnDevice(torch.tensor([math.nan]))
    optimizer.step()
    assert hardware.waits - waits == (0 if fused and is_like_cuda else 1)
    assert torch.equal(param.contents, before)
    assert before < 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_bounding_an_update_gives_the_numbers_of_the_cpu_and_adds_no_wait(dtype, is_like_cuda):
    torch.manual_seed(0)
    weights = [torch.randn(shape).to(dtype) for shape in SHAPES.values()]
    here, there = ([with_grad(w, w, place) for w in weights] for place in (torch.clone, OnDevice))
    optimizers = [torch.optim.SGD(params, 0.5, fused=True) for params in (here, there)]
    for optimizer in optimizers:
        clipcore_torch.step_guard(0.1).attach(optimizer)
    for step, scale in enumerate([1, 0.01, math.nan, 1]):
        for mine, theirs in zip(here, there, strict=True):
            mine.grad = (scale * torch.randn(mine.shape)).to(dtype)
            theirs.grad = OnDevice(mine.grad.clone())
        waits = hardware.waits
        for optimizer in optimizers:
            optimizer.step()
        assert step == 0 or hardware.waits - waits == (0 if is_like_cuda else 1)
        rounding = 2 * torch.finfo(dtype).eps
        assert_close([p.contents for p in there], here, rtol=rounding, atol=rounding)


@pytest.mark.filterwarnings("ignore:the optimizer made NaN")
@pytest.mark.parametrize("can_pin", [True, False])
def test_a_guard_never_waits_in_a_healthy_run_and_rolls_back_as_on_the_cpu(
    is_like_cuda, can_pin, monkeypatch
):
    monkeypatch.setattr(hardware, "can_pin", can_pin)

    def guarded(place):
        model = nn.Module()
        model.weight = nn.Parameter(place(torch.ones(3)))
        model.register_buffer("seen", place(torch.zeros(2)))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5, fused=True)
        guard = clipcore_torch.Guard(optimizer, model)
        waiting, states = [], []
        for step in range(1, 61):
            if step == 45:
                optimizer.state[model.weight]["momentum_buffer"].mul_(math.nan)
            waits = hardware.waits
            model.seen += 1
            model.weight.grad = 2 * model.weight.detach()
            guard.observe_loss(model.weight.detach().square().sum())
            optimizer.step()
            waiting += [step] * (hardware.waits > waits)
            states.append([tensor.cpu().clone() for tensor in model.state_dict().values()])
        return waiting, guard.events()[-1], states

    waiting, event, states = guarded(OnDevice)
    _, on_cpu, states_on_cpu = guarded(torch.clone)
    assert (on_cpu["step"], on_cpu["to_step"]) == (45, 20)
    assert event == {**on_cpu, "step": 46}  # The host reads a step's stats during the next one.
    assert_close(states[:44], states_on_cpu[:44])
    assert_close(states[45:], states_on_cpu[44:-1])
    if is_like_cuda:  # Elsewhere the host reads each step's flag, to skip it.
        assert [step for step in waiting if 2 < step < 45] == ([] if can_pin else [20, 40])


@pytest.mark.filterwarnings("ignore:the guard sees no loss")
def test_a_guard_whose_host_learns_the_limit_clips_and_saves_as_on_the_cpu():
    norms = [50, 1, 1.2, 0, 0.9, math.nan, 30, 1e-4, 1.1, 2.5, 1, 400, 0.8, 1, 9]

    def guarded(place):
        model = nn.ParameterList([place(torch.ones(1))])
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, fused=True)
        guard = clipcore_torch.Guard(optimizer, model)
        seen = []
        for step, norm in enumerate(norms):
            model[0].grad = place(torch.tensor([float(norm)]))
            optimizer.step()
            seen.append([model[0].grad.item(), guard.metrics()["limit"]])
            if step == 8:
                guard.load_state_dict(guard.state_dict())
        history = guard.state_dict()["clipper"]["parts"]["rule"]["parts"]["0"]["history"]
        return torch.tensor(seen), history

    found, expected = guarded(OnDevice), guarded(torch.clone)
    assert expected[0][11, 0] < 20
    assert_close(found, expected, rtol=1e-4, atol=1e-6, equal_nan=True)


def test_steps_that_measure_the_fall_and_check_the_weights_do_not_wait(is_like_cuda):
    model = nn.ParameterList(OnDevice(torch.ones(9).to(t)) for t in (torch.float32, torch.bfloat16))
    model.append(OnDevice(torch.ones(3)))  # The optimizer lacks this one.
    optimizer = torch.optim.SGD(list(model)[:2], 1.0, fused=True)
    guard = clipcore_torch.Guard(optimizer, model)
    waiting, factors = [], []

    def train():
        for step in range(1, 56):
            waits = hardware.waits
            loss = sum(param.float().square().sum() for param in model) / 4
            guard.observe_loss(loss)
            optimizer.zero_grad(set_to_none=False)
            loss.backward()
            optimizer.step()
            waiting.extend([step] * (hardware.waits > waits))
            factors.append(guard.metrics()["rate_factor"] if step == 1 else None)

    with pytest.warns(UserWarning, match="move: 2. Since step 1 .* not in the optimizer"):
        train()
    # The first step predicts 18 / 4 of a loss of 21 / 4, and the limit aims at a tenth.
    assert factors[0] == pytest.approx(0.1 * 21 / 18, rel=0.05)
    if is_like_cuda:
        assert [step for step in waiting if step > 2] == []


def test_a_healthy_run_under_a_guard_takes_few_launches_and_no_wait(is_like_cuda):
    def cost(is_guarded, steps):
        """The count leaves out the first ten steps, in which the guard bounds every tensor."""
        model = nn.ParameterList(OnDevice(torch.randn(16, 8)) for _ in range(sampled(300, 3)))
        for param in model:
            param.grad = OnDevice(torch.randn(16, 8))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        guard = is_guarded and clipcore_torch.Guard(optimizer, model)
        loss = OnDevice(torch.ones(()))

        def train(steps):
            for _ in range(steps):
                guard and guard.observe_loss(loss)
                optimizer.step()

        train(10)
        waits = hardware.waits
        with Launches() as seen:
            train(steps)
        return seen.by_name.total() / steps, hardware.waits - waits

    if is_like_cuda:
        launches, waits = cost(True, 96)
        assert launches - cost(False, 1)[0] <= 120
        assert waits == 0


def test_a_monitors_record_is_that_of_the_cpu_across_a_load_and_a_move_off_the_host():
    def recorded(place):
        clip = clipcore_torch.monitor(clipcore.spike_guard(), keep=4, window=50)
        param = with_grad(torch.zeros(1), torch.ones(1), place)
        optimizer = torch.optim.SGD([param], 0)
        seen = []
        for step in range(1, 131):
            param.grad = place(torch.tensor([1 + step % 3 / 8 + 50 * (step % 25 == 0)]))
            if step == 110:
                clip.load_state_dict(clip.state_dict())
            if step == 120:
                clip.attach(optimizer, on_event=seen.append)
            clip(param) if step < 120 else optimizer.step()
        history = clip.state_dict()["history"]
        return [[event["step"] for event in each] for each in (clip.events(), seen)], history[
            "norms"
        ]

    assert recorded(OnDevice) == recorded(torch.clone)
    assert recorded(torch.clone)[0][1] == [125]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_adaptive_bound_widens_as_on_the_cpu(dtype, monkeypatch):
    monkeypatch.setattr(_kernels, "_MAX_PACKED_NUMEL", 10)  # One tensor is then too large.

    def slack(place):
        torch.manual_seed(0)
        weights = [(1 + torch.rand(shape)).to(dtype) for shape in SHAPES.values()]
        signs = [-1, 1, -1, -1, 1]
        params = [with_grad(w, s * w, place) for w, s in zip(weights, signs, strict=True)]
        optimizer = torch.optim.SGD(params, 1, foreach=False)
        clip = clipcore_torch.clip_update(0.05, adaptive=True)
        clip.attach(optimizer)
        for step in range(4):
            params[0].grad.mul_(-1 if step else 1)
            optimizer.step()
        return clip.state_dict()["history"]["slack"]

    assert slack(OnDevice) == pytest.approx(slack(torch.clone))
    assert slack(OnDevice) == pytest.approx([1] + [1.2**3] * 4)


def test_an_origin_that_comes_a_step_late_is_the_one_that_the_cpu_finds(monkeypatch):
    monkeypatch.setattr(_origin, "_readable_parts", list)  # The device's tensors are a subclass.

    def origins(place):
        model = nn.Linear(2, 1, bias=False)
        model.weight = nn.Parameter(place(torch.ones(1, 2)))
        optimizer = torch.optim.SGD(model.parameters(), 0.001, fused=True)
        guard = clipcore_torch.Guard(optimizer, model)
        for value in (1.0, math.nan, 1.0):
            batch = place(torch.tensor([[1.0, 1.0], [1.0, value]]))
            guard.observe_loss(model(batch).sum())
            model.weight.grad = batch.sum(0, keepdim=True)
            optimizer.step()
        return [(event["step"], event["origin"]) for event in guard.events()]

    origin = {"where": "input", "module": None, "rank": 0, "micro_batch": 0, "rows": [1]}
    assert origins(OnDevice) == origins(torch.clone) == [(2, origin)]


def test_a_run_that_a_fused_kernel_skips_for_good_is_stopped():
    param = lone(math.nan)
    optimizer = torch.optim.AdamW([param], fused=True)
    clipcore_torch.spike_guard().attach(optimizer)
    for _ in range(99):
        optimizer.step()
    with pytest.raises(FloatingPointError, match="100 steps in a row"):
        optimizer.step()


def test_float16_gradients_survive_a_loss_scale_beyond_float16():
    param, clip = lone(32768.0, torch.float16), clipcore_torch.clip_norm(0.25)
    optimizer = torch.optim.SGD([param], 1, fused=True)
    clip.attach(optimizer)
    # A GradScaler sets these two attributes.
    optimizer.grad_scale, optimizer.found_inf = (OnDevice(torch.tensor(v)) for v in (65536.0, 0.0))
    optimizer.step()
    assert (clip.metrics()["norm"], param.contents.item()) == (0.5, -0.25)


def test_loading_resetting_and_setting_the_rule_keep_the_states_addresses():
    clip = clipcore_torch.chain(clipcore.autoclip(scope="tensor"), clipcore.zclip())
    clip([lone(1.0)])

    def addresses():
        return [array.contents.data_ptr() for array in clip._runtime._state.arrays()]

    before, saved = addresses(), clip.state_dict()
    clip.reset()
    assert (addresses(), clip.metrics()["steps"]) == (before, 0)
    clip.load_state_dict(saved)
    clip.rule = clipcore.chain(clipcore.autoclip(50, scope="tensor"), clipcore.zclip())
    assert (addresses(), clip.state_dict()) == (before, saved)


def test_pinned_norms_are_noticed_with_one_wait_in_a_hundred_steps():
    torch.manual_seed(0)
    clip = clipcore_torch.clip_norm(9)
    params = [with_grad(g, nn.functional.normalize(g, dim=0)) for g in torch.randn(100, 9)]
    clip(params[:1])
    waits = hardware.waits
    for param in params[1:-1]:
        clip([param])
    with pytest.warns(UserWarning, match="pinned at 1,"):
        clip(params[-1:])
    assert hardware.waits - waits == 1


def test_offloaded_shards_are_reduced_on_the_device_that_the_group_serves():
    """There is no NCCL here, so the group is a stand-in that serves the device alone."""

    def all_reduce(tensor, operation, group):
        assert isinstance(tensor, OnDevice)
        tensor.mul_(2)

    config = mock.patch.object(dist, "get_backend_config", return_value=f"{DEVICE.type}:nccl")
    with config, mock.patch.object(dist, "all_reduce", all_reduce):
        assert _compute.all_reduce(torch.tensor([1.5]).numpy(), None, "sum").tolist() == [3]


def test_setting_the_rule_keeps_the_norms_that_are_yet_to_be_read():
    clip = clipcore_torch.clip_norm(1)
    clip([lone(math.nan)])
    clip.rule = clipcore.clip_norm(2)
    with pytest.warns(UserWarning, match="a gradient holds"):
        clip._runtime.take_peak()


@pytest.mark.sweep
def test_checking_for_a_stalled_run_adds_no_wait():
    param, layer = lone(0.5), torch.nn.BatchNorm1d(1)
    layer.running_var = OnDevice(torch.tensor([math.nan]))
    optimizer = torch.optim.AdamW([param])
    clipcore_torch.step_guard(nonfinite="zero").attach(optimizer, layer)
    optimizer.step()  # The first puts the state on the device.
    waits = hardware.waits
    for _ in range(98):
        optimizer.step()
    assert hardware.waits == waits
    with pytest.warns(UserWarning, match="running_var"):
        optimizer.step()
