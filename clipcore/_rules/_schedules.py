from clipcore._rules._rule import evaluate_schedules as at_step  # noqa: F401 FORWARD
