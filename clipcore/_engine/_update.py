from clipcore._engine._step import Update as Update  # noqa: F401 FORWARD
from clipcore._engine._step import UpdateOutcome as UpdateOutcome  # noqa: F401 FORWARD
