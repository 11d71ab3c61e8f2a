from clipcore._guard._record import Event as Event  # noqa: F401 FORWARD
from clipcore._report._curve_findings import layer_name as layer_of  # noqa: F401 FORWARD
from clipcore._report._monitor_report import is_nonfinite_event as is_bad  # noqa: F401 FORWARD
from clipcore._report._monitor_report import rank_events as worst_first  # noqa: F401 FORWARD
