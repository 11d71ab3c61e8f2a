"""Tests the results, launches and waits of plain operations on a card. See target.py."""

import math

import pytest
import torch

import clipcore_torch
from device.launches import parameters
from device.target import (
    DEVICE,
    DTYPES,
    Comparison,
    build,
    measure_launches,
    model_launches,
    only_on_a_card,
    target_device,  # noqa: F401
)

SHAPES = {"0.weight": (70, 300), "0.bias": (70,), "1.weight": (2, 5), "scalar": ()}
MODEL = [(64, 32), (64,)] * 150
pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def drop_in(params):
    return clipcore_torch.clip_grad_norm_(params, 1.0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "text",
    [
        "spike_guard(nonfinite='zero')",
        "autoclip(30, norm_type='inf', scope='shared')",
        "zclip(warmup_steps=2, norm_type=3, scope='tensor', exclude='0.bias')",
        "monitor(clip_norm(0.5, norm_type=1))",
        "agc(0.1, unit_axis=0)",
        "clip_value(0.125)",
        "chain(partition({'0': adagc(warmup_steps=2)}, normalize()), spike_guard())",
    ],
)
def test_plain_operations_match_numpy(text, dtype):
    run = Comparison(clipcore_torch.Clipper(build(text)), SHAPES, [dtype])
    for level in [1, 1, math.nan, 0, 1, 300]:
        # A bfloat16 factor is rounded down by up to a unit, and then the product is rounded.
        run.step(level, units=1.5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("text", "max_launches"),
    [("spike_guard()", 90), ("autoclip()", 90), ("zclip()", 90), ("agc()", 1000), ("drop-in", 24)],
)
def test_300_tensors_take_few_launches_and_no_wait(text, max_launches, dtype):
    clip = drop_in if text == "drop-in" else clipcore_torch.Clipper(build(text))
    params = parameters(MODEL, [dtype], DEVICE)
    clip(params)
    assert measure_launches(lambda: clip(params)) <= max_launches


@only_on_a_card
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_model_counts_no_fewer_launches_than_the_profiler(dtype):
    clip, params = clipcore_torch.spike_guard(), parameters(MODEL, [dtype], DEVICE)
    clip(params)
    assert measure_launches(lambda: clip(params)) <= model_launches(lambda: clip(params))


@only_on_a_card
def test_a_captured_graph_keeps_updating_the_limit():
    clip, (param,) = clipcore_torch.autoclip(50), parameters([(1,)], [torch.float32], DEVICE)
    param.grad.fill_(1)
    clip(param)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        clip(param)
    for norm, median in [(3, 2), (100, 3)]:
        param.grad.fill_(norm)
        graph.replay()
        assert param.grad.item() == pytest.approx(median)
