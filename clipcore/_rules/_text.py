"""Rules from text such as `zclip(z_thresh=3)`. The text is parsed, and never run."""

import ast
import difflib
import math
from collections.abc import Callable
from typing import Any

from clipcore._criteria._criterion import Criterion
from clipcore._rules._monitor import monitor
from clipcore._rules._norm import clip_norm, spike_guard
from clipcore._rules._rule import CRITERIA, PRESETS, RESPONSES, Rule

MAX_LENGTH = 5000

_CONSTANTS = {"inf": math.inf, **RESPONSES}


def parse_rule(text: str, label: str = "--rule") -> Rule:
    """A bare name stands for its call, and a bare number or criterion for `clip_norm` of it."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"{label} takes at most {MAX_LENGTH:,} characters, got {len(text):,}")
    try:
        built = _value(ast.parse(text.strip(), mode="eval").body)
        if isinstance(built, int | float | Criterion):
            built = clip_norm(built)
        if isinstance(built, Rule):
            return built
        problem = "expected a call such as zclip(z_thresh=3)"
    except SyntaxError as error:
        problem = f"{error.msg}; expected a call such as zclip(z_thresh=3)"
    except (RecursionError, MemoryError):
        problem = "it is nested too deeply"
    except (TypeError, ValueError, OverflowError) as error:
        problem = str(error)
    raise ValueError(f"{label} {text!r}: {problem}")


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=None | int() | float() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as size)):
            return -size
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(_value, items))
        case ast.Dict(keys, values) if None not in keys:
            pairs = [(_value(key), _value(v)) for key, v in zip(keys, values, strict=True) if key]
            if len(dict(pairs)) < len(pairs):
                raise ValueError("a dict has the same key twice")
            return dict(pairs)
        case ast.Call(ast.Name("float"), [ast.Constant(value="inf")], []):
            return math.inf
        case ast.Name() | ast.Attribute():
            name = _name(node)
            return _CONSTANTS[name] if name in _CONSTANTS else _builder(name)()
        case ast.Call(function, arguments, keywords):
            build = _builder(_name(function))
            named = {keyword.arg: _value(keyword.value) for keyword in keywords if keyword.arg}
            if len(named) < len(keywords):
                raise ValueError("each keyword must be written out, and only once")
            return build(*map(_value, arguments), **named)
    raise ValueError(
        f"{ast.unparse(node)} is not allowed: use numbers, quoted strings, True, False, None, "
        "inf, and clipcore's rules and criteria"
    )


def _name(node: ast.expr) -> str:
    return ast.unparse(node).removeprefix("clipcore.")


def _builder(name: str) -> Callable[..., Rule | Criterion]:
    builders: dict[str, Callable[..., Rule | Criterion]] = {**PRESETS, **CRITERIA}
    if name in builders:
        return builders[name]
    if near := difflib.get_close_matches(name, builders, 1, 0.7):
        raise ValueError(f"unknown name {name!r}; did you mean {near[0]}?")
    names = ", ".join(sorted(builders))
    raise ValueError(f"unknown name {name!r}; strings need quotes, and the names are {names}")


def rule_for_callback(given: Rule | str | None) -> Rule:
    """Text is as for `--rule`, so that a YAML file or a flag can choose the rule."""
    if isinstance(given, str):
        return parse_rule(given, "the rule")
    return monitor(spike_guard()) if given is None else given
