from clipcore._guard._record import LossCurve as LossCurve  # noqa: F401 FORWARD
