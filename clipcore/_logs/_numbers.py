"""Parses numbers, steps and epochs as logs and spreadsheets spell them.

A value is text, or already a number if it comes from JSON or TensorBoard.
"""

import math
import re
from collections.abc import Iterable

_MISSING = frozenset(["", "-", "--", "none", "null", "na", "n/a", "#n/a", "<na>", "undefined"])
_TO_ASCII = str.maketrans({"\N{MINUS SIGN}": "-", "\N{INFINITY}": "inf"})
_PLAIN = re.compile(r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|nan|inf|infinity)", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*+,\d++(?:e[-+]?\d++)?", re.ASCII)
# This matches 1,234.5 and 1 234,5. Its groups are the whole part, the separator and the decimals.
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([.,'\u2019_\s])\d{3}(?:\2\d{3})*+)(?:(?!\2)[.,](\d++))?")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_WRAPPED = re.compile(r"(?:tensor|array|(?:np\.)?float\d*)\(\[?([^,\])]*+).*\)")
_OUT_OF_TOTAL = re.compile(r"""[\s"'\[]*+([^\s/]++)\s*+(?:/|of )\s*+\d[\w.,]*+[\s"'\]]*+""")
_ROUNDED = re.compile(r"\s*+(\d{1,15})(?:\.(\d{1,30}))?(?:([kmbgt])|e\+?(\d\d?))\s*+", re.I | re.A)
_SUFFIX_POWERS = {"k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _MISSING)


def parse_number(value: object, *, grouped: bool = False) -> float | None:
    """Return `value` as a float, or None if it is not a number.

    1,234 and 1.234 are both a little over 1, unless `grouped` says that they are thousands.
    """
    if not isinstance(value, str):
        return float(value) if isinstance(value, int | float) and type(value) is not bool else None
    if not grouped and _PLAIN.fullmatch(value):  # Nearly all are plain, and there may be millions.
        return float(value)
    text = _unwrap(value)
    is_decimal = _PLAIN.fullmatch(text) or _DECIMAL_COMMA.fullmatch(text)
    if is_decimal and not (grouped and _AMBIGUOUS.fullmatch(text)):
        return float(text.replace(",", "."))
    if match := _GROUPED.fullmatch(text):
        return float(f"{match[1].replace(match[2], '')}.{match[3] or 0}")
    return None


def _unwrap(text: str) -> str:
    """Strip a number of its quotes, or of a call such as `tensor(0.5, device='cuda:0')`."""
    text = text.strip().strip("'\"").lower()
    if not text.isascii():
        text = text.translate(_TO_ASCII)
    match = text.endswith(")") and _WRAPPED.fullmatch(text)
    return match[1] if match else text


def ambiguous_mark(value: object) -> str | None:
    """Return the mark in a number such as 1,234 or 1.234, which may mean decimals or thousands."""
    match = isinstance(value, str) and _AMBIGUOUS.fullmatch(_unwrap(value))
    return match[1] if match else None


def decimal_marks(values: Iterable[object]) -> set[str]:
    """Return the marks, out of "." and ",", that some of the values clearly use for decimals."""
    marks = set()
    for value in values:
        if isinstance(value, str):
            last = max(".,", key=value.rfind)
            if last not in marks and value.count(last) == 1 and not ambiguous_mark(value):
                marks.add(last)
    return marks


def parse_step(value: object) -> tuple[float, int]:
    """Parse a step such as `1,200`, `3/294`, `1K` or `1.11e+04`.

    Returns:
        The step, and how many of its last digits the log has rounded away. The step is NaN if
        `value` is None, and inf if it is anything else that is not a step.
    """
    if value is None:
        return math.nan, 0
    if isinstance(value, str) and value.isdecimal() and len(value) < 16:
        return float(value), 0
    value = _drop_total(value)
    step = parse_number(value)
    lost_digits = 0
    if isinstance(value, str) and (match := _ROUNDED.fullmatch(value)):
        whole, decimals, suffix, exponent = match.groups("")
        power = _SUFFIX_POWERS[suffix.lower()] if suffix else int(exponent)
        step = float(f"{whole}.{decimals}e{power}")
        # The format `%.3g` drops trailing zeros, so its `1e+04` means 1.00e+04.
        known_digits = len(decimals) if suffix else max(len(decimals), 2)
        lost_digits = max(power - known_digits, 0)
    elif step is not None and (not step.is_integer() or str(value).endswith((",000", ".000"))):
        step = parse_number(value, grouped=True)
    if step is None or not step.is_integer() or abs(step) >= 2**53:
        return math.inf, 0
    return step, lost_digits


def parse_epoch(value: object) -> float | None:
    return parse_number(_drop_total(value))


def _drop_total(value: object) -> object:
    """Reduce `3/294` or `3 of 294` to `3`."""
    match = isinstance(value, str) and _OUT_OF_TOTAL.fullmatch(value)
    return match[1] if match else value
