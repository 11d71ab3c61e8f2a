from clipcore._report._monitor_report import SavedMonitor as Monitor  # noqa: F401 FORWARD
from clipcore._report._monitor_report import load_monitors as monitors_in_state  # noqa: F401 FORWARD
