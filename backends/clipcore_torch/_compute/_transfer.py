from clipcore_torch._compute._copying import HostTransfer as OnTheirWay  # noqa: F401 FORWARD
from clipcore_torch._compute._copying import concatenate_tensors as in_one_vector  # noqa: F401 FORWARD
from clipcore_torch._compute._copying import is_on_accelerator as is_on_a_device  # noqa: F401 FORWARD
