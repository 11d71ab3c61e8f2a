"""Runs whatever is not in the results file yet, and then prints the table."""

import argparse
import json
import multiprocessing
import os
from pathlib import Path
from statistics import mean

from tqdm import tqdm

from guard_study.grid import CELLS, FOR_ALL, METHODS, run
from guard_study.runs import TROUBLES
from guard_study.tasks import TASKS
from study.__main__ import finished
from study.report import markdown


def table(results, cells, methods):
    def of(*key):
        return {job[-1]: result for job, result in results.items() if job[:-1] == key}

    def cell(task, trouble, method):
        runs = of(task, trouble, method)
        references = [of(task, "healthy", name) for name in FOR_ALL[:2]]
        seeds = sorted(set(runs).intersection(*references))
        if not seeds:
            return ""
        # The better of the two plain ways to train, with the same seeds.
        best = min(mean(each[seed]["error"] for seed in seeds) for each in references)
        before = mean(runs[seed]["before"] for seed in seeds)
        lost = mean(min((runs[seed]["error"] - best) / (before - best), 1) for seed in seeds)
        rollbacks = sum(runs[seed]["rollbacks"] for seed in seeds)
        return f"{lost:.3f}" + (f" ({rollbacks})" if rollbacks else "")

    rows = [[*key, *(cell(*key, method) for method in methods)] for key in cells]
    return markdown([["Task", "Trouble", *methods], *rows])


def main():
    parser = argparse.ArgumentParser(prog="guard_study", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, metavar="TASK")
    parser.add_argument("--troubles", nargs="+", choices=TROUBLES, default=TROUBLES)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--output", type=Path, default=Path("build/guard_study/runs.jsonl"))
    options = parser.parse_args()

    cells = [cell for cell in CELLS if cell[0] in options.tasks and cell[1] in options.troubles]
    methods = options.methods
    asked = [(*cell, m) for cell in cells for m in methods if m in FOR_ALL or cell[0] == "MiniLM"]
    references = [(task, "healthy", method) for task, _ in cells for method in FOR_ALL[:2]]
    jobs = [(*key, seed) for seed in options.seeds for key in dict.fromkeys(references + asked)]

    options.output.parent.mkdir(parents=True, exist_ok=True)
    results = finished(options.output)
    left = [job for job in jobs if job not in results]
    context = multiprocessing.get_context("spawn")
    with context.Pool(options.workers) as pool, options.output.open("a") as log:
        for job, result in tqdm(pool.imap_unordered(run, left), total=len(left), disable=None):
            results[job] = result
            print(json.dumps([job, result]), file=log, flush=True)
    print(table({job: results[job] for job in jobs}, cells, methods))


if __name__ == "__main__":
    main()
