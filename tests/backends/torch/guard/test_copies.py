"""The checksums by which the ranks recognise their equal tensors."""

import pytest
import torch

from clipcore_torch._guard._copies import _compute_checksums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_checksums_tell_apart_tensors_with_the_same_norm(dtype):
    values = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    nudged = values.clone()
    nudged[-1, -1] = nudged[-1, -1] * (1 + 2 * torch.finfo(dtype).eps)
    different = [values, -values, values.flip(0), nudged, *torch.eye(64, dtype=dtype).chunk(4)]
    *checksums, again = _compute_checksums([*different, values.clone()])
    assert (len(set(checksums)), again) == (len(different), checksums[0])
