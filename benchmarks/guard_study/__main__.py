"""The share of a tuned run's learning that each method loses, in each task and trouble."""

import argparse
from statistics import mean

from guard_study.grid import CELLS, FOR_ALL, HELD_OUT, LOOPS, METHODS, is_compared
from guard_study.jobs import add_options, results_of
from guard_study.runs import TROUBLES
from guard_study.tasks import TASKS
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

    def advice(task, trouble):
        """The rates that the guard's reports advise, as multiples of the tuned one."""
        rates = [run.get("advised") for run in of(task, trouble, "Guard").values()]
        tuned = TASKS[task].rate if task in TASKS else 1
        return ", ".join(f"{rate / tuned:.2g}" for rate in rates if rate)

    rows = [
        [task + (" (held out)" if task in HELD_OUT else ""), trouble]
        + [cell(task, trouble, method) for method in methods]
        + [advice(task, trouble)]
        for task, trouble in cells
    ]
    return markdown([["Task", "Trouble", *methods, "Advised rate"], *rows])


def main():
    parser = argparse.ArgumentParser(prog="guard_study", description=__doc__)
    tasks = [*TASKS, *LOOPS]
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks, metavar="TASK")
    parser.add_argument("--troubles", nargs="+", choices=TROUBLES, default=TROUBLES)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--tuning", action="store_true", help="leave out the held-out tasks")
    add_options(parser)
    options = parser.parse_args()

    cells = [cell for cell in CELLS if cell[0] in options.tasks and cell[1] in options.troubles]
    cells = [cell for cell in cells if not (options.tuning and cell[0] in HELD_OUT)]
    methods = options.methods
    asked = [(*cell, m) for cell in cells for m in methods if is_compared(*cell, m)]
    references = [(task, "healthy", method) for task, _ in cells for method in FOR_ALL[:2]]
    jobs = [(*key, seed) for seed in options.seeds for key in dict.fromkeys(references + asked)]

    print(table(results_of(jobs, options), cells, methods))


if __name__ == "__main__":
    main()
