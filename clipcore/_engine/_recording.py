from clipcore._engine._diagnostics import Recording as Recording  # noqa: F401 FORWARD
