"""Per-tensor histories: which row is which tensor's, when the set of tensors changes."""

from collections.abc import Hashable, Sequence

import numpy as np

from clipcore._engine._layout import Layout, Shape
from clipcore._engine._state import State
from clipcore._errors import StateError


def matching_rows(before: Layout, tensors: Layout) -> list[int | None]:
    """For each of `tensors`, its row in a history that was kept for `before`, or None if it is new.

    Tensors are known by name, or else by identity, or else by position.
    """
    old_keys, keys = _keys(before, tensors)
    row_of = {key: row for row, key in enumerate(old_keys)}
    rows = [row_of.get(key) for key in keys]
    rows = [
        row if row is not None and _fits(before.shapes[row], shape) else None
        for row, shape in zip(rows, tensors.shapes, strict=False)
    ]
    if any(row is not None for row in rows):
        return rows
    has_names = before.saved_names() is not None and tensors.saved_names() is not None
    if has_names and set(keys) != set(old_keys):
        new, gone = (
            sorted(map(str, set(a) - set(b)))[:5] for a, b in [(keys, old_keys), (old_keys, keys)]
        )
        raise _other_tensors(f"it lacks {new} and has {gone} besides")
    if len(before.shapes) != len(tensors.shapes):
        raise _other_tensors(f"it has {len(before.shapes)} tensors, not {len(tensors.shapes)}")
    order = [row_of[key] for key in keys] if has_names else range(len(tensors.shapes))
    for position, row in enumerate(order):
        was = before.shapes[row]
        now = tensors.shapes[position]
        if not _fits(was, now):
            raise _other_tensors(f"{tensors.describe(position)} has shape {was} in it, not {now}")
    return list(order)


def with_absent_rows(state: State, earlier: State | None) -> State:
    """`state`, plus the rows that `earlier` has for tensors that have been left out since."""
    if earlier is None or earlier.parts.keys() != state.parts.keys():
        return state
    parts = {
        name: with_absent_rows(part, earlier.parts[name]) for name, part in state.parts.items()
    }
    now = state.tensors
    before = earlier.tensors
    if now is None or before is None:
        return state._replace(parts=parts)
    old_keys, keys = _keys(before, now)
    present = set(keys)
    absent = [row for row, key in enumerate(old_keys) if key not in present]
    if len(absent) in (0, len(old_keys)):  # With none in common, they were matched by position.
        return state._replace(parts=parts)

    def joined(own: Sequence[object] | None, others: Sequence[object] | None) -> object:
        return own and others and (*own, *(others[row] for row in absent))

    fields = ("shapes", "names", "identities")
    tensors = now._replace(**{f: joined(getattr(now, f), getattr(before, f)) for f in fields})  # type: ignore[arg-type]
    history = {
        key: np.concatenate([np.asarray(array), np.asarray(earlier.history[key])[absent]])
        for key, array in state.history.items()
    }
    return State(state.counts, state.readings, dict(history), parts, tensors)


def _keys(first: Layout, second: Layout) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
    """Of one kind for both, or none."""
    for a, b in [
        (first.saved_names(), second.saved_names()),
        (first.identities, second.identities),
    ]:
        if a is not None and b is not None:
            return a, b
    return (), ()


def _fits(was: Shape, now: Shape) -> bool:
    return was is None or now is None or was == now


def _other_tensors(difference: str) -> StateError:
    return StateError(
        f"the per-tensor state belongs to another set of tensors: {difference}"
        ". To start afresh, call reset(), or load nothing"
    )
