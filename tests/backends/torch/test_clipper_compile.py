import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import clipcore
import clipcore_torch


def train(rule, compiled):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    clip = clipcore_torch.Clipper(rule)

    def clip_step():
        return clip(model), clip.metrics()["clipped_steps"]

    step, log = compiled(clip_step), []
    for index in range(12):
        optimizer.zero_grad()
        (model(torch.randn(6, 4)).square().mean() * (100 if index % 4 == 3 else 1)).backward()
        log.append([float(value) for value in (clip_step if index == 5 else step)()])
        optimizer.step()
        if index == 8:
            clip.load_state_dict(clip.state_dict())
    return log, list(model.parameters())


@pytest.mark.parametrize(
    "rule",
    [
        clipcore.autoclip(30, window=5),
        pytest.param(
            clipcore.partition(
                {"0.bias": clipcore.adagc(warmup_steps=2)},
                clipcore.zclip(
                    warmup_steps=2, scope="tensor", exclude="2.bias", warmup_clip=clipcore.agc()
                ),
            ),
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["autoclip", "partition"],
)
def test_inductor_compiles_once_and_agrees_with_eager(rule):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    log, weights = train(rule, lambda f: torch.compile(f, fullgraph=True, backend=counter))
    assert counter.frame_count == 1
    assert log[-1][1] >= 3
    assert_close((log, weights), train(rule, lambda f: f), rtol=1e-4, atol=1e-6)


def test_the_clipper_itself_and_the_drop_ins_compile():
    for function, arguments, expected in [
        (clipcore_torch.autoclip(max_norm=1), (), [0.6, 0.8]),
        (clipcore_torch.clip_grad_norm_, (1.0,), [0.6, 0.8]),
        (clipcore_torch.clip_grad_value_, (3.5,), [3, 3.5]),
    ]:
        param = nn.Parameter(torch.zeros(2))
        param.grad = torch.tensor([3.0, 4.0])
        torch.compile(function, fullgraph=True, backend="aot_eager")([param], *arguments)
        assert_close(param.grad, torch.tensor(expected))
