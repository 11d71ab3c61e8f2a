"""Runs whatever is not in the results file yet, and then writes the tables and plots."""

import argparse
import itertools
import json
import multiprocessing
import os
import zlib
from pathlib import Path

from tqdm import tqdm

from study import report, tasks
from study.grid import CONDITIONS, RULES, run


def finished(file):
    """Earlier results, without a last line that an interruption cut short."""
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    file.write_text("".join(f"{line}\n" for line in lines))
    return {tuple(job): loss for job, loss in map(json.loads, lines)}


def main():
    parser = argparse.ArgumentParser(prog="study", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--output", type=Path, default=Path("build/study"))
    options = parser.parse_args()

    options.output.mkdir(parents=True, exist_ok=True)
    setup = Path(tasks.__file__).read_bytes() + repr((RULES, CONDITIONS)).encode()
    file = options.output / f"runs-{zlib.crc32(setup):08x}.jsonl"
    losses = finished(file)
    jobs = list(itertools.product(tasks.TASKS, CONDITIONS, RULES, options.seeds))
    left = [job for job in jobs if job not in losses]
    with multiprocessing.get_context("spawn").Pool(options.workers) as pool, file.open("a") as log:
        results = pool.imap_unordered(run, left)
        for job, loss in tqdm(results, initial=len(jobs) - len(left), total=len(jobs), unit="run"):
            losses[job] = loss
            print(json.dumps([job, loss]), file=log, flush=True)
    report.write({job: losses[job] for job in jobs}, options.output)


if __name__ == "__main__":
    main()
