"""Gradients with the shapes of real architectures, and clocks for them."""

import sys
import tracemalloc

import torch
from torch import nn

from speed.harness import wall_clock

DEVICE = torch.device(sys.argv[2])


def transformer(width, layers, vocabulary, context):
    block = [(3 * width, width), (3 * width,), (width, width), (4 * width, width), (4 * width,)]
    block += [(width, 4 * width), *[(width,)] * 6]
    return [(vocabulary, width), (context, width), *block * layers, (width,), (width,)]


def llama(width, layers, hidden, vocabulary):
    block = [*[(width, width)] * 4, (hidden, width), (hidden, width), (width, hidden)]
    return [(vocabulary, width), *[*block, (width,), (width,)] * layers, (width,)]


def resnet50():
    shapes, inputs = [(64, 3, 7, 7), (64,), (64,)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            kernels = [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            kernels += [(4 * width, inputs, 1, 1)] * (block == 0)
            shapes += [shape for kernel in kernels for shape in (kernel, kernel[:1], kernel[:1])]
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


POLICY = [shape for n in (4, 1) for shape in [(64, 8), (64,), (64, 64), (64,), (n, 64), (n,)]]
LLAMA, LORA = llama(768, 11, 2048, 32000), [(16, 896)] * 448
GPT2, SMALL = transformer(768, 12, 50257, 1024), transformer(64, 2, 1200, 64)


class Model:
    def __init__(self, shapes, dtype=torch.float32, layout=torch.contiguous_format):
        def random(shape):
            own = layout if len(shape) == 4 else torch.contiguous_format
            return torch.randn(shape, device=DEVICE).to(dtype, memory_format=own)

        self.params = [nn.Parameter(random(shape)) for shape in shapes]
        self.original = [random(shape) for shape in shapes]
        for param, grad in zip(self.params, self.original, strict=True):
            param.grad = grad.clone()
        self.grads = [param.grad for param in self.params]
        self.module = nn.ParameterList(self.params)
        self.norm = exact_norm(self.grads)

    def shrink(self, factor):
        torch._foreach_mul_(self.original, factor)
        self.restore()
        self.norm = exact_norm(self.grads)

    def restore(self):
        torch._foreach_copy_(self.grads, self.original)


def exact_norm(grads):
    return sum(grad.double().square().sum().item() for grad in grads) ** 0.5


def until_idle(function):
    """Time a call from an idle card until all of its streams are idle again."""
    torch.cuda.synchronize(DEVICE)
    return wall_clock(lambda: (function(), torch.cuda.synchronize(DEVICE)))


CLOCK = until_idle if DEVICE.type == "cuda" else wall_clock


def peak_bytes(function):
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - held
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()  # For NumPy's and Python's share.
        function()
        outside = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return outside + torch.tensor([0, *changes]).cumsum(0).max().item()
