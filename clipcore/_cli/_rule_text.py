"""Rules from text such as `zclip(z_thresh=3)`. The text is parsed, and never run."""

import ast
import contextlib
import difflib
import inspect
import math
from typing import Any

import clipcore
from clipcore._replay import check_replayable

MAX_LENGTH = 500

_PUBLIC: dict[str, Any] = {name: getattr(clipcore, name) for name in clipcore.__all__}
_PRESETS = {
    name: value
    for name, value in _PUBLIC.items()
    if inspect.isfunction(value) and value.__annotations__.get("return") in (clipcore.Rule, "Rule")
}
_CRITERIA = {
    name: value
    for name, value in _PUBLIC.items()
    if isinstance(value, type)
    and issubclass(value, clipcore.Criterion)
    and not inspect.isabstract(value)
}
_BUILDERS = _PRESETS | _CRITERIA
_CONSTANTS = {"inf": math.inf} | {k: v for k, v in _PUBLIC.items() if k.endswith("_clipping")}


def default_rules() -> list[str]:
    """A fixed limit, and each preset that needs no argument and only the global norm."""
    texts = ["clip_norm(1.0)"]
    for name, preset in _PRESETS.items():
        with contextlib.suppress(TypeError, ValueError):
            check_replayable(preset())
            if preset is not clipcore.no_op:
                texts.append(f"{name}()")
    return texts


def parse_rule(text: str) -> clipcore.Rule:
    """A bare name stands for its call, and a bare number or criterion for `clip_norm` of it."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"--rule takes at most {MAX_LENGTH} characters, got {len(text):,}")
    try:
        built = _value(ast.parse(text.strip(), mode="eval").body)
        if isinstance(built, int | float | clipcore.Criterion):
            built = clipcore.clip_norm(built)
        if isinstance(built, clipcore.Rule):
            return built
        problem = "expected a call such as zclip(z_thresh=3)"
    except SyntaxError as error:
        problem = f"{error.msg}; expected a call such as zclip(z_thresh=3)"
    except (RecursionError, MemoryError):
        problem = "it is nested too deeply"
    except (TypeError, ValueError, OverflowError) as error:
        problem = str(error)
    raise ValueError(f"--rule {text!r}: {problem}")


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=None | int() | float() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as size)):
            return -size
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(_value, items))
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


def _builder(name: str) -> Any:
    if name in _BUILDERS:
        return _BUILDERS[name]
    if near := difflib.get_close_matches(name, _BUILDERS, 1, 0.7):
        raise ValueError(f"unknown name {name!r}; did you mean {near[0]}?")
    raise ValueError(
        f"unknown name {name!r}; strings need quotes, and the names are {', '.join(_BUILDERS)}"
    )
