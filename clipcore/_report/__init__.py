"""The diagnosis of a run: what went wrong in it, and what the user should change.

`_evidence` holds what is known of a run, and `_findings` lists the tests that are run on that.
`_run_warnings` warns of the findings during a run, and `_monitor_report` reports them afterwards.
"""

from clipcore._report._monitor_report import report_as_text

__all__ = ["report_as_text"]
