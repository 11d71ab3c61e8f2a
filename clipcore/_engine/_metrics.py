from clipcore._engine._state import MetricNames as MetricNames  # noqa: F401 FORWARD
from clipcore._engine._state import state_metrics as metrics  # noqa: F401 FORWARD
