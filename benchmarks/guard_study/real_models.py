"""A pretrained model and a long run from scratch: the held-out loss under each method."""

import argparse
import itertools
from statistics import mean

from guard_study.jobs import add_options, results_of
from study.report import markdown

TASKS = ["MiniLM", "language model"]
TROUBLES = ["healthy", "rate x30", "garbage"]
METHODS = ["fixed 1.0", "ZClip", "Guard"]


def cell(runs):
    if not runs:
        return ""
    losses = [run["error"] for run in runs]
    rollbacks = sum(run["rollbacks"] for run in runs)
    spread = f"{mean(losses):.2f} ({min(losses):.2f} to {max(losses):.2f})"
    return spread + f", {rollbacks} rollbacks" * bool(rollbacks)


def main():
    parser = argparse.ArgumentParser(prog="real_models", description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    add_options(parser)
    options = parser.parse_args()

    grid = itertools.product(options.seeds, TASKS, TROUBLES, options.methods)
    jobs = [(*key, seed) for seed, *key in grid]
    results = results_of(jobs, options)
    rows = [["Task", "Untrained", "Trouble", *options.methods]]
    for task, trouble in itertools.product(TASKS, TROUBLES):
        own = {job: result for job, result in results.items() if job[:2] == (task, trouble)}
        cells = [cell([own[job] for job in own if job[2] == name]) for name in options.methods]
        rows.append([task, f"{mean(run['before'] for run in own.values()):.2f}", trouble, *cells])
    print(markdown(rows))


if __name__ == "__main__":
    main()
