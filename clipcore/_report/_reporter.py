from clipcore._report._run_warnings import Reporter as Reporter  # noqa: F401 FORWARD
