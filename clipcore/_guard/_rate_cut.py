from clipcore._guard._learning_rate import LearningRateCut as RateCut  # noqa: F401 FORWARD
