"""Interleaved timing, and what the suites share."""

import sys
import time

import numpy as np

import clipcore

SHAPES_22M = [(512, 2048), (2048, 512), (512, 1536), (512, 512), (512,), (2048,)] * 7


def wanted(title):
    return sys.argv[1] in title


def wall_clock(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def full_window(norm, window=10_000):
    """Saved state of `autoclip` whose window is full of norms near `norm`."""
    saved = clipcore.Clipper(clipcore.autoclip(window=window)).state_dict()
    norms = norm * np.random.default_rng(0).uniform(0.9, 1.1, window)
    saved["history"] = {"seen": [window], "norms": [norms.tolist()]}
    return saved


def timed(entries, rounds, before=None, clock=wall_clock, warm_up=3):
    """Each entry's quartiles in milliseconds. They run in turn, round after round."""
    times = {name: [] for name in entries}
    rng = np.random.default_rng(0)
    for _ in range(warm_up + rounds):
        for name in rng.permutation(list(entries)):  # No entry always inherits the same cache.
            if before:
                before()
            times[name].append(clock(entries[name]))
    return {name: np.percentile(t[warm_up:], [25, 50, 75]) * 1e3 for name, t in times.items()}


def compare(title, entries, rounds, before=None, clock=wall_clock, memory=None, warm_up=3):
    """Ratios are to each entry that is not ours."""
    quartiles = timed(entries, rounds, before, clock, warm_up)
    peers = [name for name in entries if not name.startswith("clipcore")]
    print(f"\n{title}")
    for name, (low, median, high) in quartiles.items():
        line = f"  {name:<26}{median:10.3f} ms ±{(high - low) / 2 / median:4.0%}"
        if memory:
            if before:
                before()
            line += f"  memory +{memory(name):6.2%}"
        if name not in peers:
            line += "".join(f"  {median / quartiles[peer][1]:.2f}x {peer}" for peer in peers)
        print(line, flush=True)


def compare_totals(
    title, ours, theirs, steps=80, settling=44, before=None, clock=wall_clock, more=""
):
    """A ratio of total times, for work that falls on only some of the steps.

    By default it times up to four of a guard's snapshots and two of its samples. The steps before
    those allocate the snapshots' memory, which is slow once.
    """
    totals = np.zeros(2)
    rng = np.random.default_rng(0)
    for step in range(settling + steps):
        for turn in rng.permutation(2):
            if before:
                before()
            totals[turn] += clock([ours, theirs][turn]) * (step >= settling)
    mine, peers = 1e3 * totals / steps
    print(f"{title:<62}{mine / peers:5.2f}x  {mine:7.2f} ms / {peers:7.2f} ms{more}", flush=True)


def first_calls(title, entries):
    print(f"\n{title}")
    for name, function in entries.items():
        print(f"  {name:<26}{wall_clock(function):10.1f} s", flush=True)
