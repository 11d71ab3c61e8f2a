"""The private parts of PyTorch that the kernels use."""

import ctypes

import torch

# PyTorch's own clipping and optimizers use these operations, but they have no public names.
foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
foreach_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
foreach_mul = torch._foreach_mul
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_sub = torch._foreach_sub
assert_on_device = torch._assert_async


def find_gomp_parallel() -> ctypes.c_void_p | None:
    """Return the address of `GOMP_parallel` in the OpenMP library that PyTorch has loaded, if any.

    The C kernel runs on PyTorch's threads through it. A second pool would compete for the cores.
    """
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p)
    except (AttributeError, OSError):
        return None
