"""The private parts of PyTorch that the kernels use."""

import ctypes

import torch

# PyTorch's own clipping and optimizers use these, and they have no public form.
foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
foreach_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
foreach_mul = torch._foreach_mul
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_sub = torch._foreach_sub
assert_on_device = torch._assert_async


def openmp_team_runner() -> ctypes.c_void_p | None:
    """`GOMP_parallel` of the OpenMP that PyTorch has loaded, whose threads a second would fight."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p)
    except (AttributeError, OSError):
        return None
