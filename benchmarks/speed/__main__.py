"""Runs each suite in a process of its own, and writes its tables into results/."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

SUITES = {
    "guard": ("guard_suite", {}),
    "torch": ("torch_suite", {}),
    "shapes": ("shapes_suite", {}),
    "host": ("host_suite", {}),
    "gpu": ("gpu_suite", {}),
    "jax": ("jax_suite", {}),
    "tensorflow": ("tensorflow_suite", {}),
    **{
        f"keras-{backend}": ("keras_suite", {"KERAS_BACKEND": backend})
        for backend in ("tensorflow", "jax", "torch")
    },
}

parser = argparse.ArgumentParser(prog="bench", description=__doc__)
parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
parser.add_argument(
    "--device", default="cpu", help="for the guard, torch, shapes and gpu suites, such as cuda"
)
parser.add_argument("--only", default="", help="run only the cases whose title contains this")
options = parser.parse_args()

for suite in options.suite:
    module, settings = SUITES[suite]
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ, **settings}
    command = [sys.executable, "-m", f"speed.{module}", options.only, options.device]
    lines = []
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        sys.exit(process.returncode)
    if not options.only and any(line.startswith("|") for line in lines):
        name = suite if options.device == "cpu" else f"{suite}-{options.device}"
        heading = (
            f"# {name}\n\nWritten by `python dev.py -s bench`. [The method](../results.md).\n\n"
        )
        text = heading + "".join(lines).strip() + "\n"
        (Path(__file__).with_name("results") / f"{name}.md").write_text(text)
