from clipcore._replay import Progress as Progress  # noqa: F401 FORWARD
