from clipcore._engine._scalar_step import ScalarStep as FloatStep  # noqa: F401 FORWARD
from clipcore._engine._scalar_step import HostLimit as LateLimit  # noqa: F401 FORWARD
from clipcore._engine._scalar_step import ScalarOutcome as FloatOutcome  # noqa: F401 FORWARD
