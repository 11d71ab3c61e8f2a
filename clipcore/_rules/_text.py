from clipcore._rules._parser import parse_rule as parse_rule  # noqa: F401 FORWARD
from clipcore._rules._parser import parse_callback_rule as rule_for_callback  # noqa: F401 FORWARD
