"""`Rule`, the public description of a rule, and the registry of the presets that build one.

A preset such as `agc` checks its arguments and calls `make_rule`. The `Rule` holds nothing but that
call, so `repr`, pickles, `--rule` and Keras files all store a rule as the preset's name and
arguments. `resolve_rule` hands the arguments to the class that does the work.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, ParamSpec, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np

from clipcore import _settings
from clipcore._criteria._criterion import Criterion, check_criterion
from clipcore._criteria._moving import EMA, ZStat, max_clipping, mean_clipping, reciprocal_clipping
from clipcore._criteria._windowed import Percentile
from clipcore._engine._layout import UNKNOWN, Layout
from clipcore._engine._resolved_rule import Needs, ResolvedRule
from clipcore._engine._step import NonfinitePolicy
from clipcore._types import Array, Namespace, Nonfinite

P = ParamSpec("P")
T = TypeVar("T")
Patterns: TypeAlias = str | Iterable[str]
NormType: TypeAlias = float | Literal["inf"]
Schedule: TypeAlias = Callable[[Any], Any]
"""A schedule takes the number of earlier steps and returns a limit, as in optax."""

PRESETS: dict[str, Callable[..., "Rule"]] = {}
"""The public functions that build rules, by name."""
CRITERIA: dict[str, Callable[..., Criterion]] = {c.__name__: c for c in (EMA, Percentile, ZStat)}
RESPONSES = {f.__name__: f for f in (max_clipping, mean_clipping, reciprocal_clipping)}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Rule:
    """How to clip. Immutable, picklable and without state. Its `repr` is the call that builds it.

    Build one with a function such as `autoclip`. The class is exported for annotations; its
    constructor and attributes are not public.
    """

    _name: str
    """The name of the preset."""
    _resolver: Callable[..., ResolvedRule]
    """Takes a layout, and by keyword every argument but `nonfinite`."""
    _arguments: Mapping[str, Any]
    """The preset's checked arguments, in the order in which `repr` shows them."""
    nonfinite: Nonfinite

    def _key(self) -> tuple[object, ...]:
        # The order of a dict of patterns matters, since the first match counts.
        values = self._arguments.values()
        return self._name, *(tuple(v.items()) if isinstance(v, dict) else v for v in values)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Rule) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        args, kwargs = _split_arguments(self._name, self._arguments)
        parameters = inspect.signature(PRESETS[self._name]).parameters
        shown = [_settings.to_source(value) for value in args]
        for key, value in kwargs.items():
            if _settings.is_traced(value) or value != parameters[key].default:
                shown.append(f"{key}={_settings.to_source(value)}")
        return f"{self._name}({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        args, kwargs = _split_arguments(self._name, self._arguments)
        return functools.partial(PRESETS[self._name], *args, **kwargs), ()


@runtime_checkable
class HoldsRule(Protocol):
    """An adapter's object that can stand in for its rule, such as `clipcore_torch.zclip()`."""

    def _rule_as_part(self) -> Rule:
        """Return the rule, or raise if there is more to the object that would be lost."""


# Building rules


def preset(function: Callable[P, Rule]) -> Callable[P, Rule]:
    """Register a function that builds a rule. `clipcore` must export it."""
    function.__module__ = "clipcore"  # A pickle then names nothing that can move.
    PRESETS[function.__name__] = function
    return function


def make_rule(name: str, resolver: Callable[..., ResolvedRule], **arguments: Any) -> Rule:
    """Build a preset's rule. This checks `exclude` and `nonfinite`, and the preset all others."""
    if "exclude" in arguments:
        arguments["exclude"] = _settings.patterns("exclude", arguments["exclude"])
    policies = ("auto", "skip", "zero", "keep", "raise")
    nonfinite = _settings.choice("nonfinite", arguments["nonfinite"], policies)
    return Rule(name, resolver, arguments, nonfinite)


def adapt_preset(function: Callable[P, Rule], adapt: Callable[[Rule], T]) -> Callable[P, T]:
    """Return an adapter's form of a preset: the same arguments and docstring, and `adapt(rule)`."""

    @functools.wraps(function)
    def build(*args: P.args, **kwargs: P.kwargs) -> T:
        return adapt(function(*args, **kwargs))

    returned = adapt if isinstance(adapt, type) else inspect.signature(adapt).return_annotation
    build.__module__ = adapt.__module__.partition(".")[0]
    build.__annotations__ = {**function.__annotations__, "return": returned}
    vars(build)["__signature__"] = inspect.signature(function).replace(return_annotation=returned)
    return build


def rule_to_call(rule: Rule) -> tuple[str, Mapping[str, Any]]:
    """Return the name and the arguments for which `find_builtin(name)(**arguments)` is `rule`."""
    return rule._name, rule._arguments


def find_builtin(name: str) -> Callable[..., Any] | None:
    """Return the preset, criterion or response of this name. A saved file may name nothing else."""
    if name not in PRESETS:
        return CRITERIA.get(name) or RESPONSES.get(name)

    def build(**arguments: Any) -> Rule:
        args, kwargs = _split_arguments(name, arguments)
        return PRESETS[name](*args, **kwargs)

    return build


def _split_arguments(name: str, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return a preset's arguments without a default by position, and the rest by keyword."""
    args = []
    kwargs = dict(arguments)
    for parameter in inspect.signature(PRESETS[name]).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            args.extend(kwargs.pop(parameter.name, ()))
        elif parameter.default is parameter.empty and parameter.name in kwargs:
            args.append(kwargs.pop(parameter.name))
    return args, kwargs


# Using rules


def check_rule(rule: object) -> Rule:
    if not isinstance(rule, Rule):
        raise TypeError(
            f"expected a rule such as clipcore.autoclip(10), got {rule!r}; a number or a criterion "
            "becomes one through clipcore.clip_norm"
        )
    return rule


def extract_rule(value: Rule | HoldsRule) -> Rule:
    """Return `value` if it is a rule, or the rule of an adapter's object."""
    return check_rule(value._rule_as_part() if isinstance(value, HoldsRule) else value)


def resolve_rule(rule: Rule, layout: Layout = UNKNOWN) -> ResolvedRule:
    """Match a rule's patterns and axes to the tensors. This runs outside compiled code.

    Without a layout, the result still says what it needs, and can run if it needs no layout.
    """
    arguments = {key: value for key, value in rule._arguments.items() if key != "nonfinite"}
    return rule._resolver(layout, **arguments)


def choose_policy(rule: Rule, needs: Needs, way_to_skip: str | None) -> NonfinitePolicy:
    """Return what an adapter does with NaN and inf, or raise if it cannot meet the rule's needs.

    `way_to_skip` is None if the adapter has the optimizer. Otherwise it is the error's advice.
    """
    nonfinite = rule.nonfinite
    if nonfinite == "auto":
        nonfinite = "skip" if way_to_skip is None else "keep"
    if needs.update and way_to_skip is not None:
        raise ValueError(f"{needs.update} needs the optimizer, to bound its update: {way_to_skip}")
    skipper = needs.skip or ("nonfinite='skip'" if nonfinite == "skip" else "")
    if skipper and way_to_skip is not None:
        raise ValueError(f"{skipper} needs the optimizer, to skip its step: {way_to_skip}")
    may_skip, raises = bool(skipper), nonfinite == "raise"
    return NonfinitePolicy(nonfinite, may_skip, needs.near_zero_advice, raises, may_skip or raises)


# Schedules, which only the optax transformations follow


def is_schedule(value: object) -> bool:
    """Return whether `value` is callable, and not a class, a criterion, a preset or a clipper."""
    if not callable(value) or isinstance(value, (type, Criterion, HoldsRule)):
        return False
    return getattr(value, "__wrapped__", value) not in PRESETS.values()


def or_schedule(check: Callable[[str, object], T], name: str, value: object) -> T | object:
    """Check a setting, unless it is a schedule, which is replaced by a number before each step."""
    return value if is_schedule(value) else check(name, value)


def check_limit(name: str, limit: object) -> float | Criterion:
    """Check a limit that may be a number or a criterion."""
    if isinstance(limit, Criterion):
        return check_criterion(limit)
    expected = "a number above 0 (inf is allowed) or an instance of clipcore.Criterion"
    return _settings.limit(name, limit, expected)


def evaluate_schedules(rule: Rule, xp: Namespace, earlier_steps: Callable[[], Array]) -> Rule:
    """Return `rule` with each schedule replaced by its present value, which may be traced."""

    def evaluate(schedule: Schedule) -> Array:
        value = schedule(earlier_steps())
        if value is None or np.shape(value) != ():
            raise ValueError(f"a schedule must return one number, and {schedule!r} gave {value!r}")
        return xp.maximum(value, 0.0)  # A negative limit would reverse the gradient.

    evaluated: Rule = _map_schedules(evaluate, rule)
    return evaluated


def refuse_schedules(rule: Rule) -> None:
    def refuse(schedule: Schedule) -> Array:
        raise ValueError(
            f"{rule!r} has a schedule, which only clipcore_jax follows: pass a number, and set "
            "the clipper's rule to change it during a run"
        )

    _map_schedules(refuse, rule)


def _map_schedules(function: Callable[[Schedule], Array], value: Any) -> Any:
    """Apply `function` to every schedule in `value`. Without one, return the very same object."""
    if isinstance(value, Rule):
        arguments = _map_schedules(function, value._arguments)
        is_unchanged = arguments is value._arguments
        return value if is_unchanged else dataclasses.replace(value, _arguments=arguments)
    if type(value) not in (dict, tuple):
        return function(value) if is_schedule(value) else value
    old = value.values() if isinstance(value, dict) else value
    new = [_map_schedules(function, item) for item in old]
    if all(a is b for a, b in zip(new, old, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else tuple(new)
