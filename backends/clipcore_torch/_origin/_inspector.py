from clipcore_torch._origin import Inspector as Inspector  # noqa: F401 FORWARD
from clipcore_torch._origin import RecordedStep as Evidence  # noqa: F401 FORWARD
from clipcore_torch._origin import agree_on_origin as agreed  # noqa: F401 FORWARD
