"""CPU time and peak memory of `clipcore replay`, from start to exit. Linux only.

Usage: python benchmarks/replay.py [NORMS ...]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

RULES = ["clip_norm(1.0)", "autoclip()", "ema_clip()", "skip_spikes()", "spike_guard()", "zclip()"]


def write_log(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    norms = rng.lognormal(-1, 0.3, count) * np.where(rng.random(count) < 0.001, 30, 1)
    with path.open("w") as log:
        log.write("step,loss,grad_norm\n")
        log.writelines(f"{step},3.25,{norm:.6f}\n" for step, norm in enumerate(norms))


def measure(log: Path, rule: str, count: int) -> str:
    command = [sys.executable, "-m", "clipcore", "replay", str(log), "--rule", rule, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        assert json.load(process.stdout)["count"] == count
        usage = os.wait4(process.pid, 0)[2]
    return f"{usage.ru_utime + usage.ru_stime:6.1f} s {usage.ru_maxrss / 1024:6.0f} MiB"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "metrics.csv"
        for count in map(int, sys.argv[1:] or ["100000"]):
            write_log(log, count)
            for rule in RULES:
                print(f"{count:>9,} {rule:<15} {measure(log, rule, count)}", flush=True)


if __name__ == "__main__":
    main()
