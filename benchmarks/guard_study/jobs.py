"""Running whatever is not in the results file yet."""

import json
import multiprocessing
import os
from pathlib import Path

from tqdm import tqdm

from guard_study.grid import run
from study.__main__ import finished


def add_options(parser):
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--output", type=Path, default=Path("build/guard_study/runs.jsonl"))


def results_of(jobs, options):
    """A job is a task, a trouble, a method and a seed."""
    options.output.parent.mkdir(parents=True, exist_ok=True)
    results = finished(options.output)
    left = [job for job in jobs if job not in results]
    context = multiprocessing.get_context("spawn")
    with context.Pool(options.workers) as pool, options.output.open("a") as log:
        for job, result in tqdm(pool.imap_unordered(run, left), total=len(left), disable=None):
            results[job] = result
            print(json.dumps([job, result]), file=log, flush=True)
    return {job: results[job] for job in jobs}
