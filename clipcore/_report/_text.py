from clipcore._report._monitor_report import format_report as render  # noqa: F401 FORWARD
from clipcore._report._monitor_report import format_table as _table  # noqa: F401 FORWARD
from clipcore._report._monitor_report import wrap_line as wrapped  # noqa: F401 FORWARD
