"""A Ctrl-C at a chosen place."""

import inspect
import itertools
import sys


def interrupted_at(place, function):
    """Python delivers a signal on entering a function. Returns how many entries there were."""
    entries = itertools.count()

    def on_entry(frame, *_):
        if not frame.f_code.co_flags & inspect.CO_GENERATOR and next(entries) == place:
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
