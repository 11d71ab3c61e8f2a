from clipcore._engine._diagnostics import NormWarnings as Notices  # noqa: F401 FORWARD
from clipcore._engine._diagnostics import STEPS_PER_CHECK as STEPS_PER_CHECK  # noqa: F401 FORWARD
from clipcore._engine._diagnostics import WarnsOnce as WarnsOnce  # noqa: F401 FORWARD
