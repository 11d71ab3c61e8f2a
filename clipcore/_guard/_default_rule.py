"""The rule that a guard runs, which by default depends on the optimizer's momentum.

Momentum averages away the noise of the gradients. Without it, a run that learns equally fast takes
steps that are about five times as long, and the usual bound costs it up to a tenth of its learning.
"""

from collections.abc import Mapping

from clipcore._rules._clip_update import step_guard
from clipcore._rules._monitor import monitor
from clipcore._rules._parser import parse_rule
from clipcore._rules._rule import HoldsRule, Rule, extract_rule, resolve_rule

_RULE_WITH_MOMENTUM = monitor(step_guard())
_RULE_WITHOUT_MOMENTUM = monitor(step_guard(0.1))

CLIPPED_SGD_RULE = monitor(step_guard(10.0))
"""The default rule under `clipcore run` for SGD whose gradients the script clips.

Under SGD that clipping bounds the updates, and scripts are tuned with it: a learning rate of 20 and
a limit of 0.25 are usual for an LSTM. The usual bound cost such a run a tenth of its learning. This
one stops only absurd or non-finite updates, and can take over the usual one's state.
"""

_MAX_LOW_MOMENTUM = 0.5
_MOMENTUM_NAMES = ("momentum", "betas", "beta", "beta1", "beta_1", "b1")
_OPTIMIZERS_WITHOUT_MOMENTUM = ("ASGD", "Adadelta", "Adafactor", "Adagrad", "Ftrl")


def make_guard_rule(given: Rule | HoldsRule | str | None, *, has_momentum: bool = True) -> Rule:
    """Return the given rule, or else the default one, inside a monitor. Text is parsed first."""
    if given is None:
        return _RULE_WITH_MOMENTUM if has_momentum else _RULE_WITHOUT_MOMENTUM
    rule = parse_rule(given, "the rule") if isinstance(given, str) else extract_rule(given)
    return rule if resolve_rule(rule).is_monitor else monitor(rule)


def is_default_rule(text: str | None) -> bool:
    """Return whether this is the `repr` of a default rule. Each can load the other's state."""
    return text in (repr(_RULE_WITH_MOMENTUM), repr(_RULE_WITHOUT_MOMENTUM))


def read_momentum(settings: Mapping[str, object]) -> bool | None:
    """Return whether an optimizer's settings give it momentum, or None if they do not say."""
    values = [settings[name] for name in _MOMENTUM_NAMES if name in settings]
    return not all(map(_is_low, values)) if values else None


def uses_momentum(optimizer: object, settings: Mapping[str, object]) -> bool:
    """Return whether an optimizer with these settings has momentum, as an unknown one may."""
    if (found := read_momentum(settings)) is not None:
        return found
    return all(kind.__name__ not in _OPTIMIZERS_WITHOUT_MOMENTUM for kind in type(optimizer).mro())


def _is_low(momentum: object) -> bool:
    """Return False also for a schedule or a tensor, whose value may change."""
    if isinstance(momentum, tuple | list) and momentum:
        momentum = momentum[0]
    return momentum is None or (isinstance(momentum, int | float) and momentum <= _MAX_LOW_MOMENTUM)
