"""Chooses where on_card.py and fused.py run: a CUDA card, or with TRITON_INTERPRET=1 the CPU.

The CPU then runs the code for accelerators, and a model stands in for the profiler. The default
run collects neither file: use `python dev.py -s gpu` or `-s fused`.
"""

import contextlib
import os
from unittest import mock

import numpy as np
import pytest
import torch
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch.utils._python_dispatch import _disable_current_modes

import clipcore
from clipcore_torch._compute import accelerator_ops
from clipcore_torch._compute._fused import _triton
from clipcore_torch._compute._fused._statistics import FusedStatistics
from clipcore_torch._runtime import _host_queue
from device.launches import Launches

IS_CARD = os.environ.get("TRITON_INTERPRET") != "1"
if IS_CARD and not torch.cuda.is_available():
    pytest.exit(
        f"PyTorch {torch.__version__} finds no CUDA card, and these tests need one. Without one, "
        "`python dev.py -s fused` runs them in Triton's interpreter",
        returncode=1,
    )
DEVICE = torch.device("cuda" if IS_CARD else "cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
only_on_a_card = pytest.mark.skipif(not IS_CARD, reason="only on a card")


@contextlib.contextmanager
def accelerator_code_paths():
    """Without a card, make the CPU run the code that is written for accelerators."""
    with contextlib.ExitStack() as stack:
        if not IS_CARD:
            stack.enter_context(np.errstate(all="ignore"))
            for name, value in {
                "_CPU_OPS": accelerator_ops(DEVICE),
                "_kernels.DEVICES_THAT_SHARE_KERNELS": {"cpu"},
                "_fused.DEVICES_WITH_TRITON": {"cpu"},
                "_fused._statistics.WARMUP_STEPS": 1,
            }.items():
                stack.enter_context(mock.patch(f"clipcore_torch._compute.{name}", value))
        yield


@pytest.fixture(autouse=True)
def target_device():
    torch.manual_seed(0)
    with accelerator_code_paths():
        yield


def build(text):
    return eval(text, vars(clipcore).copy())


def measure_launches(function):
    """Count the kernels, copies and fills of a call, and fail if the host waits for the device."""
    return _profile_launches(function) if IS_CARD else model_launches(function)


def _profile_launches(function):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    count = sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())
    assert count > 0, "the profiler sees no kernels: is CUPTI missing?"
    return count


def count_inductor_kernels(compiled):
    """Count the kernels that Inductor plans for a call, with its scheduler for Triton."""

    class Planned(BaseException):
        pass

    def stop(nodes):
        raise Planned(sum(not isinstance(node, NopKernelSchedulerNode) for node in nodes))

    torch.compiler.reset()
    settings = {"cpu_backend": "triton", "_post_fusion_custom_pass": stop, "fx_graph_cache": False}
    with torch._inductor.config.patch(settings), pytest.raises(Planned) as planned:
        compiled()
    torch.compiler.reset()
    return planned.value.args[0]


def model_launches(function):
    """Count a call's launches with the model in launches.py, and fail if the host waits."""
    launches, launch, run = Launches(), _triton.launch, FusedStatistics.run

    def counted(*args, **options):
        launches.by_name["triton"] += 1
        with _disable_current_modes():  # The interpreter has operations of its own.
            launch(*args, **options)

    def compiled(statistics, *args):
        with _disable_current_modes():
            launches.by_name["inductor"] += count_inductor_kernels(lambda: run(statistics, *args))
            return run(statistics, *args)

    with (
        mock.patch.object(FusedStatistics, "run", compiled),
        mock.patch.object(_triton, "launch", counted),
        # On a CPU, this would read the step's results at once.
        mock.patch.object(_host_queue.HostQueue, "read"),
        mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError("the host waits")),
        launches,
    ):
        function()
    assert not launches.by_name["_local_scalar_dense.default"], "the host waits"
    return launches.by_name.total()


def to_numpy(tensor):
    return None if tensor is None else tensor.detach().cpu().double().numpy()


class Comparison:
    """Steps a clipper on the device, beside the NumPy adapter in float64."""

    def __init__(self, clip, shapes, dtypes):
        self.clip, self.reference = clip, clipcore.Clipper(clip.rule)
        self.params = {}
        for position, (name, shape) in enumerate(shapes.items()):
            weight = torch.randn(shape).to(DEVICE, dtypes[position % len(dtypes)])
            self.params[name] = torch.nn.Parameter(weight)

    def draw(self, level=1.0, missing=()):
        for name, param in self.params.items():
            grad = (level * torch.randn(param.shape)).to(param)
            param.grad = None if name in missing else grad

    def step(self, level=1.0, missing=(), units=1):
        self.draw(level, missing)
        self.check(units)

    def check(self, units=1):
        """Clip the gradients, and compare them with NumPy's to so many units in the last place."""
        grads = {name: to_numpy(param.grad) for name, param in self.params.items()}
        expected = self.reference(grads, {n: to_numpy(p) for n, p in self.params.items()})
        norm, metrics = self.clip(self.params), self.reference.metrics()
        assert norm.item() == pytest.approx(metrics["norm"], rel=1e-5, nan_ok=True)
        for name, param in self.params.items():
            if param.grad is not None:
                info = torch.finfo(param.dtype)
                tolerance = {"rtol": 1e-4 + units * info.eps, "atol": info.tiny}
                np.testing.assert_allclose(to_numpy(param.grad), expected[name], **tolerance)
        assert self.clip.metrics() == pytest.approx(metrics, rel=1e-4, nan_ok=True)
