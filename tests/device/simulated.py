"""A device that holds real numbers on the CPU, and follows the rules of an accelerator.

Importing this registers it with PyTorch for good, so its tests have a process of their own.
"""

import contextlib
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated", 0)
COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


@dataclass
class Hardware:
    """The features of the simulated device, which tests may change."""

    has_float64: bool = True
    honours_found_inf: bool = True
    can_pin: bool = True
    waits: int = 0
    """How often the host has waited, to read a value or to copy one to the device."""


hardware = Hardware()


class Stream:
    """The main stream. Waiting for an event stalls the device only if no later one is queued."""

    events = 0

    def record_event(self):
        Stream.events = number = Stream.events + 1

        def synchronize():
            hardware.waits += number == Stream.events

        return SimpleNamespace(synchronize=synchronize)

    def wait_stream(self, other):
        other.run_queue()


class SideStream:
    """A stream that reads its tensors as late as it may, so a missing wait gives wrong values."""

    active = None

    def __init__(self, device):
        self.queue = []

    def wait_stream(self, other):
        """Do nothing, since the main stream has always finished its work."""

    def run_queue(self):
        while self.queue:
            self.queue.pop(0)()

    def synchronize(self):
        hardware.waits += bool(self.queue)
        self.run_queue()


@contextlib.contextmanager
def on_stream(stream):
    SideStream.active = stream
    try:
        yield
    finally:
        SideStream.active = None


torch.simulated.current_stream = lambda _: Stream()
torch.simulated.Stream, torch.simulated.stream = SideStream, on_stream


class OnDevice(torch.Tensor):
    """A tensor on the simulated device, whose values are in the CPU tensor `contents`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64 and not hardware.has_float64:
            raise TypeError("this device has no float64")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.contents = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.contents})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return execute(operation, args, kwargs or {})


class Simulation(TorchDispatchMode):
    """A mode that also catches the operations that create a tensor on the device."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return execute(operation, args, kwargs or {})


def execute(operation, args, kwargs):
    """Run an operation on the CPU, with the waits, errors and rounding of an accelerator."""
    if kwargs.get("pin_memory"):
        if not hardware.can_pin:
            raise torch.AcceleratorError("CUDA error: out of memory")
        kwargs = {**kwargs, "pin_memory": False}
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice)]
    reads_device = len(on_host) < len(tensors)
    writes_device = kwargs["device"].type == DEVICE.type if kwargs.get("device") else reads_device
    if not (reads_device or writes_device):
        return operation(*args, **kwargs)
    is_read = operation is torch.ops.aten._local_scalar_dense.default or not writes_device
    if is_read or (operation in COPIES and on_host):
        hardware.waits += not (kwargs.get("non_blocking") or args[2:] == (True,))
    elif any(tensor.ndim for tensor in on_host):
        raise RuntimeError(f"{operation} got tensors on two devices")

    plain, options = pytree.tree_map_only(OnDevice, lambda t: t.contents, (list(args), kwargs))
    if options.get("device"):
        options["device"] = torch.device("cpu")
    name = operation.__name__
    if ("mul" in name or "div" in name) and isinstance(args[1], OnDevice) and not args[1].ndim:
        # Only a scalar on the host keeps its precision beside a 16-bit tensor.
        plain[1] = plain[1].to(torch.result_type(pytree.tree_leaves(plain[0])[0], plain[1]))
    if name.startswith("_fused") and not hardware.honours_found_inf:
        options["found_inf"] = None
    if (stream := SideStream.active) and operation is torch.ops.aten.copy_.default:
        stream.queue.append(lambda: operation(*plain, **options))
        return args[0]
    result = operation(*plain, **options)
    if stream and operation is torch.ops.aten.cat.default:
        stream.queue.append(lambda: result.copy_(operation(*plain, **options)))
    if operation._schema.is_mutable:
        return args[0] if operation._schema.returns else None
    return pytree.tree_map_only(torch.Tensor, OnDevice, result) if writes_device else result
