"""Simulates a Ctrl-C at a chosen place in a call."""

import gc
import inspect
import itertools
import sys


def interrupted_at(place, function, names=None):
    """Call `function`, and raise `KeyboardInterrupt` at its function entry number `place`.

    Python delivers a signal on entering a function. It ignores an exception in the callback of a
    weak reference, so those entries do not count. Comparisons do not count either, since JAX turns
    an exception in the comparison of static arguments into a `ValueError`. Nor do calls inside
    `logging`, which could be left holding a lock, so that a later test's threads would hang.

    Args:
        names: If this is given, only the entries of functions with these names count.

    Returns:
        How many function entries there were.
    """
    entries = itertools.count()

    def on_entry(frame, *_):
        code = frame.f_code
        is_ignored = code.co_flags & inspect.CO_GENERATOR or code.co_qualname.endswith(">.remove")
        is_ignored = is_ignored or code.co_name in ("__eq__", "__hash__")
        is_ignored = is_ignored or code.co_qualname.startswith("ExactWeakKeyDictionary")
        is_ignored = is_ignored or frame.f_globals.get("__name__") == "logging"
        is_ignored = is_ignored or (names is not None and code.co_name not in names)
        if not is_ignored and next(entries) == place:
            raise KeyboardInterrupt

    outer = sys.gettrace()
    gc.disable()  # A collection runs other code's callbacks, which would swallow the interrupt.
    sys.settrace(on_entry)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(outer)
        gc.enable()
    return next(entries)
