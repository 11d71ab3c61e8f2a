"""Replacing an attribute of someone else's object for a while."""

import functools
from collections.abc import Callable
from typing import TypeAlias

Undo: TypeAlias = Callable[[], None]


def replace_attribute(owner: object, name: str, value: object) -> Undo:
    """Set it on the instance, and return the way back.

    If something else has replaced it in turn by then, that stays: it may pass calls on to `value`.
    """
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    return functools.partial(_put_back, owner, name, value, before)


def wrap_method(owner: object, name: str, around: Callable[..., object]) -> Undo:
    """The same for a method. `around` takes the old one, and then its arguments."""
    method = getattr(owner, name)
    wrapped = functools.wraps(method)(functools.partial(around, method))
    return replace_attribute(owner, name, wrapped)


def undo_all(undos: list[Undo]) -> None:
    """Run them, the last first, and leave the list empty. One that is interrupted stays."""
    while undos:
        undos[-1]()
        undos.pop()


def _put_back(owner: object, name: str, value: object, before: dict[str, object]) -> None:
    if vars(owner).get(name) is value:
        vars(owner).pop(name, None)
        vars(owner).update(before)
