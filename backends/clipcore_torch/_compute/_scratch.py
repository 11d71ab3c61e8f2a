from clipcore_torch._compute._copying import Scratch as Scratch  # noqa: F401 FORWARD
