"""Tests `fused=True`, on a card or in Triton's interpreter. See target.py.

Falling back to plain operations gives a warning, which fails any test that does not expect it.
"""

import copy
import math
import pickle
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import clipcore
import clipcore_torch
from clipcore_torch._compute import _fused
from clipcore_torch._compute._fused import _statistics, _triton
from clipcore_torch._compute._fused._triton import CHUNK_SIZE, TritonKernels
from device.launches import parameters
from device.target import (
    DEVICE,
    DTYPES,
    IS_CARD,
    Comparison,
    build,
    measure_launches,
    only_on_a_card,
    target_device,  # noqa: F401
    to_numpy,
)
from launch import run_python, torch_ranks

SHAPES = {"0.weight": (30, 300), "0.bias": (30,), "1.weight": (2, 5), "empty": (0, 3), "scalar": ()}
FEW = {"a": (3, 4), "b": (5,)}
RULES = [
    "clip_norm(0.5, norm_type=1, scope='tensor')",
    "spike_guard(nonfinite='zero')",
    "spike_guard(near_zero_steps=True, scope='tensor', max_norm=50)",
    "autoclip(30, window=4, norm_type='inf', scope='shared')",
    "autoclip(50, window=3, scope='tensor', interpolation='nearest', include_current=False)",
    "autoclip(window=1)",
    "zclip(warmup_steps=2, norm_type=3, scope='tensor', exclude='0.bias')",
    "zclip(warmup_steps=2, estimator='drytorch', eps=0, max_norm=None, warmup_clip=7)",
    "ema_clip(warmup_steps=2, scope='tensor', warmup_clip=clip_norm(1, norm_type=1))",
    "no_op()",
    "monitor(spike_guard(exclude='scalar'), keep=2, window=5)",
    "chain(clip_norm(300), partition({'0': adagc(warmup_steps=2), '1': normalize()}, "
    "autoclip(30, window=5, scope='tensor')), spike_guard())",
]
pytestmark = pytest.mark.filterwarnings(
    "error:fused=True", "ignore:a gradient holds", "ignore:All-NaN slice"
)


def fused(rule):
    return clipcore_torch.Clipper(build(rule) if isinstance(rule, str) else rule, fused=True)


def falls_back(reason):
    return pytest.warns(UserWarning, match=f"fused=True is not used, because .*{reason}")


def without_plain_steps():
    return mock.patch("clipcore_torch._runtime.clip_step", side_effect=AssertionError)


def assert_alike(actual, expected):
    """Compare nested dicts and lists, with a tolerance for floats."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = list(actual.values()), [expected[key] for key in actual]
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-9, nan_ok=True)
    else:
        assert actual == expected


@pytest.mark.parametrize("text", RULES)
def test_a_fused_step_matches_numpy_and_leaves_the_state_of_a_plain_step(text):
    run, plain = Comparison(fused(text), SHAPES, DTYPES), clipcore_torch.Clipper(build(text))
    steps = [(1, ()), (1.2, ["1.weight"]), (math.nan, ()), (0, ()), (0.8, ()), (math.inf, ())]
    for level, missing in [*steps, (300, ["0.weight"]), (1, list(SHAPES)), (20, ())]:
        run.draw(level, missing)
        copies = {name: param.detach().requires_grad_() for name, param in run.params.items()}
        for name, param in run.params.items():
            copies[name].grad = None if param.grad is None else param.grad.clone()
        plain(copies)
        run.check()
    assert_alike(run.clip.state_dict(), plain.state_dict())
    if text.startswith("monitor"):
        assert_alike(run.clip.events(), run.reference.events())


@pytest.mark.parametrize("p", [1, 2, 3, 0.5, math.inf])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_norms_match_float64_over_the_whole_range(dtype, p):
    info = torch.finfo(dtype)
    sizes = [1, CHUNK_SIZE - 1, CHUNK_SIZE, 2 * CHUNK_SIZE + 1]
    grads = [torch.randn(size) for size in sizes] + [
        torch.full((CHUNK_SIZE + 5,), 0.7),
        torch.zeros(3),
    ]
    # No value is subnormal, since the interpreter widens those wrongly from bfloat16.
    grads += [(1 + torch.rand(9)) * level for level in (info.max / 2, info.max**0.5, info.tiny)]
    grads = [grad.to(DEVICE, dtype) for grad in grads]
    grads.append(grads[3][1:])
    kernels = TritonKernels(grads[0].device)
    kernels.set_gradients(grads)
    expected = [np.linalg.norm(to_numpy(grad), p) for grad in grads]
    assert_allclose(to_numpy(kernels.norms(float(p))), expected, rtol=1e-6 if p in (1, 2) else 1e-5)

    grads[3][CHUNK_SIZE + 7], grads[1][-1] = math.nan, -math.inf
    actual = to_numpy(kernels.norms(float(p)))
    assert (actual[1], math.isnan(actual[3])) == (math.inf, True)


def test_a_gradient_may_have_more_chunks_than_one_block_joins(monkeypatch):
    monkeypatch.setattr(_triton, "CHUNK_SIZE", 256)
    grad = torch.randn(256 * 513 + 1, device=DEVICE)
    kernels = TritonKernels(grad.device)
    kernels.set_gradients([grad])
    assert kernels.norms(2.0).item() == pytest.approx(np.linalg.norm(to_numpy(grad)), rel=1e-6)


def test_gradients_may_move_in_memory_and_their_neighbours_stay_unchanged():
    run = Comparison(fused("clip_norm(1)"), {"a": (4, 3, 2, 2), "b": (6, 2)}, [torch.float32])
    a, b = run.params.values()
    run.step()
    old, before = a.grad, a.grad.clone()
    bucket = torch.randn(1 + 48 + 12 + 1, device=DEVICE)
    ends = bucket[[0, -1]]
    a.grad = bucket[1:49].view(4, 2, 2, 3).permute(0, 3, 1, 2)  # This layout is channels-last.
    b.grad = bucket[49:61].view(2, 6).T
    run.check()
    assert torch.equal(old, before)
    assert torch.equal(bucket[[0, -1]], ends)
    assert a.grad._version > 0


def test_the_tensors_may_change_in_number_and_size():
    clip = fused("spike_guard()")
    for sizes in ([4], [1, 3], [2, 2], [CHUNK_SIZE + 1]):
        params = parameters([(size,) for size in sizes], [torch.float32], DEVICE)
        for param in params:
            param.grad.fill_(1)
        assert clip(params).item() == pytest.approx(math.sqrt(sum(sizes)))
    assert params[0].grad.norm().item() == pytest.approx(2, rel=1e-5)


@pytest.mark.parametrize(
    ("text", "max_launches"),
    [
        ("spike_guard()", 14),
        ("autoclip()", 25),
        ("zclip()", 14),
        ("ema_clip(scope='shared')", 14),
        ("spike_guard(scope='tensor')", 14),
        ("autoclip(scope='tensor')", 22),
        ("monitor(spike_guard())", 20),
    ],
)
def test_a_step_takes_few_launches_and_no_wait_even_if_the_gradients_move(text, max_launches):
    shapes = [(64, 32), (64,)] * 150
    clip, params = fused(text), parameters(shapes, DTYPES[:2], DEVICE)
    clip(params)
    old_grads = [param.grad for param in params]
    for param, grad in zip(params, old_grads, strict=True):
        param.grad = grad * 100
    assert measure_launches(lambda: clip(params)) <= max_launches


@pytest.mark.skipif(IS_CARD, reason="only the interpreter shows each load and store")
def test_an_unclipped_step_reads_each_element_once_and_writes_none():
    from triton.runtime import interpreter

    run = Comparison(fused("spike_guard(scope='tensor')"), SHAPES, [torch.float32])
    run.step()
    size, moved = sum(param.numel() for param in run.params.values()), {}

    def counting(name, mask_at):
        original = getattr(interpreter.InterpreterBuilder, name)

        def method(self, pointers, *args):
            addresses = pointers.data[args[mask_at].data.astype(bool)]
            for param in run.params.values():
                start = param.grad.data_ptr()
                is_inside = (addresses >= start) & (addresses < start + param.grad.nbytes)
                moved[name] = moved.get(name, 0) + is_inside.sum()
            return original(self, pointers, *args)

        return mock.patch.object(interpreter.InterpreterBuilder, name, method)

    with counting("create_masked_load", 0), counting("create_masked_store", 1):
        run.step(0.01)
        assert list(moved.values()) == [size, 0]
        run.params["0.bias"].grad.fill_(100)
        run.check()
        assert list(moved.values()) == [2 * size + 30, 30]


def test_loading_and_resetting_compile_nothing_and_a_copy_is_fused_too():
    run = Comparison(fused("zclip(warmup_steps=2, scope='tensor', max_norm=9)"), FEW, DTYPES)
    run.step()
    run.step()
    saved = run.clip.state_dict()
    for change in [lambda clip: clip.reset(), lambda clip: clip.load_state_dict(saved)]:
        change(run.clip)
        change(run.reference)
        with torch.compiler.set_stance("fail_on_recompile"), without_plain_steps():
            run.step(5)
    for copied in (copy.deepcopy, lambda clip: pickle.loads(pickle.dumps(clip))):
        run.clip = copied(run.clip)
        with without_plain_steps():
            run.step(5)


def test_a_rule_that_keeps_changing_is_compiled_only_so_often(monkeypatch):
    monkeypatch.setattr(_fused, "MAX_COMPILATIONS", 2)
    run = Comparison(fused("clip_norm(3)"), FEW, [torch.float32])
    run.step()
    run.clip.rule = run.reference.rule = clipcore.clip_norm(2)
    run.step()
    run.clip.rule = run.reference.rule = clipcore.clip_norm(1)
    with falls_back("keeps changing"):
        run.step()


def test_the_recompile_limit_does_not_apply_across_clippers():
    for limit in (1, 2):
        with torch._dynamo.config.patch(recompile_limit=1), without_plain_steps():
            Comparison(fused(clipcore.clip_norm(limit)), FEW, [torch.float32]).step()


@pytest.mark.parametrize("in_kernel", [False, True])
def test_an_attached_clipper_skips_nonfinite_steps_and_spikes_of_the_norm_or_loss(in_kernel):
    spikes = clipcore.skip_spikes(window=4, warmup_steps=3, on="both", learn_from="boundary")
    clip = fused(clipcore.monitor(clipcore.chain(spikes, clipcore.clip_norm(1)), window=9, keep=4))
    weight = torch.zeros(1, device=DEVICE, requires_grad=True)
    optimizer, events = torch.optim.SGD([weight], 1, fused=in_kernel), []
    clip.attach(optimizer, on_event=events.append)
    steps = [(2, 1), (3, 2), (2.5, 1), (math.nan, 1), (900, 1), (2, 900), (0.5, 1)]
    for norm, loss in steps:
        weight.grad = torch.full_like(weight, norm)
        clip.observe_loss(torch.tensor(float(loss), device=DEVICE))
        optimizer.step()
    assert weight.item() == pytest.approx(-3.5)
    assert [(e["step"], e["action"]) for e in events] == [(n, "skipped") for n in (4, 5, 6)]


def test_step_guard_bounds_the_update_after_a_fused_clip():
    weights = [torch.ones(4, device=DEVICE, requires_grad=True) for _ in "12"]
    for weight, is_fused in zip(weights, (False, True), strict=True):
        optimizer = torch.optim.SGD([weight], 0.1)
        clipcore_torch.Clipper(clipcore.step_guard(0.05), fused=is_fused).attach(optimizer)
        for size in (0.1, 1.0, 100.0):
            weight.grad = torch.full_like(weight, size)
            optimizer.step()
    torch.testing.assert_close(*weights)
    assert 0.99 * 0.95**2 - 1e-6 < weights[1][0] < 0.99


def test_a_guards_adaptive_bound_is_the_same_fused_and_plain():
    def trained(fused):
        model = torch.nn.ParameterList([torch.ones(5, device=DEVICE), torch.ones(3, device=DEVICE)])
        optimizer = torch.optim.SGD(model.parameters(), 1)
        clip = clipcore_torch.Clipper(build("step_guard(adaptive=True)"), fused=fused)
        guard = clipcore_torch.Guard(optimizer, model, clip)
        for _ in range(4):
            model[0].grad, model[1].grad = -torch.ones_like(model[0]), 1e-4 * model[1].detach()
            guard.observe_loss(1.0)
            optimizer.step()
        return [param[0].item() for param in model]

    # The bound on each update is 1.2 times the last, less the little that "auto" takes off.
    assert trained(True) == pytest.approx(trained(False), rel=1e-6)
    assert trained(True)[0] == pytest.approx(1.02 * 1.024 * 1.0288 * 1.03456, rel=5e-3)


def test_norms_that_the_host_reads_later_are_not_overwritten():
    clip, (param,) = fused("no_op()"), parameters([(1,)], [torch.float32], DEVICE)
    with mock.patch("clipcore_torch._runtime._host_queue.HostQueue.read"):
        for norm in (1, 7, 2):
            param.grad.fill_(norm)
            clip(param)
    assert clip._runtime.take_peak() == (7, 2)


def test_two_ranks_clip_their_shards_even_if_one_falls_back(tmp_path):
    codes, printed = run_python(["-m", "device.fused_ranks"], torch_ranks(2), tmp_path)
    assert codes == [0, 0], printed


# Falling back


@dataclass(frozen=True)
class Branches(clipcore.Criterion):
    """Eager code can follow a branch on a value, but a compiled graph cannot."""

    def init(self, xp, groups):
        return {}

    def step(self, xp, state, x):
        limit = xp.ones_like(x) if x[0] > 0 else xp.zeros_like(x)
        return limit, limit, {}


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (clipcore.agc(unit_axis=0), "needs the gradients' elements"),
        (clipcore.chain(clipcore.clip_norm(2), clipcore.clip_value(0.125)), "elements"),
        (clipcore.clip_norm(Branches()), "raised Unsupported"),
    ],
    ids=str,
)
def test_a_rule_that_cannot_be_fused_warns_once(rule, reason):
    run = Comparison(fused(rule), FEW, [torch.float32])
    with falls_back(reason):
        run.step()
    run.step()


@pytest.mark.parametrize(
    ("grad", "reason"),
    [
        (lambda ones: ones.double(), "in torch.float64"),
        (lambda ones: ones.to_sparse(), "sparse"),
        (lambda ones: ones.repeat(2)[::2], "gaps"),
    ],
)
def test_a_gradient_that_cannot_be_fused_affects_only_that_step(grad, reason):
    clip, ones = fused("clip_norm(1)"), torch.ones(4, device=DEVICE)
    unfit = grad(ones.clone())
    param = torch.zeros(4, dtype=unfit.dtype, device=DEVICE, requires_grad=True)
    param.grad = unfit
    with falls_back(reason):
        clip(param)
    assert param.grad.to_dense().tolist() == [0.5] * 4
    param = torch.zeros_like(ones, requires_grad=True)
    param.grad = ones
    with without_plain_steps():
        clip(param)
    assert ones.tolist() == [0.5] * 4


@pytest.mark.parametrize("broken", ["measure_chunks", "scale_chunks", "formula", "compiler"])
def test_a_broken_kernel_is_found_before_it_touches_a_gradient(broken, monkeypatch):
    launch, compiled = _triton.launch, _statistics.FusedStatistics.run

    def faulty(kernel, programs, *args, **options):
        if broken == "compiler":
            raise RuntimeError("no ptxas")
        if kernel is getattr(_triton, broken, None):
            options["CHUNK"] //= 2
        launch(kernel, programs, *args, **options)

    def miscompiled(self, state, norms, loss):
        return compiled(self, state, [each * 1.001 for each in norms], loss)

    monkeypatch.setattr(_triton, "launch", faulty)
    if broken == "formula":
        monkeypatch.setattr(_statistics.FusedStatistics, "run", miscompiled)
    run = Comparison(fused("spike_guard()"), SHAPES, [torch.float32])
    with falls_back("no ptxas" if broken == "compiler" else "disagree with plain operations"):
        run.step()
    run.step(100)


def test_the_check_passes_beyond_a_warm_up_and_draws_no_random_number():
    run = Comparison(fused("zclip(max_norm=None)"), FEW, [torch.float32])
    run.draw()
    before = torch.get_rng_state()
    with mock.patch.object(_statistics, "WARMUP_STEPS", clipcore.ZStat().warmup_steps + 1):
        run.check()
    assert torch.equal(torch.get_rng_state(), before)


@only_on_a_card
def test_a_captured_graph_holds_plain_operations():
    clip, (param,) = fused("clip_norm(1)"), parameters([(1,)], [torch.float32], DEVICE)
    clip(param)
    graph = torch.cuda.CUDAGraph()
    with falls_back("CUDA graph"), torch.cuda.graph(graph):
        clip(param)
    param.grad.fill_(4)
    graph.replay()
    assert param.grad.item() == 1


def test_under_torch_compile_the_plain_formulas_are_traced():
    clip, (param,) = fused("clip_norm(1)"), parameters([(1,)], [torch.float32], DEVICE)
    param.grad.fill_(4)
    with mock.patch.object(_triton, "launch", side_effect=AssertionError):
        torch.compile(lambda: clip([param]), fullgraph=True, backend="aot_eager")()
    assert param.grad.item() == 1
