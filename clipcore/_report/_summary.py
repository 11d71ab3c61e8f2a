from clipcore._report._monitor_report import summarize_monitor as summary_of  # noqa: F401 FORWARD
