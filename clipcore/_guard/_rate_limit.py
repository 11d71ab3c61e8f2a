from clipcore._guard._learning_rate import is_vector_of_ones as holds_ones  # noqa: F401 FORWARD
