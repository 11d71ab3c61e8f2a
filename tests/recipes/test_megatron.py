"""megatron-core's own optimizer and scheduler, in one CPU process. This is no Megatron job."""

import io

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer import ChainedOptimizer, FP32Optimizer, OptimizerConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from recipes import page, scripted

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds NaN")


class CpuForCuda(torch.overrides.TorchFunctionMode):
    """megatron-core names the device, and asserts that gradients are on it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {k: "cpu" if k == "device" else v for k, v in (kwargs or {}).items()}
        if function is torch.Tensor.type and len(args) == 1:
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **kwargs)


@pytest.fixture(autouse=True)
def _one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    with CpuForCuda():
        yield
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def build(parts, clip_grad=0.0):
    params = [torch.nn.Parameter(torch.zeros(3)) for _ in range(parts)]
    config = OptimizerConfig(clip_grad=clip_grad)
    chained = [FP32Optimizer(torch.optim.SGD([param], lr=1), config, None) for param in params]
    optimizer = ChainedOptimizer(chained) if parts > 1 else chained[0]
    scheduler = OptimizerParamScheduler(optimizer, 1, 1, 1, 0, 10, "constant", 0, 0, 10, "constant")
    page.run("Megatron").guard(optimizer, scheduler, scripted.RULE)
    return params, optimizer, scheduler


def step(params, optimizer, norm):
    before = scripted.flat(params)
    for param in params:
        param.grad = param.main_grad = torch.randn(3)
    scripted.rescale(params, norm)
    success, _, _ = optimizer.step()
    distance = (scripted.flat(params) - before).norm().item()
    assert success == (distance > 0)
    return distance


@pytest.mark.parametrize("parts", [1, 2])
def test_the_recipe_clips_skips_and_resumes_with_its_history(parts):
    params, optimizer, scheduler = build(parts)
    applied = [step(params, optimizer, norm) for norm in scripted.NORMS[: scripted.SAVED_AFTER]]
    scheduler.step(3)
    torch.save(scheduler.state_dict(), file := io.BytesIO())

    params, optimizer, scheduler = build(parts)
    scheduler.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    applied += [step(params, optimizer, norm) for norm in scripted.NORMS[scripted.SAVED_AFTER :]]
    scripted.assert_applied(applied, scripted.APPLIED)
    assert scheduler.num_steps == 3


def test_the_recipe_joins_a_run_whose_checkpoint_has_no_history():
    params, optimizer, scheduler = build(2)
    scheduler.load_state_dict(OptimizerParamScheduler.state_dict(scheduler))
    assert step(params, optimizer, 20) == pytest.approx(20)


def test_megatrons_own_clipping_is_refused():
    with pytest.raises(ValueError, match="--clip-grad 0"):
        build(2, clip_grad=1.0)
