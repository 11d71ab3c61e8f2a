from clipcore_torch._compute._fused import FusedStep as FusedStep  # noqa: F401 FORWARD
