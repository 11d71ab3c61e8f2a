"""In Keras's files and in an optax state, a guard's record lies beside its monitor."""

from collections.abc import Sequence

from clipcore._logs._nested import Found

_BESIDE = ("clippers/0", "clip_state")


def joined(found: Sequence[Found]) -> list[Found]:
    """With each such monitor inside its guard, as `state_dict()` has it."""
    states = list(found)
    for guard in found:
        if guard.data["rule"] != "guard" or guard.data.get("clipper") is not None:
            continue
        parent, slash, _ = guard.place.rpartition("/")
        places = [parent + slash + name for name in _BESIDE]
        for monitor in (each for each in found if each.place in places):
            states[states.index(monitor)] = Found(parent, {**guard.data, "clipper": monitor.data})
            states.remove(guard)
    return states
