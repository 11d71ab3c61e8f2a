from clipcore._report._evidence import LossSeries as LossHistory  # noqa: F401 FORWARD
