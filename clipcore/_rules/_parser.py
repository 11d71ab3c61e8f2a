"""Rules from text such as `zclip(z_thresh=3)`, for `--rule` and for configuration files.

The text is parsed, and never run. It may hold only literals and clipcore's own names.
"""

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
    """Build a rule from text, or raise a `ValueError` that starts with `label`.

    A bare name stands for its call, and a bare number or criterion for `clip_norm` of it.
    """
    if len(text) > MAX_LENGTH:
        raise ValueError(f"{label} takes at most {MAX_LENGTH:,} characters, got {len(text):,}")
    try:
        value = _evaluate(ast.parse(text.strip(), mode="eval").body)
        if isinstance(value, int | float | Criterion):
            value = clip_norm(value)
        if isinstance(value, Rule):
            return value
        problem = "expected a call such as zclip(z_thresh=3)"
    except SyntaxError as error:
        problem = f"{error.msg}; expected a call such as zclip(z_thresh=3)"
    except (RecursionError, MemoryError):
        problem = "it is nested too deeply"
    except (TypeError, ValueError, OverflowError) as error:
        problem = str(error)
    raise ValueError(f"{label} {text!r}: {problem}")


def parse_callback_rule(rule: Rule | str | None) -> Rule:
    """Return the rule for a trainer's callback, which a YAML file or a flag can give as text."""
    if isinstance(rule, str):
        return parse_rule(rule, "the rule")
    return monitor(spike_guard()) if rule is None else rule


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=None | int() | float() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as size)):
            return -size
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(_evaluate, items))
        case ast.Dict(keys, values) if None not in keys:  # A key of None stands for `**`.
            entries = {_evaluate(k): _evaluate(v) for k, v in zip(keys, values, strict=True) if k}
            if len(entries) < len(keys):
                raise ValueError("a dict has the same key twice")
            return entries
        case ast.Call(ast.Name("float"), [ast.Constant(value="inf")], []):
            return math.inf
        case ast.Name() | ast.Attribute():
            name = _name(node)
            return _CONSTANTS[name] if name in _CONSTANTS else _find_builder(name)()
        case ast.Call(function, arguments, keywords):
            build = _find_builder(_name(function))
            named = {keyword.arg: _evaluate(keyword.value) for keyword in keywords if keyword.arg}
            if len(named) < len(keywords):
                raise ValueError("each keyword must be written out, and only once")
            return build(*map(_evaluate, arguments), **named)
    raise ValueError(
        f"{ast.unparse(node)} is not allowed: use numbers, quoted strings, True, False, None, "
        "inf, and clipcore's rules and criteria"
    )


def _name(node: ast.expr) -> str:
    return ast.unparse(node).removeprefix("clipcore.")


def _find_builder(name: str) -> Callable[..., Rule | Criterion]:
    builders: dict[str, Callable[..., Rule | Criterion]] = {**PRESETS, **CRITERIA}
    if name in builders:
        return builders[name]
    if near := difflib.get_close_matches(name, builders, 1, 0.7):
        raise ValueError(f"unknown name {name!r}; did you mean {near[0]}?")
    names = ", ".join(sorted(builders))
    raise ValueError(f"unknown name {name!r}; strings need quotes, and the names are {names}")
