from clipcore_torch._params._tensors import Slicer as Slicer  # noqa: F401 FORWARD
