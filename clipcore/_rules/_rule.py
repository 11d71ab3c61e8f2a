"""What every rule is, and the one registry of names that `repr`, `--rule` and Keras files use."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import (
    Any,
    ClassVar,
    Literal,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    runtime_checkable,
)

from clipcore import _settings
from clipcore._criteria._criterion import Criterion
from clipcore._criteria._moving import EMA, ZStat, max_clipping, mean_clipping, reciprocal_clipping
from clipcore._criteria._windowed import Percentile
from clipcore._engine._layout import UNKNOWN, Layout
from clipcore._engine._policy import Policy, choose_policy
from clipcore._engine._resolved_rule import Needs, ResolvedRule
from clipcore._types import Nonfinite

Patterns: TypeAlias = str | Iterable[str]
NormType: TypeAlias = float | Literal["inf"]
Preset = TypeVar("Preset", bound=Callable[..., "Rule"])

PRESETS: dict[str, Callable[..., "Rule"]] = {}
"""The public functions that build rules."""
CRITERIA: dict[str, Callable[..., Criterion]] = {
    "EMA": EMA,
    "Percentile": Percentile,
    "ZStat": ZStat,
}
RESPONSES = {f.__name__: f for f in (max_clipping, mean_clipping, reciprocal_clipping)}


def preset(function: Preset) -> Preset:
    """Register a function that builds a rule. `clipcore` must export it."""
    function.__module__ = "clipcore"  # So that a pickle names nothing that can move.
    PRESETS[function.__name__] = function
    return function


@dataclass(frozen=True, kw_only=True, repr=False)
class Rule(abc.ABC):
    """How to clip. Immutable, picklable and without state. Its `repr` is the call that builds it.

    Build one with a function such as `autoclip`. The class is exported for annotations; its
    attributes and subclasses are not public.
    """

    exclude: tuple[str, ...] = ()
    nonfinite: Nonfinite = "auto"

    _name: ClassVar[str]

    @abc.abstractmethod
    def _resolve(self, layout: Layout) -> ResolvedRule:
        """Resolve the patterns and axes. This runs outside compiled code."""

    def _unbound(self) -> ResolvedRule:
        """Bound to no tensors, which is enough to ask what it needs."""
        return self._resolve(UNKNOWN)

    def _for_replay(self) -> "Rule":
        """The rule that does the same to the norms, and whose state this one loads."""
        return self

    def _call(self) -> tuple[str, dict[str, Any]]:
        """The name of the preset that builds this rule, and its arguments by name."""
        fields = sorted(dataclasses.fields(self), key=lambda f: f.name in ("exclude", "nonfinite"))
        return self._name, {field.name: getattr(self, field.name) for field in fields}

    def __repr__(self) -> str:
        name, settings = self._call()
        args, kwargs = call_arguments(name, settings)
        defaults = inspect.signature(PRESETS[name]).parameters
        shown = [_settings.source(value) for value in args] + [
            f"{key}={_settings.source(value)}"
            for key, value in kwargs.items()
            if _settings.is_traced(value) or value != defaults[key].default
        ]
        return f"{name}({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        name, settings = self._call()
        args, kwargs = call_arguments(name, settings)
        return functools.partial(PRESETS[name], *args, **kwargs), ()


def call_arguments(name: str, settings: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A preset's arguments: those without a default by position, and the rest by keyword."""
    args = []
    kwargs = dict(settings)
    for parameter in inspect.signature(PRESETS[name]).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            args.extend(kwargs.pop(parameter.name, ()))
        elif parameter.default is parameter.empty and parameter.name in kwargs:
            args.append(kwargs.pop(parameter.name))
    return args, kwargs


def common_settings(exclude: Patterns, nonfinite: Nonfinite) -> dict[str, Any]:
    policies = ("auto", "skip", "zero", "keep", "raise")
    return {
        "exclude": _settings.patterns("exclude", exclude),
        "nonfinite": _settings.choice("nonfinite", nonfinite, policies),
    }


@runtime_checkable
class HoldsRule(Protocol):
    """An adapter's own object, such as `clipcore_torch.zclip()`."""

    def _rule_alone(self) -> Rule:
        """The rule, or an error if there is more to the object that would be lost."""


def checked_rule(rule: object) -> Rule:
    if not isinstance(rule, Rule):
        raise TypeError(
            f"expected a rule such as clipcore.autoclip(10), got {rule!r}; a number or a criterion "
            "becomes one through clipcore.clip_norm"
        )
    return rule


def rule_in(given: Rule | HoldsRule) -> Rule:
    return checked_rule(given._rule_alone() if isinstance(given, HoldsRule) else given)


P = ParamSpec("P")
T = TypeVar("T")


def native(preset: Callable[P, Rule], adapt: Callable[[Rule], T]) -> Callable[P, T]:
    """`preset` with the same arguments and docstring, returning an adapter's own object."""

    @functools.wraps(preset)
    def build(*args: P.args, **kwargs: P.kwargs) -> T:
        return adapt(preset(*args, **kwargs))

    returned = adapt if isinstance(adapt, type) else inspect.signature(adapt).return_annotation
    build.__module__ = adapt.__module__.partition(".")[0]
    build.__annotations__ = {**preset.__annotations__, "return": returned}
    vars(build)["__signature__"] = inspect.signature(preset).replace(return_annotation=returned)
    return build


def resolve(rule: Rule, layout: Layout) -> ResolvedRule:
    """Resolved for `UNKNOWN`, a rule says what it needs, and runs if that is not the layout."""
    return rule._resolve(layout)


def policy_of(rule: Rule, needs: Needs, way_to_skip: str | None) -> Policy:
    """`way_to_skip` is None where the optimizer is at hand, and otherwise says how to get it."""
    return choose_policy(rule.nonfinite, needs, way_to_skip)


def call_behind(rule: Rule) -> tuple[str, dict[str, Any]]:
    """The name and the settings from which `built_in(name)(**settings)` builds `rule` again."""
    return rule._call()


def built_in(name: str) -> Callable[..., Any] | None:
    """The preset, criterion or response of this name: all of clipcore that a file may name."""
    if name not in PRESETS:
        return CRITERIA.get(name) or RESPONSES.get(name)

    def build(**by_name: Any) -> Rule:
        args, kwargs = call_arguments(name, by_name)
        return PRESETS[name](*args, **kwargs)

    return build
