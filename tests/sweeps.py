"""Where the same case runs in many slow forms, CI takes some, and `python dev.py -s sweeps` all."""

import collections
import os
import zlib

EVERY_CASE = bool(os.environ.get("EVERY_CASE"))


def sampled(every, some):
    return every if EVERY_CASE else some


def turn_of(name, count):
    """A number below `count`, which stays the same when other tests come and go."""
    return zlib.crc32(name.encode()) % count


def driver_of(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("make") or params.get("make_each")


def repeats_on_slow_drivers(items):
    """Each case keeps all of its quick drivers, and one of its slow ones. These are the rest."""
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
