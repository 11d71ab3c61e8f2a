"""Interleaved timing, and what the suites share."""

import functools
import sys
import time

import numpy as np

import clipcore

SHAPES_22M = [(512, 2048), (2048, 512), (512, 1536), (512, 512), (512,), (2048,)] * 7


def wanted(title):
    return sys.argv[1] in title


_headings = []


def print_row(cells):
    """Print a row of a Markdown table. Other headings than the last row's begin a new table."""
    if list(cells) != _headings:
        _headings[:] = cells
        print(f"\n| {' | '.join(cells)} |\n|{'---|' * len(cells)}")
    print(f"| {' | '.join(cells.values())} |", flush=True)


def print_text(text):
    _headings.clear()
    print(f"\n{text}", flush=True)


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
    for name, (low, median, high) in quartiles.items():
        ratios = [f"{median / quartiles[peer][1]:.2f} x {peer}" for peer in peers]
        if memory and before:
            before()
        cells = {
            "Work": title,
            "Entry": name,
            "Median": f"{median:.3f} ms ± {(high - low) / 2 / median:.0%}",
            "Extra memory": f"{memory(name):.2%}" if memory else "",
            "Ratio": "" if name in peers else ", ".join(ratios),
        }
        print_row(cells)


def compare_totals(
    title,
    ours,
    theirs,
    steps=80,
    settling=44,
    before=None,
    clock=wall_clock,
    memory=str,
    in_a_row=1,
):
    """A ratio of total times, for work that falls on only some of the steps.

    By default it times up to four of a guard's snapshots and two of its samples. The steps before
    those allocate the snapshots' memory, which is slow once. `memory()` is called afterwards.
    Each takes `in_a_row` steps at its turn, so that the host can run ahead of a card.
    """

    def take_turn(entry):
        for _ in range(in_a_row):
            entry()

    totals = np.zeros(2)
    rng = np.random.default_rng(0)
    for step in range(0, settling + steps, in_a_row):
        for turn in rng.permutation(2):
            if before:
                before()
            seconds = clock(functools.partial(take_turn, [ours, theirs][turn]))
            totals[turn] += seconds * (step >= settling)
    mine, peers = 1e3 * totals / steps
    times = {"Ratio": f"{mine / peers:.2f}", "Guard": f"{mine:.2f} ms", "Peer": f"{peers:.2f} ms"}
    print_row({"Work": title, **times, "Extra memory": memory()})


def first_calls(title, entries):
    for name, function in entries.items():
        print_row({"Work": title, "Entry": name, "Time": f"{wall_clock(function):.1f} s"})
