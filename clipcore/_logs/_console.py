"""Console text, with fields such as `norm:0.28`, `| norm 1.02` or `'grad_norm': '0.5'`."""

import re
from collections.abc import Iterator, Sequence

from clipcore._logs._names import is_epoch, step_rank
from clipcore._logs._records import Record, Records

_SPECIAL = r"(?:nan|inf(?:inity)?|none|null|n/a)\b"
_WORD = rf"(?!{_SPECIAL}|(?:info|debug)\b)[a-z_][\w./-]*+"
# Letters after the digits belong to the value, so that `1.2k` is refused and not read as 1.2.
_VALUE = (
    r"[-+\N{MINUS SIGN}]?"
    rf"(?:\.?\d++(?:[.,]\d++)*+\.?(?:e[-+]\d*+)?\w*+|{_SPECIAL}|\N{{INFINITY}})"
)
_FIELD = re.compile(
    rf"""(?<![\w./-])
    (?P<name> {_WORD} (?:[ ]{_WORD}){{0,3}}+ (?:[ ]?\([a-z][\w -]{{0,20}}\))? )
    (?:
        (?:["']?\s*+[:=]|\s) \s*+ ["'\[]? (?:(?:tensor|array|np\.float\d+)\(\[?)? ({_VALUE})
        | ["']?\s*+[:=] \s*+ (?=([^\s,|]{{0,40}}))
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_BAR = re.compile(r"(?:^|\|)\s*+(\d++)/\d++ [-\[\u2500-\u259f]")


def read_console(lines: Sequence[str]) -> Records:
    return Records("console text", _rows(lines))


def _rows(lines: Sequence[str]) -> Iterator[Record]:
    roles: dict[str, str] = {}
    epoch: list[tuple[str, str]] = []
    drawn: dict[object, Record] = {}
    for position, line in enumerate(lines, 1):
        fields = [(name, value or other) for name, value, other in _FIELD.findall(line)]
        has_step = False
        for name, value in fields:
            if name not in roles:
                roles[name] = "step" if step_rank(name) is not None else "epoch" * is_epoch(name)
            has_step |= roles[name] == "step"
            if roles[name] == "epoch":  # It is often printed once, above its steps.
                epoch = [("epoch", value)]
        bar = None if has_step else _BAR.search(line)
        if bar and any("norm" in name.lower() for name, _ in fields):
            # A progress bar is drawn several times a step. The last drawing counts.
            key = (*epoch, bar[1])
            if key not in drawn:
                yield from drawn.values()
            drawn = {key: (position, [*epoch, ("step", bar[1]), *fields])}
        elif fields:
            yield from drawn.values()
            drawn = {}
            yield position, [*epoch, *fields]
    yield from drawn.values()
