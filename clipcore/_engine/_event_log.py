from clipcore._engine._diagnostics import TokenBucket as Budget  # noqa: F401 FORWARD
from clipcore._engine._diagnostics import EventLog as EventLog  # noqa: F401 FORWARD
from clipcore._engine._diagnostics import event_size as size_of  # noqa: F401 FORWARD
