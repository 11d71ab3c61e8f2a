"""A Ctrl-C at a chosen place."""

import inspect
import itertools
import sys


def interrupted_at(place, function):
    """Python delivers a signal on entering a function. Returns how many entries there were.

    It ignores an exception in the callback of a weak reference, so those do not count. Nor do
    comparisons, since JAX turns an exception in one of its static arguments' into a ValueError.
    """
    entries = itertools.count()

    def on_entry(frame, *_):
        code = frame.f_code
        is_ignored = code.co_flags & inspect.CO_GENERATOR or code.co_qualname.endswith(">.remove")
        is_ignored = is_ignored or code.co_name in ("__eq__", "__hash__")
        if not is_ignored and next(entries) == place:
            raise KeyboardInterrupt

    outer = sys.gettrace()
    sys.settrace(on_entry)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(outer)
    return next(entries)
