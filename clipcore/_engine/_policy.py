from clipcore._engine._step import NONFINITE_UPDATE_MESSAGE as BAD_UPDATE_MESSAGE  # noqa: F401 FORWARD
from clipcore._engine._step import MAX_SKIPPED_IN_A_ROW as MAX_SKIPPED_IN_A_ROW  # noqa: F401 FORWARD
from clipcore._engine._step import NONFINITE_MESSAGE as NONFINITE_MESSAGE  # noqa: F401 FORWARD
from clipcore._engine._step import NonfinitePolicy as Policy  # noqa: F401 FORWARD
from clipcore._engine._step import SCHEDULE_FREE_MESSAGE as SCHEDULE_FREE_MESSAGE  # noqa: F401 FORWARD
