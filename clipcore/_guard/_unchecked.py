from clipcore._guard._unchecked_updates import UpdateSelection as Checklist  # noqa: F401 FORWARD
from clipcore._guard._unchecked_updates import UpdateSelector as UpdateChecks  # noqa: F401 FORWARD
from clipcore._guard._unchecked_updates import may_leave_unchecked as may_leave_unchecked  # noqa: F401 FORWARD
