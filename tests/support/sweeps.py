"""Sampling of cases with many slow forms. CI runs some, and `python dev.py -s sweeps` all."""

import collections
import os
import zlib

EVERY_CASE = bool(os.environ.get("EVERY_CASE"))


def sampled(every, some):
    """Return `every` in the sweeps, and otherwise `some`."""
    return every if EVERY_CASE else some


def turn_of(name, count):
    """Return a number below `count` for a test, which does not depend on the other tests."""
    return zlib.crc32(name.encode()) % count


def driver_of(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("make") or params.get("make_each")


def repeats_on_slow_drivers(items):
    """Return the tests to leave out, so that each case keeps only one of its slow drivers."""
    by_case = collections.defaultdict(list)
    for item in items:
        if getattr(driver := driver_of(item), "is_slow", False):
            by_case[item.name.replace(driver.name, "", 1), item.path].append(item)
    return [
        item
        for (name, _), forms in by_case.items()
        for number, item in enumerate(forms)
        if number != turn_of(name, len(forms))
    ]
